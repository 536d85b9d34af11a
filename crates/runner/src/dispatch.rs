//! The one loop that moves tasks on. It feeds each input to the transitions, journals what they decide, and then
//! starts the effect of the new stage, whose result is the next input.
//!
//! A new run, a resumed one and one that is given up differ only in the inputs that come first.

mod queue;
mod waiting;

use std::collections::{HashMap, VecDeque};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures::FutureExt;
use sandfan_core::{Cancel, Error, ErrorKind, WorkspaceId};
use sandfan_plan::{AgentOn, TaskSpec};
use tokio::task::JoinSet;
use tracing::Instrument;

use crate::context::mailbox::Mailbox;
use crate::context::{RunContext, TaskContext};
use crate::dispatch::queue::Queue;
use crate::host::Host;
use crate::steps::{self, Worker};
use crate::store::attempt::{Entry, Stage};
use crate::store::event::{Event, Outcome, TaskStatus};
use crate::store::inbox::{self, Request};
use crate::store::state::{TaskState, is_kept};
use crate::transitions::{self, Effect, Facts, Input};

/// How often in a row a task goes back to a workspace that seemed to have gone.
const MAX_RETURNS: u32 = 5;

/// What is given up of a run that has no runner.
#[derive(Clone, Debug, Default)]
pub struct Abandon {
    /// These workspaces are stopped, saved and removed, and their tasks are cancelled.
    pub workspaces: Vec<WorkspaceId>,
    /// These tasks are cancelled if they have no workspace.
    pub tasks: Vec<String>,
}

/// What the dispatcher knows of a task, beside what is in the journal.
struct Tracked {
    mailbox: Arc<Mailbox>,
    cancel: Cancel,
    /// The names of its providers, in order.
    route: Vec<String>,
    /// The worker of its attempt, except while that performs an effect.
    worker: Option<Box<Worker>>,
    activity: Activity,
    /// How many of its dependencies are known to have ended.
    dependencies_ended: usize,
    needs_pause: bool,
    needs_rescue: bool,
    is_inherited: bool,
    returns: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Activity {
    /// Nothing is to be done for it, unless it gets a message.
    Resting,
    /// It waits for its next effect to be started.
    Ready,
    /// An effect or a pause is under way.
    Busy,
}

/// What a background task of the dispatcher's returns.
enum Finished {
    Effect { index: usize, worker: Box<Worker>, input: Input },
    Pause { index: usize },
    Sweep,
}

pub(crate) struct Dispatcher {
    run: Arc<RunContext>,
    host: Arc<dyn Host>,
    /// In the plan's order.
    tasks: Vec<Tracked>,
    positions: HashMap<String, usize>,
    queue: Queue,
    /// For each task, those that wait for it to end.
    waiters: HashMap<usize, Vec<usize>>,
    /// The tasks that may be able to move on.
    to_advance: VecDeque<usize>,
    background: JoinSet<Finished>,
    /// The providers that did not answer at the start, and why.
    down: HashMap<String, Error>,
    /// Each program whose credentials have been refused, and in which task.
    refused: HashMap<String, String>,
    /// Whether it only stops, saves and removes.
    is_abandoning: bool,
}

impl Dispatcher {
    pub(crate) fn new(run: Arc<RunContext>, host: Arc<dyn Host>, down: HashMap<String, Error>) -> Self {
        let settings = &run.plan.settings;
        let track = |spec: &TaskSpec| {
            let state = run.recorder.task(&spec.id);
            Tracked {
                mailbox: Arc::new(Mailbox::new(&state)),
                cancel: run.cancel.child(),
                route: settings
                    .route(spec)
                    .unwrap_or_default()
                    .providers
                    .iter()
                    .map(|named| named.name.clone())
                    .collect(),
                worker: None,
                activity: Activity::Resting,
                dependencies_ended: 0,
                needs_pause: false,
                needs_rescue: false,
                is_inherited: state.current.stage.is_under_way(),
                returns: 0,
            }
        };
        let mut dispatcher = Self {
            tasks: run.plan.tasks.iter().map(track).collect(),
            positions: run.plan.tasks.iter().enumerate().map(|(index, spec)| (spec.id.clone(), index)).collect(),
            queue: Queue::new(run.parallel, &settings.providers),
            waiters: HashMap::new(),
            to_advance: VecDeque::new(),
            background: JoinSet::new(),
            down,
            refused: HashMap::new(),
            is_abandoning: false,
            run,
            host,
        };
        dispatcher.note_removed_workspaces();
        dispatcher
    }

