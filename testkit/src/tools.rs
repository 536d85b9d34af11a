//! Programs that `scripts/test` installs for the tests.

use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::server::Server;

/// The source of the scripted model server, a Python program.
pub const MODEL_SERVER: &str = include_str!("../scripted_model.py");

/// Bubblewrap's arguments for showing this machine's files as they are, less the folders of container engines.
/// Binding `/` whole fails if another test's container is unmounted meanwhile.
pub fn bind_host_files() -> Vec<OsString> {
    fn bind(path: &Path, arguments: &mut Vec<OsString>) {
        let engines = [
            "/var/lib/docker",
            "/var/lib/containerd",
            "/var/lib/containers",
            "/run/docker",
            "/run/containerd",
            "/run/netns",
        ];
        if let Ok(target) = path.read_link() {
            arguments.extend(["--symlink".into(), target.into(), path.into()]);
        } else if !engines.iter().any(|folder| Path::new(folder).starts_with(path)) {
            // What cannot be read is of no use in there.
            if path.read_dir().is_ok() {
                arguments.extend(["--dev-bind-try".into(), path.into(), path.into()]);
            }
        } else if !engines.iter().any(|folder| Path::new(folder) == path) {
            for entry in path.read_dir().into_iter().flatten().flatten() {
                bind(&entry.path(), arguments);
            }
        }
    }
    let mut arguments = Vec::new();
    bind(Path::new("/"), &mut arguments);
    arguments
}

/// Where `scripts/test` puts what it installs.
pub fn tools_dir() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().join("target/tools")
}

/// Fails a test that needs `what`, if that is missing. `scripts/test` skips such tests by their names.
#[track_caller]
pub fn require(is_there: bool, what: &str) {
    assert!(is_there, "this test needs {what}; scripts/test installs what it can, and skips the tests of the rest");
}

/// Our own copy of `claude`, `codex` or `hermes`.
pub fn agent_program(name: &str) -> PathBuf {
    let path = match name {
        "claude" => "program/claude_agent_sdk/_bundled",
        "codex" => "program/codex_cli_bin/bin",
        _ => "bin",
    };
    let program = tools_dir().join(name).join(path).join(name);
    require(program.exists(), name);
    program
}

/// The package that our Claude Code came in.
pub fn claude_wheel() -> PathBuf {
    let folder = agent_program("claude").ancestors().nth(4).unwrap().to_owned();
    let mut files = folder.read_dir().unwrap().map(|file| file.unwrap().path());
    files.find(|path| path.extension().is_some_and(|kind| kind == "whl")).unwrap()
}

/// The variables that point Claude Code and its installer at a scripted server on this loopback port,
/// and that send any other program's requests there too.
pub fn claude_environment(port: u16) -> Vec<(&'static str, String)> {
    let server = format!("http://127.0.0.1:{port}");
    let off = ["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER"];
    let mut variables = vec![("PIP_INDEX_URL", format!("{server}/simple")), ("NO_PROXY", "127.0.0.1".into())];
    variables.extend(["ANTHROPIC_BASE_URL", "HTTPS_PROXY", "HTTP_PROXY"].map(|name| (name, server.clone())));
    variables.extend(off.map(|name| (name, "1".into())));
    variables
}

/// The scripted model server, on loopback until it is dropped.
#[derive(Debug)]
pub struct ModelServer {
    _server: Server,
    /// Its port.
    pub port: u16,
}

impl ModelServer {
    /// Starts a server that answers no prompt until it has seen this many at once.
    pub fn start(at_once: usize) -> Self {
        let mut python = Command::new("python3");
        let python = python.args(["-c", MODEL_SERVER, "0", &at_once.to_string()]).arg(claude_wheel());
        let mut child = python.stdout(Stdio::piped()).spawn().unwrap();
        let port = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap().parse().unwrap();
        Self { _server: Server(child), port }
    }
}
