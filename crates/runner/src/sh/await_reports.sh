# Waits for report number $1 in the folder $0. Prints it and up to 19 more, then `end` if no other will come.
cd "$0" && rm -f "bell.$$" && mkfifo "bell.$$" && exec 3<>"bell.$$" || exit
trap 'rm -f "bell.$$"' EXIT
trap exit TERM
until [ -f "$1" ] || [ -e end ]; do read -r _ <&3 || exit; done
last='' next=$1
[ ! -e end ] || last=end
while [ -f "$next" ]; do
  [ "$next" -lt $(($1 + 20)) ] || exit 0
  printf '%s ' "$next"
  head -c 600000 "$next" | tr -d '\n'
  echo
  next=$((next + 1))
done
echo "$last"
