use sandfan_core::{Endpoint, Ports, Result, async_trait};
use sandfan_kit::{Host, Managed};
use sandfan_process::Launcher;

use crate::WorktreeProvider;
use crate::provider::Worktrees;

/// A git worktree, or a repository of its own if the source has none. Clones share the workspace.
#[derive(Clone, Debug)]
pub struct WorktreeWorkspace(Managed<Worktrees>);

sandfan_kit::implement_traits!(WorktreeProvider, WorktreeWorkspace);

sandfan_kit::forward! {
    impl Ports for WorktreeWorkspace, to |workspace| &workspace.0;
    async fn endpoint(&self, port: u16) -> Result<Endpoint>;
}

pub(crate) struct Worktree(pub(crate) Launcher);

#[async_trait]
impl Host for Worktree {
    fn launcher(&self) -> &Launcher {
        &self.0
    }

    /// All worktrees share this machine's ports.
    async fn endpoint(&self, port: u16) -> Result<Endpoint> {
        Ok(Endpoint::new(format!("http://127.0.0.1:{port}"), false))
    }
}
