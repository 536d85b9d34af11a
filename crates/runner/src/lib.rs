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
mod conversation;
mod environment;
mod event;
mod inbox;
mod inputs;
mod journal;
mod lifetime;
mod log;
mod mask;
mod matrix;
mod pairing;
mod plan;
mod recorder;
mod reports;
mod run;
mod runner;
mod save;
mod schedule;
mod start;
mod state;
mod step;
mod store;
mod stored_plan;
mod turns;
mod wait;
mod workspaces;

pub use check::PlanError;
pub use event::{Event, Outcome, Phase, PlannedTask, Report, Saved, TaskStatus};
pub use pairing::{AgentOn, Pairing};
pub use plan::{Plan, Task};
pub use run::{Run, RunControl};
pub use runner::Runner;
pub use state::{RunState, TaskState};
pub use store::{LogStream, Runs, StoredRun};
pub use stored_plan::StoredPlan;
pub use wait::{Cursor, News, Watch};
pub use workspaces::{WorkspaceRecord, Workspaces};
