//! A shell in a sandbox, through its command router.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use sandfan_cloud::{Machine, Relay, RemoteInput, channel_of_calls, input_path, lost};
use sandfan_core::{Error, ErrorKind, Payload, Result, async_trait, random_token};
use sandfan_process::{Channel, Frame, Quirks, Transport};
use tokio::sync::Mutex;
use tonic::{Code, Status, Streaming};

use crate::machine::ModalMachine;
use crate::router::{Lane, Router};
use crate::rpc::{self, DEADLINE, Tries};
use crate::wire::*;

/// After this much silence a stream is opened again, in case it has stalled.
const SILENCE: Duration = Duration::from_secs(30);
/// A write waits for as long as the command does not read.
const FOR_EVER: Duration = Duration::from_secs(48 * 3600);

/// One command. Clones share it.
#[derive(Clone)]
struct Exec(Arc<Started>);

struct Started {
    machine: ModalMachine,
    lane: Lane,
    id: String,
    /// How many bytes of stdin have arrived, or `None` while that is in doubt.
    written: Mutex<Option<u64>>,
}

impl Exec {
    /// Modal keeps output for us only if `is_read`.
    async fn start(machine: &ModalMachine, command_args: Vec<String>, is_read: bool) -> Result<Self> {
        let router = machine.router().await?;
        let lane = match router.lane().await {
            Ok(lane) => lane,
            Err(error) => return Err(machine.diagnose(error).await),
        };
        let id = random_token(16);
        let written = Mutex::new(Some(0));
        let exec = Self(Arc::new(Started { machine: machine.clone(), lane, id, written }));
        let (task_id, exec_id) = exec.names(router);
        let mut request =
            TaskExecStartRequest { task_id, exec_id, command_args, workdir: Some("/".into()), ..Default::default() };
        if is_read {
            request.set_stdout_config(TaskExecStdoutConfig::Pipe);
            request.set_stderr_config(TaskExecStderrConfig::Pipe);
        }
        match router.call(&exec.0.lane, request, DEADLINE).await {
            Ok(()) => Ok(exec),
            Err(status) => Err(machine.diagnose(router.explain(&status)).await),
        }
    }

    fn names(&self, router: &Router) -> (String, String) {
        (router.task_id(), self.0.id.clone())
    }

    async fn fail<T>(&self, router: &Router, status: Status) -> Result<T> {
        // Modal also forgets a command ten minutes after its end.
        let error = match status.code() {
            Code::NotFound => Error::new(ErrorKind::Transport, "Modal no longer knows the command"),
            _ => router.explain(&status),
        };
        Err(self.0.machine.diagnose(error).await)
    }

    /// Its exit code.
    async fn wait(&self) -> Result<i32> {
        let router = self.0.machine.router().await?;
        let (task_id, exec_id) = self.names(router);
        let request = TaskExecWaitRequest { task_id, exec_id };
        let reply = loop {
            match router.call(&self.0.lane, request.clone(), DEADLINE).await {
                Ok(reply) => break reply,
                Err(status) if status.code() == Code::DeadlineExceeded => {}
                Err(status) => return self.fail(router, status).await,
            }
        };
        match (reply.stop_reason(), reply.code, reply.signal) {
            (TaskExecStopReason::TaskShutdown, ..) => Err(self.0.machine.diagnose(lost()).await),
            (_, Some(code), _) => Ok(code),
            (_, None, Some(signal)) => Ok(signal.saturating_add(128)),
            _ => Err(Error::new(ErrorKind::Transport, "Modal gave no exit status")),
        }
    }

    /// Both outputs to their ends, and then the exit.
    fn frames(&self) -> impl Stream<Item = Result<Frame>> + Send + use<> {
        let read = |file, frame: fn(Bytes) -> Frame| {
            let output = Output { exec: self.clone(), file, offset: 0, replies: None };
            stream::try_unfold(output, move |mut output| async move {
                Ok(output.next().await?.map(|bytes| (frame(bytes), output)))
            })
        };
        let exec = self.clone();
        let stdout = read(TaskExecStdioFileDescriptor::Stdout, Frame::Stdout);
        let stderr = read(TaskExecStdioFileDescriptor::Stderr, Frame::Stderr);
        stream::select(stdout, stderr).chain(stream::once(async move { exec.wait().await.map(Frame::Exit) }))
    }

    async fn stdin_status(&self, router: &Router) -> Result<TaskExecStdinStatusResponse, Status> {
        let (task_id, exec_id) = self.names(router);
        router.call(&self.0.lane, TaskExecStdinStatusRequest { task_id, exec_id }, DEADLINE).await
    }

    /// Says whether the command took it, or no longer can.
    async fn send(&self, data: Bytes, eof: bool) -> Result<bool> {
        let router = self.0.machine.router().await?;
        let mut written = self.0.written.lock().await;
        let send = async {
            let offset = match written.take() {
                Some(offset) => offset,
                None => self.stdin_status(router).await?.num_bytes_written,
            };
            let (task_id, exec_id) = self.names(router);
            let end = offset + data.len() as u64;
            let request = TaskExecStdinWriteRequest { task_id, exec_id, offset, data, eof };
            router.call(&self.0.lane, request, FOR_EVER).await?;
            *written = Some(end);
            Ok::<_, Status>(())
        };
        match send.await {
            Ok(()) => Ok(true),
            // If it is the sandbox that has ended, the output says so.
            Err(status) if matches!(status.code(), Code::FailedPrecondition | Code::Aborted | Code::NotFound) => {
                Ok(false)
            }
            Err(status) => self.fail(router, status).await,
        }
    }

