//! Stops and saves one workspace that no runner is at work in, so that it can be removed.

use std::time::Duration;

use sandfan_core::{
    AnyProvider, AnyWorkspace, Command, Error, ErrorKind, Hint, Provider, Result, Workspace, WorkspaceId,
};
use sandfan_plan::Phase;
use sandfan_runner::{Attempt, RunContext, Saved, Stage, Work, attempt_in, fetch_unread, is_kept, job_id};

use crate::of_run::{RunFiles, task_in};
use crate::records::{Found, WorkspaceRecord, Workspaces};

/// How long a create that a vendor has just accepted may be missing from its listing, and so from a removal.
const LISTING_LAG: Duration = Duration::from_secs(5);

/// What came of a [`rescue`].
#[derive(Clone, Debug, Default)]
pub struct Rescued {
    /// What was saved.
    pub saved: Saved,
    /// The size of the workspace's files.
    pub bytes: Option<u64>,
}

/// How many bytes a workspace's files take.
pub async fn size(workspace: &AnyWorkspace) -> Option<u64> {
    let measure = Command::shell(r#"du -sk . "$0/../..""#).arg(workspace.files().scratch());
    let listing = workspace.exec(&measure).await.ok()?.stdout_text().into_owned();
    let sizes = listing.lines().filter_map(|line| line.split_whitespace().next()?.parse::<u64>().ok());
    sizes.reduce(u64::saturating_add).map(|kilobytes| kilobytes.saturating_mul(1024))
}

/// Whether a task's work has ever been started there. The workspace knows, whatever its journal has lost.
async fn has_run_job(workspace: &AnyWorkspace) -> Result<bool> {
    match workspace.jobs().attach(&job_id(Phase::Run, 0)?).wait().await {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        ended => ended.map(|_| true),
    }
}

/// The attempt that a workspace was made for, and what the workspace must be taken to hold.
fn look_up(run: &RunContext, id: &WorkspaceId) -> (Attempt, Work) {
    run.recorder.read(|state| {
        // As with the remote workspace of an agent whose own has been removed by hand.
        let Some(attempt) = attempt_in(state, id).cloned() else { return (Attempt::default(), Work::Unsaved) };
        let work = match attempt.work() {
            _ if is_kept(state, id, run.plan.settings.keep) => Work::Unsaved,
            Work::NotBegun if state.is_damaged => Work::Unsaved,
            work => work,
        };
        (attempt, work)
    })
}

/// Saves what is not known to be saved. A run's workspace comes with that run, and with the id under which its
/// journal knows the workspace. For the remote workspace of an agent on the host, that is the other's.
pub async fn rescue(
    workspaces: &Workspaces,
    provider: &AnyProvider,
    mut record: WorkspaceRecord,
    run: Option<(&RunContext, &WorkspaceId)>,
) -> Result<Rescued> {
    let (attempt, work) = match run {
        _ if record.is_for_snapshot => (Attempt::default(), Work::Saved),
        Some((run, id)) => look_up(run, id),
        None => (Attempt::default(), Work::Unsaved),
    };
    let has_worked = attempt.is_in(Phase::Run) || attempt.is_collected();
    let run = run.map(|(run, _)| run);
    let task = run.and_then(|run| Some((run, run.recorder.read(|state| task_in(state, &record).cloned())?)));

    let found = match workspaces.find_and_stop(provider, &record).await {
        // A vendor lists a half-made sandbox as ready.
        Err(error) if error.kind() == ErrorKind::Corrupt && work == Work::NotBegun => Found::HalfMade,
        // A removal that the dead runner began may still be under way.
        Err(_) if work == Work::Saved => workspaces.check_account(provider, &record).await.map(|()| Found::HalfMade)?,
        found => found?,
    };
    let mut rescued = Rescued::default();
    match &found {
        Found::Ready(workspace) => {
            if work == Work::Unsaved || (work == Work::NotBegun && has_run_job(workspace).await?) {
                rescued.saved = match run {
                    Some(RunContext { stored, plan, recorder, .. }) => {
                        RunFiles { stored, plan }.save(workspace, &mut record, recorder).await?
                    }
                    None => workspaces.save_alone(workspace, &mut record).await?,
                };
            } else if let Some((run, task)) = &task {
                let notice = fetch_unread(workspace, task, &run.stored, &run.plan, &run.recorder).await?;
                rescued.saved.notices.extend(notice);
            }
            rescued.bytes = size(workspace).await;
        }
        _ if work == Work::Saved => {}
        Found::HalfMade if has_worked => {
            return Err(Error::other("it is there but does not open: its folder is damaged"));
        }
        // A record that names no account cannot show that its workspace is gone.
        Found::Absent if has_worked && record.account != provider.account().await? => {
            let problem = format!("`{}` does not have it: did it expire, or has the account changed?", record.provider);
            return Err(Error::other(problem).with_hint(Hint::Destroy { workspace: record.id }));
        }
        Found::HalfMade | Found::Absent => {
            rescued.saved = workspaces.salvage(&mut record).await?.unwrap_or_default();
            if let Some((run, task)) = &task {
                run.recorder.saved(&task.id, rescued.saved.clone());
            }
            if has_worked {
                rescued.saved.notices.push(format!("`{}` no longer has it", record.provider));
            }
        }
    }
    let was_being_created = record.is_for_snapshot || attempt.stage == Stage::Opening;
    if was_being_created && matches!(found, Found::Absent) && !provider.is_local() {
        tokio::time::sleep(LISTING_LAG).await;
    }
    Ok(rescued)
}
