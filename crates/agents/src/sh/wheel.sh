# Unpacks the program $3 from version $2 of the Python package $1. It needs no pip.

if command -v curl >/dev/null; then
  get() { curl -fsSL --retry 3 "$1"; }
elif command -v wget >/dev/null; then
  get() { wget -qO- "$1"; }
elif command -v python3 >/dev/null; then
  get() { python3 -c 'import shutil, sys, urllib.request as r; shutil.copyfileobj(r.urlopen(sys.argv[1]), sys.stdout.buffer)' "$1"; }
else
  fail "that takes curl, wget or python3"
fi
if command -v unzip >/dev/null; then
  unpack() { unzip -qo "$1" -d "$2"; }
elif command -v python3 >/dev/null; then
  unpack() { python3 -m zipfile -e "$1" "$2"; }
else
  fail "that takes unzip or python3"
fi

index=${PIP_INDEX_URL:-https://pypi.org/simple}
page=${index%/}/$1/
get "$page" >"$0.index" || fail "the package index cannot be reached (see PIP_INDEX_URL, \`network\` and \`allow\`)"
libc=manylinux
! ls /lib/ld-musl-* >/dev/null 2>&1 || libc=musllinux
link=$(tr '"' '\n' <"$0.index" | grep -F -- "-$2-" | grep -E "^[^<> ]*${libc}[^/]*$(uname -m)[^/]*\.whl#sha256=" | head -n 1)
[ -n "$link" ] || fail "the index has no $1 $2 for $libc on $(uname -m)"
while [ "${link#../}" != "$link" ]; do link=${link#../} page=${page%/*/}/; done
case $link in
  http://* | https://*) url=$link ;;
  /*) url=$(echo "$page" | cut -d/ -f1-3)$link ;;
  *) url=$page$link ;;
esac
get "${url%%#*}" >"$0.whl" || fail "the download failed"
[ "$(sha256sum <"$0.whl")" = "${link##*=}  -" ] || fail "the download does not match its checksum"
unpack "$0.whl" "$0" || fail "it cannot be unpacked"
rm -f "$0.whl" "$0.index"
chmod -R u+x "$0" && ln -sf "$PWD/$0/$3" "bin/$0" && "$0" --version || fail "it does not run here"
