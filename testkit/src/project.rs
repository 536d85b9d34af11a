use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;

/// A git repository with one commit, beside an empty home folder. Commands see nothing else of the
/// user's: no config, no identity, and no variable but `PATH`.
#[derive(Debug)]
pub struct Project {
    _folder: TempDir,
    top: PathBuf,
}

impl Default for Project {
    fn default() -> Self {
        Self::new()
    }
}

impl Project {
    /// Makes the repository, with `README` and a `.gitignore` that ignores `.env`.
    pub fn new() -> Self {
        let folder = tempfile::Builder::new().prefix("sandfan-test-").tempdir().unwrap();
        let project = Self { top: folder.path().canonicalize().unwrap(), _folder: folder };
        for folder in [project.root(), project.home()] {
            std::fs::create_dir(folder).unwrap();
        }
        project.sh("git init -q -b main; echo hello >README; echo .env >.gitignore; commit_all first");
        project
    }

    /// The folder that holds the repository and the home folder.
    pub fn top(&self) -> &Path {
        &self.top
    }

    /// The repository.
    pub fn root(&self) -> PathBuf {
        self.top.join("repo")
    }

    /// The home folder.
    pub fn home(&self) -> PathBuf {
        self.top.join("home")
    }

    /// A command that runs in the repository, with a cleared environment. `$TOP` is [`top`](Self::top).
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.root()).env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        command.env("HOME", self.home()).env("TOP", &self.top).env("GIT_CONFIG_NOSYSTEM", "1").stdin(Stdio::null());
        command
    }

    /// Runs a script that must succeed, and returns its trimmed stdout. It may call `commit_all MESSAGE`.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let commit = r#"commit_all() { git add -A; git -c user.name=Test -c user.email=test@example.invalid commit -q --allow-empty -m "$1"; }"#;
        Ran::from(self.command("sh").arg("-ec").arg(format!("{commit}\n{script}"))).exits(0).stdout().trim().to_owned()
    }

    /// Writes a file, given its path from the repository.
    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        let path = self.root().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
    }

    /// The names of the branches, but for `main`.
    pub fn branches(&self) -> Vec<String> {
        self.sh("git branch --format='%(refname:short)'")
            .lines()
            .filter(|name| *name != "main")
            .map(Into::into)
            .collect()
    }

    /// The files in which `branch` differs from `main`.
    #[track_caller]
    pub fn changed(&self, branch: &str) -> Vec<String> {
        self.sh(&format!("git diff --name-only main {branch} --")).lines().map(Into::into).collect()
    }

    /// The command lines of the processes that have this project's home folder in their environment.
    pub fn processes(&self) -> Vec<String> {
        let all = Ran::from(Command::new("ps").args(["axeww", "-o", "command="])).stdout();
        let mark = format!("HOME={}", self.home().display());
        all.lines().filter(|line| line.contains(&mark)).map(|line| line.chars().take(100).collect()).collect()
    }
}

/// A command that has ended.
#[derive(Debug)]
pub struct Ran(pub Output);

impl From<&mut Command> for Ran {
    fn from(command: &mut Command) -> Self {
        Self(command.output().unwrap())
    }
}

impl Ran {
    /// Asserts the exit code.
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(
            self.0.status.code(),
            Some(code),
            "\nstdout:\n{:.3000}\nstderr:\n{:.3000}",
            self.stdout(),
            self.stderr()
        );
        self
    }

    /// Asserts that stderr holds each of `texts`.
    #[track_caller]
    pub fn says<const N: usize>(self, texts: [&str; N]) -> Self {
        for text in texts {
            assert!(self.stderr().contains(text), "{text:?} is not in:\n{:.3000}", self.stderr());
        }
        self
    }

    /// Stdout as text.
    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&self.0.stdout).into_owned()
    }

    /// Stderr as text.
    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&self.0.stderr).into_owned()
    }

    /// Stdout as one JSON document.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.0.stdout).unwrap()
    }

    /// One field of each task in the JSON on stdout, as a list.
    #[track_caller]
    pub fn tasks(&self, field: &str) -> Value {
        self.json()["tasks"].as_array().unwrap().iter().map(|task| task[field].clone()).collect()
    }
}

/// Waits up to a minute for `condition`.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(60), "it never came true that {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}
