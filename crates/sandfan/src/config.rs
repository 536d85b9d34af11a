//! Config and plan files: one TOML schema, merged by key from several sources.

mod agents;
mod providers;
mod schema;
mod sources;
mod tasks;
mod values;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sandfan_agents::Limits;
use sandfan_core::text::one_line;
use sandfan_core::{AnyProvider, Error, ErrorKind, Provider, Result};
use sandfan_git::Repo;
use sandfan_runner::{Plan, PlanError, Runner};
use toml::Spanned;

use self::agents::Agents;
use self::providers::Configured;
use self::schema::{Document, TaskTable};
use self::sources::{NOWHERE, Sources, Trust};
use self::values::{Names, Parsed};
use crate::Registry;

const DEFAULT_PROVIDER: &str = "worktree";

/// A setting that comes from no file.
fn given<T>(value: Option<T>) -> Option<Spanned<T>> {
    value.map(|value| Spanned::new(NOWHERE, value))
}

/// Collects the sources of a [`Config`]. Later ones win, key by key. No file is read unless asked.
#[derive(Debug)]
#[must_use]
pub struct ConfigBuilder {
    project: PathBuf,
    registry: Registry,
    sources: Sources,
    defined_agents: Agents,
    /// The task keys that flags set.
    forced: TaskTable,
}

impl ConfigBuilder {
    /// Sets the kinds of provider that the config can choose from.
    pub fn registry(mut self, registry: Registry) -> Self {
        self.registry = registry;
        self
    }

    /// Adds the user's `sandfan/config.toml` and then the project's `sandfan.toml`, where they exist,
    /// and the agents that are defined in the user's `.claude/agents/` and then the project's.
    pub fn standard_files(mut self) -> Result<Self> {
        let user = sandfan_core::user_config_dir().ok().map(|folder| folder.join("config.toml"));
        let files = user
            .map(|path| (path, Trust::User))
            .into_iter()
            .chain([(self.project.join("sandfan.toml"), Trust::Project)]);
        for (path, trust) in files.filter(|(path, _)| path.exists()) {
            self.sources.add_file(&path, trust)?;
        }
        let own = std::env::var_os("CLAUDE_CONFIG_DIR").filter(|folder| !folder.is_empty()).map(PathBuf::from);
        let own = own.or_else(|| Some(std::env::home_dir()?.join(".claude")));
        for folder in own.into_iter().chain([self.project.join(".claude")]) {
            self.defined_agents.extend(agents::defined_in(&folder.join("agents")));
        }
        Ok(self)
    }

    /// Adds a plan file. It may come from a repository, so it cannot set credentials or endpoints.
    pub fn file(mut self, path: impl AsRef<Path>) -> Result<Self> {
        self.sources.add_file(path.as_ref(), Trust::Project).map(|()| self)
    }

    /// Like [`file`](Self::file), for a plan that comes from `reader`. `name` stands for it in
    /// errors, and its relative paths start at the current folder.
    pub fn reader(mut self, name: &str, reader: impl std::io::Read) -> Result<Self> {
        self.sources.add(name.into(), PathBuf::new(), Trust::Project, reader).map(|()| self)
    }

    /// Adds text that may set anything that the user's own config may.
    pub fn trusted_text(mut self, name: &str, text: &str) -> Result<Self> {
        self.sources.add(name.into(), PathBuf::new(), Trust::User, text.as_bytes()).map(|()| self)
    }

    /// Puts every task on this provider, whatever the files say.
    pub fn provider(mut self, name: impl Into<String>) -> Self {
        self.forced.provider = given(Some(name.into()));
        self
    }

    /// Gives every agent's task those of `limits` that are set, whatever the files say.
    pub fn limits(mut self, Limits { model, tools, max_turns, max_cost, .. }: Limits) -> Self {
        (self.forced.model, self.forced.tools) = (given(model), given(tools.map(Names)));
        self.forced.max_turns = given(max_turns.map(|turns| Parsed(turns as usize)));
        self.forced.max_cost = given(max_cost.map(Parsed));
        self
    }

    /// Gives every task this `timeout`, whatever the files say.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.forced.timeout = given(Some(Parsed(limit)));
        self
    }

    /// Gives every task this `idle_timeout`, whatever the files say.
    pub fn idle_timeout(mut self, limit: Duration) -> Self {
        self.forced.idle_timeout = given(Some(Parsed(limit)));
        self
    }

    /// Merges and checks the sources, and builds their providers and agents. It does no I/O.
    /// An error names the file and the line.
    pub fn build(self) -> Result<Config> {
        let Self { project, registry, sources, defined_agents, forced } = self;
        let (mut table, local_only) = sources.merged()?;
        let providers = providers::build(table.get_mut().remove("providers"), &registry, &project, &sources)?;
        let Document { max_parallel, max_cost, defaults, agents, task, .. } = sources.read(schema::as_value(table))?;
        let agents = agents::build(agents, defined_agents, &sources)?;
        if let Some(id) = &defaults.id {
            return Err(sources.error(id.span(), "`id` cannot have a default: give each task its own"));
        }
        let (max_parallel, max_cost) = (max_parallel.map(|count| count.0), max_cost.map(|dollars| dollars.0));
        let config =
            Config { sources, providers, forced, agents, max_parallel, max_cost, local_only, defaults, tasks: task };
        // One that `local_only` forbids is an error only where it is used.
        config.unchecked(config.default_provider_name()).map_err(|error| config.about_default(error))?;
        Ok(config)
    }
}

