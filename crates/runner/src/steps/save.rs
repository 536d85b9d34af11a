//! Brings a task's work to the host: at intervals while it runs, at its end, and when its workspace has gone.

use sandfan_core::{Cancel, Diff, DiffOptions, ErrorKind, Provider, Result, Unfinished, Workspace, async_trait};
use tokio::time::Instant;

use crate::context::TaskContext;
use crate::host::{Host, LastDiff};
use crate::steps::job;
use crate::steps::session::{Session, not_saved};
use crate::store::event::{Outcome, TaskStatus};
use crate::transitions::Input;

/// Runs `work`, and meanwhile keeps what it has done so far, unless that is in a folder on this machine.
pub(super) async fn at_intervals(session: &Session, work: impl Future<Output = Input>) -> Input {
    let Session { host, task, opened, .. } = session;
    let is_local = task.provider().is_ok_and(|named| named.provider.is_local() && !named.isolates());
    if is_local || opened.remote.is_some() {
        return work.await;
    }
    let done = Cancel::new();

    let saves = async {
        loop {
            let time_left = task.spec().resilience.save_every.saturating_sub(session.last_save.lock().elapsed());
            if tokio::time::timeout(time_left, done.cancelled()).await.is_ok() {
                break;
            }
            if let Err(error) = host.save_interim(task, opened, &done).await {
                tracing::debug!(%error, "no interim save");
            }
            *session.last_save.lock() = Instant::now();
        }
    };
    let work = async {
        let _stop_saving = done.on_drop();
        work.await
    };
    tokio::join!(work, saves).0
}

/// The last reports come with the same command, where the provider can do that.
#[async_trait]
impl LastDiff for Session {
    async fn fetch(&self, options: &DiffOptions) -> Result<Diff> {
        let id = job::latest_id(&self.task)?;
        let reports = self.reports();
        let seen = reports.position().seen;
        let fetch = |grace| self.opened.workspace.stop_and_fetch(&id, grace, seen, options);
        let (diff, texts) = job::with_grace(&self.task, fetch).await?;
        reports.position().is_complete = texts.is_some();
        for text in texts.unwrap_or_default() {
            reports.record(&text);
        }
        Ok(diff)
    }
}

/// Saves work that has ended, and judges its outcome in the light of what was saved.
pub(super) async fn save(session: &Session) -> Input {
    let Session { host, task, opened, .. } = session;
    let mut outcome = *task.attempt().returned.unwrap_or_default();
    // A function's processes belong to no job. If the workspace is out of reach, the save says so.
    let keeps_servers = outcome.succeeded() && task.spec().may_verify_with_a_server();
    if task.settings().function_of(task.spec()).is_some() && !keeps_servers {
        opened.workspace.jobs().kill_all().await.ok();
    }
    match host.save(task, opened, session, outcome.session.as_deref()).await {
        Ok(Some(why @ Unfinished::FilesDeleted)) => {
            outcome = outcome.followed_by(Outcome::new(TaskStatus::Failed, why.to_string()));
            outcome.error_kind = Some(ErrorKind::WorkspaceLost);
        }
        Ok(Some(why)) if outcome.succeeded() => {
            outcome = outcome.followed_by(Outcome::new(TaskStatus::Failed, why.to_string()));
        }
        Ok(_) => {}
        Err(error) => {
            let outcome = not_saved(outcome, &error);
            if !outcome.is_unreachable() {
                session.reports().fetch_last(&task.run.force_kill).await.ok();
            }
            return Input::NotSaved(outcome);
        }
    }
    Input::Saved { outcome, given: task.mailbox.given() }
}

/// The last step in a workspace whose work is saved. `verified` is how `verify` went, or else a success.
pub(super) async fn finish(session: &Session, verified: Outcome) -> Input {
    let Session { host, task, opened, .. } = session;
    let mut outcome = *task.attempt().collected.unwrap_or_default();
    if outcome.succeeded() {
        outcome = outcome.followed_by(verified);
    }
    if outcome.is_unreachable() {
        return Input::Ended(outcome);
    }
    // Changes since an earlier runner's save may be the user's, unless `verify` has run since.
    let has_just_run = !session.was_collected || task.spec().verify.is_some();
    if task.settings().keep
        && has_just_run
        && opened.remote.is_none()
        && let Err(error) = host.set_aside(task, opened).await
    {
        task.notice(format!("what `verify` wrote in the kept workspace will count as work: {error:#}"));
    }
    if task.spec().verify.is_none() && session.reports().position().is_complete {
        return Input::Ended(outcome);
    }
    match session.reports().fetch_last(&task.run.force_kill).await {
        Ok(()) => Input::Ended(outcome),
        Err(error) => Input::NotSaved(not_saved(outcome, &error)),
    }
}

/// Deals with a workspace that seems to have gone, and says in the outcome how much of its work is left.
pub(super) async fn after_loss(host: &dyn Host, task: &TaskContext, mut outcome: Outcome, may_go_back: bool) -> Input {
    if may_go_back && host.has_parked(task).await {
        return Input::Resume;
    }
    if task.attempt().is_collected() {
        return Input::Vanished(outcome);
    }
    match host.salvage(task).await {
        Ok(Some(branch)) => outcome.explain(&format!("its work up to the last save is on {branch}")),
        Ok(None) => outcome.explain("its work is lost"),
        Err(error) => {
            outcome.explain(&format!("what is left of its work could not be saved: {error:#}"));
            return Input::NotSaved(outcome);
        }
    }
    Input::Vanished(outcome)
}
