use std::fmt;

use serde::{Deserialize, Serialize};

use crate::WorkspaceId;

/// The way out of an [`Error`](crate::Error), or what to do about a notice.
///
/// A library cannot know which commands and flags its program has, so it returns one of these for the
/// program to word. `{}` prints a wording that fits any program.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "hint", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Hint {
    /// Resume the run.
    Resume,
    /// Cancel this run, which saves its work.
    Cancel {
        /// The run's id.
        run: String,
    },
    /// Collect what dead runs have left.
    Gc,
    /// This workspace is kept with work that is not saved. Resume its run, or save it by hand.
    KeptUnsaved {
        /// Its id.
        workspace: WorkspaceId,
    },
    /// Save what was last fetched from this workspace, and destroy it.
    Destroy {
        /// Its id.
        workspace: WorkspaceId,
    },
    /// Destroy this workspace without saving it.
    Discard {
        /// Its id.
        workspace: WorkspaceId,
    },
    /// Start from the checkout with its uncommitted changes.
    IncludeUncommitted,
    /// Start from another commit, or from the checkout with its uncommitted changes.
    ChooseBase,
    /// Merge into another branch.
    ChooseBranch,
    /// Give the merge a command to test with.
    GiveVerify,
    /// Merge without the tasks' own `verify`.
    SkipVerify,
    /// Go ahead in spite of the objection.
    Force,
    /// Name the port when the workspace is created.
    DeclarePort,
    /// Write a starter config.
    Init,
    /// List the workspaces.
    ListWorkspaces,
    /// Have the next run keep its workspaces.
    KeepWorkspaces,
    /// Check again with more logging.
    LogMore,
}

impl fmt::Display for Hint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Resume => f.write_str("resume the run"),
            Self::Cancel { run } => write!(f, "cancel the run {run} to save its work"),
            Self::Gc => f.write_str("collect what dead runs have left"),
            Self::KeptUnsaved { workspace } => write!(f, "resume the run, or save the workspace {workspace} by hand"),
            Self::Destroy { workspace } => write!(f, "save what was last fetched from {workspace}, and destroy it"),
            Self::Discard { workspace } => write!(f, "destroy {workspace} without saving it"),
            Self::IncludeUncommitted => f.write_str("start from the checkout with its uncommitted changes"),
            Self::ChooseBase => f.write_str("start from a newer commit, or include the uncommitted changes"),
            Self::ChooseBranch => f.write_str("merge into another branch"),
            Self::GiveVerify => f.write_str("give the merge a command to test with"),
            Self::SkipVerify => f.write_str("merge without the tasks' own `verify`"),
            Self::Force => f.write_str("force it to go ahead"),
            Self::DeclarePort => f.write_str("name the port when the workspace is created"),
            Self::Init => f.write_str("write a starter config"),
            Self::ListWorkspaces => f.write_str("list the workspaces"),
            Self::KeepWorkspaces => f.write_str("have the next run keep its workspaces"),
            Self::LogMore => f.write_str("check again with more logging"),
        }
    }
}
