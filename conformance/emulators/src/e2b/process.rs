//! envd's process service, in the Connect protocol's JSON form.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::net::unix::pipe::Sender;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::connect::{self, Failed, STREAM};
use super::{E2b, Vm, files, input};
use crate::call::{Answer, Call, Head, Reply, empty, json, messages, pairs, streamed, strings};
use crate::machine::{Child, Pipe, Terminal};

const QUEUE: usize = 64;

pub(super) struct Process {
    pid: i32,
    request: Value,
    pub(super) stdin: tokio::sync::Mutex<Option<Sender>>,
    pub(super) terminal: Option<Terminal>,
    readers: Mutex<Vec<mpsc::Sender<Bytes>>>,
    /// After a signal, the end no longer waits for the pipes to close.
    signalled: CancellationToken,
}

fn event(event: Value) -> Bytes {
    connect::message(&json!({ "event": event }))
}

impl E2b {
    pub(super) async fn process_service(&self, vm: Arc<Vm>, method: &str, mut call: Call) -> Answer {
        let is_stream = matches!(method, "Start" | "Connect" | "StreamInput");
        if call.head.header("content-type") != Some(if is_stream { STREAM } else { "application/json" }) {
            return Ok(empty(415));
        }
        if method == "StreamInput" {
            return self.stream_input(&vm, call).await;
        }
        let head = call.head.clone();
        let request = if is_stream {
            connect::next(&mut messages(call.body)).await.map_err(Failed::in_stream)?.unwrap_or_default()
        } else {
            connect::parse(&call.bytes().await.unwrap_or_default())?
        };
        // envd logs every other request whole, and the sandbox's logs keep that for a week.
        self.world.log(format!("envd {method} {request}"));
        match method {
            "Start" => start(vm, request, &head).await.map_err(Failed::in_stream),
            "Connect" => Ok(events(&vm, &*select(&vm, &request).map_err(Failed::in_stream)?, &head)),
            "List" => Ok(json(200, list(&vm))),
            _ => self.act_on_process(&vm, method, &request).await.map(|()| json(200, json!({}))),
        }
    }

    async fn act_on_process(&self, vm: &Vm, method: &str, request: &Value) -> Answer<()> {
        let process = select(vm, request)?;
        match method {
            "SendInput" => self.pass_reply_on(vm, &input::write(&process, &request["input"]).await?)?,
            "CloseStdin" => input::close_stdin(&process).await?,
            "SendSignal" => {
                let signal = match request["signal"].as_str() {
                    Some("SIGNAL_SIGKILL") => Signal::KILL,
                    Some("SIGNAL_SIGTERM") => Signal::TERM,
                    _ => return Err(Failed::new("unimplemented", "invalid signal").into()),
                };
                process.signalled.cancel();
                vm.machine.signal(process.pid, signal);
            }
            "Update" => {
                let no_terminal = || Failed::new("internal", "tty not assigned to process");
                let terminal = process.terminal.as_ref().ok_or_else(no_terminal)?;
                if let Some(size) = size(request) {
                    terminal.resize(size);
                }
            }
            _ => return Err(Failed::new("unimplemented", format!("the emulator has no {method}")).into()),
        }
        Ok(())
    }
}

fn size(request: &Value) -> Option<(u16, u16)> {
    let part = |name: &str| request["pty"]["size"][name].as_u64().unwrap_or(0) as u16;
    request["pty"].is_object().then(|| (part("rows"), part("cols")))
}

/// A lookup by tag gives up at the first other tag that it meets.
pub(super) fn select(vm: &Vm, request: &Value) -> Result<Arc<Process>, Failed> {
    let (selector, processes) = (&request["process"], vm.processes.lock());
    let found = match selector["pid"].as_i64() {
        Some(pid) => processes.get(&(pid as i32)),
        None => {
            let first = processes.values().find(|process| process.request["tag"].is_string());
            first.filter(|process| process.request["tag"] == selector["tag"])
        }
    };
    found.cloned().ok_or_else(|| Failed::new("not_found", format!("process {selector} not found")))
}

fn list(vm: &Vm) -> Value {
    let entry = |process: &Arc<Process>| {
        let mut entry = json!({ "config": process.request["process"], "pid": process.pid });
        if let Some(tag) = process.request.get("tag") {
            entry["tag"] = tag.clone();
        }
        entry
    };
    let processes: Vec<_> = vm.processes.lock().values().map(entry).collect();
    if processes.is_empty() { json!({}) } else { json!({ "processes": processes }) }
}

