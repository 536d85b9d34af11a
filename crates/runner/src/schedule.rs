//! Starts each task the moment that its own dependencies have ended and a slot is free, and
//! carries out what others ask of the run.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, PoisonError};

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use sandfan_agents::Agent;
use sandfan_core::text::shorten;
use sandfan_core::{Cancel, ObjectId};
use tokio::sync::{Semaphore, watch};
use tracing::Instrument;

use crate::attempt::Attempt;
use crate::budget::Budget;
use crate::environment::Environment;
use crate::inbox::{self, Request};
use crate::recorder::Recorder;
use crate::{Event, Outcome, Plan, Runner, StoredRun, Task, TaskStatus, Workspaces};

/// How many characters of a message the journal keeps.
const MAX_RECORDED: usize = 16 * 1024;

/// What the tasks of a run share.
pub(crate) struct Shared {
    pub(crate) runner: Runner,
    pub(crate) workspaces: Workspaces,
    pub(crate) base: ObjectId,
    /// No ref of the user's leads to the base.
    pub(crate) base_is_loose: bool,
    pub(crate) against: Option<ObjectId>,
    pub(crate) budget: Option<Budget>,
    /// Each program whose credentials have been refused, and in which task.
    pub(crate) refused: Mutex<HashMap<String, String>>,
    pub(crate) stored: StoredRun,
    pub(crate) recorder: Recorder,
    pub(crate) cancel: Cancel,
    pub(crate) hurry: Cancel,
}

impl Shared {
    pub(crate) fn refuse(&self, agent: &Agent, task: &str) {
        self.refused.lock().unwrap_or_else(PoisonError::into_inner).insert(agent.program().into(), task.into());
    }

    /// Why a task would be started in vain.
    fn obstacle(&self, task: &Task) -> Option<String> {
        let program = self.runner.agent_of(task)?.program();
        if let Some(other) = self.refused.lock().unwrap_or_else(PoisonError::into_inner).get(program) {
            return Some(format!("the credentials of `{program}` were refused in `{other}`"));
        }
        let budget = self.budget.as_ref().filter(|budget| budget.is_spent())?;
        Some(format!("the run reached its `max_cost` of ${}", budget.total))
    }
}

/// Where one task is reached, over all its attempts.
#[derive(Default)]
pub(crate) struct Desk {
    status: watch::Sender<TaskStatus>,
    /// The messages that its agent is yet to be given.
    pub(crate) mail: watch::Sender<Vec<String>>,
    cancel: watch::Sender<Cancel>,
}

impl Desk {
    /// Takes messages out of the mail, in order, for as long as `accept` does.
    pub(crate) fn take_while(&self, mut accept: impl FnMut(&String) -> bool) -> Vec<String> {
        let mut taken = Vec::new();
        self.mail.send_if_modified(|mail| {
            taken.extend(mail.drain(..mail.iter().take_while(|message| accept(message)).count()));
            false
        });
        taken
    }

    pub(crate) fn put_back(&self, messages: Vec<String>) {
        self.mail.send_modify(|mail| drop(mail.splice(..0, messages)));
    }

    pub(crate) fn cancel(&self) -> Cancel {
        self.cancel.borrow().clone()
    }

    pub(crate) fn cancelled(&self, shared: &Shared) -> Outcome {
        let what = if shared.cancel.is_cancelled() { "run" } else { "task" };
        Outcome::new(TaskStatus::Cancelled, format!("the {what} was cancelled"))
    }

    /// Only an attempt's first outcome counts.
    pub(crate) fn announce(&self, shared: &Shared, task: &str, outcome: Outcome) {
        if self.status.borrow().has_ended() {
            return;
        }
        let status = outcome.status;
        // Otherwise the same failure could reopen it again and again.
        if status != TaskStatus::Succeeded && !self.take_while(|_| true).is_empty() {
            shared.recorder.notice(task, "it ended before its agent was given the latest message: send that again");
        }
        shared.recorder.record(Event::TaskEnded { task: task.into(), outcome });
        if shared.runner.fail_fast && matches!(status, TaskStatus::Failed | TaskStatus::TimedOut) {
            shared.cancel.cancel();
        }
        self.status.send_replace(status);
    }

    async fn ended(&self) -> TaskStatus {
        self.status.subscribe().wait_for(|status| status.has_ended()).await.map_or(TaskStatus::Failed, |status| *status)
    }
}

pub(crate) struct Board {
    shared: Arc<Shared>,
    order: Vec<String>,
    tasks: HashMap<String, (Task, Arc<Desk>)>,
    slots: Semaphore,
    provider_slots: HashMap<String, Semaphore>,
}

impl Board {
    pub(crate) fn new(shared: Arc<Shared>, plan: Plan, parallel: usize) -> Self {
        let slots = |count: usize| Semaphore::new(count.clamp(1, Plan::MAX_TASKS));
        let seat = |task: Task| {
            let desk = Desk::default();
            desk.status.send_replace(shared.recorder.task(&task.id).status);
            desk.cancel.send_replace(shared.cancel.child());
            (task.id.clone(), (task, Arc::new(desk)))
        };
        let pools = shared.runner.pools.iter();
        Self {
            order: plan.tasks.iter().map(|task| task.id.clone()).collect(),
            tasks: plan.tasks.into_iter().map(seat).collect(),
            slots: slots(parallel),
            provider_slots: pools
                .map(|pool| (pool.name.clone(), slots(pool.max_parallel.unwrap_or(usize::MAX))))
                .collect(),
            shared,
        }
    }

