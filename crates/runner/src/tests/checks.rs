//! What must hold of a run that has been brought to its end, whatever happened on the way.

use std::collections::BTreeSet;

use sandfan_core::{ObjectId, Workspace, WorkspaceId};

use super::world::World;
use crate::store::attempt::Entry;
use crate::{Event, TaskStatus, is_kept};

/// Each task's status, and the tree on its branch.
pub(super) type Results = Vec<(TaskStatus, Option<ObjectId>)>;

pub(super) fn results(world: &World) -> Results {
    let tasks = world.state().tasks;
    tasks.iter().map(|task| (task.status, world.lock().branches.get(&task.id).cloned())).collect()
}

pub(super) fn check_all(world: &World, undisturbed: &Results) -> Result<(), String> {
    no_job_starts_twice(world)?;
    no_unsaved_workspace_is_removed(world)?;
    no_workspace_is_forgotten(world)?;
    let results = results(world);
    if results != *undisturbed {
        return Err(format!("the results are {results:?}, and not the undisturbed {undisturbed:?}"));
    }
    Ok(())
}

fn belongs_to(workspace: &WorkspaceId, task: &str) -> bool {
    workspace.as_str().starts_with(&format!("ws-{task}-"))
}

/// A task's work runs again only if the user asked for that, or the provider lost it.
fn no_job_starts_twice(world: &World) -> Result<(), String> {
    let mut started = BTreeSet::new();
    for execution in world.provider.executions() {
        if let Some(job) = execution.job
            && !started.insert((execution.workspace.clone(), job.to_string()))
        {
            return Err(format!("the job {job} started twice in {}", execution.workspace));
        }
    }
    let shared = world.lock();
    for id in world.plan.tasks.iter().map(|task| &task.id) {
        let is_restart =
            |entry: &&Entry| matches!(entry, Entry::Event(Event::TaskRestarted { task, .. }) if task == id);
        let restarts = shared.journal.iter().filter(is_restart).count();
        let losses = shared.lost.iter().filter(|workspace| belongs_to(workspace, id)).count();
        let starts = started.iter().filter(|(workspace, job)| belongs_to(workspace, id) && job == "run").count();
        if starts > 1 + restarts + losses {
            return Err(format!("the work of {id} started {starts} times"));
        }
    }
    Ok(())
}

fn no_unsaved_workspace_is_removed(world: &World) -> Result<(), String> {
    let executions = world.provider.executions();
    let state = world.state();
    for (id, tree) in world.provider.removed() {
        let has_worked = executions
            .iter()
            .any(|one| one.workspace == id && one.job.as_ref().is_some_and(|job| job.as_str() == "run"));
        // An attempt that continues earlier work starts with the same files, and a diff then names none.
        let continues = crate::attempt_in(&state, &id).is_some_and(|attempt| attempt.continues);
        let saved = world.lock().saved.get(&id).cloned();
        let is_own_work = |path: &&std::path::PathBuf| {
            path.extension().is_some_and(|kind| kind == "work") && belongs_to(&id, &path.to_string_lossy()[..2])
        };
        let is_saved = |path| saved.as_ref().is_some_and(|saved| continues || saved.contains(path));
        if let Some(path) = tree.keys().filter(is_own_work).find(|path| has_worked && !is_saved(*path)) {
            return Err(format!("{id} was removed with {path:?} unsaved"));
        }
    }
    Ok(())
}

fn no_workspace_is_forgotten(world: &World) -> Result<(), String> {
    let state = world.state();
    let keeps_all = world.plan.settings.keep;
    let mut left = Vec::from_iter(world.provider.workspaces().iter().map(|workspace| workspace.id().clone()));
    left.extend(world.lock().records.keys().cloned());
    left.extend(state.tasks.iter().filter_map(|task| task.workspace.clone()));
    match left.iter().find(|id| !(keeps_all && is_kept(&state, id, keeps_all))) {
        Some(id) => Err(format!("{id} is left")),
        None if !state.ended => Err("the run has not ended".into()),
        None => Ok(()),
    }
}
