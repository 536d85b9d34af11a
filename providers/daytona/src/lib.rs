//! Workspaces as [Daytona](https://www.daytona.io) sandboxes, through its current (v2) API.
//!
//! The key comes from the config or `DAYTONA_API_KEY`. The client is tested against an emulator that
//! Daytona's own SDK accepts, and has not been run against the service.
//!
//! ```no_run
//! # use sandfan_core::{Source, Spec, Workspace};
//! # use sandfan_daytona::{DaytonaConfig, DaytonaProvider, DaytonaWorkspace};
//! # async fn example() -> sandfan_core::Result<()> {
//! let mut config = DaytonaConfig::default();
//! config.image = "node:22".into();
//! let provider = DaytonaProvider::new(config)?;
//! let workspace = DaytonaWorkspace::create(&provider, &Spec::new(Source::head("."))).await?;
//! let preview = workspace.ports().expect("Daytona has ports").endpoint(3000).await?;
//! # workspace.destroy().await
//! # }
//! ```

mod api;
mod config;
mod create;
mod images;
mod key;
mod logs;
mod machine;
mod transport;
mod vendor;

use sandfan_cloud::Fleet;
use sandfan_core::Result;
use sandfan_git::CodeIn;
use sandfan_kit::{Managed, ManagedProvider};

pub use config::DaytonaConfig;
pub use sandfan_cloud::settings::OnExpiry;
pub use sandfan_git::History;

use crate::vendor::Daytona;

/// The provider's `kind` in a config file.
pub const KIND: &str = "daytona";

/// Makes sandboxes in one Daytona project. Clones share the provider.
#[derive(Clone, Debug)]
pub struct DaytonaProvider(ManagedProvider<Fleet<Daytona>>);

impl DaytonaProvider {
    /// Makes a provider, or refuses bad settings. Credentials are looked for on first use.
    pub fn new(mut config: DaytonaConfig) -> Result<Self> {
        config.region.take_if(|region| region.trim().is_empty());
        config.check()?;
        let code_in = CodeIn::new().history(config.history).lfs(config.lfs).include(&config.include);
        Ok(Self(Fleet::provider(Daytona::new(config), code_in)))
    }
}

/// A sandbox. Clones share the workspace.
#[derive(Clone, Debug)]
pub struct DaytonaWorkspace(Managed<Fleet<Daytona>>);

sandfan_kit::implement_traits!(DaytonaProvider, DaytonaWorkspace);
