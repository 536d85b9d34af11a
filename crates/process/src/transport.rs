use std::fmt;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt};
use sandfan_core::{Error, ErrorKind, Payload, Result, TerminalSize, async_trait};
use tokio::io::AsyncWrite;

use crate::Breaker;

/// The argument of `sh -c` on every channel. It holds no `'`, `!`, `\` or newline, so in single
/// quotes it survives any login shell.
pub const BOOT: &str = r#"IFS= read -r sf_line && eval "$sf_line""#;

/// A way to start a shell on one machine.
#[async_trait]
pub trait Transport: Send + Sync + 'static {
    /// Starts `sh -c` [`BOOT`], with no terminal. The shell does nothing until it gets input, so
    /// a failed call is safe to repeat.
    async fn open(&self) -> Result<Channel>;

    /// Like [`open`](Self::open), for output that is read in the given way. Only a transport whose
    /// channels share a connection, and cannot wait one by one, needs to tell readers apart.
    async fn open_for(&self, _reader: Reader) -> Result<Channel> {
        self.open().await
    }

    /// Starts `sh SCRIPT` on a new terminal. The channel needs [`Channel::with_resize`].
    async fn open_terminal(&self, _script: &Path, _size: TerminalSize) -> Result<Channel> {
        Err(Error::new(ErrorKind::Unsupported, "this provider has no terminals"))
    }

    /// Puts a large input in a new file, for a transport that can do so better than through stdin.
    /// The script that needs it reads the file and removes it.
    async fn store(&self, _input: &Payload) -> Result<Option<PathBuf>> {
        Ok(None)
    }

    /// How this transport differs from a plain remote shell.
    fn quirks(&self) -> Quirks {
        Quirks::default()
    }
}

/// How a channel's output will be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reader {
    /// At any pace, as on any channel from [`Transport::open`].
    Paced,
    /// As fast as it comes, so the channel need not be able to wait alone.
    Eager,
    /// At any pace, by a reader that can resume. Rather than wait, the channel may fail with
    /// [`ErrorKind::Transport`].
    Resumable,
}

/// How a [`Transport`] differs from a plain remote shell. Everything is off by default.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Quirks {
    /// The shell outlives its channel, adopts orphans, and holds no slot while it runs.
    pub detached: bool,
    /// Output that is unread when the shell exits may be lost.
    pub cuts_output: bool,
    /// Opening a channel takes much longer than starting a few processes, so short scripts take
    /// turns on one that stays open.
    pub slow_to_open: bool,
    /// The machine is a cgroup of its own, whose out-of-memory kills are the workspace's.
    pub own_cgroup: bool,
    /// The machine has a kernel of its own, whose out-of-memory kills are the workspace's.
    pub own_kernel: bool,
    /// Shell code that runs beside each job, as to keep the machine awake. Its stdin ends when the
    /// job does, and `$sf_token` is unique to the job.
    pub beside_jobs: Option<&'static str>,
}

/// What comes back from a shell.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Frame {
    /// Bytes of stdout, or of a terminal.
    Stdout(Bytes),
    /// Bytes of stderr.
    Stderr(Bytes),
    /// The shell's own exit code, `128 + n` for signal `n`. Output may follow it.
    Exit(i32),
}

/// The code for [`Frame::Exit`] of a shell that died of a signal, given as `TERM`, `SIGTERM` or
/// `signal: terminated`. One that is not known counts as `KILL`.
pub fn signal_exit_code(signal: &str) -> i32 {
    let known = [
        (1, "HUP", "hangup"),
        (2, "INT", "interrupt"),
        (3, "QUIT", "quit"),
        (6, "ABRT", "aborted"),
        (11, "SEGV", "segmentation"),
        (13, "PIPE", "broken pipe"),
        (15, "TERM", "terminated"),
    ];
    let is_it =
        |(_, name, words): &&(i32, &str, &str)| signal.trim_start_matches("SIG") == *name || signal.contains(words);
    128 + known.iter().find(is_it).map_or(9, |(number, ..)| *number)
}

/// Changes the size of a channel's terminal.
#[async_trait]
pub trait Resize: Send + Sync + 'static {
    /// Sets the size.
    async fn resize(&self, size: TerminalSize) -> Result<()>;
}

pub(crate) type Input = Pin<Box<dyn AsyncWrite + Send>>;

/// The byte streams of one shell.
pub struct Channel {
    pub(crate) input: Input,
    pub(crate) output: BoxStream<'static, Result<Frame>>,
    pub(crate) resize: Option<Arc<dyn Resize>>,
}

impl Channel {
    /// Makes a channel. Shutting `input` down must send end of input, and so must dropping both
    /// halves. While `output` is not polled the shell must wait, and no other channel. Writes
    /// fail once `output` has been read to its end or is dropped, and may wait until then.
    pub fn new(
        input: impl AsyncWrite + Send + 'static,
        output: impl Stream<Item = Result<Frame>> + Send + 'static,
    ) -> Self {
        let (breaker, input) = Breaker::on(input);
        let end = futures::stream::once(async move { drop(breaker) }).filter_map(|()| std::future::ready(None));
        Self { input, output: output.chain(end).boxed(), resize: None }
    }

    /// Adds the means to resize the channel's terminal.
    #[must_use]
    pub fn with_resize(mut self, resize: impl Resize) -> Self {
        self.resize = Some(Arc::new(resize));
        self
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Channel").finish_non_exhaustive()
    }
}
