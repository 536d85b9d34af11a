# Prints a line that says what follows, the new reports, an empty line, then each spool from its offset.
# Without $sf_reports_seen it leaves reports alone.
# Inputs: sf_out sf_err sf_over sf_status sf_job_token sf_helpers sf_token sf_reports sf_reports_seen

# BusyBox `tail -c +N` reads all that it skips; `dd` seeks.
sf_rest() {
  { dd bs=1 skip="$2" count=0 2>/dev/null; cat; } <"$1"
}

# Says whether a spool may still grow.
sf_spooler() {
  if [ -e "$1.cut" ] || ! kill -0 "$2" 2>/dev/null; then printf 'closed '; else printf 'open '; fi
}

# Past the end of a file, `tail` would start over. The client skips what it did not ask for.
[ "$sf_out" = 0 ] || { sf_length=$(($(wc -c <out))); [ "$sf_length" -ge "$sf_out" ] || sf_out=$sf_length; }
[ "$sf_err" = 0 ] || { sf_length=$(($(wc -c <err))); [ "$sf_length" -ge "$sf_err" ] || sf_err=$sf_length; }
printf '%s %s %s ' "$sf_job_token" "$sf_out" "$sf_err"

if [ "$sf_status" != running ] || [ -n "$sf_over" ]; then
  # shellcheck disable=SC2086
  set -- $sf_helpers
  sf_spooler out "$1"
  sf_spooler err "$2"
  echo "$sf_status"
  [ -z "$sf_reports_seen" ] || sf_print_reports
  echo
  sf_rest out "$sf_out" && sf_rest err "$sf_err" >&2
  exit
fi

echo live
sf_bell=''
if [ -n "$sf_reports_seen" ] && [ -d "$sf_reports" ]; then
  # `sandfan-report` writes a line to each such FIFO. That ends this reader, and the client's next one prints the report.
  sf_bell=$sf_reports/bell.$sf_token.$$
  trap 'rm -f "$sf_bell"' EXIT
  if mkfifo "$sf_bell" 2>/dev/null; then exec 6<>"$sf_bell"; else sf_bell=''; fi
  sf_print_reports
fi
echo
tail -c "+$((sf_out + 1))" -f out 2>/dev/null &
sf_tails=$!
tail -c "+$((sf_err + 1))" -f err >&2 2>/dev/null &
sf_tails="$sf_tails $!"
sf_await_end "$sf_bell"
sf_code=$?
# This lets `tail` pass the end marks on, which saves the client a connection.
[ "$sf_code" != 0 ] || sleep 0.1 2>/dev/null
# shellcheck disable=SC2086
{ kill -KILL $sf_tails; wait; } 2>/dev/null
exit "$sf_code"
