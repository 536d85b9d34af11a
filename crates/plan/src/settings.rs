//! The providers, agents and options with which plans are run.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use sandfan_agents::Agent;
use sandfan_core::text::{one_line, suggest};
use sandfan_core::{AnyProvider, Capability, Command, Error, Provider, Result};
use sandfan_git::Repo;
use sandfan_secrets::{Fingerprint, Secret, Secrets};

use crate::assignment::AgentFunction;
use crate::spec::{AgentOn, TaskSpec, Work, subject};

/// A provider that tasks can name.
#[derive(Clone, Debug)]
pub struct NamedProvider {
    /// Its name.
    pub name: String,
    /// The provider.
    pub provider: AnyProvider,
    /// The most tasks that it runs at once.
    pub max_parallel: Option<usize>,
}

impl NamedProvider {
    /// Whether its workspaces are sandboxes.
    pub fn isolates(&self) -> bool {
        self.provider.capabilities().has(Capability::Isolation)
    }
}

/// What `sandfan::runner::Runner` has been given.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "each field is described once, on the method of `Runner` that sets it")]
pub struct Settings {
    pub repo: Repo,
    pub providers: Vec<NamedProvider>,
    pub provider_configs: BTreeMap<String, String>,
    pub agents: BTreeMap<String, Agent>,
    pub functions: BTreeMap<String, AgentFunction>,
    pub parallel: Option<usize>,
    /// `None` is the checkout as it is.
    pub base: Option<String>,
    pub against: Option<String>,
    pub max_cost: Option<f64>,
    pub source: Option<PathBuf>,
    pub fail_fast: bool,
    pub keep: bool,
    pub local_only: bool,
    pub candidates: Option<Vec<String>>,
    pub host_provider: Option<String>,
    pub sandfan_program: PathBuf,
    /// Whether its runs test or resolve a merge.
    pub is_for_merge: bool,
    /// The secrets of the plan that is being run.
    pub secrets: Arc<Secrets>,
}

impl Settings {
    /// The defaults: the built-in agents, and no provider.
    pub fn new(repo: Repo) -> Self {
        Self {
            repo,
            providers: Vec::new(),
            provider_configs: BTreeMap::new(),
            agents: Agent::built_in().map(|agent| (agent.kind().to_owned(), agent)).collect(),
            functions: BTreeMap::new(),
            parallel: None,
            base: Some("HEAD".into()),
            against: None,
            max_cost: None,
            source: None,
            fail_fast: false,
            keep: false,
            local_only: false,
            candidates: None,
            host_provider: None,
            sandfan_program: "sandfan".into(),
            is_for_merge: false,
            secrets: Arc::default(),
        }
    }

    /// The provider with this name.
    pub fn provider(&self, name: &str) -> Result<&NamedProvider> {
        self.providers.iter().find(|known| known.name == name).ok_or_else(|| {
            let hint = suggest(name, self.providers.iter().map(|known| known.name.as_str()));
            Error::invalid(format!("there is no provider `{}`; {hint}", one_line(name, 70)))
        })
    }

    /// The provider for agents that are on the host.
    pub fn host(&self) -> Option<&NamedProvider> {
        self.provider(self.host_provider.as_ref()?).ok()
    }

    /// The provider on which the task's agent itself runs, when the task is on `provider`.
    pub fn agents_provider<'a>(&'a self, task: &TaskSpec, provider: &'a NamedProvider) -> Option<&'a NamedProvider> {
        if task.agent_on == AgentOn::Host { self.host() } else { Some(provider) }
    }

    /// The task's agent, if that is a program.
    pub fn agent_of(&self, task: &TaskSpec) -> Option<&Agent> {
        let Work::Prompt { agent, .. } = &task.work else { return None };
        self.agents.get(agent)
    }

    /// The task's agent, if that is a function.
    pub fn function_of(&self, task: &TaskSpec) -> Option<&AgentFunction> {
        let Work::Prompt { agent, .. } = &task.work else { return None };
        self.functions.get(agent)
    }

    /// The command that installs the task's agent in a sandbox.
    pub fn installer_of(&self, task: &TaskSpec) -> Option<Command> {
        if task.install { self.agent_of(task)?.installer() } else { None }
    }

    /// A line that says what a task was for, with no secret in it.
    pub fn public_subject(&self, task: &TaskSpec) -> String {
        subject(&self.secrets.mask(task.work.text()))
    }

    /// These settings, with the secrets of a run of `tasks`. `earlier` stands for those that its first runner knew.
    pub(crate) fn with_secrets_of(&self, tasks: &[TaskSpec], earlier: &[Fingerprint]) -> Result<Self> {
        let patterns = self.providers.iter().flat_map(|named| named.provider.include_patterns());
        // One provider's exception is not another's.
        let include = Vec::from_iter(patterns.filter(|pattern| !pattern.starts_with('!')).cloned());
        let mut known = Vec::from_iter(tasks.iter().flat_map(TaskSpec::secrets));
        known.extend(self.agents.values().flat_map(Agent::credentials).flat_map(Secret::in_environment));
        let secrets = Secrets::gather(known, &self.repo, &include, earlier)?;
        Ok(Self { secrets: Arc::new(secrets), ..self.clone() })
    }
}
