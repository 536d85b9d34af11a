//! A process's record and its log. The log never makes the process wait: its oldest frames are dropped.

use std::collections::VecDeque;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use futures::{Stream, StreamExt};
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::net::unix::pipe::Sender;
use tokio::sync::watch;

use crate::call::merged;
use crate::machine::{Child, Pipe, Terminal};
use crate::world::{World, random_id};

const PER_PROCESS: usize = 8 * 1024 * 1024;
const PER_SANDBOX: usize = 256 * 1024 * 1024;
const KEPT_AFTER_EXIT: Duration = Duration::from_secs(600);
/// After an exit, the log does not wait longer than this for children that hold the pipes.
const LAST_OUTPUT: Duration = Duration::from_millis(200);

pub(super) struct Process {
    pub(super) id: String,
    pub(super) pid: i32,
    pub(super) request: Value,
    pub(super) stdin: tokio::sync::Mutex<Option<Sender>>,
    pub(super) terminal: Option<Terminal>,
    created: Timestamp,
    pub(super) log: watch::Sender<Log>,
}

#[derive(Default)]
pub(super) struct Log {
    frames: VecDeque<(&'static str, Bytes)>,
    /// How many frames have been dropped. A frame's cursor is its number, from 1.
    dropped: usize,
    size: usize,
    /// The record's fields that say how the process ended, and when it did.
    pub(super) end: Option<(Value, Timestamp)>,
}

impl Log {
    fn shrink_to(&mut self, limit: usize) {
        while self.size > limit {
            self.size -= self.frames.pop_front().map_or(self.size, |(_, bytes)| bytes.len());
            self.dropped += 1;
        }
    }

    fn last(&self) -> usize {
        self.dropped + self.frames.len()
    }

    fn frame(&self, number: usize, is_base64: bool) -> Value {
        let (channel, bytes) = &self.frames[number - self.dropped - 1];
        let data = if is_base64 { BASE64_STANDARD.encode(bytes) } else { String::from_utf8_lossy(bytes).into() };
        json!({ "channel": channel, "cursor": cursor(number), "data": data, "timestamp": Timestamp::now().as_millisecond() })
    }
}

fn cursor(number: usize) -> String {
    format!("c{number:x}")
}

pub(super) fn parse_cursor(text: &str) -> Option<usize> {
    if matches!(text, "" | "start") { Some(0) } else { usize::from_str_radix(text.strip_prefix('c')?, 16).ok() }
}

/// Drops the records that are due, and the oldest output past the sandbox's share.
pub(super) fn expire(processes: &mut Vec<Arc<Process>>, now: Timestamp) {
    processes.retain(|process| match (&process.log.borrow().end, process.keep_logs()) {
        (Some(_), "none") => false,
        (Some((_, ended)), "on_exit_ttl") => *ended + KEPT_AFTER_EXIT > now,
        _ => true,
    });
    let mut room = PER_SANDBOX;
    for process in processes.iter().rev() {
        if process.log.borrow().size > room {
            process.log.send_modify(|log| log.shrink_to(room));
        }
        room = room.saturating_sub(process.log.borrow().size);
    }
}

impl Process {
    pub(super) fn watch(child: Child, request: Value, world: Arc<World>) -> Arc<Self> {
        let Child { pid, stdin, mut output, terminal, mut exit } = child;
        let (id, log) = (format!("prc_{}", random_id(20)), watch::Sender::default());
        let process = Arc::new(Self { id, pid, request, stdin: stdin.into(), terminal, created: world.now(), log });
        let watched = process.clone();
        tokio::spawn(async move {
            let mut pump = std::pin::pin!(async {
                while let Some((pipe, bytes)) = output.next().await {
                    let stdout = if watched.terminal.is_some() { "pty" } else { "stdout" };
                    watched.append(if pipe == Pipe::Stderr { "stderr" } else { stdout }, bytes);
                }
            });
            let (status, is_drained) = tokio::select! {
                () = &mut pump => (exit.await, true),
                status = &mut exit => (status, tokio::time::timeout(LAST_OUTPUT, &mut pump).await.is_ok()),
            };
            let signals = [(1, "SIGHUP"), (2, "SIGINT"), (13, "SIGPIPE"), (15, "SIGTERM")];
            let signal =
                signals.iter().find(|(number, _)| status.signal() == Some(*number)).map_or("SIGKILL", |(_, name)| name);
            let end = match status.code() {
                Some(code) => json!({ "reason": "exited", "exitCode": code }),
                None => json!({ "reason": "signaled", "signal": signal }),
            };
            watched.log.send_modify(|log| _ = log.end.get_or_insert((end, world.now())));
            if !is_drained {
                pump.await;
            }
            watched.stdin.lock().await.take();
        });
        process
    }

