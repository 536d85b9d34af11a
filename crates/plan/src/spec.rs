//! A task's settings, as a run reads and stores them.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use itertools::Itertools;
use sandfan_agents::Limits;
use sandfan_core::text::one_line;
use sandfan_core::{Capability, DiffOptions, Labels, Resources};
use sandfan_secrets::{Secret, Secrets, is_secret};
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

/// New, uncommitted files above this size stay off the branch, unless a task says otherwise.
pub const MAX_FILE_SIZE: u64 = 50_000_000;
/// How many characters of a briefing the summaries of earlier tasks may take, in all.
pub const MAX_SUMMARIES: usize = 24 * 1024;
/// What is wrong with a prompt or a message that is too long.
pub const TOO_LONG: &str = "past the limit of 16 MiB: put the text in a file in the repository, and name that";

/// The settings of a [`Task`](crate::Task), whose methods describe them.
#[derive(Clone, Default, derive_more::Debug, Serialize, Deserialize)]
#[debug("TaskSpec({id:?}, {:?})", self.agent_name())]
#[expect(missing_docs, reason = "each field is described once, on the method of `Task` that sets it")]
pub struct TaskSpec {
    pub id: String,
    pub work: Work,
    pub provider: Option<String>,
    pub after: Vec<String>,
    pub collect: Vec<String>,
    pub prepare: Option<String>,
    pub verify: Option<String>,
    pub timeout: Option<Duration>,
    pub idle_timeout: Option<Duration>,
    pub limits: Limits,
    pub install: bool,
    pub env: BTreeMap<String, String>,
    pub pass_env: Vec<String>,
    pub resources: Resources,
    pub max_file_size: u64,
    pub artifacts: Vec<String>,
    pub agent_on: AgentOn,
    #[serde(skip)]
    pub matrix: Vec<(String, Vec<String>)>,
    /// The id of the task whose matrix this one came from.
    pub group: Option<String>,
    /// Its place among the tasks as they were given, before any matrix was expanded.
    pub origin: usize,
    #[serde(default)]
    pub resilience: Resilience,
    #[serde(default)]
    pub caching: Caching,
    #[serde(default, skip_serializing_if = "Folders::is_default")]
    pub folders: Folders,
}

/// What a task does.
#[derive(Clone, Debug, SmartDefault, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    /// It gives an agent a prompt.
    Prompt {
        /// The agent's name.
        agent: String,
        /// The prompt.
        prompt: String,
    },
    /// It runs a shell line, by default one that does nothing.
    #[default]
    Shell(#[default = ":"] String),
}

impl Work {
    /// The prompt, or the shell line.
    pub fn text(&self) -> &str {
        let (Self::Prompt { prompt: text, .. } | Self::Shell(text)) = self;
        text
    }
}

/// Where a task's agent runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub enum AgentOn {
    /// Inside the task's workspace.
    #[default]
    Workspace,
    /// On this machine, with the user's own login. It runs commands in the workspace with `$SANDFAN_REMOTE`.
    Host,
}

/// Where a task is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Phase {
    /// Creating the workspace.
    Create,
    /// Running `prepare`.
    Prepare,
    /// Installing the agent's program, if it is missing.
    Install,
    /// Running the agent or the command.
    Run,
    /// Bringing the work back.
    Save,
    /// Running `verify`.
    Verify,
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The folders in which a task's commands run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Folders {
    /// From the root of the repository. Empty for the root itself.
    pub dir: String,
    pub(crate) prepares_at_root: bool,
    pub(crate) verifies_at_root: bool,
}

impl Folders {
    fn is_default(&self) -> bool {
        *self == Self::default()
    }

    /// The working directory in a phase.
    pub fn of(&self, phase: Phase) -> &str {
        match phase {
            Phase::Prepare if self.prepares_at_root => "",
            Phase::Verify if self.verifies_at_root => "",
            _ => &self.dir,
        }
    }
}

/// What a task needs of a provider, and what is done about one that fails it.
#[derive(Clone, Debug, SmartDefault, Serialize, Deserialize)]
pub struct Resilience {
    pub(crate) requires: Vec<Capability>,
    pub(crate) fallback: Vec<String>,
    /// How many more times it is tried on each provider.
    pub retries: u32,
    /// How often its work is fetched while it runs.
    #[default(Duration::from_secs(5 * 60))]
    pub save_every: Duration,
    /// How long its workspace waits for a runner.
    #[default(Duration::from_secs(24 * 3600))]
    pub collect_within: Duration,
}

