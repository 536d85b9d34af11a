use std::ffi::OsStr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt};
use serde::{Deserialize, Serialize};

use crate::id::{checked_string, is_slug};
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

    /// [Starts](Self::start) the job and [follows](Job::follow_with_reports) it, on one connection where
    /// the provider can.
    async fn run(&self, id: &JobId, command: &Command, from: Offsets, reports_seen: u64) -> Result<(Job, JobEvents)> {
        let job = self.start(id, command).await?;
        let events = job.follow_with_reports(from, reports_seen);
        Ok((job, events))
    }

    /// The `PATH` that commands get, if this handle created the workspace and installed `sandfan-report` with it.
    fn known_path(&self) -> Option<&OsStr> {
        None
    }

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
    /// The text of the workspace's next report. Only [`Job::follow_with_reports`] gives these.
    Report(String),
    /// This provider cannot stream reports, so whoever wants them must ask the workspace.
    NoReports,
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

    /// See [`Job::follow_with_reports`]. The default starts with [`JobEvent::NoReports`].
    fn follow_with_reports(&self, from: Offsets, _reports_seen: u64) -> JobEvents {
        stream::iter([Ok(JobEvent::NoReports)]).chain(self.follow(from)).boxed()
    }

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
#[derive(Clone, derive_more::Debug)]
pub struct Job(#[debug(skip)] Arc<dyn JobControl>);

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

    /// Like [`follow`](Self::follow), and also streams what any command in the workspace passes to
    /// `sandfan-report`: each report after the first `reports_seen`, once and in order. The job's end does
    /// not wait for the last ones, which [`stop_and_fetch`](crate::Workspace::stop_and_fetch) returns.
    pub fn follow_with_reports(&self, from: Offsets, reports_seen: u64) -> JobEvents {
        self.0.follow_with_reports(from, reports_seen)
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
