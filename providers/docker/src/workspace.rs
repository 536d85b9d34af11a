use std::ffi::OsStr;
use std::time::Duration;

use bollard::models::ContainerConfig;
use bollard::query_parameters::{CommitContainerOptions, RestartContainerOptions};
use sandfan_core::{
    Command, Endpoint, Error, ErrorKind, Hint, Job, JobEvents, JobId, Jobs, Offsets, Ports, Result, Snapshot,
    SnapshotTag, Workspace, WorkspaceId, async_trait,
};
use sandfan_kit::{Host, Managed};
use sandfan_process::{Launcher, Shell};

use crate::errors::Purpose;
use crate::provider::{Containers, SNAPSHOTS};
use crate::transport::Exec;
use crate::{DockerProvider, KIND, container, states};

/// The daemon answers a commit only when it has copied the whole disk.
const COMMIT_TIME: Duration = Duration::from_secs(3600);

/// A container. Clones share the workspace.
#[derive(Clone, Debug)]
pub struct DockerWorkspace(Managed<Containers>);

sandfan_kit::implement_traits!(DockerProvider, DockerWorkspace);

sandfan_kit::forward! {
    impl Jobs for DockerWorkspace, to |workspace| workspace.jobs();
    fn attach(&self, id: &JobId) -> Job;
    fn known_path(&self) -> Option<&OsStr>;
    async fn run(&self, id: &JobId, command: &Command, from: Offsets, reports_seen: u64) -> Result<(Job, JobEvents)>;
    async fn start(&self, id: &JobId, command: &Command) -> Result<Job>;
    async fn kill_all(&self) -> Result<()>;
}

sandfan_kit::forward! {
    impl Ports for DockerWorkspace, to |workspace| &workspace.0;
    async fn endpoint(&self, port: u16) -> Result<Endpoint>;
}

sandfan_kit::forward! {
    impl Snapshot for DockerWorkspace, to |workspace| &workspace.0;
    async fn take(&self) -> Result<String>;
    async fn take_tagged(&self, tag: &SnapshotTag) -> Result<String>;
}

#[derive(Clone)]
pub(crate) struct Container {
    pub(crate) exec: Exec,
    pub(crate) launcher: Launcher,
    is_on_this_machine: bool,
}

impl Container {
    pub(crate) fn new(exec: Exec, shell: Shell, id: &WorkspaceId, is_on_this_machine: bool) -> Self {
        let launcher = Launcher::new(KIND, shell, id.clone(), container::layout());
        Self { exec, launcher, is_on_this_machine }
    }

    /// The same container, with none of the shells that are kept open between commands.
    pub(crate) fn with_new_shells(self) -> Self {
        let shell = Shell::new(self.exec.clone());
        Self::new(self.exec, shell, self.launcher.id(), self.is_on_this_machine)
    }

    /// The port on the daemon's loopback that leads to `port`.
    async fn published_port(&self, port: u16) -> Result<Option<u16>> {
        let details = states::inspect(&self.exec.client, &self.exec.container).await.to("inspect the container")?;
        let ports = details.network_settings.and_then(|settings| settings.ports);
        let bindings = ports.and_then(|mut ports| ports.remove(&format!("{port}/tcp"))).flatten();
        Ok(bindings.and_then(|mut bindings| bindings.pop()?.host_port?.parse().ok()))
    }
}

#[async_trait]
impl Host for Container {
    fn launcher(&self) -> &Launcher {
        &self.launcher
    }

    fn jobs(&self) -> &dyn Jobs {
        self
    }

    async fn endpoint(&self, port: u16) -> Result<Endpoint> {
        let Some(published) = self.published_port(port).await? else {
            let error = Error::new(ErrorKind::NotFound, format!("port {port} is not published"));
            return Err(error.with_hint(Hint::DeclarePort));
        };
        if !self.is_on_this_machine {
            let message = format!("the daemon is on another machine: forward port {published} of its loopback");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(Endpoint::new(format!("http://127.0.0.1:{published}"), false))
    }

    async fn take_snapshot(&self, tag: &SnapshotTag) -> Result<String> {
        let client = self.exec.client.clone().with_timeout(COMMIT_TIME);
        let options = CommitContainerOptions {
            container: Some(self.exec.container.clone()),
            repo: Some(SNAPSHOTS.into()),
            tag: Some(tag.to_string()),
            ..Default::default()
        };
        let commit =
            async move { client.commit_container(options, ContainerConfig::default()).await.to("take a snapshot") };
        sandfan_git::without_included_files(&self.launcher, commit).await?;
        Ok(format!("{SNAPSHOTS}:{tag}"))
    }
}

#[async_trait]
#[deny(clippy::missing_trait_methods)]
impl Jobs for Container {
    async fn start(&self, id: &JobId, command: &Command) -> Result<Job> {
        self.launcher.start(id, command).await
    }

    async fn run(&self, id: &JobId, command: &Command, from: Offsets, reports_seen: u64) -> Result<(Job, JobEvents)> {
        Jobs::run(&self.launcher, id, command, from, reports_seen).await
    }

    fn known_path(&self) -> Option<&OsStr> {
        self.launcher.known_path()
    }

    fn attach(&self, id: &JobId) -> Job {
        self.launcher.attach(id)
    }

    async fn kill_all(&self) -> Result<()> {
        match self.launcher.kill_all().await {
            // At the pids limit no script can run, but the daemon needs none.
            Err(error) if error.kind() == ErrorKind::Other => {
                let at_once = RestartContainerOptions { t: Some(0), ..Default::default() };
                let restarted = self.exec.client.restart_container(&self.exec.container, Some(at_once)).await;
                restarted.to("restart the container").map_err(|error| error.during(KIND, "kill"))
            }
            result => result,
        }
    }
}
