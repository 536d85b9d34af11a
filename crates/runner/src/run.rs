//! A run in progress: its start, its scheduler, and the handle that its caller holds.

pub(crate) mod budget;
pub(crate) mod conflicts;
pub(crate) mod desk;
pub(crate) mod resume;
pub(crate) mod schedule;
pub(crate) mod start;

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::Stream;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::JoinHandle;

use crate::run::schedule::Shared;
use crate::store::recorder::Delivery;
use crate::{Event, RunState, StoredRun};

/// A run in progress, and the [`Stream`] of its events, in order.
///
/// The run never waits for its listener. Dropping this ends nothing, but the run needs its tokio
/// runtime: [cancel](RunControl::cancel) it and [`wait`](Self::wait) before the program exits.
pub struct Run {
    control: RunControl,
    events: UnboundedReceiver<Delivery>,
    scheduler: JoinHandle<()>,
}

impl Run {
    pub(crate) fn new(shared: Arc<Shared>, events: UnboundedReceiver<Delivery>, scheduler: JoinHandle<()>) -> Self {
        Self { control: RunControl(shared), events, scheduler }
    }

    /// The run's id and files.
    pub fn stored(&self) -> &StoredRun {
        &self.control.0.stored
    }

    /// A handle for cancelling from elsewhere.
    pub fn control(&self) -> RunControl {
        self.control.clone()
    }

    /// Discards the events not yet read, and waits until every task has ended and been cleaned up.
    pub async fn wait(self) -> RunState {
        drop(self.events);
        self.scheduler.await.ok();
        self.control.state()
    }
}

impl Stream for Run {
    type Item = Event;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Event>> {
        let event = std::task::ready!(self.events.poll_recv(cx)).map(|(event, _room)| event);
        if event == Some(Event::RunEnded) {
            self.events.close();
        }
        Poll::Ready(event)
    }
}

/// Stops a [`Run`]. Clones share the run. To steer one task, use [`Run::stored`].
#[derive(Clone)]
pub struct RunControl(Arc<Shared>);

impl RunControl {
    /// Starts no more tasks, and gives those that run five seconds to stop. Their work is saved.
    pub fn cancel(&self) {
        self.0.cancel.cancel();
    }

    /// Like [`cancel`](Self::cancel), but kills at once. The work is still saved.
    pub fn kill(&self) {
        self.0.hurry.cancel();
        self.cancel();
    }

    /// The state of the run now.
    pub fn state(&self) -> RunState {
        self.0.recorder.state()
    }
}

impl fmt::Debug for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Run").field(&self.stored().id()).finish()
    }
}

impl fmt::Debug for RunControl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RunControl").field(&self.0.stored.id()).finish()
    }
}
