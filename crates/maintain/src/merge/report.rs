//! What became of a merge.

use std::fmt;

use sandfan_core::{Hint, ObjectId};
use sandfan_runner::TaskState;
use serde::Serialize;

/// What became of a [`Merge`](crate::Merge).
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct MergeReport {
    /// The integration branch.
    pub into: String,
    /// Its tip.
    pub commit: ObjectId,
    /// Whether `HEAD` can be fast-forwarded to it.
    pub fast_forwards: bool,
    /// The tasks, in the order in which they were tried.
    pub tasks: Vec<MergedTask>,
}

/// One task of a [`MergeReport`].
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct MergedTask {
    /// Its id.
    pub id: String,
    /// Whether its work is in, and has passed.
    pub status: MergeStatus,
    /// Whether the integration branch holds its work. Where that came from an earlier merge that cannot be
    /// undone, this is true although the task is not merged.
    pub on_branch: bool,
    /// Its branch.
    pub branch: Option<String>,
    /// The files that conflict, or that did until they were resolved.
    pub files: Vec<String>,
    /// The tasks that changed those files before it.
    pub conflicts_with: Vec<String>,
    /// Why it is left out, or how it was resolved.
    pub reason: Option<String>,
    /// What would get it in.
    #[serde(skip)]
    pub hint: Option<Hint>,
    /// The `RUN/ID` whose logs are those of its test or its resolution.
    pub logs: Option<String>,
}

/// Whether a task's work is on the integration branch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum MergeStatus {
    /// It is.
    Merged,
    /// It conflicts with what is there.
    Conflict,
    /// It failed a test, or needs [`force`](crate::Merge::force).
    Rejected,
    /// It was not tried, or not to the end: a task in its `after` is left out, or it could not be tested.
    #[default]
    Skipped,
}

impl MergedTask {
    pub(super) fn of(task: &TaskState) -> Self {
        Self { id: task.id.clone(), branch: task.branch.clone(), ..Self::default() }
    }

    pub(super) fn add_reason(&mut self, more: impl fmt::Display) {
        self.reason = Some(match &self.reason {
            Some(first) => format!("{first}; {more}"),
            None => more.to_string(),
        });
    }

    /// Leaves it out for a reason that [`force`](crate::Merge::force) overrides.
    pub(super) fn needs_force(&mut self, reason: impl fmt::Display) {
        self.hint = Some(Hint::Force);
        self.conclude(MergeStatus::Rejected, reason);
    }

    pub(super) fn conclude(&mut self, status: MergeStatus, reason: impl fmt::Display) {
        self.status = status;
        self.add_reason(reason);
    }
}

impl fmt::Display for MergeStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
