//! The record of what a check, or a whole run, has made. Each thing is in it before it exists.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared, join_all};
use parking_lot::Mutex;
use sandfan_core::{AnyProvider, AnyWorkspace, Cancel, Error, Progress, Provider, Result, Spec, WorkspaceId};

use crate::fixture::Fixture;

pub(crate) type Creation = Shared<BoxFuture<'static, Result<AnyWorkspace>>>;

/// Things to remove.
#[derive(Default)]
struct Made {
    workspaces: BTreeMap<WorkspaceId, Vec<Creation>>,
    snapshots: Vec<String>,
    fixtures: Vec<Fixture>,
}

/// What has happened so far.
#[derive(Clone, Default)]
pub(crate) struct Tally {
    /// Each workspace that came to exist, with the seconds that it took unless it waited for room.
    pub(crate) created: BTreeMap<WorkspaceId, Option<f64>>,
    pub(crate) snapshots: usize,
    /// The vendor's words, for each create that has had to wait for room and is not over.
    pub(crate) queued: BTreeMap<WorkspaceId, String>,
}

/// Dropping it removes everything in the background.
pub(crate) struct Ledger {
    provider: AnyProvider,
    made: Mutex<Made>,
    tally: Arc<Mutex<Tally>>,
    closing: Cancel,
}

impl Ledger {
    pub(crate) fn new(provider: AnyProvider) -> Self {
        Self { provider, made: Mutex::default(), tally: Arc::default(), closing: Cancel::new() }
    }

    pub(crate) fn tally(&self) -> Tally {
        self.tally.lock().clone()
    }

    pub(crate) fn keep(&self, fixture: Fixture) {
        self.made.lock().fixtures.push(fixture);
    }

    pub(crate) fn expect(&self, id: &WorkspaceId) {
        self.made.lock().workspaces.entry(id.clone()).or_default();
    }

    pub(crate) fn expect_snapshot(&self, name: &str) {
        self.made.lock().snapshots.push(name.into());
        self.tally.lock().snapshots += 1;
    }

    /// The create runs in a task of its own, so that an interrupted check can wait for it to settle.
    pub(crate) fn create(&self, spec: Spec) -> Creation {
        let (provider, id, tally) = (self.provider.clone(), spec.get_id().clone(), self.tally.clone());
        let (plain, listener) = (spec.clone(), tally.clone());
        let spec = spec.cancel_with(self.closing.clone()).on_progress(move |news| {
            if let Progress::Queued(why) = &news {
                listener.lock().queued.insert(plain.get_id().clone(), why.clone());
            }
            plain.report(news);
        });
        let task = tokio::spawn(async move {
            let (started, workspace) = (Instant::now(), provider.create(&spec).await);
            let mut tally = tally.lock();
            let seconds = tally.queued.remove(spec.get_id()).is_none().then(|| started.elapsed().as_secs_f64());
            let workspace = workspace?;
            tally.created.entry(spec.get_id().clone()).or_insert(seconds);
            Ok(workspace)
        });
        let creation = task.map(|joined| joined.unwrap_or_else(|_| Err(Error::other("the provider panicked"))));
        let creation = creation.boxed().shared();
        self.made.lock().workspaces.entry(id).or_default().push(creation.clone());
        creation
    }

    /// Starts to remove everything. The future, which may be dropped, describes what would not go.
    pub(crate) fn close(&self) -> impl Future<Output = Vec<String>> + use<> {
        self.closing.cancel();
        let (made, provider) = (std::mem::take(&mut *self.made.lock()), self.provider.clone());
        let removal = tokio::spawn(async move {
            let Made { workspaces, snapshots, fixtures } = made;
            let remove = workspaces.into_iter().map(async |(id, creations)| {
                join_all(creations).await;
                provider.remove(&id).await.err().map(|error| format!("workspace {id}: {error:#}"))
            });
            let mut leftovers = Vec::from_iter(join_all(Vec::from_iter(remove)).await.into_iter().flatten());
            for name in snapshots {
                let Some(store) = provider.snapshots() else { break };
                leftovers.extend(store.remove(&name).await.err().map(|error| format!("snapshot {name}: {error:#}")));
            }
            drop(fixtures);
            leftovers
        });
        removal.map(|joined| joined.unwrap_or_else(|_| vec!["some workspaces: the provider panicked".into()]))
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        if tokio::runtime::Handle::try_current().is_ok() && !self.closing.is_cancelled() {
            drop(self.close());
        }
    }
}
