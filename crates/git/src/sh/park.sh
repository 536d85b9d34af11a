# Moves included files out of the work tree, or with $sf_back into it again.
# Inputs: sf_work sf_state sf_back
[ -s "$sf_state/included" ] || exit 0
if [ -n "$sf_back" ]; then set -- "$sf_state/run/parked" .; else set -- . "$sf_state/run/parked"; fi
cd "$sf_work" && xargs -0 sh -ec 'from=$0 to=$1; shift
  for path; do
    [ -e "$from/$path" ] || [ -L "$from/$path" ] || continue
    target=$to/$path
    mkdir -p "${target%/*}"
    mv "$from/$path" "$target"
  done' "$@" <"$sf_state/included"
