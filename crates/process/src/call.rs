//! One script on one channel, from its first mark to its status.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::BoxStream;
use sandfan_core::text::one_line;
use sandfan_core::{Chunk, Error, ErrorKind, ExitCause, ExitStatus, Result, random_token};

use crate::frames::{Deframer, garbled};
use crate::{Frame, Script};

/// How long output may still trickle in after the wrapper was killed.
const LAST_OUTPUT: Duration = Duration::from_secs(2);
/// The longest lines are reports.
const MAX_LINE: usize = 1024 * 1024;
const MAX_EARLY_STDERR: usize = 16 * 1024 * 1024;
const MAX_COMPLAINT: usize = 8192;

pub(crate) fn new_token() -> String {
    random_token(12)
}

/// Puts `main` inside the wrapper. `hooks` defines `sf_before`, `sf_after` and `sf_linger`.
pub(crate) fn wrap(token: &str, one_stream: bool, hooks: &Script, main: &Script) -> Script {
    Script::new(include_str!("sh/prelude.sh"))
        .var("sf_token", token)
        .flag("sf_one_stream", one_stream)
        .join(hooks)
        .then("sf_main() {")
        .join(main)
        .then("}")
        .then(include_str!("sh/wrapper.sh"))
}

/// The output of a wrapper.
pub(crate) struct Call {
    frames: BoxStream<'static, Result<Frame>>,
    stdout: Deframer,
    stderr: Deframer,
    token: String,
    one_stream: bool,
    ready: VecDeque<Chunk>,
    shell_exit: Option<i32>,
    status: Option<ExitStatus>,
}

impl Call {
    pub(crate) fn new(frames: BoxStream<'static, Result<Frame>>, token: &str, one_stream: bool) -> Self {
        let (stdout, stderr) = (Deframer::new(token), Deframer::new(token));
        Self {
            frames,
            stdout,
            stderr,
            token: token.into(),
            one_stream,
            ready: VecDeque::new(),
            shell_exit: None,
            status: None,
        }
    }

    /// The next piece of output, or `None` at the end. Safe to cancel.
    pub(crate) async fn next(&mut self) -> Result<Option<Chunk>> {
        while self.ready.is_empty() && self.status.is_none() {
            self.read_frame().await?;
        }
        Ok(self.take_ready())
    }

    pub(crate) fn take_ready(&mut self) -> Option<Chunk> {
        self.ready.pop_front()
    }

    /// Reads one frame, which may make output ready or bring the status. Safe to cancel.
    pub(crate) async fn read_frame(&mut self) -> Result<()> {
        let killed = self.shell_exit.filter(|&code| code > 128);
        let frame = match killed {
            Some(_) => tokio::time::timeout(LAST_OUTPUT, self.frames.next()).await.unwrap_or(None),
            None => self.frames.next().await,
        };
        match frame.transpose()? {
            Some(Frame::Stdout(bytes)) => self.ready.extend(non_empty(self.stdout.push(bytes)?).map(Chunk::Stdout)),
            Some(Frame::Stderr(bytes)) => self.ready.extend(non_empty(self.stderr.push(bytes)?).map(Chunk::Stderr)),
            Some(Frame::Exit(code)) => self.shell_exit = Some(code),
            None => {
                // A command can kill its own wrapper, as `kill -KILL 0` does.
                let (Some(code), true) = (killed, self.stdout.has_begun()) else { return Err(self.cut_short()) };
                self.release();
                self.status = Some(ExitStatus::new(code, ExitCause::Exited));
            }
        }
        if self.one_stream || self.stderr.status().is_some() {
            self.status = self.status.or(self.stdout.status());
        }
        Ok(())
    }

    fn cut_short(&self) -> Error {
        let noise = [self.stdout.noise(), self.stderr.noise()].concat();
        match self.shell_exit {
            Some(code @ ..=128) if !self.stdout.has_begun() && !noise.is_empty() => {
                self.failure(ExitStatus::new(code, ExitCause::Exited), &noise)
            }
            Some(1..=125) if self.stdout.has_begun() => {
                Error::other("the workspace's shell failed: it may be out of processes")
            }
            _ => Error::new(ErrorKind::Transport, "the connection ended before the command's exit status arrived"),
        }
    }

