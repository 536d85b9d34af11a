//! Finds the daemon as the docker CLI does, and agrees on an API version with it.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bollard::{API_DEFAULT_VERSION, ClientVersion, Docker};
use sandfan_core::text::one_line;
use sandfan_core::{Error, ErrorKind, Result, digest};
use serde_json::Value;

use crate::errors::Purpose;

/// Docker 20.10.
const OLDEST_API: ClientVersion = ClientVersion { major_version: 1, minor_version: 41 };
const SCHEMES: &str = "unix://, tcp:// or ssh://";
const REQUEST_SECONDS: u64 = 120;
const FIRST_ANSWER: Duration = Duration::from_secs(20);

#[derive(Clone, Debug)]
pub(crate) struct Daemon {
    pub(crate) client: Docker,
    /// Whether its loopback is ours.
    pub(crate) is_local: bool,
    /// Tells it from a daemon at another address.
    pub(crate) address_digest: String,
}

#[derive(Debug, PartialEq)]
struct Address {
    host: String,
    /// A folder with `ca.pem`, `cert.pem` and `key.pem`.
    tls: Option<PathBuf>,
    /// What chose this address, for messages.
    origin: String,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn home() -> PathBuf {
    std::env::home_dir().unwrap_or_default()
}

fn read_json(path: &Path) -> Option<Value> {
    serde_json::from_slice(&std::fs::read(path).ok()?).ok()
}

/// The address that the user has chosen, if any.
fn chosen(configured: Option<&str>) -> Result<Option<Address>> {
    let folder = variable("DOCKER_CONFIG").map_or(home().join(".docker"), PathBuf::from);
    let origin = if configured.is_some() { "`host`" } else { "DOCKER_HOST" };
    if let Some(host) = configured.map(String::from).or(variable("DOCKER_HOST")) {
        let wants_tls =
            variable("DOCKER_TLS_VERIFY").or(variable("DOCKER_TLS")).is_some() || host.starts_with("https://");
        let tls = wants_tls.then(|| variable("DOCKER_CERT_PATH").map_or(folder, PathBuf::from));
        return Ok(Some(Address { host, tls, origin: origin.into() }));
    }
    let current = || Some(read_json(&folder.join("config.json"))?["currentContext"].as_str()?.to_owned());
    let context = variable("DOCKER_CONTEXT").or_else(current).unwrap_or_default();
    if context.is_empty() || context == "default" {
        return Ok(None);
    }
    let origin = format!("the Docker context `{}`", one_line(&context, 70));
    let hash = digest(&context, 32);
    let meta = read_json(&folder.join("contexts/meta").join(&hash).join("meta.json")).unwrap_or_default();
    let missing = || Error::invalid(format!("{origin} does not exist: see `docker context ls`"));
    let host = meta["Endpoints"]["docker"]["Host"].as_str().ok_or_else(missing)?.to_owned();
    let tls = Some(folder.join("contexts/tls").join(hash).join("docker")).filter(|tls| tls.is_dir());
    Ok(Some(Address { host, tls, origin }))
}

/// Where Docker, rootless Docker, Desktop and its rivals, and Podman listen.
fn usual_sockets() -> Vec<PathBuf> {
    let runtime = variable("XDG_RUNTIME_DIR").map(PathBuf::from);
    let in_runtime = |name| runtime.iter().map(move |folder| folder.join(name));
    let in_home = [".docker/run", ".docker/desktop", ".colima/default", ".orbstack/run", ".rd"];
    let sockets = std::iter::once("/var/run/docker.sock".into()).chain(in_runtime("docker.sock"));
    let sockets = sockets.chain(in_home.map(|folder| home().join(folder).join("docker.sock")));
    sockets.chain(in_runtime("podman/podman.sock")).chain(["/run/podman/podman.sock".into()]).collect()
}

fn is_on_this_machine(host: &str) -> bool {
    let (scheme, rest) = host.split_once("://").unwrap_or(("tcp", host));
    let (name, port) = rest.trim_end_matches('/').rsplit_once(':').unwrap_or_default();
    scheme == "unix" || (["127.0.0.1", "localhost", "[::1]"].contains(&name) && port.parse::<u16>().is_ok())
}

impl Daemon {
    /// Whether [`connect`](Self::connect) would find one on this machine.
    pub(crate) fn would_be_local(configured: Option<&str>) -> bool {
        chosen(configured).is_ok_and(|address| address.is_none_or(|address| is_on_this_machine(&address.host)))
    }

