//! Finds all that is wrong with a plan before anything is created.

use std::collections::HashMap;
use std::fmt;
use std::path::Path;
use std::time::Duration;

use itertools::Itertools;
use sandfan_agents::{Limits, Request};
use sandfan_core::text::{one_line, suggest};
use sandfan_core::{Command, DiffOptions, Error, ErrorKind, Labels};
use sandfan_secrets::still_withheld;

use crate::plan::{Plan, depths};
use crate::routing::{Fault, unsupported};
use crate::settings::Settings;
use crate::spec::{AgentOn, MAX_SUMMARIES, TOO_LONG, TaskSpec, Work};
use crate::task::Task;

/// As in Claude Code.
const MAX_AGENT_NAME: usize = 256;
const TOO_LARGE: &str = "with this task the plan's prompts, lines, variables and links pass the limit of 256 MiB: \
    split the plan, or move shared text to a file";

/// What is wrong with a plan, and where.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PlanError {
    /// The position of the task in the plan, unless the fault is the whole plan's.
    pub task: Option<usize>,
    /// The task's setting at fault, as a plan file names it.
    pub key: &'static str,
    /// The cause, and the way out.
    pub message: String,
    /// The kind of [`Error`] that this becomes.
    pub kind: ErrorKind,
}

impl fmt::Display for PlanError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for PlanError {}

impl From<PlanError> for Error {
    fn from(error: PlanError) -> Self {
        Self::new(error.kind, error.message)
    }
}

fn invalid(key: &'static str, message: impl Into<String>) -> Fault {
    (key, Error::invalid(message))
}

impl Settings {
    /// Finds the first thing that is wrong with `plan`, with no I/O.
    pub fn check(&self, plan: &Plan) -> Result<(), PlanError> {
        let tasks = &plan.tasks;
        if let Some(origin) = plan.overflow {
            let message = TOO_LARGE.into();
            return Err(PlanError { task: Some(origin), key: "task", message, kind: ErrorKind::TooLarge });
        }
        if !(1..=Plan::MAX_TASKS).contains(&tasks.len()) {
            let message = format!("the plan has {} tasks: it needs from 1 to {}", tasks.len(), Plan::MAX_TASKS);
            return Err(PlanError { task: None, key: "task", message, kind: ErrorKind::InvalidInput });
        }
        if self.max_cost.is_some_and(|dollars| !(dollars.is_finite() && dollars > 0.0)) {
            let message = "the run's `max_cost` must be a number of dollars above zero".into();
            return Err(PlanError { task: None, key: "max_cost", message, kind: ErrorKind::InvalidInput });
        }
        let locate = |index: usize, (key, error): Fault| PlanError {
            task: Some(tasks[index].origin),
            key,
            message: format!("task `{}`: {}", one_line(&tasks[index].id, 70), error.message()),
            kind: error.kind(),
        };
        let mut folded = HashMap::new();
        for (index, task) in tasks.iter().enumerate() {
            check_id(task, &mut folded).map_err(|fault| locate(index, fault))?;
        }
        let is_shadowed =
            |task: &TaskSpec| task.group.as_ref().is_some_and(|id| folded.contains_key(&id.to_ascii_lowercase()));
        if let Some(index) = tasks.iter().position(is_shadowed) {
            return Err(locate(index, invalid("id", "duplicate id: another task has the id of its matrix")));
        }
        let positions = tasks.iter().enumerate().map(|(index, task)| (task.id.as_str(), index)).collect();
        for (index, task) in tasks.iter().enumerate() {
            let check = || {
                check_links(task, tasks, &positions)?;
                check_settings(task)?;
                check_filled(task)?;
                self.check_means(task)
            };
            check().map_err(|fault| locate(index, fault))?;
        }
        check_cycles(tasks, &positions).map_err(|(index, fault)| locate(index, fault))
    }

    /// Checks one task whose plan has been checked before.
    pub fn check_alone(&self, task: &TaskSpec) -> Result<(), Error> {
        if let Some(name) = task.texts().find_map(still_withheld) {
            let problem = format!("it spells out the secret {name}, which is not stored: export that again");
            return Err(Error::invalid(format!("task `{}`: {problem}", task.id)));
        }
        let checked = check_settings(task).and_then(|()| self.check_means(task));
        checked.map_err(|(_, error)| Error::new(error.kind(), format!("task `{}`: {}", task.id, error.message())))
    }

