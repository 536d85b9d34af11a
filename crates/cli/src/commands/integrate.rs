//! `merge` and `pr`.

use sandfan::runner::{Merge, MergeReport, MergeStatus, MergedTask, PullRequest, PullRequests, Runs, TaskStatus};
use sandfan::{ErrorKind, Project};

use crate::exit::{self, Exit, Failure};
use crate::output::{Tone, next, note, print, print_json, print_table, warn};
use crate::signals::cancel_on_interrupt;
use crate::{args, display, hints};

const NO_WORK: &str = "no task of this run has both succeeded and left a branch";

pub(super) async fn merge(project: &Project, args: args::Merge, json: bool) -> Exit {
    let (run, ids) = project.select(&args.tasks).map_err(Failure::usage)?;
    if ids.is_empty() {
        for task in run.state()?.tasks.iter().filter(|task| task.status != TaskStatus::Succeeded) {
            let text = format!("`{}` is not merged unless you name it: its status is {}", task.id, task.status);
            note(Tone::Warning, "note:", text);
        }
    }
    let mut merge = ids.into_iter().fold(Merge::default(), Merge::task).squash(args.squash).force(args.force);
    if let Some(branch) = args.into {
        merge = merge.into_branch(branch);
    }
    if let Some(line) = args.verify {
        merge = merge.verify(line);
    }
    if let Some(agent) = args.resolve {
        merge = merge.resolve(agent);
    }
    if let Some(name) = args.provider {
        merge = merge.provider(name);
    }
    if args.no_verify {
        merge = merge.no_verify();
    }
    merge = merge.on_progress(|task, text| note(Tone::Plain, &format!("[{task}]"), text));
    let mut report = match project.merge(&run, &merge.cancel_with(cancel_on_interrupt()?)).await {
        Err(error) if error.kind() == ErrorKind::NotFound => return Err(Failure::usage(error)),
        merged => merged?,
    };
    for task in &mut report.tasks {
        hints::append(&mut task.reason, &mut task.hint);
    }

    if json {
        print_json(&report);
    } else if report.tasks.is_empty() {
        note(Tone::Plain, "note:", NO_WORK);
    } else {
        show(&project.runs()?, &report);
    }
    exit::success_if(report.tasks.iter().all(|task| task.status == MergeStatus::Merged))
}

fn show(runs: &Runs, report: &MergeReport) {
    let row = |task: &MergedTask| [task.id.clone(), task.status.to_string(), task.reason.clone().unwrap_or_default()];
    print_table(["TASK", "STATUS", ""], report.tasks.iter().map(row));
    let left_out = Vec::from_iter(report.tasks.iter().filter(|task| task.status != MergeStatus::Merged));
    for task in &left_out {
        let Some(logs) = &task.logs else { continue };
        let tail = runs.find_task(logs).map(|(run, test)| display::tail(&run, &test)).unwrap_or_default();
        if !tail.is_empty() {
            print(format!("\n{}: `sandfan logs {logs}` ends with{tail}", task.id));
        }
    }
    if left_out.iter().any(|task| task.status == MergeStatus::Conflict && task.logs.is_none()) {
        next("add `--resolve AGENT` to hand each conflict to an agent");
    }
    if left_out.iter().any(|task| task.on_branch) {
        let fix = "merge into a new branch with --into";
        warn(format!("{} holds work that is not merged, from an earlier call: {fix}", report.into));
    } else if left_out.len() < report.tasks.len() {
        print_git_merge(report);
    }
}

fn print_git_merge(MergeReport { into, fast_forwards, .. }: &MergeReport) {
    let is_plain = into.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/-_.".contains(&byte));
    let name = if is_plain { into.clone() } else { String::from_utf8_lossy(&sandfan_git::quote(into)).into() };
    if !fast_forwards {
        note(Tone::Warning, "note:", format!("HEAD has commits that {name} lacks, so it cannot be fast-forwarded"));
    }
    print(format!("\ngit merge {}{name}", if *fast_forwards { "--ff-only " } else { "" }));
}

pub(super) async fn pr(project: &Project, args: args::Pr, json: bool) -> Exit {
    let (run, ids) = project.select(&args.tasks).map_err(Failure::usage)?;
    let mut wanted = ids.into_iter().fold(PullRequests::default(), PullRequests::task);
    if let Some(name) = args.remote {
        wanted = wanted.remote(name);
    }
    if let Some(branch) = args.base {
        wanted = wanted.base(branch);
    }
    let mut results = project.open_pull_requests(&run, &wanted.draft(args.draft).force(args.force)).await?;
    for result in &mut results {
        hints::append(&mut result.error, &mut result.hint);
    }

    let row = |result: &PullRequest| {
        [result.id.clone(), result.status.to_string(), result.url.clone().or(result.error.clone()).unwrap_or_default()]
    };
    if json {
        print_json(&serde_json::json!({ "run": run.id(), "tasks": results }));
    } else if results.is_empty() {
        note(Tone::Plain, "note:", NO_WORK);
    } else {
        print_table(["TASK", "STATUS", ""], results.iter().map(row));
    }
    exit::success_if(results.iter().all(|result| result.error.is_none()))
}
