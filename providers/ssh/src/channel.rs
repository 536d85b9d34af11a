//! Ends channels properly, whichever side goes first.

use std::io;
use std::time::Duration;

use futures::StreamExt;
use russh::client::Msg;
use russh::{Channel, ChannelMsg, ChannelReadHalf, ChannelWriteHalf};
use sandfan_process::Breaker;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::mpsc;
use tokio_util::io::StreamReader;

/// How many packets, of 32 KiB at most, wait for a reader.
pub(crate) const QUEUE: usize = 128;
/// How long a closed channel keeps its place on the connection, unless the server confirms sooner.
const CLOSING: Duration = Duration::from_secs(5);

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
    let (breaker, writer) = Breaker::on(outgoing.make_writer());
    let (packets, mut received) = mpsc::channel(QUEUE);
    tokio::spawn(async move {
        let _breaker = breaker;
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