    /// Whether the task's provider and agent exist, and can do what it asks.
    fn check_means(&self, task: &TaskSpec) -> Result<(), Fault> {
        self.route(task)?;
        if task.agent_on == AgentOn::Host && matches!(task.work, Work::Shell(_)) {
            return Err(invalid("agent_on", "`run` has no agent to put on the host: remove `agent_on`"));
        } else if task.agent_on == AgentOn::Host && self.host().is_none() {
            return Err(invalid("agent_on", "the runner has no provider for the host: it needs `worktree`"));
        }

        self.check_agent(task)
    }

    fn check_function(&self, task: &TaskSpec) -> Result<(), Fault> {
        let asked = [
            ("tools", task.limits.tools.is_some()),
            ("max_turns", task.limits.max_turns.is_some()),
            ("max_cost", task.limits.max_cost.or(self.max_cost).is_some()),
            ("idle_timeout", task.idle_timeout.is_some()),
            ("agent_on", task.agent_on == AgentOn::Host),
        ];
        let Some((key, _)) = asked.into_iter().find(|(_, is_asked)| *is_asked) else { return Ok(()) };
        let agent = task.agent_name();
        Err(unsupported(key, format!("`{agent}` is an in-process agent, to which `{key}` cannot apply: remove that")))
    }

    fn check_agent(&self, task: &TaskSpec) -> Result<(), Fault> {
        let Work::Prompt { agent: name, prompt } = &task.work else {
            let refusal = "`model`, `tools`, `max_turns` and `max_cost` are for agents, not for `run`";
            return if task.limits == Limits::default() { Ok(()) } else { Err(invalid("run", refusal)) };
        };
        if !self.agents.contains_key(name) && !self.functions.contains_key(name) {
            let hint = suggest(name, self.agents.keys().chain(self.functions.keys()).map(String::as_str));
            return Err(invalid("agent", format!("there is no agent `{}`; {hint}", one_line(name, 70))));
        } else if name.is_empty() || one_line(name, MAX_AGENT_NAME) != *name {
            let rule = format!("use one line of at most {MAX_AGENT_NAME} printable characters, with single spaces");
            return Err(invalid("agent", format!("{:?} is not a safe name for an agent: {rule}", one_line(name, 70))));
        }
        let Some(agent) = self.agents.get(name) else { return self.check_function(task) };
        let of_agent =
            |(key, error): Fault| (key, Error::new(error.kind(), format!("with `{name}`, {}", error.message())));
        agent.check_limits(&task.limits).map_err(of_agent)?;
        if task.idle_timeout.is_some() {
            agent.check_idle_timeout().map_err(|error| of_agent(("idle_timeout", error)))?;
        }
        if self.max_cost.is_some() && !agent.reports_cost() {
            let message = format!("`{name}` cannot be held to the run's `max_cost`: remove that, and use `timeout`");
            return Err(unsupported("agent", message));
        }
        // An agent is briefed after its prompt, in about this many bytes at most.
        let summaries = if task.dependencies().next().is_some() { MAX_SUMMARIES } else { 0 };
        let longest = format!("{prompt}{}", " ".repeat(3 * 1024 + summaries));
        let request = Request::new(if agent.is_briefed() { &longest } else { prompt }, Path::new("/"), Path::new("/"));
        agent.invocation(&request.limits(task.limits.clone())).map(drop).map_err(|error| {
            let fix = "use {prompt_file} in its command, or no placeholder to read stdin";
            ("prompt", Error::new(error.kind(), format!("`{name}` cannot take this prompt as an argument: {fix}")))
        })
    }
}

/// Ids become folders and branches, on file systems that may ignore case.
fn check_id<'a>(task: &'a TaskSpec, folded: &mut HashMap<String, &'a str>) -> Result<(), Fault> {
    if !Labels::is_valid(&task.id) {
        return Err(invalid("id", format!("the id is not safe in a branch's name: {}", Labels::RULE)));
    }
    match folded.insert(task.id.to_ascii_lowercase(), &task.id) {
        Some(other) if other == task.id => Err(invalid("id", "duplicate id: give each task its own")),
        Some(other) => Err(invalid("id", format!("duplicate id: it differs from `{other}` only in case; rename one"))),
        None => Ok(()),
    }
}

fn check_links(task: &TaskSpec, tasks: &[TaskSpec], positions: &HashMap<&str, usize>) -> Result<(), Fault> {
    for (key, names) in [("after", &task.after), ("collect", &task.collect)] {
        if let Some(name) = names.iter().find(|name| !positions.contains_key(name.as_str())) {
            let hint = suggest(name, tasks.iter().map(|task| task.id.as_str()).filter(|id| *id != task.id));
            return Err(invalid(key, format!("`{key}` names `{}`, which is no task; {hint}", one_line(name, 70))));
        }
    }
    Ok(())
}

