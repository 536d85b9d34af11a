//! The smallest whole provider, and the one to copy.
//!
//! A workspace is a plain folder that is reached only through `sh` and byte streams. It shares no
//! git objects and no environment with the host, so it behaves as a remote backend does. It is not
//! a sandbox.

use std::path::PathBuf;

use sandfan_core::{Capabilities, Capability, Result, Spec, WorkspaceId, WorkspaceInfo, async_trait};
use sandfan_git::{Code, CodeIn};
use sandfan_kit::{Acquired, Backend, Managed, ManagedProvider};
use sandfan_process::{BOOT, Channel, Folders, Launcher, Shell, Transport};

/// The provider's `kind` in a config file.
pub const KIND: &str = "reference";

/// Keeps workspaces in a folder on this machine. Clones share the provider.
#[derive(Clone, Debug)]
pub struct ReferenceProvider(ManagedProvider<Reference>);

/// A folder with a repository of its own. Clones share the workspace.
#[derive(Clone, Debug)]
pub struct ReferenceWorkspace(Managed<Reference>);

sandfan_kit::implement_traits!(ReferenceProvider, ReferenceWorkspace);

impl ReferenceProvider {
    /// Keeps workspaces under `root`, which is also their home folder.
    pub fn new(root: impl Into<PathBuf>) -> Self {
        Self::with_code_in(root, CodeIn::new())
    }

    /// Like [`new`](Self::new), with a choice of history and included files.
    pub fn with_code_in(root: impl Into<PathBuf>, code_in: CodeIn) -> Self {
        let root = root.into();
        let root = std::path::absolute(&root).unwrap_or(root);
        let folders = Folders::new(KIND, Shell::new(CleanShell { home: root.clone() }), &root);
        Self(ManagedProvider::new(Reference { root, folders, code_in }))
    }
}

/// Starts a shell with none of our environment but `PATH`.
struct CleanShell {
    home: PathBuf,
}

#[async_trait]
impl Transport for CleanShell {
    async fn open(&self) -> Result<Channel> {
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", BOOT]).current_dir("/").env_clear().env("HOME", &self.home);
        shell.envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        Channel::spawn(shell)
    }
}

struct Reference {
    root: PathBuf,
    folders: Folders,
    code_in: CodeIn,
}

#[async_trait]
impl Backend for Reference {
    const KIND: &'static str = KIND;
    type Host = Launcher;

    fn capabilities(&self) -> Capabilities {
        [Capability::Persistent].into()
    }

    fn code_in(&self) -> &CodeIn {
        &self.code_in
    }

    async fn acquire(&self, spec: &Spec, _: &Code) -> Result<Acquired<Launcher>> {
        let is_new = self.folders.claim(spec).await?;
        Ok(Acquired::of(self.folders.launcher(spec.get_id()).await?, is_new))
    }

    async fn mark_ready(&self, launcher: &Launcher) -> Result<()> {
        self.folders.mark_ready(launcher.id()).await
    }

    async fn find(&self, id: &WorkspaceId) -> Result<Option<Launcher>> {
        self.folders.find(id).await
    }

    async fn list(&self) -> Result<Vec<WorkspaceInfo>> {
        self.folders.list().await
    }

    async fn release(&self, id: &WorkspaceId) -> Result<()> {
        self.folders.remove(id).await
    }

    async fn account(&self) -> Result<Option<String>> {
        Ok(Some(sandfan_core::digest(self.root.as_os_str().as_encoded_bytes(), 4)))
    }

    fn is_local(&self) -> bool {
        true
    }
}
