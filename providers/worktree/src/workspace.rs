use sandfan_core::{
    Command, Diff, DiffOptions, Endpoint, Files, Jobs, Output, Ports, Process, Pty, Result, Spec, Workspace,
    WorkspaceId, async_trait,
};
use sandfan_process::Launcher;

use crate::{KIND, WorktreeProvider};

/// A git worktree, or a repository of its own if the source has none. Clones share the workspace.
#[derive(Clone, Debug)]
pub struct WorktreeWorkspace {
    provider: WorktreeProvider,
    launcher: Launcher,
}

impl WorktreeWorkspace {
    pub(crate) fn new(provider: &WorktreeProvider, launcher: Launcher) -> Self {
        Self { provider: provider.clone(), launcher }
    }
}

#[async_trait]
impl Workspace for WorktreeWorkspace {
    type Provider = WorktreeProvider;

    async fn create(provider: &WorktreeProvider, spec: &Spec) -> Result<Self> {
        let launcher = provider.make(spec).await.map_err(|error| error.during(KIND, "create"))?;
        Ok(Self::new(provider, launcher))
    }

    async fn exec(&self, command: &Command) -> Result<Output> {
        self.launcher.exec(command).await
    }

    async fn stream(&self, command: &Command) -> Result<Process> {
        self.launcher.stream(command).await
    }

    async fn fetch_diff_with(&self, options: &DiffOptions) -> Result<Diff> {
        sandfan_git::fetch_diff(&self.launcher, options).await
    }

    async fn destroy(&self) -> Result<()> {
        self.provider.discard(self.id()).await.map_err(self.launcher.blame("destroy"))
    }

    fn id(&self) -> &WorkspaceId {
        self.launcher.id()
    }

    fn files(&self) -> &dyn Files {
        &self.launcher
    }

    fn jobs(&self) -> &dyn Jobs {
        &self.launcher
    }

    fn pty(&self) -> Option<&dyn Pty> {
        Some(&self.launcher)
    }

    fn ports(&self) -> Option<&dyn Ports> {
        Some(self)
    }
}

/// All worktrees share the host's ports.
#[async_trait]
impl Ports for WorktreeWorkspace {
    async fn endpoint(&self, port: u16) -> Result<Endpoint> {
        Ok(Endpoint::new(format!("http://127.0.0.1:{port}"), false))
    }
}
