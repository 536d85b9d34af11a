//! The runner's [`Host`], for a git repository. Each method names the module that does its work.

mod base;
mod briefing;
mod conflicts;
mod conversation;
pub(crate) mod inputs;
mod ports;
mod save;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use sandfan_core::{
    AnyProvider, Cancel, Error, Hint, ObjectId, Provider, Result, Unfinished, Workspace, WorkspaceId, async_trait,
};
use sandfan_git::Repo;
use sandfan_plan::{AgentOn, Phase};
use sandfan_runner::{Host, LastDiff, Opened, RunContext, StoredRun, TaskContext};
use tokio::sync::Semaphore;

use crate::layers::pairing::{self, Paired};
use crate::layers::recorded::Recorded;
use crate::layers::set_up_cache::{SetUpCache, SetUps, recipe};
use crate::layers::{Layer, agent_program};
use crate::records::{WorkspaceRecord, Workspaces, record_of};
use crate::repository::inputs::Tested;
use crate::rescue::{Rescued, rescue};

/// A dead run may have left thousands of workspaces, and no slot limits their rescue.
const RESCUES_AT_ONCE: usize = 8;

/// Returns the provider of a workspace that has a record.
pub type Reach = dyn Fn(&WorkspaceRecord) -> Result<AnyProvider> + Send + Sync;

/// The host's side of one run.
#[derive(derive_more::Debug)]
#[debug("Repository({workspaces:?})")]
pub struct Repository {
    workspaces: Workspaces,
    /// The task whose work the run tests, if a merge made it.
    tested: Option<Tested>,
    /// Where providers come from, if not from the run's settings.
    reach: Option<Arc<Reach>>,
    set_ups: OnceLock<SetUps>,
    /// The tasks that others wait for.
    awaited: OnceLock<HashSet<String>>,
    /// How the rescue and the removal of each workspace went.
    rescued: Mutex<HashMap<WorkspaceId, Result<Rescued>>>,
    rescue_slots: Semaphore,
}

/// The pin that keeps the base, and all else that the run's workspaces see, until the run has ended.
fn base_pin(run: &StoredRun) -> String {
    format!("runs/{}", run.id())
}

/// The folder of the pins that keep the work of tasks that others wait for.
fn result_pins(run: &StoredRun) -> String {
    format!("results/{}", run.id())
}

/// Lets git prune the commits that a run has needed.
pub async fn unpin_run(repo: &Repo, run: &StoredRun) -> Result<()> {
    repo.unpin_all(&[base_pin(run), result_pins(run)]).await
}

impl Repository {
    /// Makes the host for one run in `repo`.
    pub fn new(repo: Repo) -> Self {
        Self {
            workspaces: Workspaces::new(repo),
            tested: None,
            reach: None,
            set_ups: OnceLock::new(),
            awaited: OnceLock::new(),
            rescued: Mutex::default(),
            rescue_slots: Semaphore::new(RESCUES_AT_ONCE),
        }
    }

    /// Gives the run's task what another run's task had beside its commits.
    pub fn testing(self, tested: Tested) -> Self {
        Self { tested: Some(tested), ..self }
    }

    /// Finds the providers of the workspaces that are rescued and removed through `reach`.
    pub fn reaching(self, reach: Arc<Reach>) -> Self {
        Self { reach: Some(reach), ..self }
    }

    /// How the rescue of a workspace went, or why it could not be removed afterwards.
    pub fn rescued(&self, id: &WorkspaceId) -> Option<Result<Rescued>> {
        self.rescued.lock().get(id).cloned()
    }

    fn provider_of(&self, run: &RunContext, record: &WorkspaceRecord) -> Result<AnyProvider> {
        match &self.reach {
            Some(reach) => reach(record),
            None => Ok(run.plan.settings.provider(&record.provider)?.provider.clone()),
        }
    }

    /// The task's provider, with each layer that applies to the task.
    fn layers<'a>(&'a self, task: &'a TaskContext) -> Result<Box<dyn Layer + 'a>> {
        let inner = Recorded { workspaces: &self.workspaces, task, named: task.provider()? };
        if task.spec().agent_on == AgentOn::Host {
            let host =
                task.settings().host().ok_or_else(|| Error::invalid("the runner has no provider for the host"))?;
            return Ok(Box::new(Paired { host: Recorded { named: host, ..inner }, remote: inner }));
        }
        if inner.named.provider.snapshots().is_some()
            && inner.named.isolates()
            && let Some(recipe) = recipe(task.settings(), task.spec())
        {
            let set_ups = self.set_ups.get_or_init(|| SetUps::new(&task.run.plan));
            return Ok(Box::new(SetUpCache { inner, set_ups, recipe }));
        }
        Ok(Box::new(inner))
    }

