//! Takes over a run that has no runner: to finish it, to run its failures again, for a follow-up, or to give it up.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use sandfan_core::{Error, Hint, Result};
use sandfan_plan::{Routed, RunPlan, Settings, StoredPlan, in_order};

use crate::context::RunContext;
use crate::dispatch::{Abandon, Dispatcher};
use crate::host::Host;
use crate::run::Run;
use crate::store::event::{Event, Outcome, TaskStatus};
use crate::store::inbox::Request;
use crate::store::recorder::Recorder;
use crate::store::runs::StoredRun;
use crate::store::state::{RunState, TaskState};
use crate::transitions::Input;

/// Why a run is resumed. It is finished in any case.
#[derive(Clone, Copy, Debug)]
pub enum Purpose<'a> {
    /// To finish it, and to try again what could not be saved.
    Finish,
    /// To start each task over that has not succeeded.
    Rerun,
    /// To give a task's agent a message.
    FollowUp {
        /// The task.
        task: &'a str,
        /// The message.
        message: &'a str,
    },
}

/// Goes on with a run in the background. Returns `None` if another runner has it.
pub async fn resume(
    settings: &Settings,
    stored: &StoredRun,
    plan: &StoredPlan,
    purpose: Purpose<'_>,
    host: Arc<dyn Host>,
) -> Result<Option<Run>> {
    // The checks come before the lock, so that a run which cannot go on never seems live.
    let state = stored.state()?;
    if let Purpose::FollowUp { task, message } = purpose {
        state.check_message(task, message)?;
    }
    let mut plan = RunPlan::load(settings, plan)?;
    plan.settings.fail_fast &= !state.ended;
    for id in state.tasks.iter().filter(|task| task.has_unsaved_work()).filter_map(|task| task.workspace.as_ref()) {
        host.has_record(id)?;
    }
    let routed = routes(&plan, &state, &due(&plan, &state, purpose, &*host))?;
    plan.settings.check_credentials(&routed)?;
    let has_work = |id: &str| state.task(id).is_some_and(TaskState::has_unsaved_work);
    let down = Settings::check_providers_again(&routed, has_work).await?;
    let parallel = plan.settings.parallel_for(&routed);

    let Some(recorder) = Recorder::reopen(stored).await? else { return Ok(None) };
    let events = recorder.listen();
    let run = RunContext::new(plan, stored.clone(), recorder, parallel)?;
    Ok(Some(Run::spawn(run.clone(), take_over(run, host, down, purpose), events)))
}

/// Gives up part of a run whose journal the caller holds.
pub async fn abandon(
    plan: RunPlan,
    stored: &StoredRun,
    recorder: Recorder,
    what: Abandon,
    host: Arc<dyn Host>,
) -> Result<()> {
    let run = RunContext::new(plan, stored.clone(), recorder, 1)?;
    Dispatcher::new(run, host, HashMap::new()).abandon(what).await;
    Ok(())
}

/// Makes a dispatcher, and gives it the input for each task that is due.
pub(crate) fn take_over(
    run: Arc<RunContext>,
    host: Arc<dyn Host>,
    down: HashMap<String, Error>,
    purpose: Purpose<'_>,
) -> Dispatcher {
    let due = due(&run.plan, &run.recorder.read(RunState::clone), purpose, &*host);
    let due = Vec::from_iter(run.plan.tasks.iter().enumerate().filter(|(_, task)| due.contains(&task.id)));
    run.recorder.record(Event::RunResumed { tasks: due.iter().map(|(_, task)| task.id.clone()).collect() });
    let mut dispatcher = Dispatcher::new(run.clone(), host, down);
    for (index, task) in due {
        let state = dispatcher.state(index);
        if is_for_follow_up(&state, purpose) {
            continue;
        } else if state.has_unsaved_work() {
            dispatcher.feed(index, Input::Resume);
        } else if state.status.has_ended() && state.status != TaskStatus::Succeeded {
            dispatcher.feed(index, Input::Restart { provider: task.provider.clone().unwrap_or(state.provider) });
        }
    }
    if let Purpose::FollowUp { task, message } = purpose {
        dispatcher.handle(Request::Send { task: task.into(), message: message.into() });
    }
    dispatcher
}

/// Whether a task that has ended is due only because of a message, which will reopen it.
fn is_for_follow_up(task: &TaskState, purpose: Purpose<'_>) -> bool {
    let was_unreachable = Outcome { error_kind: task.error_kind, ..Outcome::default() }.is_unreachable();
    let may_still_run = task.has_unsaved_work() && was_unreachable;
    match purpose {
        _ if !task.status.has_ended() => false,
        Purpose::FollowUp { task: id, .. } if id == task.id && !may_still_run => true,
        // Its last runner died before it could reopen it.
        Purpose::Finish | Purpose::FollowUp { .. } => task.has_mail() && !task.has_unsaved_work(),
        Purpose::Rerun => false,
    }
}

/// The ids of the tasks that are to be seen through.
fn due(plan: &RunPlan, run: &RunState, purpose: Purpose<'_>, host: &dyn Host) -> HashSet<String> {
    let mut due = HashSet::new();
    // Those that are yet to end, or to end again. A runner may have died after it had revived only some.
    let mut unsettled = HashSet::new();
    for (task, state) in in_order(&plan.tasks, &run.tasks) {
        let is_revived = match purpose {
            _ if !state.status.has_ended() => false,
            Purpose::Rerun => state.status != TaskStatus::Succeeded,
            Purpose::Finish if state.status == TaskStatus::Skipped => {
                task.after.iter().any(|id| unsettled.contains(id))
            }
            Purpose::Finish => {
                state.has_unsaved_work() && state.workspace.iter().any(|id| host.has_record(id).unwrap_or(true))
            }
            Purpose::FollowUp { task, .. } => task == state.id,
        };
        if is_revived || !state.status.has_ended() {
            unsettled.insert(&task.id);
        }
        if unsettled.contains(&task.id) || state.has_mail() {
            due.insert(task.id.clone());
        }
    }
    due
}

/// The providers that each task which is due may yet use. Fails if such a task cannot be run from here.
fn routes<'a>(plan: &'a RunPlan, run: &RunState, due: &HashSet<String>) -> Result<Vec<Routed<'a>>> {
    let mut routed = Vec::new();
    for (task, state) in plan.tasks.iter().zip(&run.tasks).filter(|(task, _)| due.contains(&task.id)) {
        let agent = task.agent_name();
        if plan.functions.iter().any(|name| name == agent) && !plan.settings.functions.contains_key(agent) {
            let message =
                format!("the agent `{agent}` is part of the program that started this run: resume it from there");
            return Err(Error::invalid(message).with_hint(Hint::Cancel { run: run.run.clone() }));
        }
        plan.settings.check_alone(task)?;
        let mut providers = plan.settings.route(task).unwrap_or_default().providers;
        let present = providers.iter().position(|named| named.name == state.provider).ok_or_else(|| {
            Error::invalid(format!("task `{}`: its provider `{}` can no longer be used", state.id, state.provider))
        })?;
        if state.has_unsaved_work() {
            providers = vec![providers[present]];
        } else if !state.status.has_ended() {
            providers.drain(..present);
        }
        routed.push((task, providers));
    }
    Ok(routed)
}
