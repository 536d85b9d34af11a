//! The Connect protocol in its JSON form, as far as envd's process service needs it.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::{Buf, Bytes, BytesMut};
use sandfan_core::{Error, ErrorKind, Result};
use sandfan_http::{Dialect, Failure, Incoming, Refusal, Request, Service, Verdict};
use sandfan_process::Frame;
use serde::Deserialize;
use serde_json::Value;

pub(crate) const DIALECT: Dialect = Dialect::new("the E2B sandbox", judge);
const KEEPALIVE_SECONDS: u32 = 5;
/// A stream that misses this many keepalives is dead.
const MISSED: u32 = 4;
/// envd reads 32 KiB at a time.
const MAX_MESSAGE: usize = 4 * 1024 * 1024;
const END_OF_STREAM: u8 = 2;

/// The proxy's codes are numbers, and envd's own are words.
fn judge(refusal: &Refusal) -> Option<Verdict> {
    let says = |text| refusal.message.contains(text);
    Some(match (refusal.status, refusal.field("code")) {
        (502, _) if says("was not found") => Verdict::Final(ErrorKind::WorkspaceLost),
        (502, _) if says("port is not open") => Verdict::NotNow,
        (409, "") => Verdict::NotNow,
        (_, "internal" | "unknown") => Verdict::Final(ErrorKind::Other),
        _ => return None,
    })
}

fn call<'a>(envd: &'a Service, method: &str) -> Request<'a> {
    envd.post(&["process.Process", method]).header("connect-protocol-version", "1")
}

pub(crate) fn unary<'a>(envd: &'a Service, method: &str, message: &Value) -> Request<'a> {
    call(envd, method).json(message)
}

/// The events of one process.
pub(crate) struct Events {
    envd: Service,
    incoming: Incoming,
    unread: BytesMut,
}

pub(crate) enum Event {
    Started(u32),
    Frame(Frame),
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Message {
    event: WireEvent,
    error: Option<WireError>,
}

#[derive(Default, Deserialize)]
struct WireEvent {
    start: Option<Start>,
    data: Option<Data>,
    end: Option<End>,
}

#[derive(Deserialize)]
struct Start {
    pid: u32,
}

#[derive(Deserialize)]
struct Data {
    stdout: Option<String>,
    stderr: Option<String>,
    pty: Option<String>,
}

/// Zero values are left out, so success has no `exitCode`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct End {
    exit_code: i32,
    exited: bool,
    status: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireError {
    code: String,
    message: String,
}

impl Events {
    /// Starts a process. There is no `Connect-Timeout-Ms`, which would be a timer to kill it.
    pub(crate) async fn start(envd: &Service, message: &Value) -> Result<Self, Failure> {
        let json = message.to_string();
        let envelope = [&[0][..], &(json.len() as u32).to_be_bytes(), json.as_bytes()].concat();
        let request = call(envd, "Start").header("keepalive-ping-interval", &KEEPALIVE_SECONDS.to_string());
        let incoming = request.bytes("application/connect+json", envelope).open().await?;
        Ok(Self { envd: envd.clone(), incoming, unread: BytesMut::new() })
    }

    /// The next event, or `None` when the stream ends, whether or not the process has.
    pub(crate) async fn next(&mut self) -> Result<Option<Event>> {
        while let Some((flags, json)) = self.envelope().await? {
            let Message { event, error } = serde_json::from_slice(&json).map_err(|_| malformed())?;
            let frame = match (event, error) {
                (_, Some(WireError { code, message })) => {
                    let kind = if code == "invalid_argument" { ErrorKind::Other } else { ErrorKind::Transport };
                    let words = self.envd.quote(&format!("{code}: {message}"));
                    return Err(Error::new(kind, format!("the E2B sandbox ended a stream with {words}")));
                }
                _ if flags & END_OF_STREAM != 0 => continue,
                (WireEvent { start: Some(Start { pid }), .. }, _) => return Ok(Some(Event::Started(pid))),
                (WireEvent { data: Some(Data { stderr: Some(text), .. }), .. }, _) => Frame::Stderr(decode(&text)?),
                (WireEvent { data: Some(Data { stdout, pty, .. }), .. }, _) => {
                    Frame::Stdout(decode(&stdout.or(pty).unwrap_or_default())?)
                }
                (WireEvent { end: Some(end), .. }, _) => Frame::Exit(end.code()),
                _ => continue,
            };
            return Ok(Some(Event::Frame(frame)));
        }
        Ok(None)
    }

    async fn envelope(&mut self) -> Result<Option<(u8, Bytes)>> {
        loop {
            if let [flags, a, b, c, d, ..] = self.unread[..] {
                let length = u32::from_be_bytes([a, b, c, d]) as usize;
                if length > MAX_MESSAGE {
                    return Err(malformed());
                }
                if self.unread.len() >= 5 + length {
                    self.unread.advance(5);
                    return Ok(Some((flags, self.unread.split_to(length).freeze())));
                }
            }
            match self.incoming.next(Duration::from_secs(KEEPALIVE_SECONDS.into()) * MISSED).await? {
                Some(piece) => self.unread.extend_from_slice(&piece),
                None => return Ok(None),
            }
        }
    }
}

impl End {
    /// A signal comes by Go's name for it alone.
    fn code(&self) -> i32 {
        if self.exited { self.exit_code } else { sandfan_process::signal_exit_code(&self.status) }
    }
}

fn decode(text: &str) -> Result<Bytes> {
    BASE64_STANDARD.decode(text).map(Into::into).map_err(|_| malformed())
}

fn malformed() -> Error {
    Error::new(ErrorKind::Corrupt, "the E2B sandbox sent a malformed message")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_absent_code_is_zero_only_for_a_process_that_exited() {
        let code = |json| serde_json::from_str::<End>(json).unwrap().code();
        assert_eq!(code(r#"{"exited":true,"status":"exit status 0"}"#), 0);
        assert_eq!(code(r#"{"exitCode":3,"exited":true,"status":"exit status 3"}"#), 3);
        assert_eq!(code(r#"{"exitCode":-1,"status":"signal: terminated"}"#), 143);
        assert_eq!(code(r#"{"exitCode":-1,"status":"signal: killed"}"#), 137);
        assert_eq!(code("{}"), 137);
    }
}
