//! Where an attempt starts from.

use sandfan_core::{Error, ObjectId, Result};
use sandfan_runner::TaskContext;

use crate::records::save::Saver;
use crate::records::{Found, WorkspaceRecord, Workspaces};
use crate::repository::save;

/// The record of the workspace that the journal names. An earlier runner may have written it.
pub(super) fn record(workspaces: &Workspaces, task: &TaskContext) -> Result<WorkspaceRecord> {
    let state = task.state();
    let attempt = task.attempt();
    let (id, base) =
        attempt.workspace.zip(attempt.base).ok_or_else(|| Error::other("the journal names no workspace"))?;
    if let Some(record) = workspaces.get(&id)? {
        return Ok(record);
    }
    Ok(WorkspaceRecord {
        id,
        provider_config: task.settings().provider_configs.get(&state.provider).cloned(),
        run: Some(task.run.stored.id().into()),
        pinned: base != task.run.base,
        branch: state.branch,
        first_base: if attempt.continues { state.base } else { None },
        ..workspaces.plan(&state.provider, &task.spec().agent_label(), Some(&state.id), base)
    })
}

/// Gives the branch of an attempt that is not continued another name, so that the next can have its own.
pub(super) async fn rename_outdated_branch(task: &TaskContext) {
    let Some((branch, commit)) = task.outdated_branch() else { return };
    let repo = &task.settings().repo;
    let is_at_commit = async |name: &str| repo.branch_tip(name).await.is_ok_and(|tip| tip.as_ref() == Some(&commit));
    if !is_at_commit(&branch).await || repo.is_checked_out(&branch).await.unwrap_or(true) {
        return;
    }
    let name = format!("{branch}-attempt-{}", task.state().attempt.saturating_sub(1));
    repo.set_branch(&name, None, &commit).await.ok();
    if is_at_commit(&name).await {
        repo.delete_branch(&branch, &commit).await.ok();
        task.notice(format!("it starts over, and its earlier work is on {name}"));
    }
}

/// The commit that the task's next workspace starts from. If it has started before, that is its own work so far, with
/// what the user has added to its branch since.
pub(super) async fn choose(task: &TaskContext) -> Result<ObjectId> {
    let state = task.state();
    let Some(first) = state.base else { return work_of_others(task).await };
    if let Some(kept) = state.workspace.and_then(|id| Workspaces::of(task).get(&id).ok()?) {
        let id = kept.id.clone();
        task.notice(match save_edits(task, kept).await {
            Ok(()) => format!("it goes on from its saved work, and not in the workspace {id}, which is still there"),
            Err(error) => {
                format!("it goes on without any edits in the workspace {id}, which cannot be read: {error:#}")
            }
        });
    }
    let Some((branch, commit)) = state.branch.zip(state.commit) else { return Ok(first) };
    let repo = &task.settings().repo;
    match repo.resolve(&format!("refs/heads/{branch}")).await {
        Ok(tip) if repo.is_ancestor(&commit, &tip).await? => Ok(tip),
        _ => repo.resolve(commit.as_str()).await,
    }
}

/// Adds what has been done by hand in a kept workspace to its branch.
async fn save_edits(task: &TaskContext, mut kept: WorkspaceRecord) -> Result<()> {
    if task.settings().keep
        && kept.branch.is_some()
        && let Ok(named) = task.settings().provider(&kept.provider)
        && let Found::Ready(workspace) = Workspaces::of(task).find(&named.provider, &kept).await?
    {
        Saver { artifacts: None, ..save::saver(task, &workspace) }.save(&mut kept).await?;
    }
    Ok(())
}

/// The work of all the tasks in `after`, as one commit.
async fn work_of_others(task: &TaskContext) -> Result<ObjectId> {
    let spec = task.spec();
    let mut base = task.run.base.clone();
    for (index, name) in spec.after.iter().enumerate() {
        let earlier = task.run.recorder.task(name);
        if let Some(secret) = earlier.committed_secrets.first() {
            let problem = format!("`{name}` committed a secret or an included file ({secret})");
            return Err(Error::other(format!("{problem}, so its work is not passed on")));
        }
        let Some(commit) = earlier.commit.or(earlier.base) else { continue };
        let message = format!("Merge the work of {name} for {}", spec.id);
        base = task.settings().repo.merge(&base, &commit, &message).await.map_err(|error| {
            let others = spec.after[..index].join("`, `");
            Error::new(error.kind(), format!("cannot merge the work of `{name}` with that of `{others}`"))
                .with_source(error)
        })?;
    }
    Ok(base)
}
