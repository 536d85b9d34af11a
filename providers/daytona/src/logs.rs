//! A process's output, as server-sent events, over as many connections as it takes.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::BytesMut;
use sandfan_core::{Error, ErrorKind, Result};
use sandfan_http::Incoming;
use sandfan_process::Frame;
use serde::Deserialize;

use crate::api::code;
use crate::machine::DaytonaMachine;

/// The stream may have no heartbeat, so silence only makes us connect again, ever less often.
const MIN_SILENCE: Duration = Duration::from_secs(5);
const MAX_SILENCE: Duration = Duration::from_secs(60);
/// How many connections in a row may end with nothing new.
const MAX_FRUITLESS: u32 = 10;
/// A frame holds 64 KiB at most.
const MAX_LINE: usize = 1024 * 1024;

pub(crate) struct Logs {
    machine: DaytonaMachine,
    process: String,
    connection: Option<(Incoming, Parser)>,
    cursor: Option<String>,
    silence: Duration,
    fruitless: u32,
    /// How the process ended. Output may still follow that news.
    end: Option<Event>,
    is_over: bool,
}

/// The fields of any event, and of a process's record.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Event {
    cursor: Option<String>,
    channel: String,
    data: String,
    reason: Option<String>,
    exit_code: Option<i32>,
    signal: Option<String>,
}

fn dropped() -> Error {
    Error::new(ErrorKind::Transport, "Daytona dropped some of the command's output before it was read")
}

fn malformed() -> Error {
    Error::new(ErrorKind::Corrupt, "Daytona sent a malformed log event")
}

impl Logs {
    pub(crate) fn new(machine: DaytonaMachine, process: String) -> Self {
        let silence = MIN_SILENCE;
        Self { machine, process, connection: None, cursor: None, silence, fruitless: 0, end: None, is_over: false }
    }

    /// The next frame. The last is the exit. Only `eof` ends the output, never a closed stream.
    pub(crate) async fn next(&mut self) -> Result<Option<Frame>> {
        while !self.is_over {
            let (name, json) = self.event().await?;
            let parse = || serde_json::from_slice::<Event>(&json).map_err(|_| malformed());
            match name.as_str() {
                "log" => {
                    let Event { cursor, channel, data, .. } = parse()?;
                    self.cursor = Some(cursor.ok_or_else(malformed)?);
                    self.silence = MIN_SILENCE;
                    self.fruitless = 0;
                    let bytes = BASE64_STANDARD.decode(data).map_err(|_| malformed())?.into();
                    match channel.as_str() {
                        "stdout" | "pty" => return Ok(Some(Frame::Stdout(bytes))),
                        "stderr" => return Ok(Some(Frame::Stderr(bytes))),
                        _ => {}
                    }
                }
                "state" => self.end = Some(parse()?),
                "warning" => return Err(dropped()),
                "eof" => {
                    self.is_over = true;
                    // Reading to the end lets the connection be used again.
                    if let Some((mut incoming, _)) = self.connection.take() {
                        incoming.next(Duration::from_millis(100)).await.ok();
                    }
                    return self.exit().await.map(|code| Some(Frame::Exit(code)));
                }
                _ => {}
            }
        }
        Ok(None)
    }

    async fn event(&mut self) -> Result<(String, Vec<u8>)> {
        loop {
            let (incoming, parser) = match &mut self.connection {
                Some(connection) => connection,
                None => {
                    let incoming = self.connect().await?;
                    self.connection.insert((incoming, Parser::default()))
                }
            };
            if let Some(event) = parser.next()? {
                return Ok(event);
            }
            match tokio::time::timeout(self.silence, incoming.next(MAX_SILENCE * 2)).await {
                Ok(Ok(Some(piece))) => {
                    parser.unread.extend_from_slice(&piece);
                    continue;
                }
                Ok(_) if self.fruitless == MAX_FRUITLESS => {
                    return Err(Error::new(ErrorKind::Transport, "Daytona's log stream keeps ending early"));
                }
                Ok(_) => {
                    tokio::time::sleep(Duration::from_millis(20) * self.fruitless.pow(2)).await;
                    self.fruitless += 1;
                }
                Err(_) => (self.silence, self.fruitless) = ((self.silence * 2).min(MAX_SILENCE), 0),
            }
            self.connection = None;
        }
    }

    async fn connect(&self) -> Result<Incoming> {
        let follow = self.machine.toolbox(|toolbox| async move {
            let logs =
                toolbox.get(&["processes", &self.process, "logs"]).query("follow", "true").query("encoding", "base64");
            logs.query_if("cursor", self.cursor.as_ref()).header("accept", "text/event-stream").open().await
        });
        match follow.await {
            Ok(incoming) => Ok(incoming),
            Err(failure) if matches!(code(&failure), "CURSOR_EXPIRED" | "PROCESS_NOT_FOUND") => Err(dropped()),
            Err(failure) => Err(self.machine.diagnose(failure).await),
        }
    }

    async fn exit(&mut self) -> Result<i32> {
        let path = &["processes", &self.process];
        let Event { reason, exit_code, signal, .. } = match self.end.take() {
            Some(end) => end,
            None => self.machine.toolbox(|toolbox| async move { toolbox.get(path).send().await }).await?.json()?,
        };
        let no_status = "the command ended with no exit status, as when its sandbox restarts";
        match (reason.as_deref(), exit_code) {
            (Some("exited"), Some(code)) => Ok(code),
            (Some("signaled" | "timed_out"), _) => Ok(sandfan_process::signal_exit_code(&signal.unwrap_or_default())),
            _ => Err(Error::new(ErrorKind::Transport, no_status)),
        }
    }
}

/// Cuts a stream into events, each a name and its data.
#[derive(Default)]
struct Parser {
    unread: BytesMut,
    name: String,
    data: Vec<u8>,
}

impl Parser {
    fn next(&mut self) -> Result<Option<(String, Vec<u8>)>> {
        while let Some(end) = memchr::memchr(b'\n', &self.unread) {
            match self.unread.split_to(end + 1).trim_ascii_end() {
                [] if !self.data.is_empty() => {
                    return Ok(Some((std::mem::take(&mut self.name), std::mem::take(&mut self.data))));
                }
                [] => self.name.clear(),
                line => match line.split_at_checked(memchr::memchr(b':', line).map_or(0, |colon| colon + 1)) {
                    Some((b"data:", data)) => self.data.extend_from_slice(data),
                    Some((b"event:", name)) => self.name = String::from_utf8_lossy(name).trim().into(),
                    _ => {}
                },
            }
        }
        if self.unread.len() + self.data.len() > MAX_LINE { Err(malformed()) } else { Ok(None) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_survive_any_cutting_and_a_torn_one_is_not_delivered() {
        let stream =
            b": ping\n\nid: 1\r\nevent: log\r\ndata: {\r\ndata:}\r\n\r\nevent:eof\ndata: {}\n\nevent: log\ndata: {}\n";
        for size in 1..stream.len() {
            let (mut parser, mut events) = (Parser::default(), Vec::new());
            for piece in stream.chunks(size) {
                parser.unread.extend_from_slice(piece);
                events.extend(std::iter::from_fn(|| parser.next().unwrap()));
            }
            assert_eq!(events, [("log".to_owned(), b" {}".to_vec()), ("eof".to_owned(), b" {}".to_vec())]);
        }
    }
}
