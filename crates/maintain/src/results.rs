//! A run's results as they are now: each task's branch, and what speaks against taking it.

use itertools::Itertools;
use sandfan_core::text::{one_line, suggest};
use sandfan_core::{Ancestry, Error, ErrorKind, GitRef, ObjectId, Result};
use sandfan_git::Repo;
use sandfan_plan::{RunPlan, Settings, StoredPlan, TaskSpec, in_order};
use sandfan_runner::{RunState, Runs, StoredRun, TaskState, TaskStatus, lossy};
use sandfan_workspaces::RunFiles;

use crate::integration::Integration;

pub(crate) struct Results {
    pub(crate) run: StoredRun,
    pub(crate) plan: RunPlan,
    pub(crate) state: RunState,
    pub(crate) base: ObjectId,
    pub(crate) head: ObjectId,
}

/// One task: what was asked of it, and how that went.
#[derive(Clone, Copy)]
pub(crate) struct RunTask<'a> {
    pub(crate) spec: &'a TaskSpec,
    pub(crate) state: &'a TaskState,
}

/// A task's work.
#[derive(Clone)]
pub(crate) struct Work {
    pub(crate) branch: Option<String>,
    pub(crate) commit: ObjectId,
}

pub(crate) fn listed(paths: impl IntoIterator<Item = impl AsRef<std::path::Path>>) -> String {
    one_line(paths.into_iter().map(lossy).join(", "), 500)
}

impl Results {
    pub(crate) async fn read(settings: &Settings, run: &StoredRun, stored: &StoredPlan) -> Result<Self> {
        let state = run.state()?;
        let base = state.base.clone().ok_or_else(|| Error::new(ErrorKind::Corrupt, "the run has no base"))?;
        let plan = RunPlan::load(settings, stored)?;
        Ok(Self { run: run.clone(), plan, state, base, head: settings.repo.resolve("HEAD").await? })
    }

    pub(crate) fn repo(&self) -> &Repo {
        &self.plan.settings.repo
    }

