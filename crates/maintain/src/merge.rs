//! Merges a run's branches, one at a time, onto an integration branch. No checkout is involved.

mod merge_runs;
pub(crate) mod options;
pub(crate) mod report;
mod step;

use std::collections::{HashMap, HashSet};

use sandfan_core::{Error, Hint, ObjectId, Result};
use sandfan_plan::{Settings, StoredPlan, in_order};
use sandfan_runner::{StoredRun, TaskState};

use crate::integration::{Integration, usual_branch};
use crate::merge::merge_runs::Tests;
use crate::merge::options::Merge;
use crate::merge::report::{MergeReport, MergeStatus, MergedTask};
use crate::results::{Results, Work};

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
    guarded: HashSet<&'a str>,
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
    for (task, known) in chosen {
        let work = results.work_of(known).await;
        if !merge.tasks.is_empty() || known.branch.is_some() || !matches!(work, Ok(None)) {
            wanted.insert(task.id.as_str(), work);
        }
    }
    let start = results.start().await?;
    let integration = start.clone();
    let mut merger =
        Merger { results: &results, merge, tests, into, tip, integration, wanted, guarded: HashSet::new() };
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
            let known_before = self.guarded.len();
            self.guarded.extend(failed.iter().map(|task| task.id.as_str()));
            if was_in_before && std::mem::take(&mut may_start_over) {
                from = start.clone();
            } else if self.guarded.len() == known_before {
                return Ok(tasks);
            }
        }
    }

    /// Where to go on from, and whether the branch may be made afresh from `start`. It may if it is
    /// sandfan's own, and holds nothing but this run's merges.
    async fn go_on_from(&mut self, start: &Integration) -> Result<(Integration, bool)> {
        let (results, repo) = (self.results, self.results.repo());
        let Some(tip) = self.tip.clone() else { return Ok((start.clone(), false)) };
        let mut earlier = Integration::at(repo, &results.base, tip.clone()).await?;
        if start.only_squashes() && !repo.is_ancestor(&results.base, &tip).await? {
            earlier = earlier.in_place_of(&results.base).await?;
        }
        // What an earlier call merged is part of the result, so it is listed and tested too.
        let mut holds_dropped_work = false;
        for known in &results.state().tasks {
            if self.holds(&earlier, known).await? && !self.holds(start, known).await? {
                let work = results.on_branch(known).await?;
                if let Some((work, saved)) = work.as_ref().zip(known.commit.as_ref()) {
                    holds_dropped_work |= !repo.is_ancestor(saved, &work.commit).await? && earlier.holds(saved).await?;
                }
                self.wanted.entry(&known.id).or_insert(Ok(work));
            }
        }
        if self.merge.into.is_some() {
            return Ok((earlier, false));
        }

        let (root, is_only_ours) = self.root_of(&tip).await?;
        if is_only_ours && (holds_dropped_work || !repo.is_ancestor(&root, &start.tip).await?) {
            return Ok((start.clone(), false));
        }
        let message = format!("Merge what has been committed since\n\n{TRAILER}: {}/HEAD", results.state().run);
        let newer = repo.merge(&tip, &start.tip, &message).await.unwrap_or(tip.clone());
        // What `HEAD` has gained since may not go with the branches that are in.
        if newer != tip && newer != start.tip {
            for known in &results.state().tasks {
                let mut result = MergedTask::default();
                if self.wanted.contains_key(known.id.as_str())
                    && self.holds(&earlier, known).await?
                    && !self.tests.pass(known, &newer, &mut result).await?
                {
                    (self.merge.progress)("HEAD", "left out, since its new commits fail with what is merged");
                    return Ok((earlier, is_only_ours));
                }
            }
        }
        let mut from = Integration::at(repo, &results.base, newer).await?;
        if earlier.only_squashes() {
            from = from.in_place_of(&results.base).await?;
        }
        Ok((from, is_only_ours))
    }

    /// The commit that this run's latest merges were made on, and whether none of its merges lies below that.
    async fn root_of(&self, tip: &ObjectId) -> Result<(ObjectId, bool)> {
        let (results, repo) = (self.results, self.results.repo());
        let is_ours =
            |value: &String| value.strip_prefix(&results.state().run).is_some_and(|rest| rest.starts_with('/'));
        let mut root = tip.clone();
        while !repo.is_ancestor(&root, &results.head).await?
            && repo.own_trailers(TRAILER, &root).await?.iter().any(is_ours)
        {
            root = repo.resolve(&format!("{root}^")).await?;
        }
        let below = repo.trailers(TRAILER, &results.head, &root).await?;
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
        let order = in_order(&self.results.plan.tasks, &self.results.state().tasks);
        let mut tried = HashMap::new();
        let mut blockers = HashMap::<&str, &str>::new();
        self.advance().await?;
        for (task, known) in &order {
            // Its branch holds the work of all that it came after, also through tasks with no branch.
            let blocker = task.after.iter().find_map(|id| blockers.get(id.as_str()).copied());
            blockers.extend(blocker.map(|blocker| (task.id.as_str(), blocker)));
            let Some(work) = self.wanted.get(task.id.as_str()).cloned() else { continue };
            let mut result = MergedTask { id: task.id.clone(), branch: known.branch.clone(), ..MergedTask::default() };
            match (blocker, work) {
                _ if self.merge.cancel.is_cancelled() => return Err(merge_runs::interrupted()),
                (Some(blocker), _) => result.add_reason(format!("it comes after `{blocker}`, which is left out")),
                (None, Err(error)) => result.add_reason(format!("{error:#}")),
                (None, Ok(work)) => self.take_in(task, known, work, &mut result).await?,
            }
            self.advance().await?;
            (self.merge.progress)(&task.id, &result.status.to_string());
            if result.status != MergeStatus::Merged {
                blockers.entry(&task.id).or_insert(&task.id);
            }
            tried.insert(&task.id, result);
        }

        let awaited: HashSet<_> = order.iter().flat_map(|(task, _)| &task.after).collect();
        let mut tasks = Vec::new();
        for (task, known) in order {
            let result = tried.remove(&task.id);
            let on_branch =
                (result.is_some() || awaited.contains(&task.id)) && self.holds(&self.integration, known).await?;
            match result {
                Some(result) => tasks.push(MergedTask { on_branch, ..result }),
                None if on_branch && !self.holds(start, known).await? => tasks.push(MergedTask {
                    id: task.id.clone(),
                    status: MergeStatus::Merged,
                    on_branch,
                    branch: known.branch.clone(),
                    reason: Some("a task that came after it holds its work".into()),
                    ..MergedTask::default()
                }),
                None => {}
            }
        }
        Ok(tasks)
    }

    /// Tests each merged task on the final tree. Returns those that fail, which no longer count as merged.
    async fn test_final_tree(&mut self, tasks: &mut [MergedTask]) -> Result<Vec<&'a TaskState>> {
        let mut failed = Vec::new();
        for result in tasks.iter_mut().filter(|result| result.status == MergeStatus::Merged) {
            let Some(known) = self.results.state().task(&result.id) else { continue };
            if !self.tests.pass(known, &self.integration.tip, result).await? && result.status == MergeStatus::Rejected {
                failed.push(known);
            }
        }
        Ok(failed)
    }
}
