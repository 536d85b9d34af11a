//! The messages for a task's agent. The journal has them too, but with their secrets masked.

use tokio::sync::watch;

use crate::store::state::TaskState;

pub(crate) struct Mail {
    all: Vec<String>,
    given: usize,
}

#[derive(derive_more::Debug)]
#[debug("Mailbox")]
pub(crate) struct Mailbox(watch::Sender<Mail>);

impl Mailbox {
    pub(crate) fn new(task: &TaskState) -> Self {
        Self(watch::Sender::new(Mail { all: task.messages.clone(), given: task.given() }))
    }

    pub(crate) fn post(&self, message: String) {
        self.0.send_modify(|mail| mail.all.push(message));
    }

    /// Changes whenever a message is posted.
    pub(crate) fn subscribe(&self) -> watch::Receiver<Mail> {
        self.0.subscribe()
    }

    pub(crate) fn has_mail(&self) -> bool {
        let mail = self.0.borrow();
        mail.given < mail.all.len()
    }

    /// How many messages its agent has been given.
    pub(crate) fn given(&self) -> usize {
        self.0.borrow().given
    }

    /// Makes all but the first `given` messages wait again.
    pub(crate) fn rewind(&self, given: usize) {
        self.0.send_modify(|mail| mail.given = given.min(mail.all.len()));
    }

    /// Takes all the messages that wait.
    pub(crate) fn take_all(&self) -> Vec<String> {
        self.take_while(|_| true)
    }

    /// Takes the messages that wait, in order, for as long as `accept` does.
    pub(crate) fn take_while(&self, mut accept: impl FnMut(&String) -> bool) -> Vec<String> {
        let mut taken = Vec::new();
        self.0.send_if_modified(|mail| {
            taken.extend(mail.all[mail.given..].iter().take_while(|message| accept(message)).cloned());
            mail.given += taken.len();
            // Nobody needs to be woken for this.
            false
        });
        taken
    }
}
