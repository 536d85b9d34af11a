//! The command line.

mod ws;

use std::ffi::OsString;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, Subcommand};
use sandfan::runner::Cursor;
use sandfan::{Gpu, parse_duration};

pub(crate) use self::ws::{Cp, Create, Exec, Shell, Target, Ws};

/// Fan coding agents out over workspaces, and get a git branch for each.
#[derive(Debug, Parser)]
#[command(
    name = "sandfan",
    version,
    after_help = "Examples:
  sandfan init
  sandfan doctor
  sandfan run --agent claude \"fix the login bug\" \"add /users\"
  sandfan merge --verify \"cargo test\""
)]
pub(crate) struct Args {
    #[command(subcommand)]
    pub(crate) command: Command,
    /// Print one JSON document (for `logs`, JSON Lines).
    #[arg(long, global = true)]
    pub(crate) json: bool,
    /// Say more on stderr: each step, or with -vv each git command and request too. RUST_LOG overrides it.
    #[arg(short, long, global = true, action = clap::ArgAction::Count)]
    pub(crate) verbose: u8,
    /// Marks the process that `--detach` starts.
    #[arg(long, hide = true)]
    pub(crate) as_background: bool,
}

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Run a plan, prompts or shell commands side by side, and save each one's work on a branch.
    #[command(after_help = "Examples:
  sandfan run --agent claude \"fix the login bug\" \"add /users\"
  sandfan run --shell \"cargo fmt\" \"cargo clippy --fix\"
  sandfan run plan.toml")]
    Run(Box<Run>),
    /// Show the tasks of a run.
    #[command(after_help = "Example:\n  sandfan status --json")]
    Status {
        /// The run [default: the latest].
        run: Option<String>,
    },
    /// Wait until a run ends, or until it has news.
    #[command(after_help = "Example:\n  sandfan wait --any --reports --timeout 5m --since \"$cursor\" --json")]
    Wait(Wait),
    /// Show what tasks have reported.
    #[command(after_help = "Example:\n  sandfan reports api")]
    Reports {
        /// ID, RUN/ID or RUN [default: every task of the latest run].
        task: Option<String>,
    },
    /// Sum a run up, briefly enough to hand to an agent.
    #[command(after_help = "Example:\n  sandfan summary")]
    Summary {
        /// The run [default: the latest].
        run: Option<String>,
    },
    /// Give a task's agent a message. One that has ended goes on, in the same conversation and on the same branch.
    #[command(after_help = "Example:\n  sandfan send api \"Add a test for that\"")]
    Send(Send),
    /// Stop a task or a whole run, and save the work.
    #[command(after_help = "Example:\n  sandfan cancel api")]
    Cancel {
        /// ID, RUN/ID or RUN [default: every task of the live run].
        task: Option<String>,
    },
    /// Go on with a run whose runner has died. No command runs twice.
    #[command(after_help = "Examples:\n  sandfan resume\n  sandfan resume --failed")]
    Resume(Resume),
    /// Merge a run's branches onto an integration branch, away from your checkout.
    #[command(after_help = "Examples:
  sandfan merge --verify \"cargo test\"
  sandfan merge api docs --squash --resolve claude")]
    Merge(Merge),
    /// Push a run's branches, and open a pull request for each with `gh`.
    #[command(after_help = "Example:\n  sandfan pr api --draft")]
    Pr(Pr),
    /// Save, then remove, what dead runs have left behind.
    #[command(after_help = "Examples:\n  sandfan gc --dry-run\n  sandfan gc --merged --older-than 30d")]
    Gc(Gc),
    /// Show what a task printed.
    #[command(after_help = "Example:\n  sandfan logs api --follow")]
    Logs(Logs),
    /// Print what merging a task would bring, as a patch.
    #[command(after_help = "Example:\n  sandfan diff api | git apply")]
    Diff {
        /// ID, or RUN/ID.
        task: String,
    },
    /// Work with one workspace by hand.
    #[command(subcommand)]
    #[command(
        after_help = "Examples:\n  sandfan ws create --name try\n  sandfan ws exec try -- cargo test\n  sandfan ws destroy try"
    )]
    Ws(Ws),
    /// Check that a provider keeps the contract. It works from any folder.
    #[command(
        after_help = "Examples:\n  sandfan conformance --provider e2b --dry-run\n  sandfan conformance --provider e2b --format junit >report.xml\n  sandfan conformance --provider e2b --cleanup"
    )]
    Conformance(Conformance),
    /// Write a sandfan.toml that fits this repository and the agents on this machine.
    #[command(after_help = "Example:\n  sandfan init")]
    Init {
        /// Print it, and write nothing.
        #[arg(long)]
        dry_run: bool,
    },
    /// Check git, the config, each provider and each agent, and say how to fix what is wrong.
    #[command(after_help = "Examples:\n  sandfan doctor\n  sandfan doctor --provider modal")]
    Doctor {
        /// Count this provider as the default, so that it has to work.
        #[arg(long)]
        provider: Option<String>,
    },
    /// Print a script that makes a shell complete sandfan's commands.
    #[command(
        after_help = "Examples:\n  sandfan completions bash >~/.local/share/bash-completion/completions/sandfan\n  sandfan completions fish >~/.config/fish/completions/sandfan.fish"
    )]
    Completions {
        /// The shell.
        shell: clap_complete::Shell,
    },
    /// Print the JSON Schema of config and plan files, for editors.
    #[command(after_help = "Example:\n  sandfan schema >sandfan.schema.json")]
    Schema,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Run {
    /// A plan file; with --agent, prompts; with --shell, commands. `-` reads one from stdin.
    #[arg(value_name = "PLAN|PROMPT|COMMAND", required = true)]
    pub(crate) work: Vec<OsString>,
    /// Give each prompt to this agent.
    #[arg(long, conflicts_with = "shell")]
    pub(crate) agent: Option<String>,
    /// Run each command with `sh -c`.
    #[arg(long)]
    pub(crate) shell: bool,
    /// Run every task on this provider.
    #[arg(long)]
    pub(crate) provider: Option<String>,
    /// How many tasks run at once [default: 8].
    #[arg(short, long, value_name = "N")]
    pub(crate) jobs: Option<NonZeroUsize>,
    #[command(flatten)]
    pub(crate) base: Base,
    /// Give each task this revision too, and the patch from it to review.
    #[arg(long, value_name = "REV")]
    pub(crate) against: Option<String>,
    /// Print the run's id and return, while it goes on in the background.
    #[arg(long, conflicts_with = "dry_run")]
    pub(crate) detach: bool,
    /// Go ahead although this is called from inside a task.
    #[arg(long)]
    pub(crate) nested: bool,
    /// Cancel the other tasks at the first failure. Their work is still saved.
    #[arg(long)]
    pub(crate) fail_fast: bool,
    /// Keep the workspaces.
    #[arg(long)]
    pub(crate) keep: bool,
    /// Check the plan, show the order of work and where each task would run, and start nothing.
    #[arg(long)]
    pub(crate) dry_run: bool,
    #[command(flatten)]
    pub(crate) limits: Limits,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Limits, which override the files")]
pub(crate) struct Limits {
    /// The model of every agent.
    #[arg(long)]
    pub(crate) model: Option<String>,
    /// The only tools that each agent has, with commas between them.
    #[arg(long, value_delimiter = ',')]
    pub(crate) tools: Option<Vec<String>>,
    /// The most turns that each agent takes for one message.
    #[arg(long, value_name = "N")]
    pub(crate) max_turns: Option<NonZeroU32>,
    /// The most that all agents may cost together, in US dollars.
    #[arg(long, value_name = "DOLLARS")]
    pub(crate) max_cost: Option<f64>,
    /// How long each task may take: 90s, 30m.
    #[arg(long, value_parser = parse_duration)]
    pub(crate) timeout: Option<Duration>,
    /// How long each task may print nothing.
    #[arg(long, value_parser = parse_duration)]
    pub(crate) idle_timeout: Option<Duration>,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Wait {
    /// The run [default: that of the cursor, or the latest].
    pub(crate) run: Option<String>,
    /// Return as soon as a task ends.
    #[arg(long)]
    pub(crate) any: bool,
    /// Return as soon as a report comes.
    #[arg(long)]
    pub(crate) reports: bool,
    /// Give up after this long, and exit with 124: 90s, 30m, or seconds.
    #[arg(long, value_parser = duration_or_seconds)]
    pub(crate) timeout: Option<Duration>,
    /// Count only what has happened since the `wait` that printed this cursor.
    #[arg(long, value_name = "CURSOR")]
    pub(crate) since: Option<Cursor>,
}

/// As with timeout(1), a bare number is seconds.
fn duration_or_seconds(text: &str) -> sandfan::Result<Duration> {
    let seconds = text.trim_end_matches('s').parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.map_or_else(|| parse_duration(text), Ok)
}

#[derive(Debug, clap::Args)]
pub(crate) struct Send {
    /// ID, or RUN/ID.
    pub(crate) task: String,
    /// The message, or `-` to read it from stdin.
    pub(crate) message: String,
    /// If the run has ended, return while the task goes on in the background.
    #[arg(long)]
    pub(crate) detach: bool,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Resume {
    /// The run [default: the latest].
    pub(crate) run: Option<String>,
    /// Also start over each task that has not succeeded.
    #[arg(long)]
    pub(crate) failed: bool,
    /// How many tasks run at once [default: as before].
    #[arg(short, long, value_name = "N")]
    pub(crate) jobs: Option<NonZeroUsize>,
    /// Print the run's id and return, while it goes on in the background.
    #[arg(long)]
    pub(crate) detach: bool,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Merge {
    /// ID, RUN/ID or RUN [default: every task of the latest run that succeeded].
    pub(crate) tasks: Vec<String>,
    /// The integration branch [default: sandfan/RUN].
    #[arg(long, value_name = "BRANCH")]
    pub(crate) into: Option<String>,
    /// Also test each merge with this command, and drop it if that fails. Each task's own `verify` runs by default.
    #[arg(long, value_name = "CMD", num_args = 0..=1, default_missing_value = "")]
    pub(crate) verify: Option<String>,
    /// Do not run the tasks' own `verify`.
    #[arg(long)]
    pub(crate) no_verify: bool,
    /// Hand each conflict to this agent.
    #[arg(long, value_name = "AGENT")]
    pub(crate) resolve: Option<String>,
    /// Make one ordinary commit for each task.
    #[arg(long)]
    pub(crate) squash: bool,
    /// Test and resolve on this provider [default: each task's own].
    #[arg(long)]
    pub(crate) provider: Option<String>,
    /// Merge a branch although it holds a secret or a half-done merge, may undo a commit of yours, or would replace an ignored file.
    #[arg(long)]
    pub(crate) force: bool,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Pr {
    /// ID, RUN/ID or RUN [default: every task of the latest run that succeeded].
    pub(crate) tasks: Vec<String>,
    /// Where to push [default: as `git push` would].
    #[arg(long)]
    pub(crate) remote: Option<String>,
    /// The branch to merge into [default: the one that yours follows].
    #[arg(long, value_name = "BRANCH")]
    pub(crate) base: Option<String>,
    /// Open drafts.
    #[arg(long)]
    pub(crate) draft: bool,
    /// Push a branch although it holds a secret, or changes from --dirty. It never overwrites the remote.
    #[arg(long)]
    pub(crate) force: bool,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Gc {
    /// Show what would be removed, and change nothing.
    #[arg(long)]
    pub(crate) dry_run: bool,
    /// Also save and remove these workspaces, with commas between them.
    #[arg(long, value_delimiter = ',', value_name = "KIND")]
    pub(crate) include: Vec<Spared>,
    /// Also drop the logs of runs older than this: 12h, 30d. Artifacts stay.
    #[arg(long, value_name = "AGE", value_parser = duration_or_seconds)]
    pub(crate) older_than: Option<Duration>,
    /// Also drop task branches whose work is in HEAD.
    #[arg(long)]
    pub(crate) merged: bool,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub(crate) enum Spared {
    /// Kept by a run: with --keep, or because saving failed.
    Kept,
    /// Made with `ws create`, or named by no run of this repository.
    Manual,
    /// Made by a program that embeds sandfan, on any machine.
    Library,
    /// Snapshots of `prepare` and agent installs that a run has used within a week.
    Snapshots,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Base {
    /// Start from this revision [default: HEAD].
    #[arg(long, value_name = "REV")]
    pub(crate) base: Option<String>,
    /// Start from the checkout as it is, uncommitted changes included.
    #[arg(long, conflicts_with = "base")]
    pub(crate) dirty: bool,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Logs {
    /// ID, or RUN/ID.
    pub(crate) task: String,
    /// Go on until the task ends.
    #[arg(short, long)]
    pub(crate) follow: bool,
    /// Show an earlier attempt, from 1 [default: the latest].
    #[arg(long, value_name = "N", conflicts_with = "follow")]
    pub(crate) attempt: Option<NonZeroU32>,
    /// Write the task's stored stdout, byte for byte.
    #[arg(long, conflicts_with = "json")]
    pub(crate) raw: bool,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Conformance {
    /// The provider to check [default: that of the config].
    #[arg(long)]
    pub(crate) provider: Option<String>,
    /// How many checks run at once.
    #[arg(short, long, value_name = "N", default_value = "4")]
    pub(crate) jobs: NonZeroUsize,
    /// Run only the checks whose names hold this text.
    #[arg(long, value_name = "TEXT")]
    pub(crate) filter: Option<String>,
    /// Also check that a workspace gets this GPU.
    #[arg(long, num_args = 0..=1, default_missing_value = "1")]
    pub(crate) gpu: Option<Gpu>,
    /// A URL that workspaces can reach, to check that one with no network cannot.
    #[arg(long, value_name = "URL")]
    pub(crate) reach: Option<String>,
    /// How long one check may take, waiting for room in the account included.
    #[arg(long, value_parser = parse_duration, default_value = "3m")]
    pub(crate) timeout: Duration,
    /// The form of the report on stdout.
    #[arg(long, value_enum, default_value = "text", conflicts_with_all = ["json", "dry_run", "cleanup"])]
    pub(crate) format: Format,
    /// Also write a file to attach to a bug report. It holds no secret, code or account name.
    #[arg(long, value_name = "FILE", conflicts_with_all = ["dry_run", "cleanup"])]
    pub(crate) report: Option<PathBuf>,
    /// Say how many workspaces it would start, or what --cleanup would remove, and change nothing.
    #[arg(long)]
    pub(crate) dry_run: bool,
    /// Run no check, and remove what a killed run has left. A run on another machine, or with another TMPDIR, counts as killed.
    #[arg(long, conflicts_with_all = ["filter", "gpu", "reach"])]
    pub(crate) cleanup: bool,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub(crate) enum Format {
    Text,
    Json,
    Junit,
    Markdown,
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    fn examples(command: &clap::Command) -> Vec<String> {
        let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        let own = help.lines().filter(|line| line.starts_with("  sandfan ")).map(str::to_owned);
        own.chain(command.get_subcommands().flat_map(examples)).collect()
    }

    #[test]
    #[allow(clippy::disallowed_methods)]
    fn every_command_has_examples_that_parse() {
        let root = Args::command();
        assert!(root.get_subcommands().all(|command| command.get_after_help().is_some()));
        for example in examples(&root) {
            let command = example.split(['|', '>']).next().unwrap();
            let split = format!("cursor=run:1; printf '%s\\n' {command}");
            let words = std::process::Command::new("sh").args(["-c", &split]).output().unwrap().stdout;
            let parsed = Args::try_parse_from(String::from_utf8(words).unwrap().lines());
            assert!(parsed.is_ok(), "{example}: {parsed:?}");
        }
    }
}
