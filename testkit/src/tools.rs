//! Programs that `scripts/test` installs for the tests.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::server::Server;

/// The source of the scripted model server, a Python program.
pub const MODEL_SERVER: &str = include_str!("../scripted_model.py");

/// Where `scripts/test` puts what it installs.
pub fn tools_dir() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().join("target/tools")
}

/// Says loudly that a test cannot run. Where `CI` is set, that fails the test.
pub fn left_out<T>(what: &str) -> Option<T> {
    assert!(std::env::var_os("CI").is_none(), "{what} is missing, and CI leaves nothing out");
    let test = std::thread::current().name().unwrap_or("a test").to_owned();
    // The test harness captures `eprintln!`, but not this.
    writeln!(std::io::stderr(), "\nLEFT OUT: {test} needs {what}; see scripts/test").ok();
    None
}

/// Our own copy of `claude`, `codex` or `hermes`.
pub fn agent_program(name: &str) -> Option<PathBuf> {
    let path = match name {
        "claude" => "program/claude_agent_sdk/_bundled",
        "codex" => "program/codex_cli_bin/bin",
        _ => "bin",
    };
    Some(tools_dir().join(name).join(path).join(name)).filter(|program| program.exists()).or_else(|| left_out(name))
}

/// The package that our Claude Code came in.
pub fn claude_wheel() -> Option<PathBuf> {
    let mut files =
        std::fs::read_dir(tools_dir().join("claude")).into_iter().flatten().flatten().map(|file| file.path());
    files.find(|path| path.extension().is_some_and(|kind| kind == "whl")).or_else(|| left_out("Claude Code's wheel"))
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
        let python = python.args(["-c", MODEL_SERVER, "0", &at_once.to_string()]).args(claude_wheel());
        let mut child = python.stdout(Stdio::piped()).spawn().unwrap();
        let port = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap().parse().unwrap();
        Self { _server: Server(child), port }
    }
}
