//! The name by which a repository's workspaces and snapshots are told from all others at a provider.

use std::ffi::{CStr, CString, OsStr};
use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use sandfan_core::user_state_dir;
use sandfan_git::Repo;

/// It names this machine and the repository.
pub(super) fn name(repo: &Repo) -> String {
    let hostname = rustix::system::uname().nodename().to_owned();
    let first = user_state_dir().ok().and_then(|folder| first_hostname(&folder, &hostname));
    format!("{:?} {:?}", first.unwrap_or(hostname), repo.common_dir())
}

/// A laptop's hostname changes with its network, so the first one is stored in `folder` and used from then on.
fn first_hostname(folder: &Path, present: &CStr) -> Option<CString> {
    // A link appears whole, and only once.
    let link = folder.join("first-hostname");
    if !link.is_symlink() {
        fs::create_dir_all(folder).ok()?;
        std::os::unix::fs::symlink(OsStr::from_bytes(present.to_bytes()), &link).ok();
    }
    CString::new(link.read_link().ok()?.into_os_string().into_vec()).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_hostname_changes_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let state = folder.path().join("state");
        assert_eq!(first_hostname(&state, c"laptop").as_deref(), Some(c"laptop"));
        assert_eq!(first_hostname(&state, c"dhcp-17.example").as_deref(), Some(c"laptop"));
    }
}
