//! A shell in a sandbox, through the toolbox's processes.

use std::path::{Path, PathBuf};
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use futures::Stream;
use sandfan_cloud::{Machine, Relay, RemoteInput, channel_of_calls, input_path, read_ahead};
use sandfan_core::{Error, ErrorKind, Payload, Result, TerminalSize, async_trait, random_token};
use sandfan_http::{Failure, Response};
use sandfan_process::{Channel, Frame, Quirks, Resize, Transport};
use serde_json::{Value, json};

use crate::api::code;
use crate::logs::Logs;
use crate::machine::{DaytonaMachine, is_away};

const START_TRIES: u32 = 8;
/// Daytona states no limit for one write to stdin.
const MAX_WRITE: usize = 64 * 1024;

#[derive(Clone)]
struct Remote {
    machine: DaytonaMachine,
    process: String,
    /// Daytona keeps only the last 8 MiB of a process's output. A terminal has no relay.
    relay: Option<Relay>,
}

impl DaytonaMachine {
    async fn post(&self, path: &[&str], body: &Value, is_repeatable: bool) -> Result<Response, Failure> {
        self.toolbox(|toolbox| async move {
            let request = toolbox.post(path).json(body);
            if is_repeatable { request.repeatable().send().await } else { request.deadline(None).send().await }
        })
        .await
    }

    /// Starts a process once. After a lost answer it is looked for by its name, which finds ended ones too.
    async fn start(&self, mut body: Value) -> Result<String> {
        let name = &format!("sandfan-{}", random_token(8));
        (body["name"], body["cwd"], body["keepLogs"]) = (json!(name), json!("/"), json!("on_exit_ttl"));
        let (body, mut tries) = (&body, 0);
        loop {
            tries += 1;
            let start = self.toolbox(|toolbox| async move { toolbox.post(&["processes"]).json(body).send().await });
            let failure = match start.await {
                Ok(answer) => {
                    return id_of(&answer.json()?).ok_or_else(|| Error::new(ErrorKind::Corrupt, "a process has no id"));
                }
                Err(failure) => failure,
            };
            if tries == START_TRIES {
                return Err(self.diagnose(failure).await);
            } else if is_away(&failure) {
                self.wake().await?;
            } else if failure.in_doubt || code(&failure) == "NAME_CONFLICT" {
                tokio::time::sleep(Duration::from_millis(20) * tries.pow(2)).await;
                let list =
                    self.toolbox(|toolbox| async move { toolbox.get(&["processes"]).query("name", name).send().await });
                let listed: Value = match list.await {
                    Ok(answer) => answer.json()?,
                    Err(failure) if is_away(&failure) => Value::Null,
                    Err(failure) => return Err(self.diagnose(failure).await),
                };
                let first = &listed["items"][0];
                if first["name"] == **name
                    && let Some(id) = id_of(first)
                {
                    return Ok(id);
                }
            } else {
                return Err(self.diagnose(failure).await);
            }
        }
    }
}

fn id_of(record: &Value) -> Option<String> {
    record["id"].as_str().map(Into::into)
}

#[async_trait]
impl Transport for DaytonaMachine {
    async fn open(&self) -> Result<Channel> {
        let relay = Relay::new(&self.layout());
        let process = self.start(json!({ "kind": "exec", "argv": relay.command(), "stdin": "open" })).await?;
        let remote = Remote { machine: self.clone(), process, relay: Some(relay.clone()) };
        let frames = remote.frames();
        let reporter = remote.clone();
        Ok(channel_of_calls(remote, relay.meter(frames, move |argv| reporter.clone().run(argv))))
    }

    async fn open_terminal(&self, script: &Path, size: TerminalSize) -> Result<Channel> {
        let body = json!({ "kind": "pty", "argv": ["/bin/sh", script], "stdin": "open", "terminal": wire_size(size) });
        let remote = Remote { machine: self.clone(), process: self.start(body).await?, relay: None };
        Ok(channel_of_calls(remote.clone(), read_ahead(remote.frames(), std::future::pending())).with_resize(remote))
    }

    async fn store(&self, input: &Payload) -> Result<Option<PathBuf>> {
        let path = input_path(&self.layout());
        let text = &path.to_string_lossy();
        let upload = || {
            self.toolbox(|toolbox| async move {
                toolbox.post(&["files", "upload"]).query("path", text).form_file(input).repeatable().send().await
            })
        };
        let mut uploaded = upload().await;
        if uploaded.as_ref().is_err_and(is_away) {
            self.wake().await?;
            uploaded = upload().await;
        }
        match uploaded {
            Ok(_) => Ok(Some(path)),
            Err(failure) => Err(self.diagnose(failure).await),
        }
    }

    fn quirks(&self) -> Quirks {
        let mut quirks = Quirks::default();
        quirks.own_kernel = true;
        quirks
    }
}

fn wire_size(size: TerminalSize) -> Value {
    json!({ "cols": size.columns, "rows": size.rows })
}

impl Remote {
    fn frames(&self) -> impl Stream<Item = Result<Frame>> + Send + use<> {
        let logs = Logs::new(self.machine.clone(), self.process.clone());
        futures::stream::try_unfold(logs, |mut logs| async move { Ok(logs.next().await?.map(|frame| (frame, logs))) })
    }

    /// Starts another command, whose output is of no interest.
    async fn run(self, argv: Vec<String>) -> Result<()> {
        let body = json!({ "kind": "exec", "argv": argv, "cwd": "/", "stdin": "closed", "keepLogs": "none" });
        self.was_accepted(self.machine.post(&["processes"], &body, true).await).await.map(drop)
    }

    /// Says whether the process took the call, or no longer can.
    async fn was_accepted(&self, answer: Result<Response, Failure>) -> Result<bool> {
        match answer {
            Ok(_) => Ok(true),
            Err(failure) if code(&failure).starts_with("STDIN_") || code(&failure).starts_with("PROCESS_") => Ok(false),
            Err(failure) => Err(self.machine.diagnose(failure).await),
        }
    }

    async fn call(&self, name: &str, body: Value, is_repeatable: bool) -> Result<bool> {
        self.was_accepted(self.machine.post(&["processes", &self.process, name], &body, is_repeatable).await).await
    }
}

#[async_trait]
impl RemoteInput for Remote {
    /// A write has no offset, so one whose answer was lost cannot be made again.
    async fn write(&self, piece: Bytes) -> Result<bool> {
        for part in piece.chunks(MAX_WRITE) {
            let body = json!({ "data": BASE64_STANDARD.encode(part), "encoding": "base64" });
            if !self.call("stdin", body, false).await? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    async fn close(&self) -> Result<()> {
        match self.relay {
            Some(_) => self.call("stdin", json!({ "data": "", "eof": true }), true).await.map(drop),
            None => Ok(()),
        }
    }

    /// It sends no signal, since Daytona's reach every descendant, also those that should live on.
    async fn leave(&self, has_ended: bool) -> Result<()> {
        match &self.relay {
            Some(relay) if !has_ended => tokio::try_join!(self.close(), self.clone().run(relay.release())).map(drop),
            _ => Ok(()),
        }
    }
}

#[async_trait]
impl Resize for Remote {
    async fn resize(&self, size: TerminalSize) -> Result<()> {
        self.call("resize", wire_size(size), true).await.map(drop)
    }
}
