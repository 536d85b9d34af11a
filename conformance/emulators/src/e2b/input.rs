//! Writing to a process, and closing its stdin.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use super::connect::{self, Failed, STREAM};
use super::process::{Process, select};
use super::{E2b, Vm, proxy_error};
use crate::call::{Answer, Call, messages, reply};

/// What makes the proxy of the quirk `dropped-input-reply` lose its connection to envd.
const POISON: &[u8] = b"drop the reply";

impl E2b {
    /// `StreamInput`. Its messages are not logged, and its end does not close stdin.
    pub(super) async fn stream_input(&self, vm: &Vm, call: Call) -> Answer {
        let mut messages = messages(call.body);
        let mut process = None;
        while let Some(message) = connect::next(&mut messages).await.map_err(Failed::in_stream)? {
            if let Some(start) = message.get("start") {
                process = Some(select(vm, start).map_err(Failed::in_stream)?);
            } else if let Some((data, process)) = message.get("data").zip(process.as_ref()) {
                let written = write(process, &data["input"]).await.map_err(Failed::in_stream)?;
                self.pass_reply_on(vm, &written)?;
            } else if message.get("keepalive").is_none() {
                return Err(Failed::new("unimplemented", "invalid event type").in_stream());
            }
        }
        Ok(reply(200, STREAM, [connect::message(&json!({})), connect::end()].concat()))
    }

    /// The proxy has the same words for a connection that broke as for one that was refused.
    pub(super) fn pass_reply_on(&self, vm: &Vm, written: &[u8]) -> Answer<()> {
        if written.starts_with(POISON) && self.world.has_quirk("dropped-input-reply") {
            Err(proxy_error(&vm.id, 502, "The sandbox is running but port is not open"))
        } else {
            Ok(())
        }
    }
}

/// Waits while the pipe is full, and returns what was written.
pub(super) async fn write(process: &Process, input: &Value) -> Result<Vec<u8>, Failed> {
    let refuse = |why: &str| Failed::new("failed_precondition", format!("error writing to stdin: {why}"));
    let field = if process.terminal.is_some() { "pty" } else { "stdin" };
    let text = input[field].as_str().ok_or_else(|| refuse(&format!("input should be written to the {field}")))?;
    let bytes = BASE64_STANDARD.decode(text).map_err(|why| Failed::new("invalid_argument", why.to_string()))?;
    let mut stdin = process.stdin.lock().await;
    let stdin = stdin.as_mut().ok_or_else(|| refuse("stdin not enabled or closed"))?;
    stdin.write_all(&bytes).await.map_err(|_| refuse("write |1: broken pipe"))?;
    Ok(bytes)
}

pub(super) async fn close_stdin(process: &Process) -> Result<(), Failed> {
    if process.terminal.is_some() {
        return Err(Failed::new("failed_precondition", "error closing stdin: cannot close stdin for PTY process"));
    }
    process.stdin.lock().await.take();
    Ok(())
}
