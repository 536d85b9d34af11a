use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::AsyncWrite;
use tokio_util::sync::{CancellationToken, DropGuard, WaitForCancellationFutureOwned};

/// Breaks a pipe when it is dropped, so that a write which waits for room fails.
///
/// Transports do not do so themselves. russh waits for ever on a channel that has ended, and
/// Docker leaves the socket of an ended command open for minutes.
#[derive(Debug)]
pub struct Breaker {
    _guard: DropGuard,
}

impl Breaker {
    /// Returns the breaker, and `pipe` with it built in.
    pub fn on(pipe: impl AsyncWrite + Send + 'static) -> (Self, Pin<Box<dyn AsyncWrite + Send>>) {
        let token = CancellationToken::new();
        let broken = Box::pin(token.clone().cancelled_owned());
        (Self { _guard: token.drop_guard() }, Box::pin(Breakable { pipe: Box::pin(pipe), broken }))
    }
}

struct Breakable<W> {
    pipe: Pin<Box<W>>,
    broken: Pin<Box<WaitForCancellationFutureOwned>>,
}

impl<W: AsyncWrite> AsyncWrite for Breakable<W> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        match self.broken.as_mut().poll(cx) {
            Poll::Ready(()) => Poll::Ready(Err(io::Error::new(io::ErrorKind::BrokenPipe, "the reader has gone"))),
            Poll::Pending => self.pipe.as_mut().poll_write(cx, buf),
        }
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.pipe.as_mut().poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.pipe.as_mut().poll_shutdown(cx)
    }
}
