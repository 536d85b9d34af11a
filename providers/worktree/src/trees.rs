//! The folders that worktrees live in.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use sandfan_core::WorkspaceId;

/// Hides its own folder from git, with no change to a tracked file or to the repository's config.
const HIDE: &str = "# Made by sandfan, and removed with its last worktree.\n*\n";

const NAMES: &str = "sandfan/worktree-names";

/// A workspace's hold on a folder's name. It outlasts the folder, which `git clean` can delete, so
/// that destroying one workspace never removes the files of another that took over its name.
pub(crate) struct NameClaim<'a> {
    link: PathBuf,
    owner: &'a Path,
}

impl<'a> NameClaim<'a> {
    pub(crate) fn new(repository: &Path, name: &OsStr, owner: &'a WorkspaceId) -> Self {
        Self { link: repository.join(NAMES).join(name), owner: Path::new(owner.as_str()) }
    }

    pub(crate) fn take(&self) -> bool {
        self.link.parent().map(fs::create_dir_all);
        std::os::unix::fs::symlink(self.owner, &self.link).is_ok()
    }

    /// Returns whether it was held.
    pub(crate) fn release(&self) -> bool {
        self.link.read_link().is_ok_and(|owner| owner == self.owner) && fs::remove_file(&self.link).is_ok()
    }

    /// Returns the names that `owner` held.
    pub(crate) fn release_all(repository: &Path, owner: &WorkspaceId) -> Vec<OsString> {
        let names = fs::read_dir(repository.join(NAMES)).into_iter().flatten().flatten().map(|entry| entry.file_name());
        names.filter(|name| NameClaim::new(repository, name, owner).release()).collect()
    }
}

/// Makes the empty folder `work`, hides the folder around it unless that holds other things, and
/// returns its canonical path.
pub(crate) fn make(work: &Path) -> io::Result<PathBuf> {
    let parent = work.parent().ok_or(io::ErrorKind::InvalidInput)?;
    // Another process may remove the parent with its own last worktree at any moment.
    for _ in 0..1000 {
        match fs::create_dir_all(parent).and_then(|()| fs::create_dir(work)) {
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound) => {}
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists && !parent.exists() && !parent.is_symlink() => {}
            made => return made.and_then(|()| hide(parent)).and_then(|()| work.canonicalize()),
        }
    }
    Err(io::ErrorKind::NotFound.into())
}

fn hide(parent: &Path) -> io::Result<()> {
    let rules = parent.join(".gitignore");
    let is_worktree = |entry: fs::DirEntry| {
        entry.path().join(".git").exists() || fs::read_dir(entry.path()).is_ok_and(|mut inside| inside.next().is_none())
    };
    if !rules.exists() && fs::read_dir(parent)?.flatten().all(is_worktree) {
        fs::write(rules, HIDE)?;
    }
    Ok(())
}

/// Removes `work`, and the folder around it if that leaves nothing but our `.gitignore`.
pub(crate) fn remove(work: &Path) -> io::Result<()> {
    remove_all(work)?;
    let Some(parent) = work.parent() else { return Ok(()) };
    let rules = parent.join(".gitignore");
    let is_alone = fs::read_dir(parent).is_ok_and(|entries| entries.take(2).count() == 1);
    if is_alone && fs::read_to_string(&rules).is_ok_and(|text| text == HIDE) {
        fs::remove_file(&rules).ok();
        if fs::remove_dir(parent).is_err() {
            // A new worktree has come meanwhile.
            hide(parent).ok();
        }
    }
    Ok(())
}

pub(crate) fn remove_if_empty(work: &Path) {
    if fs::remove_dir(work).is_ok() {
        remove(work).ok();
    }
}

/// Also removes read-only folders, such as those of Go's module cache.
pub(crate) fn remove_all(folder: &Path) -> io::Result<()> {
    let remove = || match fs::remove_dir_all(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    };
    remove().or_else(|_| {
        let mut pending = vec![folder.to_owned()];
        while let Some(path) = pending.pop() {
            if path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir()) {
                fs::set_permissions(&path, fs::Permissions::from_mode(0o700)).ok();
                pending.extend(fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path()));
            }
        }
        remove()
    })
}
