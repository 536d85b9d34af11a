# Installs version $1 of Grok Build with xAI's own script.
# Inputs: arguments

command -v bash >/dev/null || fail "that takes bash"
command -v curl >/dev/null || command -v wget >/dev/null || fail "that takes curl or wget"
get https://x.ai/cli/install.sh >grok.sh || fail "x.ai cannot be reached (see \`network\` and \`allow\`)"
# The script keeps the program under the home folder, and edits the shell's profile there.
mkdir -p grok && HOME=$PWD/grok GROK_BIN_DIR=$PWD/bin bash grok.sh "$1" || fail "its install script failed"
rm -f grok.sh
