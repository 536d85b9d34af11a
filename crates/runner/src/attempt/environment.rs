//! The variables of a task's commands.

use std::ffi::OsString;

use sandfan_agents::Agent;
use sandfan_core::Command;

use crate::Task;
use crate::attempt::mask::{MIN_SECRET, Masker, looks_secret};

type Variables = Vec<(String, OsString)>;

pub(crate) struct Environment {
    own: Variables,
    /// What only the agent's program gets.
    agents: Variables,
    /// Those of both that are secret, the longest first.
    secrets: Vec<(String, String)>,
    pub(crate) masker: Masker,
}

fn from_host<'a>(names: impl Iterator<Item = &'a str>) -> Variables {
    names.filter_map(|name| Some((name.to_owned(), std::env::var_os(name)?))).collect()
}

impl Environment {
    pub(crate) fn new(task: &Task, agent: Option<&Agent>, run: &str) -> Self {
        let set = task.env.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let set = set.chain([("SANDFAN_RUN", run), ("SANDFAN_TASK", &task.id)]);
        let mut own = from_host(task.pass_env.iter().map(String::as_str));
        own.extend(set.map(|(name, value)| (name.to_owned(), value.into())));
        let is_own = |name: &&str| own.iter().any(|(own, _)| own == name);
        let agents = from_host(agent.into_iter().flat_map(Agent::variables).filter(|name| !is_own(name)));
        let is_secret = |name: &String| {
            looks_secret(name)
                || task.pass_env.contains(name)
                || agent.is_some_and(|agent| agent.credentials().any(|credential| credential == name))
        };
        let secrets = own.iter().chain(&agents).filter(|(name, _)| is_secret(name));
        let masker = Masker::new(secrets.clone().map(|(_, value)| value.as_encoded_bytes().to_vec()));
        let mut secrets: Vec<(_, String)> =
            secrets.filter_map(|(name, value)| Some((name.clone(), value.to_str()?.into()))).collect();
        secrets.sort_by_key(|(_, value)| std::cmp::Reverse(value.len()));
        Self { own, agents, secrets, masker }
    }

    /// Makes a text fit to store: each secret gives way to its variable's name, between zero bytes.
    pub(crate) fn withhold(&self, text: &str) -> String {
        let secrets = self.secrets.iter().filter(|(_, value)| value.len() >= MIN_SECRET);
        let parts = secrets.fold(vec![text.to_owned()], |parts, (name, value)| {
            // Every other part is a name.
            let split = |(index, part): (usize, &String)| match index % 2 {
                0 => part.split(value.as_str()).flat_map(|piece| [name.clone(), piece.into()]).skip(1).collect(),
                _ => vec![part.clone()],
            };
            parts.iter().enumerate().flat_map(split).collect()
        });
        let mask = |(index, part): (usize, String)| if index % 2 == 0 { self.masker.text(&part) } else { part };
        Vec::from_iter(parts.into_iter().enumerate().map(mask)).join("\0")
    }

    /// Undoes [`withhold`](Self::withhold).
    pub(crate) fn restore(&self, text: &str) -> String {
        self.secrets.iter().fold(text.into(), |text, (name, value)| text.replace(&format!("\0{name}\0"), value))
    }

    /// Those of the task's `env` that are neither secret nor from a matrix.
    pub(crate) fn plain<'a>(&self, task: &'a Task) -> Vec<(&'a String, &'a String)> {
        let is_secret = |name, value: &String| looks_secret(name) || self.masker.text(value) != *value;
        task.env.iter().filter(|(name, value)| !is_secret(name, value) && !task.caching.axes.contains(name)).collect()
    }

    /// The names of the variables that the task itself sets or passes on.
    pub(crate) fn own_names(&self) -> impl Iterator<Item = &str> {
        self.own.iter().map(|(name, _)| name.as_str())
    }

    pub(crate) fn get(&self, name: &str) -> Option<&OsString> {
        self.own.iter().chain(&self.agents).rfind(|(known, _)| known == name).map(|(_, value)| value)
    }

    pub(crate) fn add_own(&self, command: Command) -> Command {
        add(&self.own, command)
    }

    pub(crate) fn add_agents(&self, command: Command) -> Command {
        add(&self.agents, command)
    }
}

fn add(variables: &Variables, command: Command) -> Command {
    variables.iter().fold(command, |command, (name, value)| command.env(name, value))
}