    /// Sees every task through that has not ended, clears up after an earlier runner, and ends the run.
    pub(crate) async fn run_all(mut self) {
        self.host.begin_run(&self.run).await;
        let keeps_all = self.run.plan.settings.keep;
        let mut left_over = self.host.workspaces(&self.run);
        left_over.retain(|id| !self.run.recorder.read(|run| is_kept(run, id, keeps_all)));
        for index in 0..self.tasks.len() {
            let state = self.state(index);
            if state.current.stage.is_under_way() {
                left_over.retain(|id| state.current.workspace.as_ref() != Some(id));
            }
            match state.current.stage {
                Stage::Waiting | Stage::Kept(_) => self.wake(index),
                Stage::Removing | Stage::Done => self.to_advance.push_back(index),
                _ => {
                    // It runs already, whatever the limits are now.
                    self.queue.occupy(index, &state.provider);
                    self.wake(index);
                }
            }
        }
        self.rescue(left_over);
        self.until_all_rest().await;
        self.end_run().await;
    }

    /// Stops, saves and removes, and starts nothing. The run ends if none of its tasks is left pending.
    pub(crate) async fn abandon(mut self, abandon: Abandon) {
        self.is_abandoning = true;
        for index in Vec::from_iter(abandon.tasks.iter().filter_map(|id| self.positions.get(id).copied())) {
            let state = self.state(index);
            if !state.status.has_ended() && !self.has_record(state.current.workspace.as_ref()) {
                self.feed(index, Input::Abandon);
            }
        }
        self.rescue(abandon.workspaces);
        self.until_all_rest().await;
        if self.run.recorder.read(|run| !run.ended && run.tasks.iter().all(|task| task.status.has_ended())) {
            self.run.force_kill.cancel();
            self.end_run().await;
        }
    }

    async fn end_run(&self) {
        self.host.end_run(&self.run).await;
        self.run.recorder.record(Event::RunEnded);
    }

    /// Has workspaces that no runner is at work in saved and removed.
    fn rescue(&mut self, workspaces: Vec<WorkspaceId>) {
        let owners: HashMap<_, _> = self.run.recorder.read(|run| {
            let owner = |task: &TaskState| Some((task.current.workspace.clone()?, *self.positions.get(&task.id)?));
            run.tasks.iter().filter(|task| task.current.stage != Stage::Done).filter_map(owner).collect()
        });
        for id in workspaces {
            match owners.get(&id) {
                Some(&index) => {
                    self.tasks[index].needs_rescue = true;
                    self.wake(index);
                }
                None => self.sweep(id, true),
            }
        }
    }

    async fn until_all_rest(&mut self) {
        let run = self.run.clone();
        let mut ticks = tokio::time::interval(inbox::POLL);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let mut is_cancelled = false;
        loop {
            self.advance_all();
            if self.background.is_empty() {
                break self.note_removed_workspaces();
            }
            tokio::select! {
                biased;
                () = run.cancel.cancelled(), if !is_cancelled => {
                    is_cancelled = true;
                    self.to_advance.extend(0..self.tasks.len());
                }
                // A run that is ending leaves messages to the next runner.
                _ = ticks.tick(), if !is_cancelled && !self.is_abandoning => {
                    inbox::take_all(&run.stored, |request| self.handle(request));
                }
                Some(finished) = self.background.join_next() => match finished {
                    Ok(Finished::Effect { index, worker, input }) => {
                        self.tasks[index].worker = Some(worker);
                        self.tasks[index].activity = Activity::Ready;
                        self.feed(index, input);
                    }
                    Ok(Finished::Pause { index }) => {
                        self.tasks[index].activity = Activity::Ready;
                        self.to_advance.push_back(index);
                    }
                    Ok(Finished::Sweep) | Err(_) => {}
                },
            }
        }
    }

