//! The `sandfan` binary, as its users run it.
#![allow(clippy::unwrap_used)]

mod agents;
mod bad_input;
mod conformance;
mod definitions;
mod display;
mod docker;
mod gpus;
mod limits;
mod plans;
mod reach;
mod real_agents;
mod reports;
mod repositories;
mod run;
mod ssh;
mod steering;
mod stopping;
mod ws;

use std::process::{Child, Command, Stdio};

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
        assert_eq!(self.processes(), [""; 0]);
        assert_eq!(self.run(&["ws", "ls", "--json"]).exits(0).json()["workspaces"], serde_json::json!([]));
        let state = r#"cd "$(git rev-parse --git-common-dir)"; find sandfan -path '*/work*/*' 2>/dev/null || :"#;
        assert_eq!(self.sh(&format!("git for-each-ref refs/sandfan; ls -d .worktrees 2>/dev/null || :; {state}")), "");
    }
}

fn finish(child: Child) -> Ran {
    Ran(child.wait_with_output().unwrap())
}

/// Signals the child's whole group, as a terminal does.
fn signal(child: &Child, signal: rustix::process::Signal) {
    rustix::process::kill_process_group(rustix::process::Pid::from_child(child), signal).unwrap();
}
