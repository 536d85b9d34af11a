# Runs `sh -c "$0"`, and passes its output on no faster than the client reads it.
#   $1  a folder for FIFOs. The client writes to N.read how many bytes of stream N it has read.
#   $2  how many bytes may be unread. One more round of `dd`, at most 1 MiB, can follow them.
#   $3  a count that no stream reaches
# Inputs: arguments
sf_flow=$1 sf_window=$2
mkdir -p "$1" && mkfifo "$1/1" "$1/2" "$1/1.read" "$1/2.read" || exit

# Unlike `head`, `dd` passes each read on at once. After any warning it says
# `1+2 records in 1+2 records out N bytes`.
sf_meter() {
  sf_sent=0 sf_read=0
  while sf_said=$(LC_ALL=C dd bs=32768 count=32 2>&1 >&3); do
    # shellcheck disable=SC2086
    set -- ${sf_said#*records in}
    [ "$2" = records ] && [ "$1" != 0+0 ] || break
    case $4 in '' | *[!0-9]*) ;; *) sf_sent=$((sf_sent + $4)) ;; esac
    while [ "$((sf_sent - sf_read))" -gt "$sf_window" ]; do read -r sf_read <&4 || exit; done
  done
}

exec 5<>"$1/1.read" 6<>"$1/2.read"
sf_meter <"$1/1" 3>&1 4<&5 &
sf_meter <"$1/2" 3>&2 4<&6 &
exec 2>/dev/null
(exec /bin/sh -c "$0" >"$1/1" 2>"$1/2" 5<&- 6<&-)
sf_code=$?
# Nobody will read what background children go on to write.
echo "$3" >&5
echo "$3" >&6
rm -rf "$sf_flow"
wait
exit "$sf_code"
