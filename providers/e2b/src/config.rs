use std::path::PathBuf;
use std::time::Duration;

use sandfan_cloud::settings::{self, OnExpiry};
use sandfan_core::{Result, Secret};
use sandfan_git::History;
use serde::Deserialize;

/// The settings of an [`E2bProvider`](crate::E2bProvider).
#[derive(Clone, Debug, Deserialize, smart_default::SmartDefault)]
#[serde(default, deny_unknown_fields)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct E2bConfig {
    /// The template's name or id. Empty, as by default, it is `claude` for Claude Code and `base` for anything else.
    pub template: String,
    /// The folder in the sandbox that holds `work` and `state`. `/home/user/sandfan` by default.
    #[default("/home/user/sandfan")]
    pub folder: PathBuf,
    /// How long a sandbox lasts if its spec does not say. One hour by default.
    #[serde(deserialize_with = "settings::duration")]
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    #[default(Duration::from_secs(3600))]
    pub lifetime: Duration,
    /// What becomes of a sandbox whose time is up. By default it is paused, and kept for a week.
    #[default(OnExpiry::Pause)]
    pub on_expiry: OnExpiry,
    /// If not empty, the only domains, addresses and CIDR blocks that commands may connect to.
    pub allow: Vec<String>,
    /// The most creates in a second. 5 by default. It slows down by itself if E2B asks.
    #[default(5.0)]
    pub creates_per_second: f64,
    /// The API key, in place of `E2B_API_KEY`.
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    pub api_key: Option<Secret>,
    /// The service's domain, in place of `E2B_DOMAIN`.
    pub domain: Option<String>,
    /// The API's URL, in place of `E2B_API_URL`.
    pub api_url: Option<String>,
    /// One URL for all sandboxes, in place of `E2B_SANDBOX_URL`.
    pub sandbox_url: Option<String>,
    /// How much history a workspace gets.
    pub history: History,
    /// Whether Git LFS files get their content, where this machine has it. On by default.
    #[default(true)]
    pub lfs: bool,
    /// `.gitignore` patterns of ignored files to copy in.
    pub include: Vec<String>,
}

impl E2bConfig {
    /// The keys that a file in a repository must not set.
    pub const USER_KEYS: &[&str] = &["api_key", "domain", "api_url", "sandbox_url"];

    pub(crate) fn chosen_template(&self) -> Option<&str> {
        Some(self.template.trim()).filter(|name| !name.is_empty())
    }

    pub(crate) fn check(&self) -> Result<()> {
        settings::check_allow(&self.allow)?;
        settings::check_folder(&self.folder)?;
        settings::check_rate(self.creates_per_second)
    }
}
