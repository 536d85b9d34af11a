//! Runs one command of a task as a job: starts it, follows it, stops it when that is due, and judges how it ended.

use std::time::Duration;

use futures::TryStreamExt;
use sandfan_agents::{Conversation, Failure, Input, Transcript, Turn};
use sandfan_core::{
    AnyWorkspace, Chunk, Command, Error, ErrorKind, ExitCause, Hint, Job, JobEnd, JobEvent, JobEvents, JobId, Offsets,
    Result, Workspace, format_duration,
};
use sandfan_plan::Phase;
use tokio::time::{Instant, sleep_until};

use crate::context::TaskContext;
use crate::steps::log::{self, Log, job_id};
use crate::steps::session::Session;
use crate::store::attempt::{Note, StartedJob, StopReason};
use crate::store::event::{Outcome, TaskStatus};
use crate::store::runs::LogStream;

/// How long a cancelled command gets to clean up.
const STOP_GRACE: Duration = Duration::from_secs(5);
/// How long an agent may live on after its result.
const LINGER_AFTER_SUCCESS: Duration = Duration::from_secs(10);
const LINGER_AFTER_FAILURE: Duration = Duration::from_secs(3);
/// How long an agent that has been asked to stop gets to say what it has cost.
pub(super) const LAST_WORDS: Duration = Duration::from_secs(3);
/// How long past its timeout a job may run before we conclude that it cannot enforce it.
const OVERDUE: Duration = Duration::from_secs(10);
/// A deadline that is noticed this much too late has passed while the runner was suspended.
const LATE: Duration = Duration::from_secs(1);
/// How long the output then gets to arrive, over a connection that may have to be made again.
const CATCH_UP: Duration = Duration::from_secs(10);
/// How long output that is on its way gets before a silent task is stopped.
const LAST_LOOK: Duration = Duration::from_millis(500);

/// A command, and how to read it.
pub(super) struct JobSpec {
    pub(super) command: Command,
    pub(super) transcript: Transcript,
    pub(super) max_tool_calls: Option<u32>,
    /// When to stop it, if that is before the command's own timeout.
    pub(super) time_left: Option<Duration>,
}

/// Describes the next job for the journal.
pub(super) fn plan(task: &TaskContext, phase: Phase, conversation: Option<Conversation>) -> StartedJob {
    let state = task.state();
    let turn = conversation.as_ref().map_or(0, |conversation| conversation.turn);
    // The first job of its phase has its logs to itself, whatever has become of its line in the journal.
    let is_first = turn == 0 && !state.current.continues;
    let start = |stream| if is_first { 0 } else { log::next_start(&task.run.stored.log(&state, phase, stream)) };
    StartedJob { phase, turn, logs: [LogStream::Stdout, LogStream::Stderr].map(start), conversation }
}

/// Runs the journalled job, which is not an agent.
pub(super) async fn run_plain(session: &Session, workspace: &AnyWorkspace, command: Command) -> Outcome {
    let spec = JobSpec { command, transcript: Transcript::new(""), max_tool_calls: None, time_left: None };
    match run(session, workspace, spec).await {
        Ok((outcome, _)) => outcome,
        Err(error) => session.task.failure(&error),
    }
}

/// Runs the journalled job. Starting a job twice runs it once, so one that an earlier runner started is only followed.
pub(super) async fn run(session: &Session, workspace: &AnyWorkspace, spec: JobSpec) -> Result<(Outcome, Turn)> {
    let task = &session.task;
    let attempt = task.attempt();
    let planned = attempt.job.ok_or_else(|| Error::other("the journal names no job"))?;
    let phase = planned.phase;
    let started_at = Instant::now();
    let stdout = Log::new(task, phase, LogStream::Stdout, planned.logs[0], spec.transcript);
    let stderr = Log::new(task, phase, LogStream::Stderr, planned.logs[1], Transcript::new(""));
    let from = Offsets { stdout: stdout.offset, stderr: stderr.offset };
    // Only the workspace in which the work is done has reports.
    let is_remote = workspace.id() != session.opened.workspace.id();
    let reports_seen = if is_remote { u64::MAX } else { session.reports().position().seen };
    let started = workspace.jobs().run(&job_id(phase, planned.turn)?, &spec.command, from, reports_seen).await;
    let (job, events) = started.map_err(|error| explain_missing_folder(task, phase, error))?;
    let time_left = spec.time_left.or(spec.command.get_timeout().map(|limit| limit.saturating_add(OVERDUE)));
    let mut running = Running {
        session,
        phase,
        job,
        stdout,
        stderr,
        max_tool_calls: spec.max_tool_calls,
        overdue_at: time_left.and_then(|limit| Instant::now().checked_add(limit)),
        stopped: attempt.stopped,
        is_dead: false,
        inputs_sent: 0,
        heard: Vec::new(),
        has_lost_output: false,
    };
    let (outcome, failure) = running.run_to_end(workspace, events).await;

    let Running { stdout: Log { transcript, .. }, mut heard, .. } = running;
    // A job that had no runner may have closed its stdin before the latest messages.
    if !outcome.succeeded() || session.has_inherited_job {
        let unread = heard.split_off(heard.len().saturating_sub(transcript.unread()));
        task.mailbox.rewind(task.mailbox.given() - unread.len());
    }
    let turn = Turn {
        time: started_at.elapsed(),
        tool_calls: transcript.tool_calls(),
        cost: outcome.cost,
        session: transcript.session().map(Into::into),
        failure,
        heard,
    };
    Ok((outcome, turn))
}

