# For replacing the file $sf_path by renaming a whole copy over it.
# Inputs: sf_path
# Outputs: sf_path

# Moves on to the file that a link leads to, so that the link itself stays.
sf_follow_links() {
  while [ -L "$sf_path" ] && [ -f "$sf_path" ]; do
    set -- "$(readlink "$sf_path")"
    case $1 in '') return 1 ;; /*) sf_path=$1 ;; *) sf_path=${sf_path%/*}/$1 ;; esac
  done
}

# sf_copy_mode COPY: gives the copy the mode of the file, if there is one.
sf_copy_mode() {
  [ ! -f "$sf_path" ] || chmod "$(stat -c %a "$sf_path" 2>/dev/null || stat -f %Lp "$sf_path")" "$1"
}
