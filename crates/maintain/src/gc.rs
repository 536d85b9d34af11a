//! Finds what dead runs have left, saves its work, and removes the rest.

pub(crate) mod report;
mod tidy;

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use parking_lot::Mutex;
use sandfan_core::{
    AnyProvider, Error, ErrorKind, Hint, Provider, Result, Spec, WorkspaceId, WorkspaceInfo, WorkspaceStatus,
};
use sandfan_git::Repo;
use sandfan_plan::{RunPlan, Settings};
use sandfan_runner::{Abandon, Recorder, RunState, Runs, StoredRun, attempt_in, is_kept};
use sandfan_workspaces::{Reach, Repository, Rescued, WorkspaceRecord, Workspaces, rescue, size};

use crate::gc::report::{GcReport, Leftover, Spared};

const AT_ONCE: usize = 8;

/// One pass over what a repository's runs have left. It never touches a live run, or a workspace that is not ours.
#[derive(Clone, derive_more::Debug)]
#[debug("Gc({repo:?})")]
#[must_use]
pub struct Gc {
    repo: Repo,
    workspaces: Workspaces,
    reach: Arc<Reach>,
    providers: BTreeMap<String, AnyProvider>,
    is_dry_run: bool,
    included: Vec<Spared>,
    only_run: Option<String>,
    only_task: Option<String>,
    logs_older_than: Option<Duration>,
    drops_merged: bool,
}

impl Gc {
    /// Makes a pass over `repo`. `reach` returns the provider of a workspace that has a record. It is
    /// called once for each [name](WorkspaceRecord::provider) and [config](WorkspaceRecord::provider_config).
    pub fn new(repo: Repo, reach: impl Fn(&WorkspaceRecord) -> Result<AnyProvider> + Send + Sync + 'static) -> Self {
        Self {
            workspaces: Workspaces::new(repo.clone()),
            repo,
            reach: Arc::new(reach),
            providers: BTreeMap::new(),
            is_dry_run: false,
            included: Vec::new(),
            only_run: None,
            only_task: None,
            logs_older_than: None,
            drops_merged: false,
        }
    }

    /// Also searches this provider for workspaces that have no record, as when a create went through late.
    pub fn provider(mut self, name: impl Into<String>, provider: AnyProvider) -> Self {
        self.providers.insert(name.into(), provider);
        self
    }

    /// Sets whether it only reports. It then changes nothing, and wakes nothing.
    pub fn dry_run(mut self, on: bool) -> Self {
        self.is_dry_run = on;
        self
    }

    /// Saves and removes these too.
    pub fn include(mut self, kind: Spared) -> Self {
        self.included.push(kind);
        self
    }

    /// Gives up one dead run, or one task of it, and looks at nothing else. Tasks that had not started are cancelled.
    pub fn only(mut self, run: &StoredRun, task: Option<&str>) -> Self {
        self.only_run = Some(run.id().into());
        self.only_task = task.map(Into::into);
        self
    }

    /// Also drops the logs of runs that have no workspace, and in which nothing has happened for this
    /// long. A run with no artifacts is forgotten altogether.
    pub fn logs_older_than(mut self, age: Duration) -> Self {
        self.logs_older_than = Some(age);
        self
    }

    /// Sets whether it also drops the branches of ended runs whose work is in `HEAD`.
    pub fn merged_branches(mut self, on: bool) -> Self {
        self.drops_merged = on;
        self
    }

    /// Makes the pass. Dropping the future loses no work.
    pub async fn run(&self) -> Result<GcReport> {
        let reach = self.reach.clone();
        let providers = Mutex::new(HashMap::new());
        let reach_once = move |record: &WorkspaceRecord| {
            let key = (record.provider.clone(), record.provider_config.clone());
            providers.lock().entry(key).or_insert_with(|| reach(record)).clone()
        };
        Self { reach: Arc::new(reach_once), ..self.clone() }.clear_all().await
    }

