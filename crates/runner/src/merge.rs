//! Merges a run's branches, one at a time, onto an integration branch. No checkout is involved.

mod errand;
pub(crate) mod integration;
pub(crate) mod pull_request;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use sandfan_core::text::{one_line, suggest};
use sandfan_core::{Cancel, Error, ErrorKind, ObjectId, Result};
use sandfan_git::MergedTree;
use serde::Serialize;

use crate::merge::integration::Integration;
use crate::store::event::lossy;
use crate::{Plan, RunState, Runner, StoredPlan, StoredRun, Task, TaskState, TaskStatus};

type Listener = dyn Fn(&str, &str) + Send + Sync;

pub(crate) fn usual_branch(run: &str) -> String {
    format!("sandfan/{run}")
}

/// What [`Runner::merge`] is to do. By default it merges every task that succeeded, by merge commits, untested.
#[derive(Clone)]
#[must_use]
pub struct Merge {
    tasks: Vec<String>,
    into: Option<String>,
    /// An empty line stands for each task's own.
    verify: Option<String>,
    resolver: Option<String>,
    provider: Option<String>,
    squash: bool,
    force: bool,
    cancel: Cancel,
    progress: Arc<Listener>,
}

/// What became of a [`Merge`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct MergeReport {
    /// The integration branch.
    pub into: String,
    /// Its tip.
    pub commit: ObjectId,
    /// Whether `HEAD` can be fast-forwarded to it.
    pub fast_forwards: bool,
    /// The tasks, in the order in which they were tried.
    pub tasks: Vec<MergedTask>,
}

/// One task of a [`MergeReport`].
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct MergedTask {
    /// Its id.
    pub id: String,
    /// Whether its work is in.
    pub status: MergeStatus,
    /// Its branch.
    pub branch: Option<String>,
    /// The files that conflict, or that did until they were resolved.
    pub files: Vec<String>,
    /// The tasks that changed those files before it.
    pub conflicts_with: Vec<String>,
    /// Why it is left out, or how it was resolved.
    pub reason: Option<String>,
    /// The `RUN/ID` whose logs are those of its test or its resolution.
    pub logs: Option<String>,
}

/// Whether a task's work is on the integration branch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum MergeStatus {
    /// It is.
    Merged,
    /// It conflicts with what is there.
    Conflict,
    /// It failed the test, or holds an included file.
    Rejected,
    /// It was not tried, or not to the end: a task in its `after` is left out, or it could not be tested.
    #[default]
    Skipped,
}

impl fmt::Display for MergeStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl Default for Merge {
    fn default() -> Self {
        let (tasks, into, verify, resolver, provider, cancel) = Default::default();
        Self {
            tasks,
            into,
            verify,
            resolver,
            provider,
            squash: false,
            force: false,
            cancel,
            progress: Arc::new(|_, _| {}),
        }
    }
}

impl Merge {
    /// Adds a task, or a matrix, to merge, whatever its outcome. Others are then left out.
    pub fn task(mut self, id: impl Into<String>) -> Self {
        self.tasks.push(id.into());
        self
    }

    /// Names the integration branch, which must not be checked out. It is `sandfan/RUN` by default.
    pub fn into_branch(mut self, name: impl Into<String>) -> Self {
        self.into = Some(name.into());
        self
    }

    /// Tests each merge with this shell line, in a workspace like its task's, and drops one that fails.
    /// An empty line stands for the task's own `verify`.
    pub fn verify(mut self, line: impl Into<String>) -> Self {
        self.verify = Some(line.into());
        self
    }

    /// Hands each conflict to this agent. Its result is tested, by the task's own `verify` if there is no other.
    pub fn resolve(mut self, agent: impl Into<String>) -> Self {
        self.resolver = Some(agent.into());
        self
    }

    /// Tests and resolves on this provider, and not on each task's own.
    pub fn provider(mut self, name: impl Into<String>) -> Self {
        self.provider = Some(name.into());
        self
    }

    /// Sets whether each task becomes one ordinary commit.
    pub fn squash(mut self, on: bool) -> Self {
        self.squash = on;
        self
    }

    /// Sets whether a branch that holds an included file is merged all the same.
    pub fn force(mut self, on: bool) -> Self {
        self.force = on;
        self
    }

    /// Lets `cancel` end the merge early, with [`ErrorKind::Cancelled`]. What was merged stays.
    pub fn cancel_with(mut self, cancel: Cancel) -> Self {
        self.cancel = cancel;
        self
    }

    /// Calls `listener` with a task's id and what is being done with it. It must not block.
    pub fn on_progress(mut self, listener: impl Fn(&str, &str) + Send + Sync + 'static) -> Self {
        self.progress = Arc::new(listener);
        self
    }
}

impl fmt::Debug for Merge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Merge").field("tasks", &self.tasks).field("into", &self.into).finish_non_exhaustive()
    }
}

