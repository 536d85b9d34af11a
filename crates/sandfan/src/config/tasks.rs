//! Turns a task's table into a [`Task`].

use sandfan_agents::Limits;
use sandfan_core::text::one_line;
use sandfan_core::{Resources, Result};
use toml::Spanned;

use super::Config;
use super::document::TaskTable;
use super::sources::read_file;
use super::values::Names;
use crate::runner::Task;

/// Passes a key's value to the method for it, if the key is set.
fn set<T>(task: Task, setting: Option<Spanned<T>>, method: impl Fn(Task, T) -> Task) -> Task {
    match setting {
        Some(setting) => method(task, setting.into_inner()),
        None => task,
    }
}

/// Passes each name in a key's list to the method for it.
fn add_each<T>(task: Task, names: Option<Spanned<Names<T>>>, method: impl Fn(Task, T) -> Task) -> Task {
    set(task, names, |task, names| names.0.into_iter().fold(task, &method))
}

fn value<T>(setting: Option<Spanned<T>>) -> Option<T> {
    setting.map(Spanned::into_inner)
}

fn limits(table: &TaskTable) -> Limits {
    let mut limits = Limits::default();
    // An empty name turns a default off.
    limits.model = value(table.model.clone()).filter(|model| !model.is_empty());
    limits.tools = value(table.tools.clone()).map(|names| names.0);
    limits.max_turns = value(table.max_turns.clone()).map(|turns| turns.0.try_into().unwrap_or(u32::MAX));
    limits.max_cost = value(table.max_cost.clone()).map(|dollars| dollars.0);
    limits
}

impl Config {
    pub(super) fn task(&self, own: &Spanned<TaskTable>) -> Result<Task> {
        let (mut task, has_agent) = self.work(own)?;
        let table = self.forced.clone().or(own.get_ref()).or(&self.defaults);
        // A command has no use for what is meant for every agent.
        let for_agent = if has_agent { &table } else { own.get_ref() };
        task = set(task.limits(limits(for_agent)), for_agent.agent_on.clone(), Task::agent_on);
        self.check_providers(&table)?;
        // The runner's first provider is the default one, which gives way to what a task needs.
        task = set(task, self.forced.provider.clone().or(own.get_ref().provider.clone()), Task::provider);
        task = add_each(task, table.requires, Task::requires);
        task = add_each(task, table.fallback, Task::fallback);
        task = add_each(task, table.after, Task::after);
        task = add_each(task, table.collect, Task::collect);
        task = add_each(task, table.pass_env, Task::pass_env);
        task = add_each(task, table.prepare_files, Task::prepare_file);
        task = add_each(task, table.artifacts, Task::artifact);
        task = set(task, table.retries, Task::retries);
        task = set(task, table.save_every, |task, time| task.save_every(time.0));
        task = set(task, table.collect_within, |task, time| task.collect_within(time.0));
        task = set(task, table.timeout, |task, limit| task.timeout(limit.0));
        task = set(task, table.idle_timeout, |task, limit| task.idle_timeout(limit.0));
        task = set(task, table.cache, Task::cache);
        task = set(task, table.install, Task::install);
        task = set(task, table.max_file_size, |task, size| task.max_file_size(size.0));
        // An empty line turns a default off.
        let is_set = |line: &Spanned<String>| !line.get_ref().is_empty();
        // The repository's own lines were written for its root.
        let root_file = self.project.join("sandfan.toml");
        let is_for_root = |line: &Spanned<String>| table.dir.is_some() && self.sources.is_in(line.span(), &root_file);
        task = match table.prepare.filter(is_set) {
            Some(line) if is_for_root(&line) => task.prepare_at_root(line.into_inner()),
            line => set(task, line, Task::prepare),
        };
        task = match table.verify.filter(is_set) {
            Some(line) if is_for_root(&line) => task.verify_at_root(line.into_inner()),
            line => set(task, line, Task::verify),
        };
        task = set(task, table.dir, Task::dir);
        let mut matrix = Vec::from_iter(value(table.matrix).unwrap_or_default());
        // Ids follow the order in which the names were written.
        matrix.sort_by_key(|(name, _)| name.span().start);
        for (name, values) in matrix {
            task = task.matrix(name.into_inner(), values.into_iter().map(|text| text.0));
        }
        for (name, text) in [self.defaults.env.clone(), table.env].into_iter().filter_map(value).flatten() {
            task = task.env(name, text.0);
        }

        let mut resources = Resources::default();
        resources.cpus = value(table.cpus);
        resources.memory = value(table.memory).map(|size| size.0);
        resources.gpu = value(table.gpu).map(|gpu| gpu.0);
        resources.network = value(table.network).unwrap_or_default();
        resources.ports = value(table.ports).into_iter().flatten().collect();
        Ok(task.resources(resources))
    }

    /// Refuses a provider that could not be built, at the place where the task names it.
    fn check_providers(&self, table: &TaskTable) -> Result<()> {
        let mut named = Vec::from_iter(table.provider.iter().map(|name| (name.span(), name.get_ref())));
        if let Some(names) = &table.fallback {
            named.extend(names.get_ref().0.iter().map(|name| (names.span(), name)));
        }
        for (span, name) in named {
            if let Some(Err(error)) = self.providers.get(name).map(|found| &found.provider) {
                return Err(self.sources.error(span, error.message()));
            }
        }
        Ok(())
    }

    /// The task with only its id and its work, and whether that is an agent's. The defaults give the
    /// work only if the task names none.
    fn work(&self, own: &Spanned<TaskTable>) -> Result<(Task, bool)> {
        let (table, span) = (own.get_ref(), own.span());
        let id = value(table.id.clone());
        let id = id.ok_or_else(|| self.sources.error(span.clone(), "the task has no `id`: give it one"))?;
        let fault = |span, message: &str| self.sources.error(span, format!("task `{}`: {message}", one_line(&id, 70)));
        let names_work = table.run.is_some() || table.prompt.is_some() || table.prompt_file.is_some();
        let TaskTable { run, prompt, prompt_file, .. } = if names_work { table } else { &self.defaults };
        let prompt = match (run, prompt, prompt_file) {
            (Some(line), None, None) => {
                return match &table.agent {
                    Some(agent) => Err(fault(agent.span(), "`run` needs no agent: remove `agent`, or use `prompt`")),
                    None => Ok((Task::shell(&id, line.get_ref()), false)),
                };
            }
            (None, Some(prompt), None) => prompt.get_ref().clone(),
            (None, None, Some(file)) => read_file(&self.sources.resolve(file))
                .map_err(|error| fault(file.span(), &format!("{error:#} (`prompt_file` is relative to this file)")))?,
            (None, None, None) => {
                return Err(fault(span, "it has nothing to do: give it `prompt`, `prompt_file` or `run`"));
            }
            _ => {
                let spans = [run, prompt, prompt_file].into_iter().flatten().map(Spanned::span);
                let last = spans.max_by_key(|span| span.start);
                return Err(fault(last.unwrap_or(span), "give it only one of `prompt`, `prompt_file` and `run`"));
            }
        };
        match table.agent.as_ref().or(self.defaults.agent.as_ref()) {
            Some(agent) => match self.agents.get(agent.get_ref()) {
                Some(Err(error)) => Err(fault(agent.span(), &format!("its agent cannot be used: {error}"))),
                _ => Ok((Task::prompt(&id, agent.get_ref(), prompt), true)),
            },
            None => Err(fault(span, "a prompt needs an agent: add `agent = \"claude\"` to it, or to [defaults]")),
        }
    }
}
