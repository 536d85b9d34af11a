//! Commands that end with their handles.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use sandfan_core::{
    Bytes, Chunk, Error, ErrorKind, ExitStatus, JobEnd, Offsets, Process, ProcessControl, Result, Signal, TerminalSize,
    async_trait,
};
use tokio::io::AsyncWrite;

use crate::execution::{KILLED, TERMINATED};
use crate::{Execution, FakeProvider};

/// Makes the handles of the execution at `index`.
pub(crate) fn new(provider: &FakeProvider, index: usize) -> Process {
    let reader = Reader::new(provider, index, Offsets::default());
    let output = futures::stream::try_unfold(reader, async |mut reader| match reader.next().await? {
        Read::Output(chunk) => Ok(Some((chunk, reader))),
        Read::End(end) => status_of(end).map(|_| None),
    });
    Process::new(Input { provider: provider.clone(), index }, output, Control { provider: provider.clone(), index })
}

fn status_of(end: JobEnd) -> Result<ExitStatus> {
    match end {
        JobEnd::Exited(status) => Ok(status),
        _ => Err(Error::new(ErrorKind::Transport, "the connection ended with no exit status")),
    }
}

/// Reads the output of a command or a job.
pub(crate) struct Reader {
    provider: FakeProvider,
    index: usize,
    offsets: Offsets,
}

pub(crate) enum Read {
    Output(Chunk),
    End(JobEnd),
}

impl Reader {
    pub(crate) fn new(provider: &FakeProvider, index: usize, offsets: Offsets) -> Self {
        Self { provider: provider.clone(), index, offsets }
    }

    pub(crate) async fn next(&mut self) -> Result<Read> {
        let look = |execution: &Execution| match execution.read(&mut self.offsets) {
            Some(chunk) => Some(Read::Output(chunk)),
            None => execution.end.map(Read::End),
        };
        self.provider.wait_for(self.index, look).await
    }
}

struct Control {
    provider: FakeProvider,
    index: usize,
}

#[async_trait]
impl ProcessControl for Control {
    async fn signal(&self, signal: Signal) -> Result<()> {
        let code = match signal {
            Signal::Hangup => 128 + 1,
            Signal::Interrupt => 128 + 2,
            Signal::Terminate => TERMINATED,
            _ => KILLED,
        };
        self.provider.change(|state| state.executions[self.index].exit(code));
        Ok(())
    }

    async fn wait(&self) -> Result<ExitStatus> {
        status_of(self.provider.wait_for(self.index, |execution| execution.end).await?)
    }

    async fn resize(&self, _size: TerminalSize) -> Result<()> {
        Ok(())
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        self.provider.change(|state| state.executions[self.index].exit(KILLED));
    }
}

struct Input {
    provider: FakeProvider,
    index: usize,
}

impl Input {
    /// Sends bytes, or the end of input. Returns whether stdin was open.
    fn send(&self, message: Option<Bytes>) -> bool {
        self.provider.change(|state| {
            let execution = &mut state.executions[self.index];
            let is_open = execution.end.is_none() && !execution.is_stdin_closed();
            if is_open {
                execution.receive(execution.next_message(), message);
            }
            is_open
        })
    }
}

impl AsyncWrite for Input {
    fn poll_write(self: Pin<&mut Self>, _: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let was_open = self.send(Some(Bytes::copy_from_slice(bytes)));
        Poll::Ready(if was_open { Ok(bytes.len()) } else { Err(io::ErrorKind::BrokenPipe.into()) })
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.send(None);
        Poll::Ready(Ok(()))
    }
}

impl Drop for Input {
    fn drop(&mut self) {
        self.send(None);
    }
}
