//! `send` and `cancel`.

use std::io::Read;
use std::time::Duration;

use sandfan::runner::{Runs, StoredRun, Task, TaskState, TaskStatus};
use sandfan::{Context, Error, Result};

use crate::exit::{self, Exit, Failure};
use crate::output::{Tone, note, print};
use crate::signals::Interrupts;
use crate::{args, display, project};

/// How long to stand back when two processes reach for one run.
const BACK_OFF: Duration = Duration::from_millis(50);

pub(super) async fn send(args: args::Send, json: bool) -> Exit {
    let repo = project::repo().await?;
    let (stored, TaskState { id, .. }) = find_task(&Runs::new(&repo), &args.task).map_err(Failure::usage)?;
    let message = match args.message.as_str() {
        "-" => std::io::read_to_string(std::io::stdin().take(Task::MAX_PROMPT_BYTES as u64 + 1))
            .context(|| "cannot read the message")
            .map_err(Failure::usage)?,
        _ => args.message,
    };
    let mut interrupts = Interrupts::catch()?;
    let deliver = async {
        while !stored.send(&id, &message).await? {
            let (runner, plan) = project::reload(&repo, &stored)?;
            match runner.follow_up(&stored, plan, &id, &message).await? {
                Some(run) => return Ok(Some(run)),
                None => tokio::time::sleep(BACK_OFF).await,
            }
        }
        Ok(None)
    };
    let reopened = tokio::select! {
        delivered = deliver => delivered.map_err(Failure::usage)?,
        _ = interrupts.next() => return Ok(exit::INTERRUPTED),
    };
    if let Some(run) = reopened {
        let is_good = |task: &TaskState| task.id != id || task.status == TaskStatus::Succeeded;
        return super::run::attend(run, interrupts, args.detach, json, is_good).await;
    }
    match json {
        true => display::print_state(&stored, &stored.state()?),
        false if args.detach => print(stored.id()),
        false => note(Tone::Plain, "sent:", format!("`sandfan wait {}` waits for the answer", stored.id())),
    }
    Ok(exit::SUCCESS)
}

pub(super) async fn cancel(name: Option<&str>, json: bool) -> Exit {
    let repo = project::repo().await?;
    let runs = Runs::new(&repo);
    let (run, task) = match name {
        None => only(runs.live()?, "RUN").transpose().unwrap_or_else(|| runs.find(None)).map(|run| (run, None)),
        Some(name) => runs
            .find(Some(name))
            .map(|run| (run, None))
            .or_else(|_| find_task(&runs, name).map(|(run, task)| (run, Some(task.id)))),
    }
    .map_err(Failure::usage)?;
    let mut watch = run.watch(None)?;
    let is_live = run.is_live();
    let is_due = |known: &TaskState| {
        let is_open = !known.status.has_ended() || (known.has_unsaved_work() && !is_live);
        is_open && task.as_ref().is_none_or(|id| *id == known.id)
    };
    if !watch.state().tasks.iter().any(is_due) {
        note(Tone::Plain, "note:", "it has ended already");
    } else if run.cancel(task.as_deref()).await? {
        watch = run.watch(None)?;
        // A whole run is waited for until its workspaces are gone.
        watch.until(|_, state| task.is_some() && !state.tasks.iter().any(is_due)).await?;
    }
    if watch.state().tasks.iter().any(is_due) && !run.is_live() {
        let report = super::gc::sweeper(&repo)?.only(&run, task.as_deref()).run().await?;
        let reasons = report.workspaces.iter().filter_map(|workspace| workspace.reason.as_ref());
        reasons.chain(&report.errors).for_each(|reason| note(Tone::Warning, "warning:", reason));
    }
    let state = run.state()?;
    display::summarise(&run, &state, json);
    Ok(if state.tasks.iter().any(is_due) { exit::FAILED } else { exit::SUCCESS })
}

/// A bare id means the live run that has it, or else the latest that does.
fn find_task(runs: &Runs, name: &str) -> Result<(StoredRun, TaskState)> {
    let mut live = runs.live()?;
    live.retain(|run| run.state().is_ok_and(|state| state.task(name).is_some()));
    match only(live, &format!("RUN/{name}"))? {
        Some(run) => runs.find_task(&format!("{}/{name}", run.id())),
        None => runs.find_task(name),
    }
}

fn only(mut live: Vec<StoredRun>, form: &str) -> Result<Option<StoredRun>> {
    let ids: Vec<_> = live.iter().map(StoredRun::id).collect();
    match ids.len() {
        ..=1 => Ok(live.pop()),
        _ => Err(Error::invalid(format!("several runs are live, so say which as {form}: {}", ids.join(", ")))),
    }
}
