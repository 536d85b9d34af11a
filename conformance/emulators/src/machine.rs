//! A sandbox's machine: user, process, mount and network namespaces around a [`Disk`].
//!
//! Its first process is `guest.py`, which starts commands and opens files and sockets, and passes
//! their descriptors out. Nothing that a sandbox names is ever opened on the host.

mod disk;
mod link;
mod process;

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use parking_lot::Mutex;
use rustix::process::Signal;
use serde_json::json;
use tokio::fs::File;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_util::sync::CancellationToken;

pub(crate) use self::disk::{Disk, User};
use self::link::Link;
pub(crate) use self::process::{Child, Pipe, Spawn, Terminal};
use crate::server::accepted;
use crate::world::World;

const PYTHON: &str = "/usr/bin/python3";
pub(crate) const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub(crate) struct Machine {
    pub(crate) disk: Arc<Disk>,
    /// Raised once it has been switched off.
    pub(crate) off: CancellationToken,
    link: Link,
    bubblewrap: Mutex<std::process::Child>,
    is_online: Arc<AtomicBool>,
}

/// Namespaces that see the host's programs, and nothing else of it.
fn bubblewrap(becomes_others: bool) -> Command {
    let mut command = Command::new("bwrap");
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap_or(PATH.into()));
    command.args(["--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"]);
    command.args(["--as-pid-1", "--new-session", "--cap-drop", "ALL", "--chdir", "/"]);
    if becomes_others && rustix::process::geteuid().is_root() {
        // An SSH server that runs as root has to become another user, and a user namespace has only one.
        command.args(["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID", "--cap-add", "CAP_SYS_CHROOT"]);
    } else {
        command.arg("--unshare-user");
    }
    command.args(["--ro-bind", "/usr", "/usr", "--proc", "/proc", "--dev", "/dev"]);
    for folder in ["/bin", "/sbin", "/lib", "/lib64"].map(Path::new) {
        match folder.read_link() {
            Ok(target) => command.arg("--symlink").arg(target).arg(folder),
            Err(_) => command.arg("--ro-bind-try").arg(folder).arg(folder),
        };
    }
    command
}

pub(crate) fn check_support() -> io::Result<()> {
    let why = match bubblewrap(false).args([PYTHON, "-IS", "-c", ""]).stdin(Stdio::null()).output() {
        Ok(output) if output.status.success() => return Ok(()),
        Ok(output) => String::from_utf8_lossy(&output.stderr).trim().to_owned(),
        Err(error) => format!("cannot run bwrap: {error}"),
    };
    let needs = format!("the emulators need Linux with user namespaces, bubblewrap and {PYTHON}");
    Err(io::Error::new(io::ErrorKind::Unsupported, format!("{needs}: {why}")))
}

impl Machine {
    /// Starts a machine. With `memory`, its largest process is killed whenever all use more bytes than that.
    /// On Modal, all are.
    pub(crate) async fn boot(world: &World, disk: Arc<Disk>, memory: Option<u64>) -> io::Result<Self> {
        let (link, far_end) = Link::pair()?;
        let bubblewrap = {
            let mut command = bubblewrap(disk.user.id == 0 && world.options.vendor == crate::Vendor::Modal);
            disk.mount(&mut command);
            let limit = memory.unwrap_or(0).to_string();
            let victim = if world.options.vendor == crate::Vendor::Modal { "all" } else { "largest" };
            command.args([PYTHON, "-IS", "-c", include_str!("machine/guest.py"), &limit, victim]);
            std::os::unix::process::CommandExt::process_group(&mut command, 0);
            Mutex::new(command.stdin(far_end).stdout(Stdio::null()).spawn()?)
        };
        let machine = Self { disk, off: CancellationToken::new(), link, bubblewrap, is_online: Arc::new(true.into()) };
        for &port in std::collections::BTreeSet::from_iter(world.options.reach.iter().chain([&world.port])) {
            let socket = machine.socket().await?;
            socket.bind(loopback(port))?;
            let way_out = lead_out(socket.listen(64)?, port, machine.is_online.clone());
            tokio::spawn(machine.off.clone().run_until_cancelled_owned(way_out));
        }
        Ok(machine)
    }

    /// Sets whether its commands can reach anything but its own loopback.
    pub(crate) fn set_online(&self, is_online: bool) {
        self.is_online.store(is_online, Ordering::SeqCst);
    }

    async fn socket(&self) -> io::Result<TcpSocket> {
        let socket = std::net::TcpStream::from(self.link.ask_for_descriptor(&json!({ "do": "socket" })).await?);
        socket.set_nonblocking(true).map(|()| TcpSocket::from_std_stream(socket))
    }

    /// Connects to a port on its loopback.
    pub(crate) async fn connect(&self, port: u16) -> io::Result<TcpStream> {
        self.socket().await?.connect(loopback(port)).await
    }

    /// Opens a regular file to read.
    pub(crate) async fn open(&self, path: &str) -> io::Result<File> {
        Ok(std::fs::File::from(self.link.ask_for_descriptor(&json!({ "do": "open", "path": path })).await?).into())
    }

    /// Writes a file in place, making its parents.
    pub(crate) async fn write(&self, path: &str, content: impl Stream<Item = io::Result<Bytes>>) -> io::Result<File> {
        let descriptor = self.link.ask_for_descriptor(&json!({ "do": "create", "path": path })).await?;
        let (mut file, mut content) = (File::from(std::fs::File::from(descriptor)), std::pin::pin!(content));
        while let Some(piece) = content.try_next().await? {
            file.write_all(&piece).await?;
        }
        file.flush().await.map(|()| file)
    }

    /// Signals one process, a group if `pid` is negative, or with -1 all.
    pub(crate) fn signal(&self, pid: i32, signal: Signal) {
        self.link.tell(&json!({ "do": "signal", "pid": pid, "signal": signal.as_raw() }));
    }

    /// Kills all that the command `pid` has started, as ending its cgroup would. It must have had its own session.
    pub(crate) fn kill_tree(&self, pid: i32) {
        self.link.tell(&json!({ "do": "kill_tree", "pid": pid }));
    }

    /// Stops every process, or lets them all go on.
    pub(crate) fn freeze(&self, is_frozen: bool) {
        self.signal(-1, if is_frozen { Signal::STOP } else { Signal::CONT });
    }

    /// Ends every process, and waits for that.
    pub(crate) fn switch_off(&self) {
        self.off.cancel();
        self.link.hang_up();
        self.bubblewrap.lock().wait().ok();
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.switch_off();
    }
}

fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

async fn lead_out(listener: TcpListener, port: u16, is_online: Arc<AtomicBool>) {
    loop {
        let (mut inside, _) = accepted(|| listener.accept()).await;
        if is_online.load(Ordering::SeqCst) {
            tokio::spawn(async move {
                tokio::io::copy_bidirectional(&mut inside, &mut TcpStream::connect(loopback(port)).await?).await
            });
        }
    }
}
