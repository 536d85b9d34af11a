//! Config and plan files: one TOML schema, merged by key from several sources.

mod agents;
mod builder;
pub(crate) mod deserializer;
mod document;
#[cfg(feature = "schema")]
mod json_schema;
mod providers;
mod sources;
mod tasks;
mod values;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use sandfan_agents::Agent;
use sandfan_core::text::{one_line, suggest};
use sandfan_core::{AnyProvider, Error, Provider, Result};
use sandfan_git::Repo;
use toml::Spanned;

use self::agents::Agents;
pub use self::builder::ConfigBuilder;
use self::document::TaskTable;
use self::providers::Configured;
use self::sources::{NOWHERE, Sources};
use crate::Project;
use crate::runner::{Plan, PlanError, Runner};

const DEFAULT_PROVIDER: &str = "worktree";

/// Providers, agents, defaults and tasks, as files describe them.
#[derive(Debug)]
pub struct Config {
    project: PathBuf,
    sources: Sources,
    providers: BTreeMap<String, Configured>,
    forced: TaskTable,
    /// The folder of the repository in which prompts and commands were typed, unless that is its root.
    typed_in: Option<String>,
    agents: Agents,
    /// The agents that have a table.
    named_agents: Vec<String>,
    /// The error for a default agent that is not among them.
    unknown_agent: Option<Result<Agent>>,
    max_parallel: Option<usize>,
    max_cost: Option<f64>,
    /// Where it is turned on.
    local_only: Option<Range<usize>>,
    defaults: TaskTable,
    tasks: Vec<Spanned<TaskTable>>,
}

impl Config {
    /// Reads the [standard files](ConfigBuilder::standard_files) for the repository that holds
    /// `folder`, or for the folder itself if there is none.
    pub async fn discover(folder: impl AsRef<Path>) -> Result<Self> {
        Project::discover(folder).await?.config()
    }

    /// The provider with this name: that of a table, or of a kind that needs no settings. Under
    /// `local_only`, one that takes code off this machine is an error.
    pub fn provider(&self, name: &str) -> Result<AnyProvider> {
        let provider = self.unchecked(name)?;
        if let Some(place) = &self.local_only
            && !provider.is_local()
        {
            let message = format!("`local_only` forbids `{name}`, which takes code off this machine");
            return Err(self.sources.error(place.clone(), message));
        }
        Ok(provider)
    }

    fn unchecked(&self, name: &str) -> Result<AnyProvider> {
        let Some(configured) = self.providers.get(name) else {
            let hint = suggest(name, self.providers.keys().map(String::as_str));
            return Err(Error::invalid(format!("there is no provider `{}`; {hint}", one_line(name, 70))));
        };
        configured.provider.clone()
    }

    /// The name of the provider for tasks that name none: `worktree`, unless the config says otherwise.
    pub fn default_provider_name(&self) -> &str {
        let name = self.forced.provider.as_ref().or(self.defaults.provider.as_ref());
        name.map_or(DEFAULT_PROVIDER, |name| name.get_ref())
    }

    /// The provider with [that name](Self::default_provider_name).
    pub fn default_provider(&self) -> Result<AnyProvider> {
        self.provider(self.default_provider_name()).map_err(|error| self.about_default(error))
    }

    fn about_default(&self, error: Error) -> Error {
        match &self.defaults.provider {
            Some(name) if self.forced.provider.is_none() => self.sources.error(name.span(), error.message()),
            _ => error,
        }
    }

    /// The names of the providers that have a table, of the default one and of `worktree`. That is
    /// first, and the rest are in the order in which they were written.
    pub fn provider_names(&self) -> impl Iterator<Item = &str> {
        let is_chosen = |(name, configured): &(&String, &Configured)| {
            configured.position.is_some() || [DEFAULT_PROVIDER, self.default_provider_name()].contains(&name.as_str())
        };
        let mut chosen = Vec::from_iter(self.providers.iter().filter(is_chosen));
        chosen.sort_by_key(|(name, configured)| (*name != DEFAULT_PROVIDER, configured.position));
        chosen.into_iter().map(|(name, _)| name.as_str())
    }

    /// The agent for prompts that name none, if the config has one.
    pub fn default_agent(&self) -> Option<&str> {
        self.defaults.agent.as_ref().map(|name| name.get_ref().as_str())
    }

