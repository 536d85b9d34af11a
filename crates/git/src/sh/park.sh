# Moves included files out of the work tree and back.
sf_each() {
  [ -s "$sf_state/included" ] || return 0
  cd "$sf_work" && xargs -0 sh -ec "for path; do $1; done" "$sf_state/run/parked" <"$sf_state/included"
}

# shellcheck disable=SC2016
sf_park() {
  sf_each '[ -e "./$path" ] || [ -L "./$path" ] || continue
    target=$0/$path; mkdir -p "${target%/*}"; mv "./$path" "$target"'
}

# shellcheck disable=SC2016
sf_restore() {
  sf_each '[ -e "$0/$path" ] || [ -L "$0/$path" ] || continue; mv "$0/$path" "./$path"'
}
