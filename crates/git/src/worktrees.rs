//! Registers and unregisters linked worktrees.
//!
//! Git reads every worktree's record when it adds one, and fails on a record that is half written or
//! half deleted. So both steps, which take milliseconds, hold a lock that other processes see too.
//! Checking files out and deleting them do not.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use sandfan_core::{Context, Error, ObjectId, Result, digest};
use sandfan_process::blocking;
use tokio::sync::Semaphore;

use crate::Repo;
use crate::listing::path_of;

const LOCK: &str = "sandfan/worktrees.lock";

/// Waiting for a file lock takes a thread, so only a few wait at a time.
static WAITERS: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(4));

async fn lock(common_dir: &Path) -> Result<File> {
    let _turn = WAITERS.acquire().await;
    let path = common_dir.join(LOCK);
    let message = format!("cannot lock {}", path.display());
    let lock = blocking(move || {
        fs::create_dir_all(path.parent().unwrap_or(&path))?;
        let file = File::options().create(true).append(true).open(path)?;
        file.lock().map(|()| file)
    });
    lock.await.context(|| message)
}

/// A child that another thread has forked shares the descriptor for a moment, so closing is not enough.
fn unlock(lock: File) {
    lock.unlock().ok();
}

/// The record whose `gitdir` file leads to `work`. Git names it after the folder, plus digits if taken.
fn find_record(common_dir: &Path, work: &Path) -> Option<PathBuf> {
    let records = common_dir.join("worktrees");
    let is_ours = |record: &PathBuf| {
        let link = fs::read(record.join("gitdir")).unwrap_or_default();
        let link = record.join(path_of(link.trim_ascii_end()));
        link.parent().is_some_and(|tree| tree == work || tree.canonicalize().is_ok_and(|tree| tree == work))
    };
    let others = || fs::read_dir(&records).ok()?.flatten().map(|entry| entry.path()).find(is_ours);
    Some(records.join(work.file_name()?)).filter(is_ours).or_else(others)
}

impl Repo {
    /// Registers the empty folder `work`. The record only lists it, and keeps `head` from being pruned: the
    /// worktree uses a git directory of its own.
    pub(crate) async fn register_worktree(&self, work: &Path, head: &ObjectId) -> Result<()> {
        // The lock keeps `git worktree prune` away from it.
        let add = self.git("-c core.sparseCheckout=false worktree add -q --no-checkout --detach --lock");
        let add = add.arg(work).arg(head.as_str());
        let common_dir = self.common_dir.clone();
        // In a task of its own, the lock stays held until git is done, even if our caller gives up.
        let register = tokio::spawn(async move {
            let lock = lock(&common_dir).await?;
            let added = async { add.holding(&lock)?.run().await }.await;
            unlock(lock);
            added.map(drop)
        });
        register.await.map_err(|error| Error::other("cannot register a worktree").with_source(error))?
    }

    /// Makes the repository whose [`common_dir`](Self::common_dir) is given forget the worktree at
    /// `work`. It is not an error if either is gone. The files stay.
    pub async fn forget_worktree(common_dir: &Path, work: &Path) -> Result<()> {
        if !common_dir.join(LOCK).exists() {
            return Ok(());
        }
        // Its name lets a repeat finish a removal that was cut short.
        let trash = common_dir.join(format!("sandfan/trash-{}", digest(work.as_os_str().as_encoded_bytes(), 8)));
        let lock = lock(common_dir).await?;
        let discard = |record| {
            fs::remove_dir_all(&trash).ok();
            fs::rename(record, &trash)
        };
        let moved = find_record(common_dir, work).map(discard).transpose();
        fs::remove_dir(common_dir.join("worktrees")).ok();
        unlock(lock);
        let remove = blocking(move || match moved.and_then(|_| fs::remove_dir_all(trash)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        });
        remove.await.context(|| format!("cannot unregister the worktree {}", work.display()))
    }
}
