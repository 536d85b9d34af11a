//! What a merge is asked to do.

use std::sync::Arc;

use sandfan_core::Cancel;
use smart_default::SmartDefault;

type Listener = dyn Fn(&str, &str) + Send + Sync;

/// What `Runner::merge` is to do. By default it merges every task that succeeded, by merge commits, and
/// counts one as merged only if its `verify` passes on the final tree.
#[derive(Clone, SmartDefault, derive_more::Debug)]
#[debug("Merge({tasks:?}, {into:?})")]
#[must_use]
pub struct Merge {
    pub(super) tasks: Vec<String>,
    pub(super) into: Option<String>,
    /// A test for every merge. An empty line only insists that each task has a `verify`.
    pub(super) verify: Option<String>,
    /// Whether each task's own `verify` is run.
    #[default = true]
    pub(super) verifies_tasks: bool,
    pub(super) resolver: Option<String>,
    pub(super) provider: Option<String>,
    pub(super) squash: bool,
    pub(super) force: bool,
    pub(super) cancel: Cancel,
    #[default(Arc::new(|_, _| {}))]
    pub(super) progress: Arc<Listener>,
}

impl Merge {
    /// Adds a task, or a matrix, to merge, whatever its outcome. Others are then left out.
    pub fn task(mut self, id: impl Into<String>) -> Self {
        self.tasks.push(id.into());
        self
    }

    /// Names the integration branch, which must not be checked out. It is `sandfan/RUN` by default.
    pub fn into_branch(mut self, name: impl Into<String>) -> Self {
        self.into = Some(name.into());
        self
    }

    /// Also tests each merge with this shell line, at the root of a workspace like its task's, and drops one
    /// that fails. An empty line only refuses a task that has no `verify` of its own.
    pub fn verify(mut self, line: impl Into<String>) -> Self {
        self.verify = Some(line.into());
        self
    }

    /// Does not run the tasks' own `verify`.
    pub fn no_verify(mut self) -> Self {
        self.verifies_tasks = false;
        self
    }

    /// Hands each conflict to this agent. Its result is tested, by the task's own `verify` if there is no other.
    pub fn resolve(mut self, agent: impl Into<String>) -> Self {
        self.resolver = Some(agent.into());
        self
    }

    /// Tests and resolves on this provider, and not on each task's own.
    pub fn provider(mut self, name: impl Into<String>) -> Self {
        self.provider = Some(name.into());
        self
    }

    /// Sets whether each task becomes one ordinary commit.
    pub fn squash(mut self, on: bool) -> Self {
        self.squash = on;
        self
    }

    /// Sets whether a branch is merged although it holds a secret or a half-done merge, may undo a commit of the
    /// user's, or would replace an ignored file. Tests must still pass.
    pub fn force(mut self, on: bool) -> Self {
        self.force = on;
        self
    }

    /// Lets `cancel` end the merge early, with [`Cancelled`](sandfan_core::ErrorKind::Cancelled). What was merged stays.
    pub fn cancel_with(mut self, cancel: Cancel) -> Self {
        self.cancel = cancel;
        self
    }

    /// Calls `listener` with a task's id and what is being done with it. It must not block.
    pub fn on_progress(mut self, listener: impl Fn(&str, &str) + Send + Sync + 'static) -> Self {
        self.progress = Arc::new(listener);
        self
    }
}
