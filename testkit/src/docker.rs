use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use crate::server::Server;
use crate::{Ran, require};

/// Debian with git and Python, and the user `dev`.
pub const GNU_IMAGE: &str = "sandfan-test:gnu";
/// BusyBox and git alone, as root.
pub const BUSYBOX_IMAGE: &str = "sandfan-test:busybox";

/// Fails the test unless there is an engine with the test images.
pub fn require_docker() {
    let inspect = Command::new("docker").args(["image", "inspect", GNU_IMAGE, BUSYBOX_IMAGE]).output();
    require(inspect.is_ok_and(|output| output.status.success()), "a Docker engine with the test images");
}

/// The script that runs a command against a Podman of its own.
pub fn with_podman() -> PathBuf {
    let probe = Command::new("sh").args(["-c", "command -v podman && unshare --net true"]).output().unwrap();
    require(probe.status.success(), "Podman and root");
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../scripts/with-podman")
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
    pub fn start() -> Self {
        for program in ["docker-registry", "htpasswd"] {
            require(Command::new(program).arg("--help").output().is_ok(), program);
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
        Self { _server: server, folder, address }
    }

    /// Adds one image with a form for each architecture, and returns its name. The forms are the BusyBox image
    /// under other labels, so all of them run here. `$MADE_FOR` tells them apart.
    pub fn add_image_for(&self, architectures: &[&str]) -> String {
        let (top, name) = (self.folder.path().display(), format!("{}/platforms", self.address));
        let forms: Vec<_> = architectures.iter().map(|architecture| format!("{name}:{architecture}")).collect();
        docker(&format!(
            "mkdir {top}/image; id=$(docker create {BUSYBOX_IMAGE} true); docker export -o {top}/image/layer.tar $id; docker rm $id"
        ));
        let layer = format!("sha256:{}", &docker(&format!("sha256sum {top}/image/layer.tar"))[..64]);
        for (architecture, form) in architectures.iter().zip(&forms) {
            let config = json!({
                "os": "linux",
                "architecture": architecture,
                "config": { "Env": ["PATH=/usr/bin:/bin", format!("MADE_FOR={architecture}")] },
                "rootfs": { "type": "layers", "diff_ids": [layer] },
                "history": [{}],
            });
            let manifest = json!([{ "Config": "config.json", "RepoTags": [form], "Layers": ["layer.tar"] }]);
            for (file, content) in [("image/config.json", config), ("image/manifest.json", manifest)] {
                std::fs::write(self.folder.path().join(file), content.to_string()).unwrap();
            }
            docker(&format!(
                "tar -C {top}/image -c . | docker load; docker --config {top}/client push {form}; docker rmi {form}"
            ));
        }
        docker(&format!(
            "docker --config {top}/client manifest create --insecure {name} {}
            docker --config {top}/client manifest push --insecure {name}",
            forms.join(" ")
        ));
        name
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
