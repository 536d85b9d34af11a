//! `send` and `cancel`.

use std::time::Duration;

use sandfan::runner::{Runner, Runs, StoredPlan, StoredRun, TaskState, TaskStatus};
use sandfan::{ConfigBuilder, Context, Error, Repo, Result};

use crate::exit::{self, Exit, Failure};
use crate::output::{Tone, note, print, print_json};
use crate::signals::Interrupts;
use crate::{args, display, project};

/// How long to stand back when two processes reach for one run.
const BACK_OFF: Duration = Duration::from_millis(50);

pub(super) async fn send(args: args::Send, json: bool) -> Exit {
    let repo = project::repo().await?;
    let (stored, TaskState { id, .. }) = find_task(&Runs::new(&repo), &args.task).map_err(Failure::usage)?;
    let message = match args.message.as_str() {
        "-" => {
            std::io::read_to_string(std::io::stdin()).context(|| "cannot read the message").map_err(Failure::usage)?
        }
        _ => args.message,
    };
    let mut interrupts = Interrupts::catch()?;
    let deliver = async {
        while !stored.send(&id, &message).await? {
            let (runner, plan) = reload(&repo, &stored)?;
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
        true => print_json(&stored.state()?),
        false if args.detach => print(stored.id()),
        false => note(Tone::Plain, "sent:", format!("`sandfan wait {}` waits for the answer", stored.id())),
    }
    Ok(exit::SUCCESS)
}

/// A runner with the providers that the run had, and its plan with the secrets that the files still hold.
fn reload(repo: &Repo, run: &StoredRun) -> Result<(Runner, StoredPlan)> {
    let (mut plan, sources) = (run.plan()?, project::sources(Some(repo), None)?);
    let add = |sources: ConfigBuilder, table: &str| sources.reader("the run's stored plan", table.as_bytes());
    let config = plan.provider_configs().try_fold(sources, add)?.build()?;
    let file = plan.source().and_then(|path| project::sources(Some(repo), None).ok()?.file(path).ok()?.build().ok());
    plan.supply(|task, name| file.as_ref().unwrap_or(&config).variable(task, name));
    Ok((project::runner(&config, repo), plan))
}

pub(super) async fn cancel(name: Option<&str>, json: bool) -> Exit {
    let runs = Runs::new(&project::repo().await?);
    let (run, task) = match name {
        None => only(runs.live()?, "RUN").transpose().unwrap_or_else(|| runs.find(None)).map(|run| (run, None)),
        Some(name) => runs
            .find(Some(name))
            .map(|run| (run, None))
            .or_else(|_| find_task(&runs, name).map(|(run, task)| (run, Some(task.id)))),
    }
    .map_err(Failure::usage)?;
    let mut watch = run.watch(None)?;
    let is_due = |known: &TaskState| task.as_ref().is_none_or(|id| *id == known.id) && !known.status.has_ended();
    if !watch.state().tasks.iter().any(is_due) {
        note(Tone::Plain, "note:", "it has ended already");
    } else {
        run.cancel(task.as_deref()).await?;
        watch = run.watch(None)?;
        // A whole run is waited for until its workspaces are gone.
        watch.until(|_, state| task.is_some() && !state.tasks.iter().any(is_due)).await?;
    }
    let is_dead = display::warn_if_dead(!watch.news().is_over, watch.state());
    display::summarise(&run, watch.state(), json);
    Ok(if is_dead { exit::FAILED } else { exit::SUCCESS })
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