    /// Others may wait for hours before they start from a task's work, and its branch is the user's to delete.
    async fn pin_result(&self, task: &TaskContext) {
        let tasks = &task.run.plan.tasks;
        let awaited = self.awaited.get_or_init(|| tasks.iter().flat_map(|task| task.dependencies()).cloned().collect());
        if awaited.contains(&task.spec().id)
            && let Some(commit) = task.state().commit
        {
            self.workspaces.repo.pin(&format!("{}/{}", result_pins(&task.run.stored), task.index), &commit).await.ok();
        }
    }
}

#[async_trait]
impl Host for Repository {
    fn workspaces(&self, run: &RunContext) -> Vec<WorkspaceId> {
        let mut records = self.workspaces.list();
        records.retain(|record| {
            record.run.as_deref() == Some(run.stored.id()) && self.workspaces.check_home(record).is_ok()
        });
        let remotes: HashSet<_> = records.iter().filter_map(|record| Some(&record.pairing.as_ref()?.remote)).collect();
        records.iter().map(|record| &record.id).filter(|id| !remotes.contains(id)).cloned().collect()
    }

    fn has_record(&self, id: &WorkspaceId) -> Result<bool> {
        match self.workspaces.get(id) {
            Ok(Some(record)) => self.workspaces.check_home(&record).map(|()| true),
            Ok(None) => Ok(false),
            // Whoever needs its content will say that it cannot be read.
            Err(_) => Ok(true),
        }
    }

    async fn begin_run(&self, run: &RunContext) {
        let repo = &self.workspaces.repo;
        let refs = run.plan.refs.iter().flat_map(|refs| refs.iter());
        let others = Vec::from_iter(refs.map(|one| &one.commit).chain(&run.plan.against));
        let pin = async { repo.pin(&base_pin(&run.stored), &repo.commit_above(&run.base, &others).await?).await };
        if let Err(error) = pin.await {
            let text =
                format!("do not prune the repository during this run, since its base could not be pinned: {error:#}");
            run.recorder.notice(None, text, None);
        }
    }

    async fn choose(&self, task: &TaskContext) -> Result<(WorkspaceId, ObjectId)> {
        base::rename_outdated_branch(task).await;
        Ok((self.workspaces.new_id(), base::choose(task).await?))
    }

    async fn create(&self, task: &TaskContext) -> Result<Opened> {
        self.layers(task)?.create(base::record(&self.workspaces, task)?).await
    }

    async fn reopen(&self, task: &TaskContext) -> Result<Opened> {
        self.layers(task)?.reopen(&record_of(task)?).await
    }

    async fn equip(&self, task: &TaskContext, opened: &mut Opened) -> Result<()> {
        ports::reserve(task, opened).await?;
        let fork = inputs::provide_review(task, opened).await?;
        inputs::provide_collected(task, self.tested.as_ref(), opened).await?;
        if opened.remote.is_some() {
            if !task.attempt().has_job() {
                pairing::write_helper(task, &opened.workspace).await?;
            }
            opened.variables.push(("SANDFAN_REMOTE", pairing::helper(&opened.workspace).into()));
        }
        opened.briefing = briefing::write(task, opened, fork.as_ref());
        Ok(())
    }

    async fn before_job(&self, task: &TaskContext, opened: &Opened, phase: Phase) -> Result<()> {
        match (phase, &self.tested) {
            (Phase::Prepare, _) => {
                agent_program::look_for(task, &opened.workspace, task.env.get("PATH").unwrap_or(&opened.path)).await
            }
            (Phase::Run, _) => {
                warn_of_borrowed_packages(task, opened);
                Ok(())
            }
            (Phase::Verify, Some(tested)) => tested.restore_artifacts(opened.for_commands()).await,
            _ => Ok(()),
        }
    }

