use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use sandfan_core::WorkspaceId;

/// Lets the creates of one id take turns, so that the second finds what the first made.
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
}
