# Installs the npm package $1, if Node's version matches the pattern $2. $3 says that in words.
# Inputs: arguments

found=$(node --version 2>/dev/null) || found=none
echo "$found" | grep -qE "$2" || fail "that takes $3, and this image has $found"
command -v npm >/dev/null || fail "that takes npm"
npm install --global "$1" || fail "npm failed"
