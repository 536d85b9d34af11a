use sandfan_core::{Error, Result};
use sandfan_git::History;
use serde::Deserialize;

/// The settings of a [`DockerProvider`](crate::DockerProvider).
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct DockerConfig {
    /// The image, which is pulled if it is missing. [`DEFAULT_IMAGE`](Self::DEFAULT_IMAGE) by default.
    pub image: Option<String>,
    /// Whether to take the image, variables, user and hooks from the project's `devcontainer.json`.
    pub devcontainer: bool,
    /// Who runs commands: `NAME`, `UID` or `UID:GID`. The image's user by default.
    pub user: Option<String>,
    /// The most processes and threads in one container. 4096 by default.
    pub pids: u32,
    /// Whether `sudo` and other setuid programs work inside the container. Off by default.
    pub allow_sudo: bool,
    /// The daemon, as in `DOCKER_HOST`. By default it is found as the docker CLI finds it.
    pub host: Option<String>,
    /// The numbers of the GPUs to hand out, each to one workspace at a time. Without it, containers share them all.
    pub gpus: Vec<u32>,
    /// How much history a workspace gets.
    pub history: History,
    /// Whether Git LFS files get their content, where this machine has it. On by default.
    pub lfs: bool,
    /// `.gitignore` patterns of ignored files to copy in.
    pub include: Vec<String>,
}

impl DockerConfig {
    /// Debian with git, curl and CA certificates, from Docker's official images.
    pub const DEFAULT_IMAGE: &str = sandfan_process::DEFAULT_IMAGE;
    /// The keys that a file in a repository must not set.
    pub const USER_KEYS: &[&str] = &["host"];

    pub(crate) fn check(&self) -> Result<()> {
        if self.devcontainer && self.image.is_some() {
            return Err(Error::invalid("`devcontainer` chooses the image: remove it, or `image`"));
        }
        if self.pids < 64 {
            return Err(Error::invalid("`pids` must be 64 or more: sandfan's own shells count too"));
        }
        self.image.as_deref().map_or(Ok(()), sandfan_process::check_image)
    }
}

impl Default for DockerConfig {
    fn default() -> Self {
        let (image, user, host, history, include) = Default::default();
        Self {
            image,
            devcontainer: false,
            user,
            pids: 4096,
            allow_sudo: false,
            host,
            gpus: Vec::new(),
            history,
            lfs: true,
            include,
        }
    }
}
