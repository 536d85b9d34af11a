# Unpacks the archive, which holds one entry, `item`, to $sf_path. Inside a folder it gets the name $sf_name.
# It is unpacked beside its target, so that each file can be renamed into place once all are whole.
# It is the main program of a shell of its own.
# Inputs: sf_archive sf_path sf_name
set -e
sf_staging=''
trap 'chmod -R u+w "$sf_staging" 2>/dev/null; rm -rf "$sf_archive" "$sf_staging"' EXIT
case $sf_path in */) mkdir -p "$sf_path" ;; esac
[ ! -d "$sf_path" ] || sf_path=$sf_path/$sf_name
sf_follow_links
sf_staging=${sf_path%/*}/.sandfan-copy-$$
[ ! -d "$sf_path" ] || sf_staging=$sf_path/.sandfan-copy-$$
mkdir -p "$sf_staging"
tar -xmf "$sf_archive" -C "$sf_staging"

if [ -d "$sf_staging/item" ] && [ -e "$sf_path" ]; then
  sf_path=$(cd "$sf_path" && pwd -P)
  chmod -R u+w "$sf_staging"
  (cd "$sf_staging/item" && find . -exec sh -ec 'for path; do
    if [ -d "$path" ] && [ ! -L "$path" ]; then mkdir -p "$0/$path"; fi
  done' "$sf_path" {} + && find . ! -type d -exec sh -ec 'for path; do
    [ ! -L "$0/$path" ] || rm "$0/$path"
    [ ! -d "$0/$path" ] || { echo "$0/$path is a folder" >&2; exit 1; }
    mv -f "$path" "$0/$path"
  done' "$sf_path" {} +)
else
  sf_copy_mode "$sf_staging/item"
  [ ! -d "$sf_path" ] || { echo "$sf_path is a folder" >&2; exit 1; }
  mv -f "$sf_staging/item" "$sf_path"
fi
