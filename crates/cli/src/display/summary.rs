//! The table of a run, the tail of each failure, and the next command to type.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use sandfan::agents::{AgentEvent, Transcript};
use sandfan::runner::{Conflict, LogStream, Phase, RunState, StoredRun, TaskState, TaskStatus};
use sandfan::text::{counted, one_line};
use serde::Serialize;

use crate::hints;
use crate::output::{next, print, print_json, print_table, warn};

const TAIL_LINES: usize = 10;
const TAIL_BYTES: u64 = 64 * 1024;
/// Past this many failures, the tails would bury the table.
const MAX_TAILS: usize = 10;

const MAX_CONFLICTS: usize = 5;

/// A run as JSON.
#[derive(Serialize)]
pub(crate) struct Document<'a> {
    #[serde(flatten)]
    state: &'a RunState,
    runner: Option<&'static str>,
}

impl<'a> Document<'a> {
    pub(crate) fn new(is_live: bool, state: &'a RunState) -> Self {
        let runner = if is_live { "live" } else { "dead" };
        Self { state, runner: if state.ended { None } else { Some(runner) } }
    }
}

/// A runner that has ended since `state` was read has not died.
fn has_runner(run: &StoredRun, state: &RunState) -> bool {
    !state.ended && (run.is_live() || run.state().is_ok_and(|now| now.ended))
}

pub(crate) fn print_state(run: &StoredRun, state: &RunState) {
    print_json(&Document::new(has_runner(run, state), &hints::in_state(state.clone())));
}

pub(crate) fn summarise(run: &StoredRun, state: &RunState, json: bool) {
    for Conflict { task, with, files, .. } in state.conflicts.iter().take(MAX_CONFLICTS) {
        let files = one_line(files.join(", "), 200);
        warn(format!("the branches of `{with}` and `{task}` conflict in {files}"));
    }
    if state.conflicts.len() > MAX_CONFLICTS {
        warn("more branches conflict; `sandfan status --json` lists them");
    }
    if json {
        return print_state(run, state);
    }
    let is_live = has_runner(run, state);
    let rows = state.tasks.iter().map(|task| row(task, is_live));
    if state.tasks.iter().any(|task| task.agent_kind.is_some()) {
        print_table(["TASK", "STATUS", "PROVIDER", "TIME", "COST", "CHANGES", "BRANCH"], rows);
    } else {
        let rows =
            rows.map(|[id, status, provider, time, _, changes, branch]| [id, status, provider, time, changes, branch]);
        print_table(["TASK", "STATUS", "PROVIDER", "TIME", "CHANGES", "BRANCH"], rows);
    }

    for task in hints::in_state(state.clone()).tasks.iter().filter(has_failed).take(MAX_TAILS) {
        let error = one_line(task.error.as_deref().unwrap_or_default(), 2000);
        print(format!("\n{}: {error}{}", task.id, tail(run, task)));
    }
    suggest_commands(state);
}

fn has_failed(task: &&TaskState) -> bool {
    matches!(task.status, TaskStatus::Failed | TaskStatus::TimedOut)
}

fn row(task: &TaskState, is_live: bool) -> [String; 7] {
    let is_running = task.status == TaskStatus::Running;
    let status = match (task.waiting_until, task.phase) {
        _ if is_running && !is_live => "running (no runner)".into(),
        (Some(until), _) => format!("rate limited until {}", super::clock(until)),
        (_, Some(phase)) if is_running && phase != Phase::Run => format!("running ({phase})"),
        _ => task.status.to_string(),
    };
    let [cost, branch] = [cost(task), task.branch.clone()].map(|cell| cell.unwrap_or("-".into()));
    [task.id.clone(), status, task.provider.clone(), time(task), cost, changes(task), branch]
}

fn suggest_commands(RunState { run, tasks, ended, .. }: &RunState) {
    let failure = tasks.iter().find(has_failed);
    if tasks.iter().any(|task| task.summary.is_some() || task.reports > 0) {
        next(format!("sandfan summary {run}"));
    }
    if let Some(task) = failure {
        next(format!("sandfan logs {run}/{}", task.id));
    }
    let with_work = || tasks.iter().filter(|task| task.branch.is_some());
    if let Some(task) = with_work().next() {
        next(format!("sandfan diff {run}/{}", task.id));
    }
    if failure.is_some() && *ended {
        next(format!("sandfan resume {run} --failed"));
    }
    if with_work().any(|task| task.status == TaskStatus::Succeeded && task.committed_secrets.is_empty()) {
        next(format!("sandfan merge {run}"));
    }
    if tasks.iter().any(|task| task.workspace.is_some() && task.status.has_ended()) {
        next("sandfan ws ls");
    }
}

pub(crate) fn dollars(amount: f64) -> String {
    format!("${amount:.*}", if amount > 0.0 && amount < 0.01 { 4 } else { 2 })
}

/// The cost of an agent's task that has started.
pub(crate) fn cost(task: &TaskState) -> Option<String> {
    if task.agent_kind.is_none() || task.base.is_none() {
        return None;
    }
    Some(task.cost.map_or("unknown".into(), dollars))
}

pub(crate) fn time(task: &TaskState) -> String {
    match task.time().map(|time| time.as_millis()) {
        None => "-".into(),
        Some(millis @ ..60_000) => format!("{:.1}s", millis as f64 / 1000.0),
        Some(millis) => format!("{}m{:02}s", millis / 60_000, millis / 1000 % 60),
    }
}

pub(crate) fn changes(task: &TaskState) -> String {
    match task.commit {
        Some(_) => format!("{} +{} -{}", counted(task.files, "file"), task.insertions, task.deletions),
        None if task.status == TaskStatus::Succeeded => "none".into(),
        None => "-".into(),
    }
}

/// The parser for one of a task's logs. Only the stdout of its work is in the agent's format.
pub(crate) fn transcript(task: &TaskState, phase: Phase, stream: LogStream) -> Transcript {
    match &task.agent_kind {
        Some(kind) if phase == Phase::Run && stream == LogStream::Stdout => Transcript::new(kind),
        _ => Transcript::new(""),
    }
}

/// The last lines of each stream of the step that failed, each after a newline and a bar.
pub(crate) fn tail(run: &StoredRun, task: &TaskState) -> String {
    let phase = task.phase.filter(|&phase| phase != Phase::Save).unwrap_or(Phase::Run);
    let mut tail = String::new();
    for stream in [LogStream::Stdout, LogStream::Stderr] {
        let Ok(bytes) = read_end(&run.log(task, phase, stream)) else { continue };
        let mut lines = Vec::new();
        let mut keep = |event: AgentEvent| lines.push(format!("\n  | {}", one_line(event.to_string(), 300)));
        let mut transcript = transcript(task, phase, stream);
        transcript.push(&bytes, &mut keep);
        transcript.finish(keep);
        tail += &lines[lines.len().saturating_sub(TAIL_LINES)..].concat();
    }
    tail
}

/// The end of a file, from the first line that starts there.
fn read_end(path: &Path) -> std::io::Result<Vec<u8>> {
    let mut file = File::open(path)?;
    let start = file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(TAIL_BYTES)))?;
    let mut bytes = Vec::new();
    file.take(TAIL_BYTES).read_to_end(&mut bytes)?;
    match bytes.iter().position(|&byte| byte == b'\n') {
        Some(end) if start > 0 => Ok(bytes.split_off(end + 1)),
        _ => Ok(bytes),
    }
}
