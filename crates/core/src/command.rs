use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;
use secrecy::{ExposeSecret, SecretSlice};

use crate::text::shorten;
use crate::{Error, ErrorKind, Result};

/// A program to run in a workspace, as plain data.
///
/// Arguments arrive exactly as given: no shell reads them. Use [`Command::shell`] for a shell line.
///
/// ```
/// # use sandfan_core::Command;
/// # use std::time::Duration;
/// let test = Command::new("cargo").args(["test", "--quiet"]).timeout(Duration::from_secs(600));
/// assert_eq!(test.get_argv().len(), 3);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Command {
    argv: Vec<OsString>,
    env: BTreeMap<String, EnvValue>,
    cwd: Option<PathBuf>,
    stdin: Stdin,
    last_line: Option<String>,
    timeout: Option<Duration>,
    output_limit: usize,
}

/// What a command reads. It never inherits the caller's stdin.
#[derive(Clone, derive_more::Debug, Default)]
#[non_exhaustive]
pub enum Stdin {
    /// End of input at once.
    #[default]
    Empty,
    /// These bytes, then end of input.
    Bytes(#[debug("{} bytes", _0.len())] Bytes),
    /// Open until the caller closes it. [`exec`](crate::Workspace::exec) closes it at once.
    Piped,
}

/// What a command does to one environment variable. `Debug` never shows a value.
#[derive(Clone, Debug)]
pub struct EnvValue(Option<SecretSlice<u8>>);

impl EnvValue {
    /// The value, or `None` if the variable is removed.
    pub fn expose(&self) -> Option<&[u8]> {
        self.0.as_ref().map(ExposeSecret::expose_secret)
    }
}

impl Command {
    /// The longest argument or `NAME=value` pair, in bytes. Linux refuses more.
    pub const MAX_ARG_BYTES: usize = 128 * 1024 - 1;
    /// The most that all arguments and variables may hold together, in bytes.
    pub const MAX_TOTAL_BYTES: usize = 768 * 1024;
    /// How much of each output stream `exec` keeps unless told otherwise, in bytes.
    pub const DEFAULT_OUTPUT_LIMIT: usize = 16 * 1024 * 1024;

    /// Runs `program`: a path, or a name looked up in the command's own `PATH`.
    pub fn new(program: impl Into<OsString>) -> Self {
        Self {
            argv: vec![program.into()],
            env: BTreeMap::new(),
            cwd: None,
            stdin: Stdin::Empty,
            last_line: None,
            timeout: None,
            output_limit: Self::DEFAULT_OUTPUT_LIMIT,
        }
    }

    /// Runs `line` with `sh -c`.
    pub fn shell(line: impl Into<OsString>) -> Self {
        Self::new("sh").arg("-c").arg(line)
    }

    /// Adds an argument.
    pub fn arg(mut self, arg: impl Into<OsString>) -> Self {
        self.argv.push(arg.into());
        self
    }

    /// Adds arguments.
    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.argv.extend(args.into_iter().map(Into::into));
        self
    }