    /// Streams all of `input` to stdin and closes it, resuming where the router says that it broke.
    async fn upload(&self, router: &Router, input: &Payload) -> Result<(), Status> {
        type Request = TaskExecStdinWriteStreamRequest;
        let mut offset = 0;
        let mut tries = Tries::new();
        loop {
            let mut rest = input.clone();
            let (task_id, exec_id) = self.names(router);
            rest.split_to(offset).ok_or_else(|| Status::out_of_range("more input has arrived than was sent"))?;
            let start = Some(TaskExecStdinWriteStreamStart { task_id, exec_id, offset });
            let start = Request { start, ..Default::default() };
            let pieces = rest.chunks().filter_map(async |piece| piece.ok().filter(|data| !data.is_empty()));
            let end = Request { end: Some(TaskExecStdinWriteStreamEnd {}), ..Default::default() };
            let pieces = pieces.map(|data| Request { data, ..Default::default() });
            let requests = stream::iter([start]).chain(pieces).chain(stream::iter([end]));
            let Err(status) = router.send(&self.0.lane, requests.boxed()).await else { return Ok(()) };
            tries.pause_after(status).await?;
            let arrived = self.stdin_status(router).await?;
            if arrived.closed {
                return Ok(());
            } else if arrived.num_bytes_written > offset {
                offset = arrived.num_bytes_written;
                tries = Tries::new();
            }
        }
    }
}

/// One of a command's outputs.
struct Output {
    exec: Exec,
    file: TaskExecStdioFileDescriptor,
    offset: u64,
    replies: Option<Streaming<TaskExecStdioReadResponse>>,
}

impl Output {
    async fn next(&mut self) -> Result<Option<Bytes>> {
        let exec = self.exec.clone();
        let mut tries = Tries::new();
        let router = exec.0.machine.router().await?;
        loop {
            match tokio::time::timeout(SILENCE, self.read(router)).await {
                Ok(Ok(piece)) => return Ok(piece),
                Ok(Err(status)) => {
                    if let Err(status) = tries.pause_after(status).await {
                        return exec.fail(router, status).await;
                    }
                }
                Err(_) => tries = Tries::new(),
            }
        }
    }

    /// The stream is kept only if it works.
    async fn read(&mut self, router: &Router) -> Result<Option<Bytes>, Status> {
        let mut replies = match self.replies.take() {
            Some(replies) => replies,
            None => {
                let (task_id, exec_id) = self.exec.names(router);
                let file_descriptor = self.file.into();
                let request = TaskExecStdioReadRequest { task_id, exec_id, offset: self.offset, file_descriptor };
                router.open(&self.exec.0.lane, &request).await?
            }
        };
        let piece = rpc::next(&mut replies, DEADLINE).await?.map(|reply| reply.data);
        self.offset += piece.as_ref().map_or(0, |piece| piece.len() as u64);
        self.replies = Some(replies);
        Ok(piece)
    }
}

/// A shell behind a relay. Modal does not say how much unread output it keeps.
struct Shell {
    exec: Exec,
    relay: Relay,
}

#[async_trait]
impl RemoteInput for Shell {
    async fn write(&self, piece: Bytes) -> Result<bool> {
        self.exec.send(piece, false).await
    }

    async fn close(&self) -> Result<()> {
        self.exec.send(Bytes::new(), true).await.map(drop)
    }

    async fn leave(&self, has_ended: bool) -> Result<()> {
        if has_ended {
            return Ok(());
        }
        tokio::try_join!(self.close(), self.exec.0.machine.start(self.relay.release())).map(drop)
    }
}

impl ModalMachine {
    /// Starts a command whose output nobody needs.
    pub(crate) async fn start(&self, argv: Vec<String>) -> Result<()> {
        Exec::start(self, argv, false).await.map(drop)
    }

    /// Runs such a command, and returns its exit code.
    pub(crate) async fn run(&self, argv: Vec<String>) -> Result<i32> {
        Exec::start(self, argv, false).await?.wait().await
    }
}

#[async_trait]
impl Transport for ModalMachine {
    fn quirks(&self) -> Quirks {
        let mut quirks = Quirks::default();
        quirks.beside_jobs = self.parks().then_some(crate::parking::BESIDE_JOBS);
        quirks
    }

    async fn open(&self) -> Result<Channel> {
        let relay = Relay::new(&self.layout());
        let machine = self.clone();
        let exec = Exec::start(self, relay.command(), true).await?;
        let report = move |argv| {
            let machine = machine.clone();
            async move { machine.start(argv).await }
        };
        let frames = relay.meter(exec.frames(), report);
        Ok(channel_of_calls(Shell { exec, relay }, frames))
    }

    /// One stream spares a round trip for each piece.
    async fn store(&self, input: &Payload) -> Result<Option<PathBuf>> {
        let path = input_path(&self.layout());
        let router = self.router().await?;
        let receive = r#"mkdir -p "${0%/*}" && cat >"$0" && [ "$(wc -c <"$0")" -eq "$1" ] || { rm -f "$0"; exit 1; }"#;
        let argv = ["/bin/sh", "-c", receive, &path.to_string_lossy(), &input.len().to_string()].map(Into::into);
        let exec = Exec::start(self, argv.into(), false).await?;
        if let Err(status) = exec.upload(router, input).await {
            return exec.fail(router, status).await;
        }
        match exec.wait().await? {
            0 => Ok(Some(path)),
            _ => Err(Error::other("a transfer could not be stored: is the sandbox's disk full?")),
        }
    }
}
