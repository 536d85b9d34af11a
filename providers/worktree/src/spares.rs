//! Finished trees that wait to be used again, and those that are being deleted.
//!
//! They are in a folder of this process's under the git directory, out of reach of `git clean`. A lock
//! on the folder shows that its owner lives, so the next provider removes one that was left behind.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;

use sandfan_core::{WorkspaceId, random_token};

use crate::manifest::Manifest;
use crate::trees;

/// The most trees that wait.
const MAX_SPARES: usize = 16;
/// The most trees in use that can become spares. Each has its manifest in memory.
const MAX_WATCHED: usize = 32;
/// The most folders that wait to be deleted. After that, whoever has another waits too.
const BACKLOG: usize = 16;
/// How long a provider that is dropped deletes by itself. It then leaves the rest to [`REMOVE`].
const LAST_MOMENT: Duration = Duration::from_millis(50);
/// Goes on in the background, and holds the lock meanwhile.
const REMOVE: &str = r#"exec 3<&0; { rm -rf "$0" || { chmod -R u+rwx "$0"; rm -rf "$0"; }; } &"#;

/// A tree as it was new.
#[derive(Debug)]
pub(crate) struct Baseline {
    /// What was checked out, and how.
    pub(crate) key: String,
    pub(crate) manifest: Manifest,
    pub(crate) index: Vec<u8>,
}

#[derive(Debug)]
pub(crate) struct Spares {
    folder: PathBuf,
    lock: File,
    trees: Mutex<Trees>,
    deleter: mpsc::SyncSender<PathBuf>,
}

#[derive(Debug, Default)]
struct Trees {
    in_use: HashMap<WorkspaceId, Baseline>,
    waiting: Vec<(PathBuf, Baseline)>,
}

/// Removes the folders under `parent` whose owners have died.
pub(crate) fn sweep(parent: &Path) {
    for folder in fs::read_dir(parent).into_iter().flatten().flatten().map(|entry| entry.path()) {
        if let Some(_lock) = File::open(&folder).ok().filter(|lock| lock.try_lock().is_ok()) {
            trees::remove_all(&folder).ok();
        }
    }
}

/// Whether a process works in the tree, has a file of it open, or has it mounted. `None` where that cannot be seen.
fn is_in_use(tree: &Path) -> Option<bool> {
    let is_inside = |link: PathBuf| link.read_link().is_ok_and(|target| target.starts_with(tree));
    let own_mounts = Path::new("/proc/self/ns/mnt").read_link().ok();
    let name = tree.file_name()?.to_str()?;
    // A container's mount follows the tree when it is renamed.
    let has_mounted = |process: &Path| {
        process.join("ns/mnt").read_link().ok() != own_mounts
            && fs::read(process.join("mountinfo")).is_ok_and(|mounts| String::from_utf8_lossy(&mounts).contains(name))
    };
    let uses = |process: PathBuf| {
        let mut files = fs::read_dir(process.join("fd")).into_iter().flatten().flatten().map(|file| file.path());
        is_inside(process.join("cwd")) || files.any(is_inside) || has_mounted(&process)
    };
    Path::new("/proc/self/cwd").read_link().ok()?;
    let is_process = |entry: &fs::DirEntry| entry.file_name().as_encoded_bytes().iter().all(u8::is_ascii_digit);
    Some(fs::read_dir("/proc").ok()?.flatten().filter(is_process).map(|entry| entry.path()).any(uses))
}

impl Spares {
    pub(crate) fn new(parent: PathBuf) -> io::Result<Self> {
        let folder = parent.join(random_token(6));
        fs::create_dir_all(&folder)?;
        let (folder, lock) = (folder.canonicalize()?, File::open(&folder)?);
        lock.try_lock()?;
        let (deleter, doomed) = mpsc::sync_channel::<PathBuf>(BACKLOG);
        std::thread::Builder::new().spawn(move || {
            sweep(&parent);
            doomed.iter().for_each(|folder| drop(trees::remove_all(&folder)));
        })?;
        Ok(Self { folder, lock, trees: Mutex::default(), deleter })
    }

    fn trees(&self) -> MutexGuard<'_, Trees> {
        self.trees.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn has_room(&self) -> bool {
        self.trees().in_use.len() < MAX_WATCHED
    }

    pub(crate) fn watch(&self, id: &WorkspaceId, baseline: Baseline) {
        self.trees().in_use.insert(id.clone(), baseline);
    }

    fn move_in(&self, folder: &Path) -> io::Result<PathBuf> {
        let place = self.folder.join(random_token(6));
        fs::rename(folder, &place).map(|()| place)
    }

    fn delete(&self, place: PathBuf) {
        self.deleter.send(place).ok();
    }

    /// Takes over the tree of a workspace that has no processes. One that cannot be moved stays where it is.
    pub(crate) fn accept(&self, id: &WorkspaceId, work: &Path) {
        let baseline = self.trees().in_use.remove(id);
        let Ok(place) = self.move_in(work) else { return };
        let Some(baseline) = baseline else { return self.delete(place) };
        let oldest = {
            let waiting = &mut self.trees().waiting;
            waiting.push((place, baseline));
            (waiting.len() > MAX_SPARES).then(|| waiting.remove(0))
        };
        if let Some((place, _)) = oldest {
            self.delete(place);
        }
    }

    /// Puts a spare in the place of `work`, which holds only its `.git` file. It lacks the files that were changed.
    pub(crate) fn lend(&self, key: &str, work: &Path) -> io::Result<Option<Baseline>> {
        let (place, baseline) = {
            let waiting = &mut self.trees().waiting;
            let Some(index) = waiting.iter().rposition(|(_, baseline)| baseline.key == key) else { return Ok(None) };
            waiting.remove(index)
        };
        let discard =
            |folder: &Path| self.move_in(folder).map(|place| self.delete(place)).or_else(|_| trees::remove_all(folder));
        let is_stripped = is_in_use(&place) == Some(false) && baseline.manifest.strip(&place, &discard).is_ok();
        if !is_stripped || fs::rename(work.join(".git"), place.join(".git")).is_err() {
            self.delete(place);
            return Ok(None);
        }
        fs::rename(&place, work).map(|()| Some(baseline))
    }
}

impl Drop for Spares {
    fn drop(&mut self) {
        let folder = self.folder.clone();
        let (done, is_done) = mpsc::channel();
        std::thread::Builder::new().spawn(move || done.send(trees::remove_all(&folder))).ok();
        if !matches!(is_done.recv_timeout(LAST_MOMENT), Ok(Ok(()))) {
            let mut rest = Command::new("/bin/sh");
            rest.args(["-c", REMOVE]).arg(&self.folder);
            rest.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
            rest.current_dir("/").process_group(0).stdout(Stdio::null()).stderr(Stdio::null());
            rest.stdin(self.lock.try_clone().map_or(Stdio::null(), Stdio::from));
            sandfan_process::spawn_blocking(&mut rest).and_then(|mut child| child.wait()).ok();
        }
    }
}
