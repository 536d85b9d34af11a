# Enters the folder of a job that has been started, and reads its state.
# Inputs: sf_job sf_proc
# Outputs: sf_status sf_wrapper sf_job_token sf_helpers
cd "$sf_job" 2>/dev/null || sf_fail not_found "there is no job named ${sf_job##*/}"
# `read` takes a byte at a time, so a job that ends meanwhile gives a mix of both states.
read -r sf_status <status
case $sf_status in r*) sf_status=running ;; esac
# This comes second, since a job that has ended has listed its helpers.
read -r sf_wrapper sf_job_token sf_helpers <owner

# On macOS, one reader of a FIFO can use up its end of file. Each close here gives another, and a
# line wakes a reader too.
sf_poll_end() {
  while sleep 1 && kill -0 "$$"; do
    read -r sf_status <status
    case $sf_status in r*) ;; *) echo ;; esac 1<>alive
  done
}

# sf_await_end [BELL]: waits for the job's end. Fails if the client goes away first, or if the bell, which
# is open as descriptor 6, gets a line.
sf_await_end() (
  {
    if [ ! -r "$sf_proc/self/stat" ]; then
      { exec >/dev/null 2>&1; sf_poll_end; } &
    fi
    # Opening for writing first keeps a late reader from hanging in open.
    exec 3<>alive 4<alive 3>&-
    read -r _ <&4 || :
  } &
  sf_waiter=$!
  exec 5<&0
  { read -r _; kill -KILL "$sf_waiter"; } <&5 >/dev/null 2>&1 &
  sf_watchers=$!
  if [ -n "$1" ]; then
    # The pause lets output through, however often the bell rings.
    { read -r _; sleep 0.2 || sleep 1; kill -KILL "$sf_waiter"; } <&6 >/dev/null 2>&1 &
    sf_watchers="$sf_watchers $!"
  fi
  wait "$sf_waiter" 2>/dev/null
  sf_code=$?
  # shellcheck disable=SC2086
  kill -KILL $sf_watchers 2>/dev/null
  exit "$sf_code"
)
