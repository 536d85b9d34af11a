//! Runs a plan: one dispatcher takes each task through its stages, and journals each step before it is taken.
//!
//! The modules are listed from the top down, and each uses only those below it.
//!
//! | module | job |
//! |---|---|
//! | `start`, `resume` | the ways in: a new run, and taking over one whose runner has gone |
//! | `run` | the handle that a caller holds |
//! | `dispatch` | the loop that feeds inputs to the transitions, journals, and starts effects |
//! | `steps` | the effects: opening a workspace, running a job, saving, removing |
//! | `host` | what those need from the user's repository, as a trait |
//! | `context` | what the tasks of a run share, and what one task's steps share |
//! | `transitions` | what follows from each input in each stage. It does no I/O |
//! | `store` | the journal, and the state that is folded from it, [`Stage`] included |
//!
//! Users reach this crate through `sandfan::runner`.

mod context;
mod dispatch;
mod host;
mod resume;
mod run;
mod start;
mod steps;
mod store;
#[cfg(test)]
mod tests;
mod transitions;

pub use context::{RunContext, TaskContext};
pub use dispatch::Abandon;
pub use host::{Host, LastDiff, Opened};
pub use resume::{Purpose, abandon, resume};
pub use run::{Run, RunControl};
pub use start::start;
pub use steps::{fetch_unread, job_id};
pub use store::attempt::{Attempt, KeptFor, Stage, Work};
pub use store::event::{Conflict, Event, Outcome, Report, Saved, TaskStatus, lossy, now};
pub use store::inbox::tell_of_save;
pub use store::journal::read_versioned;
pub use store::recorder::Recorder;
pub use store::runs::{LogStream, Runs, StoredRun};
pub use store::state::{RunState, TaskState, attempt_in, attempt_of, is_kept};
pub use store::wait::{Cursor, News, Watch};
