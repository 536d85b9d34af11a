//! What happens before a run's first task, or a follow-up.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sandfan_core::{Cancel, Capability, Context, Error, ErrorKind, ObjectId, Provider, Result};

use crate::budget::Budget;
use crate::environment::Environment;
use crate::inbox::Request;
use crate::journal::Journal;
use crate::recorder::Recorder;
use crate::runner::Pool;
use crate::schedule::{Board, Shared};
use crate::{Event, Plan, Run, Runner, Runs, StoredPlan, StoredRun, Task, Workspaces};

/// Agents mostly wait for a model, so this has nothing to do with the number of cores.
const DEFAULT_PARALLEL: usize = 8;

fn isolates(pool: &Pool) -> bool {
    pool.provider.capabilities().has(Capability::Isolation)
}

impl Runner {
    /// Checks the plan, the base, the agents' credentials and each provider in use, and starts the
    /// run in the background. If it fails, no workspace was created.
    pub async fn start(&self, plan: Plan) -> Result<Run> {
        self.check(&plan)?;
        let (base, leaves_changes_out) = self.resolve_base().await?;
        let stored_plan = StoredPlan::new(self, &plan, self.resolve_against(&plan, &base).await?);
        self.check_access(&plan.tasks).await?;

        let cannot_write = || format!("cannot write to {}", self.repo.state_dir().display());
        let stored = Runs::new(&self.repo).create().context(cannot_write)?;
        stored_plan.write(&stored).context(cannot_write)?;
        let first = Event::RunStarted { base: base.clone(), tasks: self.preview(&plan) };
        let (recorder, events) = Recorder::start(&stored, first).context(cannot_write)?;
        let left_out = "the checkout has uncommitted changes, which tasks do not see (--dirty includes them)";
        for text in leaves_changes_out.then(|| left_out.into()).into_iter().chain(self.notices(&plan)) {
            recorder.record(Event::Notice { task: None, text });
        }
        let parallel = self.parallel_for(&plan.tasks);
        let shared = self.share(&stored_plan, stored, recorder, base, parallel);
        Ok(Run::new(shared.clone(), events, tokio::spawn(Board::new(shared, plan, parallel).run())))
    }

    /// Continues a task of a run that has ended: its agent gets `message` in the same conversation,
    /// and its work goes on the same branch. `plan` is [the run's](StoredRun::plan), and this runner
    /// needs the providers that it names.
    ///
    /// Returns `None` if another runner has the run, which takes messages from [`StoredRun::send`].
    pub async fn follow_up(&self, run: &StoredRun, plan: StoredPlan, task: &str, message: &str) -> Result<Option<Run>> {
        run.state()?.check_message(task, message)?;
        let runner = Self { agents: plan.agents.clone(), keep: plan.keep, fail_fast: false, ..self.clone() };
        let tasks = plan.clone().into_plan();
        let own: Vec<_> = tasks.tasks.iter().filter(|known| known.id == task).cloned().collect();
        own.iter().try_for_each(|task| runner.check_alone(task))?;
        runner.check_access(&own).await?;

        let Some(journal) = Journal::reopen(&run.folder).context(|| "cannot open the run's journal")? else {
            return Ok(None);
        };
        let state = run.state()?;
        let Some(base) = state.base.clone().filter(|_| state.ended) else {
            let fix = "`sandfan ws destroy TASK` saves what a task has done";
            return Err(Error::invalid(format!("the runner of {} has died, so it takes no message; {fix}", run.id())));
        };
        let ((recorder, events), parallel) = (Recorder::new(journal, state), runner.parallel_for(&own));
        let shared = runner.share(&plan, run.clone(), recorder, base, parallel);
        let board = Board::new(shared.clone(), tasks, parallel);
        board.handle(Request::Send { task: task.into(), message: message.into() }).inspect(|id| _ = board.reopen(id));
        Ok(Some(Run::new(shared, events, tokio::spawn(board.run()))))
    }

    fn share(
        &self,
        plan: &StoredPlan,
        stored: StoredRun,
        recorder: Recorder,
        base: ObjectId,
        parallel: usize,
    ) -> Arc<Shared> {
        let spent = recorder.state().tasks.iter().map(|task| task.charged).sum();
        Arc::new(Shared {
            runner: self.clone(),
            workspaces: Workspaces::new(self.repo.clone()),
            base,
            base_is_loose: plan.base_is_loose,
            against: plan.against.clone(),
            budget: plan.max_cost.map(|total| Budget::new(total, spent, parallel)),
            refused: Default::default(),
            stored,
            recorder,
            cancel: Cancel::new(),
            hurry: Cancel::new(),
        })
    }

