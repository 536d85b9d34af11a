//! A sandbox's toolbox: processes and files.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures::{StreamExt, TryStreamExt};
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;

use super::logs::{Process, parse_cursor};
use super::{Daytona, Vm, bad_request, detailed_error, error, not_found};
use crate::call::{Answer, Call, Head, Reply, empty, json, merged, pairs, streamed, strings};
use crate::machine::Machine;

fn size(terminal: &Value) -> (u16, u16) {
    (terminal["rows"].as_u64().unwrap_or(24) as u16, terminal["cols"].as_u64().unwrap_or(80) as u16)
}

fn file_error(why: io::Error) -> Reply {
    match why.kind() {
        io::ErrorKind::NotFound => error(404, "FILE_NOT_FOUND", why.to_string()),
        io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => {
            error(403, "FILE_ACCESS_DENIED", why.to_string())
        }
        _ => error(400, "INVALID_FILE_PATH", why.to_string()),
    }
}

/// Waits for the end for as long as the query's parameter says.
async fn wait(process: &Process, head: &Head, parameter: &str) {
    let limit = Duration::from_millis(head.number(parameter, 0));
    let mut log = process.log.subscribe();
    tokio::time::timeout(limit, log.wait_for(|log| log.end.is_some())).await.ok();
}

impl Daytona {
    pub(super) async fn toolbox(&self, vm: &Vm, path: &[&str], mut call: Call) -> Answer {
        let super::Life { status: "running", machine: Some(machine), .. } = vm.life() else {
            return Err(error(409, "SANDBOX_NOT_RUNNING", "the sandbox is not running"));
        };
        let head = &call.head.clone();
        if let ["files", action] = path {
            let path = head.query("path").filter(|path| path.starts_with('/'));
            let path = path.ok_or_else(|| error(400, "INVALID_FILE_PATH", "the path must be absolute"))?;
            if (head.method(), *action) == ("GET", "download") {
                let file = machine.open(&path).await.map_err(file_error)?;
                return Ok(streamed("application/octet-stream", ReaderStream::new(file)));
            }
            let part = call.form_file().await.filter(|_| *action == "upload");
            let part = part.ok_or_else(|| bad_request("there is no part named `file`"))?;
            return machine.write(&path, part.map_err(io::Error::other)).await.map(|_| empty(200)).map_err(file_error);
        }
        let body =
            call.json().await.ok_or_else(|| error(422, "UNPROCESSABLE_ENTITY", "the body is not a JSON object"))?;
        match (head.method(), path) {
            ("POST", ["processes"]) => self.start(vm, &machine, body, head).await,
            ("GET", ["processes"]) => {
                let is_wanted =
                    |process: &&Arc<Process>| head.query("name").is_none_or(|name| process.request["name"] == name);
                let items: Value =
                    vm.processes.lock().iter().filter(is_wanted).map(|process| process.record()).collect();
                Ok(json(200, json!({ "items": items })))
            }
            (method, ["processes", id, rest @ ..]) => {
                let is_it = |process: &&Arc<Process>| {
                    process.id == *id || (process.request["name"] == *id && !process.has_ended())
                };
                let process = vm.processes.lock().iter().find(is_it).cloned();
                let process = process.ok_or_else(|| error(404, "PROCESS_NOT_FOUND", "process not found"))?;
                match (method, rest) {
                    ("GET", []) => Ok(json(200, process.record())),
                    ("GET", ["logs"]) => self.logs(process, head),
                    ("GET", ["wait"]) => {
                        wait(&process, head, "timeoutMs").await;
                        let end = process.log.borrow().end.clone();
                        Ok(json(200, end.map_or(json!({ "reason": "timed_out" }), |(end, _)| end)))
                    }
                    ("POST", _) if process.has_ended() => Err(error(409, "PROCESS_TERMINAL", "the process has ended")),
                    ("POST", [action]) => act(&machine, &process, action, &body).await.map(|()| empty(204)),
                    _ => Err(not_found("no such route")),
                }
            }
            _ => Err(not_found("no such route")),
        }
    }