/// The id of the journalled job.
pub(super) fn latest_id(task: &TaskContext) -> Result<JobId> {
    let job = task.attempt().job.ok_or_else(|| Error::other("the journal names no job"))?;
    job_id(job.phase, job.turn)
}

/// Calls `stop` with the time that processes get to clean up, and again with none if the user will not wait.
pub(super) async fn with_grace<T, F>(task: &TaskContext, stop: impl Fn(Duration) -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    match task.run.force_kill.unless(stop(STOP_GRACE)).await {
        Err(error) if error.kind() == ErrorKind::Cancelled => stop(Duration::ZERO).await,
        stopped => stopped,
    }
}

/// Stops what an agent's turn has left running, when another turn follows and not the save.
pub(super) async fn stop_leftovers(session: &Session) {
    if let Ok(id) = latest_id(&session.task) {
        let job = session.opened.workspace.jobs().attach(&id);
        with_grace(&session.task, |grace| job.stop(grace)).await.ok();
    }
}

fn explain_missing_folder(task: &TaskContext, phase: Phase, error: Error) -> Error {
    let dir = task.spec().folders.of(phase);
    if error.kind() != ErrorKind::NotFound || dir.is_empty() {
        return error;
    }
    let fix = "commit a file in it, or choose another `dir`";
    Error::new(error.kind(), format!("the folder {dir} is not in the commit that it starts from: {fix}"))
        .with_hint(Hint::IncludeUncommitted)
}

/// A job that is being followed.
struct Running<'a> {
    session: &'a Session,
    phase: Phase,
    job: Job,
    stdout: Log<'a>,
    stderr: Log<'a>,
    max_tool_calls: Option<u32>,
    overdue_at: Option<Instant>,
    stopped: Option<StopReason>,
    /// Whether its whole process tree is known to be dead.
    is_dead: bool,
    inputs_sent: u64,
    /// The messages that it took while it ran.
    heard: Vec<String>,
    /// Whether the workspace's disk had no room for some of its output.
    has_lost_output: bool,
}

