# Runs sf_main between two marks. The first sets its output apart from what login scripts print.
# The second carries the status, and ends the output although a background child may hold the pipe.
# Inputs: sf_token sf_one_stream
# Outputs: sf_code sf_cause
sf_emit() {
  printf '\377%s%s' "$sf_token" "$1"
  [ -n "$sf_one_stream" ] || printf '\377%s%s' "$sf_token" "$1" >&9
}
sf_cause=exited
trap : HUP INT QUIT TERM PIPE
trap 'sf_cause=timeout' ALRM
# The shell's own remarks, such as "Killed", are not output.
exec 9>&2 2>/dev/null
sf_emit ""
sf_before
(
  exec 2>&9 9>&-
  sf_main
)
sf_code=$?
sf_after
sf_emit "$sf_code $sf_cause;"
exec >/dev/null 9>&-
sf_linger
