//! Shows the slow steps of a create in a log, and keeps the quick ones out.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::output::{Tone, note};

const SLOW: Duration = Duration::from_secs(1);

/// For each label, the latest step that has not been shown, and since when there has been one.
#[derive(Clone, Default)]
pub(crate) struct Steps(Arc<Mutex<BTreeMap<String, (String, Instant)>>>);

impl Steps {
    fn waiting(&self) -> MutexGuard<'_, BTreeMap<String, (String, Instant)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn begin(&self, label: String, text: String) {
        self.waiting().entry(label).or_insert((String::new(), Instant::now())).0 = text;
    }

    pub(crate) fn end(&self, label: &str) {
        self.waiting().remove(label);
    }

    /// Prints each step that turns out slow, until `work` is done.
    pub(crate) async fn show_during<T>(&self, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        loop {
            if let Ok(result) = tokio::time::timeout(SLOW / 4, &mut work).await {
                return result;
            }
            self.waiting().retain(|label, (text, since)| {
                let is_quick = since.elapsed() < SLOW;
                if !is_quick {
                    note(Tone::Plain, label, text);
                }
                is_quick
            });
        }
    }
}
