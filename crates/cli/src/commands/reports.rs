//! `reports` and `summary`.

use std::collections::BTreeMap;

use sandfan::runner::{Report, RunState, Runs, TaskState, TaskStatus};
use sandfan::text::{one_line, shorten};
use serde_json::{Value, json};

use crate::display::{changes, cost, time};
use crate::exit::{self, Exit, Failure};
use crate::output::{Tone, note, print, print_json};
use crate::{display, project};

/// How many characters the tasks' own words may take in a summary, and the fewest for one task.
const ROOM: (usize, usize) = (8000, 80);

pub(super) async fn reports(name: Option<&str>, json: bool) -> Exit {
    let runs = Runs::new(&project::repo().await?);
    let (run, only) = match (runs.find(name), name) {
        (Err(_), Some(name)) => runs.find_task(name).map(|(run, task)| (run, Some(task.id))),
        (found, _) => found.map(|run| (run, None)),
    }
    .map_err(Failure::usage)?;
    let (state, is_wanted) = (run.state()?, |id: &String| only.as_ref().is_none_or(|only| only == id));
    let reports: Vec<_> = state.reports.iter().filter(|report| is_wanted(&report.task)).collect();
    let tasks = state.tasks.iter().filter(|task| is_wanted(&task.id));
    if json {
        print_json(
            &json!({ "run": run.id(), "reports": reports, "tasks": Vec::from_iter(tasks.map(|task| about(task, usize::MAX))) }),
        );
        return Ok(exit::SUCCESS);
    }
    if reports.is_empty() {
        note(Tone::Plain, "note:", "there are no reports");
    }
    reports.into_iter().for_each(|report| print(in_full(report)));
    let said = |task: &&TaskState| task.summary.is_some() || task.reports > 0;
    tasks.filter(said).for_each(|task| print(format!("{}\n{}", heading(task), indent(&conclusion(task)))));
    Ok(exit::SUCCESS)
}

pub(super) async fn summary(run: Option<&str>, json: bool) -> Exit {
    let run = Runs::new(&project::repo().await?).find(run).map_err(Failure::usage)?;
    let (is_live, state) = (run.is_live(), run.state()?);
    display::warn_if_dead(is_live, &state);
    let room = (ROOM.0 / state.tasks.len().max(1)).max(ROOM.1);
    let billed = || state.tasks.iter().filter(|task| task.agent_kind.is_some() && task.base.is_some());
    let known = billed().filter_map(|task| task.cost).reduce(|sum, cost| sum + cost);
    let unknown = billed().filter(|task| task.cost.is_none()).count();
    if json {
        let tasks = Vec::from_iter(state.tasks.iter().map(|task| about(task, room)));
        let cost = known.filter(|_| unknown == 0);
        print_json(
            &json!({ "run": run.id(), "ended": state.ended, "cost": cost, "known_cost": known, "tasks": tasks }),
        );
        return Ok(exit::SUCCESS);
    }
    let mut counts = BTreeMap::new();
    state.tasks.iter().for_each(|task| *counts.entry(task.status.to_string()).or_insert(0) += 1);
    let counts = Vec::from_iter(counts.iter().map(|(status, count)| format!("{count} {status}"))).join(", ");
    let cost = match (known, unknown) {
        (None, 0) => String::new(),
        (None, _) => "; cost unknown".into(),
        (Some(known), 0) => format!("; cost {}", display::dollars(known)),
        (Some(known), _) => format!("; cost {}, and unknown for {unknown}", display::dollars(known)),
    };
    print(format!("run {}: {counts}{cost}\n", run.id()));
    state.tasks.iter().for_each(|task| print(in_brief(task, &state, room)));
    Ok(exit::SUCCESS)
}

fn about(task: &TaskState, room: usize) -> Value {
    let cut = |text: &String, room| shorten(text, room).into_owned();
    let findings =
        task.findings.iter().take(room / ROOM.1).map(|text| cut(text, room / task.findings.len().min(room / ROOM.1)));
    json!({
        "id": task.id, "status": task.status, "branch": task.branch, "cost": task.cost, "reports": task.reports,
        "seconds": task.time().map(|time| time.as_secs_f64()), "findings": Vec::from_iter(findings),
        "summary": task.summary.as_ref().map(|text| cut(text, room)), "error": task.error.as_ref().map(|text| cut(text, room)),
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
    let spent = task.base.as_ref().map(|_| time(task)).into_iter().chain(cost(task).map(|cost| format!("cost {cost}")));
    let work = task.branch.as_ref().map(|branch| format!("{} on {branch}", changes(task)));
    let parts = [task.status.to_string()].into_iter().chain(spent).chain(work);
    format!("[{}] {}", task.id, Vec::from_iter(parts).join(", "))
}

fn conclusion(task: &TaskState) -> String {
    let error =
        task.error.iter().filter(|_| task.status != TaskStatus::Cancelled).map(|error| format!("error: {error}"));
    let findings = task.findings.iter().map(|finding| format!("- {finding}"));
    Vec::from_iter(error.chain(task.summary.clone()).chain(findings)).join("\n")
}

/// A task's outcome, with about `room` characters of its own words.
pub(super) fn in_brief(task: &TaskState, state: &RunState, room: usize) -> String {
    let titles = state.reports.iter().filter(|report| report.task == task.id).map(|report| report.title.as_str());
    let titles = one_line(Vec::from_iter(titles.take(room)).join("; "), room / 4);
    let said = shorten(&conclusion(task), room - titles.chars().count()).into_owned();
    let reports = if task.reports == 0 { String::new() } else { format!("  reports ({}): {titles}\n", task.reports) };
    format!("{}\n{}{reports}", heading(task), indent(&said))
}
