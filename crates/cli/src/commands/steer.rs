//! `resume`, `send` and `cancel`.

use sandfan::runner::{StoredRun, TaskState, TaskStatus};
use sandfan::{Error, Project, ResumeOptions};

use super::run::{attend, read_stdin};
use crate::exit::{self, Exit, Failure};
use crate::output::{Tone, note, print, warn};
use crate::signals::Interrupts;
use crate::{args, display, hints};

/// How many runs `resume` reads, to find others that have died.
const MAX_RUNS_CHECKED: usize = 100;

pub(super) async fn resume(project: &Project, args: args::Resume, json: bool) -> Exit {
    let runs = project.runs()?;
    let stored = runs.find(args.run.as_deref()).map_err(Failure::usage)?;
    let keeps = stored.plan().map_err(Failure::usage)?.keeps();
    if args.run.is_none() {
        let others = runs.list()?.into_iter().filter(|run| run.id() != stored.id() && !run.is_live());
        let is_unfinished = |run: &StoredRun| run.state().is_ok_and(|state| !state.ended);
        for other in others.take(MAX_RUNS_CHECKED).filter(is_unfinished) {
            note(Tone::Warning, "note:", format!("the run {0} has no runner either: `sandfan resume {0}`", other.id()));
        }
    }

    let mut options = ResumeOptions::default();
    options.failed = args.failed;
    options.parallel = args.jobs.map(Into::into);
    let mut interrupts = Interrupts::catch()?;
    let run = tokio::select! {
        resumed = project.resume(&stored, options) => resumed.map_err(Failure::usage)?,
        _ = interrupts.next() => return Ok(exit::INTERRUPTED),
    };
    let live = || Error::invalid(format!("the run {0} has a runner: `sandfan wait {0}` waits for it", stored.id()));
    let is_good = |task: &TaskState| task.status == TaskStatus::Succeeded && (keeps || task.workspace.is_none());
    attend(run.ok_or_else(live)?, interrupts, args.detach, json, is_good).await
}

pub(super) async fn send(project: &Project, args: args::Send, json: bool) -> Exit {
    let (stored, TaskState { id, .. }) = project.find_task(&args.task).map_err(Failure::usage)?;
    let message = if args.message == "-" { read_stdin().map_err(Failure::usage)? } else { args.message };
    let mut interrupts = Interrupts::catch()?;
    let reopened = tokio::select! {
        sent = project.send(&stored, &id, &message) => sent.map_err(Failure::usage)?,
        _ = interrupts.next() => return Ok(exit::INTERRUPTED),
    };
    if let Some(run) = reopened {
        let is_good = |task: &TaskState| task.id != id || task.status == TaskStatus::Succeeded;
        return attend(run, interrupts, args.detach, json, is_good).await;
    }
    if json {
        display::print_state(&stored, &stored.state()?);
    } else if args.detach {
        print(stored.id());
    } else {
        note(Tone::Plain, "sent:", format!("`sandfan wait {}` waits for the answer", stored.id()));
    }
    Ok(exit::SUCCESS)
}

pub(super) async fn cancel(project: &Project, name: Option<&str>, json: bool) -> Exit {
    let (run, task) = project.find_run_or_task(name).map_err(Failure::usage)?;
    let cancelled = project.cancel(&run, task.as_deref()).await?;
    if cancelled.had_ended {
        note(Tone::Plain, "note:", "it has ended already");
    }
    let cleanup = hints::in_gc_report(cancelled.cleanup);
    let reasons = cleanup.workspaces.iter().filter_map(|workspace| workspace.reason.as_ref());
    reasons.chain(&cleanup.errors).for_each(warn);
    display::summarise(&run, &cancelled.state, json);
    exit::success_if(cancelled.is_complete)
}