    pub(crate) async fn connect(configured: Option<&str>) -> Result<Self> {
        match chosen(configured)? {
            Some(address) => Self::at(&address).await,
            None => Self::first_of(&usual_sockets()).await,
        }
    }

    async fn first_of(sockets: &[PathBuf]) -> Result<Self> {
        let mut first_error = None;
        for socket in sockets.iter().filter(|socket| socket.exists()) {
            let address =
                Address { host: format!("unix://{}", socket.display()), tls: None, origin: "the default".into() };
            match Self::at(&address).await {
                Ok(daemon) => return Ok(daemon),
                Err(error) => _ = first_error.get_or_insert(error),
            }
        }
        let tried: Vec<_> = sockets.iter().map(|socket| socket.display().to_string()).collect();
        let message = format!("no Docker daemon was found: start one, or set DOCKER_HOST (tried {})", tried.join(", "));
        Err(first_error.unwrap_or(Error::new(ErrorKind::Transport, message).with_retryable(false)))
    }

    async fn at(Address { host, tls, origin }: &Address) -> Result<Self> {
        let place = format!("{} (from {origin})", one_line(host, 200));
        let (scheme, rest) = host.split_once("://").unwrap_or(("tcp", host));
        let client = match (scheme, tls) {
            ("unix", _) => {
                tokio::net::UnixStream::connect(rest).await.map_err(|error| socket_error(&place, error))?;
                Docker::connect_with_unix(rest, REQUEST_SECONDS, API_DEFAULT_VERSION)
            }
            ("tcp" | "https", Some(tls)) => {
                let [key, cert, ca] = ["key.pem", "cert.pem", "ca.pem"].map(|name| tls.join(name));
                Docker::connect_with_ssl(rest, &key, &cert, &ca, REQUEST_SECONDS, API_DEFAULT_VERSION)
            }
            ("tcp" | "http", None) => Docker::connect_with_http(rest, REQUEST_SECONDS, API_DEFAULT_VERSION),
            ("ssh", _) => Docker::connect_with_ssh(host, REQUEST_SECONDS, API_DEFAULT_VERSION, None),
            _ => return Err(Error::invalid(format!("{place} is not a daemon's address: use {SCHEMES}"))),
        };
        let what = format!("reach the Docker daemon at {place}");
        let silent = |_| Error::new(ErrorKind::Timeout, format!("cannot {what}: it does not answer"));
        let negotiation = client.to(&what)?.negotiate_version();
        let client = tokio::time::timeout(FIRST_ANSWER, negotiation).await.map_err(silent)?.to(&what)?;
        if client.client_version() < OLDEST_API {
            let message =
                format!("the daemon at {place} speaks API {}: it needs Docker 20.10 or later", client.client_version());
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(Self { client, is_local: is_on_this_machine(host), address_digest: digest(host, 4) })
    }
}

fn socket_error(place: &str, error: io::Error) -> Error {
    let unreachable = |message| Error::new(ErrorKind::Transport, message);
    match error.kind() {
        io::ErrorKind::PermissionDenied => {
            let fix = "add yourself to the `docker` group and log in again, or use rootless Docker";
            Error::new(ErrorKind::Auth, format!("permission to use the Docker socket {place} is denied: {fix}"))
        }
        io::ErrorKind::NotFound => {
            unreachable(format!("there is no Docker daemon at {place}: start it, or correct the address"))
        }
        _ => unreachable(format!("the Docker daemon at {place} is not running: start it")).with_source(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_search_lists_what_it_tried_or_says_what_was_wrong() {
        let folder = tempfile::tempdir().unwrap();
        let sockets = ["one.sock", "two.sock"].map(|name| folder.path().join(name));
        let message = async || Daemon::first_of(&sockets).await.unwrap_err().to_string();
        assert!(message().await.contains("no Docker daemon was found") && message().await.contains("two.sock"));
        drop(std::os::unix::net::UnixListener::bind(&sockets[1]).unwrap());
        assert!(message().await.contains("two.sock (from the default) is not running"));
    }
}
