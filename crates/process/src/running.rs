//! A command that has started: its output pump, its timeout and its signals.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::FutureExt;
use sandfan_core::{
    Chunk, Error, ErrorKind, ExitStatus, Process, ProcessControl, Result, Signal, Stdin, TerminalSize, async_trait,
};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, watch};
use tokio_util::task::AbortOnDropHandle;

use crate::call::Call;
use crate::command::command_marker;
use crate::transport::Input;
use crate::{Launcher, Resize, Script};

/// How many pieces of output may wait for a slow reader.
const QUEUE: usize = 8;
/// How long output that may start an end mark is held before we ask whether it can be one.
const HOLD: Duration = Duration::from_millis(50);
const HAS_ENDED: &str = r#"sf_has_ended() { grep -qs -e "^- .* $sf_command" "$sf_state/run/commands"; }"#;

/// Names one command's process tree.
#[derive(Clone)]
struct Tree {
    launcher: Launcher,
    token: String,
    wrapper: Option<u32>,
}

impl Tree {
    fn script(&self, code: &'static str) -> Script {
        let wrapper = self.wrapper.map(|pid| pid.to_string()).unwrap_or_default();
        let script = self.launcher.stopper(&command_marker(&self.token)).then(HAS_ENDED).then(code);
        script.var("sf_wrapper", &wrapper).var("sf_leaders", &wrapper).var("sf_command", &self.token)
    }

    async fn run(&self, script: Script) -> Result<()> {
        self.launcher.shell.run(&script).await.map(drop)
    }

    async fn kill(&self) -> Result<()> {
        self.run(self.script("sf_stop KILL 0").repeatable()).await
    }

    /// With a slow reader the command may be over already, and its background children may stay.
    async fn time_out(&self) -> Result<()> {
        self.run(self.script("sf_has_ended || sf_stop TERM 20 timeout").repeatable()).await
    }

