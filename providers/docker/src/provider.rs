use std::path::PathBuf;

use bollard::query_parameters::{ListImagesOptions, RemoveImageOptions};
use sandfan_core::{
    Capabilities, Capability, Error, ErrorKind, Network, Progress, Result, Snapshots, Spec, WorkspaceId, WorkspaceInfo,
    WorkspaceStatus, async_trait,
};
use sandfan_git::{Code, CodeIn};
use sandfan_kit::{Acquired, Backend, ManagedProvider, release_after};
use sandfan_process::{GpuSlots, Once, Shell};
use tokio::sync::OnceCell;

use crate::container::{self, Blueprint, Found};
use crate::daemon::Daemon;
use crate::devcontainer::DevContainer;
use crate::errors::Purpose;
use crate::platform::Platform;
use crate::transport::Exec;
use crate::workspace::Container;
use crate::{DockerConfig, KIND, images};

/// Snapshots are the tags of this image.
pub(crate) const SNAPSHOTS: &str = "sandfan-snapshot";

/// Makes containers on one daemon. Clones share the provider.
#[derive(Clone, Debug)]
pub struct DockerProvider(pub(crate) ManagedProvider<Containers>);

sandfan_kit::forward! {
    impl Snapshots for DockerProvider, to |provider| provider.0.backend();
    async fn origin(&self, spec: &Spec) -> Result<Option<String>>;
    async fn list(&self) -> Result<Vec<String>>;
    async fn remove(&self, name: &str) -> Result<()>;
}

pub(crate) struct Containers {
    project: PathBuf,
    config: DockerConfig,
    code_in: CodeIn,
    daemon: OnceCell<Daemon>,
    devcontainer: OnceCell<DevContainer>,
    blueprint: Once<Blueprint>,

    gpus: GpuSlots,
}

impl DockerProvider {
    /// Makes a provider, or refuses settings that contradict each other. `project` is the root of
    /// the repository whose `devcontainer.json` is meant.
    pub fn new(project: impl Into<PathBuf>, config: DockerConfig) -> Result<Self> {
        config.check()?;
        let code_in = CodeIn::new().history(config.history).lfs(config.lfs).include(&config.include);

        let daemon_names = ["DOCKER_HOST", "DOCKER_CONTEXT"].map(std::env::var_os);
        let gpus = GpuSlots::new(&config.gpus, format!("{:?}", (KIND, &config.host, daemon_names)));
        Ok(Self(ManagedProvider::new(Containers {
            project: project.into(),
            config,
            code_in,
            daemon: OnceCell::new(),
            devcontainer: OnceCell::new(),
            blueprint: Once::default(),
            gpus,
        })))
    }
}

impl Containers {
    async fn daemon(&self) -> Result<&Daemon> {
        self.daemon.get_or_try_init(|| Daemon::connect(self.config.host.as_deref())).await
    }

    async fn devcontainer(&self) -> Result<Option<&DevContainer>> {
        if !self.config.devcontainer {
            return Ok(None);
        }
        self.devcontainer.get_or_try_init(async || DevContainer::read(&self.project, &self.config)).await.map(Some)
    }

    async fn platform(&self) -> Result<Option<Platform>> {
        let of_file = self.devcontainer().await?.and_then(|file| file.platform.clone());
        match self.config.chosen_platform()?.or(of_file) {
            None => Platform::by_default(),
            chosen => Ok(chosen),
        }
    }

    /// Pulls or builds the provider's image, once for all its containers.
    async fn own_blueprint(&self, spec: &Spec) -> Result<Blueprint> {
        let make = async {
            let client = &self.daemon().await?.client;
            let platform = self.platform().await?;
            let made = match self.devcontainer().await? {
                Some(devcontainer) => devcontainer.blueprint(client, platform, spec).await?,
                None => {
                    let image = self.config.image.as_deref().unwrap_or(DockerConfig::DEFAULT_IMAGE);
                    images::ensure(client, image, platform.as_ref(), spec).await?;
                    Blueprint { image: image.into(), platform, ..Default::default() }
                }
            };
            Ok(Blueprint { user: self.config.user.clone().or(made.user), ..made })
        };
        spec.get_cancel().unless(self.blueprint.get(make)).await
    }

    /// What the spec's container starts from: its snapshot, or else the provider's image.
    async fn blueprint(&self, spec: &Spec) -> Result<Blueprint> {
        let Some(name) = spec.get_snapshot() else { return self.own_blueprint(spec).await };
        let set_up = if self.config.devcontainer { self.own_blueprint(spec).await?.set_up } else { None };
        Ok(Blueprint { image: name.into(), platform: self.platform().await?, set_up, ..Default::default() })
    }

    async fn has_snapshot(&self, name: &str) -> Result<bool> {
        Ok(Snapshots::list(self).await?.iter().any(|known| known == name))
    }

    /// Starts a container that was stopped.
    async fn open(&self, found: Found) -> Result<Container> {
        let daemon = self.daemon().await?;
        let exec = Exec { client: daemon.client.clone(), container: found.container };
        if found.info.status == WorkspaceStatus::Stopped {
            exec.revive().await?;
        }
        Ok(Container::new(exec.clone(), Shell::new(exec), &found.info.id, daemon.is_local))
    }
}

#[async_trait]
impl Backend for Containers {
    const KIND: &'static str = KIND;
    type Host = Container;

    fn capabilities(&self) -> Capabilities {
        use Capability::{Gpu, Isolation, Limits, NetworkPolicy, Persistent, Ports, Pty, Snapshot};
        [Isolation, Gpu, Limits, Pty, Ports, NetworkPolicy, Persistent, Snapshot].into()
    }

