//! Keeps a channel open from one shell to the next, where a new one is
//! [slow to open](crate::Quirks::slow_to_open). The far side is `sh/resident.sh`.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use futures::stream::BoxStream;
use futures::{Stream, StreamExt};
use sandfan_core::Result;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::runtime::Handle;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::call::new_token;
use crate::frames::Deframer;
use crate::transport::Input;
use crate::{BOOT, Channel, Frame, Reader, Script, Transport};

/// How long a shell gets to end once nobody reads it. After that its channel is closed.
const SETTLE: Duration = Duration::from_millis(100);
/// How long a channel is kept with nothing to do.
const IDLE: Duration = Duration::from_secs(2);
/// How long a kept channel gets to show that it still works.
const ANSWER: Duration = Duration::from_secs(2);

type Settling = AbortOnDropHandle<Option<Resident>>;

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The channels to one machine that are between two shells.
#[derive(Default)]
pub(crate) struct Residents(Mutex<Vec<Settling>>);

impl Residents {
    /// Starts a shell as [`Transport::open`] does. Its end of input, if it is sent, is the channel's too.
    pub(crate) async fn open(self: &Arc<Self>, transport: &dyn Transport) -> Result<Channel> {
        let (Resident { input, output }, first) = match self.take().await {
            Some(resident) => (resident, Vec::new()),
            None => {
                let Channel { input, output, .. } = transport.open_for(Reader::Eager).await?;
                let token = new_token();
                let script = Script::new(include_str!("sh/resident.sh")).var("sf_token", &token).var("sf_boot", BOOT);
                (Resident { input, output: Output::new(output, token) }, script.line())
            }
        };
        let input = Arc::new(Mutex::new(Some(input)));
        let lent = Lent { input: input.clone(), order: [first, output.order("run")].concat().into() };
        Ok(Channel::new(lent, Turn { input, output: Some(output), home: Arc::downgrade(self) }))
    }

    /// A script may not be safe to repeat, so it is sent only to a channel that has just answered.
    async fn take(&self) -> Option<Resident> {
        let settling = locked(&self.0).pop()?;
        let Resident { mut input, output } = settling.await.ok()??;
        let ping = async {
            input.write_all(&output.order("ping")).await.and(input.flush().await).ok()?;
            output.finish().await
        };
        timeout(ANSWER, ping).await.ok()?.map(|output| Resident { input, output })
    }
}

struct Resident {
    input: Input,
    output: Output,
}

/// What the far side prints for one order.
struct Output {
    frames: BoxStream<'static, Result<Frame>>,
    token: String,
    streams: [Deframer; 2],
    is_over: bool,
}

impl Output {
    fn new(frames: BoxStream<'static, Result<Frame>>, token: String) -> Self {
        Self { frames, streams: [Deframer::in_data(&token), Deframer::in_data(&token)], token, is_over: false }
    }

    fn order(&self, verb: &str) -> Vec<u8> {
        format!("{} {verb}\n", self.token).into_bytes()
    }

    fn code(&self) -> Option<i32> {
        self.streams[1].status().and(self.streams[0].status()).map(|status| status.code())
    }

    /// Skips the rest. If the channel lives on, returns the output of the next order.
    async fn finish(mut self) -> Option<Self> {
        while let Some(Ok(_)) = self.next().await {}
        self.code().map(|_| Self::new(self.frames, self.token))
    }
}

impl Stream for Output {
    type Item = Result<Frame>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.is_over {
            return Poll::Ready(None);
        }
        if let Some(code) = self.code() {
            self.is_over = true;
            return Poll::Ready(Some(Ok(Frame::Exit(code))));
        }
        let frame = match ready!(self.frames.poll_next_unpin(cx)) {
            Some(Ok(Frame::Stdout(bytes))) => Some(self.streams[0].push(bytes).map(Frame::Stdout)),
            Some(Ok(Frame::Stderr(bytes))) => Some(self.streams[1].push(bytes).map(Frame::Stderr)),
            other => other,
        };
        self.is_over = !matches!(frame, Some(Ok(_)));
        Poll::Ready(frame)
    }
}

/// One shell's output. Dropping it hands the channel on.
struct Turn {
    input: Loan,
    output: Option<Output>,
    home: Weak<Residents>,
}

impl Stream for Turn {
    type Item = Result<Frame>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.output.as_mut().map_or(Poll::Ready(None), |output| output.poll_next_unpin(cx))
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let parts = locked(&self.input).take().zip(self.output.take());
        let (Some((input, output)), Some(home), Ok(runtime)) = (parts, self.home.upgrade(), Handle::try_current())
        else {
            return;
        };
        let settle = async { timeout(SETTLE, output.finish()).await.ok()?.map(|output| Resident { input, output }) };
        let settling = runtime.spawn(settle);
        let id = settling.id();
        let later = self.home.clone();
        locked(&home.0).push(AbortOnDropHandle::new(settling));
        runtime.spawn(async move {
            tokio::time::sleep(IDLE).await;
            if let Some(home) = later.upgrade() {
                locked(&home.0).retain(|kept| kept.abort_handle().id() != id);
            }
        });
    }
}

/// The channel's input, for as long as one shell has its turn.
type Loan = Arc<Mutex<Option<Input>>>;

struct Lent {
    input: Loan,
    /// What starts the shell. It goes ahead of the caller's first write, since the caller reads the
    /// output meanwhile, and only that ends a write to a channel that has been cut.
    order: Bytes,
}

impl Lent {
    fn with<T>(&self, act: impl FnOnce(Pin<&mut Input>) -> Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        locked(&self.input).as_mut().map(Pin::new).map_or(Poll::Ready(Err(io::ErrorKind::BrokenPipe.into())), act)
    }
}

impl AsyncWrite for Lent {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        while !self.order.is_empty() {
            match ready!(self.with(|input| input.poll_write(cx, &self.order)))? {
                0 => return Poll::Ready(Ok(0)),
                written => self.order.advance(written),
            }
        }
        self.with(|input| input.poll_write(cx, buf))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.with(|input| input.poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.with(|input| input.poll_shutdown(cx))
    }
}

#[cfg(test)]
mod tests {
    use sandfan_core::async_trait;

    use super::*;
    use crate::{Local, Quirks, Shell};

    struct Slow;

    #[async_trait]
    impl Transport for Slow {
        async fn open(&self) -> Result<Channel> {
            Local::default().open().await
        }

        fn quirks(&self) -> Quirks {
            Quirks { slow_to_open: true, ..Quirks::default() }
        }
    }

    /// A shell's session is its own, and that of its parent is the channel's.
    const CHANNEL: &str = r#"ps -o sess= -p "$PPID""#;

    #[cfg(target_os = "linux")]
    #[tokio::test(flavor = "multi_thread")]
    async fn a_channel_serves_again_unless_it_is_dead_or_has_unread_input() {
        let shell = Shell::new(Slow);
        let channel = async || shell.run(&Script::new(CHANNEL)).await.unwrap();
        let mut seen = Vec::new();
        for _ in 0..20 {
            seen.push(channel().await);
        }
        seen.dedup();
        assert!(seen.len() < 20, "no channel was used twice");

        let unread = shell.run(&Script::new(CHANNEL).input(b"echo unread\nrest".to_vec().into())).await.unwrap();
        assert_ne!(channel().await, unread);
        let doomed = channel().await;
        let kill = Script::new(r#"kill -KILL "-$pid""#).var("pid", String::from_utf8_lossy(&doomed).trim());
        Shell::new(Local::default()).run(&kill).await.unwrap();
        assert_ne!(channel().await, doomed);
    }
}
