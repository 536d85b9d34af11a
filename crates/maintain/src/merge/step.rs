//! Merges one task's work, or says why not.

use sandfan_core::text::one_line;
use sandfan_core::{ObjectId, Result};
use sandfan_git::MergedTree;
use sandfan_plan::TaskSpec;
use sandfan_runner::{TaskState, TaskStatus, lossy};

use crate::integration::Integration;
use crate::merge::report::{MergeStatus, MergedTask};
use crate::merge::{Merger, TRAILER};
use crate::results::{Work, listed};

impl Merger<'_> {
    pub(super) async fn take_in(
        &mut self,
        task: &TaskSpec,
        known: &TaskState,
        work: Option<Work>,
        result: &mut MergedTask,
    ) -> Result<()> {
        let Some(Work { branch, commit: theirs }) = work else {
            let (status, reason) = match (known.status, &known.branch) {
                (TaskStatus::Succeeded, None) if known.artifacts.is_empty() => {
                    (MergeStatus::Merged, "it changed nothing")
                }
                (TaskStatus::Succeeded, None) => (MergeStatus::Merged, "all its work is in its artifacts"),
                (_, None) => (MergeStatus::Skipped, "it has no branch"),
                (_, Some(_)) => (MergeStatus::Skipped, "its branch has been deleted"),
            };
            result.leave_out(status, reason.into());
            return Ok(());
        };
        result.branch = branch;
        if !self.is_acceptable(known, &theirs, result).await? {
            return Ok(());
        }
        if !self.integration.holds(&theirs).await? {
            let Some(next) = self.merged_with(task, known, &theirs, result).await? else { return Ok(()) };
            self.integration = next;
        }
        result.status = MergeStatus::Merged;
        if let Some(note) = self.results.about_resets(known, &theirs).await? {
            result.add_reason(note);
        }
        Ok(())
    }

    /// Asks all that can be asked of a branch before it is merged.
    async fn is_acceptable(&self, known: &TaskState, theirs: &ObjectId, result: &mut MergedTask) -> Result<bool> {
        let (repo, integration) = (self.results.repo(), &self.integration);
        if repo.fork_point(&integration.lineage, theirs).await?.is_none() {
            result.leave_out(
                MergeStatus::Rejected,
                "it shares no history with the rest, so take its files by hand".into(),
            );
            return Ok(false);
        }
        let is_in = integration.holds(theirs).await?;
        let has_dropped_work = match &known.commit {
            Some(saved) if integration.holds(saved).await.unwrap_or(false) => {
                !repo.is_ancestor(saved, theirs).await? && !repo.is_ancestor(saved, &self.results.head).await?
            }
            _ => false,
        };
        let objection = if self.merge.force {
            None
        } else if has_dropped_work {
            Some("an earlier merge brought in commits that its branch no longer has".into())
        } else if is_in {
            None
        } else {
            self.results.objection(known, theirs, &integration.lineage).await?
        };
        let Some(why) = objection else { return Ok(true) };
        result.object(why);
        Ok(false)
    }

    /// The next state of the integration branch, if the merge is clean or resolved, and passes.
    async fn merged_with(
        &mut self,
        task: &TaskSpec,
        known: &TaskState,
        theirs: &ObjectId,
        result: &mut MergedTask,
    ) -> Result<Option<Integration>> {
        let (results, repo) = (self.results, self.results.repo());
        let MergedTree { tree: mut content, conflicts, .. } =
            repo.merge_trees(&self.integration.lineage, theirs).await?;
        if !conflicts.is_empty() {
            result.files = conflicts.iter().map(lossy).collect();
            self.explain_conflict(result).await?;
            match self.tests.resolve(task, known, [&self.integration.lineage, theirs], &content, result).await? {
                Some(resolved) => content = resolved,
                None => return Ok(None),
            }
        }

        let in_the_way = repo.in_the_way(&self.integration.tip, &content).await?;
        if !in_the_way.ignored.is_empty() && !self.merge.force {
            let files = listed(in_the_way.ignored);
            result.object(format!(
                "git would replace {files} in your checkout without asking, since it is ignored: move that away"
            ));
            return Ok(None);
        }
        let squash = self.merge.squash || self.integration.only_squashes();
        let subject = if squash {
            results.plan.settings.public_subject(task)
        } else {
            format!("Merge {}", result.branch.as_deref().unwrap_or(&task.id))
        };
        let message = format!("{subject}\n\n{TRAILER}: {}/{}", results.state().run, task.id);
        let next = self.integration.with(theirs, &content, &message, squash).await?;

        if !self.tests.pass(known, &next.tip, result).await? {
            return Ok(None);
        }
        for other in
            results.state().tasks.iter().filter(|other| other.id != task.id && self.guarded.contains(other.id.as_str()))
        {
            let is_in = other.commit.is_none() || self.holds(&next, other).await?;
            if is_in && !self.tests.pass(other, &next.tip, result).await? {
                return Ok(None);
            }
        }
        if !in_the_way.untracked.is_empty() {
            result.add_reason(format!(
                "git will not take it until you move your untracked {}",
                listed(in_the_way.untracked)
            ));
        }
        Ok(Some(next))
    }

    async fn explain_conflict(&self, result: &mut MergedTask) -> Result<()> {
        // Git moves a file that is in a folder's way to `NAME~COMMIT`.
        let names = Vec::from_iter(
            result
                .files
                .iter()
                .flat_map(|file| [file.as_str(), file.rsplit_once('~').map_or(file.as_str(), |(name, _)| name)]),
        );
        for other in &self.results.state().tasks {
            let Some((base, commit)) = other.base.as_ref().zip(other.commit.as_ref()) else { continue };
            if other.id != result.id && self.integration.holds(commit).await.unwrap_or(false) {
                let changes = self.results.repo().changes(base, commit).await?;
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
        result.leave_out(MergeStatus::Conflict, reason);
        Ok(())
    }
}
