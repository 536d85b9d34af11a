# Bars the earlier tries of a set-up, and returns once all that they started has ended.
# A try's own shell carries no marker, so it is not killed. It ends when its tools are.
# Inputs: sf_tries sf_try

exec </dev/null
sf_earlier=0
while [ "$sf_earlier" -lt "$sf_try" ]; do
  : >"$sf_tries.$sf_earlier.barred"
  sf_earlier=$((sf_earlier + 1))
done

# One process waits for them all, so that a repeat takes no longer for having many before it.
(
  while sf_earlier=$((sf_earlier - 1)); [ "$sf_earlier" -ge 0 ]; do
    [ -p "$sf_tries.$sf_earlier" ] || continue
    # Opening for writing first keeps this from hanging in open.
    exec 3<>"$sf_tries.$sf_earlier" 4<"$sf_tries.$sf_earlier" 3>&-
    read -r _ <&4
  done
) &
sf_waiter=$!
sf_stop KILL 0
while kill -0 "$sf_waiter" 2>/dev/null; do
  sleep 0.1 2>/dev/null || sleep 1
  sf_stop KILL 0
done
