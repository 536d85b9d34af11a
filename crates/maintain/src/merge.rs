//! Merges a run's branches, one at a time, onto an integration branch. No checkout is involved.

mod merge_runs;
pub(crate) mod options;
pub(crate) mod report;
mod step;

use std::collections::{HashMap, HashSet};

use sandfan_core::{Error, Hint, ObjectId, Result};
use sandfan_plan::{Settings, StoredPlan};
use sandfan_runner::{StoredRun, TaskState, TaskStatus};

use crate::integration::{Integration, usual_branch};
use crate::merge::merge_runs::Tests;
use crate::merge::options::Merge;
use crate::merge::report::{MergeReport, MergeStatus, MergedTask};
use crate::results::{Results, RunTask, Work};

/// The trailer that names the run, and the task, of a commit that sandfan made.
const TRAILER: &str = "Sandfan-Task";

struct Merger<'a> {
    results: &'a Results,
    merge: &'a Merge,
    tests: Tests<'a>,
    /// The integration branch.
    into: String,
    /// Where that is in the repository.
    tip: Option<ObjectId>,
    /// What is merged so far.
    integration: Integration,
    /// The tasks to merge, each with its work or the reason why that cannot be read.
    wanted: HashMap<&'a str, Result<Option<Work>>>,
    /// The tasks whose `verify` has failed on a final tree. Each later merge must pass it too.
    retested: HashSet<&'a String>,
}

/// Merges the branches of `run`. It is safe to interrupt and to repeat.
pub async fn merge(settings: &Settings, run: &StoredRun, plan: &StoredPlan, merge: &Merge) -> Result<MergeReport> {
    let repo = &settings.repo;
    let results = Results::read(settings, run, plan).await?;
    let chosen = results.choose(&merge.tasks)?;
    let into = merge.into.clone().unwrap_or_else(|| usual_branch(run.id()));
    let tip = repo.branch_tip(&into).await?;
    if repo.is_checked_out(&into).await? {
        let problem = format!("{into} is checked out, and sandfan never changes a checkout");
        return Err(Error::invalid(problem).with_hint(Hint::ChooseBranch));
    }
    let tests = Tests::get_ready(&results, merge, &chosen).await?;

    let mut wanted = HashMap::new();
    for RunTask { state, .. } in chosen {
        let work = results.work_of(state).await;
        if !merge.tasks.is_empty() || state.branch.is_some() || !matches!(work, Ok(None)) {
            wanted.insert(state.id.as_str(), work);
        }
    }
    let start = results.start().await?;
    let integration = start.clone();
    let retested = HashSet::new();
    let mut merger = Merger { results: &results, merge, tests, into, tip, integration, wanted, retested };
    let tasks = merger.merge_all(start).await?;
    let commit = merger.integration.tip;
    Ok(MergeReport { fast_forwards: repo.is_ancestor(&results.head, &commit).await?, into: merger.into, commit, tasks })
}

impl<'a> Merger<'a> {
    /// Each merge is tested by its own task's `verify`, and the final tree by every task's. If that fails, the
    /// merges are made again with that `verify` as a test of each, which finds the one to leave out.
    async fn merge_all(&mut self, start: Integration) -> Result<Vec<MergedTask>> {
        let (mut from, mut may_start_over) = self.go_on_from(&start).await?;
        loop {
            self.integration = from.clone();
            let mut tasks = self.take_in_wanted(&start).await?;
            let failed = self.test_final_tree(&mut tasks).await?;
            let mut was_in_before = false;
            for task in &failed {
                was_in_before |= self.holds(&from, task).await?;
            }
            let has_new_failure = failed.iter().any(|task| !self.retested.contains(&task.id));
            self.retested.extend(failed.iter().map(|task| &task.id));
            if was_in_before && may_start_over {
                may_start_over = false;
                from = start.clone();
            } else if !has_new_failure {
                return Ok(tasks);
            }
        }
    }

    /// Where to go on from, and whether the branch may be made afresh from `start`. It may if it is
    /// sandfan's own, and holds nothing but this run's merges.
    async fn go_on_from(&mut self, start: &Integration) -> Result<(Integration, bool)> {
        let results = self.results;
        let repo = results.repo();
        let Some(tip) = self.tip.clone() else { return Ok((start.clone(), false)) };
        let mut earlier = Integration::at(repo, &results.base, tip.clone()).await?;
        if start.only_squashes && !repo.is_ancestor(&results.base, &tip).await? {
            earlier = earlier.in_place_of(&results.base).await?;
        }
        // What an earlier call merged is part of the result, so it is listed and tested too.
        let mut holds_dropped_work = false;
        for task in &results.state.tasks {
            if self.adds(&earlier, start, task).await? {
                let work = results.on_branch(task).await?;
                if let Some((work, saved)) = work.as_ref().zip(task.commit.as_ref()) {
                    holds_dropped_work |= !repo.is_ancestor(saved, &work.commit).await? && earlier.holds(saved).await?;
                }
                self.wanted.entry(&task.id).or_insert(Ok(work));
            }
        }
        if self.merge.into.is_some() {
            return Ok((earlier, false));
        }

        let (root, is_only_ours) = self.root_of(&tip).await?;
        if is_only_ours && (holds_dropped_work || !repo.is_ancestor(&root, &start.tip).await?) {
            return Ok((start.clone(), false));
        }
        let message = format!("Merge what has been committed since\n\n{TRAILER}: {}/HEAD", results.run.id());
        let newer = repo.merge(&tip, &start.tip, &message).await.unwrap_or(tip.clone());
        // What `HEAD` has gained since may not go with the branches that are in.
        if newer != tip && newer != start.tip {
            for task in results.state.tasks.iter().filter(|task| self.wanted.contains_key(task.id.as_str())) {
                let is_in = self.holds(&earlier, task).await?;
                if is_in && !self.tests.pass(task, &newer, &mut MergedTask::default()).await? {
                    (self.merge.progress)("HEAD", "left out, since its new commits fail with what is merged");
                    return Ok((earlier, is_only_ours));
                }
            }
        }
        let mut from = Integration::at(repo, &results.base, newer).await?;
        if earlier.only_squashes {
            from = from.in_place_of(&results.base).await?;
        }
        Ok((from, is_only_ours))
    }

