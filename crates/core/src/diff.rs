use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{Error, ObjectId, Payload, Result};

/// Everything that changed in a workspace since it was created.
///
/// The same edits give the same [`tree`](Self::tree) on every backend. A workspace is untrusted:
/// paths here are relative and never lead out of the tree or into `.git`, and `sandfan-git` checks
/// the objects before it imports them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Diff {
    /// The commit that the workspace started from.
    pub base: ObjectId,
    /// A commit that holds all the work under `HEAD`. Commits made in the workspace are its ancestors,
    /// with their ids, and it has no parent that it was not built on.
    pub commit: ObjectId,
    /// Whether that commit descends from the base.
    pub ancestry: Ancestry,
    /// Why the work is not in a finished state, if it is not. The commit holds it as it is.
    pub unfinished: Option<Unfinished>,
    /// Whether the repository has git filters that do not run in the workspace, so that changed files have not
    /// been through them.
    pub lacks_filters: bool,
    /// The tree of that commit.
    pub tree: ObjectId,
    /// The files that differ from the base. A rename is a deletion and an addition.
    pub files: Vec<FileChange>,
    /// The change as a patch that `git apply` accepts, binary files included. Empty if it was
    /// [not asked for](DiffOptions::without_patch).
    pub patch: Payload,
    /// A thin git pack with the objects that the base lacks.
    pub pack: Payload,
    /// The content of Git LFS files that the workspace made.
    pub lfs_objects: Vec<Payload>,
    /// Work that is not in the commit, and where to get it.
    pub left_behind: Vec<LeftBehind>,
    /// Ignored files that were copied in, usually secrets, which a commit made in the workspace
    /// holds. They are not in [`tree`](Self::tree), but they are in its history.
    pub committed_secrets: Vec<PathBuf>,
}

impl Diff {
    /// Makes a diff with no files and no objects. For providers.
    pub fn new(base: ObjectId, commit: ObjectId, tree: ObjectId) -> Self {
        Self {
            base,
            commit,
            ancestry: Ancestry::default(),
            unfinished: None,
            lacks_filters: false,
            tree,
            files: Vec::new(),
            patch: Payload::default(),
            pack: Payload::default(),
            lfs_objects: Vec::new(),
            left_behind: Vec::new(),
            committed_secrets: Vec::new(),
        }
    }

    /// Whether there is neither a change nor a commit to import.
    pub fn is_empty(&self) -> bool {
        self.commit == self.base
    }
}

/// How a diff's commit stands to its base.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Ancestry {
    /// It is the base, or descends from it.
    #[default]
    Descends,
    /// The workspace checked out another commit, and worked from there. The work is what changed since the
    /// two forked, so merge the commit: its tree and the patch lack what the base has gained since.
    Switched,
    /// An amend, a reset or a rebase took the base out of the history. That may or may not be meant to undo its changes.
    Rewritten,
}

/// Why a workspace's work is not in a finished state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Unfinished {
    /// A merge has begun, and has not been committed.
    Merge,
    /// A rebase, or `git am`, has stopped halfway.
    Rebase,
    /// A cherry-pick or a revert has stopped halfway.
    CherryPick,
    /// A file still has the conflict markers that git put in it, as after `git stash pop`.
    Conflict,
    /// The work tree has been deleted. Only what was committed or staged is left.
    FilesDeleted,
}

impl fmt::Display for Unfinished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Merge => "it ended in the middle of a merge",
            Self::Rebase => "it ended in the middle of a rebase",
            Self::CherryPick => "it ended in the middle of a cherry-pick or a revert",
            Self::Conflict => "it ended with a conflict that is not resolved",
            Self::FilesDeleted => "its work tree was deleted, so only what it had committed or staged is saved",
        })
    }
}

/// One changed file.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileChange {
    /// The path from the root of the work tree. It need not be UTF-8.
    pub path: PathBuf,
    /// What happened to it.
    pub kind: ChangeKind,
    /// Lines added, or `None` for a binary file.
    pub insertions: Option<u64>,
    /// Lines removed, or `None` for a binary file.
    pub deletions: Option<u64>,
}

impl FileChange {
    /// Makes a change with its `(insertions, deletions)`, or `None` for a binary file.
    pub fn new(path: PathBuf, kind: ChangeKind, lines: Option<(u64, u64)>) -> Self {
        let (insertions, deletions) = lines.unzip();
        Self { path, kind, insertions, deletions }
    }
}

/// What happened to a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ChangeKind {
    /// It is new.
    Added,
    /// Its content or its executable bit changed.
    Modified,
    /// It is gone.
    Deleted,
    /// It changed between file, symlink and submodule.
    TypeChanged,
}

/// Work that a diff's commit does not hold.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LeftBehind {
    /// The file or submodule, from the root of the work tree, or else a relative name for the work.
    pub path: PathBuf,
    /// Why it is not in the commit.
    pub reason: LeftBehindReason,
    /// A file to [download](crate::Files::download) from the workspace to keep the work.
    pub rescue: PathBuf,
}

impl LeftBehind {
    /// Makes an entry. For providers.
    pub fn new(path: PathBuf, reason: LeftBehindReason, rescue: PathBuf) -> Self {
        Self { path, reason, rescue }
    }
}

