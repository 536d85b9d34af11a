# sf_until_hangup COMMAND: runs it, but ends it and fails if the client goes away first.
sf_until_hangup() {
  "$@" &
  sf_task=$!
  exec 5<&0
  { read -r _; kill -KILL "$sf_task"; } <&5 >/dev/null 2>&1 &
  sf_watcher=$!
  wait "$sf_task" 2>/dev/null
  set -- $?
  kill -KILL "$sf_watcher" 2>/dev/null
  return "$1"
}
