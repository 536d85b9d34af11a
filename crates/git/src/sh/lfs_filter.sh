# Stands in for the clean and smudge filters of Git LFS where that program is missing.
# Inputs: arguments SANDFAN_LFS_POINTERS
set -e
store=$(git rev-parse --git-common-dir)/lfs
mkdir -p "$store/tmp"
file=$store/tmp/sandfan.$$
trap 'rm -f "$file"' EXIT
cat >"$file"
size=$(($(wc -c <"$file")))
oid=
[ "$size" -ge 1024 ] || oid=$(sed -n '1{/^version https:/!q;};s/^oid sha256:\([0-9a-f]\{64\}\)$/\1/p' "$file")
object() { printf '%s/objects/%.2s/%.2s/%s' "$store" "$oid" "${oid#??}" "$oid"; }

if [ "$1" = smudge ] && [ -n "$oid" ] && [ -z "$SANDFAN_LFS_POINTERS" ] && [ -f "$(object)" ]; then
  cat "$(object)"
elif [ "$1" = smudge ] || [ -n "$oid" ] || [ "$size" = 0 ]; then
  cat "$file"
else
  oid=$(sha256sum <"$file" 2>/dev/null || shasum -a 256 <"$file")
  oid=${oid%% *}
  object=$(object)
  mkdir -p "${object%/*}"
  mv "$file" "$object"
  printf 'version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize %s\n' "$oid" "$size"
fi
