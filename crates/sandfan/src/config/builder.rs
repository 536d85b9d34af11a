use std::path::{Path, PathBuf};
use std::time::Duration;

use sandfan_agents::Limits;
use sandfan_core::Result;
use sandfan_core::text::{one_line, suggest};

use super::agents::{self, Agents};
use super::document::{self, Document, TaskTable};
use super::sources::{Sources, Trust, given};
use super::values::{Names, Parsed};
use super::{Config, providers};
use crate::Registry;

/// Collects the sources of a [`Config`]. Later ones win, key by key. No file is read unless asked.
#[derive(Debug)]
#[must_use]
pub struct ConfigBuilder {
    project: PathBuf,
    registry: Registry,
    sources: Sources,
    defined_agents: Agents,
    reads_standard_files: bool,
    /// The task keys that override the files.
    forced: TaskTable,
    typed_in: Option<String>,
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
        if let Ok(folder) = sandfan_core::user_config_dir() {
            self.sources.add_file_if_any(&folder.join("config.toml"), Trust::User)?;
        }
        self.sources.add_file_if_any(&self.project.join("sandfan.toml"), Trust::Project)?;
        let own = std::env::var_os("CLAUDE_CONFIG_DIR").filter(|folder| !folder.is_empty()).map(PathBuf::from);
        let own = own.or_else(|| Some(std::env::home_dir()?.join(".claude")));
        for folder in own.into_iter().chain([self.project.join(".claude")]) {
            self.defined_agents.extend(agents::defined_in(&folder.join("agents")));
        }
        self.reads_standard_files = true;
        Ok(self.with_nested_agents())
    }

    /// As in Claude Code, each folder from the root down to where the tasks were typed may define agents, and the nearest wins.
    fn with_nested_agents(mut self) -> Self {
        if !self.reads_standard_files {
            return self;
        }
        let mut folder = self.project.clone();
        for part in Path::new(self.typed_in.as_deref().unwrap_or_default()) {
            folder.push(part);
            self.defined_agents.extend(agents::defined_in(&folder.join(".claude/agents")));
        }
        self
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
        self.forced.provider = given(name.into());
        self
    }

    /// Gives every agent's task those of `limits` that are set, whatever the files say.
    pub fn limits(mut self, Limits { model, tools, max_turns, max_cost, .. }: Limits) -> Self {
        self.forced.model = model.and_then(given);
        self.forced.tools = tools.map(Names).and_then(given);
        self.forced.max_turns = max_turns.and_then(|turns| given(Parsed(turns as usize)));
        self.forced.max_cost = max_cost.map(Parsed).and_then(given);
        self
    }

    /// Says that prompts and commands were typed in this folder of the repository, which their tasks get as `dir`.
    pub fn typed_in(mut self, folder: impl Into<String>) -> Self {
        self.typed_in = Some(folder.into()).filter(|folder| !folder.is_empty());
        self.with_nested_agents()
    }

    /// Gives every task this `timeout`, whatever the files say.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.forced.timeout = given(Parsed(limit));
        self
    }

    /// Gives every task this `idle_timeout`, whatever the files say.
    pub fn idle_timeout(mut self, limit: Duration) -> Self {
        self.forced.idle_timeout = given(Parsed(limit));
        self
    }

    /// Merges and checks the sources, and builds their providers and agents. It does no I/O.
    /// An error names the file and the line.
    pub fn build(self) -> Result<Config> {
        let Self { project, registry, sources, defined_agents, forced, typed_in, .. } = self;
        let (mut table, local_only) = sources.merged()?;
        let providers = providers::build(table.get_mut().remove("providers"), &registry, &project, &sources)?;
        let Document { max_parallel, max_cost, defaults, agents, task, .. } =
            sources.read(document::as_value(table))?;
        let named_agents = agents.keys().map(|name| name.get_ref().clone()).collect();
        let agents = agents::build(agents, defined_agents, &sources)?;
        // An embedder may yet add the default agent to the runner.
        let unknown_agent = defaults.agent.as_ref().filter(|name| !agents.contains_key(name.get_ref())).map(|name| {
            let hint = suggest(name.get_ref(), agents.keys().map(String::as_str));
            Err(sources.error(name.span(), format!("there is no agent `{}`; {hint}", one_line(name.get_ref(), 70))))
        });
        if let Some(id) = &defaults.id {
            return Err(sources.error(id.span(), "`id` cannot have a default: give each task its own"));
        }
        let config = Config {
            project,
            sources,
            providers,
            forced,
            typed_in,
            agents,
            named_agents,
            unknown_agent,
            max_parallel: max_parallel.map(|count| count.0),
            max_cost: max_cost.map(|dollars| dollars.0),
            local_only,
            defaults,
            tasks: task,
        };
        // One that `local_only` forbids is an error only where it is used.
        config.unchecked(config.default_provider_name()).map_err(|error| config.about_default(error))?;
        Ok(config)
    }
}

impl Config {
    /// Starts a config with no sources, for the repository whose root is `project`.
    pub fn builder(project: impl Into<PathBuf>) -> ConfigBuilder {
        ConfigBuilder {
            project: project.into(),
            registry: Registry::default(),
            sources: Sources::default(),
            defined_agents: Agents::new(),
            reads_standard_files: false,
            forced: TaskTable::default(),
            typed_in: None,
        }
    }
}
