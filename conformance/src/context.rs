//! What a check works with, and the record of what it made.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use sandfan_core::{
    AnyProvider, AnyWorkspace, Cancel, Error, Gpu, Provider, Result, Source, Spec, WorkspaceId, random_token,
};
use tokio::sync::OnceCell;

use crate::fixture::Fixture;

type Creation = Shared<BoxFuture<'static, Result<AnyWorkspace>>>;

/// Things to remove. Each is recorded before it is made.
#[derive(Default)]
struct Made {
    workspaces: Vec<(WorkspaceId, Option<Creation>)>,
    snapshots: Vec<String>,
    fixtures: Vec<Fixture>,
}

#[derive(Default)]
struct Ledger {
    made: Mutex<Made>,
    closing: Cancel,
}

impl Ledger {
    fn made(&self) -> MutexGuard<'_, Made> {
        self.made.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The create runs in a task of its own, so that an interrupted check can wait for it to settle.
    fn create(&self, provider: &AnyProvider, spec: Spec) -> Creation {
        let (provider, id) = (provider.clone(), spec.get_id().clone());
        let spec = spec.cancel_with(self.closing.clone());
        let task = tokio::spawn(async move { provider.create(&spec).await });
        let creation = task.map(|joined| joined.unwrap_or_else(|_| Err(Error::other("the provider panicked"))));
        let creation = creation.boxed().shared();
        self.made().workspaces.push((id, Some(creation.clone())));
        creation
    }

    /// Removes everything, and describes what would not go.
    async fn close(&self, provider: &AnyProvider) -> Vec<String> {
        self.closing.cancel();
        let Made { workspaces, snapshots, fixtures } = std::mem::take(&mut *self.made());
        let remove = workspaces.into_iter().map(async |(id, creation)| {
            futures::future::OptionFuture::from(creation).await;
            provider.remove(&id).await.err().map(|error| format!("workspace {id}: {error:#}"))
        });
        let mut leftovers: Vec<_> = futures::future::join_all(remove).await.into_iter().flatten().collect();
        for (store, name) in
            provider.snapshots().into_iter().flat_map(|store| snapshots.iter().map(move |name| (store, name)))
        {
            leftovers.extend(store.remove(name).await.err().map(|error| format!("snapshot {name}: {error:#}")));
        }
        drop(fixtures);
        leftovers
    }
}

/// What all the checks of a run share.
pub(crate) struct Run {
    provider: AnyProvider,
    gpu: Option<Gpu>,
    reachable: Option<String>,
    owner: String,
    ledger: Ledger,
    fixture: OnceCell<Fixture>,
    workspace: OnceCell<Creation>,
    leftovers: Mutex<Vec<String>>,
}

impl Run {
    pub(crate) fn new(provider: AnyProvider, gpu: Option<Gpu>, reachable: Option<String>) -> Self {
        let (ledger, fixture, workspace, leftovers) = Default::default();
        Self {
            provider,
            gpu,
            reachable,
            owner: format!("conformance {}", random_token(8)),
            ledger,
            fixture,
            workspace,
            leftovers,
        }
    }

    pub(crate) async fn finish(&self) -> Vec<String> {
        let last = self.ledger.close(&self.provider).await;
        [std::mem::take(&mut *self.leftovers.lock().unwrap_or_else(PoisonError::into_inner)), last].concat()
    }
}

/// One check's view of the run. What it makes through this is removed when it ends.
#[derive(Clone)]
pub(crate) struct Cx {
    run: Arc<Run>,
    ledger: Arc<Ledger>,
}

impl Cx {
    pub(crate) fn new(run: Arc<Run>) -> Self {
        Self { run, ledger: Arc::default() }
    }

    pub(crate) fn provider(&self) -> &AnyProvider {
        &self.run.provider
    }

    pub(crate) fn gpu(&self) -> Option<&Gpu> {
        self.run.gpu.as_ref()
    }

    pub(crate) fn reachable(&self) -> Option<&str> {
        self.run.reachable.as_deref()
    }

    /// The standard repository. No check may change it.
    pub(crate) async fn standard_repo(&self) -> Result<&Fixture> {
        self.run.fixture.get_or_try_init(|| Fixture::repository("")).await
    }

    /// A repository of this check's own: the standard one, then `script`.
    pub(crate) async fn repo(&self, script: &'static str) -> Result<Fixture> {
        let fixture = Fixture::repository(script).await?;
        self.ledger.made().fixtures.push(fixture.clone());
        Ok(fixture)
    }

    /// The workspace that many checks share. They leave its tracked files and its history alone.
    pub(crate) async fn shared(&self) -> Result<AnyWorkspace> {
        let spec = self.owned(self.standard_repo().await?.head());
        self.run.workspace.get_or_init(async || self.run.ledger.create(self.provider(), spec)).await.clone().await
    }

    fn owned(&self, source: Source) -> Spec {
        Spec::new(source).id(WorkspaceId::generate(&self.run.owner)).agent("conformance")
    }

    /// A spec whose id is removed at the end of the check, whoever creates it.
    pub(crate) fn spec(&self, source: Source) -> Spec {
        let spec = self.owned(source);
        self.ledger.made().workspaces.push((spec.get_id().clone(), None));
        spec
    }

    pub(crate) async fn standard_spec(&self) -> Result<Spec> {
        Ok(self.spec(self.standard_repo().await?.head()))
    }

    pub(crate) async fn create(&self, spec: &Spec) -> Result<AnyWorkspace> {
        self.ledger.made().workspaces.retain(|(id, creation)| id != spec.get_id() || creation.is_some());
        self.ledger.create(self.provider(), spec.clone()).await
    }

    /// A workspace of this check's own.
    pub(crate) async fn start(&self, source: Source) -> Result<AnyWorkspace> {
        self.create(&self.spec(source)).await
    }

    /// A workspace of this check's own, from the standard repository.
    pub(crate) async fn fresh(&self) -> Result<AnyWorkspace> {
        self.create(&self.standard_spec().await?).await
    }

    pub(crate) fn remove_later(&self, snapshot: &str) {
        self.ledger.made().snapshots.push(snapshot.into());
    }

    pub(crate) async fn finish(&self) {
        let leftovers = self.ledger.close(self.provider()).await;
        self.run.leftovers.lock().unwrap_or_else(PoisonError::into_inner).extend(leftovers);
    }
}
