use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sandfan_core::{Bytes, Command, Result};

use crate::claude::Claude;
use crate::plain::Plain;
use crate::transcript::Parser;

/// What differs from one agent program to the next.
pub(crate) trait Adapter: Send + Sync {
    fn kind(&self) -> &'static str;

    fn invocation(&self, request: &Request<'_>) -> Invocation;

    /// The parser of its events. Without one, its output is plain text.
    fn parser(&self) -> Option<Box<dyn Parser>> {
        None
    }

    /// The host's variables that it needs, where they are set.
    fn variables(&self) -> &'static [&'static str] {
        &[]
    }

    /// A command that prints the stored conversation.
    fn conversation(&self, _session: &str) -> Option<Command> {
        None
    }
}

/// A coding agent's program. Clones share it.
#[derive(Clone)]
pub struct Agent(pub(crate) Arc<dyn Adapter>);

impl Agent {
    /// The agents that need no configuration. Each is known by its [`kind`](Self::kind).
    pub fn built_in() -> impl Iterator<Item = Self> {
        [Self(Arc::new(Claude))].into_iter()
    }

    /// Any program. In its arguments, `{prompt}` stands for the prompt and `{prompt_file}` for the
    /// path of a file that holds it. With neither, the prompt comes on stdin. The end of its stdout
    /// is its final message, and its exit code is the verdict.
    pub fn command(argv: impl IntoIterator<Item = impl Into<String>>) -> Result<Self> {
        Ok(Self(Arc::new(Plain::new(argv.into_iter().map(Into::into).collect())?)))
    }

    /// The name of a built-in agent, or `command`.
    pub fn kind(&self) -> &'static str {
        self.0.kind()
    }

    /// How to start the agent. It does no I/O, and fails if the prompt cannot be passed.
    pub fn invocation(&self, request: &Request<'_>) -> Result<Invocation> {
        let invocation = self.0.invocation(request);
        invocation.command.validate().map(|()| invocation)
    }

    /// The names of the host's variables, credentials among them, that the agent gets if they are set.
    pub fn variables(&self) -> &'static [&'static str] {
        self.0.variables()
    }

    /// A command that prints the file in which the agent keeps this conversation.
    pub fn conversation(&self, session: &str) -> Option<Command> {
        self.0.conversation(session)
    }
}

impl fmt::Debug for Agent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Agent").field(&self.kind()).finish()
    }
}

/// What an agent is asked to do, and where.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Request<'a> {
    pub(crate) prompt: &'a str,
    pub(crate) scratch: &'a Path,
    pub(crate) isolated: bool,
}

impl<'a> Request<'a> {
    /// A prompt, for a workspace with this [scratch folder](sandfan_core::Files::scratch).
    pub fn new(prompt: &'a str, scratch: &'a Path) -> Self {
        Self { prompt, scratch, isolated: false }
    }

    /// Says whether the workspace is a real sandbox, where the agent may do anything unasked.
    pub fn isolated(mut self, isolated: bool) -> Self {
        self.isolated = isolated;
        self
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
