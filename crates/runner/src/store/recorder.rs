//! The one place that events pass through, so the journal, the state and the listener agree on their order.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use sandfan_core::{Context, Result};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::store::event::now;
use crate::store::journal::{Fact, Journal};
use crate::store::progress::Mark;
use crate::{Event, Report, RunState, StoredRun, TaskState};

/// How many kilobytes of activity may wait for a slow listener.
const BACKLOG: usize = 16 * 1024;

/// An event, with the room that it takes up until it is received.
pub(crate) type Delivery = (Event, Option<OwnedSemaphorePermit>);

/// Leaves out all text that comes from a user or a workspace.
fn trace(event: &Event) {
    match event {
        Event::TaskStarted { task, workspace, base } => tracing::info!(task, %workspace, %base, "creating"),
        Event::Phase { task, phase } => tracing::info!(task, %phase, "entering"),
        Event::Saved { task, saved } => tracing::info!(task, branch = saved.branch, files = saved.files, "saved"),
        Event::Destroyed { task } => tracing::info!(task, "destroyed"),
        _ => {}
    }
}

pub(crate) struct Recorder {
    books: Mutex<(Journal, RunState)>,
    listener: mpsc::UnboundedSender<Delivery>,
    room: Arc<Semaphore>,
}

impl Recorder {
    pub(crate) fn start(run: &StoredRun, first: Event) -> io::Result<(Self, mpsc::UnboundedReceiver<Delivery>)> {
        let (journal, mut state) = (Journal::create(&run.folder, now(), &first)?, RunState::new(run.id()));
        state.apply(now(), Fact::Event(first.clone()));
        let (recorder, events) = Self::new(journal, state);
        recorder.listener.send((first, None)).ok();
        Ok((recorder, events))
    }

    pub(crate) fn new(journal: Journal, state: RunState) -> (Self, mpsc::UnboundedReceiver<Delivery>) {
        let (listener, events) = mpsc::unbounded_channel();
        (Self { books: Mutex::new((journal, state)), listener, room: Arc::new(Semaphore::new(BACKLOG)) }, events)
    }

    fn books(&self) -> MutexGuard<'_, (Journal, RunState)> {
        self.books.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A journal that cannot be written must not stop work from being saved.
    fn write(&self, fact: Fact) {
        let ((journal, state), at) = (&mut *self.books(), now());
        if let Err(error) = journal.append(at, fact.clone()) {
            let text = format!("cannot write the run's journal, so `status` is out of date until it can: {error}");
            self.listener.send((Event::Notice { task: None, text }, None)).ok();
        }
        state.apply(at, fact.clone());
        if let Fact::Event(event) = fact {
            trace(&event);
            if event == Event::RunEnded {
                journal.close();
            }
            self.listener.send((event, None)).ok();
        }
    }

    pub(crate) fn record(&self, event: Event) {
        self.write(Fact::Event(event));
    }

    pub(crate) fn mark(&self, mark: Mark) {
        self.write(Fact::Mark(mark));
    }

    /// Returns once all that has been recorded would survive a crash. It comes before each effect
    /// that must not be forgotten.
    pub(crate) async fn settle(&self) -> Result<()> {
        let sync = self.books().0.sync();
        sync.await.context(|| "cannot write the run's journal")
    }

    pub(crate) fn notice(&self, task: &str, text: impl Into<String>) {
        self.record(Event::Notice { task: Some(task.into()), text: text.into() });
    }

    pub(crate) fn progress(&self, task: &str, text: String) {
        self.mention(text.len(), Event::Progress { task: task.into(), text });
    }

    /// Tells only the listener of an event with this much text, unless it is too far behind.
    /// Returns whether it was told.
    pub(crate) fn mention(&self, bytes: usize, event: Event) -> bool {
        let Ok(room) = self.room.clone().try_acquire_many_owned((bytes / 1024 + 1) as u32) else { return false };
        self.listener.send((event, Some(room))).ok();
        true
    }

    pub(crate) fn state(&self) -> RunState {
        self.books().1.clone()
    }

    pub(crate) fn reports(&self, task: &str) -> Vec<Report> {
        self.books().1.reports.iter().filter(|report| report.task == task).cloned().collect()
    }

    pub(crate) fn task(&self, id: &str) -> TaskState {
        self.books().1.task(id).cloned().unwrap_or_default()
    }
}
