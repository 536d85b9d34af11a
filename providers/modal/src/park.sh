# The first process of a sandbox that is to be collected. It unpacks what an earlier sandbox left on
# the volume. Once nobody needs the machine, it packs its own files there and exits.
#   $0  the volume     $1  the workspace's folder     $2  the folder for `heard`, which clients make
#   $3  the seconds between two looks     $4  when to pack although a job runs, in seconds since 1970
#   the rest: where the user's volumes are mounted
shelf=$0 folder=$1 signs=$2 pause=$3 last_moment=$4
shift 4
run=$folder/state/run
cd / && mkdir -p "$signs" && : >"$signs/booted" || exit
if [ -e "$shelf/work.tar" ]; then
  [ ! -e "$shelf/rest.tar" ] || tar -xpf "$shelf/rest.tar"
  # A snapshot has files there that the task may have deleted.
  rm -rf "$folder" && tar -xpf "$shelf/work.tar" && mv "$run.parked" "$run" || exit
fi

# A job that was lost still says `running`, and its pid may be someone else's.
has_job() {
  for job in "$run"/jobs/*; do
    read -r status <"$job/status" && read -r pid token _ <"$job/owner" && [ "$status" = running ] &&
      grep -q "$token" "/proc/$pid/environ" && return
  done 2>/dev/null
  return 1
}

# What commands have installed elsewhere, which later ones may need. It takes GNU's find and tar.
pack_rest() {
  for path in "$shelf" "$folder" "$signs" /proc /sys /dev /__modal "$@"; do
    set -- "$@" -path "$path" -o -path "$path/*" -o
  done
  while [ "$1" != -path ]; do shift; done
  while read -r _ mount _ options _; do
    case $options in rw*) find "$mount" -xdev \( "$@" -false \) -prune -o -cnewer "$signs/booted" ! -path / -print0 ;; esac
  done </proc/mounts | tar -cf "$shelf/rest.partial" --null --no-recursion -T -
  mv "$shelf/rest.partial" "$shelf/rest.tar"
}

# Once `run` has moved, every command is refused.
park() {
  rm -f "$signs/open"
  mv "$run" "$run.parked" || return
  for _ in 1 2 3; do
    # shellcheck disable=SC2013
    for file in $(grep -ls 'SANDFAN_WS_[0-9a-f]*=1' /proc/[0-9]*/environ); do
      file=${file%/*}
      kill -KILL "${file##*/}" 2>/dev/null
    done
  done
  tar -cf "$shelf/work.partial" "${folder#/}" && mv "$shelf/work.partial" "$shelf/work.tar" || { mv "$run.parked" "$run"; return 1; }
  sync "$shelf"
  pack_rest "$@"
  sync "$shelf" || :
}

idle=0 unheard=0
while mkdir -p "$signs"; : >"$signs/open"; sleep "$pause"; do
  idle=$((idle + 1)) unheard=$((unheard + 1))
  ! rm "$signs/heard" 2>/dev/null || idle=0 unheard=0
  [ "$(date +%s)" -lt "$last_moment" ] || idle=$unheard
  [ "$idle" -ge 4 ] || continue
  if [ "$(date +%s)" -lt "$last_moment" ] && has_job; then
    idle=3
  elif [ ! -e "$folder/state/ready" ] || park "$@"; then
    exit 0
  else
    idle=0 unheard=0
  fi
done
