//! The life of a task, as two functions that do no I/O and read no clock.
//!
//! [`effect`] says what is to be done in a stage. The result of that is an [`Input`], and [`decide`] turns it into
//! entries for the journal. Folding those into the task's state gives the next stage.

use sandfan_core::{ErrorKind, Hint, ObjectId, WorkspaceId};
use sandfan_plan::{Phase, TaskSpec};

use crate::store::attempt::{Entry, Note, Stage, StartedJob, Work};
use crate::store::event::{Event, Outcome, TaskStatus};
use crate::store::state::TaskState;

/// Something to do for a task. Each is safe to repeat, so another runner goes on by doing the same again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    /// Choose the id of a workspace, and the commit that it starts from.
    Choose,
    /// Create that workspace.
    Open,
    /// Get the next job ready, so that it can be journalled.
    PlanJob(Phase),
    /// Start the journalled job, unless it has started, and follow it to its end.
    RunJob(Phase),
    /// Bring the work to the host.
    Save,
    /// Fetch the last reports of a task that has no `verify` to run.
    Finish,
    /// Make sure that a workspace which is kept can be used later.
    Keep,
    /// Stop all that runs in a workspace which no runner is at work in, and save what is not saved.
    Rescue,
    /// Remove the workspace.
    Remove,
}

/// Something that has happened to a task.
#[derive(Debug)]
pub(crate) enum Input {
    /// Its workspace is to have this id, and to start from this commit.
    Chosen { workspace: WorkspaceId, base: ObjectId },
    /// Its workspace is there. One that started from a snapshot of set-up is set up already.
    Opened { is_set_up: bool },
    /// Its provider could not create or reopen its workspace.
    NotOpened(Outcome),
    /// This job is ready to start.
    JobPlanned(StartedJob),
    /// What it was doing in its stage has ended like this.
    Ended(Outcome),
    /// Its work, which ended like this, is on the host. Its agent has been given that many messages.
    Saved { outcome: Outcome, given: usize },
    /// Its workspace may hold work that could not be saved.
    NotSaved(Outcome),
    /// Its workspace is gone. What had been fetched from it is on the task's branch.
    Vanished(Outcome),
    /// Its workspace is to be gone back to, since it has a new runner, or had only given its machine back.
    Resume,
    /// It is given up, and any work of its is on the host.
    Abandon,
    /// Its workspace has been removed.
    Removed,
    /// Nothing more can be done for it in this run.
    Rest,
    /// The user wants it to start over on this provider.
    Restart { provider: String },
    /// It has a message that its agent has not been given.
    Message,
}

impl Input {
    pub(crate) fn outcome_mut(&mut self) -> Option<&mut Outcome> {
        match self {
            Self::NotOpened(outcome)
            | Self::Ended(outcome)
            | Self::Saved { outcome, .. }
            | Self::NotSaved(outcome)
            | Self::Vanished(outcome) => Some(outcome),
            _ => None,
        }
    }
}

/// What the transitions must know, beside a task's state.
pub(crate) struct Facts<'a> {
    pub(crate) task: &'a TaskSpec,
    /// Whether its agent must be installed in its workspace.
    pub(crate) installs_agent: bool,
    /// Whether the user wants workspaces kept.
    pub(crate) keeps: bool,
    pub(crate) is_cancelled: bool,
    /// Whether an earlier runner began its attempt.
    pub(crate) is_inherited: bool,
    /// Whether its workspace has had no runner, and is not to be gone back to.
    pub(crate) needs_rescue: bool,
    /// The provider that is next on its route.
    pub(crate) fallback: Option<&'a str>,
}

/// What is to be done in the task's present stage.
pub(crate) fn effect(state: &TaskState, facts: &Facts<'_>) -> Option<Effect> {
    let attempt = &state.current;
    let job = |phase| if attempt.is_in(phase) { Effect::RunJob(phase) } else { Effect::PlanJob(phase) };
    Some(match attempt.stage {
        _ if facts.needs_rescue => Effect::Rescue,
        Stage::Waiting => Effect::Choose,
        Stage::Opening => Effect::Open,
        Stage::SettingUp(phase) => job(phase),
        Stage::Working => job(Phase::Run),
        Stage::Saving => Effect::Save,
        Stage::Verifying if is_verify_due(state, facts) => job(Phase::Verify),
        Stage::Verifying => Effect::Finish,
        Stage::Removing if attempt.work() == Work::Unsaved => Effect::Rescue,
        Stage::Removing => Effect::Remove,
        Stage::Kept(_) => Effect::Keep,
        Stage::Done => return None,
    })
}

