//! What each included path becomes in a workspace, so that it works there and leads nowhere outside.

use std::collections::HashSet;
use std::fs;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

/// A linked file or folder above this size stays a link.
const MAX_LINKED_BYTES: u64 = 1024 * 1024 * 1024;
/// Links can make a folder hold itself.
const MAX_LINKS_FOLLOWED: usize = 4;
/// No launcher script is larger than this.
const MAX_LAUNCHER_BYTES: u64 = 1024 * 1024;

#[derive(Clone, Debug)]
pub(super) enum Entry {
    /// A copy of this file on the host.
    File(PathBuf),
    /// A link with this target.
    Link(PathBuf),
    /// A link to something on the host that is too large to copy.
    Shared(PathBuf),
}

pub(super) struct Checkout<'a> {
    pub(super) root: &'a Path,
    /// Every file and folder that a workspace will have, from its root.
    pub(super) present: HashSet<&'a Path>,
}

/// The link that leads from the file `from` to `to`. Both are given from one root.
fn relative_link(from: &Path, to: &Path) -> PathBuf {
    let folder = from.parent().unwrap_or(from);
    let shared = folder.components().zip(to.components()).take_while(|(one, other)| one == other).count();
    let up = folder.components().skip(shared).map(|_| Component::ParentDir);
    let link: PathBuf = up.chain(to.components().skip(shared)).collect();
    if link.as_os_str().is_empty() { ".".into() } else { link }
}

impl Checkout<'_> {
    pub(super) fn entries(&self, path: &Path) -> io::Result<Vec<(PathBuf, Entry)>> {
        let source = self.root.join(path);
        let mut entries = Vec::new();
        let mut room = MAX_LINKED_BYTES;
        if !source.is_symlink() {
            return Ok(vec![(path.into(), Entry::File(source))]);
        }
        match self.follow(path, &source, MAX_LINKS_FOLLOWED, &mut room, &mut entries) {
            Err(error) if error.kind() == io::ErrorKind::FileTooLarge => {
                Ok(vec![(path.into(), Entry::Shared(source.canonicalize()?))])
            }
            followed => followed.map(|()| entries),
        }
    }

    /// Adds what stands at `path` in the workspace for the link `link`.
    fn follow(
        &self,
        path: &Path,
        link: &Path,
        links: usize,
        room: &mut u64,
        entries: &mut Vec<(PathBuf, Entry)>,
    ) -> io::Result<()> {
        let written = link.read_link()?;
        let target = link.canonicalize().unwrap_or(written.clone());
        let inside = target.strip_prefix(self.root).ok();
        let is_program = target.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0);
        let kept = match inside {
            Some(inside) if self.present.contains(inside) || !link.exists() => relative_link(path, inside),
            // A virtual environment's `python` must stay a link to the installed one.
            None if is_program && written.is_absolute() => written,
            None if is_program || !link.exists() => target,
            _ if links == 0 => return Err(io::ErrorKind::FileTooLarge.into()),
            _ => return self.copy(path, &target, (path, &target), links - 1, room, entries),
        };
        entries.push((path.into(), Entry::Link(kept)));
        Ok(())
    }

    /// Adds a copy of `source` at `path`. `top` is the same pair for the folder that the link led to.
    fn copy(
        &self,
        path: &Path,
        source: &Path,
        top: (&Path, &Path),
        links: usize,
        room: &mut u64,
        entries: &mut Vec<(PathBuf, Entry)>,
    ) -> io::Result<()> {
        let file = source.symlink_metadata()?;
        if file.is_symlink() {
            match source.canonicalize().ok().as_deref().and_then(|target| target.strip_prefix(top.1).ok()) {
                Some(inside) => entries.push((path.into(), Entry::Link(relative_link(path, &top.0.join(inside))))),
                None => self.follow(path, source, links, room, entries)?,
            }
        } else if file.is_file() {
            *room = room.checked_sub(file.len()).ok_or(io::ErrorKind::FileTooLarge)?;
            entries.push((path.into(), Entry::File(source.into())));
        } else if file.is_dir() {
            for name in fs::read_dir(source)?.map(|entry| entry.map(|entry| entry.file_name())) {
                let name = name?;
                if name != ".git" {
                    self.copy(&path.join(&name), &source.join(&name), top, links, room, entries)?;
                }
            }
        }
        Ok(())
    }
}

/// Package managers write the checkout's path into launchers and editable installs. Copied as they are,
/// those would run the user's code in place of the task's. Returns the text with the workspace's path.
pub(super) fn relocated(path: &Path, source: &Path, checkout: &Path, work: &Path) -> Option<String> {
    let (name, folder) = (path.file_name()?.to_str()?, path.parent()?.file_name().unwrap_or_default());
    let is_launcher = folder == "bin" || folder == ".bin" || name == "pyvenv.cfg";
    if !(is_launcher || crate::is_editable_install(path)) || source.metadata().ok()?.len() > MAX_LAUNCHER_BYTES {
        return None;
    }
    crate::relocate(&fs::read_to_string(source).ok()?, checkout.to_str()?, work.to_str()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_relative_link_takes_the_shortest_way() {
        for (from, to, link) in [("a/b/l", "a/c", "../c"), ("l", "a/b", "a/b"), ("a/l", "a", "."), ("a/l", "", "..")] {
            assert_eq!(relative_link(from.as_ref(), to.as_ref()), Path::new(link));
        }
    }
}
