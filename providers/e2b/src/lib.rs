//! Workspaces as [E2B](https://e2b.dev) sandboxes, through E2B's HTTP API.
//!
//! The key comes from the config, `E2B_API_KEY`, or the file that `e2b auth login` writes. The client
//! is tested against an emulator that E2B's own SDK accepts, and has not been run against the service.
//!
//! ```no_run
//! # use sandfan_core::{Command, Source, Spec, Workspace};
//! # use sandfan_e2b::{E2bConfig, E2bProvider, E2bWorkspace};
//! # async fn example() -> sandfan_core::Result<()> {
//! let provider = E2bProvider::new(E2bConfig::default())?;
//! let workspace = E2bWorkspace::create(&provider, &Spec::new(Source::head("."))).await?;
//! workspace.exec(&Command::new("npm").arg("test")).await?;
//! workspace.destroy().await
//! # }
//! ```

mod account;
mod api;
mod config;
mod connect;
mod create;
mod input;
mod login;
mod machine;
mod size;
mod team;
mod transport;
mod vendor;

use sandfan_cloud::Fleet;
use sandfan_core::Result;
use sandfan_git::CodeIn;
use sandfan_kit::{Managed, ManagedProvider};

pub use config::E2bConfig;
pub use sandfan_cloud::settings::OnExpiry;
pub use sandfan_git::History;

use crate::vendor::E2b;

/// The provider's `kind` in a config file.
pub const KIND: &str = "e2b";

/// Makes sandboxes in one E2B account. Clones share the provider.
#[derive(Clone, Debug)]
pub struct E2bProvider(ManagedProvider<Fleet<E2b>>);

impl E2bProvider {
    /// Makes a provider, or refuses bad settings. Credentials are looked for on first use.
    pub fn new(config: E2bConfig) -> Result<Self> {
        config.check()?;
        let code_in = CodeIn::new().history(config.history).lfs(config.lfs).include(&config.include);
        Ok(Self(Fleet::provider(E2b::new(config), code_in)))
    }
}

/// A sandbox. Clones share the workspace.
#[derive(Clone, Debug)]
pub struct E2bWorkspace(Managed<Fleet<E2b>>);

sandfan_kit::implement_traits!(E2bProvider, E2bWorkspace);
