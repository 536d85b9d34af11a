//! Agents from `[agents.NAME]` tables, and from Claude Code's definition files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use sandfan_agents::Agent;
use sandfan_core::{Command, Error, Labels, Result};
use serde::Deserialize;
use toml::Spanned;

use super::sources::{Sources, read_file};
use super::values::{Names, Parsed};

/// Links can make a folder hold itself.
const MAX_DEPTH: usize = 6;

/// A definition that cannot be applied is an error only if it is used.
pub(super) type Agents = BTreeMap<String, Result<Agent>>;

#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a table of an agent's settings")]
pub(super) struct AgentTable {
    /// The program and its arguments, in which `{prompt}`, `{prompt_file}` and `{model}` are filled in.
    #[cfg_attr(feature = "schema", schemars(with = "Option<Vec<String>>"))]
    command: Option<Spanned<Vec<String>>>,
    /// How to talk to it.
    #[cfg_attr(feature = "schema", schemars(with = "Option<Protocol>"))]
    protocol: Option<Spanned<Protocol>>,
    /// A shell line that installs it in a sandbox, or `false`.
    install: Option<Parsed<String>>,
    /// The variables that it logs in with.
    #[cfg_attr(feature = "schema", schemars(with = "Option<Names>"))]
    credentials: Option<Spanned<Names>>,
    /// Whether it is told about reports and earlier tasks after its prompt. On by default.
    briefing: Option<bool>,
}

#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
enum Protocol {
    Text,
    Acp,
}

impl AgentTable {
    fn program(&self, sources: &Sources) -> Result<Option<Agent>> {
        let Some(command) = &self.command else {
            return match &self.protocol {
                Some(protocol) => Err(sources.error(protocol.span(), "`protocol` needs a `command`")),
                None => Ok(None),
            };
        };
        let built = match self.protocol.as_ref().map(Spanned::get_ref) {
            Some(Protocol::Acp) => Agent::acp(command.get_ref()),
            Some(Protocol::Text) | None => Agent::command(command.get_ref()),
        };
        built.map(Some).map_err(|error| sources.error(command.span(), error.message()))
    }

    fn adjust(&self, agent: Agent) -> Agent {
        let agent = match self.install.as_ref().map(|line| line.0.as_str()) {
            None | Some("true") => agent,
            Some("false" | "") => agent.never_install(),
            Some(line) => agent.install_with(line),
        };
        let agent = self.credentials.iter().flat_map(|names| &names.get_ref().0).fold(agent, Agent::credential);
        if self.briefing == Some(false) { agent.without_briefing() } else { agent }
    }
}

/// A table with a `command` makes an agent, and one without adjusts a built-in or defined one.
pub(super) fn build(
    tables: BTreeMap<Spanned<String>, AgentTable>,
    defined: Agents,
    sources: &Sources,
) -> Result<Agents> {
    // A defined agent is Claude Code, so it follows that program's settings.
    let mut agents = defined;
    if let Some(claude) = tables.get("claude").filter(|table| table.command.is_none()) {
        for agent in agents.values_mut().flatten() {
            *agent = claude.adjust(agent.clone());
        }
    }
    agents.extend(Agent::built_in().map(|agent| (agent.kind().to_owned(), Ok(agent))));
    for (name, table) in tables {
        let fault = |message| sources.error(name.span(), message);
        let is_defined = agents.contains_key(name.get_ref());
        if !(is_defined || Labels::is_valid(name.get_ref())) || name.get_ref() == "shell" {
            return Err(fault(format!("this is not a safe name for an agent: {}, and not `shell`", Labels::RULE)));
        }
        if let Some(names) = &table.credentials {
            let checked = names.get_ref().0.iter().try_for_each(|name| Command::validate_env_name(name));
            checked.map_err(|error| sources.error(names.span(), error.message()))?;
        }
        let Some(agent) = table.program(sources)?.map(Ok).or_else(|| agents.remove(name.get_ref())) else {
            return Err(fault("missing key `command`, since no agent of this name is built in or defined".into()));
        };
        agents.insert(name.into_inner(), agent.map(|agent| table.adjust(agent)));
    }
    Ok(agents)
}

/// The agents that the `.md` files under `folder` define.
pub(super) fn defined_in(folder: &Path) -> Agents {
    let mut agents = Agents::new();
    let mut seen = BTreeMap::new();
    for path in markdown_files(folder, MAX_DEPTH) {
        let file = path.display().to_string();
        let text = read_file(&path);
        let definition = match &text {
            Ok(text) => Agent::from_definition(text),
            // A file that cannot be read must not give way to another agent of the name that it probably has.
            Err(error) => path.file_stem().map(|name| (name.display().to_string(), Err(error.clone()))),
        };
        let Some((name, mut agent)) = definition else { continue };
        let text = text.ok();
        if let Some((other_file, other_text)) = seen.insert(name.clone(), (file.clone(), text.clone()))
            && other_text != text
        {
            agent = Err(Error::invalid(format!("{other_file} defines it too: rename one")));
        }
        let placed = |error: Error| Error::new(error.kind(), format!("{file}: {}", error.message()));
        if !agents.get(&name).is_some_and(Result::is_err) && name != "shell" {
            agents.insert(name, agent.map_err(placed));
        }
    }
    agents
}

fn markdown_files(folder: &Path, depth: usize) -> Vec<PathBuf> {
    let Ok(entries) = std::fs::read_dir(folder) else { return Vec::new() };
    let mut files = Vec::new();
    for path in BTreeSet::from_iter(entries.flatten().map(|entry| entry.path())) {
        if path.is_dir() && depth > 0 {
            files.extend(markdown_files(&path, depth - 1));
        } else if path.is_file() && path.extension().is_some_and(|kind| kind == "md") {
            files.push(path);
        }
    }
    files
}
