//! The cloud providers against their emulators, through the library and through the binary.
#![allow(clippy::disallowed_methods, clippy::unwrap_used, clippy::print_stdout)]

#[macro_use]
mod every;
mod account;
mod daytona;
mod e2b;
mod manual;
mod modal;
mod recovery;
mod sprites;

use std::process::Command;
use std::time::Duration;

use clap::ValueEnum;
use sandfan::{AnyProvider, AnyWorkspace, Config, ErrorKind, Provider, Source, Spec, Workspace};
use sandfan_conformance::Suite;
use sandfan_emulators::{Emulator, Options, Vendor};
use sandfan_testkit::{Project, Ran, Row, cloud_table, conform, emulate};

/// Makes a [`Rig`], with the vendor's usual options unless they are adjusted.
#[macro_export]
macro_rules! rig {
    ($vendor:expr) => {
        $crate::Rig::new($vendor, |_| {})
    };
    ($vendor:expr, $adjust:expr) => {
        $crate::Rig::new($vendor, $adjust)
    };
}

/// An emulated account, and a repository that uses it.
struct Rig {
    cloud: Emulator,
    project: Project,
    kind: String,
}

impl Rig {
    fn new(vendor: Vendor, adjust: impl FnOnce(&mut Options)) -> Self {
        let kind = vendor.to_possible_value().unwrap().get_name().to_owned();
        Self { cloud: emulate(vendor, adjust), project: Project::new(), kind }
    }

    /// A provider that has seen nothing yet, as in a new process, with these further keys.
    fn provider(&self, keys: &str) -> AnyProvider {
        let table = format!("[providers.{}]\n{}{keys}", self.kind, cloud_table(&self.cloud));
        let config = Config::builder(self.project.root()).trusted_text("test", &table).unwrap().build().unwrap();
        config.provider(&self.kind).unwrap()
    }

    fn spec(&self) -> Spec {
        Spec::new(Source::head(self.project.root()))
    }

    async fn workspace(&self, keys: &str) -> AnyWorkspace {
        self.provider(keys).create(&self.spec()).await.unwrap()
    }

    /// The binary, with nothing but the emulator's variables to go by.
    fn cli(&self, args: &[&str]) -> Command {
        let mut command = self.project.command(env!("CARGO_BIN_EXE_sandfan"));
        command.args(args).envs(self.cloud.environment());
        command
    }

    fn run(&self, args: &[&str]) -> Ran {
        Ran::from(&mut self.cli(args))
    }

    /// Runs a plan on this cloud, with these keys in its provider's table.
    fn plan(&self, keys: &str, tasks: &str, flags: &[&str]) -> Command {
        let kind = &self.kind;
        self.project
            .write("../plan.toml", format!("defaults.provider = '{kind}'\n[providers.{kind}]\n{keys}\n{tasks}"));
        self.cli(&[&["run", "../plan.toml", "--json"], flags].concat())
    }

    /// Runs the checks whose names hold `filter`. None may be skipped but `skipped`.
    async fn conform(&self, keys: &str, filter: &str, skipped: &[&str]) {
        self.conform_with(Suite::new(self.provider(keys)), filter, skipped).await;
    }

    async fn conform_with(&self, suite: Suite, filter: &str, skipped: &[&str]) {
        let suite = suite.parallel(8).reach(self.cloud.url()).timeout(Duration::from_secs(400));
        let provider = format!("[{0}](docs/{0}.md)", self.kind);
        conform(suite, filter, skipped, Some(Row { provider: &provider, against: "**an emulator**" })).await;
        self.assert_empty();
    }

    /// The vendor's id of the one sandbox that there is.
    #[track_caller]
    fn only_sandbox(&self) -> sandfan_emulators::Sandbox {
        let [sandbox] = self.cloud.sandboxes().try_into().unwrap();
        sandbox
    }

    #[track_caller]
    fn assert_empty(&self) {
        let left = self.cloud.sandboxes();
        assert!(left.is_empty(), "these were left: {left:?}");
    }
}

fn quirk(name: &str) -> impl FnOnce(&mut Options) {
    |options| options.quirks = vec![name.into()]
}

/// Starts a web server in the background of the workspace `try`, and says what `url` then answers.
fn served(rig: &Rig, port: &str, url: &str) -> String {
    let serve = format!("echo served >index.html; python3 -m http.server {port} >/dev/null 2>&1 &");
    rig.run(&["ws", "exec", "try", "--", "sh", "-c", &serve]).exits(0);
    let patient = ["-sf", "--retry", "20", "--retry-delay", "1", "--retry-all-errors", url];
    Ran::from(rig.project.command("curl").args(patient)).exits(0).stdout()
}

/// Asks the emulator's host for a page from inside the workspace.
async fn is_online(rig: &Rig, workspace: &AnyWorkspace) -> bool {
    sh(workspace, &format!("curl -s -o /dev/null {} && echo yes || :", rig.cloud.url())).await == "yes"
}

async fn sh(workspace: &AnyWorkspace, line: &str) -> String {
    let output = workspace.exec(&sandfan::Command::shell(line)).await.unwrap();
    assert!(output.status.success(), "`{line}` gave {}: {}", output.status, output.stderr_text());
    output.stdout_text().trim().to_owned()
}

#[track_caller]
fn fails<T>(result: sandfan::Result<T>, kind: ErrorKind, words: &[&str]) {
    let error = result.err().unwrap();
    assert!(error.kind() == kind && words.iter().all(|word| error.message().contains(word)), "{error:?}");
}