    /// Each agent, and whether the config names it.
    pub(crate) fn agents(&self) -> impl Iterator<Item = (&str, &Result<Agent>, bool)> {
        let known = self.agents.iter().map(|(name, agent)| (name.as_str(), agent));
        let is_named = |name| self.default_agent() == Some(name) || self.named_agents.iter().any(|own| own == name);
        let unknown = self.default_agent().zip(self.unknown_agent.as_ref());
        known.chain(unknown).map(move |(name, agent)| (name, agent, is_named(name)))
    }

    pub(crate) fn project(&self) -> &Path {
        &self.project
    }

    pub(crate) fn source_names(&self) -> Vec<&str> {
        self.sources.names()
    }

    /// A runner with these providers and agents.
    pub fn runner(&self, repo: Repo) -> Runner {
        let default = self.providers.get_key_value(self.default_provider_name());
        let is_worktree = |provider: AnyProvider| provider.kind() == DEFAULT_PROVIDER;
        let mut runner = Runner::new(repo).candidates(self.provider_names());
        if self.local_only.is_some() {
            runner = runner.local_only();
        }
        if self.provider(DEFAULT_PROVIDER).is_ok_and(is_worktree) {
            runner = runner.host_provider(DEFAULT_PROVIDER);
        }
        for (name, configured) in default.into_iter().chain(&self.providers) {
            runner = match (configured.provider.clone(), configured.max_parallel) {
                (Ok(provider), Some(limit)) => runner.limited_provider(name, provider, limit),
                (Ok(provider), None) => runner.provider(name, provider),
                (Err(_), _) => runner,
            };
            if let Some(keys) = &configured.project_keys {
                runner = runner.provider_config(name, keys);
            }
        }
        for (name, agent) in &self.agents {
            if let Ok(agent) = agent {
                runner = runner.agent(name, agent.clone());
            }
        }
        if let Some(dollars) = self.max_cost {
            runner = runner.max_cost(dollars);
        }
        if let Some(tasks) = self.max_parallel {
            runner = runner.parallel(tasks);
        }
        runner
    }

    /// The plan that the `[[task]]` tables describe, checked against `runner`. It reads each `prompt_file`.
    pub fn plan(&self, runner: &Runner) -> Result<Plan> {
        if self.tasks.is_empty() {
            let message = "there are no tasks: add a [[task]] table with an `id`, and a `prompt` or `run`";
            return Err(Error::invalid(format!("{}: {message}", self.sources.last_name())));
        }
        self.checked(runner, &self.tasks)
    }

    /// A plan with a task for each prompt, and the config's defaults.
    pub fn plan_for_prompts(&self, runner: &Runner, agent: &str, prompts: &[String]) -> Result<Plan> {
        self.checked(runner, &TaskTable::ad_hoc(Some(agent), prompts, self.typed_in.as_deref()))
    }

    /// A plan with a task for each shell line, and the config's defaults.
    pub fn plan_for_commands(&self, runner: &Runner, lines: &[String]) -> Result<Plan> {
        self.checked(runner, &TaskTable::ad_hoc(None, lines, self.typed_in.as_deref()))
    }

    /// The value that `env` gives a variable in the task with this id, or else in the defaults.
    pub fn variable(&self, task: &str, name: &str) -> Option<String> {
        let is_it = |table: &&TaskTable| table.id.as_ref().is_some_and(|id| id.get_ref() == task);
        let mut tables = self.tasks.iter().map(Spanned::get_ref).filter(is_it).chain([&self.defaults]);
        tables.find_map(|table| Some(table.env.as_ref()?.get_ref().get(name)?.0.clone()))
    }

    fn checked(&self, runner: &Runner, tables: &[Spanned<TaskTable>]) -> Result<Plan> {
        let plan = tables.iter().map(|table| self.task(table)).collect::<Result<_>>()?;
        let plan = runner.hide_secrets_in_ids(plan)?;
        let Err(PlanError { task, key, message, kind, .. }) = runner.check(&plan) else { return Ok(plan) };
        let place = task.and_then(|index| tables.get(index)).map_or(NOWHERE, |table| {
            let by_precedence = [&self.forced, table.get_ref(), &self.defaults];
            by_precedence.iter().find_map(|table| table.span_of(key)).unwrap_or(table.span())
        });
        Err(Error::new(kind, self.sources.error(place, message).message()))
    }
}
