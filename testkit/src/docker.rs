use std::process::Command;

use tempfile::TempDir;

use crate::server::Server;
use crate::{Ran, left_out};

/// Debian with git and Python, and the user `dev`.
pub const GNU_IMAGE: &str = "sandfan-test:gnu";
/// BusyBox and git alone, as root.
pub const BUSYBOX_IMAGE: &str = "sandfan-test:busybox";

/// Whether there is an engine with the test images. If not, it says so.
pub fn has_docker() -> bool {
    let inspect = Command::new("docker").args(["image", "inspect", GNU_IMAGE, BUSYBOX_IMAGE]).output();
    inspect.is_ok_and(|output| output.status.success())
        || left_out("a Docker engine with the test images").unwrap_or(false)
}

/// Runs a script that must succeed, with the user's own Docker settings, and returns its trimmed stdout.
#[track_caller]
pub fn docker(script: &str) -> String {
    Ran::from(Command::new("sh").args(["-ec", script])).exits(0).stdout().trim().to_owned()
}

/// A registry server on loopback that wants a login, until this is dropped.
#[derive(Debug)]
pub struct Registry {
    _server: Server,
    folder: TempDir,
    /// Its host and port.
    pub address: String,
}

impl Registry {
    /// Starts one that holds `ADDRESS/private:latest`, which the engine does not have.
    pub fn start() -> Option<Self> {
        if ["docker-registry", "htpasswd"].iter().any(|program| Command::new(program).arg("--help").output().is_err()) {
            return left_out("docker-registry and htpasswd");
        }
        let folder = tempfile::tempdir().unwrap();
        let top = folder.path().display();
        docker(&format!("echo dummy-password | htpasswd -ciB {top}/users tester"));
        let (server, port) = Server::start(&folder.path().join("log"), "listening on", |port| {
            let config = format!(
                "version: 0.1\nhttp: {{addr: '127.0.0.1:{port}'}}\nstorage: {{filesystem: {{rootdirectory: {top}/data}}}}\n\
                 auth: {{htpasswd: {{realm: test, path: {top}/users}}}}\n"
            );
            std::fs::write(folder.path().join("config.yml"), config).unwrap();
            let mut registry = Command::new("docker-registry");
            registry.arg("serve").arg(folder.path().join("config.yml")).env_clear();
            registry
        });
        let address = format!("127.0.0.1:{port}");
        docker(&format!(
            "docker tag {BUSYBOX_IMAGE} {address}/private
            echo dummy-password | docker --config {top}/client login -u tester --password-stdin {address}
            docker --config {top}/client push {address}/private; docker rmi {address}/private"
        ));
        Some(Self { _server: server, folder, address })
    }

    /// The `config.json` that `docker login` wrote.
    pub fn login(&self) -> String {
        std::fs::read_to_string(self.folder.path().join("client/config.json")).unwrap()
    }

    /// How often the image has been asked for with success.
    pub fn pulls(&self) -> usize {
        let log = std::fs::read_to_string(self.folder.path().join("log")).unwrap();
        log.lines().filter(|line| line.contains("/v2/private/manifests/latest HTTP/1.1\" 200")).count()
    }
}
