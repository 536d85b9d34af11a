use std::sync::Arc;

use sandfan_core::{Endpoint, Ports, Result, async_trait};
use sandfan_kit::{Host, Managed};
use sandfan_process::{Launcher, Tunnels};

use crate::SshProvider;
use crate::channel::into_stream;
use crate::pool::{Pool, Purpose};
use crate::provider::SshBackend;

/// A folder on the host. Clones share the workspace and its tunnels.
#[derive(Clone, Debug)]
pub struct SshWorkspace(Managed<SshBackend>);

sandfan_kit::implement_traits!(SshProvider, SshWorkspace);

sandfan_kit::forward! {
    impl Ports for SshWorkspace, to |workspace| &workspace.0;
    async fn endpoint(&self, port: u16) -> Result<Endpoint>;
}

pub(crate) struct Folder {
    pub(crate) launcher: Launcher,
    pub(crate) pool: Arc<Pool>,
    pub(crate) tunnels: Tunnels,
}

#[async_trait]
impl Host for Folder {
    fn launcher(&self) -> &Launcher {
        &self.launcher
    }

    /// All workspaces share the host's ports.
    async fn endpoint(&self, port: u16) -> Result<Endpoint> {
        let pool = self.pool.clone();
        let forward = move |mut client| {
            let pool = pool.clone();
            async move {
                let (channel, _lease) = pool.open(Purpose::Port(port)).await?;
                tokio::io::copy_bidirectional(&mut client, &mut into_stream(channel)).await.ok();
                Ok(())
            }
        };
        self.tunnels.open(port, forward).await
    }
}
