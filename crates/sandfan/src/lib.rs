//! One [`Workspace`] trait that behaves the same on every backend, and a [`runner`] that fans coding
//! agents out over them and brings each one's work back as a git branch. A [`Project`] joins a repository
//! and its config, to start, steer and merge runs.
//!
//! ```no_run
//! use sandfan::{Command, Config, Source, Spec, Workspace, AnyWorkspace};
//!
//! # async fn example() -> sandfan::Result<()> {
//! let provider = Config::discover(".").await?.default_provider()?;
//! let workspace = AnyWorkspace::create(&provider, &Spec::new(Source::head("."))).await?;
//! workspace.exec(&Command::new("cargo").arg("fmt")).await?;
//! println!("{} files changed", workspace.fetch_diff().await?.files.len());
//! workspace.destroy().await
//! # }
//! ```
//!
//! Each provider is a cargo feature: `worktree`, the only one that is on by default, `docker`, `ssh`,
//! `modal`, `e2b`, `daytona` and `sprites`. The contract that all of them keep is in the documentation
//! of [`Workspace`] and [`Provider`]. The feature `schema` adds a JSON Schema of config files.
//!
//! Dropping a future or a handle loses no work. [`sandfan_core`] and [`runner`] each list what it does.

mod config;
pub mod copy;
pub mod doctor;
mod project;
mod registry;
pub mod runner;
mod ssh_access;
mod starter;

pub use config::{Config, ConfigBuilder};
pub use project::{Cancellation, FoundWorkspace, ListedWorkspace, Listing, Project, ResumeOptions};
pub use registry::{Kind, ProviderContext, Registry};
#[doc(inline)]
pub use sandfan_agents as agents;
pub use sandfan_core::*;
#[cfg(feature = "daytona")]
#[doc(inline)]
pub use sandfan_daytona as daytona;
#[cfg(feature = "docker")]
#[doc(inline)]
pub use sandfan_docker as docker;
#[cfg(feature = "e2b")]
#[doc(inline)]
pub use sandfan_e2b as e2b;
pub use sandfan_git::{History, Repo};
#[cfg(feature = "modal")]
#[doc(inline)]
pub use sandfan_modal as modal;

#[cfg(feature = "sprites")]
#[doc(inline)]
pub use sandfan_sprites as sprites;
#[cfg(feature = "ssh")]
#[doc(inline)]
pub use sandfan_ssh as ssh;
#[doc(inline)]
pub use sandfan_testing as testing;
#[cfg(feature = "worktree")]
#[doc(inline)]
pub use sandfan_worktree as worktree;
pub use ssh_access::SshAccess;
pub use starter::starter_config;
