//! Saves the work of a task whose runner is at work on it.

use sandfan_core::{AnyProvider, Capability, DiffOptions, ErrorKind, Hint, Provider, Result, Unfinished, Workspace};
use sandfan_plan::subject;
use sandfan_runner::{LastDiff, Opened, Saved, TaskContext, Work};

use crate::layers::pairing;
use crate::records::save::SaveRules;
use crate::records::{Found, WorkspaceRecord, Workspaces};
use crate::repository::conversation;

pub(super) fn options(task: &TaskContext) -> DiffOptions {
    let state = task.state();
    let subject = match state.messages.last() {
        Some(message) if state.is_follow_up => subject(message),
        _ => task.settings().public_subject(task.spec()),
    };
    task.spec().diff_options().message(format!("{subject}\n\nSandfan-Task: {}/{}", task.run.stored.id(), state.id))
}

pub(super) fn rules(task: &TaskContext) -> SaveRules {
    SaveRules {
        options: options(task).keep_ignored(),
        artifacts: Some(task.run.stored.artifacts(&task.state())),
        secrets: task.secrets().clone(),
        adds_to_branch: true,
    }
}

fn announce(task: &TaskContext, mut saved: Saved) {
    for text in saved.notices.drain(..) {
        task.notice(text);
    }
    task.run.recorder.saved(&task.spec().id, saved);
}

/// An agent on the host has its work there, which is saved whatever has become of its remote workspace.
pub(super) async fn save(
    workspaces: &Workspaces,
    task: &TaskContext,
    opened: &Opened,
    diff: &dyn LastDiff,
    mut record: WorkspaceRecord,
    session: Option<&str>,
) -> Result<Option<Unfinished>> {
    let workspace = &opened.workspace;
    let mut from_remote = Saved::default();
    let mut gathered = Ok(());
    if let Some(remote) = &opened.remote {
        gathered = Box::pin(pairing::gather(workspaces, task, &record, [workspace, remote], &mut from_remote)).await;
        gathered = gathered.map_err(|error| error.with_hint(Hint::KeptUnsaved { workspace: remote.id().clone() }));
    }
    let unfinished = match save_once(workspaces, task, opened, diff, &mut record, &from_remote).await {
        // What still runs there may be the cause, as when it has used up the processes or the memory.
        Err(error) if error.kind() == ErrorKind::Other && workspace.jobs().kill_all().await.is_ok() => {
            save_once(workspaces, task, opened, diff, &mut record, &from_remote).await?
        }
        saved => saved?,
    };
    if let Err(error) = conversation::keep(workspaces, task, workspace, session).await {
        task.notice(format!("the agent's conversation was not kept: {error:#}"));
    }
    gathered.map(|()| unfinished)
}

/// The journal hears of the branch also if the artifacts then fail.
async fn save_once(
    workspaces: &Workspaces,
    task: &TaskContext,
    opened: &Opened,
    diff: &dyn LastDiff,
    record: &mut WorkspaceRecord,
    from_remote: &Saved,
) -> Result<Option<Unfinished>> {
    let rules = rules(task);
    let diff = diff.fetch(&rules.options).await?;
    let (mut saved, artifacts) = workspaces.save_what_comes(&opened.workspace, diff, record, &rules).await?;
    saved.artifacts.extend(from_remote.artifacts.clone());
    saved.artifacts.sort();
    saved.artifacts.dedup();
    let spec = task.spec();
    if saved.artifacts.is_empty() && !spec.artifacts.is_empty() {
        task.notice(format!("no file of `{}` matches its `artifacts`, {:?}", spec.id, spec.artifacts));
    }
    saved.notices.extend(from_remote.notices.clone());
    let unfinished = saved.unfinished;
    announce(task, saved);
    artifacts.map(|()| unfinished)
}

/// Saves what is left of a workspace that seems to have gone. It may have lost only its files, or its remote one.
pub(super) async fn salvage(
    workspaces: &Workspaces,
    task: &TaskContext,
    provider: &AnyProvider,
    mut record: WorkspaceRecord,
) -> Result<Option<String>> {
    let mut saved = None;
    if provider.capabilities().has(Capability::Persistent)
        && task.attempt().work() == Work::Unsaved
        && let Found::Ready(workspace) = workspaces.find_and_stop(provider, &record).await?
    {
        match workspaces.save_by(&workspace, &mut record, &rules(task)).await {
            Err(error) if error.kind().is_gone() => {}
            result => saved = Some(result?),
        }
    }
    if saved.is_none() {
        saved = workspaces.salvage(&mut record).await?;
    }
    let branch = saved.as_ref().and_then(|saved| saved.branch.clone());
    if let Some(saved) = saved {
        announce(task, saved);
    }
    Ok(branch)
}
