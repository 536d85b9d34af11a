//! Finds out at the end of a run which of its branches will not merge.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use futures::StreamExt;
use sandfan_core::ObjectId;
use sandfan_runner::{Conflict, RunContext, RunState, TaskState, TaskStatus, lossy};

/// The most pairs that are tried, which keeps this within a second or so.
const MAX_PAIRS: usize = 128;
const AT_ONCE: usize = 4;

/// Only branches that change the same path are tried.
pub(super) async fn compare_branches(run: &RunContext) {
    let repo = &run.plan.settings.repo;
    let state = run.recorder.read(RunState::clone);
    let tasks = state.tasks.into_iter().filter(|task| task.status == TaskStatus::Succeeded);
    let tasks: Vec<(ObjectId, TaskState)> = tasks.filter_map(|task| Some((task.commit.clone()?, task))).collect();
    if tasks.len() < 2 {
        return;
    }
    let paths_of = async |index: usize| {
        let (commit, task) = &tasks[index];
        let changes = repo.changes(task.base.as_ref().unwrap_or(commit), commit).await.unwrap_or_default();
        Vec::from_iter(changes.into_iter().map(|change| change.path))
    };
    let paths: Vec<_> = futures::stream::iter(0..tasks.len()).map(&paths_of).buffered(AT_ONCE).collect().await;
    let try_pair = async |(earlier, later): (usize, usize)| {
        let mut conflict = Conflict::default();
        conflict.task = tasks[later].1.id.clone();
        conflict.with = tasks[earlier].1.id.clone();
        if let Ok(merged) = repo.merge_trees(&tasks[earlier].0, &tasks[later].0).await {
            conflict.files = merged.conflicts.iter().map(lossy).collect();
        }
        conflict
    };
    let mut conflicts: Vec<_> =
        futures::stream::iter(overlapping(&paths)).map(&try_pair).buffered(AT_ONCE).collect().await;
    conflicts.retain(|conflict| !conflict.files.is_empty());
    if conflicts != state.conflicts {
        run.recorder.conflicts(conflicts);
    }
}

/// The pairs that share a path, or of which one has a file where the other has a folder. If there are
/// too many, those with the earliest tasks come first, so that each task is in some.
fn overlapping(paths: &[Vec<PathBuf>]) -> BTreeSet<(usize, usize)> {
    let mut owners: HashMap<&Path, Vec<usize>> = HashMap::new();
    for (index, paths) in paths.iter().enumerate() {
        for path in paths {
            owners.entry(path).or_default().push(index);
        }
    }
    let mut pairs = BTreeSet::new();
    for (index, paths) in paths.iter().enumerate() {
        let others = paths.iter().flat_map(|path| path.ancestors()).filter_map(|path| owners.get(path));
        for &other in others.flat_map(|others| others.iter().take(MAX_PAIRS)).filter(|&&other| other != index) {
            pairs.insert((index.min(other), index.max(other)));
            if pairs.len() > MAX_PAIRS {
                pairs.pop_last();
            }
        }
    }
    pairs
}
