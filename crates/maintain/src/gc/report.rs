//! What a pass of `gc` did.

use std::fmt;

use sandfan_core::{Hint, Result, WorkspaceId};
use sandfan_workspaces::{Rescued, SetUpSnapshot};
use serde::Serialize;

/// Workspaces that are left alone unless they are asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Spared {
    /// A run kept it: because it was told to, or because its work could not be saved.
    Kept,
    /// It was made for this repository outside any run.
    Manual,
    /// A program made it with no owner in its id, on this machine or any other.
    Library,
    /// A [snapshot of set-up](SetUpSnapshot) that a run has used within a week.
    Snapshots,
}

impl Spared {
    pub(super) fn reason(self) -> &'static str {
        match self {
            Self::Kept => "its run kept it",
            Self::Manual => "it was made by hand, or no run of this repository names it",
            Self::Library | Self::Snapshots => "a program made it, and may be using it",
        }
    }
}

/// What a [`Gc`](crate::Gc) did, or would do.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct GcReport {
    /// Each workspace of ours that belongs to no live run.
    pub workspaces: Vec<Leftover>,
    /// The snapshots of set-up that were removed.
    pub snapshots: Vec<SetUpSnapshot>,
    /// The runs whose logs were dropped.
    pub runs: Vec<String>,
    /// The branches that were dropped.
    pub branches: Vec<String>,
    /// The space freed, as far as it could be measured.
    pub bytes: u64,
    /// What could not be looked at, such as a provider that is down.
    pub errors: Vec<String>,
    /// What to do about those errors.
    #[serde(skip)]
    pub hints: Vec<Hint>,
}

/// One workspace in a [`GcReport`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Leftover {
    /// Its id.
    pub id: WorkspaceId,
    /// The name of its provider.
    pub provider: String,
    /// The run that made it.
    pub run: Option<String>,
    /// Its name: for a task, the task's id.
    pub name: Option<String>,
    /// What became of it.
    pub status: Fate,
    /// The branch that its work is on.
    pub branch: Option<String>,
    /// The size of its files.
    pub bytes: Option<u64>,
    /// Why it is still there, or what to know about its work.
    pub reason: Option<String>,
    /// What would get it removed.
    #[serde(skip)]
    pub hint: Option<Hint>,
}

/// What became of a [`Leftover`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Fate {
    /// Its work is saved, and it is gone.
    Removed,
    /// It would be, but for the dry run.
    Removable,
    /// It is [spared](Spared).
    Spared,
    /// It could not be saved or removed.
    Failed,
}

impl fmt::Display for Fate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl GcReport {
    /// Whether all went well.
    pub fn succeeded(&self) -> bool {
        self.errors.is_empty() && self.workspaces.iter().all(|workspace| workspace.status != Fate::Failed)
    }
}

impl Leftover {
    pub(super) fn new(id: &WorkspaceId, provider: &str, run: Option<String>, name: Option<String>) -> Self {
        let id = id.clone();
        let provider = provider.into();
        Self { id, provider, run, name, status: Fate::Removable, branch: None, bytes: None, reason: None, hint: None }
    }

    pub(super) fn spared(self, reason: impl Into<String>) -> Self {
        Self { status: Fate::Spared, reason: Some(reason.into()), ..self }
    }

    /// Takes in how saving and removing it went.
    pub(super) fn after(self, cleared: Result<Rescued>) -> Self {
        match cleared {
            Ok(Rescued { saved, bytes }) => {
                let reason = if saved.notices.is_empty() { None } else { Some(saved.notices.join("; ")) };
                Self { status: Fate::Removed, branch: saved.branch, bytes, reason, ..self }
            }
            Err(error) => {
                Self { status: Fate::Failed, reason: Some(format!("{error:#}")), hint: error.hint().cloned(), ..self }
            }
        }
    }
}
