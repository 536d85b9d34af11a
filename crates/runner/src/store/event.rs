//! What a run tells its listener and its journal. The serialised form is the journal's format.

use std::fmt;
use std::path::Path;

use sandfan_core::{Ancestry, Error, ErrorKind, Hint, ObjectId, Unfinished, WorkspaceId};
use sandfan_plan::{Phase, PlannedTask};
use serde::{Deserialize, Serialize};

/// One thing that happened in a run. Text in it may come from a workspace: pass it through
/// [`printable`](sandfan_core::text::printable) before it reaches a terminal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    /// The first event.
    #[non_exhaustive]
    RunStarted {
        /// The commit that tasks with no `after` start from.
        base: ObjectId,
        /// The tasks, in the plan's order.
        tasks: Vec<PlannedTask>,
    },
    /// The first event of a runner that has taken the run over.
    #[non_exhaustive]
    RunResumed {
        /// The tasks that it is to see through.
        tasks: Vec<String>,
    },
    /// A task is about to create its workspace.
    #[non_exhaustive]
    TaskStarted {
        /// The task.
        task: String,
        /// The workspace's id.
        workspace: WorkspaceId,
        /// The commit that it starts from.
        base: ObjectId,
    },
    /// A task is about to go back to the workspace that it has, and on from where it was.
    #[non_exhaustive]
    TaskResumed {
        /// The task.
        task: String,
    },
    /// A task's workspace cannot wait to be collected. With no runner, it goes with its work.
    #[non_exhaustive]
    Expires {
        /// The task.
        task: String,
        /// The earliest that it may, in milliseconds since 1970.
        by: i64,
    },
    /// A task's provider has failed it, and it is pending again.
    #[non_exhaustive]
    TaskRetried {
        /// The task.
        task: String,
        /// The provider that is to have it now.
        provider: String,
        /// How the attempt ended.
        outcome: Outcome,
        /// Whether it goes on from its saved work, and does not start over.
        continues: bool,
    },
    /// A task that did not succeed is pending again, since that was asked for.
    #[non_exhaustive]
    TaskRestarted {
        /// The task.
        task: String,
        /// Its provider.
        provider: String,
        /// Whether it goes on from its saved work, as a follow-up does.
        continues: bool,
    },
    /// A task is about to enter a phase.
    #[non_exhaustive]
    Phase {
        /// The task.
        task: String,
        /// The phase.
        phase: Phase,
    },
    /// A line of a task's output. It is not in the journal, and a listener that falls far behind
    /// misses some; the task's logs have every byte.
    #[non_exhaustive]
    Activity {
        /// The task.
        task: String,
        /// The line.
        text: String,
    },
    /// What a task's provider is busy with, such as pulling an image. It is not in the journal.
    #[non_exhaustive]
    Progress {
        /// The task.
        task: String,
        /// The step.
        text: String,
    },
    /// Something that the user should know.
    #[non_exhaustive]
    Notice {
        /// The task, unless it is about the whole run.
        task: Option<String>,
        /// The notice.
        text: String,
        /// What to do about it.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        hint: Option<Hint>,
    },
    /// A task has called `sandfan-report report`.
    Report(Report),
    /// A task has called `sandfan-report done`.
    #[non_exhaustive]
    Done {
        /// The task.
        task: String,
        /// What it did or concluded.
        summary: String,
        /// What it found.
        findings: Vec<String>,
    },
    /// A task's agent has been sent a message.
    #[non_exhaustive]
    Message {
        /// The task.
        task: String,
        /// The message.
        text: String,
    },
    /// A task's agent is rate limited. It goes on with the task's next [`Phase`](Self::Phase).
    #[non_exhaustive]
    Waiting {
        /// The task.
        task: String,
        /// Until when, in milliseconds since 1970.
        until: i64,
    },
    /// A task that had ended is to go on, since it has been sent a message. So does its run.
    #[non_exhaustive]
    TaskReopened {
        /// The task.
        task: String,
    },
    /// A task's work is on the host.
    #[non_exhaustive]
    Saved {
        /// The task.
        task: String,
        /// Where it is.
        saved: Saved,
    },
    /// A task has its outcome. Its workspace may still be being destroyed.
    #[non_exhaustive]
    TaskEnded {
        /// The task.
        task: String,
        /// The outcome.
        outcome: Outcome,
    },
    /// A task's workspace is gone.
    #[non_exhaustive]
    Destroyed {
        /// The task.
        task: String,
    },
    /// The run's branches have been compared.
    #[non_exhaustive]
    Conflicts {
        /// Those that were found to conflict.
        conflicts: Vec<Conflict>,
    },
    /// The last event, unless a task is reopened or the run is resumed.
    RunEnded,
}

