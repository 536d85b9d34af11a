# This file is the body of `sf_stop SIGNAL [TENTHS [timeout]]`. It sends the signal to a process tree. Given
# a grace period, it waits that long and kills the rest. With `timeout`, it first tells the wrapper why.
# The tree is whatever carries $sf_marker, descends from a process that does, or
# is in a session or group that one leads or led.
#   sf_wrapper  a pid that is not signalled, so that it can report the status
#   sf_helpers  pids that are not signalled, with their descendants
#   sf_leaders  pids of wrappers that may have ended, and left orphans in their session
# Inputs: sf_work sf_state sf_proc sf_marker sf_adopts sf_wrapper sf_helpers sf_leaders

# macOS hides the environment of its own programs, our shell among them. So this prints the pids of
# the shells that the log names. A shell counts only if it started when the log says.
sf_logged() {
  sf_list=$(LC_ALL=C TZ=UTC0 ps ax -o pid= -o lstart=) || return
  # shellcheck disable=SC2086
  set -- $sf_list
  sf_list=" $* "
  for sf_file in "$sf_state/run/commands" "$sf_state/over/commands"; do
    [ ! -r "$sf_file" ] || while read -r _ sf_pid sf_command sf_since; do
      case $sf_marker in SANDFAN_WS_* | *"_$sf_command") ;; *) continue ;; esac
      # shellcheck disable=SC2086
      set -- $sf_since
      [ $# = 0 ] || case $sf_list in *" $sf_pid $* "*) printf '%s ' "$sf_pid" ;; esac
    done <"$sf_file"
  done
}

# Prints pids, then `whole`. With no room for another process, a scan would otherwise seem empty.
sf_marked() {
  if [ -r "$sf_proc/self/stat" ]; then
    # BusyBox `grep -F` misses matches after a zero byte.
    for sf_file in $(LC_ALL=C grep -ls "$sf_marker=" "$sf_proc"/[0-9]*/environ; echo /whole/); do
      sf_file=${sf_file%/*}
      printf '%s ' "${sf_file##*/}"
    done
  else
    sf_list=$(ps axeww -o pid= -o command=) || return
    sf_list=$(printf '%s\n' "$sf_list" | LC_ALL=C sed -n "s/^ *\([0-9][0-9]*\) .*${sf_marker}[=].*/\1/p") || return
    for sf_pid in $sf_list; do printf '%s ' "$sf_pid"; done
    sf_logged && printf 'whole '
  fi
}

# Sets sf_stats to the only files that sf_table needs. A wrapper that adopts orphans keeps its tree below
# it, so a crowded machine need not be read whole.
# Fails if a known process is alive elsewhere, or the wrapper was not there to adopt any.
sf_narrow() {
  [ -n "$sf_adopts" ] || return 1
  sf_below=' ' sf_stats=''
  if [ -r "$sf_proc/$sf_wrapper/task/$sf_wrapper/children" ]; then
    case $sf_known in *" $sf_wrapper "*) set -- "$sf_wrapper" ;; *) return 1 ;; esac
    sf_was_there=1
  fi
  [ -n "$sf_was_there" ] && [ "$sf_orphaned" = ' ' ] || return 1
  while [ $# != 0 ]; do
    sf_below="$sf_below$1 " sf_stats="$sf_stats $1/stat"
    for sf_file in "$sf_proc/$1"/task/*/children; do
      sf_children=''
      read -r sf_children <"$sf_file"
      # shellcheck disable=SC2086
      set -- "$@" $sf_children
    done 2>/dev/null
    shift
  done
  for sf_pid in $sf_known; do
    case $sf_below in *" $sf_pid "*) ;; *) [ ! -e "$sf_proc/$sf_pid" ] && ! kill -0 "-$sf_pid" 2>/dev/null || return 1 ;; esac
  done
}

# Prints pid:parent:group:session for each process but zombies.
sf_table() {
  if [ -r "$sf_proc/self/stat" ]; then
    # shellcheck disable=SC2086
    { cd "$sf_proc" && exec cat ${sf_stats:-[0-9]*/stat}; } 2>/dev/null |
      LC_ALL=C sed -n 's/^\([0-9]*\) (.*) [^ZX] \([0-9]*\) \([0-9]*\) \([0-9]*\) .*/\1:\2:\3:\4/p'
  else
    sf_list=$(ps ax -o pid= -o ppid= -o pgid= -o stat=) || return
    printf '%s\n' "$sf_list" | while read -r sf_pid sf_parent sf_group sf_stat; do
      case $sf_stat in '' | Z*) ;; *) echo "$sf_pid:$sf_parent:$sf_group:$sf_group" ;; esac
    done
  fi
}

