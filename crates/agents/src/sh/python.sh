# Installs the requirement $1 in a virtual environment of its own.
# Inputs: arguments

if python3 -m venv "$PWD/$0" >/dev/null 2>&1; then
  pip=$0/bin/pip
else
  # Debian's Python has no pip to put in one. Pip can run from its own wheel.
  python3 -m venv --clear --without-pip "$PWD/$0" || fail "that takes Python 3.11 to 3.13"
  get_wheel pip 26.3.1 py3-none-any || exit
  pip=pip.whl/pip
fi
"$PWD/$0/bin/python" "$pip" install --quiet --only-binary :all: "$1" || fail "pip failed; it takes Python 3.11 to 3.13"
rm -f pip.whl
ln -sf "$PWD/$0/bin/$0" bin/
