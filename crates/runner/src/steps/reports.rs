//! Records what a task passes to `sandfan-report`. Reports come with its jobs' output, and the last ones with its save.

use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use sandfan_core::{AnyWorkspace, Cancel, Error, ErrorKind, Result};
use sandfan_secrets::Secrets;
use serde_json::Value;

use crate::store::event::{Event, Report, now};
use crate::store::recorder::Recorder;
use crate::store::state::TaskState;

/// How many bytes of one task's reports are kept, counting each as no less than `MIN_SIZE`. The program accepts
/// less, so only a task that writes the files itself gets here.
const MAX_TOTAL: usize = 34 * 1024 * 1024;
const MIN_SIZE: usize = 256;
/// How often to look for reports while no job is being followed.
const POLL_EVERY: Duration = Duration::from_secs(2);
/// How long the last reports get when the user will not wait.
const LAST_TRY: Duration = Duration::from_secs(5);

/// How far the reports of one workspace have been read.
#[derive(Default)]
pub(super) struct Position {
    pub(super) seen: u64,
    /// Whether the latest save has brought all that were left.
    pub(super) is_complete: bool,
    bytes: usize,
    /// How many more are in the journal already.
    known: usize,
}

impl Position {
    pub(super) fn start(task: &TaskState) -> Mutex<Self> {
        Mutex::new(Self { known: task.current.reports, ..Self::default() })
    }
}

/// Takes the reports of one workspace into the journal.
pub(super) struct Reports<'a> {
    pub(super) workspace: &'a AnyWorkspace,
    pub(super) task: &'a str,
    pub(super) recorder: &'a Recorder,
    pub(super) secrets: &'a Secrets,
    pub(super) position: &'a Mutex<Position>,
}

impl<'a> Reports<'a> {
    pub(super) fn position(&self) -> MutexGuard<'a, Position> {
        self.position.lock()
    }

    /// Records the workspace's next report.
    pub(super) fn record(&self, text: &str) {
        let mut position = self.position();
        position.seen += 1;
        if position.bytes > MAX_TOTAL {
            return;
        }
        position.bytes += MIN_SIZE.max(text.len() / 2);
        match self.decode(text) {
            _ if position.bytes > MAX_TOTAL => {
                let notice = "its reports have passed their limit, so later ones are dropped";
                self.recorder.notice(Some(self.task), notice.into(), None);
            }
            Some(_) if position.known > 0 => position.known -= 1,
            Some(event) => self.recorder.record(event),
            None => {}
        }
    }

    /// Records those that have not come yet, with a command of its own.
    pub(super) async fn fetch(&self) -> Result<()> {
        let seen = self.position().seen;
        let texts = match sandfan_process::reports::read(self.workspace, seen).await {
            Err(error) if error.kind().is_gone() => return Ok(()),
            texts => texts?,
        };
        for text in texts {
            self.record(&text);
        }
        Ok(())
    }

    /// Like [`fetch`](Self::fetch), but it soon gives up once `force_kill` is raised.
    pub(super) async fn fetch_last(&self, force_kill: &Cancel) -> Result<()> {
        match force_kill.unless(self.fetch()).await {
            Err(error) if error.kind() == ErrorKind::Cancelled => {
                let last_try = tokio::time::timeout(LAST_TRY, self.fetch()).await;
                last_try.unwrap_or(Err(Error::other("its last reports did not come")))
            }
            fetched => fetched,
        }
    }

    /// Fetches them until it is dropped, for work that is not a job.
    pub(super) async fn poll(&self) {
        loop {
            tokio::time::sleep(POLL_EVERY).await;
            self.fetch().await.ok();
        }
    }

    fn decode(&self, line: &str) -> Option<Event> {
        let (kind, fields) = line.split_once(' ')?;
        let decode = |field| self.secrets.mask(&String::from_utf8_lossy(&hex::decode(field).unwrap_or_default()));
        let mut texts = fields.split(' ').map(decode);
        let mut next = || texts.next().unwrap_or_default();
        let task = self.task.to_owned();
        match kind {
            "report" => Some(Event::Report(Report {
                task,
                title: next(),
                body: next(),
                data: parse(next()),
                reported_at: now(),
            })),
            "done" => Some(Event::Done { task, summary: next(), findings: texts.collect() }),
            _ => None,
        }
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
