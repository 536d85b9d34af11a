//! The variables of a task's commands.

use std::collections::BTreeMap;
use std::ffi::OsString;

use sandfan_agents::{Agent, is_on};
use sandfan_core::Command;

use crate::spec::TaskSpec;

type Variables = BTreeMap<String, OsString>;

/// The variables that a task sets or passes on, and those that only its agent's program gets.
#[derive(derive_more::Debug)]
#[debug("Environment({:?})", own.keys())]
pub struct Environment {
    own: Variables,
    agents: Variables,
}

fn from_host<'a>(names: impl Iterator<Item = &'a str>) -> Variables {
    names.filter_map(|name| Some((name.to_owned(), std::env::var_os(name)?))).collect()
}

impl Environment {
    /// Reads what `task` passes on from this process's environment. `run` is the run's id.
    pub fn new(task: &TaskSpec, agent: Option<&Agent>, run: &str) -> Self {
        let mut own = from_host(task.pass_env.iter().map(String::as_str));
        own.extend(task.env.iter().map(|(name, value)| (name.clone(), value.into())));
        own.insert("SANDFAN_RUN".into(), run.into());
        own.insert("SANDFAN_TASK".into(), task.id.as_str().into());
        let is_set = |name: &str| own.get(name).cloned().or_else(|| std::env::var_os(name)).is_some_and(is_on);
        let names = agent.map(|agent| agent.variables_where(is_set)).unwrap_or_default();
        let agents = from_host(names.into_iter().filter(|name| !own.contains_key(*name)));
        Self { own, agents }
    }

    /// The names of the task's own variables.
    pub fn own_names(&self) -> impl Iterator<Item = &str> {
        self.own.keys().map(String::as_str)
    }

    /// The value of a variable of either sort.
    pub fn get(&self, name: &str) -> Option<&OsString> {
        self.own.get(name).or(self.agents.get(name))
    }

    /// Gives `command` the task's own variables.
    pub fn add_own(&self, command: Command) -> Command {
        add(&self.own, command)
    }

    /// Gives `command` the agent's variables.
    pub fn add_agents(&self, command: Command) -> Command {
        add(&self.agents, command)
    }
}

fn add(variables: &Variables, command: Command) -> Command {
    variables.iter().fold(command, |command, (name, value)| command.env(name, value))
}
