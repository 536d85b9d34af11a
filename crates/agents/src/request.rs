use std::path::{Path, PathBuf};

use sandfan_core::{Bytes, Command};
use serde::{Deserialize, Serialize};

use crate::definition::Definition;

/// What an agent may use. `None` leaves it to the agent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Limits {
    /// The model, as the agent names it.
    pub model: Option<String>,
    /// The only tools that it has, as the agent names them.
    pub tools: Option<Vec<String>>,
    /// The most turns for one message.
    pub max_turns: Option<u32>,
    /// The most US dollars. An agent can pass it by one reply of its model.
    pub max_cost: Option<f64>,
}

/// Where an agent runs, which decides what it may do unasked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Place {
    /// A folder on someone's machine.
    #[default]
    Folder,
    /// The same, from which its commands must reach a remote workspace.
    PairedFolder,
    /// A real sandbox, where it may do anything.
    Sandbox,
}

/// What an agent is asked to do, and where.
#[derive(Clone, Debug)]
#[must_use]
pub struct Request<'a> {
    pub(crate) prompt: &'a str,
    pub(crate) root: &'a Path,
    pub(crate) scratch: &'a Path,
    pub(crate) place: Place,
    pub(crate) limits: Limits,
    pub(crate) session: Option<&'a str>,
    pub(crate) recap: &'a str,
    pub(crate) helpers: Vec<String>,
    pub(crate) definition: Option<&'a Definition>,
}

impl<'a> Request<'a> {
    /// A prompt, for a workspace with this [work tree](sandfan_core::Files::root) and
    /// [scratch folder](sandfan_core::Files::scratch).
    pub fn new(prompt: &'a str, root: &'a Path, scratch: &'a Path) -> Self {
        let (place, limits, session, recap, helpers, definition) = Default::default();
        Self { prompt, root, scratch, place, limits, session, recap, helpers, definition }
    }

    /// Says where it runs.
    pub fn place(mut self, place: Place) -> Self {
        self.place = place;
        self
    }

    /// Sets its limits.
    pub fn limits(mut self, limits: Limits) -> Self {
        self.limits = limits;
        self
    }

    /// Continues the conversation `session`. Where there is none to continue, `recap` goes before the prompt.
    pub fn resume(mut self, session: Option<&'a str>, recap: &'a str) -> Self {
        self.session = session;
        self.recap = recap;
        self
    }

    /// Lets an agent whose shell is limited to certain commands run this program too.
    pub fn helper(mut self, program: impl Into<String>) -> Self {
        self.helpers.push(program.into());
        self
    }

    /// The whole first message.
    pub(crate) fn message(&self) -> String {
        format!("{}{}", if self.session.is_some() { "" } else { self.recap }, self.prompt)
    }

    /// The message as a file in the scratch folder.
    pub(crate) fn message_file(&self) -> (PathBuf, Bytes) {
        (self.scratch.join("prompt.txt"), self.message().into())
    }

    /// Gives the message on stdin, or as a file to read if it has more bytes than the agent takes.
    pub(crate) fn with_message_on_stdin(&self, command: Command, limit: usize) -> Invocation {
        let (path, message) = self.message_file();
        if message.len() <= limit {
            return command.input(message).into();
        }
        let pointer = format!("Your task is too long to show here. Read it in {}, and carry it out.", path.display());
        Invocation { files: vec![(path, message)], command: command.input(pointer) }
    }
}

/// How to start an agent.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Invocation {
    /// Files to write in the workspace first.
    pub files: Vec<(PathBuf, Bytes)>,
    /// The command.
    pub command: Command,
}

impl From<Command> for Invocation {
    fn from(command: Command) -> Self {
        Self { files: Vec::new(), command }
    }
}
