use std::fs;
use std::io;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use crate::world::{World, random_id};

/// Where a sandbox can write. `/usr/local` is among them, which hides what the host keeps there.
const FOLDERS: [&str; 8] = ["etc", "home", "root", "tmp", "var", "opt", "usr/local", "code"];
/// What the host's programs need from its `/etc`.
const FROM_HOST: [&str; 3] = ["/etc/alternatives", "/etc/ssl/certs", "/etc/ld.so.cache"];

/// The one user of a machine.
#[derive(Clone, Copy)]
pub(crate) struct User {
    pub(crate) name: &'static str,
    pub(crate) id: u32,
    pub(crate) home: &'static str,
}

/// A machine's files, in a folder of the host's that goes when this is dropped.
pub(crate) struct Disk {
    pub(crate) user: User,
    /// Folders of the host's that are mounted too, each with its path inside.
    pub(crate) extras: Vec<(PathBuf, String)>,
    folder: PathBuf,
    _world: Arc<World>,
}

impl Disk {
    fn blank(world: &Arc<World>, user: User) -> Self {
        Self { user, extras: Vec::new(), folder: world.folder().join(random_id(12)), _world: world.clone() }
    }

    pub(crate) fn new(world: &Arc<World>, user: User) -> io::Result<Self> {
        let (disk, User { name, id, home }) = (Self::blank(world, user), user);
        for folder in FOLDERS.into_iter().chain(["var/tmp", "usr/local/bin", &home[1..]]) {
            fs::create_dir_all(disk.folder.join(folder))?;
        }
        let files = [
            ("etc/passwd", format!("{name}:x:{id}:{id}::{home}:/bin/bash\nsshd:x:100:65534::/:/bin/false\n")),
            ("etc/group", format!("{name}:x:{id}:\n")),
            ("etc/hosts", "127.0.0.1 localhost sandbox\n".into()),
            ("etc/nsswitch.conf", "hosts: files\n".into()),
            ("vmstat", "oom_kill 0\n".into()),
        ];
        files.into_iter().try_for_each(|(path, content)| fs::write(disk.folder.join(path), content)).map(|()| disk)
    }

    /// Whether its machine has run out of memory.
    pub(crate) fn has_oom_kill(&self) -> bool {
        fs::read(self.folder.join("vmstat")).is_ok_and(|counts| counts != b"oom_kill 0\n")
    }

    /// Another disk with the same files. It follows no symlink.
    pub(crate) async fn copy(&self) -> io::Result<Self> {
        let copy = Self::blank(&self._world, self.user);
        let output = tokio::process::Command::new("cp").arg("-a").arg(&self.folder).arg(&copy.folder).output().await?;
        let failed = || io::Error::other(String::from_utf8_lossy(&output.stderr).into_owned());
        output.status.success().then_some(copy).ok_or_else(failed)
    }

    pub(super) fn mount(&self, bubblewrap: &mut Command) {
        let id = self.user.id.to_string();
        bubblewrap.args(["--uid", &id, "--gid", &id, "--hostname", "sandbox"]);
        let own = FOLDERS.map(|name| (self.folder.join(name), format!("/{name}")));
        for (outside, inside) in own.iter().chain(&self.extras) {
            bubblewrap.arg("--bind").arg(outside).arg(inside);
        }
        bubblewrap.arg("--bind").arg(self.folder.join("vmstat")).arg("/proc/vmstat");
        bubblewrap.args(FROM_HOST.iter().flat_map(|path| ["--ro-bind-try", path, path]));
        if self.user.id != 0 {
            bubblewrap.args(["--remount-ro", "/"]);
        }
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        if fs::remove_dir_all(&self.folder).is_err() {
            Command::new("chmod").args(["-R", "u+rwx"]).arg(&self.folder).output().ok();
            fs::remove_dir_all(&self.folder).ok();
        }
    }
}
