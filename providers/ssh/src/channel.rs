//! Ends channels properly, whichever side goes first.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::StreamExt;
use russh::client::Msg;
use russh::{Channel, ChannelMsg, ChannelReadHalf, ChannelWriteHalf};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::mpsc;
use tokio_util::io::StreamReader;
use tokio_util::sync::{CancellationToken, DropGuard, WaitForCancellationFutureOwned};

/// How many packets, of 32 KiB at most, wait for a reader.
pub(crate) const QUEUE: usize = 128;
/// How long a closed channel keeps its place on the connection, unless the server confirms sooner.
const CLOSING: Duration = Duration::from_secs(5);

/// A channel's input. russh's own writer waits for ever for room in a channel that has ended, and
/// a session has no room at all until its command has started.
pub(crate) struct Writer {
    inner: Pin<Box<dyn AsyncWrite + Send>>,
    ended: Pin<Box<WaitForCancellationFutureOwned>>,
}

impl Writer {
    /// Writes fail once the guard is dropped.
    pub(crate) fn new(outgoing: &ChannelWriteHalf<Msg>) -> (Self, DropGuard) {
        let end = CancellationToken::new();
        let ended = Box::pin(end.clone().cancelled_owned());
        (Self { inner: Box::pin(outgoing.make_writer()), ended }, end.drop_guard())
    }
}

impl AsyncWrite for Writer {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        match self.ended.as_mut().poll(cx) {
            Poll::Ready(()) => Poll::Ready(Err(io::Error::new(io::ErrorKind::BrokenPipe, "the SSH channel has ended"))),
            Poll::Pending => self.inner.as_mut().poll_write(cx, buf),
        }
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.inner.as_mut().poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.inner.as_mut().poll_shutdown(cx)
    }
}

/// Closes a channel that the server has not closed.
pub(crate) async fn close(mut incoming: ChannelReadHalf, outgoing: &ChannelWriteHalf<Msg>) {
    // What still comes must be read meanwhile, or it would stop the connection.
    let close = async { outgoing.eof().await.and(outgoing.close().await) };
    let drain = async { while !matches!(incoming.wait().await, Some(ChannelMsg::Close) | None) {} };
    tokio::time::timeout(CLOSING, futures::future::join(close, drain)).await.ok();
}

/// A forwarded connection as a byte stream. Dropping it closes the channel.
pub(crate) fn into_stream(channel: Channel<Msg>) -> impl AsyncRead + AsyncWrite + Send + Unpin {
    let (mut incoming, outgoing) = channel.split();
    let ((writer, writable), (packets, mut received)) = (Writer::new(&outgoing), mpsc::channel(QUEUE));
    tokio::spawn(async move {
        let _writable = writable;
        loop {
            let message = tokio::select! {
                message = incoming.wait() => message,
                () = packets.closed() => return close(incoming, &outgoing).await,
            };
            match message {
                Some(ChannelMsg::Data { data }) => drop(packets.send(Some(data)).await),
                // The other direction stays open.
                Some(ChannelMsg::Eof) => drop(packets.send(None).await),
                Some(ChannelMsg::Close) | None => return,
                Some(_) => {}
            }
        }
    });
    let packets = futures::stream::poll_fn(move |cx| received.poll_recv(cx).map(Option::flatten)).fuse();
    tokio::io::join(StreamReader::new(packets.map(io::Result::Ok)), writer)
}
