use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use async_trait::async_trait;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt};
use tokio::io::AsyncWrite;

use crate::{Chunk, Error, ErrorKind, ExitStatus, Output, Result, TerminalSize};

/// A signal for a command's process tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Signal {
    /// `SIGHUP`.
    Hangup,
    /// `SIGINT`.
    Interrupt,
    /// `SIGTERM`.
    Terminate,
    /// `SIGKILL`. Sending it returns once the whole tree is dead.
    Kill,
}

/// A provider's side of a [`ProcessHandle`]. Dropping it must end the command, best effort.
#[async_trait]
pub trait ProcessControl: Send + Sync + 'static {
    /// See [`ProcessHandle::signal`].
    async fn signal(&self, signal: Signal) -> Result<()>;

    /// See [`ProcessHandle::wait`].
    async fn wait(&self) -> Result<ExitStatus>;

    /// See [`ProcessHandle::resize`].
    async fn resize(&self, _size: TerminalSize) -> Result<()> {
        Err(Error::new(ErrorKind::Unsupported, "this command has no terminal to resize"))
    }
}

/// A running command, and a [`Stream`] of its output.
///
/// A slow reader loses no byte, uses bounded memory and stalls no other command: the command itself
/// waits. The stream ends when the command does, even if a background child still holds its pipes.
/// Such a child lives on until the workspace is destroyed, but can die of `SIGPIPE` if it writes to
/// them, so redirect its output.
///
/// Dropping a `Process`, or the last of its [parts](Self::split), kills a command that is still
/// running, best effort.
#[derive(Debug)]
pub struct Process {
    input: ProcessInput,
    output: ProcessOutput,
}

impl Process {
    /// Assembles a process. For providers.
    pub fn new(
        input: impl AsyncWrite + Send + 'static,
        output: impl Stream<Item = Result<Chunk>> + Send + 'static,
        control: impl ProcessControl,
    ) -> Self {
        let handle = ProcessHandle(Arc::new(control));
        Self {
            input: ProcessInput { writer: Box::pin(input), _handle: handle.clone() },
            output: ProcessOutput { chunks: output.fuse().boxed(), handle },
        }
    }

    /// Stdin. Writing fails unless the command was made with
    /// [`piped_stdin`](crate::Command::piped_stdin).
    pub fn stdin(&mut self) -> &mut ProcessInput {
        &mut self.input
    }

    /// A handle for signalling and waiting from elsewhere.
    pub fn handle(&self) -> ProcessHandle {
        self.output.handle.clone()
    }

    /// Takes the process apart, so that separate tasks can write, read and wait.
    pub fn split(self) -> (ProcessInput, ProcessOutput, ProcessHandle) {
        let handle = self.handle();
        (self.input, self.output, handle)
    }

    /// Closes stdin, discards the output not yet read, and waits for the end.
    pub async fn wait(self) -> Result<ExitStatus> {
        Ok(self.wait_with_output(0).await?.status)
    }

    /// Closes stdin and waits for the end, keeping up to `limit` bytes of each stream.
    pub async fn wait_with_output(self, limit: usize) -> Result<Output> {
        drop(self.input);
        self.output.collect_up_to(limit).await
    }
}

impl Stream for Process {
    type Item = Result<Chunk>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.output.poll_next_unpin(cx)
    }
}

/// A command's stdin. Shutting it down or dropping it sends end of input.
#[derive(derive_more::Debug)]
#[debug("ProcessInput")]
pub struct ProcessInput {
    writer: Pin<Box<dyn AsyncWrite + Send>>,
    _handle: ProcessHandle,
}

impl AsyncWrite for ProcessInput {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.writer.as_mut().poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writer.as_mut().poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writer.as_mut().poll_shutdown(cx)
    }
}

/// A command's output. If the connection breaks, the last item is an error.
///
/// Dropping it discards the rest, and the command carries on.
#[derive(derive_more::Debug)]
#[debug("ProcessOutput")]
pub struct ProcessOutput {
    chunks: BoxStream<'static, Result<Chunk>>,
    handle: ProcessHandle,
}

impl ProcessOutput {
    /// Reads to the command's end, keeping up to `limit` bytes of each stream.
    pub async fn collect_up_to(mut self, limit: usize) -> Result<Output> {
        let mut stdout = Vec::new();
        let mut stdout_dropped = 0;
        let mut stderr = Vec::new();
        let mut stderr_dropped = 0;
        while let Some(chunk) = self.next().await {
            let (kept, dropped, bytes) = match chunk? {
                Chunk::Stdout(bytes) => (&mut stdout, &mut stdout_dropped, bytes),
                Chunk::Stderr(bytes) => (&mut stderr, &mut stderr_dropped, bytes),
            };
            let room = bytes.len().min(limit - kept.len());
            kept.extend_from_slice(&bytes[..room]);
            *dropped += (bytes.len() - room) as u64;
        }
        let status = self.handle.wait().await?;
        Ok(Output { status, stdout: stdout.into(), stderr: stderr.into(), stdout_dropped, stderr_dropped })
    }
}

impl Stream for ProcessOutput {
    type Item = Result<Chunk>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.chunks.poll_next_unpin(cx)
    }
}

/// Signals a command and waits for it. Clones share the command.
#[derive(Clone, derive_more::Debug)]
pub struct ProcessHandle(#[debug(skip)] Arc<dyn ProcessControl>);

impl ProcessHandle {
    /// Signals every process that is in the command's session, descends from it or carries its
    /// environment marker. It is not an error if none is left.
    pub async fn signal(&self, signal: Signal) -> Result<()> {
        self.0.signal(signal).await
    }

    /// Kills the command's process tree, and returns once it is dead.
    pub async fn kill(&self) -> Result<()> {
        self.signal(Signal::Kill).await
    }

    /// Waits for the end. Every call gives the same answer.
    ///
    /// As with a pipe, someone must read or drop the output meanwhile. A connection that ends with
    /// no exit status is an error, never a success.
    pub async fn wait(&self) -> Result<ExitStatus> {
        self.0.wait().await
    }

    /// Resizes the terminal of a command started through [`Pty`](crate::Pty).
    pub async fn resize(&self, size: TerminalSize) -> Result<()> {
        self.0.resize(size).await
    }
}
