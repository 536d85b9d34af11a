# Replaces a file by renaming a whole copy over it, so that a failure leaves the old one.
# Inputs: sf_token sf_work sf_state sf_path
cd "$sf_work" 2>/dev/null || sf_fail workspace_lost "the work tree no longer exists"
[ ! -e "$sf_path" ] || [ -f "$sf_path" ] || sf_fail invalid_input "$sf_path exists and is not a regular file"
sf_follow_links || exit
sf_new=$sf_state/run/upload.$sf_token
sf_beside=${sf_path%/*}/.sandfan-upload.$sf_token
trap '[ ! -e "$sf_new" ] && [ ! -e "$sf_beside" ] || rm -f "$sf_new" "$sf_beside"' EXIT
sf_receive "$sf_new"

if [ ! -e "$sf_path" ]; then
  mkdir -p "${sf_path%/*}/" || exit
elif [ ! -w "$sf_path" ]; then
  sf_fail other "$sf_path is read-only"
elif [ ! -w "${sf_path%/*}/" ]; then
  # Nothing can be renamed in this folder.
  cat "$sf_new" >"$sf_path"
  exit
fi
# Between two file systems, the first move is a copy.
sf_copy_mode "$sf_new" && mv "$sf_new" "$sf_beside" && mv -f "$sf_beside" "$sf_path"
