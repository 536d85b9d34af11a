//! Finds what dead runs have left, saves its work, and removes the rest.

pub(crate) mod report;
mod tidy;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, fs};

use futures::StreamExt;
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
#[derive(Clone)]
#[must_use]
pub struct Gc {
    repo: Repo,
    reach: Arc<Reach>,
    providers: BTreeMap<String, AnyProvider>,
    is_dry_run: bool,
    included: Vec<Spared>,
    only: Option<(String, Option<String>)>,
    logs_older_than: Option<Duration>,
    drops_merged: bool,
}

impl Gc {
    /// Makes a pass over `repo`. `reach` returns the provider of a workspace that has a record. It is
    /// called once for each [name](WorkspaceRecord::provider) and [config](WorkspaceRecord::provider_config).
    pub fn new(repo: Repo, reach: impl Fn(&WorkspaceRecord) -> Result<AnyProvider> + Send + Sync + 'static) -> Self {
        Self {
            repo,
            reach: Arc::new(reach),
            providers: BTreeMap::new(),
            is_dry_run: false,
            included: Vec::new(),
            only: None,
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
        self.only = Some((run.id().into(), task.map(Into::into)));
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
        let workspaces = Workspaces::new(self.repo.clone());
        let mut report = GcReport::default();
        let only_run = self.only.as_ref().map(|(run, _)| run);
        let mut by_run: BTreeMap<_, Vec<_>> = only_run.iter().map(|&run| (Some(run.clone()), Vec::new())).collect();
        let mut providers = HashMap::new();
        for record in workspaces.read_all() {
            let record = match record {
                Ok(record) if only_run.is_some() && record.run.as_ref() != only_run => continue,
                Ok(record) => record,
                Err(error) => {
                    report
                        .errors
                        .push(format!("{error:#}; if it is damaged, delete it, and its workspace can then be saved"));
                    report.hints = vec![Hint::Gc];
                    continue;
                }
            };
            if let Err(error) = workspaces.check_home(&record) {
                report.workspaces.push(describe(&record).spared(error.to_string()));
                continue;
            }
            providers.entry(provider_key(&record)).or_insert_with(|| (self.reach)(&record));
            by_run.entry(record.run.clone()).or_default().push(record);
        }
        let reach = move |record: &WorkspaceRecord| {
            providers.get(&provider_key(record)).cloned().unwrap_or(Err(Error::other("it was made during this pass")))
        };
        let pass = Pass { gc: self, workspaces, reach: Arc::new(reach) };
        for (id, records) in by_run {
            // A run may have been deleted by hand.
            let leftovers = match id.as_deref().and_then(|id| Runs::new(&self.repo).find(Some(id)).ok()) {
                Some(run) => pass.clear_run(&run, records).await,
                None => Ok(pass.clear_without_run(records).await),
            };
            match leftovers {
                Ok(leftovers) => report.workspaces.extend(leftovers),
                Err(error) => report.errors.push(format!("the run {}: {error:#}", id.unwrap_or_default())),
            }
        }
        if self.only.is_none() {
            pass.clear_unrecorded(&mut report).await;
            self.drop_snapshots(&mut report).await;
            self.tidy(&mut report).await?;
        }
        report.bytes += report.workspaces.iter().filter_map(|workspace| workspace.bytes).sum::<u64>();
        Ok(report)
    }
}

fn provider_key(record: &WorkspaceRecord) -> (String, Option<String>) {
    (record.provider.clone(), record.provider_config.clone())
}

fn describe(record: &WorkspaceRecord) -> Leftover {
    Leftover::new(&record.id, &record.provider, record.run.clone(), record.name.clone())
}

/// The id under which the journal knows a workspace. For the remote one of an agent on the host, that is the other's.
fn journalled_as<'a>(record: &'a WorkspaceRecord, all: &'a [WorkspaceRecord]) -> &'a WorkspaceId {
    let is_host = |other: &&WorkspaceRecord| other.pairing.as_ref().is_some_and(|pair| pair.remote == record.id);
    &all.iter().find(is_host).unwrap_or(record).id
}

struct Pass<'a> {
    gc: &'a Gc,
    workspaces: Workspaces,
    reach: Arc<Reach>,
}

