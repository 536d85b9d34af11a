//! Performs a task's effects, one at a time, and turns the result of each into an input.

mod agent;
mod function;
mod job;
mod lifetime;
mod log;
mod reports;
mod save;
mod session;

use std::sync::Arc;

use sandfan_core::{AnyWorkspace, Command, Error, Hint, Result, Workspace, WorkspaceId};
use sandfan_plan::{Phase, RunPlan, Work};

pub use self::log::job_id;
use crate::context::{RunContext, TaskContext};
use crate::host::Host;
use crate::steps::agent::PlannedTurn;

use crate::steps::reports::{Position, Reports};
use crate::steps::session::Session;
use crate::store::attempt::Stage;
use crate::store::event::Outcome;
use crate::store::recorder::Recorder;
use crate::store::runs::StoredRun;
use crate::store::state::TaskState;
use crate::transitions::{Effect, Input};

/// Performs the effects of one attempt. It holds only what another runner could get again.
pub(crate) struct Worker {
    host: Arc<dyn Host>,
    task: Arc<TaskContext>,
    /// The open workspace.
    session: Option<Session>,
    /// The agent's turn that the latest job is for.
    turn: Option<PlannedTurn>,
    /// Whether the latest job was planned by another worker, and so may have run already.
    has_inherited_job: bool,
    /// Whether a workspace that seems to have gone is looked for again.
    may_go_back: bool,
}

impl Worker {
    pub(crate) fn new(host: Arc<dyn Host>, task: TaskContext, may_go_back: bool) -> Self {
        let turn = PlannedTurn::inherited(&task);
        let has_inherited_job = task.attempt().has_job();
        Self { host, task: Arc::new(task), session: None, turn, has_inherited_job, may_go_back }
    }

    pub(crate) async fn perform(&mut self, effect: Effect) -> Input {
        let stage = self.task.attempt().stage;
        let was_open = self.session.is_some();
        let mut input = match self.try_to(effect).await {
            Ok(input) => input,
            Err(error) => Input::Ended(self.task.failure(&error)),
        };
        input = match input {
            Input::NotOpened(outcome) if outcome.is_gone() && stage == Stage::Opening => Input::NotOpened(outcome),
            // Work that has ended with any outcome is saved, and the save finds out whether the workspace is there.
            Input::Ended(outcome) if stage == Stage::Working => Input::Ended(outcome),
            Input::NotOpened(outcome) | Input::NotSaved(outcome) | Input::Ended(outcome) if outcome.is_gone() => {
                let may_go_back = self.may_go_back && (was_open || self.session.is_some());
                save::after_loss(&*self.host, &self.task, outcome, may_go_back).await
            }
            other => other,
        };
        if let Input::JobPlanned(_) = input {
            self.has_inherited_job = false;
        }
        if let Some(Outcome { error: Some(error), .. }) = input.outcome_mut() {
            *error = self.task.secrets().mask(error);
        }
        input
    }

    /// A future is as large as its largest step, for all its life. The steps are boxed to keep a waiting task small.
    async fn try_to(&mut self, effect: Effect) -> Result<Input> {
        let Self { host, task, .. } = self;
        match effect {
            // The journal has lost the line that names its workspace, and a new one would run that job again.
            Effect::Choose if task.attempt().has_job() => {
                Err(Error::other("its workspace is not known: the journal is damaged"))
            }
            Effect::Choose => {
                let (workspace, base) = host.choose(task).await?;
                Ok(Input::Chosen { workspace, base })
            }
            Effect::Keep => {
                let error = Outcome { error_kind: task.state().error_kind, ..Outcome::default() };
                let opened = self.session.take().map(Session::close);
                let reachable = if error.is_unreachable() { None } else { opened.as_ref() };
                lifetime::hold(task, reachable).await;
                host.keep(task, reachable).await;
                Ok(Input::Rest)
            }
            Effect::Rescue | Effect::Remove => {
                self.session = None;
                let Some(id) = task.attempt().workspace else { return Ok(Input::Rest) };
                let done = match effect {
                    Effect::Rescue => host.rescue(&task.run, &id).await.map(|()| Input::Abandon),
                    _ => remove(&**host, &task.run, &id).await.map(|()| Input::Removed),
                };
                Ok(done.unwrap_or_else(|error| {
                    task.advise(not_removed(&id, &error), Some(error.hint().cloned().unwrap_or(Hint::Gc)));
                    Input::Rest
                }))
            }
            _ => Box::pin(self.in_workspace(effect)).await,
        }
    }

    async fn in_workspace(&mut self, effect: Effect) -> Result<Input> {
        // Nothing is created or started before the journal is sure to say so.
        if matches!(effect, Effect::Open | Effect::RunJob(_)) {
            let flushed = self.task.run.recorder.flush().await;
            // A job that may be running must be followed to its end, also on a full disk.
            if !self.has_inherited_job {
                flushed?;
            }
        }
        let session = match &mut self.session {
            Some(session) => session,
            None => match Box::pin(Session::open(self.host.clone(), self.task.clone())).await {
                Ok(session) => self.session.insert(session),
                Err(input) => return Ok(*input),
            },
        };
        session.has_inherited_job = self.has_inherited_job;
        let session = &*session;
        Ok(match effect {
            Effect::PlanJob(phase) => Box::pin(plan_job(session, phase, &mut self.turn)).await,
            Effect::RunJob(Phase::Run) => save::at_intervals(session, Box::pin(work(session, &mut self.turn))).await,
            Effect::RunJob(Phase::Verify) => Box::pin(verify(session)).await,
            Effect::RunJob(phase) => Box::pin(set_up(session, phase)).await,
            Effect::Save => Box::pin(save::save(session)).await,
            Effect::Finish => save::finish(session, Outcome::success()).await,
            _ => Input::Opened { is_set_up: session.opened.is_set_up },
        })
    }
}