    fn pools_of(&self, tasks: &[Task]) -> impl Iterator<Item = &Pool> {
        let pools: BTreeMap<_, _> =
            tasks.iter().filter_map(|task| self.pool_of(task)).map(|pool| (&pool.name, pool)).collect();
        pools.into_values()
    }

    fn parallel_for(&self, tasks: &[Task]) -> usize {
        let highest_limit =
            self.pools_of(tasks).filter_map(|pool| pool.max_parallel).fold(DEFAULT_PARALLEL, usize::max);
        self.parallel.unwrap_or(highest_limit)
    }

    /// Whether each agent that will have no login has a credential, and each provider answers.
    async fn check_access(&self, tasks: &[Task]) -> Result<()> {
        for task in tasks {
            let pool = self.agents_pool(task).filter(|pool| isolates(pool) && !pool.provider.has_secrets());
            let Some((agent, pool)) = self.agent_of(task).zip(pool) else { continue };
            let env = Environment::new(task, Some(agent), "");
            agent.check_credentials(|name| env.get(name).is_some_and(|value| !value.is_empty())).map_err(|error| {
                let (agent, pool, fix) = (task.agent_name(), &pool.name, error.message());
                let problem =
                    format!("`{agent}` has no credential for `{pool}`, where your login files are not copied");
                Error::new(error.kind(), format!("task `{}`: {problem}: {fix}", task.id))
            })?;
        }
        let check = async |pool: &Pool| {
            let unusable = |error: Error| {
                Error::new(error.kind(), format!("the provider `{}` cannot be used", pool.name)).with_source(error)
            };
            pool.provider.check().await.map_err(unusable)
        };
        futures::future::try_join_all(Vec::from_iter(self.pools_of(tasks).map(check))).await.map(drop)
    }

    /// What the user should know about the plan's agents. What one may do outside a sandbox is said
    /// once in a repository.
    fn notices(&self, plan: &Plan) -> BTreeSet<String> {
        let (mut notices, mut seen) = (BTreeSet::new(), BTreeSet::new());
        for task in &plan.tasks {
            let Some((agent, pool)) = self.agent_of(task).zip(self.agents_pool(task)) else { continue };
            let name = task.agent_name();
            if !agent.unapplied().is_empty() {
                notices.insert(format!("these fields of `{name}` are not applied: {}", agent.unapplied().join(", ")));
            }
            let mark = self.repo.state_dir().join("told").join(format!("{}-{name}", pool.provider.kind()));
            if !isolates(pool) && seen.insert(mark.clone()) && !mark.exists() {
                mark.parent().map(std::fs::create_dir_all);
                std::fs::write(mark, "").ok();
                let (pool, may) = (&pool.name, agent.permissions());
                notices.insert(format!("`{pool}` is not a sandbox: `{name}` runs as you there, and {may}"));
            }
        }
        notices
    }

    async fn resolve_base(&self) -> Result<(ObjectId, bool)> {
        match self.base.as_deref() {
            Some("HEAD") => {
                let (head, dirty) = tokio::join!(self.repo.resolve("HEAD"), self.repo.is_dirty());
                Ok((head?, dirty.unwrap_or(false)))
            }
            Some(rev) => Ok((self.repo.resolve(rev).await?, false)),
            None => {
                self.repo.resolve("HEAD").await?;
                Ok((self.repo.commit_checkout().await?, false))
            }
        }
    }

    async fn resolve_against(&self, plan: &Plan, base: &ObjectId) -> Result<Option<ObjectId>> {
        let Some(rev) = &self.against else { return Ok(None) };
        let against = self.repo.resolve(rev).await?;
        if plan.tasks.iter().all(|task| task.after.is_empty()) && self.repo.is_ancestor(base, &against).await? {
            let fix = "name the newer commit with --base, or your uncommitted changes with --dirty";
            return Err(Error::new(
                ErrorKind::InvalidInput,
                format!("the base adds nothing to {rev} to review: {fix}"),
            ));
        }
        Ok(Some(against))
    }
}
