//! Layers over a provider. Each adds one thing to the way in which a task's workspace is opened.
//!
//! | layer | adds |
//! |---|---|
//! | [`Recorded`](recorded::Recorded) | a record from before the workspace is created |
//! | [`SetUpCache`](set_up_cache::SetUpCache) | a start from a snapshot in which set-up is done |
//! | [`Paired`](pairing::Paired) | a worktree for an agent on the host, beside the remote workspace |

pub(crate) mod agent_program;
pub(crate) mod pairing;
pub(crate) mod recorded;
pub(crate) mod set_up_cache;

use sandfan_core::{Result, async_trait};
use sandfan_runner::Opened;

use crate::records::WorkspaceRecord;

#[async_trait]
pub(crate) trait Layer: Send + Sync {
    /// Creates the workspace that `record` describes. Doing so twice gives one workspace.
    async fn create(&self, record: WorkspaceRecord) -> Result<Opened>;

    /// Opens a workspace that has been created, or fails with an error that says it is gone.
    async fn reopen(&self, record: &WorkspaceRecord) -> Result<Opened>;
}
