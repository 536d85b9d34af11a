//! Runs one command of a task as a job, and keeps its output.

use std::path::PathBuf;
use std::time::Duration;

use futures::TryStreamExt;
use sandfan_agents::{AgentEvent, Transcript};
use sandfan_core::{
    AnyWorkspace, Chunk, Command, Error, ErrorKind, ExitCause, Job, JobEnd, JobEvent, Offsets, Result, Workspace,
    format_duration,
};
use tokio::fs::File;
use tokio::io::AsyncWriteExt;
use tokio::sync::watch;

use crate::attempt::Attempt;
use crate::mask::Masker;
use crate::{Event, LogStream, Outcome, Phase, TaskStatus};

/// How long a cancelled command gets to clean up.
const STOP_GRACE: Duration = Duration::from_secs(5);
/// How long an agent may live on after its result, and after a failure.
const LINGER: (Duration, Duration) = (Duration::from_secs(10), Duration::from_secs(1));

/// How long past its timeout a job may run before we conclude that it cannot enforce it.
const OVERDUE: Duration = Duration::from_secs(10);

/// One stream of a step: masked, stored, and read for activity.
struct Log {
    path: PathBuf,
    file: Option<std::io::Result<File>>,
    masker: Masker,
    transcript: Transcript,
    missed: u64,
}

impl Log {
    fn new(attempt: &Attempt, phase: Phase, stream: LogStream, kind: &str) -> Self {
        let path = attempt.shared.stored.log(&attempt.task.id, phase, stream);
        Self { path, file: None, masker: attempt.masker.clone(), transcript: Transcript::new(kind), missed: 0 }
    }

    /// Takes more output, or with `None` its end.
    async fn push(&mut self, attempt: &Attempt, bytes: Option<&[u8]>) {
        let masked = match bytes {
            Some(bytes) => self.masker.push(bytes),
            None => self.masker.finish(),
        };
        let Self { transcript, missed, .. } = self;
        let tell = |text: String| {
            attempt.shared.recorder.mention(text.len(), Event::Activity { task: attempt.task.id.clone(), text })
        };
        let mut show = |event| match event {
            AgentEvent::Notice { text, .. } => attempt.notice(text),
            event => *missed += u64::from(!tell(event.to_string())),
        };
        transcript.push(&masked, &mut show);
        if bytes.is_none() {
            transcript.finish(show);
            if *missed > 0 {
                attempt.notice(format!("{missed} lines of output were not shown; the task's logs have them"));
            }
        }
        // A full disk must not end the task: its work may still be saved.
        if !masked.is_empty()
            && !matches!(self.file, Some(Err(_)))
            && let Err(error) = self.store(&masked).await
        {
            attempt.notice(format!("cannot write {}, so it is cut short: {error}", self.path.display()));
            self.file = Some(Err(error));
        }
    }

    async fn store(&mut self, bytes: &[u8]) -> std::io::Result<()> {
        let mut file = match self.file.take() {
            Some(file) => file?,
            None => crate::save::create_file(&self.path).await?,
        };
        file.write_all(bytes).await?;
        file.flush().await?;
        self.file = Some(Ok(file));
        Ok(())
    }
}

/// Why we stopped a job.
#[derive(Clone, Copy, PartialEq)]
enum Stopped {
    Cancelled,
    AfterResult,
    Expiring,
    Overdue,
}

