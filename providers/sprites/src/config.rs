use sandfan_cloud::settings;
use sandfan_core::{Error, ErrorKind, Result, Secret};
use sandfan_git::History;
use serde::Deserialize;

/// The settings of a [`SpritesProvider`](crate::SpritesProvider).
#[derive(Clone, Debug, Deserialize, smart_default::SmartDefault)]
#[serde(default, deny_unknown_fields)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct SpritesConfig {
    /// A sprite to keep. Workspaces are then folders on it. It is made if it is missing, and never destroyed.
    pub sprite: Option<String>,
    /// What the names of our sprites start with, before the workspace's id. `sandfan-` by default.
    #[default("sandfan-")]
    pub prefix: String,
    /// If not empty, the only domains that commands may connect to. `defaults` is Fly.io's list for development.
    pub allow: Vec<String>,
    /// Whether anyone can reach port 8080, or else the first HTTP port that is opened, at the sprite's own URL. Off by default.
    pub public_url: bool,
    /// The most creates in a second. 4 by default. It slows down by itself if Fly.io asks.
    #[default(4.0)]
    pub creates_per_second: f64,
    /// The token, in place of `SPRITES_TOKEN`.
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    pub token: Option<Secret>,
    /// The API's URL, in place of `SPRITES_API_URL`.
    pub api_url: Option<String>,
    /// How much history a workspace gets.
    pub history: History,
    /// Whether Git LFS files get their content, where this machine has it. On by default.
    #[default(true)]
    pub lfs: bool,
    /// `.gitignore` patterns of ignored files to copy in.
    pub include: Vec<String>,
    /// Read only to say why it cannot be had.
    #[cfg_attr(feature = "schema", schemars(skip))]
    image: Option<String>,
}

impl SpritesConfig {
    /// The keys that a file in a repository must not set.
    pub const USER_KEYS: &[&str] = &["token", "api_url"];

    pub(crate) fn check(&self) -> Result<()> {
        let is_name = |name: &str, most: usize| {
            name.len() <= most
                && !name.starts_with('-')
                && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
        };
        if self.image.is_some() {
            let message = "Sprites cannot start from an image: install tools with `prepare`, or on a kept `sprite`";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        settings::check_allow(&self.allow)?;
        if !settings::AllowList::new(&self.allow).blocks.is_empty() {
            return Err(Error::new(ErrorKind::Unsupported, "Sprites takes only domains in `allow`, and no addresses"));
        }
        if !is_name(&self.prefix, 15) {
            return Err(Error::invalid("`prefix` may have up to 15 of a-z, 0-9 and `-`, and no `-` first"));
        }
        match &self.sprite {
            Some(name) if !is_name(name, 48) || name.is_empty() || name.ends_with('-') => {
                Err(Error::invalid("`sprite` must have 1 to 48 of a-z, 0-9 and `-`, and no `-` first or last"))
            }
            Some(name) if name.starts_with(&format!("{}ws-", self.prefix)) => Err(Error::invalid(
                "`sprite` names one that sandfan would take for a workspace of its own: choose another name",
            )),
            Some(_) if !self.allow.is_empty() || self.public_url => Err(Error::invalid(
                "sandfan changes no setting of a kept sprite: remove `allow` and `public_url`, or `sprite`",
            )),
            _ => settings::check_rate(self.creates_per_second),
        }
    }
}
