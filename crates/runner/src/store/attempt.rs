//! The stage of a task, and how the journal's entries move it on.

use std::sync::Arc;

use sandfan_agents::Conversation;
use sandfan_core::{ObjectId, WorkspaceId};
use sandfan_plan::Phase;
use serde::{Deserialize, Serialize};

use crate::store::event::{Event, Outcome};

/// Where a task is in its life. `transitions.rs` says what is done in each stage, and which comes next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    /// It waits for other tasks, or for a free slot. It has no workspace.
    #[default]
    Waiting,
    /// Its workspace is being created.
    Opening,
    /// `prepare` runs, or its agent is installed.
    SettingUp(Phase),
    /// Its agent or its command runs.
    Working,
    /// Its work is being brought to the host.
    Saving,
    /// Its work is on the host, and `verify` runs if that is due.
    Verifying,
    /// It has ended, and its workspace is being removed.
    Removing,
    /// It has ended, and its workspace stays.
    Kept(KeptFor),
    /// It has ended, and has no workspace.
    Done,
}

/// Why a workspace is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeptFor {
    /// The user asked for that.
    User,
    /// It could not be reached or saved. Resuming the run goes on from there.
    Resume,
}

/// What a workspace holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// Only what set-up made.
    NotBegun,
    /// Work that may not be on the host. The workspace must not be removed.
    Unsaved,
    /// Work that is all on the host.
    Saved,
}

/// A line of the journal.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Entry {
    /// One that the run's listener hears of too.
    Event(Event),
    /// One that only a runner reads.
    Note(Note),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub(crate) enum Note {
    /// A job is about to start.
    Job { task: String, job: StartedJob },
    /// The latest job is about to be stopped.
    Stopping { task: String, why: StopReason },
    /// What `prepare` changed has been set aside.
    Prepared { task: String },
    /// The agent or the command has ended.
    Returned { task: String, outcome: Outcome },
    /// All that the work left is on the host. Its agent has been given that many messages.
    Collected { task: String, outcome: Outcome, given: usize },
}

/// A job that has started, or may have.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct StartedJob {
    pub(crate) phase: Phase,
    /// How many jobs of this phase came before it.
    pub(crate) turn: u32,
    /// Where its stdout and stderr start in their logs.
    pub(crate) logs: [u64; 2],
    #[serde(rename = "talk")]
    pub(crate) conversation: Option<Conversation>,
}

/// Why the runner stopped a job.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum StopReason {
    Cancelled,
    AfterResult,
    Expiring,
    Overdue,
    Silent,
    OutOfTurns,
}

/// One task's time in one workspace: all that another runner needs in order to go on with it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Attempt {
    /// Its stage.
    pub stage: Stage,
    /// Its workspace, from the stage `Opening` on.
    pub workspace: Option<WorkspaceId>,
    /// The commit that its workspace starts from.
    pub base: Option<ObjectId>,
    /// Whether it started from the task's own earlier work.
    pub continues: bool,
    /// The latest phase that it has entered since its workspace was opened.
    pub(crate) phase: Option<Phase>,
    /// Whether what `prepare` changed has been set aside. Doing that again later would hide work.
    pub(crate) is_prepared: bool,
    /// Its latest job.
    pub(crate) job: Option<Arc<StartedJob>>,
    pub(crate) stopped: Option<StopReason>,
    /// How the work ended.
    pub(crate) returned: Option<Box<Outcome>>,
    /// The same, once the work has been saved.
    pub(crate) collected: Option<Box<Outcome>>,
    /// How many of its reports are in the journal.
    pub(crate) reports: usize,
    /// How many messages its agent has been given.
    pub(crate) given: Option<usize>,
    /// How many messages earlier attempts had dealt with.
    pub(crate) dealt_with_before: usize,
}

impl Stage {
    /// The stage in which a phase takes place.
    fn of(phase: Phase) -> Self {
        match phase {
            Phase::Prepare | Phase::Install => Self::SettingUp(phase),
            Phase::Run => Self::Working,
            Phase::Save => Self::Saving,
            Phase::Verify => Self::Verifying,
            _ => Self::Opening,
        }
    }

    /// Whether the attempt has started and is not over. One that is kept for `resume` is not over.
    pub fn is_under_way(self) -> bool {
        !matches!(self, Self::Waiting | Self::Removing | Self::Kept(KeptFor::User) | Self::Done)
    }
}

impl Attempt {
    /// What its workspace holds. Nothing else decides whether work is unsaved.
    pub fn work(&self) -> Work {
        match self.stage {
            // The user may have gone on in a workspace that was kept.
            Stage::Working | Stage::Saving | Stage::Kept(_) => Work::Unsaved,
            _ if self.is_collected() => Work::Saved,
            _ if self.is_in(Phase::Run) => Work::Unsaved,
            _ => Work::NotBegun,
        }
    }

    /// Whether any job may have started. A new workspace would then run it a second time.
    pub fn has_job(&self) -> bool {
        // The line of a job may be damaged, and that of its phase whole.
        self.job.is_some() || self.phase.is_some()
    }

    /// Whether its latest job is of this phase.
    pub fn is_in(&self, phase: Phase) -> bool {
        self.job.as_ref().is_some_and(|job| job.phase == phase)
    }

    /// Whether its work has been brought to the host, with its artifacts.
    pub fn is_collected(&self) -> bool {
        self.collected.is_some()
    }

    /// The conversation as it stood when the agent's latest turn began, if that turn may not be over.
    pub(crate) fn conversation(&self) -> Option<&Conversation> {
        if self.is_collected() || !self.stage.is_under_way() {
            return None;
        }
        self.job.as_ref()?.conversation.as_ref()
    }

    /// Where a damaged journal has lost an attempt's start, its later entries move nothing.
    pub(crate) fn enter(&mut self, phase: Phase) {
        if self.stage.is_under_way() {
            self.stage = Stage::of(phase);
            self.phase = Some(phase);
        }
    }

    pub(crate) fn resume(&mut self) {
        self.stage = match self.phase {
            None => Stage::Opening,
            // The job can tell again how it went, and fill in what its log lacks.
            Some(Phase::Save) => Stage::Working,
            Some(phase) => Stage::of(phase),
        };
    }

    pub(crate) fn end(&mut self, outcome: &Outcome) {
        self.stage = match &self.workspace {
            None => Stage::Done,
            Some(_) if outcome.is_unsaved => Stage::Kept(KeptFor::Resume),
            Some(_) if outcome.is_kept => Stage::Kept(KeptFor::User),
            Some(_) => Stage::Removing,
        };
    }

    pub(crate) fn apply(&mut self, note: Note) {
        match note {
            Note::Job { job, .. } => {
                self.enter(job.phase);
                self.given = job.conversation.as_ref().map(|conversation| conversation.given).or(self.given);
                self.job = Some(job.into());
                self.stopped = None;
            }
            Note::Stopping { why, .. } => self.stopped = Some(why),
            Note::Prepared { .. } => self.is_prepared = true,
            Note::Returned { outcome, .. } => {
                self.enter(Phase::Save);
                self.returned = Some(outcome.into());
            }
            Note::Collected { outcome, given, .. } => {
                match self.stage {
                    Stage::Kept(_) => self.stage = Stage::Removing,
                    _ => self.enter(Phase::Verify),
                }
                self.returned = None;
                self.collected = Some(outcome.into());
                self.given = Some(given);
            }
        }
    }
}

impl Note {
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

impl From<Event> for Entry {
    fn from(event: Event) -> Self {
        Self::Event(event)
    }
}

impl From<Note> for Entry {
    fn from(note: Note) -> Self {
        Self::Note(note)
    }
}
