#!/bin/sh
# Sends a report to whoever started this task. Each is a numbered file with its arguments in hex.
export LC_ALL=C
box=${0%/*}/../reports

refuse() {
  printf 'sandfan-report: %s\nusage: sandfan-report report --title TITLE --body TEXT [--data JSON]\n' "$1" >&2
  printf '       sandfan-report done --summary TEXT [--findings TEXT...]\n' >&2
  exit 2
}

# Turns each string into S and each other value into V, from the inside out, until one is left.
# White space, which no string may hold raw, becomes \001 first.
is_json() {
  { printf '%s' "$1" | tr 'SV\177\001\n\r\t' 'xxx\002\001\001\001'; echo; } |
    sed -E -e 's/"([^"\\[:cntrl:]]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"/S/g' \
      -e 's/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?|true|false|null/V/g' -e "s/[ $(printf '\001')]//g" \
      -e :again -e 's/\[([SV](,[SV])*)?]|\{(S:[SV](,S:[SV])*)?}/V/g' -e 't again' |
    grep -qx '[SV]'
}

hex() { printf '%s' "$1" | od -An -v -tx1 | tr -d ' \t\n'; }

kind=${1:-}
case $kind in report | done) shift ;; *) refuse "say \`report\` or \`done\`" ;; esac
head='' body='' data='' findings='' flag=''
for word; do
  case $flag:$word in
    :--*=* | --findings:--summary=* | --findings:--findings=*) flag=${word%%=*} word=${word#*=} ;;
    :--* | --findings:--summary | --findings:--findings) flag=$word; continue ;;
  esac
  case $kind$flag in
    report--title | done--summary) head=$(hex "$word") ;;
    report--body) body=$(hex "$word") ;;
    report--data) is_json "$word" || refuse "--data is not valid JSON, so nothing was reported"; data=$(hex "$word") ;;
    done--findings) findings="$findings $(hex "$word")"; continue ;;
    *) refuse "unexpected argument ${flag:-$word}" ;;
  esac
  flag=''
done
[ "${flag:---findings}" = --findings ] || refuse "$flag is unknown, or has no value"
case $kind:$head in report:) refuse "--title is missing" ;; done:) refuse "--summary is missing" ;; esac
case $kind in report) line="report $head $body $data" ;; *) line="done $head$findings" ;; esac
[ "${#line}" -le 524288 ] || refuse "a report may hold 256 KiB: put the rest in a file"

# Each size is noted before the sum is read, so that reports made at the same time cannot all take the last room.
# A summary has a little more, so that it still fits.
size=$((${#line} / 2 + 1))
[ "$size" -ge 256 ] || size=256
room=33554432
[ "$kind" = report ] || room=$((room + 1048576))
echo "$size" >>"$box/sizes" || refuse "cannot write to $box"
while read -r taken; do room=$((room - taken)); done <"$box/sizes"
[ "$room" -ge 0 ] || { echo "-$size" >>"$box/sizes"; refuse "a task's reports may hold 32 MiB in all: put the rest in a file"; }

new=$box/new.$$
trap 'rm -f "$new"' EXIT
printf '%s' "$line" >"$new" || refuse "cannot write to $box"
# A link appears whole, and only once.
number=1
while [ -e "$box/$number" ] || ! ln "$new" "$box/$number" 2>/dev/null; do
  [ -e "$box/$number" ] || refuse "cannot write to $box"
  number=$((number + 1))
done
for bell in "$box"/bell.*; do
  [ ! -p "$bell" ] || echo 1<>"$bell"
done
echo "reported"