impl Plan {
    /// The tasks that `names` stand for, or else all that succeeded and have a branch, each after those that it waits for.
    pub(crate) fn choose<'a>(
        &'a self,
        state: &'a RunState,
        names: &[String],
    ) -> Result<Vec<(&'a Task, &'a TaskState)>> {
        let is_named = |task: &Task, name: &String| task.id == *name || task.group.as_ref() == Some(name);
        if let Some(name) = names.iter().find(|name| !self.tasks.iter().any(|task| is_named(task, name))) {
            let hint = suggest(name, self.tasks.iter().map(|task| task.id.as_str()));
            return Err(Error::invalid(format!("the run {} has no task `{}`; {hint}", state.run, one_line(name, 70))));
        }
        let mut chosen = self.in_order(state);
        chosen.retain(|(task, known)| match names {
            [] => known.status == TaskStatus::Succeeded && known.branch.is_some(),
            _ => names.iter().any(|name| is_named(task, name)),
        });
        Ok(chosen)
    }
}

impl TaskState {
    pub(crate) fn about_secrets(&self) -> Option<String> {
        let files = Some(self.committed_secrets.join(", ")).filter(|files| !files.is_empty())?;
        Some(format!("a commit on it holds the included file {files}, which may be a secret (--force goes ahead)"))
    }
}

struct Merger<'a> {
    runner: Runner,
    merge: &'a Merge,
    state: &'a RunState,
    integration: Integration,
}

impl Runner {
    /// Whether a later run has taken the name of a branch of `own`, after it was deleted.
    pub(crate) async fn is_anothers(
        &self,
        own: &RunState,
        branch: &str,
        tip: &ObjectId,
        saved: &ObjectId,
    ) -> Result<bool> {
        if self.repo.is_ancestor(saved, tip).await.unwrap_or(false) {
            return Ok(false);
        }
        let mut later = crate::Runs::new(&self.repo).list()?.into_iter().take_while(|run| run.id() > own.run.as_str());
        let has_it = |state: RunState| state.tasks.iter().any(|task| task.branch.as_deref() == Some(branch));
        Ok(later.any(|run| run.state().is_ok_and(has_it)))
    }

    /// Merges the branches of `run`. `plan` is [the run's](StoredRun::plan). The integration branch moves
    /// only to a commit that has passed, so this is safe to interrupt and to repeat.
    pub async fn merge(&self, run: &StoredRun, plan: StoredPlan, merge: &Merge) -> Result<MergeReport> {
        let (state, repo, runner) = (run.state()?, &self.repo, self.for_plan(&plan));
        let (base_is_loose, plan) = (plan.base_is_loose, plan.into_plan());
        let chosen = plan.choose(&state, &merge.tasks)?;
        let into = merge.into.clone().unwrap_or_else(|| usual_branch(run.id()));
        let mut tip = repo.branch_tip(&into).await?;
        if repo.is_checked_out(&into).await? {
            let fix = "name another with --into, and fast-forward to that";
            return Err(Error::invalid(format!("{into} is checked out, and sandfan never changes a checkout: {fix}")));
        }
        let base = state.base.as_ref().ok_or_else(|| Error::new(ErrorKind::Corrupt, "the run has no base"))?;
        let head = repo.resolve("HEAD").await?;
        // From `HEAD`, the result can be fast-forwarded to. A run that started elsewhere would bring that along.
        let start = if base_is_loose || repo.is_ancestor(base, &head).await? { &head } else { base };
        let start = match &tip {
            Some(tip) if merge.into.is_some() => tip.clone(),
            Some(tip) => repo.merge(tip, start, "Merge what has been committed since").await.unwrap_or(tip.clone()),
            None => start.clone(),
        };
        let mut merger =
            Merger { runner, merge, state: &state, integration: Integration::at(repo, base, start).await? };
        merger.get_ready(&chosen).await?;
        // What `HEAD` has gained since an earlier merge may not go with the branches that are in.
        if let Some((earlier, (task, known))) = tip.as_ref().zip(chosen.first())
            && ![earlier, &head].contains(&&merger.integration.tip)
            && !merger.verify(task, known, &merger.integration.tip, &mut MergedTask::default()).await?
        {
            (merge.progress)("HEAD", "left out, since its new commits fail with what is merged");
            merger.integration = Integration::at(repo, base, earlier.clone()).await?;
        }

        let (mut tasks, mut blockers) = (Vec::new(), HashMap::<&str, &str>::new());
        let mut advance = async |to: &ObjectId| {
            if tip.as_ref() != Some(to) {
                let moved = repo.set_branch(&into, tip.as_ref(), to).await;
                moved.map_err(|error| {
                    Error::other(format!("cannot write the branch {into} (--into names another)")).with_source(error)
                })?;
            }
            tip = Some(to.clone());
            Ok::<_, Error>(())
        };
        advance(&merger.integration.tip).await?;
        for (task, known) in plan.in_order(&state) {
            // Its branch holds the work of all that it came after, also through tasks with no branch.
            let blocker = task.after.iter().find_map(|id| blockers.get(id.as_str()).copied());
            blockers.extend(blocker.map(|blocker| (task.id.as_str(), blocker)));
            if !chosen.iter().any(|(one, _)| one.id == task.id) {
                continue;
            }
            let mut result = MergedTask { id: task.id.clone(), branch: known.branch.clone(), ..MergedTask::default() };
            match blocker {
                _ if merge.cancel.is_cancelled() => return Err(errand::interrupted()),
                Some(blocker) => result.reason = Some(format!("it comes after `{blocker}`, which is left out")),
                None => merger.take_in(task, known, &mut result).await?,
            }
            advance(&merger.integration.tip).await?;
            (merge.progress)(&task.id, &result.status.to_string());
            if result.status != MergeStatus::Merged {
                blockers.entry(&task.id).or_insert(&task.id);
            }
            tasks.push(result);
        }
        let commit = merger.integration.tip;
        Ok(MergeReport { fast_forwards: repo.is_ancestor(&head, &commit).await?, into, commit, tasks })
    }
}

