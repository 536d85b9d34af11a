//! How a run of the suite marks what it makes, so that a provider's listing alone says whose it is.

use std::fs::{File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sandfan_core::{Context, Error, Result, SnapshotTag, WorkspaceId, random_token};

/// The agent in the labels of the suite's workspaces, and the owner in their ids.
pub(crate) const AGENT: &str = "conformance";
const TOKEN_BYTES: usize = 6;
const TAG_PREFIX: &str = "conformance-";
const FOLDER_PREFIX: &str = "sandfan-conformance-";

/// One run. It has a temporary folder, and holds a lock there until its last clone is dropped.
#[derive(Clone)]
pub(crate) struct Owner(Arc<Claim>);

struct Claim {
    token: String,
    lock: Result<File>,
}

impl Owner {
    pub(crate) fn new() -> Self {
        let token = random_token(TOKEN_BYTES);
        let claim = || {
            // The folder gets its name once it is locked, so a clean-up never takes it for a dead run's.
            let partial = folder_of(&token).with_extension("partial");
            std::fs::DirBuilder::new().mode(0o700).create(&partial)?;
            let lock = File::create(partial.join("lock"))?;
            lock.lock().and_then(|()| std::fs::rename(partial, folder_of(&token))).map(|()| lock)
        };
        Self(Arc::new(Claim { lock: claim().context(|| "cannot make a temporary folder (see TMPDIR)"), token }))
    }

    pub(crate) fn token(&self) -> &str {
        &self.0.token
    }

    pub(crate) fn folder(&self) -> Result<PathBuf> {
        self.0.lock.as_ref().map(|_| folder_of(self.token())).map_err(Error::clone)
    }

    pub(crate) fn new_id(&self) -> WorkspaceId {
        let id = WorkspaceId::generate(AGENT);
        format!("{id}-{}", self.token()).parse().unwrap_or(id)
    }

    pub(crate) fn new_tag(&self) -> Result<SnapshotTag> {
        format!("{:.40}", format!("{TAG_PREFIX}{}-{}", self.token(), random_token(20))).parse()
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.lock.is_ok() {
            std::fs::remove_dir_all(folder_of(&self.token)).ok();
        }
    }
}

pub(crate) fn folder_of(token: &str) -> PathBuf {
    std::env::temp_dir().join(format!("{FOLDER_PREFIX}{token}"))
}

fn as_token(text: &str) -> Option<&str> {
    (text.len() == 2 * TOKEN_BYTES && text.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(text)
}

/// The token of the run that made this workspace, if one did.
pub(crate) fn of_workspace(id: &WorkspaceId) -> Option<&str> {
    let (generated, token) = id.as_str().rsplit_once('-')?;
    as_token(token).filter(|_| generated.parse().is_ok_and(|generated: WorkspaceId| generated.is_owned_by(AGENT)))
}

pub(crate) fn of_snapshot(name: &str) -> Option<&str> {
    as_token(name.split_once(TAG_PREFIX)?.1.split_once('-')?.0)
}

pub(crate) fn of_folder(path: &Path) -> Option<&str> {
    as_token(path.file_name()?.to_str()?.strip_prefix(FOLDER_PREFIX)?)
}

/// Whether that run may be going on, on this machine. Another user's counts as going on.
pub(crate) fn is_live(token: &str) -> bool {
    match File::open(folder_of(token).join("lock")) {
        Ok(lock) => matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)),
        Err(error) => error.kind() != std::io::ErrorKind::NotFound,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_is_a_runs_only_if_a_run_made_it() {
        let owner = Owner::new();
        assert_eq!(of_workspace(&owner.new_id()), Some(owner.token()));
        assert_eq!(of_workspace(&WorkspaceId::generate(AGENT)), None);
    }
}
