//! What a task in the stage `Waiting` waits for, and why it may never start.

use std::time::Duration;

use crate::dispatch::{Activity, Dispatcher, Finished};
use crate::store::event::{Outcome, TaskStatus};
use crate::store::state::TaskState;
use crate::transitions::Input;

/// The pause before the first retry on one provider. It doubles with each.
const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(60);

impl Dispatcher {
    /// A waiting task joins the queue once its dependencies have ended, and any pause after a failure.
    pub(super) fn wait_for_turn(&mut self, index: usize, state: &TaskState) {
        if self.tasks[index].cancel.is_cancelled() {
            return self.feed(index, Input::Ended(self.run.cancelled()));
        } else if self.queue.is_waiting(index) {
            return;
        }
        let run = self.run.clone();
        let spec = &run.plan.tasks[index];
        let is_first = state.base.is_none();
        for (position, name) in spec.dependencies().enumerate().skip(self.tasks[index].dependencies_ended) {
            let status = run.recorder.read(|run| run.task(name).map_or(TaskStatus::Failed, |task| task.status));
            let other = self.positions[name];
            // One that has a message is about to go on, and this task is to start from all its work.
            if !status.has_ended() || self.tasks[other].mailbox.has_mail() {
                return self.waiters.entry(other).or_default().push(index);
            } else if is_first && position < spec.after.len() && status != TaskStatus::Succeeded {
                return self.give_up(index, state, format!("`{name}` did not succeed"));
            }
            self.tasks[index].dependencies_ended += 1;
        }
        if let Some(error) = self.down.get(&state.provider)
            && self.facts(index, state).fallback.is_some()
        {
            return self.feed(index, Input::NotOpened(Outcome::of_error(error)));
        } else if run.plan.settings.provider(&state.provider).is_err() {
            return self.give_up(index, state, "its provider is no longer configured".into());
        } else if !is_first && let Err(error) = run.plan.settings.check_alone(spec) {
            return self.give_up(index, state, error.to_string());
        }
        let tracked = &mut self.tasks[index];
        if !std::mem::take(&mut tracked.needs_pause) {
            return self.queue.join(index, &state.provider);
        }
        let pause = FIRST_BACKOFF.saturating_mul(1 << state.failures.clamp(1, 10)) / 2;
        let cancel = tracked.cancel.clone();
        tracked.activity = Activity::Busy;
        self.background.spawn(async move {
            tokio::time::timeout(pause.min(MAX_BACKOFF), cancel.cancelled()).await.ok();
            Finished::Pause { index }
        });
    }

    /// Why a task would be started in vain.
    pub(super) fn obstacle(&self, index: usize) -> Option<String> {
        let program = self.run.plan.settings.agent_of(self.spec(index))?.program();
        if let Some(other) = self.refused.get(program) {
            return Some(format!("the credentials of `{program}` were refused in `{other}`"));
        }
        let budget = self.run.budget.as_ref().filter(|budget| budget.is_spent())?;
        Some(format!("the run reached its `max_cost` of ${}", budget.total))
    }

    /// Ends a waiting task. One that has never started is skipped.
    pub(super) fn give_up(&mut self, index: usize, state: &TaskState, reason: String) {
        let status = if state.base.is_none() { TaskStatus::Skipped } else { TaskStatus::Failed };
        self.feed(index, Input::Ended(Outcome::new(status, reason)));
    }
}