impl Pass<'_> {
    /// Chooses what is given up of a run that has no runner, and lets the run's own dispatcher do that.
    async fn clear_run(&self, run: &StoredRun, records: Vec<WorkspaceRecord>) -> Result<Vec<Leftover>> {
        if run.is_live() {
            return Ok(Vec::new());
        }
        // Holding the journal keeps a runner from resuming the run meanwhile.
        let recorder = if self.gc.is_dry_run { None } else { Recorder::reopen(run).await? };
        let state = match &recorder {
            Some(recorder) => recorder.read(RunState::clone),
            None if self.gc.is_dry_run => run.state()?,
            None => return Ok(Vec::new()),
        };
        let plan = RunPlan::load(&Settings::new(self.gc.repo.clone()), &run.plan()?)?;
        let records = Vec::from_iter(records.iter().filter_map(|record| self.workspaces.get(&record.id).ok()?));

        let mut abandon = Abandon::default();
        let only_task = self.gc.only.as_ref().and_then(|(_, task)| task.as_ref());
        if self.gc.only.is_some() {
            let ids = state.tasks.iter().map(|task| task.id.clone());
            abandon.tasks = ids.filter(|id| only_task.is_none_or(|only| only == id)).collect();
        }
        let mut leftovers = Vec::new();
        let mut due = Vec::new();
        for record in &records {
            let id = journalled_as(record, &records);
            if only_task.is_some_and(|task| state.task(task).and_then(|task| task.workspace.as_ref()) != Some(id)) {
                continue;
            }
            let is_given_up =
                self.gc.only.is_some() && attempt_in(&state, id).is_some_and(|attempt| attempt.stage.is_under_way());
            let is_spared = is_kept(&state, id, plan.settings.keep) && !is_given_up;
            match self.leave_alone(describe(record), is_spared.then_some(Spared::Kept), (self.reach)(record)).await {
                Some(leftover) => leftovers.push(leftover),
                None => due.push(record),
            }
        }
        let Some(recorder) = recorder else { return Ok(leftovers) };

        let ids = due.iter().filter(|record| *journalled_as(record, &records) == record.id);
        abandon.workspaces = ids.map(|record| record.id.clone()).collect();
        let host = Arc::new(Repository::new(self.gc.repo.clone()).reaching(self.reach.clone()));
        sandfan_runner::abandon(plan, run, recorder, abandon, host.clone()).await?;
        for record in due {
            let is_gone = matches!(self.workspaces.get(&record.id), Ok(None));
            leftovers.push(describe(record).after(match host.rescued(&record.id) {
                Some(Err(error)) => Err(error),
                Some(Ok(rescued)) if is_gone => Ok(rescued),
                _ => Err(Error::other(
                    "it stays until the run's journal can be written, and all of its task's work is saved",
                )),
            }));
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
        match spared.filter(|kind| !self.gc.included.contains(kind)) {
            Some(Spared::Kept) => Some(leftover.spared("its run kept it")),
            Some(Spared::Manual) => Some(leftover.spared("it was made by hand, or no run of this repository names it")),
            Some(Spared::Library | Spared::Snapshots) => {
                Some(leftover.spared("a program made it, and may be using it"))
            }
            None if self.gc.is_dry_run => {
                Some(Leftover { bytes: measure(provider.ok(), &leftover.id).await, ..leftover })
            }
            None => None,
        }
    }

    async fn clear_unrecorded(&self, report: &mut GcReport) {
        let listings = Vec::from_iter(self.gc.providers.values().map(Provider::list));
        for ((name, provider), listing) in self.gc.providers.iter().zip(futures::future::join_all(listings).await) {
            let listing = listing.unwrap_or_else(|error| {
                report.errors.push(format!("cannot list the workspaces of `{name}`: {error:#}"));
                Vec::new()
            });
            for info in listing {
                let id = &info.id;
                let is_ownerless = id.is_owned_by(Spec::DEFAULT_OWNER);
                // A record is written before its create, so a live run's workspace has one by now.
                let is_known = !matches!(self.workspaces.get(id), Ok(None))
                    || report.workspaces.iter().any(|known| known.id == *id);
                if is_known || !(is_ownerless || self.workspaces.owns(id)) {
                    continue;
                }
                let spared = if is_ownerless {
                    Some(Spared::Library)
                } else {
                    // Its id names only a path, where another repository may have been.
                    (!self.is_in_a_journal(id)).then_some(Spared::Manual)
                };
                let leftover = Leftover::new(id, name, None, info.labels.name.clone());
                report.workspaces.push(match self.leave_alone(leftover.clone(), spared, Ok(provider.clone())).await {
                    Some(leftover) => leftover,
                    None => leftover.after(self.adopt_and_clear(name, provider, info, is_ownerless).await),
                });
            }
        }
    }

    async fn adopt_and_clear(
        &self,
        name: &str,
        provider: &AnyProvider,
        info: WorkspaceInfo,
        is_ownerless: bool,
    ) -> Result<Rescued> {
        let workspace = match provider.attach(&info.id).await {
            // One of ours that was never finished holds no work. Another program may still be making its own.
            Err(error) if error.kind() == ErrorKind::NotFound && !is_ownerless => {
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
        Runs::new(&self.gc.repo).list().is_ok_and(|runs| runs.iter().any(has_it))
    }
}

/// The size of a workspace that is awake.
async fn measure(provider: Option<AnyProvider>, id: &WorkspaceId) -> Option<u64> {
    let provider = provider?;
    provider.list().await.ok()?.iter().find(|info| info.id == *id && info.status == WorkspaceStatus::Ready)?;
    size(&provider.attach(id).await.ok()?).await
}

impl fmt::Debug for Gc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gc").field("repo", &self.repo).field("is_dry_run", &self.is_dry_run).finish_non_exhaustive()
    }
}
