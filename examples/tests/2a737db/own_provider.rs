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
use std::sync::Arc;

use sandfan::{
    AnyWorkspace, Capabilities, Capability, Command, Config, Diff, DiffOptions, Error, Files, Jobs, Kind, Process,
    Provider, Registry, Result, Spec, Workspace, WorkspaceId, WorkspaceInfo, async_trait,
};
use sandfan_conformance::Suite;
use sandfan_git::CodeIn;
use sandfan_process::{BOOT, Channel, Folders, Launcher, Shell, Transport};

const KIND: &str = "through";

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    command: Vec<String>,
    root: PathBuf,
}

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

#[derive(Clone)]
struct Through(Folders, Arc<CodeIn>);

#[async_trait]
impl Provider for Through {
    async fn create(&self, spec: &Spec) -> Result<AnyWorkspace> {
        Ok(AnyWorkspace::new(Folder::create(self, spec).await?))
    }

    async fn attach(&self, id: &WorkspaceId) -> Result<AnyWorkspace> {
        Ok(AnyWorkspace::new(Folder(self.0.attach(id).await?, self.clone())))
    }

    async fn remove(&self, id: &WorkspaceId) -> Result<()> {
        self.0.remove(id).await
    }

    async fn list(&self) -> Result<Vec<WorkspaceInfo>> {
        self.0.list().await
    }

    async fn check(&self) -> Result<()> {
        self.list().await.map(drop)
    }

    fn capabilities(&self) -> Capabilities {
        [Capability::Persistent].into()
    }

    fn kind(&self) -> &'static str {
        KIND
    }
}

struct Folder(Launcher, Through);

#[async_trait]
impl Workspace for Folder {
    type Provider = Through;

    async fn create(provider @ Through(folders, code_in): &Through, spec: &Spec) -> Result<Self> {
        provider.validate(spec)?;
        let code = code_in.pack(spec).await?;
        let fill = |launcher| async move { code.install(&launcher).await };
        Ok(Self(folders.create(spec, fill).await?, provider.clone()))
    }

    async fn destroy(&self) -> Result<()> {
        self.1.remove(self.id()).await
    }

    async fn fetch_diff_with(&self, options: &DiffOptions) -> Result<Diff> {
        sandfan_git::fetch_diff(&self.0, options).await
    }

    async fn stream(&self, command: &Command) -> Result<Process> {
        self.0.stream(command).await
    }

    fn jobs(&self) -> &dyn Jobs {
        &self.0
    }

    fn files(&self) -> &dyn Files {
        &self.0
    }

    fn id(&self) -> &WorkspaceId {
        self.0.id()
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let kind = Kind::new(KIND, |Settings { command, root }, _| {
        Ok(Through(Folders::new(KIND, Shell::new(Prefix(command)), root), CodeIn::new().into()))
    });
    // `command` runs on this machine, so no file in a repository may set it.
    let registry = Registry::default().with(kind.user_keys(&["command"]));
    let provider = Config::builder(".").registry(registry).standard_files()?.build()?.default_provider()?;
    let report = Suite::new(provider).parallel(8).filter(std::env::args().nth(1).unwrap_or_default()).run(|_| {}).await;
    println!("{report}");
    report.passed().then_some(()).ok_or_else(|| Error::other("the provider does not keep the contract"))
}