    fn validate(&self, spec: &Spec) -> Result<()> {
        self.gpus.validate(spec)?;
        match spec.get_resources() {
            resources if resources.network == Network::None && !resources.ports.is_empty() => {
                Err(Error::new(ErrorKind::Unsupported, "a container with no network cannot expose ports"))
            }
            resources if resources.memory.is_some_and(|bytes| bytes < 6 << 20) => {
                Err(Error::invalid("a container needs 6 MiB of memory or more: give a unit, as in \"2GB\""))
            }
            _ => Ok(()),
        }
    }

    fn code_in(&self) -> &CodeIn {
        &self.code_in
    }

    async fn account(&self) -> Result<Option<String>> {
        Ok(Some(self.daemon().await?.address_digest.clone()))
    }

    fn is_local(&self) -> bool {
        Daemon::would_be_local(self.config.host.as_deref())
    }

    async fn check(&self) -> Result<()> {
        self.daemon().await?;
        self.devcontainer().await?;
        self.platform().await.map(drop)
    }

    async fn acquire(&self, spec: &Spec, _: &Code) -> Result<Acquired<Container>> {
        let id = spec.get_id();
        let daemon = self.daemon().await?;
        let client = &daemon.client;
        match container::find(client, Some(id)).await?.into_iter().next() {
            Some(found) if found.info.status == WorkspaceStatus::Incomplete => container::remove(client, id).await?,
            Some(found) => return self.open(found).await.map(Acquired::Ready),
            None => {}
        }
        spec.report(Progress::Step("getting the image".into()));
        if let Some(name) = spec.get_snapshot()
            && !self.has_snapshot(name).await?
        {
            return Err(Error::new(ErrorKind::NotFound, format!("there is no snapshot {name:?}")));
        }
        let mut blueprint = self.blueprint(spec).await?;
        let exists = async |id, _| Ok(!container::find(client, Some(&id)).await?.is_empty());
        let loan = self.gpus.borrow(spec, b"", exists).await?;
        blueprint.gpus = loan.devices.clone();
        spec.report(Progress::Step("starting the container".into()));
        // Cancelling this could let a container appear after we had looked for it.
        match container::start(client, &self.config, &blueprint, spec).await {
            Ok((exec, shell)) => Ok(Acquired::New(Container::new(exec, shell, id, daemon.is_local))),
            Err(error) => release_after(self, id, &error).await.and(Err(error)),
        }
    }

    async fn install(&self, container: &mut Container, spec: &Spec, code: &Code) -> Result<()> {
        let Blueprint { image, set_up, .. } = self.blueprint(spec).await?;
        let install = async {
            code.install(&container.launcher).await.map_err(|error| match error.kind() {
                ErrorKind::Unsupported => Error::new(error.kind(), format!("the image {image}: {}", error.message())),
                _ => error,
            })?;
            container.launcher.check_gpu_type(spec).await?;
            if let Some(set_up) = set_up {
                *container = set_up.run(container.clone(), spec).await?;
            }
            Ok(())
        };
        // Removing the container ends whatever a cancelled install leaves running.
        spec.get_cancel().unless(install).await
    }

    async fn mark_ready(&self, container: &Container) -> Result<()> {
        container::mark_ready(&container.exec.client, &container.exec.container, container.launcher.id()).await
    }

    async fn list(&self) -> Result<Vec<WorkspaceInfo>> {
        Ok(container::find(&self.daemon().await?.client, None).await?.into_iter().map(|found| found.info).collect())
    }

    async fn find(&self, id: &WorkspaceId) -> Result<Option<Container>> {
        let found = container::find(&self.daemon().await?.client, Some(id)).await?;
        match found.into_iter().find(|found| found.info.status != WorkspaceStatus::Incomplete) {
            Some(found) => self.open(found).await.map(Some),
            None => Ok(None),
        }
    }

    async fn release(&self, id: &WorkspaceId) -> Result<()> {
        container::remove(&self.daemon().await?.client, id).await?;
        self.gpus.give_back();
        Ok(())
    }

    fn snapshots(&self) -> Option<&dyn Snapshots> {
        Some(self)
    }
}

#[async_trait]
impl Snapshots for Containers {
    /// A dev container's hooks run in every workspace, and may not bear running on their own result.
    async fn origin(&self, spec: &Spec) -> Result<Option<String>> {
        if self.config.devcontainer {
            return Ok(None);
        }
        let Blueprint { image, platform, user, .. } = self.own_blueprint(spec).await?;
        let image = self.daemon().await?.client.inspect_image(&image).await.to("inspect the image")?;
        // Some daemons give an image one id for all its platforms.
        let platform = Platform::parameter(platform.as_ref());
        Ok(Some(format!("{:?}{platform}", (image.id, user, self.config.allow_sudo))))
    }

    async fn list(&self) -> Result<Vec<String>> {
        let options = ListImagesOptions {
            filters: Some([("reference".into(), vec![SNAPSHOTS.into()])].into()),
            ..Default::default()
        };
        let images = self.daemon().await?.client.list_images(Some(options)).await.to("list snapshots")?;
        let tags = images.into_iter().flat_map(|image| image.repo_tags);
        // Podman puts `localhost/` in front.
        Ok(tags
            .filter_map(|tag| Some(format!("{SNAPSHOTS}:{}", tag.split_once(&format!("{SNAPSHOTS}:"))?.1)))
            .collect())
    }

    async fn remove(&self, name: &str) -> Result<()> {
        if !self.has_snapshot(name).await? {
            return Ok(());
        }
        let client = &self.daemon().await?.client;
        client.remove_image(name, None::<RemoveImageOptions>, None).await.if_there("remove the snapshot").map(drop)
    }
}
