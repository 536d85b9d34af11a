# Becomes the wrapper of a job. The job's folder holds:
#   owner     the wrapper's pid, the token, then the pids of its helpers
#   status    `running`, later overwritten in place, which works on a full disk
#   out, err  the output, then the end mark
#   alive     a FIFO that only the wrapper holds open: its end of file is the job's end
#   in.N      message N for stdin; a folder in its place is the end of input
# It is the main program of a shell of its own.
# Inputs: sf_token sf_job sf_spool_blocks sf_piped sf_last_line sf_timeout sf_has_companion
# Outputs: sf_code sf_cause sf_wrapper sf_helpers

sf_started() {
  printf '\377%s\377%s0 exited;' "$sf_token" "$sf_token"
}

# Bash counts a file's limit in kilobytes, unless it is 4 or later and in POSIX mode.
# shellcheck disable=SC2128,SC3028
case $BASH_VERSINFO:$SHELLOPTS: in
  :*) ;;
  [123]:*) sf_spool_blocks=$(((sf_spool_blocks + 1) / 2)) ;;
  *:posix:*) ;;
  *) sf_spool_blocks=$(((sf_spool_blocks + 1) / 2)) ;;
esac

# A command that writes to /dev/stdout would truncate a file, hence the pipe and `cat`.
sf_spool() {
  (ulimit -f "$sf_spool_blocks"; trap '' XFSZ; exec cat >>"$1") || { true >"$1.cut"; exec cat >/dev/null; }
}

sf_feed() {
  sf_next=0
  while [ ! -d "in.$sf_next" ]; do
    if [ -e "in.$sf_next" ]; then
      cat "in.$sf_next" || return
      sf_next=$((sf_next + 1))
    else
      read -r sf_word
      [ "$sf_word" != end ] || return 0
    fi
  done
}

# Reads the output. The pause lets a client that is there end the input itself, after its last message.
sf_end_input() {
  LC_ALL=C grep -qE -e "$sf_last_line" || return
  # The job's end may orphan a `sleep`, and a stop must be able to end that.
  for _ in 1 2 3 4 5 6 7 8 9 10; do (trap - TERM; exec sleep 1); done
  echo end 1<>wake
}

# The helpers that feed a job are killed by pid at its end. They wait for that, or the pid could be reused.
sf_wait_to_be_killed() {
  exec cat >/dev/null
}

sf_run() {
  exec >&5 2>&6 4<&- 5>&- 6>&- 8>&-
  [ ! -e stop ] || exit 143
  sf_enter
  sf_exec
}

# Copies stdin to stdout in the background, and ends with either of them.
sf_pass_input() {
  trap '' HUP INT QUIT TERM
  exec 3<&0 4<&- 5>&- 6>&- 8>&-
  cat <&3 3<&- &
}

[ ! -e "$sf_job" ] || { sf_started; exit; }
(sf_enter) || exit
sf_new=$sf_job.$sf_token
mkdir -p "$sf_new" && cd "$sf_new" && mkfifo alive out.pipe err.pipe in.pipe seen.pipe wake timer &&
  printf '%-31s\n' running >status && echo "$$ $sf_token" >owner && : >out && : >err ||
  sf_fail other "cannot make the job's folder"
sf_receive input
exec 8<>alive
# The link is the claim. It appears whole or not at all, and only once.
if ! ln -sn "${sf_new##*/}" "$sf_job" 2>/dev/null; then
  rm -rf "$sf_new"
  [ -e "$sf_job" ] || sf_fail other "cannot claim the job"
  sf_started
  exit
fi

trap '' HUP INT QUIT TERM PIPE
exec 7>&1 </dev/null >/dev/null 2>&1
# A redirection on a function call would keep a copy of the descriptor, so helpers use `exec`.
{ exec 7>&- 8>&- <out.pipe; sf_spool out; } &
sf_helpers=$!
{ exec 7>&- 8>&- <err.pipe; sf_spool err; } &
sf_helpers="$sf_helpers $!"
if [ -n "$sf_has_companion" ]; then
  { exec <alive 7>&- 8>&-; sf_companion; } &
  sf_helpers="$sf_helpers $!"
fi
if [ -n "$sf_piped" ]; then
  { exec 7>&- 8>&- <>wake >in.pipe; sf_feed; sf_wait_to_be_killed; } &
  sf_feeder=$! sf_helpers="$sf_helpers $!"
  if [ -n "$sf_last_line" ]; then
    { exec 7>&- 8>&- >seen.pipe; exec tail -c +1 -f out; } &
    sf_feeder="$sf_feeder $!" sf_helpers="$sf_helpers $!"
    { exec 7>&- 8>&- <seen.pipe; sf_end_input; sf_wait_to_be_killed; } &
    sf_feeder="$sf_feeder $!" sf_helpers="$sf_helpers $!"
  fi
  exec <in.pipe
else
  exec <input
fi
if [ -n "$sf_timeout" ]; then
  case $sf_timeout in *.*) sleep 0.0 || sf_timeout=$((${sf_timeout%.*} + 1)) ;; esac
  exec 3<>timer 4<timer
  sleep "$sf_timeout" 4<&- 7>&- 8>&- &
  sf_timer=$! sf_helpers="$sf_helpers $!"
  exec 3>&-
  # End of file means that the time is up, and a line that the command has ended.
  {
    exec 7>&- 8>&- <&4
    read -r _ || {
      read -r sf_wrapper _ sf_helpers <owner
      sf_stop TERM 20 timeout
    }
  } &
  sf_watchdog=$! sf_helpers="$sf_helpers $!"
fi
echo "$$ $sf_token $sf_helpers" 1<>owner
exec 5>out.pipe 6>err.pipe
sf_cause=exited
trap : HUP INT QUIT TERM PIPE
trap 'sf_cause=timeout' ALRM
sf_before
sf_started >&7
exec 7>&-

if [ -n "$sf_piped" ]; then
  # On macOS, a program that uses kqueue sees the end of an anonymous pipe, but not of a named one.
  sf_pass_input | (sf_run)
else
  (sf_run)
fi
sf_code=$?
sf_after
sf_end="$sf_code $sf_cause"
exec </dev/null
# shellcheck disable=SC2086
[ -z "$sf_feeder" ] || kill -KILL $sf_feeder
if [ -n "$sf_timer" ]; then
  trap '' ALRM
  echo 1<>timer
  [ "$sf_cause" = timeout ] || kill -KILL "$sf_timer"
  wait "$sf_watchdog"
fi
printf '%-31s\n' "$sf_end" 1<>status
# A reader that has fewer bytes than these has lost some. `command` keeps a failed fork from ending this shell.
sf_out_length='' sf_err_length=''
command eval 'sf_out_length=$(wc -c <out) sf_err_length=$(wc -c <err)'
printf '\377%s%s,%s;' "$sf_token" "$sf_end" "$sf_out_length" >&5
printf '\377%s%s,%s;' "$sf_token" "$sf_end" "$sf_err_length" >&6
exec 5>&- 6>&- 8>&-
wait
sf_linger
