//! Code in, work out.
//!
//! [`CodeIn`] packs a [`Source`](sandfan_core::Source) once and installs it in any number of
//! workspaces, which need no git remote and get no credentials. [`fetch_diff`] captures what changed
//! in one, and [`Repo::import`] checks the result before it enters the user's repository.
//!
//! The host needs git 2.31 or later, and 2.38 for [`Repo::merge`].

mod base;
mod branches;
mod code_in;
mod command;
mod commits;
mod filters;
mod import;
mod include;
mod inspect;
mod listing;
mod merge;
mod parcel;
mod private_dir;
mod push;
mod refs;
mod relocate;
mod repo;
mod settings;
mod sync;
mod work_out;
mod worktrees;

pub use code_in::{Code, CodeIn, History};
pub use filters::Filtered;
pub use include::without_included_files;
pub use inspect::InTheWay;
pub use merge::MergedTree;
pub use relocate::{is_editable_install, relocate};
pub use repo::Repo;
pub use sandfan_process::quote;
pub use sync::Synced;
pub use work_out::{fetch_diff, set_aside, stop_and_fetch};
