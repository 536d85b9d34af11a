//! How other processes steer a live runner: each request is a file in the run's `inbox/`.
//!
//! The runner takes one by renaming it, and removes it once the journal has its effect. A sender
//! that finds the runner gone takes its file back, so each request is carried out once or not at all.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sandfan_core::text::{one_line, suggest};
use sandfan_core::{Context, Error, ErrorKind, Result, random_token};
use sandfan_plan::{TOO_LONG, Task};
use serde::{Deserialize, Serialize};

use crate::store::event::{Saved, now};
use crate::store::recorder::Recorder;
use crate::store::runs::StoredRun;
use crate::store::state::RunState;

pub(crate) const POLL: Duration = Duration::from_millis(100);

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "snake_case")]
pub(crate) enum Request {
    Send {
        task: String,
        message: String,
    },
    Cancel {
        task: Option<String>,
    },
    /// Another process has saved a workspace that the run had kept.
    Saved {
        task: String,
        saved: Saved,
    },
}

/// Hands each waiting request to `handle`, the oldest first.
pub(crate) fn take_all(run: &StoredRun, mut handle: impl FnMut(Request)) {
    let entries = fs::read_dir(run.inbox()).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut waiting: Vec<_> = entries.filter(|path| path.extension().is_some_and(|kind| kind == "json")).collect();
    waiting.sort();
    for path in waiting {
        if fs::rename(&path, taken(&path)).is_err() {
            continue;
        }
        if let Ok(request) = serde_json::from_slice(&fs::read(taken(&path)).unwrap_or_default()) {
            handle(request);
        }
        fs::remove_file(taken(&path)).ok();
    }
}

/// Adds a save that was made outside a run to its journal, through its runner if it has one.
pub async fn tell_of_save(run: &StoredRun, task: &str, saved: &Saved) -> Result<()> {
    while !run.post(&Request::Saved { task: task.into(), saved: saved.clone() }).await? {
        if let Some(recorder) = Recorder::reopen(run).await? {
            recorder.saved(task, saved.clone());
            return recorder.flush().await;
        }
    }
    Ok(())
}

fn taken(path: &Path) -> PathBuf {
    path.with_extension("taken")
}

/// Takes a request back when its sender stops waiting.
struct Posted(PathBuf);

impl Drop for Posted {
    fn drop(&mut self) {
        fs::remove_file(&self.0).ok();
    }
}

impl RunState {
    /// Refuses a message that could not reach an agent.
    pub(crate) fn check_message(&self, id: &str, message: &str) -> Result<()> {
        let problem = match self.task(id) {
            None => {
                let hint = suggest(id, self.tasks.iter().map(|task| task.id.as_str()));
                return Err(Error::new(
                    ErrorKind::NotFound,
                    format!("there is no task `{}`; {hint}", one_line(id, 70)),
                ));
            }
            _ if message.trim().is_empty() => "cannot be sent an empty message",
            _ if message.len() > Task::MAX_PROMPT_BYTES => {
                return Err(Error::new(ErrorKind::TooLarge, format!("the message is {TOO_LONG}")));
            }
            Some(task) if task.agent == "shell" => "runs a shell command, so it has no agent to send a message to",
            Some(task) if task.agent_kind.is_none() => "has an in-process agent, which takes no messages",
            Some(task) if task.status.has_ended() && task.base.is_none() => "never started, so run it again instead",
            Some(_) => return Ok(()),
        };
        Err(Error::invalid(format!("`{id}` {problem}")))
    }
}

impl StoredRun {
    fn inbox(&self) -> PathBuf {
        self.folder.join("inbox")
    }

    /// Gives a task's agent a message, through the run's live runner. An agent at work hears it at
    /// once if it can, and otherwise as its next turn; one that has ended is reopened.
    ///
    /// Returns false if there is no such runner: then use `Runner::follow_up`.
    pub async fn send(&self, task: &str, message: &str) -> Result<bool> {
        self.state()?.check_message(task, message)?;
        self.post(&Request::Send { task: task.into(), message: message.into() }).await
    }

    /// Has the run's live runner stop one task, or all, and save the work. Returns false if there is
    /// no such runner.
    pub async fn cancel(&self, task: Option<&str>) -> Result<bool> {
        self.post(&Request::Cancel { task: task.map(Into::into) }).await
    }

    async fn post(&self, request: &Request) -> Result<bool> {
        if !self.is_live() {
            return Ok(false);
        }
        let posted = Posted(self.inbox().join(format!("{}-{}.json", now(), random_token(8))));
        let Posted(path) = &posted;
        let write = || {
            fs::create_dir_all(self.inbox())?;
            fs::write(path.with_extension("partial"), serde_json::to_vec(request)?)?;
            fs::rename(path.with_extension("partial"), path)
        };
        write().context(|| format!("cannot write to {}", self.inbox().display()))?;
        while path.exists() || taken(path).exists() {
            if !self.is_live() {
                return Ok(fs::remove_file(path).is_err() && fs::remove_file(taken(path)).is_err());
            }
            tokio::time::sleep(POLL / 4).await;
        }
        Ok(true)
    }
}
