//! Starts each task the moment that its own dependencies have ended and a slot is free.

use std::collections::HashMap;
use std::sync::Arc;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use sandfan_core::{Cancel, ObjectId};
use tokio::sync::{Semaphore, watch};
use tracing::Instrument;

use crate::attempt::Attempt;
use crate::recorder::Recorder;
use crate::{Event, Outcome, Plan, Runner, StoredRun, Task, TaskStatus, Workspaces};

/// What the tasks of a run share.
pub(crate) struct Shared {
    pub(crate) runner: Runner,
    pub(crate) workspaces: Workspaces,
    pub(crate) base: ObjectId,
    /// No ref of the user's leads to the base.
    pub(crate) base_is_loose: bool,
    pub(crate) stored: StoredRun,
    pub(crate) recorder: Recorder,
    pub(crate) cancel: Cancel,
    pub(crate) hurry: Cancel,
}

/// Announces one task's outcome.
#[derive(Clone)]
pub(crate) struct Ending {
    shared: Arc<Shared>,
    task: String,
    status: watch::Sender<TaskStatus>,
}

impl Ending {
    /// Only the first outcome counts.
    pub(crate) fn announce(&self, outcome: Outcome) {
        if self.status.borrow().has_ended() {
            return;
        }
        let status = outcome.status;
        self.shared.recorder.record(Event::TaskEnded { task: self.task.clone(), outcome });
        if self.shared.runner.fail_fast && matches!(status, TaskStatus::Failed | TaskStatus::TimedOut) {
            self.shared.cancel.cancel();
        }
        self.status.send_replace(status);
    }

    async fn wait(&self) -> TaskStatus {
        self.status.subscribe().wait_for(|status| status.has_ended()).await.map_or(TaskStatus::Failed, |status| *status)
    }
}

struct Board {
    shared: Arc<Shared>,
    endings: HashMap<String, Ending>,
    slots: Semaphore,
    provider_slots: HashMap<String, Semaphore>,
}

pub(crate) async fn schedule(shared: Arc<Shared>, plan: Plan, parallel: usize) {
    let slots = |count: usize| Semaphore::new(count.clamp(1, Plan::MAX_TASKS));
    let ending = |id: &String| Ending { shared: shared.clone(), task: id.clone(), status: Default::default() };
    let pools = shared.runner.pools.iter();
    let board = Board {
        endings: plan.tasks.iter().map(|task| (task.id.clone(), ending(&task.id))).collect(),
        slots: slots(parallel),
        provider_slots: pools.map(|pool| (pool.name.clone(), slots(pool.max_parallel.unwrap_or(usize::MAX)))).collect(),
        shared,
    };
    // These are first polled in the plan's order, and semaphores are fair, so that is the order of the queue.
    plan.tasks.into_iter().map(|task| board.see_through(task)).collect::<FuturesUnordered<_>>().count().await;
    board.shared.recorder.record(Event::RunEnded);
}

impl Board {
    async fn see_through(&self, task: Task) {
        let ending = &self.endings[&task.id];
        let cancelled = || Outcome::new(TaskStatus::Cancelled, "the run was cancelled before the task started");
        for name in &task.after {
            match self.endings[name].wait().await {
                TaskStatus::Succeeded => {}
                TaskStatus::Cancelled => return ending.announce(cancelled()),
                _ => return ending.announce(Outcome::new(TaskStatus::Skipped, format!("`{name}` did not succeed"))),
            }
        }
        for name in &task.collect {
            self.endings[name].wait().await;
        }
        let Some(pool) = self.shared.runner.pool_of(&task) else { return ending.announce(cancelled()) };
        let turn = async { Ok((self.provider_slots[&pool.name].acquire().await, self.slots.acquire().await)) };
        let Ok(_slots) = self.shared.cancel.unless(turn).await else { return ending.announce(cancelled()) };

        let span = tracing::info_span!("task", id = task.id);
        let attempt = Attempt::new(self.shared.clone(), task, pool.clone());
        if tokio::spawn(attempt.run(ending.clone()).instrument(span)).await.is_err() {
            ending
                .announce(Outcome::new(TaskStatus::Failed, "sandfan or the provider panicked; any workspace is kept"));
        }
    }
}
