use std::ffi::OsStr;
use std::path::Path;

use sandfan_core::{Command, Error, ErrorKind, Labels, Result};
use serde::{Deserialize, Serialize};

use crate::adapter::{self, Adapter, Facts, Service, unsupported};
use crate::definition::{Definition, check_tool};
use crate::{Invocation, Limits, Request, Transcript, install};

/// A coding agent's program, and how it is set up. Serialised, it holds no variable's value.
#[derive(Clone, derive_more::Debug, Serialize, Deserialize)]
#[debug("Agent({kind:?})")]
#[must_use]
pub struct Agent {
    kind: String,
    /// Empty for a built-in agent.
    argv: Vec<String>,
    definition: Option<Definition>,
    install: Install,
    credentials: Vec<String>,
    is_briefed: bool,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Install {
    Never,
    Package,
    Line(String),
}

/// Whether a variable with this value counts as set. `0` and `false` turn a switch off, and are nobody's key.
pub fn is_on(value: impl AsRef<OsStr>) -> bool {
    let value = value.as_ref().to_string_lossy().trim().to_lowercase();
    !["", "0", "false", "no", "off"].contains(&value.as_str())
}

impl Agent {
    fn new(kind: &str, argv: Vec<String>) -> Self {
        Self {
            kind: kind.into(),
            argv,
            definition: None,
            install: Install::Package,
            credentials: Vec::new(),
            is_briefed: true,
        }
    }

    fn configured(kind: &str, argv: impl IntoIterator<Item = impl Into<String>>) -> Result<Self> {
        let argv: Vec<String> = argv.into_iter().map(Into::into).collect();
        if argv.first().is_none_or(String::is_empty) {
            return Err(Error::invalid("an agent's command needs a program, as in [\"my-agent\", \"{prompt}\"]"));
        }
        Ok(Self::new(kind, argv))
    }

    /// The agents that need no configuration. Each is known by its [`kind`](Self::kind).
    pub fn built_in() -> impl Iterator<Item = Self> {
        adapter::built_in().into_iter().map(|adapter| Self::new(adapter.facts().kind, Vec::new()))
    }

    /// Any program. In its arguments, `{prompt}` stands for the prompt, `{prompt_file}` for the path
    /// of a file that holds it, and `{model}` for the model. With neither of the first two, the prompt
    /// comes on stdin. The end of its stdout is its final message, and its exit code is the verdict.
    pub fn command(argv: impl IntoIterator<Item = impl Into<String>>) -> Result<Self> {
        Self::configured("command", argv)
    }

    /// A program that speaks the Agent Client Protocol on its stdin and stdout.
    pub fn acp(argv: impl IntoIterator<Item = impl Into<String>>) -> Result<Self> {
        Self::configured("acp", argv)
    }

    /// Reads a definition in the format of `.claude/agents/*.md`. Returns `None` if the text is not
    /// one, and otherwise its name, with Claude Code set up by it or the reason why it cannot be.
    pub fn from_definition(text: &str) -> Option<(String, Result<Self>)> {
        let (name, definition) = Definition::parse(text)?;
        let to_agent = |definition| Self { definition: Some(definition), ..Self::new("claude", Vec::new()) };
        Some((name, definition.map(to_agent)))
    }

    /// Has a missing program installed by this shell line. `$SANDFAN_PREFIX/bin` is on the agent's
    /// `PATH`, and `npm install -g` puts programs there.
    pub fn install_with(mut self, line: impl Into<String>) -> Self {
        self.install = Install::Line(line.into());
        self
    }

    /// Leaves a missing program missing.
    pub fn never_install(mut self) -> Self {
        self.install = Install::Never;
        self
    }

    /// Adds to its [`credentials`](Self::credentials).
    pub fn credential(mut self, name: impl Into<String>) -> Self {
        self.credentials.push(name.into());
        self
    }

    /// Has it given its prompt alone, with nothing about reports or earlier tasks after it.
    pub fn without_briefing(mut self) -> Self {
        self.is_briefed = false;
        self
    }

    /// Whether a runner adds a briefing to its prompt. See [`without_briefing`](Self::without_briefing).
    pub fn is_briefed(&self) -> bool {
        self.is_briefed
    }

    fn adapter(&self) -> Box<dyn Adapter + '_> {
        adapter::of(&self.kind, &self.argv)
    }

    fn facts(&self) -> Facts {
        self.adapter().facts()
    }

