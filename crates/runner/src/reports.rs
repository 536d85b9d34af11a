//! Brings what a task passes to `sandfan-report` to the host, as it comes.
//!
//! Reports are numbered files in the workspace, so a relay that is cut off costs none of them. The
//! relay is not a job, since it must not keep a workspace busy after its runner has gone.

use std::convert::Infallible;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::time::Duration;

use futures::TryStreamExt;
use sandfan_agents::Lines;
use sandfan_core::text::one_line;
use sandfan_core::{
    AnyWorkspace, Chunk, Command, Error, ProcessHandle, ProcessInput, ProcessOutput, Result, Workspace,
};
use serde_json::Value;

use crate::attempt::Attempt;
use crate::briefing::shell_word;
use crate::event::now;
use crate::{Event, Report};

const MAX_LINE: usize = 600 * 1024;
/// How many bytes of one task's reports are kept, counting each as no less than `MIN_SIZE`.
const MAX_TOTAL: usize = 32 * 1024 * 1024;
const MIN_SIZE: usize = 256;
const RECONNECT: Duration = Duration::from_secs(2);
const PATIENCE: Duration = Duration::from_secs(30);

/// Where our own programs go, and an agent that we install.
pub(crate) fn prefix(workspace: &AnyWorkspace) -> PathBuf {
    workspace.files().scratch().join("tools")
}

pub(crate) fn program(workspace: &AnyWorkspace) -> PathBuf {
    prefix(workspace).join("bin/sandfan-report")
}

/// The ways in which an agent is told to call it.
pub(crate) fn names(workspace: &AnyWorkspace) -> [String; 2] {
    ["sandfan-report".into(), shell_word(&program(workspace))]
}

struct Link {
    input: Option<ProcessInput>,
    output: ProcessOutput,
    handle: ProcessHandle,
    lines: Lines,
    is_greeted: bool,
    complaint: String,
}

pub(crate) struct Relay<'a> {
    attempt: &'a Attempt,
    workspace: &'a AnyWorkspace,
    link: Option<Link>,
    /// The workspace's own `PATH`.
    pub(crate) path: OsString,
    next: u64,
    kept: usize,
}

impl<'a> Relay<'a> {
    /// Returns once `sandfan-report` can be called.
    pub(crate) async fn open(attempt: &'a Attempt, workspace: &'a AnyWorkspace) -> Result<Self> {
        let mut relay = Self { attempt, workspace, link: None, path: OsString::new(), next: 1, kept: 0 };
        let mut failures = 0;
        while !relay.link.as_ref().is_some_and(|link| link.is_greeted) {
            match relay.read().await {
                Err(error) if failures == 8 || !error.is_retryable() => return Err(error),
                Err(_) => failures += 1,
                Ok(true) => {}
                Ok(false) => return Err(Error::other("cannot set up `sandfan-report`")),
            }
        }
        Ok(relay)
    }

    /// Passes reports on until this is dropped.
    pub(crate) async fn listen(&mut self) -> Infallible {
        loop {
            if !matches!(self.read().await, Ok(true)) {
                tokio::time::sleep(RECONNECT).await;
            }
        }
    }

    /// Passes on those that are left, and ends the relay.
    pub(crate) async fn finish(mut self) {
        let attempt = self.attempt;
        let drain = async {
            let mut failures = 0;
            loop {
                self.connect().await?.input = None;
                match self.read().await {
                    Ok(true) => {}
                    Ok(false) => return Ok(()),
                    Err(error) if failures == 4 || error.kind().is_gone() => return Err(error),
                    Err(_) => failures += 1,
                }
            }
        };
        let drained = async { tokio::time::timeout(PATIENCE, drain).await.unwrap_or(Err(Error::other("no answer"))) };
        match attempt.shared.hurry.unless(drained).await {
            Err(error) if !error.kind().is_gone() && !attempt.cancel.is_cancelled() => {
                attempt.notice(format!("its last reports may be missing: {error:#}"));
            }
            _ => {}
        }
    }

    async fn connect(&mut self) -> Result<&mut Link> {
        let link = match self.link.take() {
            Some(link) => link,
            None => {
                let relay = Command::shell(include_str!("sh/relay.sh")).arg(prefix(self.workspace));
                let relay = relay.arg(self.next.to_string()).arg(include_str!("sh/report.sh")).piped_stdin();
                let (input, output, handle) = self.workspace.stream(&relay).await?.split();
                let lines = Lines::new(MAX_LINE);
                Link { input: Some(input), output, handle, lines, is_greeted: false, complaint: String::new() }
            }
        };
        Ok(self.link.insert(link))
    }

    /// Takes in one more piece. Returns false if the relay has ended well. Dropping it loses nothing.
    async fn read(&mut self) -> Result<bool> {
        let link = self.connect().await?;
        let mut lines = Vec::new();
        match link.output.try_next().await {
            Ok(Some(Chunk::Stdout(bytes))) => link.lines.push(&bytes, |line, _| {
                lines.push((std::mem::replace(&mut link.is_greeted, true), line.to_vec()));
            }),
            Ok(Some(Chunk::Stderr(bytes))) => link.complaint = one_line(bytes, 300),
            ended => {
                let Some(Link { handle, complaint, .. }) = self.link.take() else { return Ok(false) };
                let status = async {
                    ended?;
                    handle.wait().await
                }
                .await?;
                let failed = || Error::other(format!("the relay of reports failed ({status}): {complaint}"));
                return status.success().then_some(false).ok_or_else(failed);
            }
        }
        for (is_report, line) in lines {
            if is_report { self.take_in(&String::from_utf8_lossy(&line)) } else { self.path = OsString::from_vec(line) }
        }
        Ok(true)
    }

    fn take_in(&mut self, line: &str) {
        let Some(fields) = line.strip_prefix(&format!("{} ", self.next)) else { return };
        let (attempt, had_room) = (self.attempt, self.kept <= MAX_TOTAL);
        self.next += 1;
        self.kept = self.kept.saturating_add(MIN_SIZE.max(line.len() / 2));
        if self.kept > MAX_TOTAL {
            if had_room {
                attempt.notice("its reports have passed 32 MiB, so later ones are dropped");
            }
            return;
        }
        let mut fields = fields.split(' ');
        let kind = fields.next();
        let decode = |field| attempt.env.masker.text(&String::from_utf8_lossy(&hex::decode(field).unwrap_or_default()));
        let (task, mut texts) = (attempt.task.id.clone(), fields.map(decode));
        let mut next = || texts.next().unwrap_or_default();
        attempt.shared.recorder.record(match kind {
            Some("report") => {
                Event::Report(Report { task, title: next(), body: next(), data: parse(next()), reported_at: now() })
            }
            Some("done") => Event::Done { task, summary: next(), findings: texts.collect() },
            _ => return,
        });
    }
}

/// JSON that we cannot hold, or not inside our own documents, is kept as text.
fn parse(data: String) -> Value {
    let nested = serde_json::from_str::<Value>(&format!("[[[[{data}]]]]"));
    match nested.and_then(|_| serde_json::from_str(&data)) {
        Err(_) if data.is_empty() => Value::Null,
        parsed => parsed.unwrap_or(data.into()),
    }
}