async fn start(vm: Arc<Vm>, request: Value, head: &Head) -> Result<Reply, Failed> {
    let config = &request["process"];
    let wrapper =
        ["/bin/sh", "-c", r#"exec "${@}""#, "--", config["cmd"].as_str().unwrap_or_default()].map(String::from);
    let mut spawn = vm.machine.command([&wrapper[..], &strings(&config["args"])].concat());
    let own = json!({ "E2B_SANDBOX": "true", "E2B_SANDBOX_ID": vm.id, "E2B_TEMPLATE_ID": vm.template.id });
    spawn.env.extend([&vm.request["envVars"], &own, &config["envs"]].into_iter().flat_map(pairs));
    spawn.cwd = files::resolve(&vm, config["cwd"].as_str().unwrap_or_default());
    (spawn.has_stdin, spawn.terminal) = (request["stdin"] != false, size(&request));
    let missing = format!("cwd '{}' does not exist", spawn.cwd);
    let Child { pid, stdin, mut output, terminal, exit } = match vm.machine.spawn(spawn).await {
        Ok(child) => child,
        Err(why) if why.kind() == io::ErrorKind::NotFound => return Err(Failed::new("invalid_argument", missing)),
        Err(why) => return Err(Failed::new("unavailable", why.to_string())),
    };
    let (readers, signalled) = Default::default();
    let process = Arc::new(Process { pid, request, stdin: stdin.into(), terminal, readers, signalled });
    vm.processes.lock().insert(pid, process.clone());
    let stream = events(&vm, &process, head);
    let deadline = head.header("connect-timeout-ms").and_then(|text| text.parse().ok()).filter(|&time| time > 0);
    tokio::spawn(async move {
        let pump = async {
            while let Some((pipe, bytes)) = output.next().await {
                let stdout = if process.terminal.is_some() { "pty" } else { "stdout" };
                let name = if pipe == Pipe::Stderr { "stderr" } else { stdout };
                process.tell(event(json!({ "data": { name: BASE64_STANDARD.encode(bytes) } }))).await;
            }
        };
        let end = async {
            process.signalled.run_until_cancelled(pump).await;
            exit.await
        };
        let last = tokio::select! {
            status = end => [event(json!({ "end": describe(status) })), connect::end()].concat().into(),
            () = tokio::time::sleep(Duration::from_millis(deadline.unwrap_or(0))), if deadline.is_some() => {
                vm.machine.signal(pid, Signal::KILL);
                Failed::new("deadline_exceeded", "context deadline exceeded").ending()
            }
        };
        vm.processes.lock().remove(&pid);
        process.tell(last).await;
        process.readers.lock().clear();
    });
    Ok(stream)
}

/// Zero values are left out.
fn describe(status: ExitStatus) -> Value {
    let name = match status.signal() {
        Some(1) => "hangup",
        Some(2) => "interrupt",
        Some(11) => "segmentation fault",
        Some(13) => "broken pipe",
        Some(15) => "terminated",
        _ => "killed",
    };
    match status.code().map(|code| (code, format!("exit status {code}"))) {
        Some((0, text)) => json!({ "exited": true, "status": text }),
        Some((code, text)) => json!({ "exitCode": code, "exited": true, "status": text, "error": text }),
        None => json!({ "exitCode": -1, "status": format!("signal: {name}"), "error": format!("signal: {name}") }),
    }
}

/// The process's events from now on. Nothing is replayed.
fn events(vm: &Vm, process: &Process, head: &Head) -> Reply {
    let (sender, receiver) = mpsc::channel(QUEUE);
    process.readers.lock().push(sender);
    let silence = head.header("keepalive-ping-interval").and_then(|text| text.parse().ok()).unwrap_or(90);
    let (pid, run, off) = (process.pid, vm.life().run, vm.machine.off.clone());
    let next = move |receiver: Option<mpsc::Receiver<Bytes>>| {
        let (run, off) = (run.clone(), off.clone());
        async move {
            let mut receiver = receiver?;
            let piece = tokio::select! {
                biased;
                // Users have seen both ways for a stream to end with its sandbox.
                () = off.cancelled(), if pid % 2 == 0 => return Some((Ok(Failed::new("unavailable", "sandbox ended").ending()), None)),
                () = off.cancelled() => Err(io::ErrorKind::ConnectionReset.into()),
                () = run.cancelled() => Err(io::ErrorKind::ConnectionReset.into()),
                piece = receiver.recv() => Ok(piece?),
                () = tokio::time::sleep(Duration::from_secs(silence)) => Ok(event(json!({ "keepalive": {} }))),
            };
            Some((piece, Some(receiver)))
        }
    };
    let started = event(json!({ "start": { "pid": pid } }));
    streamed(STREAM, stream::iter([Ok(started)]).chain(stream::unfold(Some(receiver), next)))
}

impl Process {
    /// Waits for each reader in turn. With none, the event is lost.
    async fn tell(&self, event: Bytes) {
        let readers = self.readers.lock().clone();
        for reader in readers {
            reader.send(event.clone()).await.ok();
        }
    }
}