impl Attempt {
    /// Returns the step's outcome, and the agent's name for its conversation.
    pub(crate) async fn step(
        &self,
        workspace: &AnyWorkspace,
        phase: Phase,
        command: Command,
    ) -> Result<(Outcome, Option<String>)> {
        if self.shared.cancel.is_cancelled() {
            return Err(Error::new(ErrorKind::Cancelled, "cancelled"));
        }
        self.enter(phase);
        let job = workspace.jobs().start(&phase.to_string().parse()?, &command).await?;
        let agent = self.shared.runner.agent_of(&self.task).filter(|_| phase == Phase::Run);
        let mut stdout = Log::new(self, phase, LogStream::Stdout, agent.map_or("", |agent| agent.kind()));
        let mut stderr = Log::new(self, phase, LogStream::Stderr, "");

        let (linger, mut stopped) = (watch::Sender::new(None), None);
        let end = tokio::select! {
            end = self.follow(&job, &mut stdout, &mut stderr, &linger) => end,
            Err(error) = self.stop_when_due(&job, linger.subscribe(), &mut stopped) => Err(error),
        };
        stdout.push(self, None).await;
        stderr.push(self, None).await;
        if phase == Phase::Run || stopped.is_some() || end.is_err() {
            // None of the command's children may write what the branch would then lack.
            self.stop(&job).await.ok();
        }
        let session = stdout.transcript.session().map(Into::into);
        let JobEnd::Exited(status) = end? else {
            return Ok((Outcome::new(TaskStatus::Failed, "lost: the command died with no exit status"), session));
        };
        let verdict = match stdout.transcript.result().filter(|_| stopped == Some(Stopped::AfterResult)) {
            Some(verdict) => verdict.clone(),
            None => stdout.transcript.verdict(status),
        };
        let name = if phase == Phase::Run { String::new() } else { format!("`{phase}` ") };
        let (task_status, error) = match (status.cause(), verdict.error) {
            _ if stopped == Some(Stopped::Cancelled) => (TaskStatus::Cancelled, Some("the run was cancelled".into())),
            _ if stopped == Some(Stopped::Expiring) => {
                let fix = "give the task a `timeout`, or its provider a longer `lifetime`";
                (TaskStatus::TimedOut, Some(format!("{name}stopped, since its workspace was about to expire: {fix}")))
            }
            (cause, _) if cause == ExitCause::TimedOut || stopped == Some(Stopped::Overdue) => {
                let limit = format_duration(self.task.timeout.unwrap_or_default());
                (TaskStatus::TimedOut, Some(format!("{name}timed out after {limit}")))
            }
            (_, Some(error)) if phase == Phase::Run => (TaskStatus::Failed, Some(error)),
            (_, Some(error)) => (TaskStatus::Failed, Some(format!("{name}failed: {error}"))),
            (_, None) => (TaskStatus::Succeeded, None),
        };
        let result = verdict.message.filter(|_| agent.is_some());
        Ok((
            Outcome {
                status: task_status,
                exit_code: Some(status.code()),
                result,
                error,
                error_kind: None,
                cost: verdict.cost,
            },
            session,
        ))
    }

    /// Reads the job to its end. `linger` says how long it may still live, once it has given a result.
    async fn follow(
        &self,
        job: &Job,
        stdout: &mut Log,
        stderr: &mut Log,
        linger: &watch::Sender<Option<Duration>>,
    ) -> Result<JobEnd> {
        let mut events = job.follow(Offsets::default());
        loop {
            match events.try_next().await? {
                Some(JobEvent::Output(Chunk::Stdout(bytes))) => stdout.push(self, Some(&bytes)).await,
                Some(JobEvent::Output(Chunk::Stderr(bytes))) => stderr.push(self, Some(&bytes)).await,
                Some(JobEvent::Truncated) => {
                    self.notice("the log is cut short: the output passed 2 GiB, or filled the disk")
                }
                Some(JobEvent::End(end)) => return Ok(end),
                Some(_) => {}
                None => return Err(Error::new(ErrorKind::Transport, "the job's output ended with no status")),
            }
            let now =
                stdout.transcript.result().map(|verdict| if verdict.error.is_none() { LINGER.0 } else { LINGER.1 });
            linger.send_if_modified(|before| std::mem::replace(before, now) != now);
        }
    }

    /// Stops the job if the run is cancelled, or if it outstays its result or its timeout.
    /// Returns only if that fails.
    async fn stop_when_due(
        &self,
        job: &Job,
        mut linger: watch::Receiver<Option<Duration>>,
        stopped: &mut Option<Stopped>,
    ) -> Result<()> {
        let mut overdue =
            std::pin::pin!(tokio::time::sleep(self.task.timeout.unwrap_or_default().saturating_add(OVERDUE)));
        *stopped = Some(loop {
            let limit = *linger.borrow_and_update();
            tokio::select! {
                () = self.shared.cancel.cancelled() => break Stopped::Cancelled,
                () = self.expiring.cancelled() => break Stopped::Expiring,
                () = tokio::time::sleep(limit.unwrap_or_default()), if limit.is_some() => break Stopped::AfterResult,
                () = &mut overdue, if self.task.timeout.is_some() => break Stopped::Overdue,
                _ = linger.changed() => {}
            }
        });
        self.stop(job).await?;
        std::future::pending().await
    }

    async fn stop(&self, job: &Job) -> Result<()> {
        match self.shared.hurry.unless(job.stop(STOP_GRACE)).await {
            Err(error) if error.kind() == ErrorKind::Cancelled => job.stop(Duration::ZERO).await,
            stopped => stopped,
        }
    }
}
