use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use bytes::Bytes;
use futures::StreamExt;
use futures::future::FutureExt;
use sandfan_core::{Chunk, Error, Payload, PayloadWriter, Result};
use tokio::io::AsyncWriteExt;

use crate::call::{Call, keep_end, new_token, wrap};
use crate::resident::Residents;
use crate::{Channel, Reader, Script, Transport};

/// The most that [`Shell::run`] accepts on stdout.
pub(crate) const MAX_ANSWER: u64 = 64 * 1024 * 1024;
/// Above this, an input is offered to [`Transport::store`].
pub(crate) const LARGE_INPUT: u64 = 256 * 1024;
const READ_STORED: &str = r#"
    [ -r "$sf_stored" ] || sf_fail transport "a transfer did not arrive"
    exec <"$sf_stored"
    rm -f "$sf_stored""#;

/// Pauses between tries, which give up after about two minutes.
pub(crate) fn backoff() -> ExponentialBuilder {
    ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(50))
        .with_max_delay(Duration::from_secs(5))
        .with_max_times(20)
        .with_jitter()
}

/// Whether the same call to the same workspace may yet work.
pub(crate) fn may_pass(error: &Error) -> bool {
    error.is_retryable() && !error.kind().is_gone()
}

/// Repeats `open` while a full account keeps the machine from waking. Nothing has run by then.
pub(crate) async fn when_there_is_room<F>(open: impl FnMut() -> F) -> Result<Channel>
where
    F: Future<Output = Result<Channel>>,
{
    open.retry(backoff()).when(Error::is_account_full).await
}

/// Runs our own [`Script`]s on a machine. Clones share the transport.
#[derive(Clone)]
pub struct Shell {
    pub(crate) transport: Arc<dyn Transport>,
    residents: Arc<Residents>,
}

impl Shell {
    /// Makes a shell on `transport`.
    pub fn new(transport: impl Transport) -> Self {
        Self { transport: Arc::new(transport), residents: Arc::default() }
    }

    /// Runs `script` and returns its stdout. A non-zero exit is an error that quotes its stderr.
    pub async fn run(&self, script: &Script) -> Result<Bytes> {
        self.collect(script, MAX_ANSWER).await?.bytes().await
    }

    /// Like [`run`](Self::run), for up to `limit` bytes and in bounded memory.
    pub async fn collect(&self, script: &Script, limit: u64) -> Result<Payload> {
        // Boxed, since many futures that only wait may come to call this.
        Box::pin(self.retrying(script, async || drain(self.start(script).await?, limit).await)).await
    }

    /// Runs `attempt`, again and again if `script` allows it and the failure may pass.
    pub(crate) async fn retrying<T, F>(&self, script: &Script, attempt: impl FnMut() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        attempt
            .retry(backoff())
            .when(|error: &Error| script.repeatable && may_pass(error))
            .notify(|error, pause| tracing::debug!(%error, ?pause, "trying again"))
            .await
    }

    /// Starts `script`. It sees end of input when the call is dropped.
    pub(crate) async fn start(&self, script: &Script) -> Result<Call> {
        self.start_for(Reader::Eager, script).await
    }

    pub(crate) async fn start_for(&self, reader: Reader, script: &Script) -> Result<Call> {
        let token = new_token();
        let hooks = Script::new("sf_before() { :; }; sf_after() { :; }").then(self.linger_until_read(reader));
        let stored = if script.input.len() > LARGE_INPUT { self.transport.store(&script.input).await? } else { None };
        let (first, input) = match stored {
            Some(path) => (Script::new(READ_STORED).var("sf_stored", path), Payload::default()),
            None => (Script::default(), script.input.clone()),
        };
        let line = wrap(&token, false, &hooks, &first.join(script)).line();
        Ok(converse(self.open(reader).await?, line, input, &token, false))
    }

    fn takes_turns(&self, reader: Reader) -> bool {
        reader == Reader::Eager && self.transport.quirks().slow_to_open
    }

    /// Starts a shell that needs no end of input.
    pub(crate) async fn open(&self, reader: Reader) -> Result<Channel> {
        if self.takes_turns(reader) {
            self.residents.open(&*self.transport).await
        } else {
            self.transport.open_for(reader).await
        }
    }

    /// Defines `sf_linger` for a shell from [`open`](Self::open), whose stdin stays open until its output has been read.
    pub(crate) fn linger_until_read(&self, reader: Reader) -> &'static str {
        if self.transport.quirks().cuts_output && !self.takes_turns(reader) {
            "sf_linger() { cat >/dev/null; }"
        } else {
            "sf_linger() { :; }"
        }
    }
}

/// Writes `lines` and `input` to `channel` while its output is read, and keeps stdin open.
pub(crate) fn converse(channel: Channel, lines: Vec<u8>, input: Payload, token: &str, one_stream: bool) -> Call {
    let Channel { input: mut writer, output, .. } = channel;
    let write = async move {
        // A script that fails early stops reading; its output says why.
        if writer.write_all(&lines).await.is_err() || input.write_to(&mut writer).await.is_err() {
            writer.shutdown().await.ok();
        }
        drop((lines, input));
        std::future::pending::<()>().await;
    };
    Call::new(output.take_until(write.fuse()).boxed(), token, one_stream)
}

/// Collects the rest of stdout, and fails unless the script succeeds.
pub(crate) async fn drain(mut call: Call, limit: u64) -> Result<Payload> {
    let mut stdout = PayloadWriter::new(limit);
    let mut stderr = Vec::new();
    while let Some(chunk) = call.next().await? {
        match chunk {
            Chunk::Stdout(bytes) => stdout.push(&bytes).await?,
            Chunk::Stderr(bytes) => keep_end(&mut stderr, &bytes),
        }
    }
    match call.status()? {
        status if status.success() => Ok(stdout.finish()),
        status => Err(call.failure(status, &stderr)),
    }
}

impl fmt::Debug for Shell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Shell").finish_non_exhaustive()
    }
}
