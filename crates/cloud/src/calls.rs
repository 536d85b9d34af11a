//! A channel to a process whose input travels as one call for each piece.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{FutureExt, Stream, StreamExt};
use sandfan_core::{Result, async_trait};
use sandfan_process::{Channel, Frame};
use tokio::io::{AsyncReadExt, AsyncWrite, DuplexStream};
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

/// The most input in one call.
const PIECE: usize = 256 * 1024;
/// A shell that has said all usually ends within this time, which saves a call and its connection.
const LAST_WORDS: Duration = Duration::from_millis(500);

/// The input of a remote process. Calls never overlap, except that `close` may follow a `write` that was dropped.
#[async_trait]
pub trait RemoteInput: Send + Sync + 'static {
    /// Writes the next piece, waiting for as long as the process does not read. Returns `false` if it
    /// never will. If the piece may or may not have arrived, that is an error, and the channel fails.
    async fn write(&self, piece: Bytes) -> Result<bool>;

    /// Sends end of input. It is no error if the process has ended, or has had it already.
    async fn close(&self) -> Result<()>;

    /// Says that the channel was dropped, and whether the process had ended.
    async fn leave(&self, has_ended: bool) -> Result<()> {
        if has_ended { Ok(()) } else { self.close().await }
    }
}

/// Makes a channel of `input` and `output`.
pub fn channel_of_calls(
    input: impl RemoteInput,
    output: impl Stream<Item = Result<Frame>> + Send + 'static,
) -> Channel {
    let input: Arc<dyn RemoteInput> = Arc::new(input);
    let ((pipe, reader), is_shut) = (tokio::io::duplex(PIECE), Arc::new(AtomicBool::new(false)));
    let feed = AbortOnDropHandle::new(tokio::spawn(feed(input.clone(), reader, is_shut.clone())));
    let (frames, runtime) = (Some(output.fuse().boxed()), Handle::current());
    Channel::new(Writer { pipe, is_shut }, Output { frames, feed: Some(feed), input, runtime, has_ended: false })
}

async fn feed(input: Arc<dyn RemoteInput>, mut reader: DuplexStream, is_shut: Arc<AtomicBool>) -> Result<()> {
    loop {
        // It grows with what has come, since a run holds a thousand channels that carry little.
        let (mut piece, mut reader) = (Vec::new(), (&mut reader).take(PIECE as u64));
        if reader.read_buf(&mut piece).await.unwrap_or(0) == 0 {
            return if is_shut.load(Ordering::SeqCst) { input.close().await } else { Ok(()) };
        }
        while let Some(Ok(1..)) = reader.read_buf(&mut piece).now_or_never() {}
        if !input.write(piece.into()).await? {
            return Ok(());
        }
    }
}

/// Tells a shutdown from a drop, which needs no call while the process may yet end by itself.
struct Writer {
    pipe: DuplexStream,
    is_shut: Arc<AtomicBool>,
}

impl AsyncWrite for Writer {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.pipe).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.pipe).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.is_shut.store(true, Ordering::SeqCst);
        Pin::new(&mut self.pipe).poll_shutdown(cx)
    }
}

struct Output {
    frames: Option<BoxStream<'static, Result<Frame>>>,
    feed: Option<AbortOnDropHandle<Result<()>>>,
    input: Arc<dyn RemoteInput>,
    runtime: Handle,
    has_ended: bool,
}

impl Stream for Output {
    type Item = Result<Frame>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let frame = self.frames.as_mut().map_or(Poll::Ready(None), |frames| frames.poll_next_unpin(cx));
        self.has_ended |= matches!(frame, Poll::Ready(Some(Ok(Frame::Exit(_)))));
        if frame.is_pending()
            && let Some(Poll::Ready(fed)) = self.feed.as_mut().map(|feed| feed.poll_unpin(cx))
        {
            self.feed = None;
            if let Ok(Err(error)) = fed {
                return Poll::Ready(Some(Err(error)));
            }
        }
        frame
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        let (Some(mut frames), input, mut has_ended) = (self.frames.take(), self.input.clone(), self.has_ended) else {
            return;
        };
        self.runtime.spawn(async move {
            let rest = async {
                while let Some(Ok(frame)) = frames.next().await {
                    has_ended |= matches!(frame, Frame::Exit(_));
                }
            };
            tokio::time::timeout(LAST_WORDS, rest).await.ok();
            drop(frames);
            if let Err(error) = input.leave(has_ended).await {
                tracing::debug!(%error, "cannot tidy up after a remote shell");
            }
        });
    }
}
