//! Calls an agent that is an async function in this process.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures::FutureExt;
use sandfan_agents::Transcript;
use sandfan_core::text::shorten;
use sandfan_core::{Command, Error, ErrorKind, Result};
use sandfan_plan::{AgentFunction, Phase, assignment};
use tokio::sync::mpsc;

use crate::context::TaskContext;
use crate::steps::job::cut_short;
use crate::steps::log::Log;
use crate::steps::session::Session;
use crate::store::attempt::StopReason;
use crate::store::event::{Outcome, TaskStatus};
use crate::store::runs::LogStream;

/// How many lines may wait to be stored.
const BACKLOG: usize = 64;
/// How many characters of its final message, or of its error, are kept.
const MAX_SAID: usize = 64 * 1024;

/// A function cannot be gone back to, so one that an earlier runner called is never called again.
pub(super) async fn call(session: &Session, function: &AgentFunction) -> Outcome {
    let task = &session.task;
    match task.attempt().returned {
        Some(outcome) => *outcome,
        None if session.has_inherited_job => {
            task.failure(&Error::new(ErrorKind::Lost, "lost: its agent died with the runner"))
        }
        None => call_now(session, function).await,
    }
}

async fn call_now(session: &Session, AgentFunction(function): &AgentFunction) -> Outcome {
    let task = &session.task;
    let mut log = Log::new(task, Phase::Run, LogStream::Stdout, 0, Transcript::new(""));
    let (sender, mut lines) = mpsc::channel(BACKLOG);
    let assignment = assignment(task.spec(), session.for_work(Command::new("sh")), sender);
    let work = async { function(session.opened.workspace.clone(), assignment).await };
    let mut work = AssertUnwindSafe(work).catch_unwind().boxed();
    let mut overdue = std::pin::pin!(tokio::time::sleep(task.spec().timeout.unwrap_or(Duration::MAX)));
    let reports = session.reports();
    let mut reading_reports = std::pin::pin!(reports.poll());
    let outcome = loop {
        tokio::select! {
            () = &mut reading_reports => {}
            () = task.cancel.cancelled() => break cut_short(task, Phase::Run, StopReason::Cancelled),
            () = session.expiring.cancelled() => break cut_short(task, Phase::Run, StopReason::Expiring),
            () = &mut overdue => break cut_short(task, Phase::Run, StopReason::Overdue),
            Some(line) = lines.recv() => log.push(line.as_bytes()).await,
            ended = &mut work => break judge(task, ended.unwrap_or(Err(Error::other("the agent panicked")))),
        }
    };
    drop(work);
    lines.close();
    while let Ok(line) = lines.try_recv() {
        log.push(line.as_bytes()).await;
    }
    log.finish().await;
    outcome
}

/// Only a lost workspace is the provider's failure. Any other error may be from the agent's own services.
fn judge(task: &TaskContext, ended: Result<String>) -> Outcome {
    let fit_to_keep = |text: &str| shorten(&task.secrets().mask(text), MAX_SAID).into_owned();
    match ended {
        Ok(said) => Outcome { result: Some(fit_to_keep(&said)), ..Outcome::success() },
        Err(error) if error.kind().is_gone() => task.failure(&error),
        Err(error) => Outcome::new(TaskStatus::Failed, fit_to_keep(&format!("{error:#}"))),
    }
}
