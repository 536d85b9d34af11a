//! What is to be done, and where: tasks, their checks, and the choice of their providers.
//!
//! A user builds [`Task`]s into a [`Plan`]. [`Settings`] checks that plan against the providers and agents that
//! there are. The result is a [`RunPlan`], which is what a run works from, and whose stored form is a [`StoredPlan`].

mod assignment;
mod base;
mod budget;
mod check;
mod environment;
mod matrix;
mod plan;
mod preflight;
mod preview;
mod routing;
mod secret_ids;
mod settings;
mod spec;
mod stored;
mod task;

pub use assignment::{AgentFunction, Assignment, assignment};
pub use budget::{Budget, Share};
pub use check::PlanError;
pub use environment::Environment;
pub use plan::{Plan, depths, in_order};
pub use preflight::Routed;
pub use preview::{PlannedTask, preview};
pub use routing::Route;
pub use settings::{NamedProvider, Settings};
pub use spec::{
    AgentOn, Caching, Folders, MAX_FILE_SIZE, MAX_SUMMARIES, Phase, Resilience, TOO_LONG, TaskSpec, Work, subject,
};
pub use stored::{RunPlan, StoredPlan};
pub use task::Task;
