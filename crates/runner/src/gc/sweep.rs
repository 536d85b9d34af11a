//! Saves and removes one workspace that its runner has left behind.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use sandfan_core::{
    AnyProvider, AnyWorkspace, Command, Error, ErrorKind, Provider, Result, Workspace, WorkspaceId, WorkspaceStatus,
};

use crate::attempt::sites::not_removed;
use crate::run::schedule::Shared;
use crate::store::recorder::Recorder;
use crate::{Event, Outcome, Plan, RunState, Saved, StoredRun, TaskState, TaskStatus, WorkspaceRecord, Workspaces};

/// How long a create that a vendor has just accepted may be missing from its listing, and so from a removal.
const LISTING_LAG: Duration = Duration::from_secs(5);

/// The run that a workspace was made for, whose journal we hold.
pub(crate) struct Sweeper<'a> {
    pub(crate) workspaces: &'a Workspaces,
    pub(crate) run: Option<(&'a StoredRun, &'a Recorder, &'a Plan)>,
}

impl Workspaces {
    /// Stops a workspace's processes and saves its work, as [`save`](Self::save) does. If it has vanished,
    /// it is [salvaged](Self::salvage). `None` means that its provider does not have it, and nothing was kept.
    pub async fn rescue(&self, provider: &AnyProvider, record: &mut WorkspaceRecord) -> Result<Option<Saved>> {
        match self.open(provider, &record.id).await? {
            Opened::Ready(workspace) => self.save(&workspace, record).await.map(Some),
            Opened::HalfMade => Ok(Some(Saved::default())),
            Opened::Absent => self.salvage(record).await,
        }
    }

    async fn open(&self, provider: &AnyProvider, id: &WorkspaceId) -> Result<Opened> {
        match provider.attach(id).await {
            Ok(workspace) => workspace.jobs().kill_all().await.map(|()| Opened::Ready(workspace)),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                match provider.list().await?.iter().find(|info| info.id == *id).map(|info| info.status) {
                    Some(WorkspaceStatus::Incomplete) => Ok(Opened::HalfMade),
                    // Only its volume is left, with nothing on it.
                    None | Some(WorkspaceStatus::Stopped) => Ok(Opened::Absent),
                    Some(_) => Err(Error::other(
                        "it is there but does not open: its create was cut short, or its state folder is damaged",
                    )),
                }
            }
            Err(error) => Err(error),
        }
    }

    /// The id under which the journal knows a workspace. For a host agent's remote one, that is its host's.
    pub(crate) fn journalled_as(&self, record: &WorkspaceRecord, all: &[WorkspaceRecord]) -> WorkspaceId {
        let is_host = |other: &&WorkspaceRecord| other.pairing.as_ref().is_some_and(|pair| pair.remote == record.id);
        all.iter().find(is_host).unwrap_or(record).id.clone()
    }
}

enum Opened {
    Ready(AnyWorkspace),
    /// Its create was cut short, so it holds no work.
    HalfMade,
    Absent,
}