    /// The commit that this run's latest merges were made on, and whether none of its merges lies below that.
    async fn root_of(&self, tip: &ObjectId) -> Result<(ObjectId, bool)> {
        let Results { run, head, .. } = self.results;
        let repo = self.results.repo();
        let is_ours = |trailer: &String| trailer.starts_with(&format!("{}/", run.id()));
        let mut root = tip.clone();
        while !repo.is_ancestor(&root, head).await? && repo.own_trailers(TRAILER, &root).await?.iter().any(is_ours) {
            root = repo.resolve(&format!("{root}^")).await?;
        }
        let below = repo.trailers(TRAILER, head, &root).await?;
        Ok((root, !below.iter().any(is_ours)))
    }

    /// Whether `integration` has the task's work, as it was saved or as it is now.
    async fn holds(&self, integration: &Integration, task: &TaskState) -> Result<bool> {
        let now = self.wanted.get(task.id.as_str()).and_then(|work| work.as_ref().ok()?.as_ref());
        for commit in task.commit.iter().chain(now.map(|work| &work.commit)) {
            // A commit that has been pruned is in nothing.
            if integration.holds(commit).await.unwrap_or(false) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether `integration` has the task's work, and `start` has not.
    async fn adds(&self, integration: &Integration, start: &Integration, task: &TaskState) -> Result<bool> {
        Ok(self.holds(integration, task).await? && !self.holds(start, task).await?)
    }

    /// Moves the branch to what is merged so far.
    async fn advance(&mut self) -> Result<()> {
        let to = &self.integration.tip;
        if self.tip.as_ref() != Some(to) {
            let failed = Error::other(format!("cannot write the branch {}", self.into)).with_hint(Hint::ChooseBranch);
            let written = self.results.repo().set_branch(&self.into, self.tip.as_ref(), to).await;
            written.map_err(|error| failed.with_source(error))?;
            self.tip = Some(to.clone());
        }
        Ok(())
    }

    /// Tries each wanted task. It also lists those whose work came in with another's.
    async fn take_in_wanted(&mut self, start: &Integration) -> Result<Vec<MergedTask>> {
        let order = self.results.tasks();
        let mut tried = HashMap::new();
        // For each task that is left out, the one to blame: itself, or one that it came after.
        let mut blockers = HashMap::new();
        self.advance().await?;
        for &task in &order {
            let id = &task.spec.id;
            // Its branch holds the work of all that it came after, also through tasks with no branch.
            let blocker = task.spec.after.iter().find_map(|earlier| blockers.get(earlier).copied());
            if let Some(blocker) = blocker {
                blockers.insert(id, blocker);
            }
            let Some(work) = self.wanted.get(id.as_str()).cloned() else { continue };
            let mut result = MergedTask::of(task.state);
            match (blocker, work) {
                _ if self.merge.cancel.is_cancelled() => return Err(merge_runs::interrupted()),
                (Some(blocker), _) => result.add_reason(format!("it comes after `{blocker}`, which is left out")),
                (None, Err(error)) => result.add_reason(format!("{error:#}")),
                (None, Ok(None)) => conclude_without_work(task.state, &mut result),
                (None, Ok(Some(work))) => self.take_in(task, work, &mut result).await?,
            }
            self.advance().await?;
            (self.merge.progress)(id, &result.status.to_string());
            if result.status != MergeStatus::Merged {
                blockers.entry(id).or_insert(id);
            }
            tried.insert(id, result);
        }

        let awaited: HashSet<_> = order.iter().flat_map(|task| &task.spec.after).collect();
        let mut tasks = Vec::new();
        for RunTask { state, .. } in order {
            if let Some(result) = tried.remove(&state.id) {
                tasks.push(MergedTask { on_branch: self.holds(&self.integration, state).await?, ..result });
            } else if awaited.contains(&state.id) && self.adds(&self.integration, start, state).await? {
                let mut result = MergedTask { on_branch: true, ..MergedTask::of(state) };
                result.conclude(MergeStatus::Merged, "a task that came after it holds its work");
                tasks.push(result);
            }
        }
        Ok(tasks)
    }

    /// Tests each merged task on the final tree. Returns those that fail, which no longer count as merged.
    async fn test_final_tree(&mut self, tasks: &mut [MergedTask]) -> Result<Vec<&'a TaskState>> {
        let mut failed = Vec::new();
        for result in tasks.iter_mut().filter(|result| result.status == MergeStatus::Merged) {
            let Some(task) = self.results.state.task(&result.id) else { continue };
            if !self.tests.pass(task, &self.integration.tip, result).await? && result.status == MergeStatus::Rejected {
                failed.push(task);
            }
        }
        Ok(failed)
    }
}

fn conclude_without_work(task: &TaskState, result: &mut MergedTask) {
    let (status, reason) = match task.status {
        _ if task.branch.is_some() => (MergeStatus::Skipped, "its branch has been deleted"),
        TaskStatus::Succeeded if task.artifacts.is_empty() => (MergeStatus::Merged, "it changed nothing"),
        TaskStatus::Succeeded => (MergeStatus::Merged, "all its work is in its artifacts"),
        _ => (MergeStatus::Skipped, "it has no branch"),
    };
    result.conclude(status, reason);
}
