use std::borrow::Cow;
use std::fmt;

use bytes::Bytes;

/// A piece of a command's output. Pieces may split lines and UTF-8 characters anywhere.
///
/// Each stream is in order. The order between the two streams is not defined.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Chunk {
    /// Bytes from stdout.
    Stdout(Bytes),
    /// Bytes from stderr.
    Stderr(Bytes),
}

/// Why a command ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExitCause {
    /// It exited, or died of a signal.
    Exited,
    /// It was stopped at its [timeout](crate::Command::timeout).
    TimedOut,
    /// The kernel killed it at the workspace's memory limit.
    OutOfMemory,
}

/// How a command ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExitStatus {
    code: i32,
    cause: ExitCause,
}

impl ExitStatus {
    /// Makes a status.
    pub fn new(code: i32, cause: ExitCause) -> Self {
        Self { code, cause }
    }

    /// The exit code. Death by signal `n` is `128 + n`, as in a shell, on every backend.
    pub fn code(self) -> i32 {
        self.code
    }

    /// Why the command ended.
    pub fn cause(self) -> ExitCause {
        self.cause
    }

    /// Whether the command exited with 0 of its own accord.
    pub fn success(self) -> bool {
        self.code == 0 && self.cause == ExitCause::Exited
    }

    /// Whether the command was stopped at its timeout.
    pub fn timed_out(self) -> bool {
        self.cause == ExitCause::TimedOut
    }
}

impl fmt::Display for ExitStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.cause {
            ExitCause::Exited => write!(f, "exit code {}", self.code),
            ExitCause::TimedOut => f.write_str("timed out"),
            ExitCause::OutOfMemory => f.write_str("out of memory"),
        }
    }
}

/// What [`exec`](crate::Workspace::exec) collected.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Output {
    /// How the command ended.
    pub status: ExitStatus,
    /// The start of stdout, up to the [limit](crate::Command::output_limit).
    pub stdout: Bytes,
    /// The start of stderr, up to the limit.
    pub stderr: Bytes,
    /// How many bytes of stdout came after the limit and were dropped.
    pub stdout_dropped: u64,
    /// How many bytes of stderr came after the limit and were dropped.
    pub stderr_dropped: u64,
}

impl Output {
    /// Whether either stream was cut at the limit.
    pub fn truncated(&self) -> bool {
        self.stdout_dropped > 0 || self.stderr_dropped > 0
    }

    /// Stdout as text, with invalid UTF-8 replaced.
    pub fn stdout_text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.stdout)
    }

    /// Stderr as text, with invalid UTF-8 replaced.
    pub fn stderr_text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.stderr)
    }
}
