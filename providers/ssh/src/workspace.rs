use std::sync::Arc;

use sandfan_core::{
    Command, Diff, DiffOptions, Endpoint, Files, Jobs, Output, Ports, Process, Provider, Pty, Result, Spec, Workspace,
    WorkspaceId, async_trait,
};
use sandfan_process::{Launcher, Tunnels};

use crate::channel::into_stream;
use crate::pool::Purpose;
use crate::{KIND, SshProvider};

/// A folder on the host. Clones share the workspace and its tunnels.
#[derive(Clone, Debug)]
pub struct SshWorkspace {
    provider: SshProvider,
    launcher: Launcher,
    tunnels: Arc<Tunnels>,
}

impl SshWorkspace {
    pub(crate) fn new(provider: &SshProvider, launcher: Launcher) -> Self {
        Self { provider: provider.clone(), launcher, tunnels: Arc::default() }
    }
}

#[async_trait]
impl Workspace for SshWorkspace {
    type Provider = SshProvider;

    async fn create(provider: &SshProvider, spec: &Spec) -> Result<Self> {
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
        self.provider.remove(self.id()).await.map_err(self.launcher.blame("destroy"))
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

/// All workspaces share the host's ports.
#[async_trait]
impl Ports for SshWorkspace {
    async fn endpoint(&self, port: u16) -> Result<Endpoint> {
        let pool = self.provider.pool().clone();
        let forward = move |mut client| {
            let pool = pool.clone();
            async move {
                let (channel, _lease) = pool.open(Purpose::Port(port)).await?;
                tokio::io::copy_bidirectional(&mut client, &mut into_stream(channel)).await.ok();
                Ok(())
            }
        };
        self.tunnels.open(port, forward).await.map_err(self.launcher.blame("endpoint"))
    }
}
