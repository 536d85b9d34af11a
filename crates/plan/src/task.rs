//! The builder with which a user describes one piece of work.

use std::time::Duration;

use sandfan_agents::Limits;
use sandfan_core::{Capability, Resources};

use crate::spec::{AgentOn, MAX_FILE_SIZE, TaskSpec, Work};

/// One piece of work, done in a workspace of its own.
#[derive(Clone, Debug)]
#[must_use]
pub struct Task(TaskSpec);

impl Task {
    /// The longest prompt or message, in bytes.
    pub const MAX_PROMPT_BYTES: usize = 16 * 1024 * 1024;

    /// A task for the agent with this name.
    pub fn prompt(id: impl Into<String>, agent: impl Into<String>, prompt: impl Into<String>) -> Self {
        Self::new(id.into(), Work::Prompt { agent: agent.into(), prompt: prompt.into() })
    }

    /// A task that runs `line` with `sh -c`.
    pub fn shell(id: impl Into<String>, line: impl Into<String>) -> Self {
        Self::new(id.into(), Work::Shell(line.into()))
    }

    fn new(id: String, work: Work) -> Self {
        Self(TaskSpec { id, work, install: true, max_file_size: MAX_FILE_SIZE, ..TaskSpec::default() })
    }

    /// Runs on the provider with this name, and not on the runner's first.
    pub fn provider(mut self, name: impl Into<String>) -> Self {
        self.0.provider = Some(name.into());
        self
    }

    /// Needs a provider with this capability. Unless it names one, it gets the runner's first that has all
    /// that it needs, or else the first such candidate (see `Runner::candidates`). A GPU is such a need too.
    pub fn requires(mut self, capability: Capability) -> Self {
        self.0.resilience.requires.push(capability);
        self
    }

    /// Tries this many times more on each provider that fails it. Its own failures are never retried.
    pub fn retries(mut self, times: u32) -> Self {
        self.0.resilience.retries = times;
        self
    }

    /// Adds a provider to go to when those before it have failed the task. One that has less
    /// isolation than the first, or lacks what the task needs, is passed over.
    pub fn fallback(mut self, provider: impl Into<String>) -> Self {
        self.0.resilience.fallback.push(provider.into());
        self
    }

    /// Sets how often work is fetched from a workspace that could vanish. Every five minutes by default.
    pub fn save_every(mut self, interval: Duration) -> Self {
        self.0.resilience.save_every = interval;
        self
    }

    /// Sets how long a cloud workspace [waits](sandfan_core::Spec::collect_within) for a runner. A day by default.
    pub fn collect_within(mut self, time: Duration) -> Self {
        self.0.resilience.collect_within = time;
        self
    }

    /// Starts from that task's work, merged with that of any others. If that task does not succeed,
    /// this one is skipped; if they conflict, it fails.
    pub fn after(mut self, task: impl Into<String>) -> Self {
        self.0.after.push(task.into());
        self
    }

    /// Waits for that task whatever its outcome, and provides its `status`, `result`, `summary`,
    /// `reports`, `patch` and `artifacts` under `$SANDFAN_INPUTS/ID/`.
    pub fn collect(mut self, task: impl Into<String>) -> Self {
        self.0.collect.push(task.into());
        self
    }

    /// Does the work, `prepare` and `verify` in this folder of the repository, and not at its root.
    pub fn dir(mut self, folder: impl Into<String>) -> Self {
        self.0.folders.dir = folder.into();
        self
    }

    /// Runs a shell line first. What it changes stays off the branch, unless the task changes it again.
    pub fn prepare(mut self, line: impl Into<String>) -> Self {
        self.0.prepare = Some(line.into());
        self.0.folders.prepares_at_root = false;
        self
    }

    /// Like [`prepare`](Self::prepare), at the repository's root whatever the task's [`dir`](Self::dir).
    pub fn prepare_at_root(mut self, line: impl Into<String>) -> Self {
        self.0.prepare = Some(line.into());
        self.0.folders.prepares_at_root = true;
        self
    }

    /// Sets whether it may start from a snapshot in which `prepare` has run and its agent is installed,
    /// as by default. That run of `prepare` gets no secret, matrix value, `SANDFAN_TASK` or `SANDFAN_RUN`.
    pub fn cache(mut self, on: bool) -> Self {
        self.0.caching.is_off = !on;
        self
    }

    /// Says that `prepare` depends only on the files that these globs match, so that its snapshot
    /// outlasts changes to others. By default it depends on all.
    pub fn prepare_file(mut self, glob: impl Into<String>) -> Self {
        self.0.caching.files.push(glob.into());
        self
    }

    /// Runs a shell line after the work is saved. The task succeeds only if it does.
    pub fn verify(mut self, line: impl Into<String>) -> Self {
        self.0.verify = Some(line.into());
        self.0.folders.verifies_at_root = false;
        self
    }

    /// Like [`verify`](Self::verify), at the repository's root whatever the task's [`dir`](Self::dir).
    pub fn verify_at_root(mut self, line: impl Into<String>) -> Self {
        self.0.verify = Some(line.into());
        self.0.folders.verifies_at_root = true;
        self
    }

    /// Limits how long each of `prepare`, the work and `verify` may run. No limit by default.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.0.timeout = Some(limit);
        self
    }

    /// Stops the work once it has printed nothing for this long. No limit by default.
    pub fn idle_timeout(mut self, limit: Duration) -> Self {
        self.0.idle_timeout = Some(limit);
        self
    }

    /// Sets its agent's model, tools and budgets. A limit that the agent cannot be held to refuses the plan.
    pub fn limits(mut self, limits: Limits) -> Self {
        self.0.limits = limits;
        self
    }

    /// Sets whether its agent's program is installed in an isolating workspace that lacks it, as by default.
    pub fn install(mut self, on: bool) -> Self {
        self.0.install = on;
        self
    }

    /// Sets a variable. Its value is masked in logs if its name suggests a secret.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.env.insert(name.into(), value.into());
        self
    }

    /// Passes on one of this process's variables, which must be set. Its value is masked in logs.
    pub fn pass_env(mut self, name: impl Into<String>) -> Self {
        self.0.pass_env.push(name.into());
        self
    }

    /// Sets what the workspace needs from its machine.
    pub fn resources(mut self, resources: Resources) -> Self {
        self.0.resources = resources;
        self
    }

    /// New, uncommitted files above this size come back as artifacts, off the branch. 50 MB by default.
    pub fn max_file_size(mut self, bytes: u64) -> Self {
        self.0.max_file_size = bytes;
        self
    }

    /// Brings the files that match this [glob](sandfan_core::DiffOptions#structfield.artifacts) back
    /// beside the task's logs, and keeps them off its branch.
    pub fn artifact(mut self, glob: impl Into<String>) -> Self {
        self.0.artifacts.push(glob.into());
        self
    }

    /// Sets where the agent runs. On the host it needs `Runner::host_provider`.
    pub fn agent_on(mut self, place: AgentOn) -> Self {
        self.0.agent_on = place;
        self
    }

    /// Makes this stand for one task for each combination of its matrix's values, named `ID-VALUE`.
    /// Each gets its value in the variable `name`, and in place of `{name}` in its texts and names.
    pub fn matrix(mut self, name: impl Into<String>, values: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.0.matrix.push((name.into(), values.into_iter().map(Into::into).collect()));
        self
    }
}

impl From<TaskSpec> for Task {
    fn from(spec: TaskSpec) -> Self {
        Self(spec)
    }
}

impl From<Task> for TaskSpec {
    fn from(task: Task) -> Self {
        task.0
    }
}