# A recorded pid may have been reused since, so its orphans count only if they work in our tree.
sf_in_tree() (
  cd -P "$sf_work" && sf_tree=$PWD || exit
  if [ -r "$sf_proc/self/stat" ]; then
    cd -P "$sf_proc/$1/cwd" || exit
  else
    sf_cwd=$(PATH=$PATH:/usr/sbin LC_ALL=en_US.UTF-8 lsof -a -p "$1" -d cwd -Fn | sed -n 's/^n//p')
    [ -n "$sf_cwd" ] && cd -P "$sf_cwd" || exit
  fi
  case $PWD/ in "$sf_tree"/*) ;; *) exit 1 ;; esac
)

# Keeps in sf_known only the ids that are still in use. Any other may soon be a stranger's.
sf_forget_ended() {
  # shellcheck disable=SC2086
  set -- $sf_known
  sf_known=' '
  for sf_pid; do
    case $sf_known in *" $sf_pid "*) continue ;; esac
    case " $sf_rows " in *[!0-9]"$sf_pid"[!0-9]*) sf_known="$sf_known$sf_pid " ;; esac
  done
}

# Sets sf_victims. sf_known remembers them, since killing a parent hides its children.
# It also sets sf_sleeper, if the wrapper is waiting for orphans in a `sleep` of its own.
sf_scan() {
  sf_victims='' sf_sleeper=''
  sf_known="$sf_known $(sf_marked)"
  case $sf_known in *'whole ') sf_known=${sf_known%whole } ;; *) sf_fail other "cannot list processes" ;; esac
  case $sf_known$sf_orphaned in *[0-9]*) ;; *) return ;; esac
  if sf_narrow; then [ -n "$sf_stats" ] || return 0; else sf_stats=''; fi
  sf_rows=$(sf_table) && [ -n "$sf_rows$sf_stats" ] || sf_fail other "cannot list processes"
  sf_forget_ended
  sf_noted=
  { read -r sf_noted <"$sf_state/run/sleeper.$sf_wrapper"; } 2>/dev/null
  sf_spared=" $sf_helpers "
  sf_grew=1
  while [ -n "$sf_grew" ]; do
    sf_grew=
    sf_victims=
    for sf_row in $sf_rows; do
      sf_pid=${sf_row%%:*} sf_session=${sf_row##*:} sf_row=${sf_row#*:}
      sf_parent=${sf_row%%:*} sf_row=${sf_row#*:}
      [ "$sf_pid:$sf_parent" != "$sf_noted:$sf_wrapper" ] || { sf_sleeper=$sf_pid; continue; }
      case $sf_spared in
        *" $sf_pid "*) continue ;;
        *" $sf_parent "*) sf_spared="$sf_spared$sf_pid " sf_grew=1; continue ;;
      esac
      case $sf_known in
        *" $sf_pid "*) ;;
        *" $sf_parent "* | *" ${sf_row%:*} "* | *" $sf_session "*) sf_known="$sf_known$sf_pid " sf_grew=1 ;;
        *)
          case $sf_orphaned in *" $sf_session "*) sf_in_tree "$sf_pid" 2>/dev/null || continue ;; *) continue ;; esac
          sf_known="$sf_known$sf_session $sf_pid " sf_grew=1
          ;;
      esac
      [ "$sf_pid" = "$sf_wrapper" ] || sf_victims="$sf_victims $sf_pid"
    done
  done
}

sf_send() {
  # shellcheck disable=SC2086
  [ -z "$sf_victims" ] || kill "-$1" $sf_victims 2>/dev/null
}

# Takes a tenth of a second from sf_ticks, or a whole one where `sleep` knows no fractions.
sf_tick() {
  if sleep 0.1 2>/dev/null; then sf_ticks=$((sf_ticks - 1)); else sleep 1; sf_ticks=$((sf_ticks - 10)); fi
}

sf_known='' sf_orphaned=' ' sf_was_there=''
for sf_pid in $sf_leaders; do
  if kill -0 "-$sf_pid" && ! kill -0 "$sf_pid"; then sf_orphaned="$sf_orphaned$sf_pid "; fi 2>/dev/null
done
sf_scan
case $sf_known in
  *" ${sf_wrapper:-none} "*)
    [ -z "$3" ] || kill -ALRM "$sf_wrapper"
    # A command that stopped its whole group stopped these too.
    [ -z "$2" ] || kill -CONT "-$sf_wrapper" "$sf_wrapper" 2>/dev/null
    ;;
esac
sf_send "$1"
if [ -n "$2" ] && [ -n "$sf_victims" ]; then
  sf_send CONT
  sf_ticks=$2
  while sf_scan; [ -n "$sf_victims" ] && [ "$sf_ticks" -gt 0 ]; do sf_tick; done
  sf_ticks=300 sf_passes=0
  while [ -n "$sf_victims" ]; do
    [ "$sf_ticks" -gt 0 ] || sf_fail other "these processes survived KILL:$sf_victims"
    sf_send KILL
    sf_passes=$((sf_passes + 1))
    [ "$sf_passes" -lt 4 ] || sf_tick
    sf_scan
  done
fi
# This wakes the wrapper, which ends if it has no orphan left.
[ -z "$sf_sleeper" ] || kill -KILL "$sf_sleeper" 2>/dev/null || :