    async fn clear_all(&self) -> Result<GcReport> {
        let mut report = GcReport::default();
        let mut by_run = BTreeMap::from_iter(self.only_run.clone().map(|run| (Some(run), Vec::new())));
        for record in self.workspaces.read_all() {
            match record {
                Ok(record) if self.only_run.is_some() && record.run != self.only_run => {}
                Ok(record) => match self.workspaces.check_home(&record) {
                    Ok(()) => by_run.entry(record.run.clone()).or_default().push(record),
                    Err(error) => report.workspaces.push(describe(&record).spared(error.to_string())),
                },
                Err(error) => {
                    let fix = "if it is damaged, delete it, and its workspace can then be saved";
                    report.errors.push(format!("{error:#}; {fix}"));
                    report.hints = vec![Hint::Gc];
                }
            }
        }
        for (id, records) in by_run {
            // A run may have been deleted by hand.
            let leftovers = match id.as_deref().and_then(|id| Runs::new(&self.repo).find(Some(id)).ok()) {
                Some(run) => self.clear_run(&run, records).await,
                None => Ok(self.clear_without_run(records).await),
            };
            match leftovers {
                Ok(leftovers) => report.workspaces.extend(leftovers),
                Err(error) => report.errors.push(format!("the run {}: {error:#}", id.unwrap_or_default())),
            }
        }
        if self.only_run.is_none() {
            self.clear_unrecorded(&mut report).await;
            self.drop_snapshots(&mut report).await;
            self.tidy_runs(&mut report).await?;
            self.drop_temporary_folders(&mut report);
        }
        report.bytes += report.workspaces.iter().filter_map(|workspace| workspace.bytes).sum::<u64>();
        Ok(report)
    }

    /// Chooses what is given up of a run that has no runner, and lets the run's own dispatcher do that.
    async fn clear_run(&self, run: &StoredRun, records: Vec<WorkspaceRecord>) -> Result<Vec<Leftover>> {
        if run.is_live() {
            return Ok(Vec::new());
        }
        // Holding the journal keeps a runner from resuming the run meanwhile.
        let recorder = if self.is_dry_run { None } else { Recorder::reopen(run).await? };
        let state = match &recorder {
            Some(recorder) => recorder.read(RunState::clone),
            None if self.is_dry_run => run.state()?,
            None => return Ok(Vec::new()),
        };
        let plan = RunPlan::load(&Settings::new(self.repo.clone()), &run.plan()?)?;
        let records = Vec::from_iter(records.iter().filter_map(|record| self.workspaces.get(&record.id).ok()?));

        let mut leftovers = Vec::new();
        let mut due = Vec::new();
        for record in &records {
            let id = journalled_as(record, &records);
            let is_of = |task: &String| state.task(task).is_some_and(|task| task.workspace.as_ref() == Some(id));
            if !self.only_task.as_ref().is_none_or(is_of) {
                continue;
            }
            let is_given_up =
                self.only_run.is_some() && attempt_in(&state, id).is_some_and(|attempt| attempt.stage.is_under_way());
            let is_spared = is_kept(&state, id, plan.settings.keep) && !is_given_up;
            match self.leave_alone(describe(record), is_spared.then_some(Spared::Kept), (self.reach)(record)).await {
                Some(leftover) => leftovers.push(leftover),
                None => due.push(record),
            }
        }
        let Some(recorder) = recorder else { return Ok(leftovers) };

        let mut abandon = Abandon::default();
        let journalled = due.iter().filter(|record| *journalled_as(record, &records) == record.id);
        abandon.workspaces.extend(journalled.map(|record| record.id.clone()));
        if let Some(task) = &self.only_task {
            abandon.tasks.push(task.clone());
        } else if self.only_run.is_some() {
            abandon.tasks.extend(state.tasks.iter().map(|task| task.id.clone()));
        }
        let host = Arc::new(Repository::new(self.repo.clone()).reaching(self.reach.clone()));
        sandfan_runner::abandon(plan, run, recorder, abandon, host.clone()).await?;
        let stays =
            Error::other("it stays until the run's journal can be written, and all of its task's work is saved");
        for record in due {
            let is_gone = matches!(self.workspaces.get(&record.id), Ok(None));
            let cleared = host.rescued(&record.id).filter(|rescued| is_gone || rescued.is_err());
            leftovers.push(describe(record).after(cleared.unwrap_or(Err(stays.clone()))));
        }
        Ok(leftovers)
    }

    /// Clears workspaces that were made by hand, or whose run has been deleted.
    async fn clear_without_run(&self, records: Vec<WorkspaceRecord>) -> Vec<Leftover> {
        let clear = async |record: WorkspaceRecord| {
            let spared = record.run.is_none().then_some(Spared::Manual);
            let provider = (self.reach)(&record);
            match self.leave_alone(describe(&record), spared, provider.clone()).await {
                Some(leftover) => leftover,
                None => describe(&record).after(async { self.clear(&provider?, record).await }.await),
            }
        };
        futures::stream::iter(records).map(&clear).buffered(AT_ONCE).collect().await
    }

