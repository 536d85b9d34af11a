//! The state of a run: a pure fold over its events.

use std::collections::HashMap;
use std::time::Duration;

use sandfan_core::{Ancestry, ErrorKind, Hint, ObjectId, Unfinished, WorkspaceId};
use sandfan_plan::{Phase, PlannedTask};
use serde::Serialize;

use crate::store::attempt::{Attempt, Entry, KeptFor, Stage};
use crate::store::event::{Conflict, Event, Outcome, Report, Saved, TaskStatus, now};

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
    /// The branches that were found to conflict when it last ended.
    pub conflicts: Vec<Conflict>,
    /// The reports of all tasks, in the order of their arrival.
    #[serde(skip)]
    pub reports: Vec<Report>,
    /// Why its runner stopped before the run's end, if that was this process.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// Whether a line of the journal could not be read. What the journal does not say may then have happened.
    #[serde(skip)]
    pub is_damaged: bool,
    #[serde(skip)]
    positions: HashMap<String, usize>,
    /// The position of the task that each workspace was made for.
    #[serde(skip)]
    owners: HashMap<WorkspaceId, usize>,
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
    /// What it last passed to `sandfan-report done`, or else its agent's final message. It has both
    /// if the agent went on after `done`.
    pub summary: Option<String>,
    /// The findings that it passed with that.
    pub findings: Vec<String>,
    /// How many reports it has made.
    pub reports: usize,
    /// The agent's own name for its conversation.
    pub session: Option<String>,
    /// Each message that it was sent.
    #[serde(skip)]
    pub messages: Vec<String>,
    /// How many of them earlier attempts have dealt with.
    #[serde(skip)]
    pub(crate) dealt_with: usize,
    /// 1, and one more for each time that it has started over. Each has logs of its own.
    pub attempt: u32,
    /// How often its present provider has failed it.
    #[serde(skip)]
    pub(crate) failures: u32,
    /// Whether it has been reopened by a message.
    #[serde(skip)]
    pub is_follow_up: bool,
    #[serde(skip)]
    pub(crate) current: Attempt,
    #[serde(skip)]
    earlier: Vec<Attempt>,
    /// The branch and the commit that it had when it started over, until it has started again.
    #[serde(skip)]
    pub(crate) outdated_branch: Option<(String, ObjectId)>,
    /// Until when its workspace is sure to last with no runner, in milliseconds since 1970. `None`
    /// if it waits to be collected.
    pub collect_by: Option<i64>,
    /// Until when its agent waits out a rate limit, in milliseconds since 1970.
    pub waiting_until: Option<i64>,
    /// Why it did not succeed.
    pub error: Option<String>,
    /// The kind of that error, if it was the provider's or sandfan's and not the task's own.
    pub error_kind: Option<ErrorKind>,
    /// The way out of that error.
    #[serde(skip)]
    pub hint: Option<Hint>,
    /// What the agent says it cost, in US dollars. `None` is unknown, not free.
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
    /// The files in which a commit on the branch holds a secret. An included file counts as one.
    pub committed_secrets: Vec<String>,
    /// How its commit stands to its base.
    #[serde(skip)]
    pub ancestry: Ancestry,
    /// Why its work is not in a finished state, if it is not.
    #[serde(skip)]
    pub unfinished: Option<Unfinished>,
    /// What the user should know.
    pub notices: Vec<String>,
    /// For each notice, what to do about it.
    #[serde(skip)]
    pub notice_hints: Vec<Option<Hint>>,
    /// When it, or its latest follow-up, started, in milliseconds since 1970.
    pub started_at: Option<i64>,
    /// When it ended, in milliseconds since 1970.
    pub ended_at: Option<i64>,
    /// How long it had worked before it was last reopened.
    #[serde(skip)]
    earlier_time: Duration,
    #[serde(skip)]
    pub(crate) charged: f64,
    /// The part of that from before it was restarted, which counts only against the run.
    #[serde(skip)]
    pub(crate) forgiven: f64,
    /// What it passed to `done`.
    #[serde(skip)]
    done: Option<String>,
    #[serde(skip)]
    has_gone_on_since_done: bool,
}

/// The task's present attempt.
pub fn attempt_of(task: &TaskState) -> &Attempt {
    &task.current
}

/// The attempt that a workspace was made for, if the journal names it.
pub fn attempt_in<'a>(run: &'a RunState, id: &WorkspaceId) -> Option<&'a Attempt> {
    let task = &run.tasks[*run.owners.get(id)?];
    task.earlier.iter().chain([&task.current]).rfind(|attempt| attempt.workspace.as_ref() == Some(id))
}

