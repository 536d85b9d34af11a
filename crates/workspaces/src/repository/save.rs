//! Saves the work of a task whose runner is at work on it.

use itertools::Itertools;
use sandfan_core::{
    AnyProvider, AnyWorkspace, Capability, DiffOptions, ErrorKind, Hint, Provider, Result, Unfinished, Workspace,
};
use sandfan_plan::subject;
use sandfan_runner::{LastDiff, Opened, Saved, TaskContext, Work};

use crate::layers::pairing;
use crate::records::save::Saver;
use crate::records::{Found, Workspaces, record_of};
use crate::repository::conversation;

pub(super) fn options(task: &TaskContext) -> DiffOptions {
    let state = task.state();
    let subject = match state.messages.last() {
        Some(message) if state.is_follow_up => subject(message),
        _ => task.settings().public_subject(task.spec()),
    };
    task.spec().diff_options().message(format!("{subject}\n\nSandfan-Task: {}/{}", task.run.stored.id(), state.id))
}

pub(super) fn saver(task: &TaskContext, workspace: &AnyWorkspace) -> Saver {
    Saver {
        workspaces: Workspaces::of(task),
        workspace: workspace.clone(),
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
    task: &TaskContext,
    opened: &Opened,
    diff: &dyn LastDiff,
    session: Option<&str>,
) -> Result<Option<Unfinished>> {
    let workspace = &opened.workspace;
    let mut record = record_of(task)?;
    let mut from_remote = Saved::default();
    let mut gathered = Ok(());
    if let Some(remote) = &opened.remote {
        gathered = Box::pin(pairing::gather(task, workspace, &saver(task, remote), &mut from_remote)).await;
        gathered = gathered.map_err(|error| error.with_hint(Hint::KeptUnsaved { workspace: remote.id().clone() }));
    }
    let saver = saver(task, workspace);
    // The journal hears of the branch also if the artifacts then fail.
    let mut save_once = async || {
        let mut diff = diff.fetch(&saver.options).await?;
        let mut saved = saver.save_commits(&mut diff, &mut record).await?;
        let fetched = saver.fetch_artifacts(&diff.left_behind, &mut saved).await;
        saved.artifacts = saved.artifacts.iter().chain(&from_remote.artifacts).sorted().dedup().cloned().collect();
        let spec = task.spec();
        if saved.artifacts.is_empty() && !spec.artifacts.is_empty() {
            task.notice(format!("no file of `{}` matches its `artifacts`, {:?}", spec.id, spec.artifacts));
        }
        saved.notices.extend(from_remote.notices.clone());
        announce(task, saved.clone());
        fetched.map(|()| saved.unfinished)
    };
    let unfinished = match save_once().await {
        // What still runs there may be the cause, as when it has used up the processes or the memory.
        Err(error) if error.kind() == ErrorKind::Other && workspace.jobs().kill_all().await.is_ok() => {
            save_once().await?
        }
        saved => saved?,
    };
    if let Err(error) = conversation::keep(task, workspace, session).await {
        task.notice(format!("the agent's conversation was not kept: {error:#}"));
    }
    gathered.map(|()| unfinished)
}

/// Saves what is left of a workspace that seems to have gone. It may have lost only its files, or its remote one.
pub(super) async fn salvage(task: &TaskContext, provider: &AnyProvider) -> Result<Option<String>> {
    let workspaces = Workspaces::of(task);
    let mut record = record_of(task)?;
    let mut saved = None;
    if provider.capabilities().has(Capability::Persistent)
        && task.attempt().work() == Work::Unsaved
        && let Found::Ready(workspace) = workspaces.find_and_stop(provider, &record).await?
    {
        match saver(task, &workspace).save(&mut record).await {
            Err(error) if error.kind().is_gone() => {}
            result => saved = Some(result?),
        }
    }
    if saved.is_none() {
        saved = workspaces.salvage(&mut record).await?;
    }
    let Some(saved) = saved else { return Ok(None) };
    announce(task, saved.clone());
    Ok(saved.branch)
}
