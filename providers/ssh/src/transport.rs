//! A shell on the host, as an SSH channel.
//!
//! russh widens a channel's window whether or not anyone reads it, so the only way to make a
//! command wait is to stop reading its whole connection. A command whose reader may be slow
//! therefore gets a connection to itself.

use std::path::Path;
use std::sync::Arc;

use russh::client::Msg;
use russh::{ChannelMsg, ChannelReadHalf, ChannelWriteHalf};
use sandfan_core::{Error, ErrorKind, Result, TerminalSize, async_trait};
use sandfan_process::{BOOT, Channel, Frame, Quirks, Reader, Resize, Transport, quote};
use tokio::sync::{mpsc, oneshot};

use crate::channel::{QUEUE, close};
use crate::connection::broken;
use crate::pool::{Lease, Pool, Purpose};

pub(crate) struct Ssh(pub(crate) Arc<Pool>);

impl Ssh {
    /// The account's shell reads `line`, and may be any shell.
    async fn start(&self, line: Vec<u8>, reader: Reader, terminal: Option<TerminalSize>) -> Result<Channel> {
        let pool = self.0.clone();
        let (reply, opened) = oneshot::channel();
        // A dropped channel sends no close, so this task sees each one through, whatever our caller does.
        tokio::spawn(async move {
            let purpose =
                if matches!(reader, Reader::Eager | Reader::Resumable) { Purpose::Shared } else { Purpose::Alone };
            let (channel, lease) = match pool.open(purpose).await {
                Ok(opened) => opened,
                Err(error) => return drop(reply.send(Err(error))),
            };
            let (incoming, outgoing) = channel.split();
            let outgoing = Arc::new(outgoing);
            let (frames, mut received) = mpsc::channel(QUEUE);
            let requested = request(&outgoing, line, terminal).await.map_err(broken);
            let channel =
                Channel::new(outgoing.make_writer(), futures::stream::poll_fn(move |cx| received.poll_recv(cx)));
            reply.send(requested.map(|()| channel.with_resize(Terminal(outgoing.clone())))).ok();
            relay(incoming, &outgoing, frames, reader, lease).await;
        });
        opened.await.map_err(|_| Error::new(ErrorKind::Cancelled, "the runtime is shutting down"))?
    }
}

async fn request(
    channel: &ChannelWriteHalf<Msg>,
    line: Vec<u8>,
    terminal: Option<TerminalSize>,
) -> Result<(), russh::Error> {
    if let Some(size) = terminal {
        channel.request_pty(true, "xterm-256color", size.columns.into(), size.rows.into(), 0, 0, &[]).await?;
    }
    channel.exec(true, line).await
}

async fn relay(
    mut incoming: ChannelReadHalf,
    outgoing: &ChannelWriteHalf<Msg>,
    frames: mpsc::Sender<Result<Frame>>,
    reader: Reader,
    _lease: Lease,
) {
    loop {
        let message = tokio::select! {
            message = incoming.wait() => message,
            () = frames.closed() => break,
        };
        let frame = match message {
            Some(ChannelMsg::Data { data }) => Ok(Frame::Stdout(data)),
            Some(ChannelMsg::ExtendedData { data, .. }) => Ok(Frame::Stderr(data)),
            Some(ChannelMsg::ExitStatus { exit_status }) => Ok(Frame::Exit(exit_status.min(255) as i32)),
            Some(ChannelMsg::ExitSignal { signal_name, .. }) => {
                Ok(Frame::Exit(sandfan_process::signal_exit_code(&format!("{signal_name:?}"))))
            }
            Some(ChannelMsg::Failure) => {
                Err(Error::new(ErrorKind::Unsupported, "the host refuses to run a command, or to give it a terminal"))
            }
            Some(ChannelMsg::Close) | None => return,
            Some(_) => continue,
        };
        // A stream that ends with no status is an error, and this reader then resumes where it was.
        if (reader == Reader::Resumable && frames.capacity() == 0) || frames.send(frame).await.is_err() {
            break;
        }
    }
    drop(frames);
    close(incoming, outgoing).await;
}

#[async_trait]
impl Transport for Ssh {
    async fn open(&self) -> Result<Channel> {
        self.open_for(Reader::Paced).await
    }

    async fn open_for(&self, reader: Reader) -> Result<Channel> {
        self.start(format!("exec sh -c '{BOOT}'").into(), reader, None).await
    }

    async fn open_terminal(&self, script: &Path, size: TerminalSize) -> Result<Channel> {
        let line = [b"exec sh ".into(), quote(script.as_os_str().as_encoded_bytes())].concat();
        self.start(line, Reader::Paced, Some(size)).await
    }

    fn quirks(&self) -> Quirks {
        let mut quirks = Quirks::default();
        // Each channel costs two round trips and a login shell.
        quirks.slow_to_open = true;
        quirks
    }
}

struct Terminal(Arc<ChannelWriteHalf<Msg>>);

#[async_trait]
impl Resize for Terminal {
    async fn resize(&self, size: TerminalSize) -> Result<()> {
        self.0.window_change(size.columns.into(), size.rows.into(), 0, 0).await.map_err(broken)
    }
}