/// Whether the run chose to keep this workspace. With `keeps_all`, it was told to keep every one.
pub fn is_kept(run: &RunState, id: &WorkspaceId, keeps_all: bool) -> bool {
    match attempt_in(run, id).map(|attempt| attempt.stage) {
        Some(Stage::Kept(KeptFor::Resume)) => true,
        // Not every journal tells these two apart.
        Some(Stage::Kept(KeptFor::User) | Stage::Removing) => keeps_all,
        // The line that says so may be the damaged one.
        _ => keeps_all && run.is_damaged,
    }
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
        self.error.is_none() && self.tasks.iter().all(|task| task.status == TaskStatus::Succeeded)
    }

    fn task_mut(&mut self, id: &str) -> Option<&mut TaskState> {
        self.tasks.get_mut(*self.positions.get(id)?)
    }

    /// Takes in what happened `at` that many milliseconds since 1970. Returns `None` if the entry names no task of the run.
    pub(crate) fn apply(&mut self, at: i64, entry: Entry) -> Option<()> {
        let event = match entry {
            Entry::Event(event) => event,
            Entry::Note(note) => return self.task_mut(note.task()).map(|task| task.current.apply(note)),
        };
        match event {
            Event::RunStarted { base, tasks } => {
                self.positions = tasks.iter().enumerate().map(|(index, task)| (task.id.clone(), index)).collect();
                self.tasks = tasks.into_iter().map(TaskState::new).collect();
                self.base = Some(base);
            }
            Event::RunResumed { .. } => self.ended = false,
            Event::RunEnded => self.ended = true,
            Event::Conflicts { conflicts } => self.conflicts = conflicts,
            Event::TaskStarted { task, workspace, base } => {
                self.owners.insert(workspace.clone(), *self.positions.get(&task)?);
                self.task_mut(&task)?.start(at, workspace, base);
            }
            Event::TaskResumed { task } => self.task_mut(&task)?.resume(),
            Event::TaskRetried { task, provider, outcome, continues } => {
                let task = self.task_mut(&task)?;
                task.failures = if task.provider == provider { task.failures + 1 } else { 0 };
                task.charged = task.charged.max(outcome.charged);
                task.cost = outcome.cost.or(task.cost);
                task.ended_at = Some(at);
                task.current.end(&outcome);
                task.try_again(provider, continues);
            }
            Event::TaskRestarted { task, provider, continues } => {
                let task = self.task_mut(&task)?;
                task.failures = 0;
                task.forgiven = task.charged;
                task.dealt_with = task.current.dealt_with_before;
                task.try_again(provider, continues);
            }
            Event::TaskReopened { task } => {
                self.ended = false;
                let task = self.task_mut(&task)?;
                task.is_follow_up = task.base.is_some();
                task.reopen();
            }
            Event::Phase { task, phase } => {
                let task = self.task_mut(&task)?;
                task.current.enter(phase);
                task.phase = Some(phase);
                task.waiting_until = None;
                task.has_gone_on_since_done |= phase == Phase::Run;
            }
            Event::Expires { task, by } => self.task_mut(&task)?.collect_by = Some(by),
            Event::Waiting { task, until } => self.task_mut(&task)?.waiting_until = Some(until),
            Event::Notice { task, text, hint } => {
                let task = self.task_mut(&task?)?;
                task.notices.push(text);
                task.notice_hints.push(hint);
            }
            Event::Message { task, text } => {
                let task = self.task_mut(&task)?;
                task.messages.push(text);
                task.has_gone_on_since_done = true;
            }
            Event::Report(report) => {
                let task = self.task_mut(&report.task)?;
                task.reports += 1;
                task.current.reports += 1;
                self.reports.push(report);
            }
            Event::Done { task, summary, findings } => {
                let task = self.task_mut(&task)?;
                task.summary = Some(summary.clone());
                task.findings = findings;
                task.done = Some(summary);
                task.has_gone_on_since_done = false;
                task.current.reports += 1;
            }
            Event::Saved { task, saved } => self.task_mut(&task)?.add_saved(saved),
            Event::TaskEnded { task, outcome } => self.task_mut(&task)?.end(at, outcome),
            Event::Destroyed { task } => {
                let task = self.task_mut(&task)?;
                task.workspace = None;
                task.collect_by = None;
                task.hint.take_if(|hint| matches!(hint, Hint::KeptUnsaved { .. }));
                if task.status.has_ended() {
                    task.current.stage = Stage::Done;
                }
            }
            Event::Activity { .. } | Event::Progress { .. } => {}
        }
        Some(())
    }
}

impl TaskState {
    fn new(PlannedTask { id, provider, agent, agent_kind, .. }: PlannedTask) -> Self {
        Self { id, provider, agent, agent_kind, attempt: 1, ..Self::default() }
    }

    /// Whether a workspace may hold work of its that is not saved. Its job may still run there, also if it has failed.
    pub fn has_unsaved_work(&self) -> bool {
        self.current.stage.is_under_way()
    }

    /// How long it has worked, follow-ups included, if it has started.
    pub fn time(&self) -> Option<Duration> {
        self.base.as_ref().map(|_| self.time_until(self.ended_at.unwrap_or_else(now)))
    }

    /// A clock may have been set back, and a journal damaged.
    fn time_until(&self, end: i64) -> Duration {
        let latest = self.started_at.map_or(0, |start| end.saturating_sub(start));
        self.earlier_time.saturating_add(Duration::from_millis(latest.try_into().unwrap_or(0)))
    }

