//! Saves a workspace from outside its attempt, by the rules of the task that it was made for.

use std::sync::Arc;

use sandfan_core::{AnyProvider, AnyWorkspace, DiffOptions, ErrorKind, ObjectId, Result, Workspace};
use sandfan_plan::{MAX_FILE_SIZE, RunPlan, Settings, TaskSpec};
use sandfan_runner::{
    Recorder, RunState, Runs, Saved, StoredRun, TaskState, attempt_in, attempt_of, fetch_unread, tell_of_save,
};
use sandfan_secrets::Secrets;

use crate::records::save::Saver;
use crate::records::{Found, WorkspaceRecord, Workspaces};

/// A run's files and its plan.
#[derive(Clone, Copy, Debug)]
pub struct RunFiles<'a> {
    /// Its files.
    pub stored: &'a StoredRun,
    /// Its plan.
    pub plan: &'a RunPlan,
}

/// The task whose present workspace this is. A task that has been reopened still names its last one.
pub(crate) fn task_in<'a>(state: &'a RunState, record: &WorkspaceRecord) -> Option<&'a TaskState> {
    let is_there = |task: &&TaskState| task.status.has_ended() || task.has_unsaved_work();
    state.tasks.iter().filter(is_there).find(|task| task.workspace.as_ref() == Some(&record.id))
}

impl<'a> RunFiles<'a> {
    fn workspaces(self) -> Workspaces {
        Workspaces::new(self.plan.settings.repo.clone())
    }

    /// The task that the workspace was made for. Its record names it, whatever the journal has lost.
    fn planned(self, record: &WorkspaceRecord) -> Option<&'a TaskSpec> {
        let name = record.name.as_deref()?;
        let own = self.plan.tasks.iter().find(|task| task.id == name);
        own.or_else(|| self.plan.tasks.iter().find(|task| task.remote_name() == name))
    }

    fn saver(self, state: &RunState, workspace: &AnyWorkspace, record: &WorkspaceRecord) -> Saver {
        let mut saver = self.workspaces().usual_saver(workspace, self.plan.settings.secrets.clone());
        let Some(planned) = self.planned(record) else { return saver };
        let message = format!("Save the work of {0}\n\nSandfan-Task: {1}/{0}", planned.id, self.stored.id());
        saver.options = planned.diff_options().message(message).keep_ignored();
        let is_remote = record.name.as_ref() != Some(&planned.id);
        if let Some(task) = task_in(state, record) {
            saver.artifacts = Some(self.stored.artifacts(task));
            // What a `verify` that has not ended has written cannot be told from work.
            let is_verifying = task.has_unsaved_work() && attempt_of(task).is_collected() && planned.verify.is_some();
            saver.adds_to_branch = !is_verifying;
        } else if is_remote && let Some(task) = state.task(&planned.id) {
            // Both workspaces of an agent on the host may have a file of one name.
            // Each follow-up has a remote workspace of its own.
            let folder = if record.first_base.is_some() { format!("remote-{}", record.id) } else { "remote".into() };
            saver.artifacts = Some(self.stored.artifacts(task).join(folder));
        }
        saver
    }

    /// Saves for a run whose journal the caller holds, with the task's last reports and output.
    pub(crate) async fn save(
        self,
        workspace: &AnyWorkspace,
        record: &mut WorkspaceRecord,
        recorder: &Recorder,
    ) -> Result<Saved> {
        let saver = recorder.read(|state| self.saver(state, workspace, record));
        let task = recorder.read(|state| task_in(state, record).cloned());
        let mut saved = saver.save(record).await?;
        let Some(task) = task else { return Ok(saved) };
        if saver.adds_to_branch {
            recorder.saved(&task.id, saved.clone());
        }
        saved.notices.extend(fetch_unread(workspace, &task, self.stored, self.plan, recorder).await?);
        recorder.flush().await?;
        Ok(saved)
    }

    /// Opens the workspace of a task of this run, if it has one that may hold more than the task's branch.
    async fn open(self, state: &RunState, task: &TaskState) -> Result<Option<(Saver, WorkspaceRecord)>> {
        let workspaces = self.workspaces();
        let record = task.workspace.as_ref().map(|id| workspaces.get(id)).transpose()?.flatten();
        let Some(record) = record.filter(|record| workspaces.check_home(record).is_ok()) else { return Ok(None) };
        // One that is only waiting to be removed may hold what `verify` wrote.
        let is_collected = attempt_in(state, &record.id).is_some_and(|attempt| attempt.is_collected());
        if is_collected && !(self.plan.settings.keep && task.status.has_ended()) {
            return Ok(None);
        }
        match workspaces.find(&self.plan.settings.provider(&record.provider)?.provider, &record).await? {
            Found::Ready(workspace) => Ok(Some((self.saver(state, &workspace, &record), record))),
            _ => Ok(None),
        }
    }

    /// The commit that [`save_edits`](Self::save_edits) would leave at the tip of the task's branch. No ref moves.
    pub async fn preview(self, state: &RunState, task: &TaskState) -> Result<Option<ObjectId>> {
        let Some((saver, record)) = self.open(state, task).await? else { return Ok(None) };
        saver.preview(&record).await
    }

    /// Saves the commits in the workspace that a task still has, and tells the run. Its artifacts stay where they are.
    pub async fn save_edits(self, state: &RunState, task: &TaskState) -> Result<Saved> {
        let Some((saver, mut record)) = self.open(state, task).await? else { return Ok(Saved::default()) };
        self.save_and_tell(state, &Saver { artifacts: None, ..saver }, &mut record).await
    }

    /// Saves for a run whose journal another process may hold.
    async fn save_and_tell(self, state: &RunState, saver: &Saver, record: &mut WorkspaceRecord) -> Result<Saved> {
        let saved = saver.save(record).await?;
        let Some(task) = task_in(state, record) else { return Ok(saved) };
        let has_new_commit = saved.commit.is_some() && saved.commit != task.commit;
        let has_new_artifact = saved.artifacts.iter().any(|path| !task.artifacts.contains(path));
        if saver.adds_to_branch && (has_new_commit || has_new_artifact) {
            tell_of_save(self.stored, &task.id, &saved).await?;
        }
        Ok(saved)
    }
}

