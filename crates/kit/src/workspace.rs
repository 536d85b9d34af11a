use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use sandfan_core::{
    Capability, Checkpoints, Command, Diff, DiffOptions, Endpoint, Files, JobId, Jobs, Output, Pause, Ports, Process,
    Provider, Pty, Result, Snapshot, SnapshotTag, Spec, Workspace, WorkspaceId, async_trait,
};

use crate::{Backend, Host, ManagedProvider};

/// The [`Workspace`] of a [`Backend`]. Clones share it.
pub struct Managed<B: Backend> {
    provider: ManagedProvider<B>,
    host: Arc<B::Host>,
}

impl<B: Backend> Managed<B> {
    pub(crate) fn new(provider: &ManagedProvider<B>, host: B::Host) -> Self {
        Self { provider: provider.clone(), host: Arc::new(host) }
    }

    /// Itself, if the backend declares `capability`.
    fn with(&self, capability: Capability) -> Option<&Self> {
        self.provider.capabilities().has(capability).then_some(self)
    }
}

#[async_trait]
impl<B: Backend> Workspace for Managed<B> {
    type Provider = ManagedProvider<B>;

    async fn create(provider: &ManagedProvider<B>, spec: &Spec) -> Result<Self> {
        let created = spec.create_once(|spec| provider.create_managed(spec)).await;
        created.map_err(|error| error.during(B::KIND, "create"))
    }

    async fn exec(&self, command: &Command) -> Result<Output> {
        self.host.launcher().exec(command).await
    }

    async fn stream(&self, command: &Command) -> Result<Process> {
        self.host.launcher().stream(command).await
    }

    async fn fetch_diff_with(&self, options: &DiffOptions) -> Result<Diff> {
        sandfan_git::fetch_diff(self.host.launcher(), options).await
    }

    async fn stop_and_fetch(
        &self,
        job: &JobId,
        grace: Duration,
        reports_seen: u64,
        options: &DiffOptions,
    ) -> Result<(Diff, Option<Vec<String>>)> {
        sandfan_git::stop_and_fetch(self.host.launcher(), job, grace, reports_seen, options).await
    }

    async fn destroy(&self) -> Result<()> {
        self.provider.remove(self.id()).await.map_err(|error| error.during(B::KIND, "destroy"))
    }

    fn id(&self) -> &WorkspaceId {
        self.host.launcher().id()
    }

    fn files(&self) -> &dyn Files {
        self.host.launcher()
    }

    fn jobs(&self) -> &dyn Jobs {
        self.host.jobs()
    }

    async fn keep_alive(&self, until: SystemTime) -> Result<()> {
        self.host.keep_alive(until).await.map_err(|error| error.during(B::KIND, "keep alive"))
    }

    fn pty(&self) -> Option<&dyn Pty> {
        Some(self.with(Capability::Pty)?.host.launcher())
    }

    fn ports(&self) -> Option<&dyn Ports> {
        Some(self.with(Capability::Ports)?)
    }

    fn snapshot(&self) -> Option<&dyn Snapshot> {
        Some(self.with(Capability::Snapshot)?)
    }

    fn checkpoints(&self) -> Option<&dyn Checkpoints> {
        self.with(Capability::Checkpoint)?.host.checkpoints()
    }

    fn pause(&self) -> Option<&dyn Pause> {
        self.with(Capability::Pause)?.host.pause()
    }
}

#[async_trait]
impl<B: Backend> Ports for Managed<B> {
    async fn endpoint(&self, port: u16) -> Result<Endpoint> {
        self.host.endpoint(port).await.map_err(|error| error.during(B::KIND, "endpoint"))
    }
}

#[async_trait]
impl<B: Backend> Snapshot for Managed<B> {
    async fn take_tagged(&self, tag: &SnapshotTag) -> Result<String> {
        self.host.take_snapshot(tag).await.map_err(|error| error.during(B::KIND, "snapshot"))
    }
}

impl<B: Backend> Clone for Managed<B> {
    fn clone(&self) -> Self {
        Self { provider: self.provider.clone(), host: self.host.clone() }
    }
}

impl<B: Backend> fmt::Debug for Managed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Managed").field(self.id()).finish()
    }
}