fn check_filled(task: &TaskSpec) -> Result<(), Fault> {
    let Some((key, name)) = task.unfilled() else { return Ok(()) };
    let fix = format!("write \"${name}\" in place of {{{name}}}");
    Err(invalid(key, format!("the shell would read its value of {name} as more than one plain word: {fix}")))
}

fn check_settings(task: &TaskSpec) -> Result<(), Fault> {
    let dir = &task.folders.dir;
    if dir.starts_with(['/', '~']) || dir.contains('\0') || dir.split('/').any(|part| part == ".." || part == ".git") {
        return Err(invalid("dir", format!("{dir:?} is not a folder inside the repository, as in \"packages/api\"")));
    }
    if let Some((name, _)) = task.matrix.iter().find(|(_, values)| values.is_empty()) {
        return Err(invalid("matrix", format!("`{}` has no values: give it some, or remove it", one_line(name, 70))));
    } else if !task.matrix.is_empty() {
        return Err(invalid("matrix", format!("its matrix takes the plan past {} tasks", Plan::MAX_TASKS)));
    }
    let check_glob = |glob: &String| DiffOptions::default().artifacts([glob]).validate();
    if let Some(glob) = task.caching.files.iter().find(|glob| check_glob(glob).is_err()) {
        let message = format!("{glob:?} is not a path inside the repository, as in \"**/package.json\"");
        return Err(invalid("prepare_files", message));
    }
    DiffOptions::default().artifacts(&task.artifacts).validate().map_err(|error| ("artifacts", error))?;
    let is_empty = task.work.text().trim().is_empty();
    match &task.work {
        Work::Shell(_) if is_empty => return Err(invalid("run", "the command is empty")),
        Work::Prompt { .. } if is_empty => return Err(invalid("prompt", "the prompt is empty")),
        Work::Prompt { prompt, .. } if prompt.len() > Task::MAX_PROMPT_BYTES => {
            return Err(("prompt", Error::new(ErrorKind::TooLarge, format!("the prompt is {TOO_LONG}"))));
        }
        _ => {}
    }
    let with_env = task.env.iter().fold(Command::new("sh"), |command, (name, value)| command.env(name, value));
    with_env.validate().map_err(|error| (if task.group.is_some() { "matrix" } else { "env" }, error))?;
    for name in &task.pass_env {
        Command::validate_env_name(name).map_err(|error| ("pass_env", error))?;
        if std::env::var_os(name).is_none() {
            return Err(invalid("pass_env", format!("{name} is not set: export it, or take it out of `pass_env`")));
        }
    }
    for (key, line) in task.shell_lines() {
        Command::shell(line).validate().map_err(|error| (key, error))?;
    }
    if task.resilience.save_every.is_zero() {
        return Err(invalid("save_every", "`save_every` is zero: give it a time, as in \"5m\""));
    }
    if task.limits.max_turns == Some(0) {
        return Err(invalid("max_turns", "`max_turns` is zero: leave it out for no limit"));
    }
    for (key, limit) in [("timeout", task.timeout), ("idle_timeout", task.idle_timeout)] {
        if limit == Some(Duration::ZERO) {
            return Err(invalid(key, "the timeout is zero: leave it out for no limit"));
        }
    }
    Ok(())
}

/// Fails with the position of a task that waits for itself.
fn check_cycles(tasks: &[TaskSpec], positions: &HashMap<&str, usize>) -> Result<(), (usize, Fault)> {
    // A task with no depth waits for another with none, so following those leads into a cycle.
    let depths = depths(tasks);
    let is_stuck = |index: &usize| depths[*index] == 0;
    let next = |index: &usize| tasks[*index].dependencies().map(|name| positions[name.as_str()]).find(is_stuck);
    let path = |from| std::iter::successors(from, next);
    let Some(first) = path((0..tasks.len()).find(is_stuck)).duplicates().next() else { return Ok(()) };
    let rest = path(next(&first)).take_while_inclusive(|&index| index != first);
    let names = [first].into_iter().chain(rest).map(|index| &tasks[index].id).collect_vec();
    let key = if tasks[first].after.contains(names[1]) { "after" } else { "collect" };
    let message = format!("it waits for itself in a cycle, {}; remove one link", names.iter().join(" -> "));
    Err((first, invalid(key, message)))
}
