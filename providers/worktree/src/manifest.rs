//! What a tree was like when it was new, and the way back to that.
//!
//! `git reset` and `git clean` leave much behind: modes, hard links, FIFOs, nested repositories. So
//! whatever differs from the manifest in any way is removed, and git checks it out again.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps};

/// Git reads a file again and again while its time is not before the second in which the index was written.
const BACK_DATE: Duration = Duration::from_secs(2);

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

/// The one time that all files of a tree get, so that `make` finds the same in every tree.
pub(crate) fn checkout_time() -> io::Result<Timestamps> {
    let time = (SystemTime::now() - BACK_DATE).duration_since(SystemTime::UNIX_EPOCH).map_err(io::Error::other)?;
    let time = Timespec::try_from(time).map_err(io::Error::other)?;
    Ok(Timestamps { last_access: time, last_modification: time })
}

pub(crate) fn back_date(file: &Path, time: &Timestamps) -> io::Result<()> {
    Ok(rustix::fs::utimensat(CWD, file, time, AtFlags::SYMLINK_NOFOLLOW)?)
}

impl Manifest {
    /// Back-dates the files of a tree that no command has run in, and notes what they are like.
    pub(crate) fn take(root: &Path, time: &Timestamps) -> io::Result<Self> {
        Self::of(root, true, time)
    }

    fn of(path: &Path, is_folder: bool, times: &Timestamps) -> io::Result<Self> {
        let mut entries = HashMap::new();
        if is_folder {
            for entry in fs::read_dir(path)? {
                let entry = entry?;
                if entry.file_name() != ".git" {
                    entries.insert(entry.file_name(), Self::of(&entry.path(), entry.file_type()?.is_dir(), times)?);
                }
            }
        } else {
            back_date(path, times)?;
        }
        let file = path.symlink_metadata()?;
        let folder = is_folder.then(|| ((file.ctime(), file.ctime_nsec()), attributes(path)));
        Ok(Self { stamp: Stamp::of(&file), folder, entries })
    }

    fn list_files(&self, path: PathBuf, files: &mut Vec<PathBuf>) {
        match self.folder {
            Some(_) => self.entries.iter().for_each(|(name, entry)| entry.list_files(path.join(name), files)),
            None => files.push(path),
        }
    }

    fn describes(&self, path: &Path, file: &Metadata) -> bool {
        let is_same = |(changed, names): &(_, Vec<u8>)| {
            *changed == (file.ctime(), file.ctime_nsec()) || *names == attributes(path)
        };
        self.stamp == Stamp::of(file) && self.folder.as_ref().is_none_or(is_same)
    }

    /// Passes all that is not as it was to `discard`. Returns the files that the tree then lacks, from its root.
    pub(crate) fn strip(&self, root: &Path, discard: &impl Fn(&Path) -> io::Result<()>) -> io::Result<Vec<PathBuf>> {
        if !self.describes(root, &root.symlink_metadata()?) {
            return Err(io::Error::other("its top folder has been changed"));
        }
        let mut lacking = Vec::new();
        self.keep(root, discard, &mut lacking)?;
        Ok(lacking.iter().filter_map(|path| path.strip_prefix(root).ok()).map(Into::into).collect())
    }

    fn keep(
        &self,
        folder: &Path,
        discard: &impl Fn(&Path) -> io::Result<()>,
        lacking: &mut Vec<PathBuf>,
    ) -> io::Result<()> {
        let mut kept = HashSet::new();
        for entry in fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()? {
            let (path, file) = (entry.path(), entry.metadata()?);
            let known = self.entries.get(&entry.file_name()).filter(|known| known.describes(&path, &file));
            kept.extend(known.map(|_| entry.file_name()));
            match known {
                Some(known) if file.is_dir() => known.keep(&path, discard, lacking)?,
                Some(_) => {}
                None if file.is_dir() => discard(&path)?,
                None => fs::remove_file(path)?,
            }
        }
        let gone = self.entries.iter().filter(|(name, _)| !kept.contains(*name));
        gone.for_each(|(name, entry)| entry.list_files(folder.join(name), lacking));
        Ok(())
    }
}
