use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sandfan_cloud::settings;
use sandfan_core::{Error, Labels, Result, Secret};
use sandfan_git::History;
use serde::Deserialize;

/// The settings of a [`ModalProvider`](crate::ModalProvider).
#[derive(Clone, Debug, Deserialize, smart_default::SmartDefault)]
#[serde(default, deny_unknown_fields)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct ModalConfig {
    /// The app that holds the sandboxes, made if need be. `sandfan` by default.
    #[default("sandfan")]
    pub app: String,
    /// A registry's image, or the id (`im-...`) of one of Modal's. [`DEFAULT_IMAGE`](Self::DEFAULT_IMAGE) by default.
    #[default(Self::DEFAULT_IMAGE.into())]
    pub image: String,
    /// Shell commands, one line each, that are built into the image. Modal caches the result.
    pub setup: Vec<String>,
    /// The Modal secret that holds `REGISTRY_USERNAME` and `REGISTRY_PASSWORD` for a private image.
    pub registry_secret: Option<String>,
    /// Modal secrets, whose variables every command gets.
    pub secrets: Vec<String>,
    /// Modal volumes, by the path at which each is mounted.
    pub volumes: BTreeMap<String, String>,
    /// The region, such as `us-east`. Any by default.
    pub region: Option<String>,
    /// Further tags for each sandbox.
    pub tags: BTreeMap<String, String>,
    /// How long a sandbox lasts if its spec does not say. Modal cannot extend it. Four hours by default.
    #[serde(deserialize_with = "settings::duration")]
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    #[default(Duration::from_secs(4 * 3600))]
    pub lifetime: Duration,
    /// Added to each lifetime, in case Modal counts the wait for a machine against it. A sandbox that has
    /// waited this long is replaced by a new one, at the back of the line. 15 minutes by default.
    #[serde(deserialize_with = "settings::duration")]
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    #[default(Duration::from_secs(15 * 60))]
    pub queue_allowance: Duration,
    /// How long a sandbox that is [to be collected](sandfan_core::Spec::collect_within) waits, with no job
    /// and no client, before it moves its files to a volume and exits. One minute by default, ten at most.
    #[serde(deserialize_with = "settings::duration")]
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    #[default(Duration::from_secs(60))]
    pub park_after: Duration,
    /// If not empty, the only domains and IPv4 blocks that commands may connect to.
    pub allow: Vec<String>,
    /// GPU types that Modal has and this version does not know.
    pub extra_gpus: Vec<String>,
    /// The most creates in a second. 4 by default. It slows down by itself if Modal asks.
    #[default(4.0)]
    pub creates_per_second: f64,
    /// The environment, in place of `MODAL_ENVIRONMENT`.
    pub environment: Option<String>,
    /// The profile in `~/.modal.toml`, in place of `MODAL_PROFILE`.
    pub profile: Option<String>,
    /// The token's id, in place of `MODAL_TOKEN_ID`.
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    pub token_id: Option<Secret>,
    /// The token's secret, in place of `MODAL_TOKEN_SECRET`.
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    pub token_secret: Option<Secret>,
    /// The API's URL, in place of `MODAL_SERVER_URL`.
    pub server_url: Option<String>,
    /// The kind of client that we say we are. 7 by default, the number of Modal's early Go and JavaScript
    /// libraries. Today they send 9 and 8. There is no number for other clients.
    #[default(7)]
    pub client_type: u32,
    /// The version of Modal's Python SDK whose behaviour we claim. `1.0.0` by default, as its Go SDK does.
    #[default("1.0.0")]
    pub client_version: String,
    /// How much history a workspace gets.
    pub history: History,
    /// Whether Git LFS files get their content, where this machine has it. On by default.
    #[default(true)]
    pub lfs: bool,
    /// `.gitignore` patterns of ignored files to copy in.
    pub include: Vec<String>,
}

impl ModalConfig {
    /// Debian with git, curl and CA certificates, from Docker's official images.
    pub const DEFAULT_IMAGE: &str = settings::DEFAULT_IMAGE;
    /// The keys that a file in a repository must not set.
    pub const USER_KEYS: &[&str] = &["profile", "token_id", "token_secret", "server_url"];

    pub(crate) fn check(&self) -> Result<()> {
        let mut names = vec![&self.app];
        names.extend(self.secrets.iter().chain(self.volumes.values()).chain(&self.registry_secret));
        names.extend(self.tags.iter().flat_map(|(key, value)| [key, value]));
        if let Some(name) = names.iter().find(|name| !Labels::is_valid(name)) {
            return Err(Error::invalid(format!("{name:?} is not a name that Modal takes: {}", Labels::RULE)));
        }
        if let Some(key) = self.tags.keys().find(|key| key.starts_with("sandfan")) {
            return Err(Error::invalid(format!("the tag `{key}` starts with `sandfan`, as only our own may")));
        }
        if let Some(path) = self.volumes.keys().find(|path| !path.starts_with('/')) {
            return Err(Error::invalid(format!(
                "{path:?} is not an absolute path: write `volumes = {{ \"/data\" = \"NAME\" }}`"
            )));
        }
        // Each becomes a line of a Dockerfile.
        if self.setup.iter().any(|line| line.contains(['\n', '\r']) || line.trim_end().ends_with('\\')) {
            return Err(Error::invalid("each command in `setup` must be one line: join its parts with `&&`"));
        }
        if self.volumes.keys().any(|path| std::path::Path::new(crate::machine::FOLDER).starts_with(path)) {
            return Err(Error::invalid(
                "a volume there would hold the workspace itself: mount it elsewhere, as at /data",
            ));
        }
        if BTreeSet::from_iter(self.volumes.values()).len() < self.volumes.len() {
            return Err(Error::invalid("Modal mounts a volume at only one path: remove the others from `volumes`"));
        }
        settings::check_allow(&self.allow)?;
        settings::check_image(&self.image)?;
        settings::check_rate(self.creates_per_second)
    }
}