    async fn start(&self, vm: &Vm, machine: &Machine, request: Value, head: &Head) -> Answer {
        // A process's record keeps its command line, for whoever can reach the sandbox.
        self.world.log(format!("process {request}"));
        let argv = match (strings(&request["argv"]), request["shellCommand"].as_str()) {
            (argv, None) if !argv.is_empty() => argv,
            (argv, Some(line)) if argv.is_empty() => ["bash", "-c", line].map(String::from).into(),
            _ => return Err(bad_request("exactly one of argv and shellCommand is required")),
        };
        let has_name = |process: &Arc<Process>| process.request["name"] == request["name"] && !process.has_ended();
        if request["name"].is_string() && vm.processes.lock().iter().any(has_name) {
            return Err(error(409, "NAME_CONFLICT", "a running process has that name"));
        }
        let mut spawn = machine.command(argv);
        spawn.env.extend([&vm.request["env"], &request["env"]].into_iter().flat_map(pairs));
        spawn.cwd = request["cwd"].as_str().map_or(spawn.cwd, Into::into);
        spawn.terminal = (request["kind"] == "pty").then(|| size(&request["terminal"]));
        (spawn.has_stdin, spawn.own_session, spawn.piece) = (request["stdin"] == "open", true, 64 * 1024);
        let child = machine.spawn(spawn).await.map_err(|why| error(400, "PROCESS_START_FAILED", why.to_string()))?;
        let process = Process::watch(child, request, self.world.clone());
        vm.processes.lock().push(process.clone());
        if head.query("waitMs").is_some() {
            wait(&process, head, "waitMs").await;
        }
        let logs = head.query("logs").and_then(|encoding| process.page(0, encoding == "base64").ok());
        Ok(json(201, merged(process.record(), json!({ "logs": logs }))))
    }

    fn logs(&self, process: Arc<Process>, head: &Head) -> Answer {
        let after = head.header("last-event-id").map(String::from).or(head.query("cursor")).unwrap_or_default();
        let after = parse_cursor(&after).ok_or_else(|| error(400, "INVALID_CURSOR", "the cursor is not valid"))?;
        let is_base64 = head.query("encoding").as_deref() == Some("base64");
        if head.query("follow").as_deref() == Some("true") {
            let most = if self.world.has_quirk("short-streams") { 20 } else { usize::MAX };
            let events = process.follow(after, is_base64, self.world.has_quirk("late-frames"));
            return Ok(streamed("text/event-stream", events.take(most)));
        }
        process.page(after, is_base64).map(|page| json(200, page)).map_err(|first| {
            let details = json!({ "source": "DAYTONA_DAEMON", "firstAvailableCursor": first });
            detailed_error(409, "CURSOR_EXPIRED", "output was evicted", details)
        })
    }
}

async fn act(machine: &Machine, process: &Process, action: &str, body: &Value) -> Answer<()> {
    match action {
        "stdin" => {
            let text = body["data"].as_str().unwrap_or_default();
            let bytes = if body["encoding"] == "base64" { BASE64_STANDARD.decode(text) } else { Ok(text.into()) };
            let bytes = bytes.map_err(|why| bad_request(why.to_string()))?;
            let (mut stdin, closed) = (process.stdin.lock().await, || error(409, "STDIN_CLOSED", "stdin is closed"));
            stdin.as_mut().ok_or_else(closed)?.write_all(&bytes).await.map_err(|_| closed())?;
            if body["eof"] == true && process.terminal.is_none() {
                *stdin = None;
            }
        }
        "resize" => process.terminal.iter().for_each(|terminal| terminal.resize(size(body))),
        "signals" => {
            machine.signal(-process.pid, if body["signal"] == "SIGKILL" { Signal::KILL } else { Signal::TERM })
        }
        _ => return Err(not_found("no such route")),
    }
    Ok(())
}
