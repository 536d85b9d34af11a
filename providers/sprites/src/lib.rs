//! Workspaces on [Fly.io Sprites](https://sprites.dev): persistent machines that sleep when idle.
//!
//! The token comes from the config, `SPRITES_TOKEN` or `SPRITE_TOKEN`. The client is tested against
//! an emulator that Fly.io's own SDK accepts, and has not been run against the service.
//!
//! ```no_run
//! # use sandfan_core::{Command, Source, Spec, Workspace};
//! # use sandfan_sprites::{SpritesConfig, SpritesProvider, SpritesWorkspace};
//! # async fn example() -> sandfan_core::Result<()> {
//! let provider = SpritesProvider::new(SpritesConfig::default())?;
//! let workspace = SpritesWorkspace::create(&provider, &Spec::new(Source::head("."))).await?;
//! let checkpoints = workspace.checkpoints().expect("a sprite has checkpoints");
//! let before = checkpoints.create().await?;
//! workspace.exec(&Command::shell("./risky-upgrade")).await?;
//! checkpoints.restore(&before).await?;
//! # workspace.destroy().await
//! # }
//! ```

mod api;
mod checkpoints;
mod config;
mod machine;
mod relay;
mod socket;
mod transport;
mod vendor;

use sandfan_cloud::Fleet;
use sandfan_core::Result;
use sandfan_git::CodeIn;
use sandfan_kit::{Managed, ManagedProvider};

pub use config::SpritesConfig;
pub use sandfan_git::History;

use crate::vendor::Sprites;

/// The provider's `kind` in a config file.
pub const KIND: &str = "sprites";

/// Makes workspaces in one Fly.io organisation. Clones share the provider.
#[derive(Clone, Debug)]
pub struct SpritesProvider(ManagedProvider<Fleet<Sprites>>);

impl SpritesProvider {
    /// Makes a provider, or refuses bad settings. Credentials are looked for on first use.
    pub fn new(config: SpritesConfig) -> Result<Self> {
        config.check()?;
        let code_in = CodeIn::new().history(config.history).lfs(config.lfs).include(&config.include);
        Ok(Self(Fleet::provider(Sprites::new(config), code_in)))
    }
}

/// A sprite, or a folder on a kept one. Clones share the workspace and its tunnels.
#[derive(Clone, Debug)]
pub struct SpritesWorkspace(Managed<Fleet<Sprites>>);

sandfan_kit::implement_traits!(SpritesProvider, SpritesWorkspace);
