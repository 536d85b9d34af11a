//! Runs an agent's program, one turn of its conversation at a time.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use sandfan_agents::{Agent, Conversation, Failure, Next, Place, Request};
use sandfan_core::{Bytes, ErrorKind, Result, Workspace};
use sandfan_plan::{Phase, Share};
use sandfan_process::reports;

use crate::context::TaskContext;
use crate::steps::job::{self, JobSpec, LAST_WORDS};
use crate::steps::session::Session;
use crate::store::attempt::StopReason;
use crate::store::event::{Event, Outcome, TaskStatus, now};
use crate::transitions::Input;

/// A turn whose job is in the journal.
#[derive(Default)]
pub(super) struct PlannedTurn {
    conversation: Conversation,
    /// What it may spend of the run's budget.
    share: Option<Share>,
}

impl PlannedTurn {
    /// The turn that an earlier runner left, if the agent may still be at it.
    pub(super) fn inherited(task: &TaskContext) -> Option<Self> {
        let own_secrets = task.spec().secrets();
        let conversation = task.attempt().conversation()?.map_texts(|text| task.secrets().restore(text, &own_secrets));
        let share = task.run.budget.as_ref().zip(conversation.allowed).map(|(budget, dollars)| budget.reclaim(dollars));
        Some(Self { conversation, share })
    }
}

/// Opens the conversation with the task's prompt, or in a follow-up with the new messages.
pub(super) async fn plan_first_turn(session: &Session, agent: &Agent, planned: &mut Option<PlannedTurn>) -> Input {
    let Session { host, task, opened, .. } = session;
    let state = task.state();
    let prompt = task.spec().work.text();
    let told_before = &state.messages[..task.mailbox.given().min(state.messages.len())];
    let news = task.mailbox.take_all();
    let mut conversation;
    if state.is_follow_up {
        let message = news.join("\n\n") + &opened.briefing;
        conversation = Conversation::follow_up(prompt, told_before, state.result.as_deref(), message);
        conversation.session = host.restore_conversation(task, opened).await;
    } else {
        conversation = Conversation::new([vec![prompt.to_owned()], news].concat().join("\n\n") + &opened.briefing);
        conversation.is_interrupted = state.current.continues;
    }
    conversation.cost = state.cost;
    conversation.charged = state.charged;
    conversation.has_unknown_cost = state.cost.is_none() && state.session.is_some();
    plan_turn(session, agent, conversation, planned).await
}

/// Gets the next turn ready, unless the agent's time or money has run out.
async fn plan_turn(
    session: &Session,
    agent: &Agent,
    mut conversation: Conversation,
    planned: &mut Option<PlannedTurn>,
) -> Input {
    let task = &session.task;
    let share = match allow_spending(task, agent, &mut conversation).await {
        Ok(share) => share,
        Err(outcome) => return end(conversation, *outcome),
    };
    conversation.given = task.mailbox.given();
    let write_files = async {
        for (path, content) in describe(session, agent, &conversation)?.1 {
            session.opened.workspace.files().write(path, content).await?;
        }
        task.cancel.check()
    };
    if let Err(error) = write_files.await {
        return end(conversation, session.failure_to_start(&error));
    }
    let stored = conversation.map_texts(|text| task.secrets().withhold(text));
    *planned = Some(PlannedTurn { conversation, share });
    Input::JobPlanned(job::plan(task, Phase::Run, Some(stored)))
}

/// Sets what the next turn may cost. Fails with the outcome of a task that may not take another.
async fn allow_spending(
    task: &TaskContext,
    agent: &Agent,
    conversation: &mut Conversation,
) -> Result<Option<Share>, Box<Outcome>> {
    let spec = task.spec();
    let over =
        |whose, dollars| Outcome::new(TaskStatus::Failed, format!("{whose} reached its `max_cost` of ${dollars}"));
    let spent = conversation.charged - task.state().forgiven;
    if let Some(dollars) = spec.limits.max_cost.filter(|&dollars| spent >= dollars) {
        return Err(over("it", dollars).into());
    } else if spec.timeout.is_some_and(|limit| conversation.worked >= limit) {
        return Err(job::cut_short(task, Phase::Run, StopReason::Overdue).into());
    }
    conversation.allowed = agent.limits(&spec.limits).max_cost.map(|dollars| dollars - spent);
    let Some(budget) = &task.run.budget else { return Ok(None) };
    let share = task.cancel.unless(async { Ok(budget.share(conversation.allowed.unwrap_or(f64::MAX)).await) }).await;
    let share = share.map_err(|error| task.failure(&error))?.ok_or_else(|| over("the run", budget.total))?;
    conversation.allowed = Some(share.dollars);
    Ok(Some(share))
}