impl Workspaces {
    /// Saves a workspace's work on the branch `agent/AGENT/NAME`, or one like it if that is taken. Work that is
    /// on its branch already makes no new commit. For a task's workspace it also brings back the task's
    /// artifacts, reports and output, and tells the run.
    pub async fn save(&self, workspace: &AnyWorkspace, record: &mut WorkspaceRecord) -> Result<Saved> {
        let Some(stored) = self.run_of(record)? else { return self.save_alone(workspace, record).await };
        let plan = RunPlan::load(&Settings::new(self.repo.clone()), &stored.plan()?)?;
        let run = RunFiles { stored: &stored, plan: &plan };
        // The work must be saved, whatever has become of the journal.
        let state = stored.state();
        if state.is_ok()
            && !stored.is_live()
            && let Some(recorder) = Recorder::reopen(&stored).await?
        {
            return run.save(workspace, record, &recorder).await;
        }
        let state = state.unwrap_or_default();
        run.save_and_tell(&state, &run.saver(&state, workspace, record), record).await
    }

    /// Stops a workspace's processes and saves its work, as [`save`](Self::save) does. If it has vanished,
    /// it is [salvaged](Self::salvage). `None` means that its provider does not have it, and nothing was kept.
    pub async fn rescue(&self, provider: &AnyProvider, record: &mut WorkspaceRecord) -> Result<Option<Saved>> {
        match self.find_and_stop(provider, record).await? {
            Found::Ready(workspace) => self.save(&workspace, record).await.map(Some),
            Found::HalfMade => Ok(Some(Saved::default())),
            Found::Absent => self.salvage(record).await,
        }
    }

    /// The run that made a workspace, unless that has been deleted by hand.
    pub(crate) fn run_of(&self, record: &WorkspaceRecord) -> Result<Option<StoredRun>> {
        match record.run.as_deref().map(|id| Runs::new(&self.repo).find(Some(id))) {
            Some(Err(error)) if error.kind() == ErrorKind::NotFound => Ok(None),
            found => found.transpose(),
        }
    }

    /// Saves a workspace that belongs to no run.
    pub(crate) async fn save_alone(&self, workspace: &AnyWorkspace, record: &mut WorkspaceRecord) -> Result<Saved> {
        let secrets = Secrets::gather(Vec::new(), &self.repo, &[], &[])?;
        self.usual_saver(workspace, Arc::new(secrets)).save(record).await
    }

    fn usual_saver(&self, workspace: &AnyWorkspace, secrets: Arc<Secrets>) -> Saver {
        let options = DiffOptions::default().message(format!("Save the work in {}", workspace.id()));
        Saver {
            workspaces: self.clone(),
            workspace: workspace.clone(),
            options: options.max_file_size(MAX_FILE_SIZE).without_patch().keep_ignored(),
            artifacts: Some(self.repo.state_dir().join("artifacts").join(workspace.id().as_str())),
            secrets,
            adds_to_branch: true,
        }
    }
}
