//! Workspaces as [Modal](https://modal.com) sandboxes, through a native gRPC client.
//!
//! The token comes from the config, from Modal's own variables or from `~/.modal.toml`. Modal promises
//! nothing about this API. The client is tested against an emulator that Modal's own SDK accepts, and
//! has not been run against the service.
//!
//! ```no_run
//! # use sandfan_core::{Command, Source, Spec, Workspace};
//! # use sandfan_modal::{ModalConfig, ModalProvider, ModalWorkspace};
//! # async fn example() -> sandfan_core::Result<()> {
//! let provider = ModalProvider::new(ModalConfig::default())?;
//! let spec = Spec::new(Source::head(".")).gpu("A100".parse()?);
//! let workspace = ModalWorkspace::create(&provider, &spec).await?;
//! workspace.exec(&Command::new("nvidia-smi")).await?;
//! # workspace.destroy().await
//! # }
//! ```

mod account;
mod config;
mod connection;
mod control;
mod definition;
mod images;
mod machine;
mod parking;
mod router;
mod rpc;
mod spending;
mod transport;
mod vendor;
mod warnings;
mod wire;

use sandfan_cloud::Fleet;
use sandfan_core::Result;
use sandfan_git::CodeIn;
use sandfan_kit::{Managed, ManagedProvider};

pub use config::ModalConfig;
pub use sandfan_git::History;

use crate::vendor::Modal;

/// The provider's `kind` in a config file.
pub const KIND: &str = "modal";

/// Makes sandboxes in one Modal app. Clones share the provider.
#[derive(Clone, Debug)]
pub struct ModalProvider(ManagedProvider<Fleet<Modal>>);

impl ModalProvider {
    /// Makes a provider, or refuses bad settings. Credentials are looked for on first use.
    pub fn new(config: ModalConfig) -> Result<Self> {
        config.check()?;
        let code_in = CodeIn::new().history(config.history).lfs(config.lfs).include(&config.include);
        Ok(Self(Fleet::provider(Modal::new(config), code_in)))
    }
}

/// A sandbox. Clones share the workspace.
///
/// While a handle lives, a sandbox that is [to be collected](sandfan_core::Spec::collect_within) does not park, and so bills.
#[derive(Clone, Debug)]
pub struct ModalWorkspace(Managed<Fleet<Modal>>);

sandfan_kit::implement_traits!(ModalProvider, ModalWorkspace);
