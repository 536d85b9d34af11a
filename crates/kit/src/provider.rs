use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use sandfan_core::{
    AnyWorkspace, Capabilities, Error, ErrorKind, Provider, Result, Snapshots, Source, Spec, WorkspaceId,
    WorkspaceInfo, async_trait,
};
use sandfan_process::IdLocks;

use crate::{Acquired, Backend, Managed, release_after};

/// The [`Provider`] of a [`Backend`]. Clones share it.
pub struct ManagedProvider<B> {
    backend: Arc<B>,
    locks: Arc<IdLocks>,
}

impl<B: Backend> ManagedProvider<B> {
    /// Makes a provider. It does no I/O.
    pub fn new(backend: B) -> Self {
        Self { backend: Arc::new(backend), locks: Arc::default() }
    }

    /// The backend.
    pub fn backend(&self) -> &B {
        &self.backend
    }

    pub(crate) async fn create_managed(&self, spec: Spec) -> Result<Managed<B>> {
        self.validate(&spec)?;
        let backend = self.backend.clone();
        let host = self.locks.see_through(&spec, |spec| create_host(backend, spec)).await?;
        Ok(Managed::new(self, host))
    }

    async fn open(&self, id: &WorkspaceId, found: Option<B::Host>) -> Result<AnyWorkspace> {
        match found {
            Some(host) if self.backend.is_ready(&host).await? => Ok(AnyWorkspace::new(Managed::new(self, host))),
            _ => Err(Error::new(ErrorKind::NotFound, format!("there is no workspace {id}"))),
        }
    }
}

async fn create_host<B: Backend>(backend: Arc<B>, spec: Spec) -> Result<B::Host> {
    // Packing comes first, so that a bad revision costs no host.
    let code = backend.pack(&spec).await?;
    let mut host = match backend.acquire(&spec, &code).await? {
        Acquired::Ready(host) => return Ok(host),
        Acquired::New(host) => host,
    };
    let set_up = async {
        backend.install(&mut host, &spec, &code).await?;
        backend.mark_ready(&host).await
    };
    match set_up.await {
        Ok(()) => Ok(host),
        Err(error) => release_after(&*backend, spec.get_id(), &error).await.and(Err(error)),
    }
}

#[async_trait]
#[deny(clippy::missing_trait_methods)]
impl<B: Backend> Provider for ManagedProvider<B> {
    fn kind(&self) -> &'static str {
        B::KIND
    }

    fn capabilities(&self) -> Capabilities {
        self.backend.capabilities()
    }

    fn validate(&self, spec: &Spec) -> Result<()> {
        spec.validate(&self.capabilities())?;
        self.backend.validate(spec)
    }

    fn has_secrets(&self) -> bool {
        self.backend.has_secrets()
    }

    fn is_local(&self) -> bool {
        self.backend.is_local()
    }

    fn include_patterns(&self) -> &[String] {
        self.backend.code_in().include_patterns()
    }

    async fn account(&self) -> Result<Option<String>> {
        self.backend.account().await
    }

    fn expiry(&self, spec: &Spec) -> Option<Duration> {
        self.backend.expiry(spec)
    }

    async fn check(&self) -> Result<()> {
        self.backend.check().await
    }

    async fn create(&self, spec: &Spec) -> Result<AnyWorkspace> {
        <Managed<B> as sandfan_core::Workspace>::create(self, spec).await.map(AnyWorkspace::new)
    }

    async fn list(&self) -> Result<Vec<WorkspaceInfo>> {
        self.backend.list().await
    }

    /// Finding may rent a machine for files that were put away, so a removal waits for it.
    async fn attach(&self, id: &WorkspaceId) -> Result<AnyWorkspace> {
        let backend = self.backend.clone();
        let find = |spec: Spec| async move { backend.find(spec.get_id()).await };
        let spec = Spec::new(Source::Empty).id(id.clone());
        self.open(id, self.locks.see_through(&spec, find).await?).await
    }

    async fn reopen(&self, spec: &Spec) -> Result<AnyWorkspace> {
        let backend = self.backend.clone();
        let reopen = |spec: Spec| async move { backend.reopen(&spec).await };
        self.open(spec.get_id(), self.locks.see_through(spec, reopen).await?).await
    }

    async fn remove(&self, id: &WorkspaceId) -> Result<()> {
        let _lock = self.locks.lock(id).await;
        self.backend.release(id).await
    }

    fn snapshots(&self) -> Option<&dyn Snapshots> {
        self.backend.snapshots()
    }
}

impl<B> Clone for ManagedProvider<B> {
    fn clone(&self) -> Self {
        Self { backend: self.backend.clone(), locks: self.locks.clone() }
    }
}

impl<B: Backend> fmt::Debug for ManagedProvider<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ManagedProvider").field(&B::KIND).finish()
    }
}
