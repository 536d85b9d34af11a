//! What differs from one agent program to the next. A built-in agent is one file that implements
//! [`Adapter`], and a line in [`built_in`].

use std::path::{Path, PathBuf};

use sandfan_core::{Command, Error, ErrorKind};

use crate::install::Package;
use crate::parser::Parser;
use crate::{Invocation, Request, acp, claude, codex, grok, hermes, openclaw, plain};

pub(crate) fn built_in() -> [Box<dyn Adapter>; 5] {
    [
        Box::new(claude::Claude),
        Box::new(codex::Codex),
        Box::new(grok::Grok),
        Box::new(hermes::Hermes),
        Box::new(openclaw::OpenClaw),
    ]
}

/// The adapter for a kind of agent. `argv` is the command of one that is not built in.
pub(crate) fn of<'a>(kind: &str, argv: &'a [String]) -> Box<dyn Adapter + 'a> {
    match built_in().into_iter().find(|adapter| adapter.facts().kind == kind) {
        Some(adapter) => adapter,
        None if kind == "acp" => Box::new(acp::Acp(argv)),
        None => Box::new(plain::Plain(argv)),
    }
}

/// What is fixed about an agent program.
pub(crate) struct Facts {
    /// For a built-in agent, also its program.
    pub(crate) kind: &'static str,
    /// The variables of which it needs one, where it has no login.
    pub(crate) credentials: &'static [&'static str],
    /// The other variables that it gets, where they are set.
    pub(crate) settings: &'static [&'static str],
    /// The model services that a variable can choose. With one of them, `credentials` do not apply.
    pub(crate) services: &'static [Service],
    /// How to get a credential.
    pub(crate) login: &'static str,
    /// What it may do where there is no sandbox.
    pub(crate) permissions: &'static str,
    pub(crate) package: Option<Package>,
    /// The limits that hold, by their keys.
    pub(crate) limits: &'static [&'static str],
    /// Whether it has no turn limit of its own, so that its tool calls must be counted.
    pub(crate) needs_counting: bool,
    /// Whether it prints nothing until it ends.
    pub(crate) is_silent: bool,
    /// Whether it finds out by itself that a conversation has gone.
    pub(crate) checks_its_sessions: bool,
}

/// A model service other than that of the agent's makers.
pub(crate) struct Service {
    pub(crate) name: &'static str,
    /// The variables that choose it.
    pub(crate) switches: &'static [&'static str],
    pub(crate) settings: &'static [&'static str],
    /// Variables that are only for this use, of which one is enough to log in.
    pub(crate) logins: &'static [&'static str],
    /// Keys to a whole cloud account. They do too, but are passed on only if the user names them.
    pub(crate) account_keys: &'static [&'static str],
    /// How to give it a credential.
    pub(crate) advice: &'static str,
}

impl Facts {
    pub(crate) const UNKNOWN: Self = Self {
        kind: "command",
        credentials: &[],
        settings: &[],
        services: &[],
        login: "",
        permissions: "can do whatever you can",
        package: None,
        limits: &[],
        needs_counting: false,
        is_silent: false,
        checks_its_sessions: false,
    };
}

/// The keys of an agent that works with any model service.
pub(crate) const ANY_SERVICE: &[&str] = &["OPENROUTER_API_KEY", "ANTHROPIC_API_KEY", "OPENAI_API_KEY"];

pub(crate) trait Adapter: Send + Sync {
    fn facts(&self) -> Facts;

    fn invocation(&self, request: &Request<'_>) -> Invocation;

    /// The parser of its events, which with a request also talks to it. Without one, its output is plain text.
    fn parser(&self, _request: Option<&Request<'_>>) -> Option<Box<dyn Parser>> {
        None
    }

    /// Shell code that prints where the conversation `$0` is kept, or where it would be.
    fn conversation_path(&self) -> Option<&'static str> {
        None
    }

    /// A settings file, of the project's or the user's, that chooses a [`Service`], and the switch that it sets.
    fn switch_in_settings(&self, _project: &Path) -> Option<(PathBuf, &'static str)> {
        None
    }

    /// Whether it can continue a conversation that it still has.
    fn can_resume(&self) -> bool {
        true
    }
}

pub(crate) fn unsupported(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unsupported, message)
}

/// Adds `--name=value` if there is a value. In one word, a value cannot be taken for a flag.
pub(crate) trait Flags {
    fn flag(self, name: &str, value: Option<impl ToString>) -> Self;
}

impl Flags for Command {
    fn flag(self, name: &str, value: Option<impl ToString>) -> Self {
        self.args(value.map(|value| format!("--{name}={}", value.to_string())))
    }
}