/// Why work is not in a diff's commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LeftBehindReason {
    /// A new, uncommitted file above [`DiffOptions::max_file_size`]. The rescue is the file.
    TooLarge,
    /// Changes inside a submodule. The rescue is a patch to apply there.
    Submodule,
    /// Work that `HEAD` does not lead to and that would go with the workspace: a branch (`heads/NAME`),
    /// a tag (`tags/NAME`), a stash (`stash/ID`), commits left by a checkout (`detached/ID`) or what an
    /// unfinished rebase started from (`rebase/orig-head`). The rescue is a patch.
    OffHead,
    /// A file that [`DiffOptions::artifacts`] names. The rescue is the file. If the base has it too,
    /// its change is in the commit all the same.
    Artifact,
    /// An ignored file that [`DiffOptions::keep_ignored`] asks for. The rescue is the file, or an archive of many.
    Ignored,
    /// A file that the repository encrypts with a filter that the workspace lacks. The rescue is the plain file.
    Encrypted,
}

/// Options for [`fetch_diff_with`](crate::Workspace::fetch_diff_with).
#[derive(Clone, Debug)]
#[non_exhaustive]
#[must_use]
pub struct DiffOptions {
    /// The message of the commit that holds uncommitted work.
    pub message: String,
    /// New, uncommitted files above this many bytes are [left behind](LeftBehind). No limit by
    /// default.
    pub max_file_size: Option<u64>,
    /// The most that the pack, the patch and LFS content may hold together. 4 GiB by default.
    pub max_transfer: u64,
    /// Whether to make [`Diff::patch`].
    pub patch: bool,
    /// Whether the call stands for [`Workspace::set_aside`](crate::Workspace::set_aside).
    #[deprecated(note = "call `Workspace::set_aside`, so that a fetch changes nothing")]
    pub set_aside: bool,
    set_aside_since: Option<ObjectId>,
    /// Whether ignored files are [left behind](LeftBehind) when they are all the work that there is, or
    /// after a [`set_aside`](crate::Workspace::set_aside) since a commit. It covers those that are new or changed
    /// since set-up, but for well-known caches.
    pub keep_ignored: bool,
    /// Globs, from the root of the work tree, of files to [leave behind](LeftBehind), ignored or not.
    /// `*` stays within a folder and `**` does not, and a folder's name stands for all that is in it.
    pub artifacts: Vec<String>,
}

impl Default for DiffOptions {
    fn default() -> Self {
        Self {
            message: "Save uncommitted work".into(),
            max_file_size: None,
            max_transfer: 4 * 1024 * 1024 * 1024,
            patch: true,
            #[expect(deprecated)]
            set_aside: false,
            set_aside_since: None,
            keep_ignored: false,
            artifacts: Vec::new(),
        }
    }
}

impl DiffOptions {
    /// Sets [`message`](Self#structfield.message).
    pub fn message(mut self, message: impl Into<String>) -> Self {
        self.message = message.into();
        self
    }

    /// Sets [`max_file_size`](Self#structfield.max_file_size).
    pub fn max_file_size(mut self, bytes: u64) -> Self {
        self.max_file_size = Some(bytes);
        self
    }

    /// Sets [`max_transfer`](Self#structfield.max_transfer).
    pub fn max_transfer(mut self, bytes: u64) -> Self {
        self.max_transfer = bytes;
        self
    }

    /// Leaves out the patch, which halves the transfer when only the commits are wanted.
    pub fn without_patch(mut self) -> Self {
        self.patch = false;
        self
    }

    /// Adds to [`artifacts`](Self#structfield.artifacts).
    pub fn artifacts(mut self, globs: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.artifacts.extend(globs.into_iter().map(Into::into));
        self
    }

    /// Refuses a glob that cannot name a file in the work tree.
    pub fn validate(&self) -> Result<()> {
        for glob in &self.artifacts {
            if glob.contains('{') {
                let fix = "write one glob for each choice";
                return Err(Error::invalid(format!("{glob:?} has braces, which git's globs lack: {fix}")));
            }
            let climbs = glob.split('/').any(|part| part == "..");
            if glob.is_empty() || glob.starts_with('/') || glob.contains('\0') || climbs {
                let fix = "write a glob such as \"out/*.json\"";
                return Err(Error::invalid(format!("{glob:?} is not inside the work tree: {fix}")));
            }
        }
        Ok(())
    }

    /// Turns on [`set_aside`](Self#structfield.set_aside).
    #[deprecated(note = "call `Workspace::set_aside`, so that a fetch changes nothing")]
    pub fn set_aside(self) -> Self {
        self.for_set_aside(None)
    }

    /// The options with which the default [`Workspace::set_aside`](crate::Workspace::set_aside) reaches a provider.
    #[expect(deprecated)]
    pub(crate) fn for_set_aside(self, since: Option<&ObjectId>) -> Self {
        Self { set_aside: true, set_aside_since: since.cloned(), ..self }
    }

    /// Whether these options come from [`Workspace::set_aside`](crate::Workspace::set_aside). For providers.
    #[expect(deprecated)]
    pub fn is_set_aside(&self) -> bool {
        self.set_aside
    }

    /// The `since` that [`Workspace::set_aside`](crate::Workspace::set_aside) was given. For providers.
    pub fn get_set_aside_since(&self) -> Option<&ObjectId> {
        self.set_aside_since.as_ref()
    }

    /// Turns on [`keep_ignored`](Self#structfield.keep_ignored).
    pub fn keep_ignored(mut self) -> Self {
        self.keep_ignored = true;
        self
    }
}