    /// Sets a variable. Every value is treated as a secret: it reaches no command line and no
    /// `Debug` output. Names are those of the shell: letters, digits and `_`.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<OsString>) -> Self {
        let value = value.into().into_encoded_bytes();
        self.env.insert(name.into(), EnvValue(Some(value.into())));
        self
    }

    /// Removes a variable that the command would otherwise inherit from the workspace.
    pub fn env_remove(mut self, name: impl Into<String>) -> Self {
        self.env.insert(name.into(), EnvValue(None));
        self
    }

    /// Sets the working directory: absolute, or relative to the work tree (the default).
    pub fn cwd(mut self, dir: impl Into<PathBuf>) -> Self {
        self.cwd = Some(dir.into());
        self
    }

    /// Gives the command these bytes to read, then end of input.
    pub fn input(mut self, bytes: impl Into<Bytes>) -> Self {
        self.stdin = Stdin::Bytes(bytes.into());
        self
    }

    /// Keeps stdin open for the caller to write to.
    pub fn piped_stdin(mut self) -> Self {
        self.stdin = Stdin::Piped;
        self
    }

    /// Like [`piped_stdin`](Self::piped_stdin), for a [job](crate::Jobs) that must be able to end with
    /// nobody attached. Its stdin also closes ten seconds after it has printed a line that matches
    /// `last_line`, a POSIX extended regular expression.
    pub fn piped_stdin_until(mut self, last_line: impl Into<String>) -> Self {
        self.last_line = Some(last_line.into());
        self.piped_stdin()
    }

    /// Stops the command's process tree after `limit`: `TERM`, two seconds' grace, then `KILL`.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.timeout = Some(limit);
        self
    }

    /// Sets how many bytes from the start of each stream `exec` keeps. `stream` loses none.
    pub fn output_limit(mut self, bytes: usize) -> Self {
        self.output_limit = bytes;
        self
    }

    /// The program, then its arguments. Never empty.
    pub fn get_argv(&self) -> &[OsString] {
        &self.argv
    }

    /// The variables that are set or removed, by name.
    pub fn get_env(&self) -> impl Iterator<Item = (&str, &EnvValue)> {
        self.env.iter().map(|(name, value)| (name.as_str(), value))
    }

    /// The working directory, if one was set.
    pub fn get_cwd(&self) -> Option<&Path> {
        self.cwd.as_deref()
    }

    /// What the command reads.
    pub fn get_stdin(&self) -> &Stdin {
        &self.stdin
    }

    /// What was given to [`piped_stdin_until`](Self::piped_stdin_until).
    pub fn get_last_line(&self) -> Option<&str> {
        self.last_line.as_deref()
    }

    /// The time limit, if one was set.
    pub fn get_timeout(&self) -> Option<Duration> {
        self.timeout
    }

    /// How much of each stream `exec` keeps.
    pub fn get_output_limit(&self) -> usize {
        self.output_limit
    }

    /// Refuses what some backend could not run, so that all of them refuse it alike.
    pub fn validate(&self) -> Result<()> {
        if self.argv[0].is_empty() {
            return Err(Error::invalid("the program's name is empty"));
        }
        let mut total = 0;
        let mut admit = |what: &dyn Fn() -> String, bytes: &[u8], extra: usize| {
            total += bytes.len() + extra + size_of::<usize>() + 1;
            if bytes.contains(&0) {
                Err(Error::invalid(format!("{} holds a zero byte; pass it on stdin", what())))
            } else if bytes.len() + extra > Self::MAX_ARG_BYTES || total > Self::MAX_TOTAL_BYTES {
                let limits = "128 KiB for one argument or variable, 768 KiB for all";
                let message = format!("{} is past the limit ({limits}); pass it on stdin or in a file", what());
                Err(Error::new(ErrorKind::TooLarge, message))
            } else {
                Ok(())
            }
        };
        for (index, arg) in self.argv.iter().enumerate() {
            admit(&|| format!("argument {index}"), arg.as_encoded_bytes(), 0)?;
        }
        for (name, value) in &self.env {
            Self::validate_env_name(name)?;
            admit(&|| format!("the variable {name}"), value.expose().unwrap_or_default(), name.len() + 1)?;
        }
        admit(&|| "the last line's pattern".into(), self.get_last_line().unwrap_or_default().as_bytes(), 0)?;
        let cwd = self.cwd.as_deref().map_or(OsStr::new(""), Path::as_os_str);
        admit(&|| "the working directory".into(), cwd.as_encoded_bytes(), 0)
    }

    /// Refuses a variable name that a POSIX shell would drop, or that starts with `sf_`.
    pub fn validate_env_name(name: &str) -> Result<()> {
        if name.starts_with("sf_") {
            return Err(Error::invalid("names that start with `sf_` are sandfan's own: rename the variable"));
        }
        let starts_well = name.starts_with(|first: char| !first.is_ascii_digit());
        if starts_well && name.chars().all(|char| char.is_ascii_alphanumeric() || char == '_') {
            return Ok(());
        }
        // What follows a `=` is probably a value, and may be a secret.
        let name = shorten(name.split_inclusive('=').next().unwrap_or(""), 60);
        Err(Error::invalid(format!(
            "{name:?} is not a variable name: use letters, digits and `_`, and start with no digit"
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn debug_shows_no_value_and_no_input() {
        let shown = format!("{:?}", Command::new("x").env("KEY", "hunter2").input("hunter3"));
        assert!(shown.contains("KEY") && !shown.contains("hunter") && !shown.contains("104"), "{shown}");
    }

    #[test]
    fn the_argument_limit_is_exact() {
        let with = |length| Command::new("x").arg("a".repeat(length)).validate().map_err(|e| e.kind());
        assert_eq!(with(Command::MAX_ARG_BYTES), Ok(()));
        assert_eq!(with(Command::MAX_ARG_BYTES + 1), Err(ErrorKind::TooLarge));
    }

    #[test]
    fn a_pair_given_as_a_name_is_refused_without_its_value() {
        let error = Command::validate_env_name("KEY=hunter2").unwrap_err();
        assert!(!error.to_string().contains("hunter2"));
    }
}
