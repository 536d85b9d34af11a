use std::collections::VecDeque;
use std::path::PathBuf;
use std::time::Duration;

use sandfan_core::{Bytes, Error, ExitCause, ExitStatus, JobEnd};

/// What a command does, as steps that happen in the order in which they were added.
///
/// After its last step the command exits with 0. If it is stopped or times out, the remaining steps
/// do not happen.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Reply {
    pub(crate) steps: VecDeque<Step>,
    pub(crate) refusal: Option<Error>,
}

#[derive(Clone, Debug)]
pub(crate) enum Step {
    Stdout(Bytes),
    Stderr(Bytes),
    Write(PathBuf, Bytes),
    Remove(PathBuf),
    Sleep(Duration),
    ReadStdin,
    End(JobEnd),
}

impl Reply {
    /// A command that does nothing and succeeds at once.
    pub fn new() -> Self {
        Self::default()
    }

    /// A command that does not start, as when its program is missing. A job's id stays free.
    pub fn refuse(error: Error) -> Self {
        Self { steps: VecDeque::new(), refusal: Some(error) }
    }

    /// Prints to stdout.
    pub fn stdout(self, bytes: impl Into<Bytes>) -> Self {
        self.then(Step::Stdout(bytes.into()))
    }

    /// Prints to stderr.
    pub fn stderr(self, bytes: impl Into<Bytes>) -> Self {
        self.then(Step::Stderr(bytes.into()))
    }

    /// Creates or replaces a file. The path is absolute, or relative to the command's working directory.
    pub fn write(self, path: impl Into<PathBuf>, content: impl Into<Bytes>) -> Self {
        self.then(Step::Write(path.into(), content.into()))
    }

    /// Removes a file, or all the files in a folder.
    pub fn remove(self, path: impl Into<PathBuf>) -> Self {
        self.then(Step::Remove(path.into()))
    }

    /// Takes this long on tokio's clock.
    pub fn sleep(self, duration: Duration) -> Self {
        self.then(Step::Sleep(duration))
    }

    /// Runs until it is stopped or times out.
    pub fn hang(self) -> Self {
        self.sleep(Duration::MAX)
    }

    /// Waits until the caller closes stdin. What the caller sent is in [`Execution::stdin`](crate::Execution::stdin).
    pub fn read_stdin(self) -> Self {
        self.then(Step::ReadStdin)
    }

    /// Exits with this code.
    pub fn exit(self, code: i32) -> Self {
        self.then(Step::End(JobEnd::Exited(ExitStatus::new(code, ExitCause::Exited))))
    }

    /// Dies with no status. A job ends as [`JobEnd::Lost`], and any other command with a transport error.
    pub fn lost(self) -> Self {
        self.then(Step::End(JobEnd::Lost))
    }

    fn then(mut self, step: Step) -> Self {
        self.steps.push_back(step);
        self
    }
}