    /// The name of a built-in agent, or `acp` or `command`.
    pub fn kind(&self) -> &'static str {
        self.facts().kind
    }

    /// The program that it runs.
    pub fn program(&self) -> &str {
        self.argv.first().unwrap_or(&self.kind)
    }

    /// Refuses a limit that would not hold, and returns the key that names it with the error.
    pub fn check_limits(&self, limits: &Limits) -> Result<(), (&'static str, Error)> {
        let Limits { model, tools, max_turns, max_cost } = limits;
        let asked = [
            ("model", model.is_some()),
            ("tools", tools.is_some()),
            ("max_turns", max_turns.is_some()),
            ("max_cost", max_cost.is_some()),
        ];
        for (key, is_asked) in asked {
            if is_asked && !self.facts().limits.contains(&key) {
                let fix = if key.starts_with("max_") {
                    "use `timeout`"
                } else {
                    "set it in the agent's own command or config"
                };
                return Err((
                    key,
                    unsupported(format!("this agent cannot be held to `{key}`: remove that, and {fix}")),
                ));
            }
        }
        if model.is_none() && self.argv.iter().any(|word| word.contains("{model}")) && self.kind == "command" {
            return Err(("agent", Error::invalid("its command has {model}, so the task needs a `model`")));
        }
        if max_cost.is_some_and(|dollars| !(dollars.is_finite() && dollars > 0.0)) {
            return Err(("max_cost", Error::invalid("`max_cost` must be a number of dollars above zero")));
        }
        for tool in tools.iter().flatten() {
            check_tool(tool).map_err(|error| ("tools", error))?;
        }
        if let Some(definition) = &self.definition {
            definition.check_within(limits).map_err(|error| ("tools", error))?;
        }
        Ok(())
    }

    /// Refuses a timeout on silence for an agent that is silent while it works.
    pub fn check_idle_timeout(&self) -> Result<()> {
        if self.facts().is_silent {
            return Err(unsupported("this agent prints nothing until it ends: use `timeout`"));
        }
        Ok(())
    }

    /// `limits`, narrowed by those of its definition.
    pub fn limits(&self, limits: &Limits) -> Limits {
        self.definition.as_ref().map_or(limits.clone(), |definition| definition.narrow(limits))
    }

    /// How many tool calls it may make under `limits`, if whoever runs it has to count them.
    pub fn max_tool_calls(&self, limits: &Limits) -> Option<u32> {
        if self.facts().needs_counting { limits.max_turns } else { None }
    }

    /// Whether it always says what it has cost.
    pub fn reports_cost(&self) -> bool {
        self.facts().limits.contains(&"max_cost")
    }

    /// Whether it can run shell commands under `limits`.
    pub fn has_shell(&self, limits: &Limits) -> bool {
        let is_shell = |tool: &String| self.kind != "claude" || tool.starts_with("Bash");
        self.limits(limits).tools.is_none_or(|tools| tools.iter().any(is_shell))
            && self.definition.as_ref().is_none_or(Definition::allows_shell)
    }

    /// Adds the agent's definition to `request`, and drops a session that cannot be resumed.
    fn complete<'a>(&'a self, request: &Request<'a>) -> Request<'a> {
        // A session's name comes from the agent, and may go onto a command line.
        let is_safe = |session| self.checks_its_sessions() || Labels::is_valid(session);
        let session = request.session.filter(|session| self.adapter().can_resume() && is_safe(session));
        let limits = self.limits(&request.limits);
        Request { limits, definition: self.definition.as_ref(), session, ..request.clone() }
    }

    /// How to start the agent. It does no I/O, and fails if the request cannot be honoured.
    pub fn invocation(&self, request: &Request<'_>) -> Result<Invocation> {
        self.check_limits(&request.limits).map_err(|(_, error)| error)?;
        let invocation = self.adapter().invocation(&self.complete(request));
        invocation.command.validate()?;
        Ok(invocation)
    }

    /// Reads the output of that [`invocation`](Self::invocation), and says what to write to its stdin.
    pub fn transcript(&self, request: &Request<'_>) -> Transcript {
        Transcript::with(self.adapter().parser(Some(&self.complete(request))))
    }

    /// The names of the host's variables, credentials among them, that the agent gets if they are set.
    pub fn variables(&self) -> impl Iterator<Item = &str> {
        self.variables_where(|name| std::env::var_os(name).is_some_and(is_on)).into_iter()
    }

    /// The same, where `is_set` holds for the variables that are set. One of them may choose another model
    /// service, such as Bedrock. The agent then gets that service's variables, and none of its makers' keys.
    pub fn variables_where(&self, is_set: impl Fn(&str) -> bool) -> Vec<&str> {
        let services = self.chosen_services(is_set);
        let own = if services.is_empty() { self.facts().credentials } else { &[] };
        let of_services = services.iter().flat_map(|service| [service.switches, service.settings, service.logins]);
        let known = of_services.chain([own, self.facts().settings]).flatten().copied();
        known.chain(self.credentials.iter().map(String::as_str)).collect()
    }

    fn chosen_services(&self, is_set: impl Fn(&str) -> bool) -> Vec<&'static Service> {
        self.facts().services.iter().filter(|service| service.switches.iter().any(|name| is_set(name))).collect()
    }

    /// The names of the variables that it can log in with.
    pub fn credentials(&self) -> impl Iterator<Item = &str> {
        self.facts().credentials.iter().copied().chain(self.credentials.iter().map(String::as_str))
    }

    /// Fails, with the way out, unless `is_set` holds for one of its [`credentials`](Self::credentials), or for one
    /// of the model service that the user has chosen.
    pub fn check_credentials(&self, is_set: impl Fn(&str) -> bool) -> Result<()> {
        let refuse = |advice: String| Err(Error::new(ErrorKind::Auth, advice));
        if let Some(service) = self.chosen_services(&is_set).first() {
            let known = service.logins.iter().chain(service.account_keys).copied();
            let has_login = known.chain(self.credentials.iter().map(String::as_str)).any(is_set);
            return if has_login { Ok(()) } else { refuse(format!("to use {}, {}", service.name, service.advice)) };
        }

        let names: Vec<_> = self.credentials().collect();
        if names.is_empty() || names.iter().any(|name| is_set(name)) {
            return Ok(());
        }
        let login = self.facts().login;
        refuse(if login.is_empty() { format!("set {}", names.join(" or ")) } else { login.into() })
    }

    /// Like [`check_credentials`](Self::check_credentials), for a sandbox with the code of `project`. It also fails if only
    /// a settings file chooses the model service, since the agent could then send the code to another.
    pub fn check_for_sandbox(&self, project: &Path, is_set: impl Fn(&str) -> bool) -> Result<()> {
        if let Some((file, switch)) = self.adapter().switch_in_settings(project)
            && self.chosen_services(&is_set).is_empty()
        {
            let advice =
                format!("{} sets {switch}: export that too, with the settings that go with it", file.display());
            return Err(Error::new(ErrorKind::Auth, advice));
        }
        self.check_credentials(is_set)
    }

    /// What it may do where there is no sandbox, as the end of a sentence about it.
    pub fn permissions(&self) -> &'static str {
        self.facts().permissions
    }

    /// The fields of its definition that are not applied. None of them restricts it.
    pub fn unapplied(&self) -> &[String] {
        self.definition.as_ref().map_or(&[], |definition| &definition.unapplied)
    }

    /// A command that installs its program under `$SANDFAN_PREFIX`, unless it is on `PATH`.
    pub fn installer(&self) -> Option<Command> {
        match &self.install {
            Install::Never => None,
            Install::Package => self.facts().package.map(|package| package.installer(self.program())),
            Install::Line(line) => Some(install::unless_there(self.program(), line)),
        }
    }

    fn about_conversation(&self, session: &str, code: &str) -> Option<Command> {
        let path = self.adapter().conversation_path()?;
        Labels::is_valid(session).then(|| Command::shell(format!("file=$({path}) && {code}")).arg(session))
    }

    /// A command that prints the file in which the agent keeps this conversation.
    pub fn print_conversation(&self, session: &str) -> Option<Command> {
        self.about_conversation(session, r#"cat "$file""#)
    }

    /// A command that puts such a file back from its stdin, unless the agent has it.
    pub fn restore_conversation(&self, session: &str) -> Option<Command> {
        self.about_conversation(session, r#"{ [ -e "$file" ] || { mkdir -p "${file%/*}" && cat >"$file"; }; }"#)
    }

    /// Whether it finds out by itself that a conversation has gone, and then starts a new one.
    pub fn checks_its_sessions(&self) -> bool {
        self.facts().checks_its_sessions
    }
}
