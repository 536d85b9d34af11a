use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use sandfan_agents::Agent;
use sandfan_core::{AnyProvider, Cancel, Context, Error, ObjectId, Provider, Result};
use sandfan_git::Repo;

use crate::plan::Work;
use crate::recorder::Recorder;
use crate::schedule::{Shared, schedule};
use crate::{Event, Plan, PlannedTask, Run, Runs, Task, Workspaces};

/// Agents mostly wait for a model, so this has nothing to do with the number of cores.
const DEFAULT_PARALLEL: usize = 8;

#[derive(Clone, Debug)]
pub(crate) struct Pool {
    pub(crate) name: String,
    pub(crate) provider: AnyProvider,
    pub(crate) max_parallel: Option<usize>,
}

/// Runs plans in one repository.
#[derive(Clone, Debug)]
#[must_use]
pub struct Runner {
    pub(crate) repo: Repo,
    pub(crate) pools: Vec<Pool>,
    pub(crate) provider_configs: BTreeMap<String, String>,
    pub(crate) agents: BTreeMap<String, Agent>,
    parallel: Option<usize>,
    /// `None` is the checkout as it is.
    base: Option<String>,
    pub(crate) fail_fast: bool,
    pub(crate) keep: bool,
    host_provider: Option<String>,
    pub(crate) sandfan_program: PathBuf,
}

impl Runner {
    /// Makes a runner with the built-in agents, and no provider yet.
    pub fn new(repo: Repo) -> Self {
        let agents = Agent::built_in().map(|agent| (agent.kind().to_owned(), agent)).collect();
        Self {
            repo,
            pools: Vec::new(),
            provider_configs: BTreeMap::new(),
            agents,
            parallel: None,
            base: Some("HEAD".into()),
            fail_fast: false,
            keep: false,
            host_provider: None,
            sandfan_program: "sandfan".into(),
        }
    }

    /// Adds a provider that tasks can name. The first is for tasks that name none.
    pub fn provider(self, name: impl Into<String>, provider: impl Provider) -> Self {
        self.add_pool(Pool { name: name.into(), provider: AnyProvider::new(provider), max_parallel: None })
    }

    /// Like [`provider`](Self::provider), for one that runs at most `max_parallel` tasks at once.
    pub fn limited_provider(self, name: impl Into<String>, provider: impl Provider, max_parallel: usize) -> Self {
        self.add_pool(Pool {
            name: name.into(),
            provider: AnyProvider::new(provider),
            max_parallel: Some(max_parallel),
        })
    }

    /// Stores `config` in the record of each workspace of this provider, so that another process
    /// can reach one that is left behind. The runner does not read it. It must hold no secret.
    pub fn provider_config(mut self, name: impl Into<String>, config: impl Into<String>) -> Self {
        self.provider_configs.insert(name.into(), config.into());
        self
    }

    fn add_pool(mut self, pool: Pool) -> Self {
        match self.pools.iter_mut().find(|known| known.name == pool.name) {
            Some(known) => *known = pool,
            None => self.pools.push(pool),
        }
        self
    }

    /// Adds an agent that tasks can name, or replaces a built-in one.
    pub fn agent(mut self, name: impl Into<String>, agent: Agent) -> Self {
        self.agents.insert(name.into(), agent);
        self
    }

    /// Sets how many tasks run at once. The default is 8, or the highest limit of a provider in use.
    pub fn parallel(mut self, tasks: usize) -> Self {
        self.parallel = Some(tasks);
        self
    }

    /// Starts tasks from this revision, and not from `HEAD`.
    pub fn base(mut self, rev: impl Into<String>) -> Self {
        self.base = Some(rev.into());
        self
    }

    /// Starts tasks from the checkout as it is, uncommitted changes included.
    pub fn dirty(mut self) -> Self {
        self.base = None;
        self
    }

    /// Sets whether the first failure cancels the other tasks. Their work is saved all the same.
    pub fn fail_fast(mut self, on: bool) -> Self {
        self.fail_fast = on;
        self
    }

    /// Sets whether workspaces are kept when their tasks end.
    pub fn keep(mut self, on: bool) -> Self {
        self.keep = on;
        self
    }

    /// Names the provider, one of this machine's folders, for tasks whose agent is [on the host](crate::AgentOn::Host).
    pub fn host_provider(mut self, name: impl Into<String>) -> Self {
        self.host_provider = Some(name.into());
        self
    }

    /// Sets the `sandfan` command through which such an agent reaches its workspace. It is looked for on `PATH` by default.
    pub fn sandfan_program(mut self, path: impl Into<PathBuf>) -> Self {
        self.sandfan_program = path.into();
        self
    }

    pub(crate) fn host_pool(&self) -> Option<&Pool> {
        self.pools.iter().find(|pool| Some(&pool.name) == self.host_provider.as_ref())
    }

    pub(crate) fn pool_of(&self, task: &Task) -> Option<&Pool> {
        self.pools.iter().find(|pool| task.provider.as_ref().is_none_or(|name| pool.name == *name))
    }

    pub(crate) fn agent_of(&self, task: &Task) -> Option<&Agent> {
        self.agents.get(task.agent_name()).filter(|_| matches!(task.work, Work::Prompt { .. }))
    }

    /// What each task of a [checked](Self::check) plan would run with.
    pub fn preview(&self, plan: &Plan) -> Vec<PlannedTask> {
        let describe = |task: &Task| PlannedTask {
            id: task.id.clone(),
            provider: self.pool_of(task).map(|pool| pool.name.clone()).unwrap_or_default(),
            agent: task.agent_name().into(),
            agent_kind: self.agent_of(task).map(|agent| agent.kind().into()),
            waits_for: task.dependencies().cloned().collect(),
        };
        plan.tasks.iter().map(describe).collect()
    }

    /// Checks the plan, the base and each provider in use, and starts the run in the background.
    /// If it fails, no workspace was created.
    pub async fn start(&self, plan: Plan) -> Result<Run> {
        self.check(&plan)?;
        let tasks = self.preview(&plan);
        let names: BTreeSet<_> = tasks.iter().map(|task| &task.provider).collect();
        let pools: Vec<_> = self.pools.iter().filter(|pool| names.contains(&pool.name)).collect();
        let (base, leaves_changes_out) = self.resolve_base().await?;
        futures::future::try_join_all(pools.iter().map(async |pool| {
            pool.provider.check().await.map_err(|error| {
                Error::new(error.kind(), format!("the provider `{}` cannot be used", pool.name)).with_source(error)
            })
        }))
        .await?;

        let cannot_write = || format!("cannot write to {}", self.repo.state_dir().display());
        let stored = Runs::new(&self.repo).create().context(cannot_write)?;
        let (recorder, events) =
            Recorder::start(&stored, Event::RunStarted { base: base.clone(), tasks }).context(cannot_write)?;
        if leaves_changes_out {
            let text = "the checkout has uncommitted changes, which tasks do not see (--dirty includes them)".into();
            recorder.record(Event::Notice { task: None, text });
        }
        let highest_limit = pools.iter().filter_map(|pool| pool.max_parallel).fold(DEFAULT_PARALLEL, usize::max);
        let shared = Arc::new(Shared {
            runner: self.clone(),
            workspaces: Workspaces::new(self.repo.clone()),
            base_is_loose: self.base.is_none(),
            base,
            stored,
            recorder,
            cancel: Cancel::new(),
            hurry: Cancel::new(),
        });
        let scheduler = tokio::spawn(schedule(shared.clone(), plan, self.parallel.unwrap_or(highest_limit)));
        Ok(Run::new(shared, events, scheduler))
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
}
