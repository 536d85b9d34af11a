# Prints a line that says what follows, then each spool from its offset.
# Inputs: sf_out sf_err sf_over sf_status sf_job_token sf_helpers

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
  sf_rest out "$sf_out" && sf_rest err "$sf_err" >&2
  exit
fi

echo live
tail -c "+$((sf_out + 1))" -f out 2>/dev/null &
sf_tails=$!
tail -c "+$((sf_err + 1))" -f err >&2 2>/dev/null &
sf_tails="$sf_tails $!"
sf_await_end
sf_code=$?
# shellcheck disable=SC2086
{ kill -KILL $sf_tails; wait; } 2>/dev/null
exit "$sf_code"