/// What a task has told whoever started it. All but `task` and `reported_at` is the task's own word.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// The task.
    pub task: String,
    /// What it is about.
    pub title: String,
    /// The report.
    pub body: String,
    /// Any JSON value, or null.
    pub data: serde_json::Value,
    /// When it reached the host, in milliseconds since 1970.
    pub reported_at: i64,
}

/// Two tasks whose branches do not merge.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Conflict {
    /// The later one in the plan.
    pub task: String,
    /// The earlier one.
    pub with: String,
    /// The files in which they conflict.
    pub files: Vec<String>,
}

/// Whether a task has ended, and how.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum TaskStatus {
    /// It waits for other tasks, or for a free slot.
    #[default]
    Pending,
    /// It has started.
    Running,
    /// It did its work, and passed `verify`.
    Succeeded,
    /// It did not.
    Failed,
    /// It was stopped at its timeout.
    TimedOut,
    /// It, or its run, was cancelled before it could end.
    Cancelled,
    /// It was not started: a task in its `after` did not succeed, its agent's credentials had been
    /// refused, or the run's money was spent.
    Skipped,
}

impl TaskStatus {
    /// Whether the status is final.
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Pending | Self::Running)
    }
}

impl fmt::Display for TaskStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// How a task ended.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The final status.
    pub status: TaskStatus,
    /// The exit code of the agent or the command, if it ran to an end.
    pub exit_code: Option<i32>,
    /// The agent's final message.
    pub result: Option<String>,
    /// Why the task did not succeed.
    pub error: Option<String>,
    /// The kind of that error, if it was the provider's or sandfan's and not the task's own.
    pub error_kind: Option<ErrorKind>,
    /// The way out of that error.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hint: Option<Hint>,
    /// What the agent says the task has cost in all, in US dollars.
    pub cost: Option<f64>,
    /// What counts against its budget and its run's.
    #[serde(default)]
    pub(crate) charged: f64,
    /// The agent's own name for its conversation.
    pub session: Option<String>,
    /// Whether its workspace is kept because its work is not on the host.
    #[serde(default)]
    pub(crate) is_unsaved: bool,
    /// Whether its workspace is kept because the user asked for that.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_kept: bool,
}

impl Outcome {
    pub(crate) fn new(status: TaskStatus, error: impl Into<String>) -> Self {
        Self { status, error: Some(error.into()), ..Self::default() }
    }

    pub(crate) fn success() -> Self {
        Self { status: TaskStatus::Succeeded, ..Self::default() }
    }

    pub(crate) fn of_error(error: &Error) -> Self {
        let failed = Self::new(TaskStatus::Failed, format!("{error:#}"));
        Self { error_kind: Some(error.kind()), hint: error.hint().cloned(), ..failed }
    }

    /// This outcome, with the status and the error of a later step.
    pub(crate) fn followed_by(self, later: Self) -> Self {
        Self { status: later.status, error: later.error, error_kind: later.error_kind, hint: later.hint, ..self }
    }

    /// Adds a clause to its error.
    pub(crate) fn explain(&mut self, more: &str) {
        self.error = Some(match self.error.take() {
            Some(first) => format!("{first}; {more}"),
            None => more.into(),
        });
    }

    pub(crate) fn succeeded(&self) -> bool {
        self.status == TaskStatus::Succeeded
    }

    pub(crate) fn is_gone(&self) -> bool {
        self.error_kind.is_some_and(ErrorKind::is_gone)
    }

    /// Whether the workspace could not be reached, so that nothing is known of what runs there.
    pub(crate) fn is_unreachable(&self) -> bool {
        use ErrorKind::{Quota, RateLimited, Timeout, Transport};
        matches!(self.error_kind, Some(Transport | Timeout | RateLimited | Quota))
    }
}

/// A workspace's work, on the host.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Saved {
    /// The branch, unless nothing changed.
    pub branch: Option<String>,
    /// The commit at its tip.
    pub commit: Option<ObjectId>,
    /// How many files differ from the base.
    pub files: usize,
    /// Lines added.
    pub insertions: u64,
    /// Lines removed.
    pub deletions: u64,
    /// Files that came back beside the branch: those that were named or too large, ignored ones, and patches.
    pub artifacts: Vec<String>,
    /// The files in which a commit on the branch holds a secret. An included file counts as one.
    pub committed_secrets: Vec<String>,
    /// How the commit stands to the base.
    #[serde(default)]
    pub ancestry: Ancestry,
    /// Why the work is not in a finished state, if it is not.
    pub unfinished: Option<Unfinished>,
    /// What the user should know about the above. In a run, these come as [`Event::Notice`]s instead.
    #[serde(skip)]
    pub notices: Vec<String>,
}

/// Milliseconds since 1970.
pub fn now() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}

/// Paths need not be UTF-8, but JSON must be.
pub fn lossy(path: impl AsRef<Path>) -> String {
    path.as_ref().to_string_lossy().into_owned()
}
