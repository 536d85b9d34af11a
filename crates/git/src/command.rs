//! The one place that builds a git command for the host.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Output, Stdio};

use sandfan_core::text::one_line;
use sandfan_core::{Context, Error, ErrorKind, ObjectId, Payload, Result};
use sandfan_process::{REPOSITORY_VARIABLES, Script};

use crate::settings::FALLBACK_IDENTITY;

/// Settings of the user's that would run their programs, start daemons, or make git give up on a
/// lock that another task holds for a moment. They are passed per command, and never stored.
const OVERRIDES: &[&str] = &[
    "core.hooksPath=/dev/null",
    "core.fsmonitor=",
    "core.untrackedCache=false",
    "core.splitIndex=false",
    "core.ignoreStat=false",
    "core.safecrlf=false",
    "core.quotePath=true",
    "core.filesRefLockTimeout=10000",
    "core.packedRefsTimeout=10000",
    "reftable.lockTimeout=10000",
    "add.ignoreErrors=false",
    "diff.suppressBlankEmpty=false",
    "color.ui=false",
    "gc.auto=0",
    "maintenance.auto=false",
];

/// Whether an entry of `git config --list -z` is one of [`OVERRIDES`].
pub(crate) fn is_override(entry: &[u8]) -> bool {
    OVERRIDES.iter().any(|setting| setting.replacen('=', "\n", 1).as_bytes().eq_ignore_ascii_case(entry))
}

/// `HUP`, `INT`, `QUIT` and `TERM`.
const INTERRUPTS: [i32; 4] = [1, 2, 3, 15];

/// Starts a script that can call `sf_git`, with the same settings as on the host.
pub(crate) fn git_script(code: &'static str) -> Script {
    let overrides: Vec<_> = OVERRIDES.iter().map(|setting| format!("-c {setting}")).collect();
    Script::new(include_str!("sh/git.sh")).var("sf_overrides", overrides.join(" ")).then(code)
}

/// Starts a script that can also turn a work tree into a commit with this `message`.
pub(crate) fn capture_script(message: &str) -> Script {
    git_script(include_str!("sh/capture.sh"))
        .var("sf_message", message.replace('\0', ""))
        .var("sf_name", FALLBACK_IDENTITY.0)
        .var("sf_email", FALLBACK_IDENTITY.1)
        .var("sf_tab", "\t")
}

#[must_use]
pub(crate) struct Git {
    command: tokio::process::Command,
    verb: &'static str,
    input: Option<Payload>,
}

/// What a git command that may fail had to say.
pub(crate) struct Outcome {
    verb: &'static str,
    pub(crate) code: Option<i32>,
    pub(crate) stdout: Vec<u8>,
    pub(crate) stderr: Vec<u8>,
}

impl Git {
    /// `git VERB`, run in `folder`. `VERB` may be several words.
    pub(crate) fn new(folder: &Path, verb: &'static str) -> Self {
        let mut command = tokio::process::Command::new("git");
        let pathspec_modes =
            ["GIT_GLOB_PATHSPECS", "GIT_ICASE_PATHSPECS", "GIT_LITERAL_PATHSPECS", "GIT_NOGLOB_PATHSPECS"];
        for name in REPOSITORY_VARIABLES.iter().chain(&pathspec_modes).chain(&["GIT_DIFF_OPTS"]) {
            command.env_remove(name);
        }
        command.envs([("LC_ALL", "C"), ("GIT_TERMINAL_PROMPT", "0"), ("GIT_NO_REPLACE_OBJECTS", "1")]);
        command.env("GIT_OPTIONAL_LOCKS", "0").arg("-C").arg(folder);
        command.args(OVERRIDES.iter().flat_map(|setting| ["-c", setting])).args(verb.split(' '));
        // In a group of its own, git finishes saving although the user presses Ctrl-C.
        command.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Self { command, verb, input: None }
    }

    pub(crate) fn arg(mut self, arg: impl AsRef<OsStr>) -> Self {
        self.command.arg(arg);
        self
    }

