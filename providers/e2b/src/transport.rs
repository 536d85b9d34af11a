//! A shell in a sandbox, through envd.

use std::path::{Path, PathBuf};
use std::time::Duration;

use sandfan_cloud::{channel_of_calls, input_path};
use sandfan_core::{Error, ErrorKind, Payload, Result, TerminalSize, async_trait, random_token};
use sandfan_http::Failure;
use sandfan_process::{BOOT, Channel, Frame, Quirks, Transport};
use serde_json::{Value, json};

use crate::connect::{Event, Events, unary};
use crate::input::Remote;
use crate::machine::E2bMachine;

/// The first envd that can close a process's stdin.
const OLDEST_ENVD: [u32; 3] = [0, 5, 2];
const START_TRIES: u32 = 6;

pub(crate) fn wire_size(size: TerminalSize) -> Value {
    json!({ "size": { "cols": size.columns, "rows": size.rows } })
}

/// The proxy says the same of a sandbox that is paused and of one that has gone.
fn is_away(error: &Error) -> bool {
    error.kind() == ErrorKind::WorkspaceLost
}

impl E2bMachine {
    /// A shell does nothing until it has input, so a try that is in doubt is made again. A terminal's
    /// script runs at once, so it is not. envd logs `message`, which must hold no secret.
    pub(crate) async fn start_process(&self, mut message: Value) -> Result<(u32, Events)> {
        if self.envd_is_before(OLDEST_ENVD) {
            let message = "the template is too old: build it again, which gives it envd 0.5.2 or later";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let mut tries = 0;
        loop {
            tries += 1;
            let tag = format!("sandfan-{}", random_token(8));
            message["tag"] = tag.as_str().into();
            let Failure { error, in_doubt, .. } = match self.try_start(&message).await {
                Ok(started) => return Ok(started),
                Err(failure) => failure,
            };
            if is_away(&error) {
                self.wake().await?;
            } else if in_doubt && error.is_retryable() && message.get("pty").is_none() {
                tokio::spawn(self.clone().kill_stray(tag));
            } else {
                return Err(error);
            }
            if tries == START_TRIES {
                let message = "the sandbox runs, but does not answer";
                return Err(Error::new(ErrorKind::Transport, message).with_source(error));
            }
            tokio::time::sleep(Duration::from_millis(20) * (tries - 1).pow(3)).await;
        }
    }

    async fn start(&self, argv: &[&str], terminal: Option<TerminalSize>) -> Result<(Channel, Remote)> {
        let mut message = json!({ "process": { "cmd": argv[0], "args": argv[1..], "cwd": "/" }, "stdin": true });
        if let Some(path) = self.login_path().await? {
            message["process"]["envs"] = json!({ "PATH": path });
        }
        if let Some(size) = terminal {
            message["pty"] = wire_size(size);
        }
        let (pid, events) = self.start_process(message).await?;
        let next = async |(mut events, machine, has_ended): (Events, Self, bool)| match events.next().await {
            Ok(Some(Event::Frame(frame))) => {
                let has_ended = has_ended || matches!(frame, Frame::Exit(_));
                Ok(Some((frame, (events, machine, has_ended))))
            }
            _ if has_ended => Ok(None),
            other => Err(Box::pin(machine.diagnose(other.err().unwrap_or_else(cut_short))).await),
        };
        let remote = Remote { machine: self.clone(), pid, is_terminal: terminal.is_some() };
        Ok((channel_of_calls(remote.clone(), futures::stream::try_unfold((events, self.clone(), false), next)), remote))
    }

    async fn try_start(&self, message: &Value) -> Result<(u32, Events), Failure> {
        let mut events = Events::start(&self.0.envd, message).await?;
        match events.next().await {
            Ok(Some(Event::Started(pid))) => Ok((pid, events)),
            other => Err(Failure::in_doubt(other.err().unwrap_or_else(cut_short))),
        }
    }

    /// Ends the shell of a start whose answer was lost. envd's own lookup by tag fails at random.
    async fn kill_stray(self, tag: String) -> Result<()> {
        let listing: Value = unary(&self.0.envd, "List", &json!({})).repeatable().send().await?.json()?;
        for process in listing["processes"].as_array().into_iter().flatten().filter(|process| process["tag"] == *tag) {
            self.kill(process["pid"].clone()).await?;
        }
        Ok(())
    }

    pub(crate) async fn kill(&self, pid: Value) -> Result<()> {
        let kill = json!({ "process": { "pid": pid }, "signal": "SIGNAL_SIGKILL" });
        unary(&self.0.envd, "SendSignal", &kill).repeatable().send_if_there().await.map(drop).map_err(as_transient)
    }
}

pub(crate) fn cut_short() -> Error {
    Error::new(ErrorKind::Transport, "the E2B sandbox ended a stream before the command's exit status")
}

#[async_trait]
impl Transport for E2bMachine {
    async fn open(&self) -> Result<Channel> {
        let (channel, _) = self.start(&["/bin/sh", "-c", BOOT], None).await?;
        Ok(channel)
    }

    async fn open_terminal(&self, script: &Path, size: TerminalSize) -> Result<Channel> {
        let (channel, remote) = self.start(&["/bin/sh", &script.to_string_lossy()], Some(size)).await?;
        Ok(channel.with_resize(remote))
    }

    /// envd makes the folder, and gives the file to the sandbox's user.
    async fn store(&self, input: &Payload) -> Result<Option<PathBuf>> {
        let path = input_path(&self.0.layout);
        let upload = || {
            let request = self.0.envd.post(&["files"]).query("path", path.to_string_lossy());
            request.form_file(input).repeatable().send()
        };
        if let Err(failure) = upload().await {
            if !is_away(&failure.error) {
                return Err(failure.error);
            }
            self.wake().await?;
            upload().await.map_err(as_transient)?;
        }
        Ok(Some(path))
    }

    fn quirks(&self) -> Quirks {
        let mut quirks = Quirks::default();
        quirks.own_kernel = true;
        quirks
    }
}

/// Reports a sandbox that is paused or gone as a failure that may pass. The next start finds out which it is.
pub(crate) fn as_transient(failure: Failure) -> Error {
    if is_away(&failure.error) { Error::new(ErrorKind::Transport, failure.error.message()) } else { failure.error }
}
