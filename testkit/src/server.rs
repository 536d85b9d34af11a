use std::fs::File;
use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use crate::wait_until;

/// A process that is killed when this is dropped.
#[derive(Debug)]
pub(crate) struct Server(pub(crate) Child);

impl Server {
    /// Starts the command that `on_port` makes for a free port, and waits for `ready` in its log.
    /// Another test may take the port first, so it tries again with others.
    pub(crate) fn start(log: &Path, ready: &str, on_port: impl Fn(u16) -> Command) -> (Self, u16) {
        for _ in 0..10 {
            let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
            let file = File::create(log).unwrap();
            let mut server = Self(
                on_port(port).stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file).spawn().unwrap(),
            );
            let is_ready = || std::fs::read_to_string(log).unwrap().contains(ready);
            wait_until("the server listens", || is_ready() || server.0.try_wait().unwrap().is_some());
            if is_ready() {
                return (server, port);
            }
        }
        panic!("the server does not start: {}", std::fs::read_to_string(log).unwrap());
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}