    async fn is_running(&self) -> bool {
        let probe = self.launcher.located().var("sf_command", &self.token).then(HAS_ENDED);
        self.run(probe.then(r#"[ -d "$sf_state/run" ] && ! sf_has_ended"#)).await.is_ok()
    }

    /// Kills the tree from a place that cannot wait.
    fn abandon(self, runtime: &Handle) {
        let _inside = runtime.enter();
        let mut kill = async move {
            if let Err(error) = self.kill().await {
                tracing::debug!(%error, "cannot kill a dropped command");
            }
        }
        .boxed();
        // A first poll is enough to start a local shell, even if the runtime is about to stop.
        if (&mut kill).now_or_never().is_none() {
            runtime.spawn(kill);
        }
    }
}

/// Controls a command, and kills it if dropped before its end.
pub(crate) struct Running {
    tree: Tree,
    resize: Option<Arc<dyn Resize>>,
    runtime: Handle,
    refused: bool,
    end: watch::Sender<Option<Result<ExitStatus>>>,
}

impl Running {
    pub(crate) fn new(launcher: Launcher, token: String, resize: Option<Arc<dyn Resize>>) -> Self {
        let tree = Tree { launcher, token, wrapper: None };
        Self { tree, resize, runtime: Handle::current(), refused: false, end: watch::Sender::new(None) }
    }

    /// Makes a process out of a call whose first line was `greeting`, or the error of a refusal.
    pub(crate) async fn begin(
        mut self,
        greeting: Result<String>,
        call: Call,
        mut input: Input,
        stdin: Stdin,
        timeout: Option<Duration>,
    ) -> Result<Process> {
        let greeting = greeting.inspect_err(|error| self.refused = error.kind() != ErrorKind::Transport)?;
        self.tree.wrapper = greeting.strip_prefix("started ").and_then(|pid| pid.parse().ok()).filter(|&pid| pid > 1);
        if self.tree.wrapper.is_none() {
            return Err(call.into_failure(greeting.into_bytes()).await);
        }
        let sleeps = self.tree.launcher.shell.transport.quirks().cuts_output && !matches!(stdin, Stdin::Empty);
        let (exposed, feed) = match stdin {
            Stdin::Piped => (StdinWriter(Some(input)), None),
            Stdin::Bytes(bytes) => {
                let feed = async move {
                    // A command may end without reading everything.
                    input.write_all(&bytes).await.ok();
                    input.shutdown().await.ok();
                };
                (StdinWriter(None), Some(feed.boxed()))
            }
            _ => (StdinWriter(None), Some(std::future::pending().map(|()| drop(input)).boxed())),
        };
        let (sender, mut receiver) = mpsc::channel(QUEUE);
        let (tree, end) = (self.tree.clone(), self.end.clone());
        let sleeps = sleeps && self.resize.is_none();
        tokio::spawn(async move {
            let _feed = feed.map(|feed| AbortOnDropHandle::new(tokio::spawn(feed)));
            let result = supervise(&tree, call, &sender, timeout).await.map_err(tree.launcher.blame("exec"));
            end.send_replace(Some(result.clone()));
            match result {
                Ok(_) if sleeps => drop(tree.run(tree.script(r#"kill -KILL "$sf_wrapper""#)).await),
                Ok(_) => {}
                Err(error) => drop(sender.send(Err(error)).await),
            }
        });
        Ok(Process::new(exposed, futures::stream::poll_fn(move |cx| receiver.poll_recv(cx)), self))
    }
}

/// Pumps the output, and enforces the timeout. A command that timed out ends when its tree is dead.
async fn supervise(
    tree: &Tree,
    call: Call,
    sender: &mpsc::Sender<Result<Chunk>>,
    timeout: Option<Duration>,
) -> Result<ExitStatus> {
    let mut pump = std::pin::pin!(pump(tree, call, sender));
    let Some(timeout) = timeout else { return pump.await };
    match tokio::time::timeout(timeout, &mut pump).await {
        Ok(status) => status,
        Err(_) => tokio::try_join!(pump, tree.time_out()).map(|(status, ())| status),
    }
}

async fn pump(tree: &Tree, mut call: Call, sender: &mpsc::Sender<Result<Chunk>>) -> Result<ExitStatus> {
    loop {
        while let Some(chunk) = call.take_ready() {
            // With no reader left, the output is discarded.
            sender.send(Ok(chunk)).await.ok();
        }
        if let Ok(status) = call.status() {
            return Ok(status);
        }
        if !call.holds_data() {
            call.read_frame().await?;
        } else if let Ok(read) = tokio::time::timeout(HOLD, call.read_frame()).await {
            read?;
        } else if tree.is_running().await {
            // It has written no end mark yet, so what is held is its own output.
            call.release();
        } else {
            call.read_frame().await?;
        }
    }
}

#[async_trait]
impl ProcessControl for Running {
    async fn signal(&self, signal: Signal) -> Result<()> {
        let send = |name| self.tree.run(self.tree.script(r#"sf_stop "$sf_signal""#).var("sf_signal", name));
        let sent = match signal {
            Signal::Hangup => send("HUP").await,
            Signal::Interrupt => send("INT").await,
            Signal::Terminate => send("TERM").await,
            Signal::Kill => self.tree.kill().await,
            other => Err(Error::new(ErrorKind::Unsupported, format!("cannot send {other:?}"))),
        };
        match sent {
            Err(error) if error.kind().is_gone() => Ok(()),
            other => other.map_err(self.tree.launcher.blame("signal")),
        }
    }

    async fn wait(&self) -> Result<ExitStatus> {
        let end = self.end.subscribe().wait_for(Option::is_some).await.ok().and_then(|end| end.clone());
        end.unwrap_or_else(|| Err(Error::other("the command's supervisor went away")))
    }

    async fn resize(&self, size: TerminalSize) -> Result<()> {
        match &self.resize {
            Some(terminal) => terminal.resize(size).await.map_err(self.tree.launcher.blame("resize")),
            None => Err(Error::new(ErrorKind::Unsupported, "this command has no terminal to resize")),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if !self.refused && !matches!(*self.end.borrow(), Some(Ok(_))) {
            self.tree.clone().abandon(&self.runtime);
        }
    }
}

/// A command's stdin, which sends end of input when it is dropped.
struct StdinWriter(Option<Input>);

impl StdinWriter {
    fn open(&mut self) -> io::Result<Pin<&mut (dyn AsyncWrite + Send + 'static)>> {
        let closed = || io::Error::new(io::ErrorKind::BrokenPipe, "stdin is closed; see Command::piped_stdin");
        self.0.as_mut().map(Pin::as_mut).ok_or_else(closed)
    }
}

impl AsyncWrite for StdinWriter {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.open()?.poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.open().map_or(Poll::Ready(Ok(())), |input| input.poll_flush(cx))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let result = std::task::ready!(self.open().map_or(Poll::Ready(Ok(())), |input| input.poll_shutdown(cx)));
        self.0 = None;
        Poll::Ready(result)
    }
}

impl Drop for StdinWriter {
    fn drop(&mut self) {
        if let (Some(mut input), Ok(runtime)) = (self.0.take(), Handle::try_current()) {
            runtime.spawn(async move { input.shutdown().await });
        }
    }
}
