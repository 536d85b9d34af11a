# Starts one shell after another on this channel, and marks the end of each with its exit code.
# Each gets pipes of its own, and the mark waits until no process holds them, so what a background
# child prints later is never taken for another shell's output.
# It is the main program of a shell of its own.
# Inputs: sf_token sf_boot

sf_turn() {
  (
    exec 2>&1 >&3 3>&- 4>&- 5>&- 6>&-
    exec setsid "$0" -c "$sf_boot"
  )
  sf_code=$?
  # A shell that was killed must end the channel, whatever its children still hold.
  [ "$sf_code" -le 128 ] || kill "-$((sf_code - 128))" "$$"
  echo "$sf_code" >&6
}

command -v setsid >/dev/null || { read -r _; exec "$0" -c "$sf_boot"; }
exec 4>&1 5>&2
# Any other line is input that a script left unread.
while read -r sf_word sf_order && [ "$sf_word" = "$sf_token" ]; do
  sf_code=0
  [ "$sf_order" != run ] || sf_code=$({ { sf_turn 2>/dev/null | cat >&5; } 3>&1 | cat >&4; } 6>&1)
  [ -n "$sf_code" ] || { echo "cannot start a shell: the workspace may be out of processes" >&2; exit 2; }
  printf '\377%s%s exited;' "$sf_token" "$sf_code"
  printf '\377%s%s exited;' "$sf_token" "$sf_code" >&2
done
