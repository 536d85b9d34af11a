//! Keeps a workspace that can expire alive for as long as its task needs it, and not much longer.

use std::convert::Infallible;
use std::time::{Duration, SystemTime};

use sandfan_core::{AnyWorkspace, ErrorKind, Workspace};

use crate::Task;
use crate::attempt::Attempt;

/// For putting the code in and saving the work.
const MARGIN: Duration = Duration::from_secs(3 * 60);
/// How long a workspace outlives a runner that dies, unless its task's timeout gave it more.
const LEASE: Duration = Duration::from_secs(15 * 60);
const RENEW_EVERY: Duration = Duration::from_secs(60);
const TIME_TO_SAVE: Duration = Duration::from_secs(60);
/// How long someone has to get to a workspace that is kept.
const KEPT_FOR: Duration = Duration::from_secs(3600);

impl Task {
    /// How long its workspace must last: the timeout applies to each step. Nothing renews it during its create.
    pub(crate) fn lifetime(&self) -> Option<Duration> {
        let steps = 1 + u32::from(self.prepare.is_some()) + u32::from(self.verify.is_some());
        self.timeout.map(|timeout| timeout.saturating_mul(steps).saturating_add(MARGIN).max(LEASE))
    }
}

impl Attempt {
    /// Renews the workspace until this is dropped. If it is about to expire all the same, the task
    /// is stopped in time for its work to be saved.
    pub(crate) async fn renew(&self, workspace: &AnyWorkspace) -> Infallible {
        // With no timeout, we do not know what lifetime the provider has given it.
        if self.task.timeout.is_some() && !self.earlier.progress.is_under_way() {
            tokio::time::sleep(RENEW_EVERY).await;
        }
        let lasts = async |time| workspace.keep_alive(SystemTime::now() + time).await;
        let mut has_said = false;
        loop {
            match lasts(LEASE).await {
                Err(error) if error.kind() == ErrorKind::Unsupported => {
                    if lasts(TIME_TO_SAVE + RENEW_EVERY)
                        .await
                        .is_err_and(|error| error.kind() == ErrorKind::Unsupported)
                    {
                        self.expiring.cancel();
                    } else if self.task.timeout.is_none() && !std::mem::replace(&mut has_said, true) {
                        self.notice(format!(
                            "the task will be stopped before its workspace expires: {}",
                            error.message()
                        ));
                    }
                }
                Err(error) => tracing::debug!(%error, "cannot renew a workspace"),
                Ok(()) => {}
            }
            tokio::time::sleep(RENEW_EVERY).await;
        }
    }

    /// Gives a workspace that is kept some more time.
    pub(crate) async fn hold(&self, workspace: &AnyWorkspace) {
        if let Err(error) = self.shared.hurry.unless(workspace.keep_alive(SystemTime::now() + KEPT_FOR)).await {
            self.notice(format!("the workspace is kept, but may expire within the hour: {}", error.message()));
        }
    }
}
