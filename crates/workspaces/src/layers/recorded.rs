//! The lowest layer: it writes a workspace's record, and then asks the provider.

use sandfan_core::{
    AnyProvider, AnyWorkspace, Capability, Command, Error, ErrorKind, Progress, Provider, Resources, Result, Spec,
    Workspace, async_trait, random_token,
};
use sandfan_plan::{AgentOn, NamedProvider, Phase, Work};
use sandfan_process::reports;
use sandfan_runner::{Opened, TaskContext, now};

use crate::layers::Layer;
use crate::records::{WorkspaceRecord, Workspaces};

#[derive(Clone, Copy)]
pub(crate) struct Recorded<'a> {
    pub(crate) workspaces: &'a Workspaces,
    pub(crate) task: &'a TaskContext,
    pub(crate) named: &'a NamedProvider,
}

/// Reopens the remote workspace of an agent on the host, for more work.
///
/// A provider may keep the copy of its disk that it came back from until a job starts, and an agent's commands
/// are not jobs. If it came back from that copy again, the next sync would undo the work done since.
pub(crate) async fn reopen_remote(provider: &AnyProvider, spec: &Spec) -> Result<AnyWorkspace> {
    let remote = provider.reopen(spec).await?;
    if !provider.capabilities().has(Capability::Persistent) {
        let id = format!("in-use-{}", random_token(8)).parse()?;
        remote.jobs().start(&id, &Command::shell(":")).await?;
    }
    Ok(remote)
}

impl Recorded<'_> {
    pub(crate) fn spec(self, record: &WorkspaceRecord) -> Spec {
        let task = self.task.spec();
        let resources = if record.pairing.is_some() { Resources::default() } else { task.resources.clone() };
        let spec = self.for_task(self.workspaces.spec(record).resources(resources));
        // One that is kept, or that serves an agent in this process, is needed although no job runs there.
        let settings = self.task.settings();
        if settings.keep || settings.function_of(task).is_some() {
            return spec;
        }
        spec.collect_within(task.resilience.collect_within)
    }

    /// Gives a create the task's refs, lifetime and cancellation, and reports its progress as the task's.
    pub(crate) fn for_task(self, mut spec: Spec) -> Spec {
        let run = self.task.run.clone();
        if let Some(refs) = &run.plan.refs {
            spec = spec.refs(refs.clone());
        }
        if let Some(lifetime) = self.task.spec().lifetime() {
            spec = spec.lifetime(lifetime);
        }
        let id = self.task.spec().id.clone();
        spec.cancel_with(self.task.cancel.clone()).on_progress(move |news| match news {
            Progress::Warning(text) => run.recorder.notice(Some(&id), run.plan.settings.secrets.mask(&text), None),
            Progress::Queued(why) => {
                run.recorder.notice(Some(&id), format!("waiting for room in the account: {why}"), None)
            }
            Progress::Step(text) => run.recorder.progress(&id, text),
            _ => {}
        })
    }

    /// Whether it only runs the commands of an agent on the host.
    fn is_remote(self, record: &WorkspaceRecord) -> bool {
        self.task.spec().agent_on == AgentOn::Host && record.pairing.is_none()
    }

    /// Whether a workspace that seemed to have gone had only given its machine back.
    pub(crate) async fn has_parked(self, record: &WorkspaceRecord) -> bool {
        let provider = &self.named.provider;
        let may_park =
            !provider.capabilities().has(Capability::Persistent) && provider.expiry(&self.spec(record)).is_none();
        may_park && !self.attach(record).await.is_err_and(|error| error.kind().is_gone())
    }

    async fn attach(self, record: &WorkspaceRecord) -> Result<AnyWorkspace> {
        let NamedProvider { name, provider, .. } = self.named;
        let task = self.task.spec();
        let mut spec = self.spec(record);
        // Only collecting is left, which needs no wait for a GPU.
        if self.task.attempt().is_in(Phase::Run) && matches!(task.work, Work::Shell(_)) && task.verify.is_none() {
            let mut resources = spec.get_resources().clone();
            resources.gpu = None;
            spec = spec.resources(resources);
        }
        // A workspace that has given its machine back keeps only what it added to its snapshot.
        if let Some(snapshot) = &record.snapshot {
            match provider.reopen(&spec.clone().snapshot(snapshot)).await {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                opened => return opened,
            }
        }
        let reopened =
            if self.is_remote(record) { reopen_remote(provider, &spec).await } else { provider.reopen(&spec).await };
        match reopened {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            opened => return opened,
        }
        // Where workspaces expire, a listing may lag behind.
        let is_persistent = provider.capabilities().has(Capability::Persistent);
        if is_persistent && provider.list().await?.iter().any(|info| info.id == record.id) {
            return Err(Error::other("its workspace is there but does not open: its state folder is damaged"));
        }
        self.workspaces.check_account(provider, record).await?;
        Err(Error::new(ErrorKind::WorkspaceLost, format!("`{name}` no longer has its workspace")))
    }

    async fn with_tools(self, workspace: AnyWorkspace, record: &WorkspaceRecord) -> Result<Opened> {
        let path = if self.is_remote(record) { Default::default() } else { reports::install(&workspace).await? };
        Ok(Opened::new(workspace, path))
    }
}

#[async_trait]
impl Layer for Recorded<'_> {
    async fn create(&self, record: WorkspaceRecord) -> Result<Opened> {
        let provider = &self.named.provider;
        let spec = self.spec(&record);
        let started = now();
        let create = async |spec: Spec| self.workspaces.create(provider, &record, &spec).await;
        let workspace = match &record.snapshot {
            None => create(spec.clone()).await?,
            Some(snapshot) => match create(spec.clone().snapshot(snapshot)).await {
                // Another process has removed the snapshot.
                Err(error) if error.kind() == ErrorKind::NotFound => create(spec.clone()).await?,
                created => created?,
            },
        };
        if let Some(lifetime) = provider.expiry(&spec) {
            let by = started.saturating_add(lifetime.as_millis().try_into().unwrap_or(i64::MAX));
            self.task.run.recorder.expires(&self.task.spec().id, by);
        }
        self.task.cancel.unless(self.with_tools(workspace, &record)).await
    }

    async fn reopen(&self, record: &WorkspaceRecord) -> Result<Opened> {
        self.with_tools(self.attach(record).await?, record).await
    }
}
