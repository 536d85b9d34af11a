//! Calls to the fake, and the faults that they can meet.

use std::path::PathBuf;
use std::time::Duration;

use sandfan_core::{Command, Error, JobId, Result, WorkspaceId};
use tokio::time::sleep;

use crate::FakeProvider;

/// A kind of call that would reach a real backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Operation {
    /// Checking the provider.
    Check,
    /// Creating a workspace.
    Create,
    /// Listing workspaces.
    List,
    /// Attaching to a workspace, or reopening it.
    Attach,
    /// Removing or destroying a workspace.
    Remove,
    /// Starting a command with `exec`, `stream` or a terminal.
    Exec,
    /// Fetching a diff.
    FetchDiff,
    /// Reading a file.
    Download,
    /// Writing a file.
    Upload,
    /// Putting off a workspace's expiry.
    KeepAlive,
    /// Starting a job.
    StartJob,
    /// Following a job or waiting for it. The reply is the job's end.
    FollowJob,
    /// Sending a job a message or the end of its input.
    SendToJob,
    /// Stopping a job.
    StopJob,
    /// Killing everything in a workspace.
    KillAll,
    /// Asking for the URL of a port.
    Endpoint,
    /// Pausing a workspace.
    Pause,
    /// Taking a snapshot.
    TakeSnapshot,
    /// Listing snapshots.
    ListSnapshots,
    /// Removing a snapshot.
    RemoveSnapshot,
    /// Creating a checkpoint.
    CreateCheckpoint,
    /// Restoring a checkpoint.
    RestoreCheckpoint,
}

/// One call to the fake. It is recorded when it begins, whether or not it has an effect.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Call {
    /// What was asked.
    pub operation: Operation,
    /// The workspace that it concerns, if any.
    pub workspace: Option<WorkspaceId>,
    /// The job that it concerns, if any.
    pub job: Option<JobId>,
    /// The command that it asked to start, if any.
    pub command: Option<Command>,
    /// The file that it asked to read or write, if any.
    pub path: Option<PathBuf>,
}

impl Call {
    pub(crate) fn new(operation: Operation) -> Self {
        Self { operation, workspace: None, job: None, command: None, path: None }
    }

    pub(crate) fn on(workspace: &WorkspaceId, operation: Operation) -> Self {
        Self { workspace: Some(workspace.clone()), ..Self::new(operation) }
    }
}

/// Something that goes wrong with one call.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Fault {
    /// The call waits before it has its effect. If its future is dropped meanwhile, it has none.
    DelayBefore(Duration),
    /// The call has its effect, and the reply is late.
    DelayAfter(Duration),
    /// The call fails, and has no effect.
    FailBefore(Error),
    /// The call has its effect, and the caller gets this error in place of the reply.
    FailAfter(Error),
    /// The call's workspace [vanishes](FakeProvider::vanish) just before the effect.
    Vanish,
}

impl FakeProvider {
    /// Records `call`, and performs its effect between the faults that it meets.
    pub(crate) async fn perform<T>(&self, call: Call, effect: impl Future<Output = Result<T>>) -> Result<T> {
        let faults = self.begin(call).await?;
        let result = effect.await;
        finish(faults).await?;
        result
    }

    /// Records `call` and applies the faults that come before its effect. Returns the rest, for [`finish`].
    pub(crate) async fn begin(&self, call: Call) -> Result<Vec<Fault>> {
        let faults = self.faults_for(&call);
        for fault in &faults {
            match (fault, &call.workspace) {
                (Fault::DelayBefore(delay), _) => sleep(*delay).await,
                (Fault::FailBefore(error), _) => return Err(error.clone()),
                (Fault::Vanish, Some(workspace)) => self.vanish(workspace),
                _ => {}
            }
        }
        Ok(faults)
    }
}

/// Applies the faults that come after a call's effect.
pub(crate) async fn finish(faults: Vec<Fault>) -> Result<()> {
    for fault in faults {
        match fault {
            Fault::DelayAfter(delay) => sleep(delay).await,
            Fault::FailAfter(error) => return Err(error),
            _ => {}
        }
    }
    Ok(())
}