impl Running<'_> {
    async fn run_to_end(&mut self, workspace: &AnyWorkspace, events: JobEvents) -> (Outcome, Option<Failure>) {
        let end = self.follow(events).await;
        let (mut outcome, failure) = match &end {
            Ok(end) => {
                // Before the end, what is held back may begin a secret whose rest is yet to be read.
                self.stdout.finish().await;
                self.stderr.finish().await;
                self.judge(*end)
            }
            Err(error) => (self.session.task.failure(error), None),
        };
        // The save stops what the work leaves running, but a pair of workspaces is synced before that. Servers from
        // `prepare` stay for `verify`, and a job that is out of reach goes on for a later runner.
        let is_synced_next = self.phase == Phase::Run && self.session.opened.remote.is_some();
        let must_die = is_synced_next || self.stopped.is_some() || end.is_err();
        if must_die && !self.is_dead && !outcome.is_unreachable() {
            self.stop().await.ok();
        }
        if end.is_ok()
            && let Err(error) = self.complete_logs(workspace).await
            && outcome.succeeded()
        {
            outcome = outcome.followed_by(Outcome::of_error(&Error::other("its log is not whole").with_source(error)));
        }
        (outcome, failure)
    }

    /// Reads the job to its end, talks to it, and stops it when that is due.
    async fn follow(&mut self, mut events: JobEvents) -> Result<JobEnd> {
        let Session { task, expiring, .. } = self.session;
        if self.stopped.is_some() {
            self.stop().await?;
        }
        let mut mail = task.mailbox.subscribe();
        let mut last_output = Instant::now();
        let mut result_at = None;
        // When an agent that has been asked to stop is made to.
        let mut forced_stop = None;
        // No deadline counts before this, since output may be waiting to be read.
        let mut not_before = Instant::now();
        let mut has_looked_again = false;
        let reports = self.session.reports();
        let mut polling = std::pin::pin!(reports.poll());
        let mut must_poll = false;
        loop {
            let is_on = self.stopped.is_none();
            if is_on {
                self.deliver_mail().await?;
            }
            let deadline = if is_on { self.deadline(last_output, result_at) } else { forced_stop };
            let (at, due) = deadline.unwrap_or((last_output, StopReason::Overdue));
            let at = at.max(not_before);
            let why = tokio::select! {
                biased;
                () = task.cancel.cancelled(), if is_on => StopReason::Cancelled,
                () = expiring.cancelled(), if is_on => StopReason::Expiring,
                () = sleep_until(at), if deadline.is_some() => {
                    let was_suspended = at.elapsed() > LATE;
                    if was_suspended || (due == StopReason::Silent && !has_looked_again) {
                        not_before = Instant::now() + if was_suspended { CATCH_UP } else { LAST_LOOK };
                        has_looked_again = true;
                        continue;
                    }
                    due
                }
                _ = mail.changed(), if is_on => continue,
                () = &mut polling, if must_poll => continue,
                event = events.try_next() => {
                    must_poll |= matches!(event, Ok(Some(JobEvent::NoReports)));
                    // A report is not output, so it does not put off the `idle_timeout`.
                    if let Ok(Some(JobEvent::Report(text))) = &event {
                        self.session.reports().record(text);
                        continue;
                    }
                    if let Some(end) = self.take_in(event?).await? {
                        return Ok(end);
                    }
                    last_output = Instant::now();
                    has_looked_again = false;
                    result_at = self.stdout.transcript.result().and(result_at.or(Some(last_output)));
                    if is_on && self.is_out_of_turns() { StopReason::OutOfTurns } else { continue }
                }
            };
            self.stopped = Some(why);
            task.run.recorder.record(Note::Stopping { task: task.spec().id.clone(), why });
            if self.ask_to_stop().await {
                forced_stop = Some((Instant::now() + LAST_WORDS, why));
            } else {
                forced_stop = None;
                self.stop().await?;
                self.is_dead = true;
            }
        }
    }

    /// When it is to be stopped, and why, unless it prints something before then.
    fn deadline(&self, last_output: Instant, result_at: Option<Instant>) -> Option<(Instant, StopReason)> {
        let soft = match (self.stdout.transcript.result().zip(result_at), self.session.task.spec().idle_timeout) {
            (Some((verdict, at)), _) => {
                let linger = if verdict.error.is_none() { LINGER_AFTER_SUCCESS } else { LINGER_AFTER_FAILURE };
                Some((at + linger, StopReason::AfterResult))
            }
            (None, Some(limit)) if self.phase == Phase::Run => {
                last_output.checked_add(limit).map(|at| (at, StopReason::Silent))
            }
            _ => None,
        };
        let hard = self.overdue_at.map(|at| (at, StopReason::Overdue));
        soft.into_iter().chain(hard).min_by_key(|(at, _)| *at)
    }

    fn is_out_of_turns(&self) -> bool {
        self.max_tool_calls.is_some_and(|limit| self.stdout.transcript.tool_calls() > limit)
    }

    /// Passes on the messages that the agent can hear while at work, and all else that it is to be sent.
    async fn deliver_mail(&mut self) -> Result<()> {
        let task = &self.session.task;
        self.heard.extend(task.mailbox.take_while(|message| self.stdout.transcript.steer(message)));
        match task.cancel.unless(self.send_input()).await {
            Err(error) if error.kind() != ErrorKind::Cancelled => Err(error),
            _ => Ok(()),
        }
    }

    async fn send_input(&mut self) -> Result<()> {
        for input in self.stdout.transcript.take_input() {
            match input {
                Input::Bytes(bytes) => self.job.send(self.inputs_sent, bytes).await?,
                Input::End => self.job.close_stdin(self.inputs_sent).await?,
            }
            self.inputs_sent += 1;
        }
        Ok(())
    }

    /// Returns whether the agent has a way to be asked, which it has only once, and has been.
    async fn ask_to_stop(&mut self) -> bool {
        self.stdout.transcript.interrupt()
            && matches!(tokio::time::timeout(LAST_WORDS, self.send_input()).await, Ok(Ok(())))
    }

    async fn stop(&mut self) -> Result<()> {
        let job = &self.job;
        with_grace(&self.session.task, |grace| job.stop(grace)).await
    }

    async fn take_in(&mut self, event: Option<JobEvent>) -> Result<Option<JobEnd>> {
        match event {
            Some(JobEvent::Output(Chunk::Stdout(bytes))) => self.stdout.push(&bytes).await,
            Some(JobEvent::Output(Chunk::Stderr(bytes))) => self.stderr.push(&bytes).await,
            Some(JobEvent::Truncated) if self.stdout.offset.max(self.stderr.offset) >= Job::SPOOL_LIMIT => {
                self.session.task.notice("the log is cut short: the output passed 2 GiB");
            }
            Some(JobEvent::Truncated) => self.has_lost_output = true,
            Some(JobEvent::End(end)) => return Ok(Some(end)),
            Some(_) => {}
            None => return Err(Error::new(ErrorKind::Transport, "the job's output ended with no status")),
        }
        Ok(None)
    }

    /// A disk that was full a while ago may have room again. What the workspace could not keep is gone.
    async fn complete_logs(&mut self, workspace: &AnyWorkspace) -> Result<()> {
        let task = &self.session.task;
        if self.has_lost_output {
            return Err(Error::other("the workspace's disk was full while it ran"));
        }
        if self.stdout.is_cut_short || self.stderr.is_cut_short {
            Box::pin(log::fill_in(workspace, &task.run.stored, &task.state(), task.secrets())).await?;
        }
        Ok(())
    }

    fn judge(&self, end: JobEnd) -> (Outcome, Option<Failure>) {
        let (task, phase) = (&self.session.task, self.phase);
        let JobEnd::Exited(status) = end else {
            return (task.failure(&Error::new(ErrorKind::Lost, "lost: the command died with no exit status")), None);
        };
        let transcript = &self.stdout.transcript;
        let mut verdict = transcript.verdict(status);
        let stopped = match self.stopped {
            // Its exit status is then ours, and says nothing about its work.
            Some(StopReason::AfterResult) => {
                verdict.error = transcript.result().map_or(verdict.error, |own| own.error.clone());
                None
            }
            None if status.cause() == ExitCause::TimedOut => Some(StopReason::Overdue),
            stopped => stopped,
        };
        let outcome = match (stopped, verdict.error) {
            (Some(why), _) => cut_short(task, phase, why),
            (None, Some(error)) if phase == Phase::Run => Outcome::new(TaskStatus::Failed, error),
            // The user did not write this command, so its exit code tells them nothing.
            (None, Some(error)) if phase == Phase::Install => {
                let said = self.stderr.transcript.verdict(status).message;
                let reason = said.as_deref().and_then(|said| said.lines().last()).unwrap_or(&error);
                Outcome::new(TaskStatus::Failed, format!("`{phase}` failed: {reason}"))
            }
            (None, Some(error)) => Outcome::new(TaskStatus::Failed, format!("`{phase}` failed: {error}")),
            (None, None) => Outcome::success(),
        };
        let failure = if stopped.is_some() { None } else { verdict.failure };
        (Outcome { exit_code: Some(status.code()), result: verdict.message, cost: verdict.cost, ..outcome }, failure)
    }
}

/// The outcome of a job that the runner has stopped.
pub(super) fn cut_short(task: &TaskContext, phase: Phase, why: StopReason) -> Outcome {
    let after = |limit: Option<Duration>| format_duration(limit.unwrap_or_default());
    let reason = match why {
        StopReason::Cancelled => return task.run.cancelled(),
        StopReason::OutOfTurns => return Outcome::new(TaskStatus::Failed, "it reached `max_turns`"),
        StopReason::Expiring => {
            let fix = "give the task a `timeout`, or its provider a longer `lifetime`";
            format!("stopped, since its workspace was about to expire: {fix}")
        }
        StopReason::Silent => format!("it printed nothing for {}, its `idle_timeout`", after(task.spec().idle_timeout)),
        StopReason::Overdue | StopReason::AfterResult => format!("timed out after {}", after(task.spec().timeout)),
    };
    let name = if phase == Phase::Run { String::new() } else { format!("`{phase}` ") };
    Outcome::new(TaskStatus::TimedOut, name + &reason)
}
