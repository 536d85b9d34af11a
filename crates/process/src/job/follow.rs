//! Reads a job's output by offset, and its workspace's reports by number, over as many connections as it takes.

use std::collections::VecDeque;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use sandfan_core::{Chunk, Error, ErrorKind, JobEnd, JobEvent, JobEvents, Offsets, Result};

use super::{SpooledJob, parse_end};
use crate::call::Call;
use crate::frames::{Deframer, garbled};
use crate::shell::{backoff, drain, may_pass};
use crate::{Reader, Script, reports};

/// How often to look again for output that an ended job's spooler has yet to write. The pauses
/// grow, and add up to about a minute.
const MAX_LOOKS: u32 = 110;

/// Pauses before another try, or gives `error` back.
async fn pause_or_fail(pauses: &mut ExponentialBackoff, error: Error) -> Result<()> {
    match pauses.next() {
        Some(pause) if may_pass(&error) => tokio::time::sleep(pause).await,
        _ => return Err(error),
    }
    Ok(())
}

/// A reader that was killed says nothing about the job.
fn interrupted() -> Error {
    Error::new(ErrorKind::Transport, "the reader of the job's output was stopped")
}

pub(super) async fn wait(job: &SpooledJob) -> Result<JobEnd> {
    let script = job.script("echo; sf_await_end && cat status");
    let mut pauses = backoff().build();
    loop {
        let attempt = async {
            let mut call = job.launcher.shell.start(&job.launcher.inside(&script)).await?;
            call.read_line().await?;
            pauses = backoff().build();
            drain(call, 64).await.map_err(|_| interrupted())?.bytes().await
        };
        match attempt.await {
            Ok(status) => return parse_end(&String::from_utf8_lossy(&status)),
            Err(error) => pause_or_fail(&mut pauses, error).await?,
        }
    }
}

pub(super) struct Follower {
    job: SpooledJob,
    /// How much of stdout and of stderr the caller has.
    offsets: [u64; 2],
    /// How far the present reading has come in each.
    positions: [u64; 2],
    /// How many reports the caller has, if it wants any.
    reports_seen: Option<u64>,
    reading: Option<Box<Reading>>,
    events: VecDeque<JobEvent>,
    wrapper_gone: bool,
    finished: bool,
    looks: u32,
    /// The pauses after failed connections. They start over when one works.
    pauses: ExponentialBackoff,
}

/// One run of `sh/job_follow.sh`.
struct Reading {
    call: Call,
    /// Whether the reports, which come first, are over.
    is_past_reports: bool,
    spools: [Deframer; 2],
    /// For a job that had ended: how, and whether each spool could still grow.
    ended: Option<(JobEnd, [bool; 2])>,
}

impl Follower {
    pub(super) fn new(job: SpooledJob, from: Offsets, reports_seen: Option<u64>) -> Self {
        Self {
            job,
            offsets: [from.stdout, from.stderr].map(|offset| offset.min(i64::MAX as u64 / 2)),
            positions: [0; 2],
            reports_seen,
            reading: None,
            events: VecDeque::new(),
            wrapper_gone: false,
            finished: false,
            looks: 0,
            pauses: backoff().build(),
        }
    }

    pub(super) fn into_events(self) -> JobEvents {
        let blame = self.job.launcher.blame("follow job");
        let next = async |mut follower: Self| {
            while follower.events.is_empty() && !follower.finished {
                if let Err(error) = follower.step().await {
                    pause_or_fail(&mut follower.pauses, error).await?;
                }
            }
            Ok(follower.events.pop_front().map(|event| (event, follower)))
        };
        futures::stream::try_unfold(self, next).map_err(blame).boxed()
    }

    /// Takes one step. A reading that fails is dropped, so the next step connects again.
    async fn step(&mut self) -> Result<()> {
        let Some(mut reading) = self.reading.take() else {
            return Box::pin(self.connect_after(Script::default())).await;
        };
        if !reading.is_past_reports {
            // The reader may be killed, which says nothing about the job.
            let line = reading.call.read_line().await.map_err(|_| interrupted())?;
            match (line.strip_prefix('+'), &mut self.reports_seen) {
                (Some(report), Some(seen)) => {
                    *seen = seen.saturating_add(1);
                    self.events.push_back(JobEvent::Report(report.into()));
                }
                _ => reading.is_past_reports = true,
            }
            self.reading = Some(reading);
            return Ok(());
        }
        match reading.call.next().await? {
            Some(Chunk::Stdout(bytes)) => self.emit(0, reading.spools[0].push(bytes)?),
            Some(Chunk::Stderr(bytes)) => self.emit(1, reading.spools[1].push(bytes)?),
            None => return self.conclude(reading).await,
        }
        if reading.spools.iter().zip(self.positions).any(|(spool, position)| position < spool.least_length()) {
            let message = "some of the job's output was lost on its way here; the workspace still has all of it";
            return Err(Error::new(ErrorKind::Corrupt, message));
        }
        match reading.spools.each_ref().map(Deframer::status) {
            [Some(status), Some(_)] => self.finish(JobEnd::Exited(status)),
            _ => self.reading = Some(reading),
        }
        Ok(())
    }

