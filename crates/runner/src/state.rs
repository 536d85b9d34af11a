//! The state of a run: a pure fold over its events.

use std::collections::HashMap;

use sandfan_core::{ErrorKind, ObjectId, WorkspaceId};
use serde::Serialize;

use crate::{Event, Phase, PlannedTask, TaskStatus};

/// A run, as of some moment. Serialised, it is what `sandfan status --json` prints.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct RunState {
    /// The run's id.
    pub run: String,
    /// The commit that tasks with no `after` start from.
    pub base: Option<ObjectId>,
    /// Whether the runner got to its end.
    pub ended: bool,
    /// The tasks, in the plan's order.
    pub tasks: Vec<TaskState>,
    #[serde(skip)]
    positions: HashMap<String, usize>,
}

/// One task of a [`RunState`].
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct TaskState {
    /// Its id.
    pub id: String,
    /// Whether it has ended, and how.
    pub status: TaskStatus,
    /// The name of its provider.
    pub provider: String,
    /// The name of its agent, or `shell`.
    pub agent: String,
    /// See [`PlannedTask::agent_kind`].
    #[serde(skip)]
    pub agent_kind: Option<String>,
    /// The branch with its work, unless nothing changed.
    pub branch: Option<String>,
    /// The commit that was saved on that branch.
    pub commit: Option<ObjectId>,
    /// The commit that it started from.
    pub base: Option<ObjectId>,
    /// The exit code of the agent or the command.
    pub exit_code: Option<i32>,
    /// The agent's final message.
    pub result: Option<String>,
    /// Why it did not succeed.
    pub error: Option<String>,
    /// The kind of that error, if it was the provider's or sandfan's and not the task's own.
    pub error_kind: Option<ErrorKind>,
    /// What the agent says it cost, in US dollars.
    pub cost: Option<f64>,
    /// The latest phase that it entered.
    pub phase: Option<Phase>,
    /// Its workspace, for as long as that may exist.
    pub workspace: Option<WorkspaceId>,
    /// How many files it changed.
    pub files: usize,
    /// Lines added.
    pub insertions: u64,
    /// Lines removed.
    pub deletions: u64,
    /// The paths, on the host, of files that came back beside the branch.
    pub artifacts: Vec<String>,
    /// Included files, usually secrets, that a commit on the branch holds.
    pub committed_secrets: Vec<String>,
    /// What the user should know.
    pub notices: Vec<String>,
    /// When it started, in milliseconds since 1970.
    pub started_at: Option<i64>,
    /// When it ended, in milliseconds since 1970.
    pub ended_at: Option<i64>,
}

impl RunState {
    pub(crate) fn new(run: &str) -> Self {
        Self { run: run.into(), ..Self::default() }
    }

    /// The task with this id.
    pub fn task(&self, id: &str) -> Option<&TaskState> {
        self.tasks.get(*self.positions.get(id)?)
    }

    /// Whether every task succeeded.
    pub fn succeeded(&self) -> bool {
        self.tasks.iter().all(|task| task.status == TaskStatus::Succeeded)
    }

    /// Takes in an event that happened `at` that many milliseconds since 1970.
    pub(crate) fn apply(&mut self, at: i64, event: Event) -> Option<()> {
        let Self { tasks, positions, .. } = self;
        match event {
            Event::RunStarted { base, tasks: planned } => {
                *positions = planned.iter().enumerate().map(|(index, task)| (task.id.clone(), index)).collect();
                *tasks = planned.into_iter().map(TaskState::new).collect();
                self.base = Some(base);
            }
            Event::TaskStarted { task, workspace, base } => {
                let task = &mut tasks[*positions.get(&task)?];
                (task.status, task.phase, task.started_at) = (TaskStatus::Running, Some(Phase::Create), Some(at));
                (task.workspace, task.base) = (Some(workspace), Some(base));
            }
            Event::Phase { task, phase } => tasks[*positions.get(&task)?].phase = Some(phase),
            Event::Notice { task, text } => tasks[*positions.get(&task?)?].notices.push(text),
            Event::Saved { task, saved } => {
                let task = &mut tasks[*positions.get(&task)?];
                (task.branch, task.commit) = (saved.branch, saved.commit);
                (task.files, task.insertions, task.deletions) = (saved.files, saved.insertions, saved.deletions);
                (task.artifacts, task.committed_secrets) = (saved.artifacts, saved.committed_secrets);
            }
            Event::TaskEnded { task, outcome } => {
                let task = &mut tasks[*positions.get(&task)?];
                (task.status, task.exit_code, task.ended_at) = (outcome.status, outcome.exit_code, Some(at));
                (task.result, task.error, task.cost) = (outcome.result, outcome.error, outcome.cost);
                task.error_kind = outcome.error_kind;
            }
            Event::Destroyed { task } => tasks[*positions.get(&task)?].workspace = None,
            Event::RunEnded => self.ended = true,
            Event::Activity { .. } | Event::Progress { .. } => {}
        }
        Some(())
    }
}

impl TaskState {
    fn new(PlannedTask { id, provider, agent, agent_kind, .. }: PlannedTask) -> Self {
        Self { id, provider, agent, agent_kind, ..Self::default() }
    }
}
