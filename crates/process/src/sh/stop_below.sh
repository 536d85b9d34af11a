# For a wrapper that adopts orphans. Its tree stays below it, so a crowded machine need not be read whole.
# Fails if a known process is alive elsewhere, or the wrapper was not there to adopt any.
sf_narrow() {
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
