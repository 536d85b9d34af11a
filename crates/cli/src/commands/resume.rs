use sandfan::Error;
use sandfan::runner::{Runs, TaskState, TaskStatus};

use crate::exit::{self, Exit, Failure};
use crate::output::{Tone, note};
use crate::signals::Interrupts;
use crate::{args, project};

pub(super) async fn resume(args: args::Resume, json: bool) -> Exit {
    let repo = project::repo().await?;
    let runs = Runs::new(&repo);
    let stored = runs.find(args.run.as_deref()).map_err(Failure::usage)?;
    let (runner, mut plan) = project::reload(&repo, &stored).map_err(Failure::usage)?;
    args.jobs.inspect(|jobs| plan.set_parallel(jobs.get()));
    let keeps = plan.keeps();
    if args.run.is_none() {
        let others = runs.list()?.into_iter().filter(|run| run.id() != stored.id() && !run.is_live());
        for other in others.take(100).filter(|run| run.state().is_ok_and(|state| !state.ended)) {
            note(Tone::Warning, "note:", format!("the run {0} has no runner either: `sandfan resume {0}`", other.id()));
        }
    }

    let mut interrupts = Interrupts::catch()?;
    let take_over = async {
        if args.failed { runner.resume_failed(&stored, plan).await } else { runner.resume(&stored, plan).await }
    };
    let run = tokio::select! {
        resumed = take_over => resumed.map_err(Failure::usage)?,
        _ = interrupts.next() => return Ok(exit::INTERRUPTED),
    };
    let live = || Error::invalid(format!("the run {0} has a runner: `sandfan wait {0}` waits for it", stored.id()));
    let is_good = |task: &TaskState| task.status == TaskStatus::Succeeded && (keeps || task.workspace.is_none());
    super::run::attend(run.ok_or_else(live)?, interrupts, args.detach, json, is_good).await
}
