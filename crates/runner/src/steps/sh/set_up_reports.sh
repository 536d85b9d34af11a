# Installs the program $1 under the folder $0, unless a job may be using it already, and prints PATH.
if [ ! -x "$0/bin/sandfan-report" ]; then
  mkdir -p "$0/bin" "$0/reports" && cd "$0" || exit
  # Agents run commands in login shells, which may reset PATH. Bash reads this file afterwards.
  {
    case ${BASH_ENV:-} in '' | *SANDFAN_PREFIX*) ;; *) printf '[ ! -r "%s" ] || . "%s"\n' "$BASH_ENV" "$BASH_ENV" ;; esac
    echo 'case :$PATH: in *:"$SANDFAN_PREFIX/bin":*) ;; *) PATH=$PATH:$SANDFAN_PREFIX/bin ;; esac'
  } >bash-env
  printf '%s' "$1" >bin/sandfan-report && chmod +x bin/sandfan-report || exit
fi
printf '%s' "$PATH"