impl Merger<'_> {
    /// The task's branch, with what the user has added to it.
    async fn work_of(&self, known: &TaskState) -> Result<Option<ObjectId>> {
        let Some((branch, saved)) = known.branch.as_ref().zip(known.commit.as_ref()) else { return Ok(None) };
        let repo = &self.runner.repo;
        Ok(match repo.branch_tip(branch).await? {
            Some(tip) if !self.runner.is_anothers(self.state, branch, &tip, saved).await? => Some(tip),
            _ => repo.resolve(saved.as_str()).await.ok(),
        })
    }

    async fn take_in(&mut self, task: &Task, known: &TaskState, result: &mut MergedTask) -> Result<()> {
        let (repo, integration) = (&self.runner.repo, &self.integration);
        let Some(theirs) = self.work_of(known).await? else {
            (result.status, result.reason) = match (known.status, &known.branch) {
                (TaskStatus::Succeeded, None) => (MergeStatus::Merged, Some("it changed nothing".into())),
                (_, None) => (MergeStatus::Skipped, Some("it has no branch".into())),
                (_, Some(_)) => (MergeStatus::Skipped, Some("its branch has been deleted".into())),
            };
            return Ok(());
        };
        if integration.holds(&theirs).await? {
            result.status = MergeStatus::Merged;
            return Ok(());
        } else if let Some(secrets) = known.about_secrets().filter(|_| !self.merge.force) {
            (result.status, result.reason) = (MergeStatus::Rejected, Some(secrets));
            return Ok(());
        }
        let subject = match self.merge.squash {
            true => self.runner.public_subject(task),
            false => format!("Merge {}", known.branch.as_deref().unwrap_or(&task.id)),
        };
        let message = format!("{subject}\n\nSandfan-Task: {}/{}", self.state.run, task.id);
        let MergedTree { tree, conflicts, .. } = repo.merge_trees(&integration.lineage, &theirs).await?;
        let next = if conflicts.is_empty() {
            let next = integration.with(&theirs, &tree, &message, self.merge.squash).await?;
            self.verify(task, known, &next.tip, result).await?.then_some(next)
        } else {
            result.files = conflicts.iter().map(lossy).collect();
            self.explain_conflict(result).await?;
            match self.resolve(task, known, &theirs, &tree, result).await? {
                Some(resolved) => Some(integration.with(&theirs, &resolved, &message, self.merge.squash).await?),
                None => None,
            }
        };
        if let Some(next) = next {
            (self.integration, result.status) = (next, MergeStatus::Merged);
        }
        Ok(())
    }

    async fn explain_conflict(&self, result: &mut MergedTask) -> Result<()> {
        // Git moves a file that is in a folder's way to `NAME~COMMIT`.
        let names = Vec::from_iter(
            result
                .files
                .iter()
                .flat_map(|file| [file.as_str(), file.rsplit_once('~').map_or(file.as_str(), |(name, _)| name)]),
        );
        for other in &self.state.tasks {
            let Some((base, commit)) = other.base.as_ref().zip(other.commit.as_ref()) else { continue };
            if other.id != result.id && self.integration.holds(commit).await.unwrap_or(false) {
                let changes = self.runner.repo.changes(base, commit).await?;
                if changes.iter().any(|change| names.iter().any(|name| change.path.starts_with(name))) {
                    result.conflicts_with.push(other.id.clone());
                }
            }
        }
        let others = match result.conflicts_with.join("`, `") {
            none if none.is_empty() => "commits that are not a task's".into(),
            tasks => format!("`{tasks}`"),
        };
        let reason = format!("it conflicts with {others} in {}", one_line(result.files.join(", "), 1000));
        (result.status, result.reason) = (MergeStatus::Conflict, Some(reason));
        Ok(())
    }
}
