# The first process of a sandbox that is to be collected. It unpacks what an earlier sandbox left on
# the volume. Once nobody needs the machine, or Modal is about to take it back, it packs its own files
# there and exits.
#   $0  the volume     $1  the workspace's folder     $2  the folder for `heard`, which clients make
#   $3  the seconds between two looks     $4  when to pack although a job runs, in seconds since 1970
#   the rest: where the user's volumes are mounted
# Inputs: arguments
shelf=$0 folder=$1 signs=$2 pause=$3 last_moment=$4
shift 4
run=$folder/state/run
interrupted=
trap 'interrupted=1' INT TERM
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

signal_commands() {
  # shellcheck disable=SC2013
  for file in $(grep -ls 'SANDFAN_WS_[0-9a-f]*=1' /proc/[0-9]*/environ); do
    file=${file%/*}
    kill "-$1" "${file##*/}" 2>/dev/null
  done
}

# Once `run` has moved, every command is refused.
park() {
  rm -f "$signs/open"
  mv "$run" "$run.parked" || return
  # A job that saw its command die would record that as the command's own failure.
  for signal in STOP KILL KILL KILL; do signal_commands "$signal"; done
  rm -f "$shelf/interrupted"
  [ -z "$interrupted" ] || : >"$shelf/interrupted"
  tar -cf "$shelf/work.partial" "${folder#/}" && mv "$shelf/work.partial" "$shelf/work.tar" || { mv "$run.parked" "$run"; return 1; }
  sync "$shelf"
  pack_rest "$@"
  sync "$shelf" || :
}

# Counts one more look, and says whether the machine is still needed.
is_needed() {
  idle=$((idle + 1)) unheard=$((unheard + 1))
  ! rm "$signs/heard" 2>/dev/null || idle=0 unheard=0
  if [ "$(date +%s)" -ge "$last_moment" ]; then
    [ "$unheard" -lt 4 ]
  elif [ "$idle" -ge 4 ]; then
    has_job && idle=3
  fi
}

idle=0 unheard=0
while :; do
  mkdir -p "$signs"
  : >"$signs/open"
  # A signal cuts `wait` short, but not a command in the foreground.
  [ -n "$interrupted" ] || { sleep "$pause" & wait "$!"; }
  if [ -z "$interrupted" ] && is_needed; then continue; fi
  if [ ! -e "$folder/state/ready" ] || park "$@"; then exit 0; fi
  idle=0 unheard=0 interrupted=
done