    /// Carries out what another process has asked for.
    pub(crate) fn handle(&mut self, request: Request) {
        match request {
            Request::Cancel { task: None } => self.run.cancel.cancel(),
            Request::Cancel { task: Some(id) } => {
                let Some(&index) = self.positions.get(&id) else { return };
                self.tasks[index].cancel.cancel();
                self.to_advance.push_back(index);
            }
            Request::Send { task, message } => {
                let Some(&index) = self.positions.get(&task) else { return };
                self.run.recorder.record(Event::Message { task, text: self.run.plan.settings.secrets.mask(&message) });
                self.tasks[index].mailbox.post(message);
                self.to_advance.push_back(index);
            }
            Request::Saved { task, saved } => self.run.recorder.saved(&task, saved),
        }
    }

    /// Journals what follows from an input. Nothing else changes a task's stage.
    pub(crate) fn feed(&mut self, index: usize, input: Input) {
        let state = self.state(index);
        match &input {
            Input::Rest => self.rest(index),
            Input::Abandon => self.tasks[index].needs_rescue = false,
            // An agent that has run says itself that it was refused. Any other such error is the provider's.
            Input::Ended(Outcome { error_kind: Some(ErrorKind::Auth), exit_code: Some(_), .. }) => {
                if let Some(agent) = self.run.plan.settings.agent_of(self.spec(index)) {
                    self.refused.insert(agent.program().into(), state.id.clone());
                }
            }
            _ => {}
        }
        for entry in transitions::decide(&state, &self.facts(index, &state), input) {
            let event = if let Entry::Event(event) = &entry { Some(event.clone()) } else { None };
            self.run.recorder.record(entry);
            if let Some(event) = event {
                self.keep_in_step(index, &state, &event);
            }
        }
        self.to_advance.push_back(index);
    }

    /// Keeps what is not in the journal in step with an event that has just been written. `before` is the task's state until then.
    fn keep_in_step(&mut self, index: usize, before: &TaskState, event: &Event) {
        let tracked = &mut self.tasks[index];
        match event {
            Event::TaskEnded { outcome, .. } => {
                // Otherwise the same failure could reopen it again and again.
                if !outcome.succeeded() && !tracked.mailbox.take_all().is_empty() {
                    let text = "it ended before its agent was given the latest message: send that again";
                    self.run.recorder.notice(Some(&before.id), text.into(), None);
                }
                if self.run.plan.settings.fail_fast
                    && matches!(outcome.status, TaskStatus::Failed | TaskStatus::TimedOut)
                {
                    self.run.cancel.cancel();
                }
                self.to_advance.extend(self.waiters.remove(&index).unwrap_or_default());
            }
            Event::TaskResumed { .. } => {
                tracked.returns += u32::from(tracked.worker.take().is_some());
                tracked.mailbox.rewind(self.run.recorder.task(&before.id).given());
            }
            Event::TaskRetried { .. } | Event::TaskRestarted { .. } | Event::TaskReopened { .. } => {
                let state = self.run.recorder.task(&before.id);
                tracked.worker = None;
                tracked.is_inherited = false;
                tracked.dependencies_ended = 0;
                tracked.needs_pause = state.failures > 0;
                tracked.mailbox.rewind(state.given());
                self.queue.leave(index);
                // A provider that is down can take minutes to say that it cannot remove it, so the task does not wait.
                if let (Event::TaskRetried { .. }, Some(id)) = (event, &before.current.workspace) {
                    self.sweep(id.clone(), false);
                }
            }
            _ => {}
        }
    }

    fn advance_all(&mut self) {
        loop {
            while let Some(index) = self.to_advance.pop_front() {
                self.advance(index);
            }
            let Some(index) = self.queue.admit() else { return };
            let state = self.state(index);
            match self.obstacle(index) {
                Some(reason) if state.base.is_none() => self.give_up(index, &state, reason),
                _ => self.start(index, Effect::Choose),
            }
        }
    }

