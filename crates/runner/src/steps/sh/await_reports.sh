# Waits for report number $1 in the folder $0. Prints it and up to 19 more, then `end` if no other will come.
# With `end` as $2, none will.
[ -d "$0" ] || [ -z "${2:-}" ] || { echo end; exit; }
cd "$0" || exit
last=${2:-} next=$1
if [ -z "$last" ]; then
  rm -f "bell.$$" && mkfifo "bell.$$" && exec 3<>"bell.$$" || exit
  trap 'rm -f "bell.$$"' EXIT
  trap exit TERM
  until [ -f "$1" ] || [ -e end ]; do read -r _ <&3 || exit; done
fi
[ ! -e end ] || last=end
while [ -f "$next" ]; do
  [ "$next" -lt $(($1 + 20)) ] || exit 0
  printf '%s ' "$next"
  head -c 600000 "$next" | tr -d '\n'
  echo
  next=$((next + 1))
done
echo "$last"
