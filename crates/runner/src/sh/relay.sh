# Installs the program $2 under the folder $0, prints PATH, and then each report from number $1 on.
# It ends when its stdin does.
mkdir -p "$0/bin" "$0/reports" && cd "$0/reports" || exit
[ -x ../bin/sandfan-report ] || { printf '%s' "$2" >../bin/sandfan-report && chmod +x ../bin/sandfan-report; } || exit
rm -f "bell.$$" && mkfifo "bell.$$" && exec 3<>"bell.$$" 4<&0 || exit
{ cat >/dev/null; echo end >&3; } <&4 >/dev/null 2>&1 &
printf '%s\n' "$PATH"
next=$1 word=''
while :; do
  while [ -f "$next" ]; do
    printf '%s ' "$next"
    tr -d '\n' <"$next"
    echo
    next=$((next + 1))
  done
  [ "$word" != end ] && read -r word <&3 || break
done
rm -f "bell.$$"