/// The job of the conversation's next turn, and the files that it reads.
fn describe(session: &Session, agent: &Agent, conversation: &Conversation) -> Result<(JobSpec, Vec<(PathBuf, Bytes)>)> {
    let Session { task, opened, .. } = session;
    let spec = task.spec();
    let place = match opened.remote {
        Some(_) => Place::PairedFolder,
        None if task.is_isolated() => Place::Sandbox,
        None => Place::Folder,
    };
    let limits = conversation.limits(agent.limits(&spec.limits));
    let max_tool_calls = agent.max_tool_calls(&limits);
    let prompt = conversation.prompt();
    let folder: PathBuf = opened.workspace.files().root().join(&spec.folders.dir).components().collect();
    let mut request = Request::new(&prompt, &folder, opened.workspace.files().scratch())
        .place(place)
        .limits(limits)
        .resume(conversation.session.as_deref(), &conversation.recap);
    if agent.has_shell(&spec.limits) {
        request = request.helper(reports::PROGRAM);
    }
    let invocation = agent.invocation(&request)?;
    let mut command = task.env.add_agents(session.for_work(invocation.command.env("BASH_ENV", reports::BASH_ENV)));
    let time_left = spec.timeout.map(|limit| limit.saturating_sub(conversation.worked));
    if let Some(left) = time_left {
        command = command.timeout(left.saturating_add(LAST_WORDS));
    }
    Ok((JobSpec { command, transcript: agent.transcript(&request), max_tool_calls, time_left }, invocation.files))
}

/// Runs the planned turn, and plans another if one is due.
pub(super) async fn run_turn(session: &Session, agent: &Agent, planned: &mut Option<PlannedTurn>) -> Input {
    let task = &session.task;
    let PlannedTurn { mut conversation, share } = planned.take().unwrap_or_default();
    let run = async { job::run(session, &session.opened.workspace, describe(session, agent, &conversation)?.0).await };
    let (mut outcome, turn) = match run.await {
        Ok(ended) => ended,
        Err(error) => return end(conversation, session.failure_to_start(&error)),
    };
    if let (Some(share), Some(cost)) = (share, turn.known_cost(agent)) {
        share.settle(cost);
    }
    if turn.failure == Some(Failure::Auth) {
        outcome.error_kind = Some(ErrorKind::Auth);
    }
    match conversation.end_turn(agent, turn, SystemTime::now()) {
        Next::Again(pause) => {
            job::stop_leftovers(session).await;
            if let Some(why) = wait_out_rate_limit(session, pause).await {
                return end(conversation, job::cut_short(task, Phase::Run, why));
            }
        }
        Next::Done if outcome.succeeded() && task.mailbox.has_mail() => {
            job::stop_leftovers(session).await;
            conversation.reply(outcome.result.as_deref(), task.mailbox.take_all().join("\n\n"));
        }
        Next::Done => return end(conversation, outcome),
    }
    plan_turn(session, agent, conversation, planned).await
}

/// Returns why the task was stopped meanwhile, if it was.
async fn wait_out_rate_limit(session: &Session, pause: Duration) -> Option<StopReason> {
    let task = &session.task;
    if pause.is_zero() {
        return None;
    }
    task.run.recorder.record(Event::Waiting { task: task.spec().id.clone(), until: now() + pause.as_millis() as i64 });
    tokio::select! {
        () = tokio::time::sleep(pause) => None,
        () = task.cancel.cancelled() => Some(StopReason::Cancelled),
        () = session.expiring.cancelled() => Some(StopReason::Expiring),
    }
}

/// Ends the work with `outcome`, and with the cost and the session of the whole conversation.
fn end(conversation: Conversation, outcome: Outcome) -> Input {
    let cost = if conversation.has_unknown_cost { None } else { conversation.cost };
    Input::Ended(Outcome { cost, charged: conversation.charged, session: conversation.session, ..outcome })
}
