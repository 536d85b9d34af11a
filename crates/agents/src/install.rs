//! Puts an agent's program in a sandbox, from its makers' own package.

use sandfan_core::Command;

/// A version that is named is the one whose output the tests read.
pub(crate) enum Package {
    /// A Python wheel that holds a program which needs no Python: its name, version, and the program's path in it.
    Wheel(&'static str, &'static str, &'static str),
    /// A requirement for pip.
    Python(&'static str),
    /// A package for npm.
    Node(&'static str),
}

const PYTHON: &str = r#"python3 -m venv "$SANDFAN_PREFIX/$0" || fail "that takes Python 3.11 to 3.13 with venv"
    "$SANDFAN_PREFIX/$0/bin/pip" install --quiet --only-binary :all: "$1" || fail "pip failed"
    ln -sf "$SANDFAN_PREFIX/$0/bin/$0" "$SANDFAN_PREFIX/bin/""#;
const NODE: &str =
    r#"command -v npm >/dev/null || fail "that takes npm"; npm install --global "$1" || fail "npm failed""#;

pub(crate) fn unless_there(program: &str, code: &str) -> Command {
    let start = r#"! command -v "$0" >/dev/null || exit 0
        fail() { echo "cannot install $0: $1; or choose an image that has it" >&2; exit 1; }
        echo "installing $0"
        export NPM_CONFIG_PREFIX="$SANDFAN_PREFIX"
        mkdir -p "$SANDFAN_PREFIX/bin" && cd "$SANDFAN_PREFIX" || fail "the home folder is not writable""#;
    Command::shell(format!("{start}\n{code}")).arg(program)
}

impl Package {
    pub(crate) fn installer(&self, program: &str) -> Command {
        match *self {
            Self::Wheel(name, version, path) => {
                unless_there(program, include_str!("sh/wheel.sh")).args([name, version, path])
            }
            Self::Python(requirement) => unless_there(program, PYTHON).arg(requirement),
            Self::Node(name) => unless_there(program, NODE).arg(name),
        }
    }
}
