# Stands in for a filter that encrypts, where its key is missing. New plain text stays in the git
# directory, and a commit gets only a line that names it. Content that is stored already passes.
# Inputs: arguments
set -e
store=$(git rev-parse --git-common-dir)/sandfan-withheld
mkdir -p "$store"
file=$store/new.$$
trap 'rm -f "$file"' EXIT
cat >"$file"

if [ "$1" = smudge ]; then
  id=$(head -c 100 "$file" | tr -d '\0' | sed -n '1s/^sandfan-withheld \([0-9a-f]\{40,\}\)$/\1/p')
  if [ -f "$store/$id" ]; then cat "$store/$id"; else cat "$file"; fi
elif id=$(git hash-object --no-filters --stdin <"$file") && git cat-file -e "$id" 2>/dev/null; then
  cat "$file"
else
  mv "$file" "$store/$id"
  echo "sandfan-withheld $id"
fi
