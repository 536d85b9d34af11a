//! The one place that entries pass through, so that the journal, the state and the listener agree on their order.

use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use sandfan_core::{Context, Hint, Result};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::store::attempt::Entry;
use crate::store::event::{Conflict, Event, Saved, now};
use crate::store::journal::{Journal, JournalFile};
use crate::store::runs::StoredRun;
use crate::store::state::{RunState, TaskState};

/// How many kilobytes of activity may wait for a slow listener.
const BACKLOG: usize = 16 * 1024;

/// An event, with the room that it takes up until it is received.
pub(crate) type Delivery = (Event, Option<OwnedSemaphorePermit>);

/// Writes a run's journal, and keeps its state.
///
/// Only the dispatcher records the entries that change a task's stage. The public methods record what a step observes.
#[derive(derive_more::Debug)]
#[debug("Recorder")]
pub struct Recorder {
    inner: Mutex<Inner>,
    room: Arc<Semaphore>,
}

struct Inner {
    state: RunState,
    /// `None` once the runner has let go of the run.
    journal: Option<Box<dyn Journal>>,
    listener: Option<mpsc::UnboundedSender<Delivery>>,
}

impl Inner {
    fn tell(&self, event: Event, room: Option<OwnedSemaphorePermit>) {
        if let Some(listener) = &self.listener {
            listener.send((event, room)).ok();
        }
    }
}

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

impl Recorder {
    pub(crate) fn new(journal: impl Journal + 'static, state: RunState) -> Self {
        let inner = Inner { state, journal: Some(Box::new(journal)), listener: None };
        Self { inner: Mutex::new(inner), room: Arc::new(Semaphore::new(BACKLOG)) }
    }

    /// Starts the journal of a new run. Returns the events too, from `first` on.
    pub(crate) fn create(run: &StoredRun, first: Event) -> io::Result<(Self, mpsc::UnboundedReceiver<Delivery>)> {
        let mut state = RunState::new(run.id());
        state.apply(now(), first.clone().into());
        let recorder = Self::new(JournalFile::create(run.folder(), now(), &first)?, state);
        let events = recorder.listen();
        recorder.inner.lock().tell(first, None);
        Ok((recorder, events))
    }

    /// Takes a run's journal over, unless another process holds it.
    pub async fn reopen(run: &StoredRun) -> Result<Option<Self>> {
        match JournalFile::reopen(run.folder()).await.context(|| "cannot open the run's journal")? {
            Some(journal) => Ok(Some(Self::new(journal, run.state()?))),
            None => Ok(None),
        }
    }

    /// The events from now on.
    pub(crate) fn listen(&self) -> mpsc::UnboundedReceiver<Delivery> {
        let (listener, events) = mpsc::unbounded_channel();
        self.inner.lock().listener = Some(listener);
        events
    }

    /// A journal that cannot be written must not stop work from being saved, so this does not fail.
    pub(crate) fn record(&self, entry: impl Into<Entry>) {
        let entry = entry.into();
        let at = now();
        let mut inner = self.inner.lock();
        let Some(journal) = &mut inner.journal else { return };
        if let Err(error) = journal.append(at, entry.clone()) {
            let text = format!("cannot write the run's journal, so its status is out of date until it can: {error}");
            inner.tell(Event::Notice { task: None, text, hint: None }, None);
        }
        inner.state.apply(at, entry.clone());
        let Entry::Event(event) = entry else { return };
        trace(&event);
        if event == Event::RunEnded {
            // Whoever hears of the end may take the run over at once.
            inner.journal = None;
        }
        inner.tell(event, None);
    }

    /// Unlocks the journal, and ends the stream of events. `error` says why the run has not ended.
    pub(crate) fn close(&self, error: Option<String>) {
        let mut inner = self.inner.lock();
        inner.state.error = error;
        inner.journal = None;
        inner.listener = None;
    }

    /// Returns once all that has been recorded would survive a crash.
    pub async fn flush(&self) -> Result<()> {
        let Some(flushed) = self.inner.lock().journal.as_mut().map(|journal| journal.flush()) else { return Ok(()) };
        flushed.await.context(|| "cannot write the run's journal")
    }

    /// Records something that the user should know about a task, or about the whole run.
    pub fn notice(&self, task: Option<&str>, text: String, hint: Option<Hint>) {
        self.record(Event::Notice { task: task.map(Into::into), text, hint });
    }

    /// Records that a task's work is on the host.
    pub fn saved(&self, task: &str, saved: Saved) {
        self.record(Event::Saved { task: task.into(), saved });
    }

    /// Records by when a task's workspace must be collected, in milliseconds since 1970.
    pub fn expires(&self, task: &str, by: i64) {
        self.record(Event::Expires { task: task.into(), by });
    }

    /// Records which of the run's branches conflict.
    pub fn conflicts(&self, conflicts: Vec<Conflict>) {
        self.record(Event::Conflicts { conflicts });
    }

    /// Tells the listener what a task's provider is busy with.
    pub fn progress(&self, task: &str, text: String) {
        self.mention(text.len(), Event::Progress { task: task.into(), text });
    }

    /// Tells only the listener of an event with this much text, unless it is too far behind.
    /// Returns whether it was told.
    pub(crate) fn mention(&self, bytes: usize, event: Event) -> bool {
        let Ok(room) = self.room.clone().try_acquire_many_owned((bytes / 1024 + 1) as u32) else { return false };
        self.inner.lock().tell(event, Some(room));
        true
    }

    /// Reads the run's state. Nothing can be recorded meanwhile.
    pub fn read<T>(&self, read: impl FnOnce(&RunState) -> T) -> T {
        read(&self.inner.lock().state)
    }

    /// A copy of one task's state.
    pub fn task(&self, id: &str) -> TaskState {
        self.read(|run| run.task(id).cloned().unwrap_or_default())
    }
}
