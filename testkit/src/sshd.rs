use std::io::{self, Read};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use tempfile::TempDir;

use crate::server::Server;
use crate::{Ran, require};

const SSHD: &str = "/usr/sbin/sshd";

/// OpenSSH's server on loopback, with its stock limits, until this is dropped.
///
/// Its [`file`](Self::file)s are `key` (accepted), `host_key`, `host_rsa`, `known_hosts`,
/// `authorized_keys`, `log`, and `home`, the home folder of its sessions.
#[derive(Debug)]
pub struct Sshd {
    _server: Server,
    folder: TempDir,
    /// Its port.
    pub port: u16,
}

impl Sshd {
    /// Starts a server, with `settings` ahead of ours.
    pub fn start(settings: &str) -> Self {
        require(Path::new(SSHD).exists(), "OpenSSH's server");
        let folder = tempfile::Builder::new().prefix("sandfan-sshd-").tempdir().unwrap();
        let top = folder.path().display();
        // As root, sshd insists on an empty folder to confine itself in.
        let keys = "mkdir home; mkdir -p /run/sshd 2>/dev/null || :
            ssh-keygen -q -t ed25519 -N '' -f key; ssh-keygen -q -t ed25519 -N '' -f host_key
            ssh-keygen -q -t rsa -b 2048 -N '' -f host_rsa; cp key.pub authorized_keys
            echo 'echo Welcome, from a login script; echo noise >&2' >home/.bashrc";
        Ran::from(Command::new("sh").args(["-ec", keys]).current_dir(&folder)).exits(0);
        let config = format!(
            "{settings}\nListenAddress 127.0.0.1\nHostKey {top}/host_key\nHostKey {top}/host_rsa\nPidFile none\nUsePAM no
            AuthorizedKeysFile {top}/authorized_keys\nStrictModes no\nPasswordAuthentication no\nSetEnv HOME={top}/home\n"
        );
        std::fs::write(folder.path().join("config"), config).unwrap();
        let (server, port) = Server::start(&folder.path().join("log"), "Server listening", |port| {
            let mut sshd = Command::new(SSHD);
            sshd.args(["-D", "-e", "-p", &port.to_string(), "-f"]).arg(folder.path().join("config")).env_clear();
            sshd
        });
        let sshd = Self { _server: server, folder, port };
        std::fs::write(sshd.file("known_hosts"), format!("[127.0.0.1]:* {}", sshd.read("host_key.pub"))).unwrap();
        sshd
    }

    /// The path of one of its files.
    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// The content of one of its files.
    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.file(name)).unwrap()
    }

    /// A `[providers.lab]` table that reaches it on `port`: its own, or a [`Relay`]'s.
    pub fn table(&self, port: u16) -> String {
        let (key, known) = (self.file("key"), self.file("known_hosts"));
        format!(
            "[providers.lab]\nkind = 'ssh'\nhost = '127.0.0.1'\nport = {port}\nidentity_file = {key:?}\nknown_hosts = {known:?}\n"
        )
    }

    /// How many workspace folders it holds.
    pub fn workspaces(&self) -> usize {
        self.file("home/.sandfan").read_dir().map_or(0, Iterator::count)
    }
}

/// Passes TCP connections on to a loopback port, and can cut them.
#[derive(Debug)]
pub struct Relay {
    open: Arc<Mutex<Vec<TcpStream>>>,
    countdown: Arc<AtomicUsize>,
    /// Its own port.
    pub port: u16,
}

impl Relay {
    /// Starts a relay to `target`. It lasts as long as the process.
    pub fn to(target: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay =
            Self { open: Arc::default(), countdown: Arc::default(), port: listener.local_addr().unwrap().port() };
        let (open, countdown) = (relay.open.clone(), relay.countdown.clone());
        std::thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let Ok(far) = TcpStream::connect(("127.0.0.1", target)) else { continue };
                for (from, to, countdown) in [(&near, &far, countdown.clone()), (&far, &near, Arc::default())] {
                    from.set_nodelay(true).ok();
                    let (mut from, mut to) = (Fused(from.try_clone().unwrap(), countdown), to.try_clone().unwrap());
                    std::thread::spawn(move || (io::copy(&mut from, &mut to).ok(), to.shutdown(Shutdown::Both).ok()));
                }
                open.lock().unwrap().extend([near, far]);
            }
        });
        relay
    }

    /// Cuts one connection in place of passing on the `number`th piece that clients send from now on.
    pub fn cut_at(&self, number: usize) {
        self.countdown.store(number, Ordering::SeqCst);
    }

    /// Cuts every connection.
    pub fn cut(&self) {
        self.open.lock().unwrap().drain(..).for_each(|stream| drop(stream.shutdown(Shutdown::Both)));
    }
}

/// A stream that ends at the read which uses its countdown up.
struct Fused(TcpStream, Arc<AtomicUsize>);

impl Read for Fused {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        let count = || self.1.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |left| left.checked_sub(1));
        Ok(if length > 0 && count() == Ok(1) { 0 } else { length })
    }
}
