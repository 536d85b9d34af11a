//! A host with its records and branches in memory.

use std::fmt;

use sandfan_core::{
    AnyWorkspace, Cancel, Diff, DiffOptions, Error, ErrorKind, ObjectId, Provider, Result, Source, Spec, Unfinished,
    Workspace, WorkspaceId, async_trait,
};
use sandfan_plan::Phase;

use super::world::World;
use crate::{Host, LastDiff, Opened, RunContext, Saved, TaskContext, Work, attempt_in};

#[derive(Clone)]
pub(super) struct Record {
    task: String,
    /// What was last fetched from it.
    fetched: Option<Diff>,
}

pub(super) struct FakeHost {
    pub(super) world: World,
    pub(super) panics: bool,
}

impl FakeHost {
    async fn attach(&self, id: &WorkspaceId) -> Result<Option<AnyWorkspace>> {
        match self.world.provider.attach(id).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            attached => attached.map(Some),
        }
    }

    async fn fetch(&self, workspace: &AnyWorkspace) -> Result<()> {
        self.keep_diff(workspace, workspace.fetch_diff().await?).await;
        Ok(())
    }

    async fn keep_diff(&self, workspace: &AnyWorkspace, diff: Diff) {
        self.world.step().await;
        self.world.lock().records.get_mut(workspace.id()).expect("it has no record").fetched = Some(diff);
    }

    /// Puts what was last fetched on the task's branch. That of an earlier attempt goes beside it.
    async fn branch(&self, run: &RunContext, id: &WorkspaceId) -> Option<String> {
        self.world.step().await;
        let Record { task, fetched } = self.world.lock().records.get(id)?.clone();
        let diff = fetched?;
        self.world.lock().saved.insert(id.clone(), diff.files.iter().map(|file| file.path.clone()).collect());
        if run.recorder.task(&task).workspace.as_ref() == Some(id) {
            self.world.lock().branches.insert(task.clone(), diff.tree);
            run.recorder
                .saved(&task, Saved { branch: Some(task.clone()), commit: Some(diff.commit), ..Saved::default() });
        }
        Some(task)
    }
}

fn workspace_of(task: &TaskContext) -> WorkspaceId {
    task.attempt().workspace.expect("the attempt has no workspace")
}

#[async_trait]
impl Host for FakeHost {
    fn workspaces(&self, _run: &RunContext) -> Vec<WorkspaceId> {
        self.world.lock().records.keys().cloned().collect()
    }

    fn has_record(&self, id: &WorkspaceId) -> Result<bool> {
        Ok(self.world.lock().records.contains_key(id))
    }

    async fn begin_run(&self, _run: &RunContext) {
        assert!(!self.panics, "a panic that the test asked for");
    }

    async fn choose(&self, task: &TaskContext) -> Result<(WorkspaceId, ObjectId)> {
        self.world.step().await;
        let earlier = task.spec().after.first().and_then(|name| task.run.recorder.task(name).commit);
        let base = task.state().commit.or(earlier).unwrap_or(task.run.base.clone());
        let mut shared = self.world.lock();
        shared.workspaces_chosen += 1;
        Ok((format!("ws-{}-{}", task.spec().id, shared.workspaces_chosen).parse()?, base))
    }

    async fn create(&self, task: &TaskContext) -> Result<Opened> {
        self.world.step().await;
        let id = workspace_of(task);
        self.world.lock().records.entry(id.clone()).or_insert(Record { task: task.spec().id.clone(), fetched: None });
        let source = Source::commit("/", task.attempt().base.expect("the attempt has no base").as_str());
        Ok(Opened::new(self.world.provider.create(&Spec::new(source).id(id)).await?, "/bin".into()))
    }

    async fn reopen(&self, task: &TaskContext) -> Result<Opened> {
        let workspace = self.attach(&workspace_of(task)).await?;
        Ok(Opened::new(workspace.ok_or(Error::new(ErrorKind::WorkspaceLost, "it is gone"))?, "/bin".into()))
    }

    async fn equip(&self, _task: &TaskContext, _opened: &mut Opened) -> Result<()> {
        Ok(())
    }

    async fn before_job(&self, _task: &TaskContext, _opened: &Opened, _phase: Phase) -> Result<()> {
        Ok(())
    }

    async fn restore_conversation(&self, _task: &TaskContext, _opened: &Opened) -> Option<String> {
        None
    }

    async fn save_interim(&self, _task: &TaskContext, opened: &Opened, stop: &Cancel) -> Result<()> {
        stop.unless(self.fetch(&opened.workspace)).await
    }

    async fn save(
        &self,
        task: &TaskContext,
        opened: &Opened,
        diff: &dyn LastDiff,
        _session: Option<&str>,
    ) -> Result<Option<Unfinished>> {
        self.keep_diff(&opened.workspace, diff.fetch(&DiffOptions::default()).await?).await;
        self.branch(&task.run, opened.workspace.id()).await;
        Ok(None)
    }

    async fn set_aside(&self, task: &TaskContext, opened: &Opened) -> Result<()> {
        opened.workspace.set_aside(&DiffOptions::default(), task.state().commit.as_ref()).await
    }

    async fn has_parked(&self, _task: &TaskContext) -> bool {
        false
    }

    async fn salvage(&self, task: &TaskContext) -> Result<Option<String>> {
        Ok(self.branch(&task.run, &workspace_of(task)).await)
    }

    async fn keep(&self, _task: &TaskContext, _opened: Option<&Opened>) {}

    async fn rescue(&self, run: &RunContext, id: &WorkspaceId) -> Result<()> {
        let attempt = run.recorder.read(|state| attempt_in(state, id).cloned()).unwrap_or_default();
        if let Some(workspace) = self.attach(id).await? {
            workspace.jobs().kill_all().await?;
            // What `verify` has written would go on a branch of its own.
            if attempt.work() == Work::Unsaved && !attempt.is_collected() {
                self.fetch(&workspace).await?;
            }
        }
        if attempt.work() == Work::Unsaved {
            self.branch(run, id).await;
        }
        Ok(())
    }

    async fn remove(&self, _run: &RunContext, id: &WorkspaceId) -> Result<()> {
        self.world.provider.remove(id).await?;
        self.world.step().await;
        self.world.lock().records.remove(id);
        Ok(())
    }

    async fn end_run(&self, _run: &RunContext) {}
}

impl fmt::Debug for FakeHost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("FakeHost")
    }
}
