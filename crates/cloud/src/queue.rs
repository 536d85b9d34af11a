//! Makes creates and sleeping machines wait for room in a full account.

use std::time::Duration;

use sandfan_core::{Error, ErrorKind, Progress, Result, Spec};
use tokio::sync::{Mutex, Notify, watch};

/// A deleted machine can hold its place for a while, and others can free a place without our knowing.
const PAUSES: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(15));

#[derive(Debug, Default)]
pub(crate) struct Queue {
    line: Mutex<()>,
    freed: Notify,
    /// What the vendor last said of its limit.
    refusal: watch::Sender<String>,
}

fn is_full(error: &Error) -> bool {
    error.is_account_full() || (error.kind() == ErrorKind::RateLimited && error.is_retryable())
}

impl Queue {
    /// Runs `launch` until the account has room. While it has none, only the first in line asks.
    pub(crate) async fn pass<T, F>(&self, spec: &Spec, launch: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let is_line_empty = self.line.try_lock().is_ok();
        if is_line_empty { self.try_first(spec, launch).await } else { self.wait_in_line(spec, launch).await }
    }

    /// Like [`pass`](Self::pass), but it tries once before it joins the line, for a caller that may need no room.
    pub(crate) async fn try_first<T, F>(&self, spec: &Spec, launch: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        match launch().await {
            Err(error) if is_full(&error) => self.refusal.send_replace(error.message().into()),
            result => return result,
        };
        self.wait_in_line(spec, launch).await
    }

    async fn wait_in_line<T, F>(&self, spec: &Spec, launch: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        spec.report(Progress::Queued(self.refusal.borrow().clone()));
        spec.report(Progress::Step("waiting for room in the account".into()));
        let _first = spec.get_cancel().unless(async { Ok(self.line.lock().await) }).await?;
        let mut pause = PAUSES.0;
        loop {
            let freed = self.freed.notified();
            match launch().await {
                Err(error) if is_full(&error) => {}
                result => return result,
            }
            let was_freed = spec.get_cancel().unless(async { Ok(tokio::time::timeout(pause, freed).await.is_ok()) });
            pause = if was_freed.await? { PAUSES.0 } else { (pause * 2).min(PAUSES.1) };
        }
    }

    /// Says that one of our machines has gone.
    pub(crate) fn make_room(&self) {
        self.freed.notify_waiters();
    }
}
