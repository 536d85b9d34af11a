//! Fans tasks out over workspaces, and brings each one's work back as a git branch.
//!
//! A task's life is create, prepare, run, **save**, verify, destroy. Save happens whatever the
//! outcome, and a workspace whose work could not be saved is kept.
//!
//! ```no_run
//! # use sandfan_runner::{Plan, Runner, Task};
//! # async fn example(repo: sandfan_git::Repo, provider: sandfan_core::AnyProvider) -> sandfan_core::Result<()> {
//! let plan = Plan::from_iter([
//!     Task::prompt("api", "claude", "Add the /users endpoint").verify("cargo test"),
//!     Task::shell("format", "cargo fmt").after("api"),
//! ]);
//! let run = Runner::new(repo).provider("local", provider).start(plan).await?;
//! for task in run.wait().await.tasks {
//!     println!("{}: {} on {:?}", task.id, task.status, task.branch);
//! }
//! # Ok(())
//! # }
//! ```

mod attempt;
mod briefing;
mod budget;
mod check;
mod collect;
mod conflicts;
mod conversation;
mod desk;
mod environment;
mod event;
mod gc;
mod inbox;
mod inputs;
mod integration;
mod journal;
mod lifetime;
mod log;
mod mask;
mod matrix;
mod merge;
mod pairing;
mod plan;
mod preparation;
mod progress;
mod pull_request;
mod recorder;
mod reports;
mod resume;
mod retry;
mod routing;
mod run;
mod runner;
mod save;
mod schedule;
mod sites;
mod snapshots;
mod start;
mod state;
mod step;
mod store;
mod stored_plan;
mod sweep;
mod tidy;
mod turns;
mod wait;
mod workspaces;

pub use check::PlanError;
pub use event::{Conflict, Event, Outcome, Phase, PlannedTask, Report, Saved, TaskStatus};
pub use gc::{Fate, Gc, GcReport, Leftover, Spared};
pub use merge::{Merge, MergeReport, MergeStatus, MergedTask};
pub use pairing::{AgentOn, Pairing};
pub use plan::{Plan, Task};
pub use pull_request::{PullRequest, PullRequestStatus, PullRequests};
pub use run::{Run, RunControl};
pub use runner::Runner;
pub use snapshots::SetUpSnapshot;
pub use state::{RunState, TaskState};
pub use store::{LogStream, Runs, StoredRun};
pub use stored_plan::StoredPlan;
pub use wait::{Cursor, News, Watch};
pub use workspaces::{WorkspaceRecord, Workspaces};
