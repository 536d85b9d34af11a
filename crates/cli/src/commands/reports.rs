//! `reports` and `summary`.

use std::collections::BTreeMap;

use sandfan::Project;
use sandfan::runner::{Report, RunState, TaskState, TaskStatus};
use sandfan::text::{one_line, shorten};
use serde_json::{Value, json};

use crate::display::{self, changes, cost, dollars, time};
use crate::exit::{self, Exit, Failure};
use crate::hints;
use crate::output::{Tone, note, print, print_json};

/// How many characters the tasks' own words may take in a summary.
const SUMMARY_ROOM: usize = 8000;
/// The fewest characters for one task, or one finding.
const MIN_ROOM: usize = 80;

pub(super) fn reports(project: &Project, name: Option<&str>, json: bool) -> Exit {
    let runs = project.runs()?;
    let found = match (runs.find(name), name) {
        (Err(_), Some(name)) => runs.find_task(name).map(|(run, task)| (run, Some(task.id))),
        (run, _) => run.map(|run| (run, None)),
    };
    let (run, only) = found.map_err(Failure::usage)?;
    let RunState { mut reports, mut tasks, .. } = hints::in_state(run.state()?);
    if let Some(only) = only {
        reports.retain(|report| report.task == only);
        tasks.retain(|task| task.id == only);
    }
    if json {
        let tasks = Vec::from_iter(tasks.iter().map(|task| about(task, usize::MAX)));
        print_json(&json!({ "run": run.id(), "reports": reports, "tasks": tasks }));
        return Ok(exit::SUCCESS);
    }
    if reports.is_empty() {
        note(Tone::Plain, "note:", "there are no reports");
    }
    reports.iter().map(in_full).for_each(print);
    for task in tasks.iter().filter(|task| task.summary.is_some() || task.reports > 0) {
        print(format!("{}\n{}", heading(task), indent(&conclusion(task))));
    }
    Ok(exit::SUCCESS)
}

pub(super) fn summary(project: &Project, run: Option<&str>, json: bool) -> Exit {
    let run = project.runs()?.find(run).map_err(Failure::usage)?;
    let state = display::read_state(&run)?;
    let room = (SUMMARY_ROOM / state.tasks.len().max(1)).max(MIN_ROOM);
    let billed = || state.tasks.iter().filter(|task| cost(task).is_some());
    let known = billed().filter_map(|task| task.cost).reduce(|sum, cost| sum + cost);
    let unknown = billed().filter(|task| task.cost.is_none()).count();
    if json {
        let tasks = Vec::from_iter(state.tasks.iter().map(|task| about(task, room)));
        let cost = if unknown == 0 { known } else { None };
        let summary =
            json!({ "run": run.id(), "ended": state.ended, "cost": cost, "known_cost": known, "tasks": tasks });
        print_json(&summary);
        return Ok(exit::SUCCESS);
    }
    let mut counts = BTreeMap::new();
    for task in &state.tasks {
        *counts.entry(task.status.to_string()).or_insert(0) += 1;
    }
    let counts = Vec::from_iter(counts.iter().map(|(status, count)| format!("{count} {status}"))).join(", ");
    let cost = match (known, unknown) {
        (None, 0) => String::new(),
        (None, _) => "; cost unknown".into(),
        (Some(known), 0) => format!("; cost {}", dollars(known)),
        (Some(known), _) => format!("; cost {}, and unknown for {unknown}", dollars(known)),
    };
    print(format!("run {}: {counts}{cost}\n", run.id()));
    state.tasks.iter().for_each(|task| print(in_brief(task, &state, room)));
    Ok(exit::SUCCESS)
}

/// A task as JSON. Its summary, its error and its findings may each take `room` characters.
fn about(task: &TaskState, room: usize) -> Value {
    let shown = task.findings.len().min(room / MIN_ROOM);
    let findings = Vec::from_iter(task.findings[..shown].iter().map(|text| shorten(text, room / shown)));
    let [summary, error] = [&task.summary, &task.error].map(|text| text.as_ref().map(|text| shorten(text, room)));
    json!({
        "id": task.id, "status": task.status, "branch": task.branch, "cost": task.cost, "reports": task.reports,
        "seconds": task.time().map(|time| time.as_secs_f64()), "findings": findings, "summary": summary, "error": error,
    })
}

/// A task's words are indented, so that they cannot pass for another task's heading.
fn indent(text: &str) -> String {
    text.trim().lines().flat_map(|line| ["  ", line, "\n"]).collect()
}

pub(super) fn in_full(report: &Report) -> String {
    let data = if report.data.is_null() { String::new() } else { format!("  data: {}\n", report.data) };
    format!("[{}] {}\n{}{data}", report.task, one_line(&report.title, 500), indent(&report.body))
}

fn heading(task: &TaskState) -> String {
    let mut parts = vec![task.status.to_string()];
    if task.base.is_some() {
        parts.push(time(task));
    }
    parts.extend(cost(task).map(|cost| format!("cost {cost}")));
    parts.extend(task.branch.as_ref().map(|branch| format!("{} on {branch}", changes(task))));
    format!("[{}] {}", task.id, parts.join(", "))
}

fn conclusion(task: &TaskState) -> String {
    let mut lines = Vec::new();
    if task.status != TaskStatus::Cancelled {
        lines.extend(task.error.as_ref().map(|error| format!("error: {error}")));
    }
    lines.extend(task.summary.clone());
    lines.extend(task.findings.iter().map(|finding| format!("- {finding}")));
    lines.join("\n")
}

/// A task's outcome, with about `room` characters of its own words.
pub(super) fn in_brief(task: &TaskState, state: &RunState, room: usize) -> String {
    let titles = state.reports.iter().filter(|report| report.task == task.id).map(|report| report.title.as_str());
    let titles = one_line(Vec::from_iter(titles.take(room)).join("; "), room / 4);
    let said = shorten(&conclusion(task), room - titles.chars().count()).into_owned();
    let reports = if task.reports == 0 { String::new() } else { format!("  reports ({}): {titles}\n", task.reports) };
    format!("{}\n{}{reports}", heading(task), indent(&said))
}
