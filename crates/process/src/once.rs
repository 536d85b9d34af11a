use std::time::Duration;

use sandfan_core::Result;
use tokio::sync::Mutex;
use tokio::time::Instant;

/// For this long, those who waited for a value share its failure and do not repeat the work.
const FAILURE_LASTS: Duration = Duration::from_secs(10);

/// A value that many workspaces need, such as an image, and that the first to need it makes.
#[derive(Debug)]
pub struct Once<T>(Mutex<Option<(Result<T>, Instant)>>);

impl<T> Default for Once<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<T: Clone> Once<T> {
    /// Returns the value, from `make` if there is none yet. If this is dropped, the next caller takes over.
    pub async fn get(&self, make: impl Future<Output = Result<T>>) -> Result<T> {
        let mut known = self.0.lock().await;
        match &*known {
            Some((result, at)) if result.is_ok() || at.elapsed() < FAILURE_LASTS => result.clone(),
            _ => known.insert((make.await, Instant::now())).0.clone(),
        }
    }
}