    async fn clear(&self, provider: &AnyProvider, record: WorkspaceRecord) -> Result<Rescued> {
        let id = record.id.clone();
        let rescued = rescue(&self.workspaces, provider, record, None).await?;
        self.workspaces.destroy(provider, &id).await?;
        Ok(rescued)
    }

    /// Completes the description of a workspace that is spared, or that is only looked at. `None` for any other.
    async fn leave_alone(
        &self,
        leftover: Leftover,
        spared: Option<Spared>,
        provider: Result<AnyProvider>,
    ) -> Option<Leftover> {
        if let Some(kind) = spared.filter(|kind| !self.included.contains(kind)) {
            return Some(leftover.spared(kind.reason()));
        } else if !self.is_dry_run {
            return None;
        }
        Some(Leftover { bytes: measure(provider.ok(), &leftover.id).await, ..leftover })
    }

    async fn clear_unrecorded(&self, report: &mut GcReport) {
        let listings = Vec::from_iter(self.providers.values().map(Provider::list));
        for ((name, provider), listing) in self.providers.iter().zip(futures::future::join_all(listings).await) {
            let mut listing = listing.unwrap_or_else(|error| {
                report.errors.push(format!("cannot list the workspaces of `{name}`: {error:#}"));
                Vec::new()
            });
            // A record is written before its create, so a live run's workspace has one by now.
            listing.retain(|info| matches!(self.workspaces.get(&info.id), Ok(None)));
            listing.retain(|info| report.workspaces.iter().all(|known| known.id != info.id));
            for info in listing.into_iter().filter(|info| is_ownerless(&info.id) || self.workspaces.owns(&info.id)) {
                let id = &info.id;
                let spared = if is_ownerless(id) {
                    Some(Spared::Library)
                } else {
                    // Its id names only a path, where another repository may have been.
                    (!self.is_in_a_journal(id)).then_some(Spared::Manual)
                };
                let leftover = Leftover::new(id, name, None, info.labels.name.clone());
                report.workspaces.push(match self.leave_alone(leftover.clone(), spared, Ok(provider.clone())).await {
                    Some(leftover) => leftover,
                    None => leftover.after(self.adopt_and_clear(name, provider, info).await),
                });
            }
        }
    }

    async fn adopt_and_clear(&self, name: &str, provider: &AnyProvider, info: WorkspaceInfo) -> Result<Rescued> {
        let workspace = match provider.attach(&info.id).await {
            // One of ours that was never finished holds no work. Another program may still be making its own.
            Err(error) if error.kind() == ErrorKind::NotFound && !is_ownerless(&info.id) => {
                return provider.remove(&info.id).await.map(|()| Rescued::default());
            }
            attached => attached?,
        };
        let mut record = self.workspaces.adopt(name, &workspace).await?;
        record.agent = info.labels.agent.unwrap_or(record.agent);
        record.name = info.labels.name;
        self.clear(provider, record).await
    }

    /// Whether any journal names this workspace, also in a line that is damaged.
    fn is_in_a_journal(&self, id: &WorkspaceId) -> bool {
        let has_it = |run: &StoredRun| {
            fs::read(run.journal()).is_ok_and(|bytes| String::from_utf8_lossy(&bytes).contains(id.as_str()))
        };
        Runs::new(&self.repo).list().is_ok_and(|runs| runs.iter().any(has_it))
    }
}

fn describe(record: &WorkspaceRecord) -> Leftover {
    Leftover::new(&record.id, &record.provider, record.run.clone(), record.name.clone())
}

fn is_ownerless(id: &WorkspaceId) -> bool {
    id.is_owned_by(Spec::DEFAULT_OWNER)
}

/// The id under which the journal knows a workspace. For the remote one of an agent on the host, that is the other's.
fn journalled_as<'a>(record: &'a WorkspaceRecord, all: &'a [WorkspaceRecord]) -> &'a WorkspaceId {
    let is_host = |other: &&WorkspaceRecord| other.pairing.as_ref().is_some_and(|pair| pair.remote == record.id);
    &all.iter().find(is_host).unwrap_or(record).id
}

/// The size of a workspace that is awake.
async fn measure(provider: Option<AnyProvider>, id: &WorkspaceId) -> Option<u64> {
    let provider = provider?;
    provider.list().await.ok()?.iter().find(|info| info.id == *id && info.status == WorkspaceStatus::Ready)?;
    size(&provider.attach(id).await.ok()?).await
}
