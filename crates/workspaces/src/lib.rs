//! The host's side of a run: the record of each workspace, and the way from its work to a branch.
//!
//! The modules are listed from the top down, and each uses only those below it.
//!
//! | module | job |
//! |---|---|
//! | `repository` | implements the runner's `Host` for a git repository |
//! | `rescue` | stops and saves a workspace that has no runner |
//! | `layers` | wrap a provider: a record before each create, the set-up cache, and the pairing of host and remote |
//! | `of_run` | saves a task's workspace from outside its attempt |
//! | `records` | the record of each workspace, saving its work, and the snapshots of set-up |

mod layers;
mod of_run;
mod records;
mod repository;
mod rescue;

pub use of_run::RunFiles;
pub use records::snapshots::{SetUpSnapshot, forget_refusals, remove_unused_snapshots};
pub use records::{Pairing, WorkspaceRecord, Workspaces, entries, files_under, is_older};
pub use repository::inputs::{Tested, summary};
pub use repository::{Reach, Repository, unpin_run};
pub use rescue::{Rescued, rescue, size};