    async fn restore_conversation(&self, task: &TaskContext, opened: &Opened) -> Option<String> {
        conversation::restore(task, &opened.workspace).await
    }

    async fn save_interim(&self, task: &TaskContext, opened: &Opened, stop: &Cancel) -> Result<()> {
        let diff = stop.unless(opened.workspace.fetch_diff_with(&save::options(task))).await?;
        save::saver(task, &opened.workspace).save_interim(diff, &mut record_of(task)?).await
    }

    async fn save(
        &self,
        task: &TaskContext,
        opened: &Opened,
        diff: &dyn LastDiff,
        session: Option<&str>,
    ) -> Result<Option<Unfinished>> {
        let saved = save::save(task, opened, diff, session).await;
        self.pin_result(task).await;
        saved
    }

    async fn set_aside(&self, task: &TaskContext, opened: &Opened) -> Result<()> {
        let record = record_of(task)?;
        let saved = record.last_save.map_or(record.base, |last| last.returned);
        opened.workspace.set_aside(&task.spec().diff_options(), Some(&saved)).await
    }

    async fn has_parked(&self, task: &TaskContext) -> bool {
        let (Ok(named), Ok(record)) = (task.provider(), record_of(task)) else { return false };
        let on_provider = self.workspaces.remote_of(&record).ok().flatten().unwrap_or(record);
        on_provider.provider == named.name
            && Recorded { workspaces: &self.workspaces, task, named }.has_parked(&on_provider).await
    }

    async fn salvage(&self, task: &TaskContext) -> Result<Option<String>> {
        let branch = save::salvage(task, &self.provider_of(&task.run, &record_of(task)?)?).await?;
        self.pin_result(task).await;
        Ok(branch)
    }

    async fn keep(&self, task: &TaskContext, opened: Option<&Opened>) {
        let records = task.attempt().workspace.and_then(|id| self.workspaces.with_remote(&id).ok()).unwrap_or_default();
        // The run's own pin goes when it ends.
        for mut record in records.into_iter().filter(|record| !record.pinned) {
            self.workspaces.pin_base(&mut record).await.ok();
        }
        if let Some(opened) = opened {
            ports::release(&self.workspaces, task, opened.for_commands()).await;
        }
    }

    async fn rescue(&self, run: &RunContext, id: &WorkspaceId) -> Result<()> {
        let _slot = self.rescue_slots.acquire().await;
        let mut all = Ok(());
        for record in self.workspaces.with_remote(id)? {
            let rescued = match self.provider_of(run, &record) {
                Ok(provider) => rescue(&self.workspaces, &provider, record.clone(), Some((run, id))).await,
                Err(error) => Err(error),
            };
            self.rescued.lock().insert(record.id, rescued.clone());
            all = all.and(rescued.map(drop));
        }
        all
    }

    async fn remove(&self, run: &RunContext, id: &WorkspaceId) -> Result<()> {
        // A runner may have been killed while it wrote the record.
        self.workspaces.remove_partial_record(id);
        // The journal knows a pair by the workspace on the host, so that stays until the remote one is gone.
        for record in self.workspaces.with_remote(id)? {
            let removed = async { self.workspaces.destroy(&self.provider_of(run, &record)?, &record.id).await };
            if let Err(error) = removed.await {
                self.rescued.lock().insert(record.id.clone(), Err(error.clone()));
                return Err(error);
            }
        }
        Ok(())
    }

    async fn end_run(&self, run: &RunContext) {
        if !run.force_kill.is_cancelled() {
            conflicts::compare_branches(run).await;
        }
        unpin_run(&self.workspaces.repo, &run.stored).await.ok();
    }
}

/// Node looks for packages in every folder above the work tree, and the user may have put that in their checkout.
fn warn_of_borrowed_packages(task: &TaskContext, opened: &Opened) {
    let own = opened.for_commands().files().root();
    let checkout = task.settings().repo.root();
    let has_packages = |folder: &std::path::Path| folder.join("node_modules").is_dir();
    let is_on_this_disk = task.provider().is_ok_and(|named| !named.isolates());
    if is_on_this_disk && own.starts_with(checkout) && has_packages(checkout) && !has_packages(own) {
        let text = "the worktree has no node_modules, so imports resolve in your checkout's, and tests can pass that \
                    should fail: set `prepare` to your install command";
        task.advise(text, Some(Hint::Init));
    }
}