/// How many bytes a workspace's files take.
pub(crate) async fn size(workspace: &AnyWorkspace) -> Option<u64> {
    let measure = Command::shell(r#"du -sk . "$0/../..""#).arg(workspace.files().scratch());
    let listing = workspace.exec(&measure).await.ok()?.stdout_text().into_owned();
    let sizes = listing.lines().filter_map(|line| line.split_whitespace().next()?.parse::<u64>().ok());
    sizes.reduce(u64::saturating_add).map(|kilobytes| kilobytes.saturating_mul(1024))
}

impl RunState {
    /// A task that has been reopened names its last workspace until it has a new one, but is done with it.
    fn task_in(&self, id: &WorkspaceId) -> Option<&TaskState> {
        let is_there = |task: &&TaskState| task.status.has_ended() || task.progress.is_under_way();
        self.tasks.iter().filter(is_there).find(|task| task.workspace.as_ref() == Some(id))
    }

    /// Whether the run chose to keep this workspace.
    pub(crate) fn keeps(&self, id: &WorkspaceId, keeps_all: bool) -> bool {
        self.finished.get(id).is_some_and(|&is_saved| keeps_all || !is_saved)
    }
}

impl Sweeper<'_> {
    /// Returns what removes the workspaces that an earlier runner was done with, and did not get to remove.
    pub(crate) fn of_run(shared: &Arc<Shared>, plan: &Plan) -> impl Future<Output = ()> + use<> {
        let (state, workspaces) = (shared.recorder.state(), &shared.workspaces);
        let mut in_use = HashSet::new();
        for task in &state.tasks {
            in_use.extend(workspaces.of_attempt(task).into_iter().flatten().flatten().map(|record| record.id));
        }
        let mut records = workspaces.list();
        records.retain(|record| record.run.as_deref() == Some(shared.stored.id()) && !in_use.contains(&record.id));
        let known = Vec::from_iter(records.iter().map(|record| workspaces.journalled_as(record, &records)));
        let mut left = Vec::from_iter(records.into_iter().zip(known));
        left.retain(|(_, id)| !state.keeps(id, shared.runner.keep));
        // The runner died between removing these and saying so.
        let is_gone = |task: &&TaskState| {
            let is_unknown = |id| workspaces.get(id).is_ok_and(|record| record.is_none());
            task.status.has_ended() && task.workspace.as_ref().is_some_and(is_unknown)
        };
        state
            .tasks
            .iter()
            .filter(is_gone)
            .for_each(|task| shared.recorder.record(Event::Destroyed { task: task.id.clone() }));

        let (shared, plan) = (shared.clone(), plan.clone());
        async move {
            let sweeper =
                Sweeper { workspaces: &shared.workspaces, run: Some((&shared.stored, &shared.recorder, &plan)) };
            let clear = async |(record, known): (WorkspaceRecord, WorkspaceId)| {
                let (id, pool) = (record.id.clone(), shared.runner.pool(&record.provider)?);
                let error = sweeper.clear(&pool.provider, record, &known, false).await.err()?;
                shared.recorder.record(Event::Notice { task: None, text: not_removed(&id, &error) });
                Some(())
            };
            futures::future::join_all(Vec::from_iter(left.into_iter().map(&clear))).await;
        }
    }

    /// Saves what the journal does not say is saved, and removes the workspace, which the journal knows as
    /// `known`. One that `is_kept` may have been worked in since. Returns what was saved, and the bytes freed.
    pub(crate) async fn clear(
        &self,
        provider: &AnyProvider,
        mut record: WorkspaceRecord,
        known: &WorkspaceId,
        is_kept: bool,
    ) -> Result<(Saved, Option<u64>)> {
        let state = self.run.map(|(_, recorder, _)| recorder.state()).unwrap_or_default();
        let task = state.task_in(known);
        // Until the work itself has begun, only `prepare` has changed anything.
        let is_bare = |task: &TaskState| task.progress.is_under_way() && !task.progress.has_work();
        let is_spent = state.finished.get(known) == Some(&true) || task.is_some_and(is_bare);
        let is_spent = (is_spent || task.is_some_and(|task| task.progress.collected.is_some())) && !is_kept;
        let is_spent = is_spent || record.is_scaffold;
        let (owner, task) = (task, task.filter(|_| *known == record.id));
        let (mut saved, mut bytes) = (Saved::default(), None);
        let opened = self.workspaces.open(provider, &record.id).await;
        let was_creating =
            owner.map_or(record.is_scaffold, |task| task.progress.is_under_way() && task.progress.job.is_none());
        if was_creating && matches!(opened, Ok(Opened::Absent)) && !provider.is_local() {
            tokio::time::sleep(LISTING_LAG).await;
        }
        match opened {
            Ok(Opened::Ready(workspace)) => {
                if !is_spent {
                    saved = self.save(&workspace, &mut record, owner).await?;
                }
                bytes = size(&workspace).await;
            }
            _ if is_spent => {}
            Ok(Opened::HalfMade) if task.is_some_and(|task| task.progress.has_work()) => {
                return Err(Error::other("it is there but does not open: its folder is damaged"));
            }
            Ok(opened) => {
                saved = self.workspaces.salvage(&mut record).await?.unwrap_or_default();
                if matches!(opened, Opened::Absent) && task.is_some_and(|task| task.progress.has_work()) {
                    let way_out =
                        "if its daemon, host or account has changed, `sandfan gc` with the old one saves its work";
                    saved.notices.push(format!("`{}` no longer has it; {way_out}", record.provider));
                }
            }
            Err(error) => return Err(error),
        }
        let journal = self.run.map(|(_, recorder, _)| recorder).zip(task);
        if let Some((recorder, task)) = journal {
            if !is_spent {
                recorder.record(Event::Saved { task: task.id.clone(), saved: saved.clone() });
            }
            if !task.status.has_ended() {
                recorder.record(Event::TaskEnded { task: task.id.clone(), outcome: abandoned() });
            }
            recorder.settle().await?;
        }
        self.workspaces.destroy(provider, &record.id).await?;
        // A message may have reopened the task meanwhile.
        let journal = journal.filter(|(recorder, task)| recorder.task(&task.id).workspace.as_ref() == Some(known));
        journal.inspect(|(recorder, task)| recorder.record(Event::Destroyed { task: task.id.clone() }));
        Ok((saved, bytes))
    }

    async fn save(
        &self,
        workspace: &AnyWorkspace,
        record: &mut WorkspaceRecord,
        task: Option<&TaskState>,
    ) -> Result<Saved> {
        let planned = self.run.zip(task).and_then(|((run, _, plan), task)| {
            // Both workspaces of an agent on the host may have a file of one name.
            let is_remote = task.workspace.as_ref() != Some(&record.id);
            let artifacts = if is_remote { run.artifacts(task).join("remote") } else { run.artifacts(task) };
            Some((plan.tasks.iter().find(|planned| planned.id == task.id)?, artifacts, run.id()))
        });
        let Some((planned, artifacts, run)) = planned else { return self.workspaces.save(workspace, record).await };
        let message = format!("Save the work of {0}\n\nSandfan-Task: {run}/{0}", planned.id);
        let (options, mut result) = (planned.diff_options().message(message), Saved::default());
        self.workspaces.save_into(workspace, record, options, &artifacts, |saved| result = saved).await.map(|()| result)
    }
}

pub(crate) fn abandoned() -> Outcome {
    Outcome::new(TaskStatus::Cancelled, "its runner died, and it was given up")
}
