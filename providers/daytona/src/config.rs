use std::path::PathBuf;
use std::time::Duration;

use sandfan_cloud::settings::{self, OnExpiry};
use sandfan_core::{Error, Result, Secret};
use sandfan_git::History;
use serde::Deserialize;

const DAY: Duration = Duration::from_secs(24 * 3600);

/// The settings of a [`DaytonaProvider`](crate::DaytonaProvider).
#[derive(Clone, Debug, Deserialize, smart_default::SmartDefault)]
#[serde(default, deny_unknown_fields)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct DaytonaConfig {
    /// A registry's image if it holds a `:` or a `/`, and otherwise the name or id of one in the
    /// project. [`DEFAULT_IMAGE`](Self::DEFAULT_IMAGE) by default.
    #[default(Self::DEFAULT_IMAGE.into())]
    pub image: String,
    /// The region, such as `us-east-ash-1`. The project's by default.
    pub region: Option<String>,
    /// The folder in the sandbox that holds `work` and `state`. `/var/tmp/sandfan` by default, where any user can write.
    #[default("/var/tmp/sandfan")]
    pub folder: PathBuf,
    /// How long a sandbox lasts if its spec does not say. One hour by default.
    #[serde(deserialize_with = "settings::duration")]
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    #[default(Duration::from_secs(3600))]
    pub lifetime: Duration,
    /// What becomes of a sandbox whose time is up. By default it is deleted, unless it has no GPU and is
    /// [to be collected](sandfan_core::Spec::collect_within). Pausing makes sandboxes persistent in
    /// Daytona's sense, and one that is paused stays until it is destroyed.
    pub on_expiry: Option<OnExpiry>,
    /// How long a sandbox may take to start before it is replaced. Ten minutes by default.
    #[serde(deserialize_with = "settings::duration")]
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    #[default(Duration::from_secs(600))]
    pub start_timeout: Duration,
    /// How long a preview link works: up to seven days, and one by default.
    #[serde(deserialize_with = "settings::duration")]
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    #[default(DAY)]
    pub link_lifetime: Duration,
    /// If not empty, the only domains and IPv4 blocks that commands may connect to.
    pub allow: Vec<String>,
    /// The most creates in a second. 5 by default. It slows down by itself if Daytona asks.
    #[default(5.0)]
    pub creates_per_second: f64,
    /// The API key, in place of `DAYTONA_API_KEY`.
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    pub api_key: Option<Secret>,
    /// The API's URL, in place of `DAYTONA_V2_API_URL`.
    pub api_url: Option<String>,
    /// How much history a workspace gets.
    pub history: History,
    /// Whether Git LFS files get their content, where this machine has it. On by default.
    #[default(true)]
    pub lfs: bool,
    /// `.gitignore` patterns of ignored files to copy in.
    pub include: Vec<String>,
}

impl DaytonaConfig {
    /// Debian with git, curl and CA certificates, from Docker's official images.
    pub const DEFAULT_IMAGE: &str = settings::DEFAULT_IMAGE;
    /// The keys that a file in a repository must not set.
    pub const USER_KEYS: &[&str] = &["api_key", "api_url"];

    pub(crate) fn check(&self) -> Result<()> {
        if self.link_lifetime > 7 * DAY {
            return Err(Error::invalid("`link_lifetime` can be 168h at most"));
        }
        settings::check_image(&self.image)?;
        settings::check_allow(&self.allow)?;
        settings::check_folder(&self.folder)?;
        settings::check_rate(self.creates_per_second)
    }
}
