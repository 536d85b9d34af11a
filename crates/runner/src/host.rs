//! What a run needs from the user's repository. `sandfan-workspaces` implements it with git and files.

use std::ffi::OsString;
use std::fmt;

use sandfan_core::{AnyWorkspace, Cancel, Diff, DiffOptions, ObjectId, Result, Unfinished, WorkspaceId, async_trait};
use sandfan_plan::Phase;

use crate::context::{RunContext, TaskContext};

/// A task's workspace, once it is open.
#[derive(Debug)]
pub struct Opened {
    /// Where the work is done.
    pub workspace: AnyWorkspace,
    /// Where `prepare` and `verify` run, if the task's agent is on the host.
    pub remote: Option<AnyWorkspace>,
    /// The `PATH` that the workspace has of its own.
    pub path: OsString,
    /// Whether it started from a snapshot in which set-up is done.
    pub is_set_up: bool,
    /// More variables for the commands in `workspace`.
    pub variables: Vec<(&'static str, OsString)>,
    /// More variables for the commands in `remote`.
    pub remote_variables: Vec<(&'static str, OsString)>,
    /// What an agent is told after its prompt.
    pub briefing: String,
}

impl Opened {
    /// A workspace that has been given nothing but [`sandfan-report`](sandfan_process::reports).
    pub fn new(workspace: AnyWorkspace, path: OsString) -> Self {
        Self {
            workspace,
            remote: None,
            path,
            is_set_up: false,
            variables: Vec::new(),
            remote_variables: Vec::new(),
            briefing: String::new(),
        }
    }

    /// The workspace on the task's provider, in which `prepare` and `verify` run.
    pub fn for_commands(&self) -> &AnyWorkspace {
        self.remote.as_ref().unwrap_or(&self.workspace)
    }
}

/// Fetches the diff of work that has ended.
#[async_trait]
pub trait LastDiff: Sync {
    /// Stops what the work's job has left running, so that the diff lacks nothing, and then fetches that.
    async fn fetch(&self, options: &DiffOptions) -> Result<Diff>;
}

/// The host's side of one run: it keeps a record of each workspace, and turns work into branches.
///
/// The methods are listed in the order in which a run calls them. Each is safe to repeat.
#[async_trait]
pub trait Host: fmt::Debug + Send + Sync {
    /// The run's workspaces that have a record.
    fn workspaces(&self, run: &RunContext) -> Vec<WorkspaceId>;

    /// Whether a workspace has a record. It fails if that is a copy of another repository's.
    fn has_record(&self, id: &WorkspaceId) -> Result<bool>;

    /// Keeps the commits that the run needs from being pruned.
    async fn begin_run(&self, run: &RunContext);

    /// Chooses the id of a task's next workspace, and the commit that it starts from.
    async fn choose(&self, task: &TaskContext) -> Result<(WorkspaceId, ObjectId)>;

    /// Records the attempt's workspace, and then creates it.
    async fn create(&self, task: &TaskContext) -> Result<Opened>;

    /// Opens the attempt's workspace again. It never makes a new one.
    async fn reopen(&self, task: &TaskContext) -> Result<Opened>;

    /// Gives the workspace its ports and inputs, and fills in the variables and the briefing.
    async fn equip(&self, task: &TaskContext, opened: &mut Opened) -> Result<()>;

    /// Does what must come before the first job of a phase.
    async fn before_job(&self, task: &TaskContext, opened: &Opened, phase: Phase) -> Result<()>;

    /// Carries an agent's earlier conversation into the workspace. Returns its session, if it can be continued.
    async fn restore_conversation(&self, task: &TaskContext, opened: &Opened) -> Option<String>;

    /// Keeps the work so far, in case the workspace vanishes. `stop` may cut that short.
    async fn save_interim(&self, task: &TaskContext, opened: &Opened, stop: &Cancel) -> Result<()>;

    /// Brings the work to its branch, with its artifacts and the conversation of `session`. Returns why the work is
    /// not in a finished state, if it is not.
    async fn save(
        &self,
        task: &TaskContext,
        opened: &Opened,
        diff: &dyn LastDiff,
        session: Option<&str>,
    ) -> Result<Option<Unfinished>>;

    /// Marks what has changed since the save as no work, so that only the user's later edits count.
    async fn set_aside(&self, task: &TaskContext, opened: &Opened) -> Result<()>;

    /// Whether a workspace that went away, as while this machine slept, waits to be collected.
    async fn has_parked(&self, task: &TaskContext) -> bool;

    /// Puts what is left of a workspace that has gone on a branch, and returns the branch.
    async fn salvage(&self, task: &TaskContext) -> Result<Option<String>>;

    /// Lets the attempt's workspace outlast the run. `opened` is there if it can be reached.
    async fn keep(&self, task: &TaskContext, opened: Option<&Opened>);

    /// Stops all that runs in a workspace, and saves its work unless that is known to be saved.
    async fn rescue(&self, run: &RunContext, id: &WorkspaceId) -> Result<()>;

    /// Destroys a workspace, and then forgets it.
    async fn remove(&self, run: &RunContext, id: &WorkspaceId) -> Result<()>;

    /// Looks for conflicts between the run's branches, and lets go of its commits.
    async fn end_run(&self, run: &RunContext);
}
