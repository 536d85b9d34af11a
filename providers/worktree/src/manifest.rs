//! What a tree was like when it was new, and the way back to that.
//!
//! `git reset` and `git clean` leave much behind: modes, hard links, FIFOs, nested repositories. So
//! whatever differs from the manifest in any way is removed, and git checks it out again.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_NOW};

#[derive(Debug, PartialEq, Eq)]
struct Stamp {
    inode: u64,
    mode: u32,
    owner: (u32, u32),
    /// The size, the count of links, and both times. A folder has none, since its entries say more.
    content: Option<(u64, u64, [i64; 4])>,
}

impl Stamp {
    fn of(file: &Metadata) -> Self {
        let times = [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()];
        let content = (!file.is_dir()).then(|| (file.size(), file.nlink(), times));
        Self { inode: file.ino(), mode: file.mode(), owner: (file.uid(), file.gid()), content }
    }
}

#[derive(Debug)]
pub(crate) struct Manifest {
    stamp: Stamp,
    /// A folder's change time, and the names of its extended attributes, which access lists are among.
    folder: Option<((i64, i64), Vec<u8>)>,
    entries: HashMap<OsString, Manifest>,
}

fn attributes(path: &Path) -> Vec<u8> {
    let mut names = [0; 1024];
    rustix::fs::llistxattr(path, &mut names[..])
        .map_or_else(|error| error.to_string().into(), |end| names[..end].into())
}

/// Gives all that is in `folder` the present time, in the order in which git would have written it.
pub(crate) fn touch_all(folder: &Path) -> io::Result<()> {
    let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
    let times = Timestamps { last_access: now, last_modification: now };
    let mut entries = fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
    entries.sort_by_key(fs::DirEntry::file_name);
    for entry in entries {
        rustix::fs::utimensat(CWD, entry.path(), &times, AtFlags::SYMLINK_NOFOLLOW)?;
        if entry.file_type()?.is_dir() {
            touch_all(&entry.path())?;
        }
    }
    Ok(())
}

impl Manifest {
    /// Notes what a tree is like that no command has run in.
    pub(crate) fn take(path: &Path) -> io::Result<Self> {
        let file = path.symlink_metadata()?;
        let mut entries = HashMap::new();
        let is_folder = file.is_dir();
        if is_folder {
            for entry in fs::read_dir(path)? {
                let entry = entry?;
                if entry.file_name() != ".git" {
                    entries.insert(entry.file_name(), Self::take(&entry.path())?);
                }
            }
        }
        let folder = is_folder.then(|| ((file.ctime(), file.ctime_nsec()), attributes(path)));
        Ok(Self { stamp: Stamp::of(&file), folder, entries })
    }

    fn describes(&self, path: &Path, file: &Metadata) -> bool {
        let is_same = |(changed, names): &(_, Vec<u8>)| {
            *changed == (file.ctime(), file.ctime_nsec()) || *names == attributes(path)
        };
        // Where times are whole seconds, an edit straight after the checkout would not show.
        let has_exact_time = file.ctime_nsec() != 0;
        has_exact_time && self.stamp == Stamp::of(file) && self.folder.as_ref().is_none_or(is_same)
    }

    /// Removes all that is not as it was. Folders go to `discard`.
    pub(crate) fn strip(&self, root: &Path, discard: &impl Fn(&Path) -> io::Result<()>) -> io::Result<()> {
        if !self.describes(root, &root.symlink_metadata()?) {
            return Err(io::Error::other("its top folder has been changed"));
        }
        self.keep(root, discard)
    }

    fn keep(&self, folder: &Path, discard: &impl Fn(&Path) -> io::Result<()>) -> io::Result<()> {
        for entry in fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()? {
            let path = entry.path();
            let file = entry.metadata()?;
            match self.entries.get(&entry.file_name()).filter(|known| known.describes(&path, &file)) {
                Some(known) if file.is_dir() => known.keep(&path, discard)?,
                Some(_) => {}
                None if file.is_dir() => discard(&path)?,
                None => fs::remove_file(path)?,
            }
        }
        Ok(())
    }
}
