# Unpacks the program $3 from version $2 of the Python package $1.
# Inputs: arguments

if command -v unzip >/dev/null; then
  unpack() { unzip -qo "$1" -d "$2"; }
elif command -v python3 >/dev/null; then
  unpack() { python3 -m zipfile -e "$1" "$2"; }
else
  fail "that takes unzip or python3"
fi

libc=manylinux
! ls /lib/ld-musl-* >/dev/null 2>&1 || libc=musllinux
get_wheel "$1" "$2" "${libc}[^/]*$(uname -m)" || exit
unpack "$1.whl" "$0" || fail "it cannot be unpacked"
rm -f "$1.whl"
chmod -R u+x "$0" && ln -sf "$PWD/$0/$3" "bin/$0" && "$0" --version || fail "it does not run here"
