use std::ffi::{OsStr, OsString};
use std::fmt;
use std::os::unix::ffi::OsStringExt;

use sandfan_core::{Command, Payload};

/// Quotes `word` for a POSIX shell. Any bytes but zero stay as they are.
pub fn quote(word: impl AsRef<[u8]>) -> Vec<u8> {
    let mut quoted = vec![b'\''];
    for &byte in word.as_ref() {
        match byte {
            b'\'' => quoted.extend_from_slice(br"'\''"),
            _ => quoted.push(byte),
        }
    }
    quoted.push(b'\'');
    quoted
}

/// Shell code that is fixed at compile time, with values that it reads from variables. Values
/// therefore stay text, and reach no command line.
///
/// The code may call `sf_fail KIND MESSAGE`, where `KIND` is an
/// [`ErrorKind`](sandfan_core::ErrorKind) in snake case, and `sf_receive FILE`, which stores the
/// [input](Self::input). Comment lines and indentation are not sent.
#[derive(Clone, Default)]
#[must_use]
pub struct Script {
    variables: Vec<u8>,
    code: Vec<u8>,
    pub(crate) input: Payload,
    pub(crate) repeatable: bool,
}

impl Script {
    /// Starts a script with `code`.
    pub fn new(code: &'static str) -> Self {
        Self::default().then(code)
    }

    /// Appends code that shares its variables and functions with the rest of the script.
    pub fn then(mut self, code: &'static str) -> Self {
        for line in code.lines().map(str::trim_start).filter(|line| !line.is_empty() && !line.starts_with('#')) {
            self.code.extend_from_slice(line.as_bytes());
            self.code.push(b'\n');
        }
        self
    }

    /// Appends code that runs in a subshell, so that nothing which it sets outlasts it. If it fails, the script does.
    pub fn step(self, code: &'static str) -> Self {
        self.then("(").then(code).then(") || exit")
    }

    /// Sets a variable before any code runs. It is not exported.
    pub fn var(mut self, name: &'static str, value: impl AsRef<OsStr>) -> Self {
        self.variables.extend([name.as_bytes(), b"=", &quote(value.as_ref().as_encoded_bytes()), b"\n"].concat());
        self
    }

    /// Sets a variable to `1`, or to nothing.
    pub fn flag(self, name: &'static str, on: bool) -> Self {
        self.var(name, if on { "1" } else { "" })
    }

    /// Sets the variable to a list of quoted words, for `eval "set -- $name"`.
    pub fn list(self, name: &'static str, words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        let words: Vec<_> = words.into_iter().map(|word| quote(word.as_ref().as_encoded_bytes())).collect();
        self.var(name, OsString::from_vec(words.join(&b' ')))
    }

    /// Gives the script `$sf_size` bytes on stdin. No end of input follows them.
    pub fn input(mut self, input: Payload) -> Self {
        self.input = input;
        self
    }

    /// Says that running the script twice is harmless, so it is retried if its connection breaks.
    pub fn repeatable(mut self) -> Self {
        self.repeatable = true;
        self
    }

    /// Appends code that was built from quoted words.
    pub(crate) fn raw(mut self, code: &[u8]) -> Self {
        self.code.extend_from_slice(code);
        self.code.push(b'\n');
        self
    }

    /// Appends `other`: its variables to ours, and its code after ours. Its input replaces ours.
    pub fn join(mut self, other: &Self) -> Self {
        self.variables.extend_from_slice(&other.variables);
        self.code.extend_from_slice(&other.code);
        if !other.input.is_empty() {
            self.input = other.input.clone();
        }
        self.repeatable |= other.repeatable;
        self
    }

    pub(crate) fn text(&self) -> Vec<u8> {
        [self.variables.as_slice(), format!("sf_size={}\n", self.input.len()).as_bytes(), &self.code].concat()
    }

    /// The script as a command for any workspace. It has no `sf_fail` and no input, and its values
    /// show on the command line.
    pub(crate) fn command(&self) -> Command {
        Command::shell(OsString::from_vec(self.text()))
    }

    /// The script as the one line that [`BOOT`](crate::BOOT) reads.
    pub(crate) fn line(&self) -> Vec<u8> {
        let quoted = quote(self.text());
        let lines: Vec<_> = quoted.split(|&byte| byte == b'\n').collect();
        // The spaces keep bash from reading past the newline to complete a broken character.
        [b"sf_nl=${IFS#??}; eval ", lines.join(&br#"'"$sf_nl"'"#[..]).as_slice(), b"   \n"].concat()
    }
}

impl fmt::Debug for Script {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Script").field("input", &self.input).finish_non_exhaustive()
    }
}
