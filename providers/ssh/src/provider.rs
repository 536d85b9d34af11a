use std::path::Path;
use std::sync::Arc;

use sandfan_core::{Capabilities, Capability, Result, Spec, WorkspaceId, WorkspaceInfo, async_trait};
use sandfan_git::{Code, CodeIn};
use sandfan_kit::{Acquired, Backend, ManagedProvider};
use sandfan_process::{Folders, GpuSlots, Launcher, Shell, Tunnels};

use crate::pool::Pool;
use crate::transport::Ssh;
use crate::workspace::Folder;
use crate::{KIND, SshConfig, route};

/// Makes workspaces on one host. Clones share the provider and its connections.
#[derive(Clone, Debug)]
pub struct SshProvider(pub(crate) ManagedProvider<SshBackend>);

impl SshProvider {
    /// Makes a provider, or refuses a malformed host or user name.
    pub fn new(config: SshConfig) -> Result<Self> {
        route::check(&config)?;
        let code_in = CodeIn::new().history(config.history).lfs(config.lfs).include(&config.include);
        let root = config.root.as_deref().unwrap_or(Path::new(".sandfan"));
        let pool = Arc::new(Pool::new(config.clone()));
        let folders = Folders::new(KIND, Shell::new(Ssh(pool.clone())), root.strip_prefix("~").unwrap_or(root));
        let place = format!("{:?}", (KIND, &config.host, &config.user, config.port, root));
        let gpus = GpuSlots::new(&config.gpus, &place);
        let account = sandfan_core::digest(&place, 4);
        Ok(Self(ManagedProvider::new(SshBackend { pool, account, folders, code_in, gpus })))
    }
}

pub(crate) struct SshBackend {
    pool: Arc<Pool>,
    /// A digest of the settings that decide where its workspaces are.
    account: String,
    folders: Folders,
    code_in: CodeIn,
    gpus: GpuSlots,
}

impl SshBackend {
    fn folder(&self, launcher: Launcher) -> Result<Folder> {
        Ok(Folder { launcher: self.gpus.confine(launcher)?, pool: self.pool.clone(), tunnels: Tunnels::default() })
    }
}

/// Scripts are retried for minutes, so most methods first check the connection, which fails at once.
#[async_trait]
impl Backend for SshBackend {
    const KIND: &'static str = KIND;
    type Host = Folder;

    fn capabilities(&self) -> Capabilities {
        let gpu = (!self.gpus.is_empty()).then_some(Capability::Gpu);
        [Capability::Pty, Capability::Ports, Capability::Persistent].into_iter().chain(gpu).collect()
    }

    fn code_in(&self) -> &CodeIn {
        &self.code_in
    }

    fn validate(&self, spec: &Spec) -> Result<()> {
        self.gpus.validate(spec)
    }

    async fn acquire(&self, spec: &Spec, _: &Code) -> Result<Acquired<Folder>> {
        spec.get_cancel().unless(self.check()).await?;
        let exists = async |id, _| Ok(self.folders.list().await?.iter().any(|info| info.id == id));
        let _loan = self.gpus.borrow(spec, b"", exists).await?;
        let folder = self.folder(self.folders.launcher(spec.get_id()).await?)?;
        Ok(Acquired::of(folder, self.folders.claim(spec).await?))
    }

    async fn install(&self, folder: &mut Folder, spec: &Spec, code: &Code) -> Result<()> {
        let install = async {
            code.install(&folder.launcher).await?;
            folder.launcher.check_gpu_type(spec).await
        };
        folder.launcher.fill_unless(spec.get_cancel(), install).await
    }

    async fn mark_ready(&self, folder: &Folder) -> Result<()> {
        self.folders.mark_ready(folder.launcher.id()).await
    }

    async fn find(&self, id: &WorkspaceId) -> Result<Option<Folder>> {
        self.check().await?;
        self.folders.find(id).await?.map(|launcher| self.folder(launcher)).transpose()
    }

    async fn list(&self) -> Result<Vec<WorkspaceInfo>> {
        self.check().await?;
        self.folders.list().await
    }

    async fn release(&self, id: &WorkspaceId) -> Result<()> {
        self.folders.remove(id).await?;
        self.gpus.give_back();
        Ok(())
    }

    async fn check(&self) -> Result<()> {
        self.pool.check().await
    }

    async fn account(&self) -> Result<Option<String>> {
        Ok(Some(self.account.clone()))
    }
}
