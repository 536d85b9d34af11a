//! The `sandfan` binary, as its users run it.
#![allow(clippy::disallowed_methods, clippy::unwrap_used)]

mod agent_set_up;
mod agents;
mod bad_input;
mod conformance;
mod definitions;
mod display;
mod docker;
mod first_steps;
mod gc;
mod git_state;
mod gpus;
mod hints;
mod host_agents;
mod kills;
mod limits;
mod merge;
mod merge_truth;
mod plain_git;
mod plans;
mod pr;
mod reach;
mod real_agents;
mod reports;
mod repositories;
mod results;
mod resume;
mod routing;
mod run;
mod secrets;
mod ssh;
mod steering;
mod stopping;
mod surroundings;
mod unknown;
mod upgrade;
mod ws;

use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use sandfan_testkit::{Project, Ran};

const SANDFAN: &str = env!("CARGO_BIN_EXE_sandfan");

trait Sandfan {
    fn cli(&self, args: &[&str]) -> Command;

    fn run(&self, args: &[&str]) -> Ran {
        Ran::from(&mut self.cli(args))
    }

    fn spawn(&self, args: &[&str]) -> Child {
        use std::os::unix::process::CommandExt;
        self.cli(args).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0).spawn().unwrap()
    }

    fn on_terminal(&self, args: &[&str]) -> pty_process::blocking::Command {
        let plain = self.cli(args);
        let command =
            pty_process::blocking::Command::new(SANDFAN).args(args).current_dir(plain.get_current_dir().unwrap());
        command.env_clear().envs(plain.get_envs().map(|(name, value)| (name, value.unwrap()))).env("TERM", "xterm")
    }

    /// Runs a plan that is kept outside the repository, with `--json`.
    fn plan(&self, toml: &str, flags: &[&str]) -> Ran;

    /// Asserts that no workspace, worktree, ref of ours or process remains.
    fn assert_tidy(&self);
}

impl Sandfan for Project {
    fn cli(&self, args: &[&str]) -> Command {
        let mut command = self.command(SANDFAN);
        command.args(args);
        command
    }

    fn plan(&self, toml: &str, flags: &[&str]) -> Ran {
        self.write("../plan.toml", toml);
        self.run(&[&["run", "../plan.toml", "--json"], flags].concat())
    }

    #[track_caller]
    fn assert_tidy(&self) {
        // Spare trees are deleted by an `rm` that outlasts sandfan by a moment.
        let deadline = Instant::now() + Duration::from_secs(10);
        while !self.processes().is_empty() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(50));
        }
        assert_eq!(self.processes(), [""; 0]);
        assert_eq!(self.run(&["ws", "ls", "--json"]).exits(0).json()["workspaces"], serde_json::json!([]));
        let state = r#"cd "$(git rev-parse --git-common-dir)"; find sandfan -path '*/work*/*' 2>/dev/null || :"#;
        assert_eq!(self.sh(&format!("git for-each-ref refs/sandfan; ls -d .worktrees 2>/dev/null || :; {state}")), "");
    }
}

/// A shell line that waits for a file beside the repository, or for the test's end.
fn until(file: &str) -> String {
    format!("until [ -e $TOP/{file} ] || [ ! -d $TOP ]; do sleep 0.05; done")
}

fn task(id: &str, line: &str) -> String {
    format!("[[task]]\nid = '{id}'\nrun = {line:?}\n")
}

/// Runs a script that must succeed, with `sandfan` on its `PATH`. Returns its trimmed stdout.
#[track_caller]
fn script(project: &Project, script: &str) -> String {
    project.sh(&format!("PATH={}:$PATH\n{script}", SANDFAN.trim_end_matches("/sandfan")))
}

/// A project on worktrees, and one on Docker.
fn on_worktrees_and_docker() -> [Project; 2] {
    [Project::new(), docker::project_on(sandfan_testkit::GNU_IMAGE)]
}

/// Kills the runner that `command` starts, once each of `files` is there beside the repository.
fn kill_after(project: &Project, mut command: Command, files: &[&str]) {
    let mut runner = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    sandfan_testkit::wait_until("the tasks have got there", || {
        files.iter().all(|file| project.top().join(file).exists())
    });
    runner.kill().and_then(|()| runner.wait()).unwrap();
}

/// Leaves a run of `plan` with no runner.
fn orphan(project: &Project, plan: &str, flags: &[&str], files: &[&str]) {
    project.write("../plan.toml", plan);
    kill_after(project, project.cli(&[&["run", "../plan.toml"], flags].concat()), files);
}

fn finish(child: Child) -> Ran {
    Ran(child.wait_with_output().unwrap())
}

/// Signals the child's whole group, as a terminal does.
fn signal(child: &Child, signal: rustix::process::Signal) {
    rustix::process::kill_process_group(rustix::process::Pid::from_child(child), signal).unwrap();
}