    /// How many of its messages its agent has been given.
    pub(crate) fn given(&self) -> usize {
        let given = if self.current.stage.is_under_way() { self.current.given } else { None };
        given.unwrap_or(self.dealt_with).min(self.messages.len())
    }

    pub(crate) fn has_mail(&self) -> bool {
        self.given() < self.messages.len()
    }

    fn start(&mut self, at: i64, workspace: WorkspaceId, base: ObjectId) {
        // A runner that was killed before it had made the workspace may have started the same attempt.
        let continues = if self.current.stage.is_under_way() { self.current.continues } else { self.base.is_some() };
        if !continues {
            self.base = Some(base.clone());
        }
        self.replace_attempt();
        self.current.stage = Stage::Opening;
        self.current.workspace = Some(workspace.clone());
        self.current.base = Some(base);
        self.current.continues = continues;
        self.workspace = Some(workspace);
        self.status = TaskStatus::Running;
        self.phase = Some(Phase::Create);
        self.started_at = Some(at);
        self.outdated_branch = None;
    }

    fn resume(&mut self) {
        self.current.resume();
        self.status = TaskStatus::Running;
        self.ended_at = None;
        self.clear_error();
    }

    fn end(&mut self, at: i64, outcome: Outcome) {
        // A failure drops the messages that the agent was not given.
        self.dealt_with = if outcome.succeeded() { self.given() } else { self.messages.len() };
        self.current.end(&outcome);
        self.status = outcome.status;
        self.exit_code = outcome.exit_code;
        self.error = outcome.error;
        self.error_kind = outcome.error_kind;
        self.hint = outcome.hint;
        self.ended_at = Some(at);
        self.waiting_until = None;
        self.charged = self.charged.max(outcome.charged);
        // A follow-up whose agent never ran leaves what the agent said before.
        let has_run = outcome.exit_code.is_some()
            || outcome.session.is_some()
            || outcome.cost.is_some()
            || outcome.result.is_some();
        if !has_run {
            return;
        }
        self.result = outcome.result;
        self.cost = outcome.cost;
        self.session = outcome.session;
        self.summary = match (&self.done, &self.result) {
            (Some(done), Some(result)) if self.has_gone_on_since_done => Some(format!("{result}\n\nEarlier: {done}")),
            (Some(done), _) => Some(done.clone()),
            (None, result) => result.clone().or(self.summary.take()),
        };
    }

    /// Makes it pending again.
    fn reopen(&mut self) {
        if let Some(end) = self.ended_at.take() {
            self.earlier_time = self.time_until(end);
        }
        self.replace_attempt();
        self.status = TaskStatus::Pending;
        self.started_at = None;
        self.phase = None;
        self.exit_code = None;
        self.waiting_until = None;
        self.collect_by = None;
        self.clear_error();
    }

    fn clear_error(&mut self) {
        self.error = None;
        self.error_kind = None;
        self.hint = None;
    }

    fn replace_attempt(&mut self) {
        let fresh = Attempt { dealt_with_before: self.dealt_with, ..Attempt::default() };
        let old = std::mem::replace(&mut self.current, fresh);
        if old.workspace.is_some() {
            self.earlier.push(old);
        }
    }

    fn try_again(&mut self, provider: String, continues: bool) {
        self.provider = provider;
        self.workspace = None;
        if !continues {
            self.forget_work();
        }
        self.reopen();
    }

    /// Keeps only what is about the task itself, its time and its cost.
    fn forget_work(&mut self) {
        let old = std::mem::take(self);
        *self = Self {
            attempt: old.attempt + u32::from(old.base.is_some()),
            outdated_branch: old.branch.zip(old.commit).or(old.outdated_branch),
            base: None,
            branch: None,
            commit: None,
            is_follow_up: false,
            dealt_with: 0,
            result: None,
            summary: None,
            findings: Vec::new(),
            done: None,
            session: None,
            files: 0,
            insertions: 0,
            deletions: 0,
            artifacts: Vec::new(),
            committed_secrets: Vec::new(),
            ancestry: Ancestry::default(),
            unfinished: None,
            ..old
        };
    }

    /// A follow-up adds to what was saved before.
    fn add_saved(&mut self, saved: Saved) {
        if saved.commit.is_some() {
            self.branch = saved.branch;
            self.commit = saved.commit;
            self.unfinished = saved.unfinished;
            self.files = saved.files;
            self.insertions = saved.insertions;
            self.deletions = saved.deletions;
            // A follow-up descends from its own base, whatever the work before it did.
            if saved.ancestry != Ancestry::Descends {
                self.ancestry = saved.ancestry;
            }
        }
        for (known, new) in
            [(&mut self.artifacts, saved.artifacts), (&mut self.committed_secrets, saved.committed_secrets)]
        {
            known.extend(new);
            known.sort();
            known.dedup();
        }
    }
}
