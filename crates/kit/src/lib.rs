//! The kit for writing a provider.
//!
//! A provider supplies a [`Backend`], which acquires, finds, lists and releases the places where workspaces
//! live. Each such place is a [`Host`], reached through a [`Transport`](sandfan_process::Transport).
//! [`ManagedProvider`] and [`Managed`] then implement `Provider` and `Workspace`.

mod backend;
mod host;
mod newtypes;
mod provider;
mod workspace;

pub use backend::{Acquired, Backend, release_after};
pub use host::Host;
pub use provider::ManagedProvider;
pub use sandfan_core;
pub use workspace::Managed;
