//! The handle to a run in progress.

use std::panic::AssertUnwindSafe;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::{FutureExt, Stream};
use sandfan_core::Hint;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::JoinHandle;

use crate::context::RunContext;
use crate::dispatch::Dispatcher;
use crate::store::event::Event;
use crate::store::recorder::Delivery;
use crate::store::runs::StoredRun;
use crate::store::state::RunState;

/// A run in progress, and the [`Stream`] of its events, in order.
///
/// The run never waits for its listener. Dropping this ends nothing, but the run needs its tokio
/// runtime: [cancel](RunControl::cancel) it and [`wait`](Self::wait) before the program exits.
#[derive(derive_more::Debug)]
#[debug("Run({:?})", self.stored().id())]
pub struct Run {
    control: RunControl,
    events: UnboundedReceiver<Delivery>,
    dispatcher: JoinHandle<()>,
}

impl Run {
    /// Lets the dispatcher run in the background.
    pub(crate) fn spawn(run: Arc<RunContext>, dispatcher: Dispatcher, events: UnboundedReceiver<Delivery>) -> Self {
        let control = RunControl(run.clone());
        let dispatcher = tokio::spawn(async move {
            let ended = AssertUnwindSafe(dispatcher.run_all()).catch_unwind().await;
            let error = ended.err().map(|_| "the runner panicked, and its tasks go on without it".to_owned());
            if let Some(error) = &error {
                run.recorder.notice(None, error.clone(), Some(Hint::Resume));
            }
            run.recorder.close(error);
        });
        Self { control, events, dispatcher }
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
    /// If the runner itself fails before then, the state has an [`error`](RunState::error).
    pub async fn wait(self) -> RunState {
        drop(self.events);
        self.dispatcher.await.ok();
        self.control.state()
    }
}

impl Stream for Run {
    type Item = Event;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Event>> {
        self.events.poll_recv(cx).map(|delivery| delivery.map(|(event, _room)| event))
    }
}

/// Stops a [`Run`]. Clones share the run. To steer one task, use [`Run::stored`].
#[derive(Clone, derive_more::Debug)]
#[debug("RunControl({:?})", _0.stored.id())]
pub struct RunControl(Arc<RunContext>);

impl RunControl {
    /// Starts no more tasks, and gives those that run five seconds to stop. Their work is saved.
    pub fn cancel(&self) {
        self.0.cancel.cancel();
    }

    /// Like [`cancel`](Self::cancel), but kills at once. The work is still saved.
    pub fn kill(&self) {
        self.0.force_kill.cancel();
        self.cancel();
    }

    /// The state of the run now.
    pub fn state(&self) -> RunState {
        self.0.recorder.read(RunState::clone)
    }
}
