//! A third party's provider, which is chosen by config and passes the suite.
//!
//! It reaches a machine through any command that leads to a shell there, such as `kubectl exec -i POD --`,
//! and keeps each workspace in a folder. `own_provider [FILTER]` runs the suite on the default provider,
//! so put this in your own `sandfan/config.toml`:
//!
//! ```toml
//! defaults.provider = "pod"
//! providers.pod = { kind = "through", command = ["kubectl", "exec", "-i", "my-pod", "--"], root = "/srv/sandfan" }
//! ```
#![allow(clippy::print_stdout)]

use std::path::PathBuf;

use sandfan::{
    Capabilities, Capability, Config, Error, Kind, Registry, Result, Spec, WorkspaceId, WorkspaceInfo, async_trait,
};
use sandfan_conformance::Suite;
use sandfan_git::{Code, CodeIn};
use sandfan_kit::{Acquired, Backend, ManagedProvider};
use sandfan_process::{BOOT, Channel, Folders, Launcher, Shell, Transport};

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    command: Vec<String>,
    root: PathBuf,
}

/// Starts a shell on the machine, by putting the user's command in front of it.
struct Prefix(Vec<String>);

#[async_trait]
impl Transport for Prefix {
    async fn open(&self) -> Result<Channel> {
        let (program, arguments) = self.0.split_first().ok_or_else(|| Error::invalid("`command` is empty"))?;
        let mut command = std::process::Command::new(program);
        command.args(arguments).args(["sh", "-c", BOOT]);
        Channel::spawn(command)
    }
}

/// Says where the workspaces are. The kit makes a `Provider` and a `Workspace` of it.
struct Through {
    folders: Folders,
    code_in: CodeIn,
}

#[async_trait]
impl Backend for Through {
    const KIND: &'static str = "through";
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
}

#[tokio::main]
async fn main() -> Result<()> {
    let kind = Kind::new(Through::KIND, |Settings { command, root }, _| {
        let folders = Folders::new(Through::KIND, Shell::new(Prefix(command)), root);
        Ok(ManagedProvider::new(Through { folders, code_in: CodeIn::new() }))
    });
    // `command` runs on this machine, so no file in a repository may set it.
    let registry = Registry::default().with(kind.user_keys(&["command"]));
    let provider = Config::builder(".").registry(registry).standard_files()?.build()?.default_provider()?;
    let filter = std::env::args().nth(1).unwrap_or_default();
    let report = Suite::new(provider).parallel(8).filter(filter).run(|_| {}).await;
    println!("{report}");
    if report.passed() { Ok(()) } else { Err(Error::other("the provider does not keep the contract")) }
}