    /// Whether output is held back as the possible start of the end mark.
    pub(crate) fn holds_data(&self) -> bool {
        self.stdout.holds_data() || self.stderr.holds_data()
    }

    /// Lets go of that output.
    pub(crate) fn release(&mut self) {
        self.ready.extend(non_empty(self.stdout.release_data()).map(Chunk::Stdout));
        self.ready.extend(non_empty(self.stderr.release_data()).map(Chunk::Stderr));
    }

    /// The status, once [`next`](Self::next) has returned `None`.
    pub(crate) fn status(&self) -> Result<ExitStatus> {
        self.status.ok_or_else(garbled)
    }

    /// Reads a line of stdout. A script that ends without one has failed.
    pub(crate) async fn read_line(&mut self) -> Result<String> {
        let mut line = Vec::new();
        let mut early_stderr = Vec::new();
        loop {
            match self.next().await? {
                Some(Chunk::Stdout(bytes)) => {
                    let end = memchr::memchr(b'\n', &bytes);
                    line.extend_from_slice(&bytes[..end.unwrap_or(bytes.len())]);
                    if let Some(end) = end {
                        self.put_back(Chunk::Stdout, bytes.slice(end + 1..));
                        self.put_back(Chunk::Stderr, early_stderr.into());
                        return Ok(String::from_utf8_lossy(&line).trim().to_owned());
                    }
                }
                Some(Chunk::Stderr(bytes)) => early_stderr.extend_from_slice(&bytes),
                None => return Err(self.failure(self.status()?, &early_stderr)),
            }
            if line.len() > MAX_LINE || early_stderr.len() > MAX_EARLY_STDERR {
                return Err(garbled());
            }
        }
    }

    fn put_back(&mut self, stream: fn(Bytes) -> Chunk, bytes: Bytes) {
        if !bytes.is_empty() {
            self.ready.push_front(stream(bytes));
        }
    }

    /// Reads the rest as the complaint of a script that failed.
    pub(crate) async fn into_failure(mut self, mut complaint: Vec<u8>) -> Error {
        loop {
            match self.next().await {
                Ok(Some(Chunk::Stdout(bytes) | Chunk::Stderr(bytes))) => keep_end(&mut complaint, &bytes),
                Ok(None) => return self.status().map_or_else(|error| error, |status| self.failure(status, &complaint)),
                Err(error) => return error,
            }
        }
    }

    /// The error of a script that ended badly: what it told `sf_fail`, with what its tools said.
    pub(crate) fn failure(&self, status: ExitStatus, stderr: &[u8]) -> Error {
        let stderr = String::from_utf8_lossy(stderr);
        let (detail, verdict) = stderr.rsplit_once(&format!("sandfan-error-{} ", self.token)).unwrap_or((&stderr, ""));
        let fallback = format!("a step in the workspace failed ({status})");
        let (kind, message) = verdict.split_once(' ').unwrap_or(("other", &fallback));
        match (one_line(message, 600), one_line(detail, 1000)) {
            (message, detail) if detail.is_empty() => Error::new(kind_named(kind), message),
            (message, detail) => Error::new(kind_named(kind), format!("{message}: {detail}")),
        }
    }
}

fn non_empty(bytes: Bytes) -> Option<Bytes> {
    if bytes.is_empty() { None } else { Some(bytes) }
}

/// Appends `more` to a complaint, and forgets its start once it is long.
pub(crate) fn keep_end(complaint: &mut Vec<u8>, more: &[u8]) {
    complaint.extend_from_slice(more);
    complaint.drain(..complaint.len().saturating_sub(MAX_COMPLAINT));
}

fn kind_named(name: &str) -> ErrorKind {
    match name {
        "not_found" => ErrorKind::NotFound,
        "program_not_found" => ErrorKind::ProgramNotFound,
        "workspace_lost" => ErrorKind::WorkspaceLost,
        "unsupported" => ErrorKind::Unsupported,
        "invalid_input" => ErrorKind::InvalidInput,
        "too_large" => ErrorKind::TooLarge,
        "transport" => ErrorKind::Transport,
        "corrupt" => ErrorKind::Corrupt,
        _ => ErrorKind::Other,
    }
}
