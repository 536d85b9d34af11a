//! An agent that is an async function in this process, and what it is given.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use futures::future::BoxFuture;
use sandfan_core::{AnyWorkspace, Command, Result};
use tokio::sync::mpsc;

use crate::spec::TaskSpec;

type Function = dyn Fn(AnyWorkspace, Assignment) -> BoxFuture<'static, Result<String>> + Send + Sync;

/// An in-process agent. It returns its final message.
#[derive(Clone, derive_more::Debug)]
#[debug("AgentFunction")]
pub struct AgentFunction(pub Arc<Function>);

/// What an in-process agent is asked to do.
#[derive(Clone, derive_more::Debug)]
#[debug("Assignment({task:?})")]
pub struct Assignment {
    task: String,
    prompt: String,
    model: Option<String>,
    /// Holds the task's folder and variables.
    equipped: Command,
    log: mpsc::Sender<String>,
}

/// Makes the assignment for `task`. `equipped` is any command with the task's folder and variables.
pub fn assignment(task: &TaskSpec, equipped: Command, log: mpsc::Sender<String>) -> Assignment {
    let prompt = task.work.text().into();
    Assignment { task: task.id.clone(), prompt, model: task.limits.model.clone(), equipped, log }
}

impl Assignment {
    /// The task's id.
    pub fn task(&self) -> &str {
        &self.task
    }

    /// The task's prompt, as it was given.
    pub fn prompt(&self) -> &str {
        &self.prompt
    }

    /// The task's `model`, if it has one.
    pub fn model(&self) -> Option<&str> {
        self.model.as_deref()
    }

    /// Gives `command` what a task's shell line gets, unless it sets them itself: the task's folder, its
    /// variables, `$SANDFAN_INPUTS`, and a `PATH` with `sandfan-report`.
    pub fn equip(&self, mut command: Command) -> Command {
        if let (None, Some(folder)) = (command.get_cwd(), self.equipped.get_cwd()) {
            command = command.cwd(folder);
        }
        for (name, value) in self.equipped.get_env() {
            if command.get_env().any(|(own, _)| own == name) {
                continue;
            }
            command = match value.expose() {
                Some(value) => command.env(name, OsStr::from_bytes(value)),
                None => command.env_remove(name),
            };
        }
        command
    }

    /// Adds a line to the task's log, which the run's listener gets as `Event::Activity`. Secrets are masked.
    pub async fn log(&self, line: impl Into<String>) {
        self.log.send(line.into() + "\n").await.ok();
    }
}
