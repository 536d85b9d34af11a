//! The shapes of a provider's calls to its service, for a bug report.
//!
//! A provider calls [`record`] for each call. Nothing is kept, or even put together, unless there is a [`Recorder`].

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use serde::Serialize;

/// How many different exchanges one recorder keeps.
const MAX_KEPT: usize = 100;

/// One call and its answer. It must hold no value that is the user's: no id, name, secret, code or message.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Exchange {
    /// What was called, as in `POST /sandboxes/*/pause`.
    pub call: String,
    /// The shape of what was sent.
    pub sent: String,
    /// The status of the answer, or why there was none.
    pub status: String,
    /// The shape of the answer.
    pub received: String,
}

type Kept = Mutex<Vec<(Exchange, usize)>>;

static RECORDERS: Mutex<Vec<Weak<Kept>>> = Mutex::new(Vec::new());

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Tells every [`Recorder`] of this process about an exchange.
pub fn record(describe: impl FnOnce() -> Exchange) {
    let recorders = Vec::from_iter(lock(&RECORDERS).iter().filter_map(Weak::upgrade));
    if recorders.is_empty() {
        return;
    }
    let exchange = describe();
    for recorder in recorders {
        let mut kept = lock(&recorder);
        // The latest go last, and are the last to be dropped.
        let earlier = kept.iter().position(|(known, _)| *known == exchange);
        let times = earlier.map_or(0, |index| kept.remove(index).1);
        kept.push((exchange.clone(), times + 1));
        if kept.len() > MAX_KEPT {
            kept.remove(0);
        }
    }
}

/// Keeps the exchanges of the whole process, for as long as it lives.
#[derive(Debug)]
pub struct Recorder(Arc<Kept>);

impl Recorder {
    /// Starts to record.
    pub fn start() -> Self {
        let kept = Arc::default();
        let mut recorders = lock(&RECORDERS);
        recorders.retain(|recorder| recorder.strong_count() > 0);
        recorders.push(Arc::downgrade(&kept));
        Self(kept)
    }

    /// The last 100 different exchanges, the latest last, with how often each took place.
    pub fn finish(self) -> Vec<(Exchange, usize)> {
        std::mem::take(&mut lock(&self.0))
    }
}
