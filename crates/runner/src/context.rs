//! What the tasks of a run share, and what the steps of one task share.

pub(crate) mod mailbox;

use std::sync::Arc;

use sandfan_agents::Agent;
use sandfan_core::{Cancel, Error, ErrorKind, Hint, ObjectId, Result};
use sandfan_plan::{AgentOn, Budget, Environment, NamedProvider, RunPlan, Settings, TaskSpec};
use sandfan_secrets::Secrets;

use crate::context::mailbox::Mailbox;
use crate::store::attempt::Attempt;
use crate::store::event::{Outcome, TaskStatus};
use crate::store::recorder::Recorder;
use crate::store::runs::StoredRun;
use crate::store::state::TaskState;

/// What the tasks of a run share.
#[derive(Debug)]
pub struct RunContext {
    /// Its tasks, providers, agents and secrets.
    pub plan: RunPlan,
    /// Its id and files.
    pub stored: StoredRun,
    /// Its journal and state.
    pub recorder: Recorder,
    /// The commit that tasks with no `after` start from.
    pub base: ObjectId,
    /// Raised when the user will not wait for anything but the saving of work.
    pub force_kill: Cancel,
    pub(crate) cancel: Cancel,
    pub(crate) budget: Option<Arc<Budget>>,
    /// How many tasks run at once.
    pub(crate) parallel: usize,
}

impl RunContext {
    pub(crate) fn new(plan: RunPlan, stored: StoredRun, recorder: Recorder, parallel: usize) -> Result<Arc<Self>> {
        let base = recorder.read(|run| run.base.clone());
        let base = base.ok_or_else(|| Error::new(ErrorKind::Corrupt, "the run has no base"))?;
        let spent = recorder.read(|run| run.tasks.iter().map(charged).sum());
        let budget = plan.max_cost.map(|total| Arc::new(Budget::new(total, spent, parallel)));
        Ok(Arc::new(Self {
            plan,
            stored,
            recorder,
            base,
            force_kill: Cancel::new(),
            cancel: Cancel::new(),
            budget,
            parallel,
        }))
    }

    pub(crate) fn cancelled(&self) -> Outcome {
        let what = if self.cancel.is_cancelled() { "run" } else { "task" };
        Outcome::new(TaskStatus::Cancelled, format!("the {what} was cancelled"))
    }
}

/// What a task has used of the run's budget, less the share of a turn that may not be over.
fn charged(task: &TaskState) -> f64 {
    let in_attempt = match (&task.current.collected, task.current.conversation()) {
        (Some(outcome), _) => outcome.charged,
        (None, Some(conversation)) => conversation.charged,
        (None, None) => 0.0,
    };
    task.charged.max(in_attempt)
}

/// What the steps of one attempt share.
#[derive(Debug)]
pub struct TaskContext {
    /// The run.
    pub run: Arc<RunContext>,
    /// The task's place in the plan.
    pub index: usize,
    /// Its variables.
    pub env: Environment,
    /// Raised when the task or its run is cancelled.
    pub cancel: Cancel,
    pub(crate) mailbox: Arc<Mailbox>,
    provider: String,
}

impl TaskContext {
    pub(crate) fn new(run: Arc<RunContext>, index: usize, cancel: Cancel, mailbox: Arc<Mailbox>) -> Self {
        let spec = &run.plan.tasks[index];
        let env = Environment::new(spec, run.plan.settings.agent_of(spec), run.stored.id());
        let provider = run.recorder.task(&spec.id).provider;
        Self { run, index, env, cancel, mailbox, provider }
    }

    /// The task's settings.
    pub fn spec(&self) -> &TaskSpec {
        &self.run.plan.tasks[self.index]
    }

    /// The run's providers and agents.
    pub fn settings(&self) -> &Settings {
        &self.run.plan.settings
    }

    /// The run's secrets.
    pub fn secrets(&self) -> &Arc<Secrets> {
        &self.settings().secrets
    }

    /// A copy of the task's state now.
    pub fn state(&self) -> TaskState {
        self.run.recorder.task(&self.spec().id)
    }

    /// A copy of its attempt's state now.
    pub fn attempt(&self) -> Attempt {
        self.run.recorder.read(|run| run.task(&self.spec().id).map(|task| task.current.clone()).unwrap_or_default())
    }

    /// The branch and the commit that the task had before it started over.
    pub fn outdated_branch(&self) -> Option<(String, ObjectId)> {
        self.state().outdated_branch
    }

    /// The provider of this attempt.
    pub fn provider(&self) -> Result<&NamedProvider> {
        let missing = |_| Error::invalid(format!("the provider `{}` is no longer configured", self.provider));
        self.settings().provider(&self.provider).map_err(missing)
    }

    /// Its agent, if that is a program.
    pub fn agent(&self) -> Option<&Agent> {
        self.settings().agent_of(self.spec())
    }

    /// Whether its work is done in a sandbox.
    pub fn is_isolated(&self) -> bool {
        self.spec().agent_on != AgentOn::Host && self.provider().is_ok_and(NamedProvider::isolates)
    }

    /// Tells the user something about the task.
    pub fn notice(&self, text: impl AsRef<str>) {
        self.advise(text, None);
    }

    /// Tells the user something about the task, and what to do about it.
    pub fn advise(&self, text: impl AsRef<str>, hint: Option<Hint>) {
        self.run.recorder.notice(Some(&self.spec().id), self.secrets().mask(text.as_ref()), hint);
    }

    /// The outcome of a step that `error` has ended.
    pub(crate) fn failure(&self, error: &Error) -> Outcome {
        if error.kind() == ErrorKind::Cancelled { self.run.cancelled() } else { Outcome::of_error(error) }
    }
}