/// Providers, agents, defaults and tasks, as files describe them.
#[derive(Debug)]
pub struct Config {
    sources: Sources,
    providers: BTreeMap<String, Configured>,
    forced: TaskTable,
    agents: Agents,
    max_parallel: Option<usize>,
    max_cost: Option<f64>,
    /// Where it is turned on.
    local_only: Option<Range<usize>>,
    defaults: TaskTable,
    tasks: Vec<Spanned<TaskTable>>,
}

impl Config {
    /// Starts a config with no sources, for the repository whose root is `project`.
    pub fn builder(project: impl Into<PathBuf>) -> ConfigBuilder {
        ConfigBuilder {
            project: project.into(),
            registry: Registry::default(),
            sources: Sources::default(),
            defined_agents: Agents::new(),
            forced: TaskTable::default(),
        }
    }

    /// Reads the [standard files](ConfigBuilder::standard_files) for the repository that holds
    /// `folder`, or for the folder itself if there is none.
    pub async fn discover(folder: impl AsRef<Path>) -> Result<Self> {
        let project = match Repo::discover(&folder).await {
            Ok(repo) => repo.root().to_owned(),
            Err(error) if error.kind() == ErrorKind::NotFound => folder.as_ref().to_owned(),
            Err(error) => return Err(error),
        };
        Self::builder(project).standard_files()?.build()
    }

    /// The provider with this name: that of a table, or of a kind that needs no settings. Under
    /// `local_only`, one that takes code off this machine is an error.
    pub fn provider(&self, name: &str) -> Result<AnyProvider> {
        match (self.unchecked(name)?, &self.local_only) {
            (provider, Some(place)) if !provider.is_local() => Err(self
                .sources
                .error(place.clone(), format!("`local_only` forbids `{name}`, which takes code off this machine"))),
            (provider, _) => Ok(provider),
        }
    }

    fn unchecked(&self, name: &str) -> Result<AnyProvider> {
        match self.providers.get(name) {
            Some(configured) => configured.provider.clone(),
            None => {
                let hint = sandfan_core::text::suggest(name, self.providers.keys().map(String::as_str));
                Err(Error::invalid(format!("there is no provider `{}`; {hint}", one_line(name, 70))))
            }
        }
    }

    /// The name of the provider for tasks that name none: `worktree`, unless the config says otherwise.
    pub fn default_provider_name(&self) -> &str {
        self.forced
            .provider
            .as_ref()
            .or(self.defaults.provider.as_ref())
            .map_or(DEFAULT_PROVIDER, |name| name.get_ref())
    }

    /// The provider with [that name](Self::default_provider_name).
    pub fn default_provider(&self) -> Result<AnyProvider> {
        self.provider(self.default_provider_name()).map_err(|error| self.about_default(error))
    }

    fn about_default(&self, error: Error) -> Error {
        match self.defaults.provider.as_ref().filter(|_| self.forced.provider.is_none()) {
            Some(name) => self.sources.error(name.span(), error.message()),
            None => error,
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
            runner = configured.project_keys.iter().fold(runner, |runner, keys| runner.provider_config(name, keys));
        }
        let agents = self.agents.iter().filter_map(|(name, agent)| Some((name, agent.clone().ok()?)));
        let runner = agents.fold(runner, |runner, (name, agent)| runner.agent(name, agent));
        let runner = self.max_cost.into_iter().fold(runner, Runner::max_cost);
        self.max_parallel.into_iter().fold(runner, Runner::parallel)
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
        self.checked(runner, &TaskTable::ad_hoc(Some(agent), prompts))
    }

    /// A plan with a task for each shell line, and the config's defaults.
    pub fn plan_for_commands(&self, runner: &Runner, lines: &[String]) -> Result<Plan> {
        self.checked(runner, &TaskTable::ad_hoc(None, lines))
    }

    /// The value that `env` gives a variable in the task with this id, or else in the defaults.
    pub fn variable(&self, task: &str, name: &str) -> Option<String> {
        let is_it = |table: &&TaskTable| table.id.as_ref().is_some_and(|id| id.get_ref() == task);
        let mut tables = self.tasks.iter().map(Spanned::get_ref).filter(is_it).chain([&self.defaults]);
        tables.find_map(|table| Some(table.env.as_ref()?.get_ref().get(name)?.0.clone()))
    }

    fn checked(&self, runner: &Runner, tables: &[Spanned<TaskTable>]) -> Result<Plan> {
        let plan = tables.iter().map(|table| self.task(table)).collect::<Result<_>>()?;
        runner.check(&plan).map(|()| plan).map_err(|PlanError { task, key, message, kind, .. }| {
            let span = |table: &Spanned<TaskTable>| {
                [&self.forced, table.get_ref(), &self.defaults]
                    .iter()
                    .find_map(|table| table.span_of(key))
                    .unwrap_or(table.span())
            };
            let place = task.and_then(|index| tables.get(index)).map_or(NOWHERE, span);
            Error::new(kind, self.sources.error(place, message).message())
        })
    }
}
