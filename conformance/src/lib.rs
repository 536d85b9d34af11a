//! The checks that every sandfan provider must pass.
//!
//! Call the [`Suite`] from a test of your provider:
//!
//! ```no_run
//! # use sandfan_conformance::{Suite, reference::ReferenceProvider};
//! # async fn example() {
//! let provider = ReferenceProvider::new("/var/tmp/workspaces");
//! let report = Suite::new(provider).run(|_| {}).await;
//! assert!(report.passed(), "{report}");
//! # }
//! ```
//!
//! The suite needs `git` on the host. It touches only workspaces and temporary folders that it
//! made, shares a workspace between checks that cannot disturb one another, and removes everything
//! at the end, also when it is cancelled.

mod checks;
mod context;
mod fixture;
mod ledger;
mod owner;
pub mod reference;
mod remains;
mod report;
mod suite;

pub use remains::Remains;
pub use report::{CheckResult, CheckStatus, Latencies, Latency, Report};
pub use suite::Suite;