    /// Sees every task through that has not ended.
    pub(crate) async fn run(self) {
        let is_due = |id: &&String| !self.tasks[*id].1.status.borrow().has_ended();
        let mut busy: HashSet<_> = self.order.iter().filter(is_due).collect();
        // These are first polled in the plan's order, and semaphores are fair, so that is the order of the queue.
        let mut work: FuturesUnordered<_> = self.order.iter().filter(is_due).map(|id| self.see_through(id)).collect();
        let mut ticks = tokio::time::interval(inbox::POLL);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        while !work.is_empty() {
            let mut touched = Vec::new();
            tokio::select! {
                Some(id) = work.next() => touched.extend(busy.take(id)),
                // A run that is ending leaves messages to the next runner.
                _ = ticks.tick(), if !self.shared.cancel.is_cancelled() => {
                    inbox::take_all(&self.shared.stored, |request| touched.extend(self.handle(request)));
                }
            }
            for id in touched {
                if !busy.contains(id) && self.reopen(id) {
                    busy.insert(id);
                    work.push(self.see_through(id));
                }
            }
        }
        self.shared.recorder.record(Event::RunEnded);
    }

    /// Returns the task that has been sent a message.
    pub(crate) fn handle(&self, request: Request) -> Option<&String> {
        match request {
            Request::Cancel { task: None } => self.shared.cancel.cancel(),
            Request::Cancel { task: Some(id) } => self.tasks.get(&id)?.1.cancel().cancel(),
            Request::Send { task: id, message } => {
                let (task, desk) = self.tasks.get(&id)?;
                let masker = Environment::new(task, self.shared.runner.agent_of(task), "").masker;
                let text = shorten(&masker.text(&message), MAX_RECORDED).into();
                self.shared.recorder.record(Event::Message { task: id, text });
                desk.mail.send_modify(|mail| mail.push(message));
                return Some(&task.id);
            }
        }
        None
    }

    /// Makes a task that has ended pending again, if it has mail. Returns whether it had.
    pub(crate) fn reopen(&self, id: &str) -> bool {
        let desk = &self.tasks[id].1;
        let has_mail = !desk.mail.borrow().is_empty();
        if has_mail {
            desk.status.send_replace(TaskStatus::Pending);
            desk.cancel.send_replace(self.shared.cancel.child());
            self.shared.recorder.record(Event::TaskReopened { task: id.into() });
        }
        has_mail
    }

    /// The task counts as a rival for the budget from the call on, not from the first poll.
    fn see_through<'a>(&'a self, id: &'a String) -> impl Future<Output = &'a String> {
        let (task, desk) = &self.tasks[id];
        let budget = self.shared.budget.as_ref().filter(|_| self.shared.runner.agent_of(task).is_some());
        budget.inspect(|budget| budget.expect(1));
        async move {
            if let Err(outcome) = self.attempt(task, desk).await {
                desk.announce(&self.shared, id, *outcome);
            }
            budget.inspect(|budget| budget.expect(-1));
            id
        }
    }

    /// Fails with the outcome of a task that has not announced one.
    async fn attempt(&self, task: &Task, desk: &Arc<Desk>) -> Result<(), Box<Outcome>> {
        let (shared, cancel) = (&self.shared, desk.cancel());
        let is_first = shared.recorder.task(&task.id).base.is_none();
        let unstarted =
            |reason: String| Outcome::new(if is_first { TaskStatus::Skipped } else { TaskStatus::Failed }, reason);
        let pool =
            shared.runner.pool_of(task).ok_or_else(|| unstarted("its provider is no longer configured".into()))?;
        if !is_first {
            shared.runner.check_alone(task).map_err(|error| unstarted(error.to_string()))?;
        }
        let turn = async {
            if let Some(name) = self.failed_dependency(task).await.filter(|_| is_first) {
                return Ok(Err(format!("`{name}` did not succeed")));
            }
            let slots = (self.provider_slots[&pool.name].acquire().await, self.slots.acquire().await);
            Ok(shared.obstacle(task).filter(|_| is_first).map_or(Ok(slots), Err))
        };
        let _slots = cancel.unless(turn).await.map_err(|_| desk.cancelled(shared))?.map_err(unstarted)?;

        let span = tracing::info_span!("task", id = task.id);
        let attempt = Attempt::new(shared.clone(), task.clone(), pool.clone(), desk.clone());
        let panicked = || Outcome::new(TaskStatus::Failed, "sandfan or the provider panicked; any workspace is kept");
        Ok(tokio::spawn(attempt.run().instrument(span)).await.map_err(|_| panicked())?)
    }

    /// Waits for the task's dependencies, but no longer once one in its `after` has not succeeded.
    async fn failed_dependency<'a>(&self, task: &'a Task) -> Option<&'a String> {
        for name in &task.after {
            if self.tasks[name].1.ended().await != TaskStatus::Succeeded {
                return Some(name);
            }
        }
        for name in &task.collect {
            self.tasks[name].1.ended().await;
        }
        None
    }
}
