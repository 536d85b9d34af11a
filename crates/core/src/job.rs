use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use serde::{Deserialize, Serialize};

use crate::id::{checked_string, is_slug};
use crate::process::opaque_debug;
use crate::{Chunk, Command, Error, ExitStatus, Result};

/// The caller's name for a job, unique in its workspace: `a-z`, `0-9` and `-`, 48 at most.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct JobId(String);

checked_string!(JobId, is_slug, "a job id (a-z, 0-9 and `-`, at most 48 characters)");

/// The jobs of a workspace: commands that outlive the connection that started them.
#[async_trait]
pub trait Jobs: Send + Sync {
    /// Starts `command` as the job `id`, unless that job was started before. Either way it returns
    /// the job, so repeating the call after a lost reply never runs the command twice.
    ///
    /// The job enforces its own timeout. It is refused as [`stream`](crate::Workspace::stream) would
    /// refuse it, and the id then stays free.
    async fn start(&self, id: &JobId, command: &Command) -> Result<Job>;

    /// Returns the job `id`, with no I/O. If it was never started, the job's methods fail with
    /// [`NotFound`](crate::ErrorKind::NotFound).
    fn attach(&self, id: &JobId) -> Job;

    /// Kills every job and command, with all that they left in the background, and returns once
    /// they are dead. The workspace stays usable, and nothing changes its files any more.
    async fn kill_all(&self) -> Result<()>;
}

/// How many bytes of each stream a reader already has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offsets {
    /// Bytes of stdout.
    pub stdout: u64,
    /// Bytes of stderr.
    pub stderr: u64,
}

/// How a job ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum JobEnd {
    /// The command ended.
    Exited(ExitStatus),
    /// The job died with no status, as when its machine restarts. It is not run again.
    Lost,
}

/// One step of [`Job::follow`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum JobEvent {
    /// More output.
    Output(Chunk),
    /// Output past [`Job::SPOOL_LIMIT`], or that the disk had no room for, was dropped.
    Truncated,
    /// The last event.
    End(JobEnd),
}

/// The events of a job. It ends after [`JobEvent::End`] or an error.
pub type JobEvents = BoxStream<'static, Result<JobEvent>>;

/// A provider's side of a [`Job`].
#[async_trait]
pub trait JobControl: Send + Sync + 'static {
    /// See [`Job::follow`].
    fn follow(&self, from: Offsets) -> JobEvents;

    /// See [`Job::wait`].
    async fn wait(&self) -> Result<JobEnd>;

    /// See [`Job::send`]; `None` is [`Job::close_stdin`].
    async fn send(&self, number: u64, message: Option<Bytes>) -> Result<()>;

    /// See [`Job::stop`].
    async fn stop(&self, grace: Duration) -> Result<()>;
}

/// A command that runs detached in its workspace, with its output and status kept there.
///
/// Dropping a `Job` ends nothing. Its methods ride out dropped connections.
#[derive(Clone)]
pub struct Job(Arc<dyn JobControl>);

impl Job {
    /// Each stream is kept up to this many bytes, or more.
    pub const SPOOL_LIMIT: u64 = 2 * 1024 * 1024 * 1024;

    /// Wraps a provider's job.
    pub fn new(control: impl JobControl) -> Self {
        Self(Arc::new(control))
    }

    /// Streams the output after `from`, each byte once and in order, and then the end. Any number
    /// of readers may follow a job, also after it has ended. None of them slows it down.
    pub fn follow(&self, from: Offsets) -> JobEvents {
        self.0.follow(from)
    }

    /// Waits for the end, without polling.
    pub async fn wait(&self) -> Result<JobEnd> {
        self.0.wait().await
    }

    /// Sends message `number` to a job started with [`piped_stdin`](Command::piped_stdin).
    ///
    /// Numbers count from 0. The job reads each message once, in order of number, however often and
    /// in whatever order they are sent. A message sent after the end is ignored.
    pub async fn send(&self, number: u64, message: impl Into<Bytes>) -> Result<()> {
        self.0.send(number, Some(message.into())).await
    }

    /// Sends end of input in the place of message `number`.
    pub async fn close_stdin(&self, number: u64) -> Result<()> {
        self.0.send(number, None).await
    }

    /// Ends the job's process tree: `TERM`, up to `grace` to exit, then `KILL`. Returns once the
    /// tree is dead. After the job's end, this stops what it left in the background.
    pub async fn stop(&self, grace: Duration) -> Result<()> {
        self.0.stop(grace).await
    }
}

opaque_debug!(Job);