    pub(crate) fn files(&self) -> RunFiles<'_> {
        RunFiles { stored: &self.run, plan: &self.plan }
    }

    /// The user's branches and tags when the run began.
    pub(crate) fn refs(&self) -> &[GitRef] {
        self.plan.refs.as_deref().unwrap_or_default()
    }

    /// Every task, after those that it waits for.
    pub(crate) fn tasks(&self) -> Vec<RunTask<'_>> {
        let pairs = in_order(&self.plan.tasks, &self.state.tasks);
        pairs.into_iter().map(|(spec, state)| RunTask { spec, state }).collect()
    }

    /// The tasks that `names` stand for, or else all that succeeded and may have work.
    pub(crate) fn choose(&self, names: &[String]) -> Result<Vec<RunTask<'_>>> {
        let specs = &self.plan.tasks;
        let is_named = |spec: &TaskSpec, name: &String| spec.id == *name || spec.group.as_ref() == Some(name);
        if let Some(name) = names.iter().find(|name| !specs.iter().any(|spec| is_named(spec, name))) {
            let hint = suggest(name, specs.iter().map(|spec| spec.id.as_str()));
            let message = format!("the run {} has no task `{}`; {hint}", self.run.id(), one_line(name, 70));
            return Err(Error::invalid(message));
        }
        let mut chosen = self.tasks();
        chosen.retain(|RunTask { spec, state }| match names {
            [] => state.status == TaskStatus::Succeeded && (state.branch.is_some() || state.workspace.is_some()),
            _ => names.iter().any(|name| is_named(spec, name)),
        });
        Ok(chosen)
    }

    /// Where a new integration branch starts. From `HEAD`, the result can be fast-forwarded to. A run that
    /// started on another branch would bring that along, so it stays there.
    pub(crate) async fn start(&self) -> Result<Integration> {
        let repo = self.repo();
        if self.plan.base_is_loose || repo.is_ancestor(&self.base, &self.head).await? {
            Integration::at(repo, &self.base, self.head.clone()).await
        } else if self.base_was_replaced().await? {
            Integration::at(repo, &self.base, self.head.clone()).await?.in_place_of(&self.base).await
        } else {
            Integration::at(repo, &self.base, self.base.clone()).await
        }
    }

    /// Whether the user has amended, rebased or dropped the base on the branch that is checked out.
    async fn base_was_replaced(&self) -> Result<bool> {
        let was_at_base = self.refs().iter().filter(|one| one.commit == self.base);
        for branch in was_at_base.filter_map(|one| one.name.strip_prefix("refs/heads/")) {
            if self.repo().branch_tip(branch).await.is_ok_and(|tip| tip.as_ref() == Some(&self.head)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether a later run has taken the name of a task's branch, after it was deleted.
    async fn is_anothers(&self, branch: &str, tip: &ObjectId, saved: &ObjectId) -> Result<bool> {
        if self.repo().is_ancestor(saved, tip).await.unwrap_or(false) {
            return Ok(false);
        }
        let mut later = Runs::new(self.repo()).list()?.into_iter().take_while(|run| run.id() > self.run.id());
        let has_it = |state: RunState| state.tasks.iter().any(|task| task.branch.as_deref() == Some(branch));
        Ok(later.any(|run| run.state().is_ok_and(has_it)))
    }

    /// The task's branch, with what the user has added to it.
    pub(crate) async fn on_branch(&self, task: &TaskState) -> Result<Option<Work>> {
        let Some((branch, saved)) = task.branch.as_ref().zip(task.commit.as_ref()) else { return Ok(None) };
        let commit = match self.repo().branch_tip(branch).await? {
            Some(tip) if !self.is_anothers(branch, &tip, saved).await? => Some(tip),
            _ => self.repo().resolve(saved.as_str()).await.ok(),
        };
        Ok(commit.map(|commit| Work { branch: Some(branch.clone()), commit }))
    }

    /// The task's work. What has been done by hand in a workspace that was kept is saved first.
    pub(crate) async fn work_of(&self, task: &TaskState) -> Result<Option<Work>> {
        let unread = |error: Error| {
            Error::new(error.kind(), "its kept workspace may hold edits, and cannot be read").with_source(error)
        };
        if task.status.has_ended()
            && let saved = self.files().save_edits(&self.state, task).await.map_err(unread)?
            && let Some(commit) = saved.commit
        {
            return Ok(Some(Work { branch: saved.branch, commit }));
        }
        self.on_branch(task).await
    }

    /// Says where `commit` brings in a secret that `onto` lacks, if it does.
    pub(crate) async fn about_secrets(
        &self,
        task: &TaskState,
        commit: &ObjectId,
        onto: &ObjectId,
    ) -> Result<Option<String>> {
        let mut places = self.plan.settings.secrets.in_history(self.repo(), onto, commit).await?;
        // The user may have rewritten the branch to take them out.
        if let Some(saved) = &task.commit
            && self.repo().is_ancestor(saved, commit).await.unwrap_or(false)
        {
            places.extend(task.committed_secrets.iter().cloned());
        }
        let problem = format!("a commit on it holds a secret or an included file ({})", listed(&places));
        Ok((!places.is_empty()).then_some(problem))
    }

    /// A task may have meant a reset to undo commits. As with plain git, merging it does not, so the user is told.
    pub(crate) async fn about_resets(&self, task: &TaskState, commit: &ObjectId) -> Result<Option<String>> {
        if task.ancestry != Ancestry::Rewritten {
            return Ok(None);
        }
        let merged = self.repo().merge_trees(task.base.as_ref().unwrap_or(&self.base), commit).await?;
        let kept = self.repo().changes(commit, &merged.tree).await?;
        let files = listed(kept.iter().map(|change| &change.path));
        let note = format!("it amended, reset or rebased commits of yours, and their changes to {files} stay");
        Ok((!kept.is_empty() && merged.conflicts.is_empty()).then_some(note))
    }
}
