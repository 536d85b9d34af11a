//! Fans tasks out over workspaces, and brings each one's work back as a git branch.
//!
//! A task's life is create, prepare, run, **save**, verify, destroy. Save happens whatever the
//! outcome, and a workspace whose work could not be saved is kept.
//!
//! ```no_run
//! # use sandfan::runner::{Plan, Runner, Task};
//! # async fn example(repo: sandfan::Repo, provider: sandfan::AnyProvider) -> sandfan::Result<()> {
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
//!
//! # Dropping things
//!
//! | dropped | effect |
//! |---|---|
//! | a [`Run`], a [`RunControl`], or the future of [`Run::wait`] | none: the run goes on for as long as the runtime does |
//! | the runtime | as if the process had died: jobs go on, and [`Runner::resume`] or a [`Gc`] collects them |
//! | the future of [`Runner::start`] or [`Runner::resume`] | no task has been started; the run may be listed, with no runner |
//! | the future of [`Runner::merge`] | what was merged stays; a test that is under way runs to its end and cleans up |
//! | any other future | no work is lost, and the call is safe to repeat |

use std::path::PathBuf;
use std::sync::Arc;

use futures::FutureExt;
use sandfan_agents::Agent;
use sandfan_core::{AnyProvider, AnyWorkspace, Provider, Result};
use sandfan_git::Repo;
pub use sandfan_maintain::{
    Fate, Gc, GcReport, Leftover, Merge, MergeReport, MergeStatus, MergedTask, PullRequest, PullRequestStatus,
    PullRequests, Spared, TaskDiff,
};
use sandfan_plan::{AgentFunction, NamedProvider, Settings};
pub use sandfan_plan::{AgentOn, Assignment, Phase, Plan, PlanError, PlannedTask, StoredPlan, Task};
pub use sandfan_runner::{
    Conflict, Cursor, Event, LogStream, News, Outcome, Report, Run, RunControl, RunState, Runs, Saved, StoredRun,
    TaskState, TaskStatus, Watch,
};
use sandfan_runner::{Host, Purpose};
use sandfan_workspaces::Repository;
pub use sandfan_workspaces::{Pairing, SetUpSnapshot, WorkspaceRecord, Workspaces};

/// Runs plans in one repository.
#[derive(Clone, Debug)]
#[must_use]
pub struct Runner(Settings);

impl Runner {
    /// Makes a runner with the built-in agents, and no provider yet.
    pub fn new(repo: Repo) -> Self {
        Self(Settings::new(repo))
    }

    /// Adds a provider that tasks can name. The first is for tasks that name none.
    pub fn provider(self, name: impl Into<String>, provider: impl Provider) -> Self {
        self.add_provider(NamedProvider { name: name.into(), provider: AnyProvider::new(provider), max_parallel: None })
    }

    /// Like [`provider`](Self::provider), for one that runs at most `max_parallel` tasks at once.
    pub fn limited_provider(self, name: impl Into<String>, provider: impl Provider, max_parallel: usize) -> Self {
        self.add_provider(NamedProvider {
            name: name.into(),
            provider: AnyProvider::new(provider),
            max_parallel: Some(max_parallel),
        })
    }

    /// Stores `config` in the record of each workspace of this provider, so that another process
    /// can reach one that is left behind. The runner does not read it. It must hold no secret.
    pub fn provider_config(mut self, name: impl Into<String>, config: impl Into<String>) -> Self {
        self.0.provider_configs.insert(name.into(), config.into());
        self
    }

    fn add_provider(mut self, named: NamedProvider) -> Self {
        match self.0.providers.iter_mut().find(|known| known.name == named.name) {
            Some(known) => *known = named,
            None => self.0.providers.push(named),
        }
        self
    }

