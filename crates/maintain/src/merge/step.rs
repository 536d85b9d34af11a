//! Merges one task's work, or says why not.

use sandfan_core::text::one_line;
use sandfan_core::{ObjectId, Result};
use sandfan_runner::{TaskState, lossy};

use crate::merge::report::{MergeStatus, MergedTask};
use crate::merge::{Merger, TRAILER};
use crate::results::{RunTask, Work, listed};

impl Merger<'_> {
    /// Takes the task's work into the integration if it may, and says in `result` how that went.
    pub(super) async fn take_in(&mut self, task: RunTask<'_>, work: Work, result: &mut MergedTask) -> Result<()> {
        result.branch = work.branch;
        let theirs = &work.commit;
        if self.results.repo().fork_point(&self.integration.lineage, theirs).await?.is_none() {
            result.conclude(MergeStatus::Rejected, "it shares no history with the rest, so take its files by hand");
        } else if !self.merge.force
            && let Some(reason) = self.objection(task.state, theirs).await?
        {
            result.needs_force(reason);
        } else if self.integration.holds(theirs).await? || self.try_merge(task, theirs, result).await? {
            result.status = MergeStatus::Merged;
            if let Some(note) = self.results.about_resets(task.state, theirs).await? {
                result.add_reason(note);
            }
        }
        Ok(())
    }

    /// Why `theirs` is not merged unless that is forced.
    async fn objection(&self, task: &TaskState, theirs: &ObjectId) -> Result<Option<String>> {
        let Self { results, integration, .. } = self;
        let repo = results.repo();
        if let Some(saved) = &task.commit
            && integration.holds(saved).await.unwrap_or(false)
            && !repo.is_ancestor(saved, theirs).await?
            && !repo.is_ancestor(saved, &results.head).await?
        {
            return Ok(Some("an earlier merge brought in commits that its branch no longer has".into()));
        } else if integration.holds(theirs).await? {
            return Ok(None);
        } else if let Some(secrets) = results.about_secrets(task, theirs, &integration.lineage).await? {
            return Ok(Some(secrets));
        }
        if let Some(unfinished) = task.unfinished
            && task.commit.as_ref() == Some(theirs)
        {
            return Ok(Some(unfinished.to_string()));
        }
        let undone = repo.undone_files(task.base.as_ref().unwrap_or(&results.base), theirs, results.refs()).await?;
        let problem = format!("it has commits of yours in its history without their changes to {}", listed(&undone));
        Ok((!undone.is_empty()).then_some(problem))
    }

    /// Moves the integration on if the merge is clean or resolved, and passes. Returns whether it did.
    async fn try_merge(&mut self, task: RunTask<'_>, theirs: &ObjectId, result: &mut MergedTask) -> Result<bool> {
        let results = self.results;
        let repo = results.repo();
        let id = &task.spec.id;
        let ours = &self.integration.lineage;
        let merged = repo.merge_trees(ours, theirs).await?;
        let mut content = merged.tree;
        if !merged.conflicts.is_empty() {
            result.files = merged.conflicts.iter().map(lossy).collect();
            self.explain_conflict(result).await?;
            match self.tests.resolve(task, [ours, theirs], &content, result).await? {
                Some(resolved) => content = resolved,
                None => return Ok(false),
            }
        }

        let in_the_way = repo.in_the_way(&self.integration.tip, &content).await?;
        if !in_the_way.ignored.is_empty() && !self.merge.force {
            let problem = format!("git would replace {} in your checkout without asking", listed(in_the_way.ignored));
            result.needs_force(format!("{problem}, since it is ignored: move that away"));
            return Ok(false);
        }
        let squash = self.merge.squash || self.integration.only_squashes;
        let subject = if squash {
            results.plan.settings.public_subject(task.spec)
        } else {
            format!("Merge {}", result.branch.as_ref().unwrap_or(id))
        };
        let message = format!("{subject}\n\n{TRAILER}: {}/{id}", results.run.id());
        let next = self.integration.merged(theirs, &content, &message, squash).await?;

        if !self.tests.pass(task.state, &next.tip, result).await? {
            return Ok(false);
        }
        for other in results.state.tasks.iter().filter(|other| other.id != *id && self.retested.contains(&other.id)) {
            let is_in = other.commit.is_none() || self.holds(&next, other).await?;
            if is_in && !self.tests.pass(other, &next.tip, result).await? {
                return Ok(false);
            }
        }
        if !in_the_way.untracked.is_empty() {
            let files = listed(in_the_way.untracked);
            result.add_reason(format!("git will not take it until you move your untracked {files}"));
        }
        self.integration = next;
        Ok(true)
    }

    /// Finds the merged tasks that changed the files which conflict.
    async fn explain_conflict(&self, result: &mut MergedTask) -> Result<()> {
        // Git moves a file that is in a folder's way to `NAME~COMMIT`.
        let moved = result.files.iter().filter_map(|file| Some(file.rsplit_once('~')?.0));
        let names = Vec::from_iter(result.files.iter().map(String::as_str).chain(moved));
        for other in &self.results.state.tasks {
            let Some((base, commit)) = other.base.as_ref().zip(other.commit.as_ref()) else { continue };
            if other.id != result.id && self.integration.holds(commit).await.unwrap_or(false) {
                let changes = self.results.repo().changes(base, commit).await?;
                if changes.iter().any(|change| names.iter().any(|name| change.path.starts_with(name))) {
                    result.conflicts_with.push(other.id.clone());
                }
            }
        }
        let others = match &result.conflicts_with[..] {
            [] => "commits that are not a task's".into(),
            tasks => format!("`{}`", tasks.join("`, `")),
        };
        let files = one_line(result.files.join(", "), 1000);
        result.conclude(MergeStatus::Conflict, format!("it conflicts with {others} in {files}"));
        Ok(())
    }
}
