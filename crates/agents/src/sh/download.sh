# Downloads, with whatever the image has.
# Inputs: PIP_INDEX_URL

# Prints what is at the URL $1.
get() {
  if command -v curl >/dev/null; then
    curl -fsSL --retry 3 "$1"
  elif command -v wget >/dev/null; then
    wget -qO- "$1"
  elif command -v python3 >/dev/null; then
    python3 -c 'import shutil, sys, urllib.request as r; shutil.copyfileobj(r.urlopen(sys.argv[1]), sys.stdout.buffer)' "$1"
  else
    fail "that takes curl, wget or python3"
  fi
}

# Saves version $2 of the Python package $1 as $1.whl, from a wheel whose name matches $3. It needs no pip.
get_wheel() (
  index=${PIP_INDEX_URL:-https://pypi.org/simple}
  page=${index%/}/$1/
  get "$page" >"$1.index" || fail "the package index cannot be reached (see PIP_INDEX_URL, \`network\` and \`allow\`)"
  link=$(tr '"' '\n' <"$1.index" | grep -F -- "-$2-" | grep -E "^[^<> ]*$3[^/]*\.whl#sha256=" | head -n 1)
  rm -f "$1.index"
  [ -n "$link" ] || fail "the index has no $1 $2 for this system and its $(uname -m)"
  while [ "${link#../}" != "$link" ]; do link=${link#../} page=${page%/*/}/; done
  case $link in
    http://* | https://*) url=$link ;;
    /*) url=$(echo "$page" | cut -d/ -f1-3)$link ;;
    *) url=$page$link ;;
  esac
  get "${url%%#*}" >"$1.whl" || fail "the download failed"
  [ "$(sha256sum <"$1.whl")" = "${link##*=}  -" ] || fail "the download does not match its checksum"
)
