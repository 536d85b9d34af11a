//! Brings what a task passes to `sandfan-report` to the host, as it comes.
//!
//! Reports are numbered files in the workspace, so a connection that is cut costs none of them.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use sandfan_core::{AnyWorkspace, Cancel, Command, Error, ErrorKind, Result};
use sandfan_secrets::Secrets;
use serde_json::Value;

use crate::context::TaskContext;
use crate::steps::tools;
use crate::store::event::{Event, Report, now};
use crate::store::recorder::Recorder;
use crate::store::state::TaskState;

/// How many bytes of one task's reports are kept, counting each as no less than `MIN_SIZE`. `sh/report.sh` accepts
/// less, so only a task that writes the files itself gets here.
const MAX_TOTAL: usize = 34 * 1024 * 1024;
const MIN_SIZE: usize = 256;
/// How long one command waits for a report, and so how long it outlives a runner that is killed.
const WAIT: Duration = Duration::from_secs(5 * 60);
/// Work that ends sooner than this has its reports fetched by one command, and none waits beside it.
const QUIET: Duration = Duration::from_secs(1);
/// How long the last reports get when the user will not wait.
const LAST_TRY: Duration = Duration::from_secs(5);

/// The reports of one attempt that a runner is at work on.
pub(super) struct Reports {
    task: Arc<TaskContext>,
    workspace: AnyWorkspace,
    position: Mutex<Position>,
}

/// How far the reports of one workspace have been read.
struct Position {
    /// The number of the next one.
    next: u64,
    bytes: usize,
    /// How many more are in the journal already.
    known: usize,
}

struct Reader<'a> {
    workspace: &'a AnyWorkspace,
    task: &'a str,
    recorder: &'a Recorder,
    secrets: &'a Secrets,
    position: &'a Mutex<Position>,
}

impl Position {
    fn start(task: &TaskState) -> Mutex<Self> {
        Mutex::new(Self { next: 1, bytes: 0, known: task.current.reports })
    }
}

impl Reports {
    pub(super) fn new(task: Arc<TaskContext>, workspace: AnyWorkspace) -> Self {
        Self { position: Position::start(&task.state()), task, workspace }
    }

    fn reader(&self) -> Reader<'_> {
        let Self { task, workspace, position } = self;
        Reader { workspace, task: &task.spec().id, recorder: &task.run.recorder, secrets: task.secrets(), position }
    }

    /// Records reports as they come, until this is dropped.
    pub(super) async fn listen(self: Arc<Self>) {
        tokio::time::sleep(QUIET).await;
        self.reader().read(false).await.ok();
    }

    /// Records those that have not come yet, for work that has ended.
    pub(super) async fn fetch_last(&self, force_kill: &Cancel) -> Result<()> {
        match force_kill.unless(self.reader().read(true)).await {
            Err(error) if error.kind() == ErrorKind::Cancelled => {
                let last_try = tokio::time::timeout(LAST_TRY, self.reader().read(true)).await;
                last_try.unwrap_or(Err(Error::other("its last reports did not come")))
            }
            fetched => fetched,
        }
    }
}

/// Records the reports that the journal lacks, for work that ended with no runner.
pub(super) async fn fetch_rest(
    workspace: &AnyWorkspace,
    task: &TaskState,
    recorder: &Recorder,
    secrets: &Secrets,
) -> Result<()> {
    Reader { workspace, task: &task.id, recorder, secrets, position: &Position::start(task) }.read(true).await
}

impl Reader<'_> {
    /// Unless the work `has_ended`, it waits for more for as long as the workspace is there.
    async fn read(&self, has_ended: bool) -> Result<()> {
        let folder = tools::prefix(self.workspace).join("reports");
        let tries = if has_ended { tools::TRIES } else { u32::MAX };
        loop {
            let next = self.position.lock().unwrap_or_else(PoisonError::into_inner).next;
            let mut command = Command::shell(include_str!("sh/await_reports.sh")).arg(&folder).arg(next.to_string());
            if has_ended {
                command = command.arg("end");
            }
            let output = match tools::exec_with_retries(self.workspace, &command.timeout(WAIT), tries).await {
                Err(error) if error.kind().is_gone() => return Ok(()),
                output => output?,
            };
            if self.take_in(&output.stdout_text()) {
                return Ok(());
            }
        }
    }

    /// Records the reports in `listing` that no other reader has. Returns whether there will be no more.
    fn take_in(&self, listing: &str) -> bool {
        let mut position = self.position.lock().unwrap_or_else(PoisonError::into_inner);
        for line in listing.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')) {
            if line == "end" || position.bytes > MAX_TOTAL {
                return true;
            }
            let Some(fields) = line.strip_prefix(&format!("{} ", position.next)) else { continue };
            position.next += 1;
            position.bytes += MIN_SIZE.max(fields.len() / 2);
            match self.decode(fields) {
                _ if position.bytes > MAX_TOTAL => {
                    let text = "its reports have passed their limit, so later ones are dropped";
                    self.recorder.notice(Some(self.task), text.into(), None);
                    return true;
                }
                Some(_) if position.known > 0 => position.known -= 1,
                Some(event) => self.recorder.record(event),
                None => {}
            }
        }
        false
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