    /// Starts a reading, on a channel that runs `first` before it.
    pub(super) async fn connect_after(&mut self, first: Script) -> Result<()> {
        let launcher = &self.job.launcher;
        let printer = self.reports_seen.map(|seen| reports::printer(launcher, seen)).unwrap_or_default();
        let script = first
            .join(&printer)
            .join(&self.job.script(""))
            .step(include_str!("../sh/job_follow.sh"))
            .var("sf_out", self.offsets[0].to_string())
            .var("sf_err", self.offsets[1].to_string())
            .flag("sf_over", self.wrapper_gone);
        let mut call = launcher.shell.start_for(Reader::Resumable, &launcher.inside(&script)).await?;
        let line = call.read_line().await?;
        let (token, starts, ended) = match line.splitn(6, ' ').collect::<Vec<_>>()[..] {
            [token, out, err, "live"] => (token, [out, err], None),
            [token, out, err, out_spool, err_spool, status] => {
                (token, [out, err], Some((parse_end(status)?, [out_spool == "open", err_spool == "open"])))
            }
            _ => return Err(garbled()),
        };
        let [Ok(out), Ok(err)] = starts.map(str::parse) else { return Err(garbled()) };
        self.positions = [out, err];
        self.pauses = backoff().build();
        let spools = [Deframer::in_data(token), Deframer::in_data(token)];
        self.reading = Some(Box::new(Reading { call, is_past_reports: false, spools, ended }));
        Ok(())
    }

    /// Decides what to do when a reading ends before both end marks have come.
    async fn conclude(&mut self, mut reading: Box<Reading>) -> Result<()> {
        if !reading.call.status()?.success() {
            return Err(interrupted());
        }
        let Some((end, open)) = reading.ended else {
            self.wrapper_gone = true;
            return Ok(());
        };
        let growing = (0..2).any(|index| open[index] && reading.spools[index].status().is_none());
        // A lost job writes no marks, and its pids may be someone else's by now.
        let max_looks = if end == JobEnd::Lost { 3 } else { MAX_LOOKS };
        if growing && self.looks < max_looks {
            self.looks += 1;
            tokio::time::sleep(Duration::from_millis(10) * self.looks).await;
            return Ok(());
        }
        for (index, spool) in reading.spools.iter_mut().enumerate() {
            self.emit(index, spool.release_data());
        }
        if end != JobEnd::Lost {
            self.events.push_back(JobEvent::Truncated);
        }
        self.finish(end);
        Ok(())
    }

    fn emit(&mut self, stream: usize, bytes: Bytes) {
        let position = &mut self.positions[stream];
        let offset = &mut self.offsets[stream];
        let known = offset.saturating_sub(*position).min(bytes.len() as u64) as usize;
        *position = position.saturating_add(bytes.len() as u64);
        *offset = (*offset).max(*position);
        if known < bytes.len() {
            self.events.push_back(JobEvent::Output([Chunk::Stdout, Chunk::Stderr][stream](bytes.slice(known..))));
        }
    }

    fn finish(&mut self, end: JobEnd) {
        self.events.push_back(JobEvent::End(end));
        self.finished = true;
    }
}

#[cfg(test)]
mod tests {
    use sandfan_core::{Command, Jobs, WorkspaceId};

    use super::*;
    use crate::{Launcher, Layout, Local, Script, Shell};

    #[tokio::test]
    async fn a_status_that_changes_while_it_is_read_still_means_running() {
        let folder = tempfile::tempdir().unwrap();
        let layout = Layout::new(folder.path().join("work"), folder.path().join("state"));
        let status = layout.run().join("jobs/torn/status");
        let launcher = Launcher::new("test", Shell::new(Local::default()), WorkspaceId::generate("test"), layout);
        launcher.set_up(&Script::new(":")).await.unwrap();
        let command = Command::shell("echo ready; cat").piped_stdin().timeout(Duration::from_secs(60));
        let job = launcher.start(&"torn".parse().unwrap(), &command).await.unwrap();
        for read in 1..=7 {
            std::fs::write(&status, format!("{}{}\n", &"running"[..read], &"0 exited"[read..])).unwrap();
            let first = job.follow(Offsets::default()).try_next().await.unwrap();
            assert!(matches!(first, Some(JobEvent::Output(Chunk::Stdout(bytes))) if bytes == "ready\n"));
        }
        launcher.shut_down().await.unwrap();
    }
}
