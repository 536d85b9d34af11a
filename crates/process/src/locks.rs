use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use sandfan_core::{Error, Result, Spec, WorkspaceId};

/// Lets the creates and removals of one id take turns, so that each finds what the one before has made.
#[derive(Debug, Default)]
pub struct IdLocks(Mutex<HashMap<WorkspaceId, Weak<tokio::sync::Mutex<()>>>>);

impl IdLocks {
    /// Waits for the turn of `id`, which lasts until the returned value is dropped.
    pub async fn lock(&self, id: &WorkspaceId) -> impl Send + Sync + use<> {
        let lock = {
            let mut locks = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            locks.retain(|_, lock| lock.strong_count() > 0);
            let lock = locks.get(id).and_then(Weak::upgrade).unwrap_or_default();
            locks.insert(id.clone(), Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }

    /// Runs `work` in the turn of the spec's id, and in a task of its own. Dropping the future cancels
    /// the spec that `work` was given, and the turn lasts until it has cleaned up.
    pub async fn see_through<T, F>(&self, spec: &Spec, work: impl FnOnce(Spec) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let turn = self.lock(spec.get_id()).await;
        let cancel = spec.get_cancel().child();
        let _cancel_if_dropped = cancel.on_drop();
        let work = work(spec.clone().cancel_with(cancel));
        let task = tokio::spawn(async move {
            let _turn = turn;
            work.await
        });
        task.await.map_err(|error| Error::other("the provider stopped short").with_source(error))?
    }
}