    fn append(&self, channel: &'static str, bytes: Bytes) {
        self.log.send_modify(|log| {
            if log.end.is_none() {
                log.size += bytes.len();
                // A copy, since the piece may be a small part of a large buffer.
                log.frames.push_back((channel, Bytes::copy_from_slice(&bytes)));
                log.shrink_to(PER_PROCESS);
            }
        });
    }

    pub(super) fn lose(&self) {
        self.log.send_modify(|log| log.end = Some((json!({ "reason": "lost" }), Timestamp::now())));
    }

    pub(super) fn has_ended(&self) -> bool {
        self.log.borrow().end.is_some()
    }

    fn keep_logs(&self) -> &str {
        let default = if self.request["name"].is_null() { "on_exit_ttl" } else { "until_cleanup" };
        self.request["keepLogs"].as_str().unwrap_or(default)
    }

    pub(super) fn record(&self) -> Value {
        let (log, request) = (self.log.borrow(), &self.request);
        let record = json!({
            "id": self.id, "pid": self.pid, "kind": request["kind"].as_str().unwrap_or("exec"), "name": request["name"],
            "state": if log.end.is_some() { "terminal" } else { "running" }, "cwd": request["cwd"].as_str().unwrap_or("/root"),
            "stdin": request["stdin"].as_str().unwrap_or("closed"), "keepLogs": self.keep_logs(), "createdAt": self.created,
            "truncatedHead": log.dropped > 0,
        });
        merged(record, log.end.as_ref().map_or(Value::Null, |(end, _)| end.clone()))
    }

    /// The frames after `after`, or else the cursor of the first that is left.
    pub(super) fn page(&self, after: usize, is_base64: bool) -> Result<Value, String> {
        let log = self.log.borrow();
        if after < log.dropped {
            return Err(cursor(log.dropped));
        }
        let last = log.last().min(after.saturating_add(1000));
        let frames: Value = (after.min(last) + 1..=last).map(|number| log.frame(number, is_base64)).collect();
        let is_all = log.end.is_some() && last == log.last();
        Ok(json!({ "frames": frames, "nextCursor": cursor(last), "truncatedHead": log.dropped > 0, "eof": is_all }))
    }

    /// Server-sent events from after `after`. With `is_state_early`, frames may follow the `state`.
    pub(super) fn follow(
        self: Arc<Self>,
        after: usize,
        is_base64: bool,
        is_state_early: bool,
    ) -> impl Stream<Item = io::Result<Bytes>> {
        let next = move |state: Option<(Arc<Self>, usize, bool)>| async move {
            let (process, after, has_told) = state?;
            process.log.subscribe().wait_for(|log| log.last() > after || log.end.is_some()).await.ok()?;
            let record = (!has_told && process.has_ended()).then(|| process.record());
            let log = process.log.borrow();
            let eviction = || json!({ "message": "output was evicted", "firstAvailableCursor": cursor(log.dropped) });
            let (name, data, after) = match record {
                _ if after < log.dropped => ("warning", eviction(), log.dropped),
                Some(record) if is_state_early || after >= log.last() => ("state", record, after),
                _ if after < log.last() => ("log", log.frame(after + 1, is_base64), after + 1),
                _ => ("eof", json!({}), after),
            };
            drop(log);
            let data = merged(data, json!({ "cursor": cursor(after) }));
            let event = format!("id: {}\nevent: {name}\ndata: {data}\n\n", cursor(after));
            Some((Ok(event.into()), (name != "eof").then_some((process, after, has_told || name == "state"))))
        };
        futures::stream::unfold(Some((self, after, false)), next)
    }
}
