use tokio_util::sync::CancellationToken;

use crate::{Error, ErrorKind, Result};

/// A request to stop, shared by all its clones.
///
/// Unlike dropping a future, cancelling lets the operation clean up before it returns.
#[derive(Clone, Debug, Default)]
pub struct Cancel(CancellationToken);

impl Cancel {
    /// Makes a request that has not been raised.
    pub fn new() -> Self {
        Self::default()
    }

    /// Raises the request. It cannot be taken back.
    pub fn cancel(&self) {
        self.0.cancel();
    }

    /// Makes a request that is raised when this one is, and that can also be raised alone.
    pub fn child(&self) -> Self {
        Self(self.0.child_token())
    }

    /// Returns a value that raises the request when it is dropped.
    pub fn on_drop(&self) -> impl Send + use<> {
        self.0.clone().drop_guard()
    }

    /// Whether the request has been raised.
    pub fn is_cancelled(&self) -> bool {
        self.0.is_cancelled()
    }

    /// Waits until the request is raised.
    pub async fn cancelled(&self) {
        self.0.cancelled().await;
    }

    /// Runs `work`, or drops it and fails with [`ErrorKind::Cancelled`] once the request is raised.
    pub async fn unless<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.cancelled() => Err(cancelled()),
            result = work => result,
        }
    }

    /// Fails with [`ErrorKind::Cancelled`] if the request has been raised.
    pub fn check(&self) -> Result<()> {
        if self.is_cancelled() { Err(cancelled()) } else { Ok(()) }
    }
}

fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "cancelled")
}