    /// Names the providers that a task may be given for what it [requires](Task::requires), in order of
    /// preference. By default they are all, in the order in which they were added.
    pub fn candidates(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.0.candidates = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// Forbids every provider that is not [local](Provider::is_local), also in later runners of the same run.
    pub fn local_only(mut self) -> Self {
        self.0.local_only = true;
        self
    }

    /// Adds an agent that tasks can name, or replaces a built-in one.
    pub fn agent(mut self, name: impl Into<String>, agent: Agent) -> Self {
        let name = name.into();
        self.0.functions.remove(&name);
        self.0.agents.insert(name, agent);
        self
    }

    /// Sets how many tasks run at once. The default is 8, or the highest limit of a provider in use.
    pub fn parallel(mut self, tasks: usize) -> Self {
        self.0.parallel = Some(tasks);
        self
    }

    /// Starts tasks from this revision, and not from `HEAD`.
    pub fn base(mut self, rev: impl Into<String>) -> Self {
        self.0.base = Some(rev.into());
        self
    }

    /// Starts tasks from the checkout as it is, uncommitted changes included.
    pub fn dirty(mut self) -> Self {
        self.0.base = None;
        self
    }

    /// Gives each task this revision's commit too, and the patch from where the task's base forked
    /// from it. Agents are told of both; commands get `$SANDFAN_AGAINST` and `$SANDFAN_PATCH`.
    pub fn against(mut self, rev: impl Into<String>) -> Self {
        self.0.against = Some(rev.into());
        self
    }

    /// Limits what all agents may cost together, in US dollars. Each that is at work can pass it by
    /// one reply of its model. An agent that cannot be held to a cost refuses the plan.
    pub fn max_cost(mut self, dollars: f64) -> Self {
        self.0.max_cost = Some(dollars);
        self
    }

    /// Stores the path of the plan's file with the run, where a follow-up can look for the variables
    /// that are not stored. The runner does not read it.
    pub fn source(mut self, path: impl Into<PathBuf>) -> Self {
        self.0.source = Some(path.into());
        self
    }

    /// Sets whether the first failure cancels the other tasks. Their work is saved all the same.
    pub fn fail_fast(mut self, on: bool) -> Self {
        self.0.fail_fast = on;
        self
    }

    /// Sets whether workspaces are kept when their tasks end.
    pub fn keep(mut self, on: bool) -> Self {
        self.0.keep = on;
        self
    }

    /// Names the provider, one of this machine's folders, for tasks whose agent is [on the host](AgentOn::Host).
    pub fn host_provider(mut self, name: impl Into<String>) -> Self {
        self.0.host_provider = Some(name.into());
        self
    }

    /// Sets the `sandfan` command through which such an agent reaches its workspace. It is looked for on `PATH` by default.
    pub fn sandfan_program(mut self, path: impl Into<PathBuf>) -> Self {
        self.0.sandfan_program = path.into();
        self
    }

    /// Adds an agent that is an async function, or replaces a built-in one. It gets the task's workspace,
    /// with `prepare` done, and returns its final message. The runner schedules, saves, verifies and
    /// destroys as for any agent, also after an error or a panic.
    ///
    /// At the task's timeout or a cancellation the future is dropped, and the workspace's processes are
    /// killed. If this process dies meanwhile, [`resume`](Self::resume) saves the work and fails the task
    /// as [lost](crate::ErrorKind::Lost); it does not call the function again. Such an agent takes no
    /// messages, and no limit but `model` and `timeout`.
    ///
    /// ```no_run
    /// # use sandfan::{Command, Workspace};
    /// # fn example(runner: sandfan::runner::Runner) {
    /// let runner = runner.agent_fn("scribe", async |workspace, assignment| {
    ///     workspace.files().write("NOTES.md", assignment.prompt().to_owned()).await?;
    ///     workspace.exec(&assignment.equip(Command::new("make"))).await?;
    ///     Ok("Wrote the notes.".into())
    /// });
    /// # }
    /// ```
    pub fn agent_fn<F>(
        mut self,
        name: impl Into<String>,
        agent: impl Fn(AnyWorkspace, Assignment) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<String>> + Send + 'static,
    {
        let name = name.into();
        self.0.agents.remove(&name);
        self.0.functions.insert(name, AgentFunction(Arc::new(move |workspace, task| agent(workspace, task).boxed())));
        self
    }

    /// Renames the tasks whose ids were made from a secret: by [`Plan::ids_for`], or from a matrix value.
    /// [`start`](Self::start) does so too. An id that was written with a secret in it is an error.
    pub fn hide_secrets_in_ids(&self, plan: Plan) -> Result<Plan> {
        self.0.hide_secrets(plan).map(|(_, plan)| plan)
    }

    /// Checks `plan` as [`start`](Self::start) does first, with no I/O.
    pub fn check(&self, plan: &Plan) -> Result<(), PlanError> {
        self.0.check(plan)
    }

    /// What each task of a [checked](Self::check) plan would run with.
    pub fn preview(&self, plan: &Plan) -> Vec<PlannedTask> {
        sandfan_plan::preview(&self.0, plan.as_ref())
    }

    fn host(&self) -> Arc<dyn Host> {
        Arc::new(Repository::new(self.0.repo.clone()))
    }

    /// Checks the plan, the base, the agents' credentials and each provider in use, and starts the
    /// run in the background. If it fails, no workspace was created.
    pub async fn start(&self, plan: Plan) -> Result<Run> {
        sandfan_runner::start(&self.0, plan, self.host()).await
    }

    /// Goes on with a run whose runner has died: it goes back to the tasks that had started, and starts
    /// the rest. No command runs twice. A task whose work could not be saved is tried again too.
    /// `plan` is [the run's](StoredRun::plan), and this runner needs the providers that it names.
    ///
    /// Returns `None` if another runner has the run.
    pub async fn resume(&self, run: &StoredRun, plan: StoredPlan) -> Result<Option<Run>> {
        sandfan_runner::resume(&self.0, run, &plan, Purpose::Finish, self.host()).await
    }

    /// Like [`resume`](Self::resume), and starts each task that has not succeeded over. The branch of its
    /// earlier attempt is renamed to `BRANCH-attempt-N`.
    pub async fn resume_failed(&self, run: &StoredRun, plan: StoredPlan) -> Result<Option<Run>> {
        sandfan_runner::resume(&self.0, run, &plan, Purpose::Rerun, self.host()).await
    }

    /// Continues a task of a run that has no runner: its agent gets `message` in the same conversation,
    /// and its work goes on the same branch. A run whose runner has died is also [resumed](Self::resume).
    ///
    /// Returns `None` if another runner has the run, which takes messages from [`StoredRun::send`].
    pub async fn follow_up(&self, run: &StoredRun, plan: StoredPlan, task: &str, message: &str) -> Result<Option<Run>> {
        sandfan_runner::resume(&self.0, run, &plan, Purpose::FollowUp { task, message }, self.host()).await
    }

    /// What [`merge`](Self::merge) would bring in for one task of `run`: its branch as it is now, the work that it
    /// came after, and what is in its workspace if it still has one. It moves no branch.
    pub async fn diff(&self, run: &StoredRun, plan: StoredPlan, task: &str) -> Result<TaskDiff> {
        sandfan_maintain::diff(&self.0, run, &plan, task).await
    }

    /// Merges the branches of `run`. `plan` is [the run's](StoredRun::plan). It is safe to interrupt and to repeat.
    pub async fn merge(&self, run: &StoredRun, plan: StoredPlan, merge: &Merge) -> Result<MergeReport> {
        sandfan_maintain::merge(&self.0, run, &plan, merge).await
    }

    /// Pushes branches of `run`, and opens a pull request for each with its task's summary as the body.
    /// Nothing else in sandfan pushes. `plan` is [the run's](StoredRun::plan). It is safe to repeat.
    pub async fn open_pull_requests(
        &self,
        run: &StoredRun,
        plan: StoredPlan,
        wanted: &PullRequests,
    ) -> Result<Vec<PullRequest>> {
        sandfan_maintain::open_pull_requests(&self.0, run, &plan, wanted).await
    }
}