    /// Starts the task's next effect, if it is ready for one. It does no harm to call this at any time.
    fn advance(&mut self, index: usize) {
        let state = self.state(index);
        let tracked = &mut self.tasks[index];
        match tracked.activity {
            Activity::Busy => {}
            Activity::Resting if state.status.has_ended() && tracked.mailbox.has_mail() && !self.is_abandoning => {
                tracked.cancel = self.run.cancel.child();
                tracked.returns = 0;
                self.wake(index);
                self.feed(index, Input::Message);
            }
            Activity::Resting => {}
            Activity::Ready => match transitions::effect(&state, &self.facts(index, &state)) {
                Some(Effect::Choose) => self.wait_for_turn(index, &state),
                Some(effect) => self.start(index, effect),
                None => self.feed(index, Input::Rest),
            },
        }
    }

    fn start(&mut self, index: usize, effect: Effect) {
        let tracked = &mut self.tasks[index];
        tracked.activity = Activity::Busy;
        let mut worker = tracked.worker.take().unwrap_or_else(|| {
            let task = TaskContext::new(self.run.clone(), index, tracked.cancel.clone(), tracked.mailbox.clone());
            Box::new(Worker::new(self.host.clone(), task, tracked.returns < MAX_RETURNS))
        });
        let perform = async move {
            let input = match AssertUnwindSafe(worker.perform(effect)).catch_unwind().await {
                Ok(input) => input,
                Err(_) if matches!(effect, Effect::Keep | Effect::Rescue | Effect::Remove) => Input::Rest,
                Err(_) => Input::NotSaved(Outcome::new(TaskStatus::Failed, "sandfan or the provider panicked")),
            };
            Finished::Effect { index, worker, input }
        };
        let span = tracing::info_span!("task", id = self.spec(index).id);
        self.background.spawn(perform.instrument(span));
    }

    /// Removes a workspace that is no task's present one.
    fn sweep(&mut self, id: WorkspaceId, needs_rescue: bool) {
        let (host, run) = (self.host.clone(), self.run.clone());
        self.background.spawn(async move {
            steps::sweep(&*host, &run, &id, needs_rescue).await;
            Finished::Sweep
        });
    }

    fn wake(&mut self, index: usize) {
        if self.tasks[index].activity == Activity::Resting {
            self.tasks[index].activity = Activity::Ready;
            self.count_for_budget(index, 1);
            self.to_advance.push_back(index);
        }
    }

    fn rest(&mut self, index: usize) {
        let tracked = &mut self.tasks[index];
        tracked.activity = Activity::Resting;
        tracked.worker = None;
        tracked.needs_rescue = false;
        self.queue.leave(index);
        self.count_for_budget(index, -1);
    }

    fn count_for_budget(&self, index: usize, change: isize) {
        if let Some(budget) = &self.run.budget
            && self.run.plan.settings.agent_of(self.spec(index)).is_some()
        {
            budget.expect(change);
        }
    }

    /// A workspace may have been removed by hand, or by a runner that died before it could say so.
    fn note_removed_workspaces(&mut self) {
        for index in 0..self.tasks.len() {
            let state = self.state(index);
            if state.status.has_ended() && state.workspace.is_some() && !self.has_record(state.workspace.as_ref()) {
                self.feed(index, Input::Removed);
            }
        }
    }

    fn has_record(&self, workspace: Option<&WorkspaceId>) -> bool {
        workspace.is_some_and(|id| self.host.has_record(id).unwrap_or(true))
    }

    fn spec(&self, index: usize) -> &TaskSpec {
        &self.run.plan.tasks[index]
    }

    pub(crate) fn state(&self, index: usize) -> TaskState {
        self.run.recorder.task(&self.spec(index).id)
    }

    fn facts(&self, index: usize, state: &TaskState) -> Facts<'_> {
        let (task, tracked, settings) = (self.spec(index), &self.tasks[index], &self.run.plan.settings);
        let isolates = settings.provider(&state.provider).is_ok_and(|named| named.isolates());
        let mut later_providers = tracked.route.iter().skip_while(|name| **name != state.provider).skip(1);
        Facts {
            task,
            installs_agent: isolates && task.agent_on != AgentOn::Host && settings.installer_of(task).is_some(),
            keeps: settings.keep,
            is_cancelled: tracked.cancel.is_cancelled(),
            is_inherited: tracked.is_inherited,
            needs_rescue: tracked.needs_rescue,
            fallback: later_providers.find(|name| !self.down.contains_key(*name)).map(String::as_str),
        }
    }
}
