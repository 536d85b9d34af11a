//! Config and plan files: one TOML schema, merged by key from several sources.

mod providers;
mod schema;
mod sources;
mod tasks;
mod values;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use sandfan_agents::Agent;
use sandfan_core::text::one_line;
use sandfan_core::{AnyProvider, Error, ErrorKind, Labels, Provider, Result};
use sandfan_git::Repo;
use sandfan_runner::{Plan, PlanError, Runner};
use toml::Spanned;

use self::providers::Configured;
use self::schema::{Document, TaskTable};
use self::sources::{Sources, Trust};
use crate::Registry;

const DEFAULT_PROVIDER: &str = "worktree";

/// Collects the sources of a [`Config`]. Later ones win, key by key. No file is read unless asked.
#[derive(Debug)]
#[must_use]
pub struct ConfigBuilder {
    project: PathBuf,
    registry: Registry,
    sources: Sources,
    provider: Option<String>,
}

impl ConfigBuilder {
    /// Sets the kinds of provider that the config can choose from.
    pub fn registry(mut self, registry: Registry) -> Self {
        self.registry = registry;
        self
    }

    /// Adds the user's `sandfan/config.toml` and then the project's `sandfan.toml`, where they exist.
    pub fn standard_files(mut self) -> Result<Self> {
        let user = sandfan_core::user_config_dir().ok().map(|folder| folder.join("config.toml"));
        let files = user
            .map(|path| (path, Trust::User))
            .into_iter()
            .chain([(self.project.join("sandfan.toml"), Trust::Project)]);
        for (path, trust) in files.filter(|(path, _)| path.exists()) {
            self.sources.add_file(&path, trust)?;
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
        self.provider = Some(name.into());
        self
    }

    /// Merges and checks the sources, and builds their providers and agents. It does no I/O.
    /// An error names the file and the line.
    pub fn build(self) -> Result<Config> {
        let Self { project, registry, sources, provider } = self;
        let mut table = sources.merged()?;
        let providers = providers::build(table.get_mut().remove("providers"), &registry, &project, &sources)?;
        let Document { max_parallel, defaults, agents, task, .. } = sources.read(schema::as_value(table))?;
        let mut built_agents = BTreeMap::new();
        for (name, agent) in agents {
            if !Labels::is_valid(name.get_ref()) || name.get_ref() == "shell" {
                return Err(sources.error(
                    name.span(),
                    format!("this is not a safe name for an agent: {}, and not `shell`", Labels::RULE),
                ));
            }
            let built = Agent::command(agent.command.get_ref())
                .map_err(|error| sources.error(agent.command.span(), error.message()))?;
            built_agents.insert(name.into_inner(), built);
        }
        if let Some(id) = &defaults.id {
            return Err(sources.error(id.span(), "`id` cannot have a default: give each task its own"));
        }
        let max_parallel = max_parallel.map(|count| count.0);
        let config = Config {
            sources,
            providers,
            forced_provider: provider,
            agents: built_agents,
            max_parallel,
            defaults,
            tasks: task,
        };
        config.default_provider()?;
        Ok(config)
    }
}

/// Providers, agents, defaults and tasks, as files describe them.
#[derive(Debug)]
pub struct Config {
    sources: Sources,
    providers: BTreeMap<String, Configured>,
    forced_provider: Option<String>,
    agents: BTreeMap<String, Agent>,
    max_parallel: Option<usize>,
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
            provider: None,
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

    /// The provider with this name: that of a table, or of a kind that needs no settings.
    pub fn provider(&self, name: &str) -> Result<AnyProvider> {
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
        self.forced_provider
            .as_ref()
            .or(self.defaults.provider.as_ref().map(Spanned::get_ref))
            .map_or(DEFAULT_PROVIDER, String::as_str)
    }

    /// The provider with [that name](Self::default_provider_name).
    pub fn default_provider(&self) -> Result<AnyProvider> {
        let place = self.defaults.provider.as_ref().filter(|_| self.forced_provider.is_none());
        self.provider(self.default_provider_name()).map_err(|error| match place {
            Some(name) => self.sources.error(name.span(), error.message()),
            None => error,
        })
    }

    /// The names of the providers that have a table, and of the default one.
    pub fn provider_names(&self) -> impl Iterator<Item = &str> {
        let is_chosen =
            |name: &str, configured: &Configured| configured.has_table || name == self.default_provider_name();
        self.providers
            .iter()
            .filter(move |(name, configured)| is_chosen(name, configured))
            .map(|(name, _)| name.as_str())
    }

    /// A runner with these providers and agents.
    pub fn runner(&self, repo: Repo) -> Runner {
        let default = self.providers.get_key_value(self.default_provider_name());
        let is_worktree = |provider: AnyProvider| provider.kind() == DEFAULT_PROVIDER;
        let mut runner = Runner::new(repo);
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
        let runner = self.agents.iter().fold(runner, |runner, (name, agent)| runner.agent(name, agent.clone()));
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

    fn checked(&self, runner: &Runner, tables: &[Spanned<TaskTable>]) -> Result<Plan> {
        let plan = tables.iter().map(|table| self.task(table)).collect::<Result<_>>()?;
        runner.check(&plan).map(|()| plan).map_err(|PlanError { task, key, message, kind, .. }| {
            let span = |table: &Spanned<TaskTable>| {
                table.get_ref().span_of(key).or(self.defaults.span_of(key)).unwrap_or(table.span())
            };
            let place = task.and_then(|index| tables.get(index)).map_or(sources::NOWHERE, span);
            Error::new(kind, self.sources.error(place, message).message())
        })
    }
}
