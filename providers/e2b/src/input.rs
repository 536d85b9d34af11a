//! A process's input. It holds variables and prompts, so it goes by `StreamInput`: envd logs every `SendInput` whole.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use sandfan_cloud::RemoteInput;
use sandfan_core::{Result, TerminalSize, async_trait};
use sandfan_http::Request;
use sandfan_process::Resize;
use serde_json::{Value, json};

use crate::connect::{RpcError, client_stream, unary};
use crate::machine::E2bMachine;
use crate::transport::{as_transient, wire_size};

/// A process that envd runs.
#[derive(Clone)]
pub(crate) struct Remote {
    pub(crate) machine: E2bMachine,
    pub(crate) pid: u32,
    pub(crate) is_terminal: bool,
}

/// Whether the process has ended, or has closed its stdin. After any other error it may still be waiting for input.
fn takes_no_more(error: &RpcError) -> bool {
    let says = |words| error.message.contains(words);
    match error.code.as_str() {
        "not_found" | "failed_precondition" => true,
        // Only the latest versions of envd have a code for it. The last words are those for a terminal.
        "internal" => ["closed", "broken pipe", "input/output error"].into_iter().any(says),
        "unknown" => says("error closing stdin"),
        _ => false,
    }
}

impl Remote {
    fn call(&self, method: &str, mut message: Value) -> Request<'_> {
        message["process"] = json!({ "pid": self.pid });
        unary(&self.machine.0.envd, method, &message)
    }
}

#[async_trait]
impl RemoteInput for Remote {
    /// One call for each piece, whose answer says that envd has written it. A write has no offset,
    /// so one that is in doubt is not made again.
    async fn write(&self, bytes: Bytes) -> Result<bool> {
        let field = if self.is_terminal { "pty" } else { "stdin" };
        let messages = [
            json!({ "start": { "process": { "pid": self.pid } } }),
            json!({ "data": { "input": { field: BASE64_STANDARD.encode(bytes) } } }),
        ];
        let envd = &self.machine.0.envd_for_input;
        let error = match client_stream(envd, "StreamInput", &messages).await {
            Ok(Ok(())) => return Ok(true),
            Ok(Err(refused)) if takes_no_more(&refused) => return Ok(false),
            Ok(Err(refused)) => refused.into_error(envd),
            Err(failure) => as_transient(failure),
        };
        Err(self.machine.diagnose(error).await)
    }

    async fn close(&self) -> Result<()> {
        if self.is_terminal {
            return Ok(());
        }
        match self.call("CloseStdin", json!({})).repeatable().send_if_there().await {
            Err(failure) if !RpcError::of(&failure).is_some_and(|error| takes_no_more(&error)) => {
                Err(as_transient(failure))
            }
            _ => Ok(()),
        }
    }
}

#[async_trait]
impl Resize for Remote {
    async fn resize(&self, size: TerminalSize) -> Result<()> {
        let update = self.call("Update", json!({ "pty": wire_size(size) }));
        update.repeatable().send_if_there().await.map(drop).map_err(as_transient)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_error_about_the_processs_end_of_the_pipe_ends_its_input() {
        let ends = |code: &str, message: &str| takes_no_more(&RpcError { code: code.into(), message: message.into() });
        assert!(ends("failed_precondition", "error closing stdin: close |1: file already closed"));
        assert!(ends("unknown", "error closing stdin: close |1: file already closed"));
        assert!(ends("internal", "error writing to tty: write /dev/ptmx: input/output error"));
        assert!(!ends("internal", "error writing to stdin: cannot allocate memory"));
        assert!(!ends("unknown", "error streaming input: read tcp: broken pipe"));
    }
}