async fn plan_job(session: &Session, phase: Phase, turn: &mut Option<PlannedTurn>) -> Input {
    let Session { host, task, opened, .. } = session;
    let ready = host.before_job(task, opened, phase).await.and_then(|()| task.cancel.check());
    match (ready, task.agent()) {
        (Err(error), _) if phase == Phase::Verify => save::finish(session, task.failure(&error)).await,
        (Err(error), _) => Input::Ended(session.failure_to_start(&error)),
        (Ok(()), Some(agent)) if phase == Phase::Run => agent::plan_first_turn(session, agent, turn).await,
        (Ok(()), _) => Input::JobPlanned(job::plan(task, phase, None)),
    }
}

async fn set_up(session: &Session, phase: Phase) -> Input {
    let Session { task, opened, .. } = session;
    let mut outcome = match (phase, &task.spec().prepare, task.settings().installer_of(task.spec())) {
        (Phase::Prepare, Some(line), _) => run_line(session, phase, line).await,
        (Phase::Install, _, Some(installer)) => {
            job::run_plain(session, &opened.workspace, session.for_work(installer).cwd(".")).await
        }
        _ => Outcome::success(),
    };
    if phase == Phase::Prepare
        && outcome.succeeded()
        && !task.attempt().is_prepared
        && let Err(error) = opened.for_commands().set_aside(&task.spec().diff_options(), None).await
    {
        outcome = task.failure(&error);
    }
    if !outcome.succeeded() && !outcome.is_unreachable() {
        // Its reports may say why it failed. There is no work to keep the workspace for if they do not come.
        session.reports().fetch_last(&task.run.force_kill).await.ok();
    }
    Input::Ended(outcome)
}

async fn work(session: &Session, turn: &mut Option<PlannedTurn>) -> Input {
    let Session { task, opened, .. } = session;
    if let Some(agent) = task.agent() {
        return agent::run_turn(session, agent, turn).await;
    }
    Input::Ended(match (&task.spec().work, task.settings().function_of(task.spec())) {
        (Work::Shell(line), _) => {
            let outcome = job::run_plain(session, &opened.workspace, session.for_work(Command::shell(line))).await;
            Outcome { result: None, ..outcome }
        }
        (_, Some(function)) => function::call(session, function).await,
        (Work::Prompt { agent, .. }, None) => task.failure(&Error::invalid(format!("there is no agent `{agent}`"))),
    })
}

async fn verify(session: &Session) -> Input {
    let line = session.task.spec().verify.as_deref().unwrap_or_default();
    save::finish(session, run_line(session, Phase::Verify, line).await).await
}

/// Runs the line of `prepare` or `verify`.
async fn run_line(session: &Session, phase: Phase, line: &str) -> Outcome {
    let command = session.for_commands(Command::shell(line)).cwd(session.task.spec().folders.of(phase));
    job::run_plain(session, session.opened.for_commands(), command).await
}

/// If the journal lacked the outcome, a later runner would need the workspace to find it again.
async fn remove(host: &dyn Host, run: &RunContext, id: &WorkspaceId) -> Result<()> {
    run.recorder.flush().await.map_err(|error| error.with_hint(Hint::Resume))?;
    host.remove(run, id).await
}

fn not_removed(id: &WorkspaceId, error: &Error) -> String {
    format!("the workspace {id} could not be removed: {error:#}")
}

/// Removes a workspace that is no task's present one. One that has had no runner is rescued first.
pub(crate) async fn sweep(host: &dyn Host, run: &RunContext, id: &WorkspaceId, needs_rescue: bool) {
    let swept = async {
        if needs_rescue {
            host.rescue(run, id).await?;
        }
        remove(host, run, id).await
    };
    if let Err(error) = swept.await {
        run.recorder.notice(None, run.plan.settings.secrets.mask(&not_removed(id, &error)), Some(Hint::Gc));
    }
}

/// Brings back the reports and the output that came while a task had no runner. Its processes must have ended.
/// Returns a notice if its log stays short, which is no reason to keep the workspace.
pub async fn fetch_unread(
    workspace: &AnyWorkspace,
    task: &TaskState,
    run: &StoredRun,
    plan: &RunPlan,
    recorder: &Recorder,
) -> Result<Option<String>> {
    if !task.current.stage.is_under_way() || !task.current.has_job() {
        return Ok(None);
    }
    let secrets = &plan.settings.secrets;
    Reports { workspace, task: &task.id, recorder, secrets, position: &Position::start(task) }.fetch().await?;
    let filled = log::fill_in(workspace, run, task, secrets).await;
    Ok(filled.err().map(|error| format!("its log is cut short: {error:#}")))
}
