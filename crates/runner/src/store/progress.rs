//! How far a task's attempt has come: what another runner needs in order to go on with it.

use std::sync::Arc;

use sandfan_core::WorkspaceId;
use serde::{Deserialize, Serialize};

use crate::attempt::step::Stopped;
use crate::attempt::turns::Talk;
use crate::{Outcome, Phase};

/// A line of the journal that only a runner reads.
#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub(crate) enum Mark {
    /// A job is about to start.
    Job { task: String, job: Begun },
    /// The latest job is about to be stopped.
    Stopping { task: String, why: Stopped },
    /// What `prepare` changed has been set aside.
    Prepared { task: String },
    /// An in-process agent has ended. It leaves no job to ask.
    Returned { task: String, outcome: Outcome },
    /// The work has ended, and all that it left is on the host. Its agent has been given that many messages.
    Collected { task: String, outcome: Outcome, given: usize },
}

/// A job that has started, or may have.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Begun {
    pub(crate) phase: Phase,
    /// How many jobs of this phase came before it.
    pub(crate) turn: u32,
    /// Where its stdout and stderr start in their logs.
    pub(crate) logs: [u64; 2],
    pub(crate) talk: Option<Talk>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Progress {
    /// The attempt's workspace, until the attempt is over. One whose work is not saved is not over.
    pub(crate) workspace: Option<WorkspaceId>,
    /// Whether it started from the task's own earlier work.
    pub(crate) continues: bool,
    pub(crate) job: Option<Arc<Begun>>,
    pub(crate) stopped: Option<Stopped>,
    pub(crate) is_prepared: bool,
    /// How an in-process agent ended.
    pub(crate) returned: Option<Box<Outcome>>,
    /// How the work ended, once it has been saved.
    pub(crate) collected: Option<Outcome>,
    /// How many of its reports are in the journal.
    pub(crate) reports: usize,
    /// How many messages its agent has been given.
    pub(crate) given: Option<usize>,
    /// How many earlier attempts had dealt with.
    pub(crate) dealt_with_before: usize,
}

impl Mark {
    pub(crate) fn task(&self) -> &str {
        match self {
            Self::Job { task, .. }
            | Self::Stopping { task, .. }
            | Self::Prepared { task }
            | Self::Returned { task, .. }
            | Self::Collected { task, .. } => task,
        }
    }
}

impl Progress {
    pub(crate) fn new(workspace: WorkspaceId, continues: bool, dealt_with_before: usize) -> Self {
        Self { workspace: Some(workspace), continues, dealt_with_before, ..Self::default() }
    }

    pub(crate) fn apply(&mut self, mark: Mark) {
        match mark {
            Mark::Job { job, .. } => {
                self.given = job.talk.as_ref().map(|talk| talk.given).or(self.given);
                self.is_prepared |= job.phase != Phase::Prepare;
                (self.job, self.stopped) = (Some(job.into()), None);
            }
            Mark::Stopping { why, .. } => self.stopped = Some(why),
            Mark::Prepared { .. } => self.is_prepared = true,
            Mark::Returned { outcome, .. } => self.returned = Some(outcome.into()),
            Mark::Collected { outcome, given, .. } => (self.collected, self.given) = (Some(outcome), Some(given)),
        }
    }

    pub(crate) fn is_under_way(&self) -> bool {
        self.workspace.is_some()
    }

    pub(crate) fn is_in(&self, phase: Phase) -> bool {
        self.job.as_ref().is_some_and(|job| job.phase == phase)
    }

    /// Whether the work itself has begun.
    pub(crate) fn has_work(&self) -> bool {
        self.is_in(Phase::Run) || self.collected.is_some()
    }

    /// The conversation as it stood when the agent's latest turn began, if that turn may not be over.
    pub(crate) fn talk(&self) -> Option<&Talk> {
        self.job.as_ref()?.talk.as_ref().filter(|_| self.collected.is_none() && self.is_under_way())
    }
}
