use std::io;

/// Runs work that blocks on the disk away from the async threads. It goes on if the future is dropped.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
