//! Keeps a workspace that can expire alive for as long as its task needs it, and not much longer.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use sandfan_core::{AnyWorkspace, Cancel, ErrorKind, Workspace};
use sandfan_plan::TaskSpec;

use crate::context::TaskContext;
use crate::host::Opened;

const RENEW_EVERY: Duration = Duration::from_secs(60);
const TIME_TO_SAVE: Duration = Duration::from_secs(60);
/// How long someone has to get to a workspace that is kept.
const KEPT_FOR: Duration = Duration::from_secs(3600);

/// Renews the workspace until this is dropped. If it is about to expire all the same, this raises `expiring`,
/// so that the task is stopped in time for its work to be saved.
pub(super) async fn renew(task: Arc<TaskContext>, workspace: AnyWorkspace, is_inherited: bool, expiring: Cancel) {
    let has_timeout = task.spec().timeout.is_some();
    // Only of a new workspace that was made for a timeout do we know that it has time.
    if has_timeout && !is_inherited {
        tokio::time::sleep(RENEW_EVERY).await;
    }
    let extend_by = async |time| workspace.keep_alive(SystemTime::now() + time).await;
    let mut needs_warning = !has_timeout;
    loop {
        match extend_by(TaskSpec::LEASE).await {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                let least = extend_by(TIME_TO_SAVE + RENEW_EVERY).await;
                if least.is_err_and(|error| error.kind() == ErrorKind::Unsupported) {
                    expiring.cancel();
                } else if needs_warning {
                    needs_warning = false;
                    task.notice(format!("the task will be stopped before its workspace expires: {}", error.message()));
                }
            }
            Err(error) => tracing::debug!(%error, "cannot renew a workspace"),
            Ok(()) => {}
        }
        tokio::time::sleep(RENEW_EVERY).await;
    }
}

/// Gives a workspace that is kept some more time.
pub(super) async fn hold(task: &TaskContext, opened: Option<&Opened>) {
    let Some(opened) = opened else { return };
    let held = opened.for_commands().keep_alive(SystemTime::now() + KEPT_FOR);
    if let Err(error) = task.run.force_kill.unless(held).await {
        task.notice(format!("the workspace is kept, but may expire within the hour: {}", error.message()));
    }
}