/// Whether set-up may come from a snapshot, and what decides if one still fits.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Caching {
    /// Whether it may not.
    pub is_off: bool,
    /// The globs of the files that `prepare` depends on.
    pub files: Vec<String>,
    /// The variables that came from a matrix.
    pub(crate) axes: Vec<String>,
}

impl TaskSpec {
    /// The least time that a workspace is made or renewed for, and so how long it outlives a runner that dies.
    pub const LEASE: Duration = Duration::from_secs(15 * 60);

    /// The agent's name, which is `shell` for a shell line.
    pub fn agent_name(&self) -> &str {
        match &self.work {
            Work::Prompt { agent, .. } => agent,
            Work::Shell(_) => "shell",
        }
    }

    /// The agent's name as it goes into branches and labels, which is `Log-Reader` for `Log Reader`.
    pub fn agent_label(&self) -> String {
        let name = self.agent_name();
        if Labels::is_valid(name) {
            return name.into();
        }
        let mut label = words(name).join("-");
        label.truncate(64);
        if label.is_empty() { "agent".into() } else { label }
    }

    /// The name of its remote workspace, if its agent is on the host.
    pub fn remote_name(&self) -> String {
        format!("{:.57}-remote", self.id)
    }

    /// The tasks that it waits for.
    pub fn dependencies(&self) -> impl Iterator<Item = &String> {
        self.after.iter().chain(&self.collect)
    }

    /// How long its workspace must last. The timeout applies to each command, and nothing renews it during its create.
    pub fn lifetime(&self) -> Option<Duration> {
        let commands = 1 + u32::from(self.prepare.is_some()) + u32::from(self.verify.is_some());
        let time_to_open_and_save = Duration::from_secs(3 * 60);
        Some(self.timeout?.saturating_mul(commands).saturating_add(time_to_open_and_save).max(Self::LEASE))
    }

    /// Whether `verify` may need a server that `prepare` started, so that not every process may be killed before it.
    pub fn may_verify_with_a_server(&self) -> bool {
        self.prepare.is_some() && self.verify.is_some()
    }

    /// How its work is fetched.
    pub fn diff_options(&self) -> DiffOptions {
        DiffOptions::default().max_file_size(self.max_file_size).artifacts(&self.artifacts).without_patch()
    }

    /// The secrets that it sets or passes on. A matrix value is none, whatever its name.
    pub fn secrets(&self) -> Vec<Secret> {
        let set = self.env.iter().filter(|(name, _)| !self.caching.axes.contains(name));
        let set = set.flat_map(|(name, value)| Secret::in_variable(name, value));
        set.chain(self.pass_env.iter().flat_map(|name| Secret::in_environment(name))).collect()
    }

    /// Whether the value of one of its variables is a secret by its name.
    pub(crate) fn holds_secret_in(&self, name: &String) -> bool {
        !self.caching.axes.contains(name) && self.env.get(name).is_some_and(|value| is_secret(name, value))
    }

    /// Those of its variables that are neither secret nor from a matrix.
    pub fn plain_env(&self, secrets: &Secrets) -> Vec<(&String, &String)> {
        let is_plain =
            |name, value| !self.holds_secret_in(name) && !secrets.are_in(value) && !self.caching.axes.contains(name);
        self.env.iter().filter(|(name, value)| is_plain(name, value)).collect()
    }

    /// Its shell lines, each after the name of its setting.
    pub(crate) fn shell_lines(&self) -> impl Iterator<Item = (&'static str, &String)> {
        let run = if let Work::Shell(line) = &self.work { Some(line) } else { None };
        let lines = [("run", run), ("prepare", self.prepare.as_ref()), ("verify", self.verify.as_ref())];
        lines.into_iter().filter_map(|(key, line)| Some((key, line?)))
    }

    /// The texts that are the user's own.
    pub(crate) fn texts(&self) -> impl Iterator<Item = &str> {
        let others = self.prepare.iter().chain(&self.verify).chain(self.env.values());
        [self.work.text()].into_iter().chain(others.map(String::as_str))
    }

    /// Changes each of its [`texts`](Self::texts).
    pub(crate) fn map_texts(mut self, change: impl Fn(&str) -> String) -> Self {
        let (Work::Prompt { prompt: work, .. } | Work::Shell(work)) = &mut self.work;
        for text in [work].into_iter().chain(&mut self.prepare).chain(&mut self.verify).chain(self.env.values_mut()) {
            *text = change(text);
        }
        self
    }
}

/// The first line of a text, as short as a commit's subject.
pub fn subject(text: &str) -> String {
    one_line(text.trim().lines().next().unwrap_or_default(), 72)
}

/// The runs of ASCII letters and digits in a text.
pub(crate) fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|char: char| !char.is_ascii_alphanumeric()).filter(|word| !word.is_empty())
}
