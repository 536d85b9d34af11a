# Installs `sandfan-report`, unless a job may be using it already. Prints a zero byte, and then PATH.
# Inputs: sf_tools sf_report_program
if [ ! -x "$sf_tools/bin/sandfan-report" ]; then
  mkdir -p "$sf_tools/bin" "$sf_tools/reports" && cd "$sf_tools" || exit
  # Agents run commands in login shells, which may reset PATH. Bash reads this file afterwards.
  {
    case ${BASH_ENV:-} in '' | *SANDFAN_PREFIX*) ;; *) printf '[ ! -r "%s" ] || . "%s"\n' "$BASH_ENV" "$BASH_ENV" ;; esac
    echo 'case :$PATH: in *:"$SANDFAN_PREFIX/bin":*) ;; *) PATH=$PATH:$SANDFAN_PREFIX/bin ;; esac'
  } >bash-env
  printf '%s' "$sf_report_program" >bin/sandfan-report && chmod +x bin/sandfan-report || exit
fi
printf '\0%s' "$PATH"