    pub(crate) fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(args);
        self
    }

    pub(crate) fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub(crate) fn input(mut self, input: impl Into<Payload>) -> Self {
        self.input = Some(input.into());
        self.command.stdin(Stdio::piped());
        self
    }

    /// Shares a lock with git, so that it is held until git is done even if we are killed.
    pub(crate) fn holding(mut self, lock: &File) -> Result<Self> {
        self.command.stdin(lock.try_clone().context(|| "cannot share a lock")?);
        Ok(self)
    }

    pub(crate) async fn outcome(mut self) -> Result<Outcome> {
        let mut output = self.output().await?;
        // A Ctrl-C can reach git in the moment before it has its own group. It has then done nothing.
        if output.status.signal().is_some_and(|signal| INTERRUPTS.contains(&signal)) {
            output = self.output().await?;
        }
        Ok(Outcome { verb: self.verb, code: output.status.code(), stdout: output.stdout, stderr: output.stderr })
    }

    /// Like [`run`](Self::run), for a caller that is not async. The command must need no input.
    pub(crate) fn run_blocking(mut self) -> Result<Vec<u8>> {
        let child = sandfan_process::spawn_blocking(self.command.as_std_mut()).map_err(cannot_start)?;
        let Output { status, stdout, stderr } = child.wait_with_output().context(|| "cannot read git's output")?;
        Outcome { verb: self.verb, code: status.code(), stdout, stderr }.checked()
    }

    async fn output(&mut self) -> Result<Output> {
        tracing::debug!(verb = self.verb, "git");
        let mut child = sandfan_process::spawn(&mut self.command).map_err(cannot_start)?;
        let stdin = child.stdin.take();
        let feed = async {
            if let (Some(mut stdin), Some(input)) = (stdin, &self.input) {
                // If git stops reading, its own complaint is the better one.
                input.write_to(&mut stdin).await.ok();
            }
        };
        tokio::join!(feed, child.wait_with_output()).1.context(|| "cannot read git's output")
    }

    /// Runs the command, and returns its stdout if it succeeds.
    pub(crate) async fn run(self) -> Result<Vec<u8>> {
        self.outcome().await?.checked()
    }

    /// For a command that exits with 1 to say "no" or "nothing".
    pub(crate) async fn optional(self) -> Result<Option<Vec<u8>>> {
        match self.outcome().await? {
            Outcome { code: Some(1), .. } => Ok(None),
            outcome => outcome.checked().map(Some),
        }
    }

    /// For a command that prints one object id.
    pub(crate) async fn object(self) -> Result<ObjectId> {
        parse_object(&self.run().await?)
    }

    /// Runs the command, with its stdout going to a temporary file.
    pub(crate) async fn spooled(mut self) -> Result<File> {
        let file = temporary_file()?;
        self.command.stdout(file.try_clone().context(|| "cannot share a temporary file")?).kill_on_drop(true);
        self.run().await.map(|_| file)
    }
}

impl Outcome {
    pub(crate) fn checked(self) -> Result<Vec<u8>> {
        if self.code == Some(0) { Ok(self.stdout) } else { Err(self.error()) }
    }

    /// Whether a line of git's complaint starts and ends so. What lies between may be a user's file name.
    pub(crate) fn says(&self, start: &str, end: &str) -> bool {
        String::from_utf8_lossy(&self.stderr).lines().any(|line| line.starts_with(start) && line.ends_with(end))
    }

    pub(crate) fn error(&self) -> Error {
        let name = self.verb.split(' ').find(|word| !word.starts_with('-') && !word.contains('=')).unwrap_or_default();
        Error::other(format!("git {name} failed: {}", one_line(&self.stderr, 1000)))
    }
}

fn cannot_start(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::NotFound => {
            Error::new(ErrorKind::ProgramNotFound, "git is not on PATH: install git 2.31 or later")
        }
        _ => Error::other("cannot start git").with_source(error),
    }
}

pub(crate) fn parse_object(output: &[u8]) -> Result<ObjectId> {
    String::from_utf8_lossy(output).trim().parse()
}

pub(crate) fn temporary_file() -> Result<File> {
    tempfile::tempfile().context(|| "cannot make a temporary file (see TMPDIR)")
}
