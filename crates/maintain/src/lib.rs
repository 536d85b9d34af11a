//! What comes after a run: looking at its work, merging that, opening pull requests, and clearing up.
//!
//! The modules are listed from the top down, and each uses only those below it.
//!
//! | module | job |
//! |---|---|
//! | `merge` | merges a run's branches onto an integration branch, and tests the result |
//! | `pull_request` | pushes them, and opens a pull request for each |
//! | `task_diff` | shows what merging one task would bring |
//! | `results` | a run's branches as they are now |
//! | `gc` | saves and removes what dead runs have left |
//! | `integration` | a commit that branches are merged into |

mod gc;
mod integration;
mod merge;
mod pull_request;
mod results;
mod task_diff;

pub use gc::Gc;
pub use gc::report::{Fate, GcReport, Leftover, Spared};
pub use merge::merge;
pub use merge::options::Merge;
pub use merge::report::{MergeReport, MergeStatus, MergedTask};
pub use pull_request::{PullRequest, PullRequestStatus, PullRequests, open_pull_requests};
pub use task_diff::{TaskDiff, diff};