/// What the journal is to say about an input.
pub(crate) fn decide(state: &TaskState, facts: &Facts<'_>, input: Input) -> Vec<Entry> {
    let task = state.id.clone();
    let attempt = &state.current;
    let enter = |phase| Entry::from(Event::Phase { task: state.id.clone(), phase });
    match (attempt.stage, input) {
        (_, Input::Chosen { workspace, base }) => vec![Event::TaskStarted { task, workspace, base }.into()],

        (_, Input::Opened { is_set_up: true }) => vec![enter(Phase::Run)],
        (_, Input::Opened { .. }) if facts.task.prepare.is_some() => vec![enter(Phase::Prepare)],
        (_, Input::Opened { .. }) => vec![enter(phase_after_prepare(facts))],
        (_, Input::NotOpened(outcome)) if attempt.has_job() => vec![keep_unsaved(state, outcome)],
        (Stage::Waiting, Input::NotOpened(outcome)) => vec![try_again(state, facts.fallback, outcome)],
        (_, Input::NotOpened(outcome)) => vec![retry_or_end(state, facts, outcome, false)],

        // The listener hears of each phase, and of each further turn of an agent.
        (_, Input::JobPlanned(job)) if job.turn == 0 && state.phase == Some(job.phase) => {
            vec![Note::Job { task, job }.into()]
        }
        (_, Input::JobPlanned(job)) => vec![enter(job.phase), Note::Job { task, job }.into()],

        (Stage::Waiting, Input::Ended(outcome) | Input::NotSaved(outcome)) => vec![end(state, outcome)],
        (Stage::SettingUp(Phase::Prepare), Input::Ended(outcome)) if outcome.succeeded() => {
            vec![Note::Prepared { task }.into(), enter(phase_after_prepare(facts))]
        }
        (Stage::SettingUp(_), Input::Ended(outcome)) if outcome.succeeded() => vec![enter(Phase::Run)],
        (Stage::Opening | Stage::SettingUp(_), Input::Ended(outcome)) => {
            // The exit code and the output of a task are those of its work, which has not begun.
            vec![retry_or_end(state, facts, Outcome::default().followed_by(outcome), true)]
        }
        // The job may still be running, so the workspace is left as it is.
        (_, Input::Ended(outcome)) if outcome.is_unreachable() => vec![keep_unsaved(state, outcome)],
        (Stage::Working, Input::Ended(outcome)) => vec![Note::Returned { task, outcome }.into(), enter(Phase::Save)],
        (_, Input::Ended(outcome)) => vec![retry_or_end(state, facts, outcome, true)],

        (_, Input::Saved { outcome, given }) => vec![Note::Collected { task, outcome, given }.into()],
        (_, Input::NotSaved(outcome)) => vec![keep_unsaved(state, outcome)],
        (_, Input::Vanished(outcome)) => {
            let outcome = match &attempt.collected {
                // Nothing was left to do there.
                Some(collected) if !is_verify_due(state, facts) => (**collected).clone(),
                _ => outcome,
            };
            let facts = Facts { keeps: false, ..*facts };
            collected(state, &outcome).into_iter().chain([retry_or_end(state, &facts, outcome, true)]).collect()
        }

        (_, Input::Resume) => vec![Event::TaskResumed { task }.into()],
        (_, Input::Abandon) if state.status.has_ended() => {
            Vec::from_iter(collected(state, &Outcome { status: state.status, ..Outcome::default() }))
        }
        (_, Input::Abandon) => {
            let outcome = Outcome::new(TaskStatus::Cancelled, "its runner died, and it was given up");
            collected(state, &outcome).into_iter().chain([end(state, outcome)]).collect()
        }
        (_, Input::Removed) => vec![Event::Destroyed { task }.into()],
        (_, Input::Rest) => Vec::new(),
        (_, Input::Restart { provider }) => {
            vec![Event::TaskRestarted { task, provider, continues: state.is_follow_up }.into()]
        }
        (_, Input::Message) => vec![Event::TaskReopened { task }.into()],
    }
}

fn phase_after_prepare(facts: &Facts<'_>) -> Phase {
    if facts.installs_agent { Phase::Install } else { Phase::Run }
}

fn is_verify_due(state: &TaskState, facts: &Facts<'_>) -> bool {
    facts.task.verify.is_some() && state.current.collected.as_ref().is_some_and(|outcome| outcome.succeeded())
}

/// The entry which says that no work is left in the workspace, unless the journal says so already.
fn collected(state: &TaskState, outcome: &Outcome) -> Option<Entry> {
    if state.current.work() != Work::Unsaved {
        return None;
    }
    Some(Note::Collected { task: state.id.clone(), outcome: outcome.clone(), given: state.given() }.into())
}

fn end(state: &TaskState, outcome: Outcome) -> Entry {
    Event::TaskEnded { task: state.id.clone(), outcome }.into()
}

fn keep_unsaved(state: &TaskState, mut outcome: Outcome) -> Entry {
    outcome.is_unsaved = true;
    outcome.explain("the workspace is kept");
    let way_out = state.workspace.clone().map(|workspace| Hint::KeptUnsaved { workspace });
    outcome.hint = outcome.hint.or(way_out);
    end(state, outcome)
}

/// Ends an attempt that leaves no work unsaved. If its provider failed it, the task may get another.
fn retry_or_end(state: &TaskState, facts: &Facts<'_>, mut outcome: Outcome, was_opened: bool) -> Entry {
    let is_in_process = state.agent_kind.is_none() && matches!(facts.task.work, sandfan_plan::Work::Prompt { .. });
    let is_providers_fault = match outcome.error_kind {
        None | Some(ErrorKind::Cancelled | ErrorKind::InvalidInput) => false,
        // An in-process agent is lost with its runner, not with its machine.
        Some(ErrorKind::Lost) => !is_in_process,
        Some(_) => !was_opened || outcome.is_gone() || outcome.is_unreachable(),
    };
    // What a killed runner left of a create may be past saving, through no fault of the provider's.
    let is_free = !was_opened && facts.is_inherited;
    let has_tries_left = is_free || state.failures < facts.task.resilience.retries;
    let provider = if has_tries_left { Some(state.provider.as_str()) } else { facts.fallback };
    if is_providers_fault && !facts.is_cancelled && provider.is_some() {
        return try_again(state, provider, outcome);
    }
    outcome.is_kept = facts.keeps && state.current.stage != Stage::Opening && !outcome.is_gone();
    end(state, outcome)
}

/// Makes the task pending on `provider`, or ends it if there is none.
fn try_again(state: &TaskState, provider: Option<&str>, outcome: Outcome) -> Entry {
    let Some(provider) = provider else { return end(state, outcome) };
    // An agent can pick half-done work up. A command would give another result.
    let continues = state.is_follow_up || (state.agent_kind.is_some() && state.commit.is_some());
    Event::TaskRetried { task: state.id.clone(), provider: provider.into(), outcome, continues }.into()
}
