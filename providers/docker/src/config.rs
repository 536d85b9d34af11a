use std::path::PathBuf;

use sandfan_core::{Error, Result};
use sandfan_git::History;
use serde::Deserialize;

use crate::platform::Platform;

/// The settings of a [`DockerProvider`](crate::DockerProvider).
#[derive(Clone, Debug, Deserialize, smart_default::SmartDefault)]
#[serde(default, deny_unknown_fields)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct DockerConfig {
    /// The image, which is pulled if it is missing. [`DEFAULT_IMAGE`](Self::DEFAULT_IMAGE) by default.
    /// With `devcontainer`, it is an image that was built from that file.
    pub image: Option<String>,
    /// The platform of the image, such as `linux/amd64`. By default it is the dev container's, or
    /// `DOCKER_DEFAULT_PLATFORM`, or the daemon's own.
    pub platform: Option<String>,
    /// Whether to take the image, variables, user and hooks from the project's `devcontainer.json`.
    pub devcontainer: bool,
    /// Which `devcontainer.json` to read, from the project's root. By default it is found.
    pub devcontainer_file: Option<PathBuf>,
    /// The features and Compose services of the dev container to do without, by name.
    pub devcontainer_without: Vec<String>,
    /// Who runs commands: `NAME`, `UID` or `UID:GID`. The image's user by default.
    pub user: Option<String>,
    /// The most processes and threads in one container. 4096 by default.
    #[default(4096)]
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
    #[default(true)]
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
        if !self.devcontainer && (self.devcontainer_file.is_some() || !self.devcontainer_without.is_empty()) {
            return Err(Error::invalid("`devcontainer_file` and `devcontainer_without` need devcontainer = true"));
        }
        self.chosen_platform()?;
        if self.pids < 64 {
            return Err(Error::invalid("`pids` must be 64 or more: sandfan's own shells count too"));
        }
        self.image.as_deref().map_or(Ok(()), sandfan_process::check_image)
    }

    pub(crate) fn chosen_platform(&self) -> Result<Option<Platform>> {
        self.platform.as_ref().map(|text| Platform::parse(text, "`platform`")).transpose()
    }
}
