//! Where one task is reached, over all its attempts.

use sandfan_core::Cancel;
use tokio::sync::watch;

use crate::run::schedule::Shared;
use crate::{Event, Outcome, TaskState, TaskStatus};

/// The messages of a task's agent.
#[derive(Default)]
pub(crate) struct Mail {
    all: Vec<String>,
    given: usize,
}

#[derive(Default)]
pub(crate) struct Desk {
    status: watch::Sender<TaskStatus>,
    pub(crate) mail: watch::Sender<Mail>,
    cancel: watch::Sender<Cancel>,
}

impl Desk {
    pub(crate) fn new(task: &TaskState, run: &Cancel) -> Self {
        let desk = Self::default();
        desk.mail.send_replace(Mail { all: task.messages.clone(), given: task.given() });
        desk.open(task.status, run);
        desk
    }

    pub(crate) fn open(&self, status: TaskStatus, run: &Cancel) {
        self.status.send_replace(status);
        self.cancel.send_replace(run.child());
    }

    pub(crate) fn post(&self, message: String) {
        self.mail.send_modify(|mail| mail.all.push(message));
    }

    pub(crate) fn has_mail(&self) -> bool {
        let mail = self.mail.borrow();
        mail.given < mail.all.len()
    }

    /// How many messages its agent has been given.
    pub(crate) fn given(&self) -> usize {
        self.mail.borrow().given
    }

    /// Makes all but the first `given` messages wait again.
    pub(crate) fn rewind(&self, given: usize) {
        self.mail.send_modify(|mail| mail.given = given.min(mail.all.len()));
    }

    /// Takes the messages that wait, in order, for as long as `accept` does.
    pub(crate) fn take_while(&self, mut accept: impl FnMut(&String) -> bool) -> Vec<String> {
        let mut taken = Vec::new();
        self.mail.send_if_modified(|mail| {
            taken.extend(mail.all[mail.given..].iter().take_while(|message| accept(message)).cloned());
            mail.given += taken.len();
            false
        });
        taken
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.status.borrow().has_ended()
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
        if self.has_ended() {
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

    pub(crate) async fn ended(&self) -> TaskStatus {
        self.status.subscribe().wait_for(|status| status.has_ended()).await.map_or(TaskStatus::Failed, |status| *status)
    }
}
