# What every script can use. Names start with `sf_`, to stay clear of a command's own variables.
# Inputs: sf_token sf_size

# sf_fail KIND MESSAGE: ends the script with an error of that kind. The token tells this line
# from a file's name that a tool has complained of.
sf_fail() {
  printf '\nsandfan-error-%s %s %s\n' "$sf_token" "$1" "$2" >&2
  exit 1
}

# sf_receive FILE: stores the script's input. Counting bytes needs no end of input, which some
# transports lose, and tells a cut transfer from a whole one.
sf_receive() {
  if [ "$sf_size" = 0 ]; then : >"$1"; else head -c "$sf_size" >"$1"; fi ||
    { rm -f "$1"; sf_fail other "cannot store a transfer"; }
  [ "$(($(wc -c <"$1")))" = "$sf_size" ] || { rm -f "$1"; sf_fail transport "a transfer was cut short"; }
}
