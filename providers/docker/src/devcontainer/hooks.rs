//! What a dev container does in each new workspace.

use std::collections::BTreeMap;

use sandfan_core::text::one_line;
use sandfan_core::{Command, Error, Progress, Result, Spec};
use serde::Deserialize;

use super::profile::Probe;
use super::settings::Settings;
use super::variables::Variables;
use crate::workspace::Container;

/// In the order in which they run.
pub(super) const STAGES: [&str; 4] =
    ["onCreateCommand", "updateContentCommand", "postCreateCommand", "postStartCommand"];

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(untagged, expecting = "a command must be a string, a list of strings, or an object of those")]
pub(super) enum Hook {
    Shell(String),
    Argv(Vec<String>),
    Parallel(BTreeMap<String, Hook>),
}

impl Hook {
    fn commands(&self, variables: &Variables) -> Vec<Command> {
        match self {
            Self::Shell(line) => vec![Command::shell(variables.fill(line))],
            Self::Argv(argv) => {
                let mut words = argv.iter().map(|word| variables.fill(word));
                Vec::from_iter(words.next().map(|program| Command::new(program).args(words)))
            }
            Self::Parallel(hooks) => hooks.values().flat_map(|hook| hook.commands(variables)).collect(),
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct SetUp {
    /// One after another. The commands of each run at the same time.
    steps: Vec<(&'static str, Vec<Command>)>,
    probe: Probe,
    /// The variables that the user's profile must not change.
    fixed: Vec<String>,
    not_honoured: Vec<String>,
}

impl SetUp {
    pub(super) fn new(settings: &Settings, variables: &Variables) -> Self {
        let hooks_of = |stage| settings.hooks.iter().filter(move |(key, _)| *key == stage);
        let hooks = STAGES.into_iter().flat_map(hooks_of);
        Self {
            steps: hooks.map(|(stage, hook)| (*stage, hook.commands(variables))).collect(),
            probe: settings.probe.unwrap_or_default(),
            fixed: settings.remote_env.keys().cloned().collect(),
            not_honoured: settings.not_honoured.clone(),
        }
    }

    /// Runs the hooks, with the user's profile. What they change in the work tree stays out of diffs.
    pub(crate) async fn run(&self, container: Container, spec: &Spec) -> Result<Container> {
        if !self.not_honoured.is_empty() {
            let keys = one_line(self.not_honoured.join(", "), 600);
            spec.report(Progress::Warning(format!("these parts of devcontainer.json are not honoured: {keys}")));
        }
        let container = self.probe.apply(container, &self.fixed, spec).await?;
        if self.steps.is_empty() {
            return Ok(container);
        }
        for (stage, commands) in &self.steps {
            spec.report(Progress::Step(format!("running {stage}")));
            futures::future::try_join_all(commands.iter().map(|command| run_hook(&container, stage, command))).await?;
        }
        // A hook that installs a tool often adds it to the profile.
        let container = self.probe.apply(container, &self.fixed, spec).await?;
        sandfan_git::set_aside(&container.launcher).await?;
        Ok(container)
    }
}

async fn run_hook(container: &Container, stage: &str, command: &Command) -> Result<()> {
    let failed = |why: &str| Error::other(format!("{stage} of the dev container failed: {why}"));
    let output = container.launcher.exec(command).await.map_err(|error| failed(error.message()))?;
    if output.status.success() {
        return Ok(());
    }
    let tail = |bytes: &[u8]| one_line(&bytes[bytes.len().saturating_sub(600)..], 600);
    // Newer versions of sudo name the cause, and older ones say that they are not root.
    let needs_sudo =
        ["no new privileges", "effective uid is not 0"].iter().any(|sign| output.stderr_text().contains(sign));
    let fix = if needs_sudo { "; set allow_sudo = true for this provider" } else { "" };
    Err(failed(&format!("{}: {} {}{fix}", output.status, tail(&output.stdout), tail(&output.stderr))))
}
