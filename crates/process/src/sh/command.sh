# What commands and jobs share. The caller defines sf_set_env and sf_exec.
# Inputs: sf_token sf_work sf_state sf_proc sf_cwd sf_program sf_oom_files sf_code sf_cause
# Outputs: GIT_CEILING_DIRECTORIES sf_program sf_cause

# Enters the command's folder and environment, and checks that it has a program to run.
sf_enter() {
  cd "$sf_work" 2>/dev/null || sf_fail workspace_lost "the work tree no longer exists"
  cd "$sf_cwd" 2>/dev/null || sf_fail not_found "cannot enter the working directory $sf_cwd"
  # If a task deletes its `.git`, git must not find the user's checkout above it.
  export GIT_CEILING_DIRECTORIES="${sf_work%/*}${GIT_CEILING_DIRECTORIES:+:$GIT_CEILING_DIRECTORIES}"
  sf_set_env
  case $sf_program in
    */*) [ -f "$sf_program" ] && [ -x "$sf_program" ] && return ;;
    *)
      # `command -v` would also find builtins.
      sf_command_path=$PATH:
      while [ -n "$sf_command_path" ]; do
        sf_command_folder=${sf_command_path%%:*}
        sf_command_path=${sf_command_path#*:}
        [ -f "${sf_command_folder:=.}/$sf_program" ] && [ -x "$sf_command_folder/$sf_program" ] || continue
        case $sf_program in -*) sf_program=$sf_command_folder/$sf_program ;; esac
        return
      done
      ;;
  esac
  sf_fail program_not_found "there is no executable program named $sf_program"
}

sf_count_ooms() {
  sf_command_ooms=0
  for sf_command_file in $sf_oom_files; do
    [ -r "$sf_command_file" ] || continue
    while read -r sf_command_key sf_command_value; do
      [ "$sf_command_key" != oom_kill ] || sf_command_ooms=$sf_command_value
    done <"$sf_command_file"
  done
}

# The log names our sessions for sf_stop, and says which commands have ended. Without /proc it also
# says when each shell started, which tells it from a later process with the same pid.
sf_before() {
  sf_command_since=
  [ -r "$sf_proc/self/stat" ] || sf_command_since=$(LC_ALL=C TZ=UTC0 ps -o lstart= -p "$$")
  echo "+ $$ $sf_token $sf_command_since" >>"$sf_state/run/commands"
  sf_count_ooms
  sf_command_ooms_before=$sf_command_ooms
}

sf_after() {
  echo "- $$ $sf_token" >>"$sf_state/run/commands"
  [ "$sf_code $sf_cause" = "137 exited" ] || return 0
  sf_count_ooms
  [ "$sf_command_ooms" = "$sf_command_ooms_before" ] || sf_cause=oom
}

sf_has_children() {
  sf_command_children=
  read -r sf_command_children <"$sf_proc/$$/task/$$/children"
  [ -n "$sf_command_children" ]
}

# Where this shell is a subreaper, orphans are its children, and can be found for as long as it lives.
# The file names its `sleep`, which sf_stop must not take for one of them.
sf_keep_orphans() {
  exec </dev/null
  cd /
  while sf_has_children; do
    sleep 5 &
    echo "$!" >"$sf_state/run/sleeper.$$"
    wait "$!"
  done
  [ ! -e "$sf_state/run/sleeper.$$" ] || rm -f "$sf_state/run/sleeper.$$"
}
