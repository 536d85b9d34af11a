//! One stream of a job's output: masked, stored, and read for activity.

use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use futures::TryStreamExt;
use sandfan_agents::{AgentEvent, Transcript};
use sandfan_core::{AnyWorkspace, Chunk, Context, ErrorKind, JobEvent, JobId, Offsets, Result, Workspace};
use sandfan_plan::Phase;
use sandfan_secrets::{Masker, Secrets};
use tokio::fs::File;
use tokio::io::AsyncWriteExt;

use crate::context::TaskContext;
use crate::store::event::Event;
use crate::store::runs::{LogStream, StoredRun};
use crate::store::state::TaskState;

/// How much stored plain output is read again: enough for a final message, after the longest secret.
const OVERLAP: u64 = 256 * 1024;

/// The name of a task's job in its workspace. `turn` counts from 0.
pub fn job_id(phase: Phase, turn: u32) -> Result<JobId> {
    if turn == 0 { phase.to_string().parse() } else { format!("{phase}-{}", turn + 1).parse() }
}

/// Where the next job's output starts. An agent's later turns go on in the same file, each from a line of its own.
pub(super) fn next_start(path: &Path) -> u64 {
    let end = || {
        let file = std::fs::File::open(path).ok()?;
        let length = file.metadata().ok()?.len();
        let mut last = [0];
        file.read_exact_at(&mut last, length.checked_sub(1)?).ok()?;
        Some(length + u64::from(last != *b"\n"))
    };
    end().unwrap_or(0)
}

/// The file with one stream of a job's output. What it holds already came from the same job, through an earlier runner.
struct LogFile<'a> {
    run: &'a StoredRun,
    path: PathBuf,
    file: Option<File>,
    /// Where in the file the job's output starts.
    start: u64,
    masker: Masker,
    /// The job's offset to read from.
    from: u64,
    /// How many masked bytes after that are in the file already, and are yet to pass.
    known: u64,
}

impl<'a> LogFile<'a> {
    /// Of what is stored, the last `overlap` bytes are read again.
    fn new(run: &'a StoredRun, path: PathBuf, start: u64, masker: Masker, overlap: u64) -> Self {
        let stored = path.metadata().map_or(0, |file| file.len()).saturating_sub(start);
        let from = stored.saturating_sub(overlap);
        Self { run, path, file: None, start, masker, from, known: stored - from }
    }

    /// Masks more output, or with `None` its end. Returns that, and how much of it is stored already.
    fn mask(&mut self, bytes: Option<&[u8]>) -> (Vec<u8>, usize) {
        let masked = match bytes {
            Some(bytes) => self.masker.push(bytes),
            None => self.masker.finish(),
        };
        let old = take_known(&mut self.known, &masked);
        (masked, old)
    }

    async fn append(&mut self, masked: &[u8]) -> io::Result<()> {
        if masked.is_empty() {
            return Ok(());
        }
        let file = match &mut self.file {
            Some(file) => file,
            None => self.file.insert(self.open().await?),
        };
        file.write_all(masked).await?;
        file.flush().await
    }

    async fn open(&self) -> io::Result<File> {
        // If the repository has been moved, nothing is made in its old place.
        self.run.folder().metadata()?;
        std::fs::create_dir_all(self.path.parent().unwrap_or(&self.path))?;
        let mut file = File::options().append(true).create(true).open(&self.path).await?;
        if self.start > 0 && file.metadata().await?.len() < self.start {
            file.write_all(b"\n").await?;
        }
        Ok(file)
    }

    async fn push(&mut self, bytes: Option<&[u8]>) -> Result<()> {
        let (masked, old) = self.mask(bytes);
        self.append(&masked[old..]).await.context(|| format!("cannot write {}", self.path.display()))
    }
}

/// How many of `bytes` are among the next `known`, which are then that many fewer.
fn take_known(known: &mut u64, bytes: &[u8]) -> usize {
    let old = (*known).min(bytes.len() as u64);
    *known -= old;
    old as usize
}

/// Adds what its logs lack of a task's latest job, which must have ended.
pub(super) async fn fill_in(
    workspace: &AnyWorkspace,
    run: &StoredRun,
    task: &TaskState,
    secrets: &Secrets,
) -> Result<()> {
    let Some(job) = &task.current.job else { return Ok(()) };
    let open = |stream, start| LogFile::new(run, run.log(task, job.phase, stream), start, secrets.masker(), OVERLAP);
    let mut stdout = open(LogStream::Stdout, job.logs[0]);
    let mut stderr = open(LogStream::Stderr, job.logs[1]);
    let from = Offsets { stdout: stdout.from, stderr: stderr.from };
    let mut events = workspace.jobs().attach(&job_id(job.phase, job.turn)?).follow(from);
    loop {
        match events.try_next().await {
            Ok(Some(JobEvent::Output(Chunk::Stdout(bytes)))) => stdout.push(Some(&bytes)).await?,
            Ok(Some(JobEvent::Output(Chunk::Stderr(bytes)))) => stderr.push(Some(&bytes)).await?,
            Ok(Some(_)) => {}
            // The job was never started, or is a function's.
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            Err(error) => return Err(error),
            Ok(None) => break,
        }
    }
    stdout.push(None).await?;
    stderr.push(None).await
}

/// One stream of a job that is being followed.
pub(super) struct Log<'a> {
    task: &'a TaskContext,
    file: LogFile<'a>,
    pub(super) transcript: Transcript,
    /// Whether the transcript masks its events itself. Masking its input could break an agent's JSON.
    reads_raw: bool,
    /// How many more raw bytes an earlier runner has shown.
    known_raw: u64,
    /// The job's offset after all that has been read.
    pub(super) offset: u64,
    /// How many lines the listener was too far behind for.
    missed: u64,
    /// Whether part of the output could not be stored.
    pub(super) is_cut_short: bool,
}

impl<'a> Log<'a> {
    /// `start` is where the job's output starts in the file.
    pub(super) fn new(
        task: &'a TaskContext,
        phase: Phase,
        stream: LogStream,
        start: u64,
        mut transcript: Transcript,
    ) -> Self {
        let masker = task.secrets().masker();
        let reads_raw = transcript.redact_with(move |text| masker.text(text));
        // An agent's events make sense only from the first.
        let overlap = if reads_raw { u64::MAX } else { OVERLAP };
        let path = task.run.stored.log(&task.state(), phase, stream);
        let file = LogFile::new(&task.run.stored, path, start, task.secrets().masker(), overlap);
        Self {
            task,
            known_raw: file.known,
            offset: file.from,
            file,
            transcript,
            reads_raw,
            missed: 0,
            is_cut_short: false,
        }
    }

    pub(super) async fn push(&mut self, bytes: &[u8]) {
        self.offset += bytes.len() as u64;
        self.take_in(Some(bytes)).await;
    }

    pub(super) async fn finish(&mut self) {
        self.take_in(None).await;
        self.transcript.finish(|event| show(self.task, event, &mut self.missed));
        if self.missed > 0 {
            self.task.notice(format!("{} lines of output were not shown; the task's logs have them", self.missed));
        }
    }

    async fn take_in(&mut self, bytes: Option<&[u8]>) {
        let (masked, stored) = self.file.mask(bytes);
        let raw = bytes.unwrap_or_default();
        let (old, new) =
            if self.reads_raw { raw.split_at(take_known(&mut self.known_raw, raw)) } else { masked.split_at(stored) };
        self.transcript.push(old, drop);
        self.transcript.push(new, |event| show(self.task, event, &mut self.missed));
        // A full disk must not end the task: its work may still be saved.
        if !self.is_cut_short
            && let Err(error) = self.file.append(&masked[stored..]).await
        {
            self.task.notice(format!("cannot write {}, so it is cut short for now: {error}", self.file.path.display()));
            self.is_cut_short = true;
        }
    }
}

fn show(task: &TaskContext, event: AgentEvent, missed: &mut u64) {
    if let AgentEvent::Notice { text, .. } = event {
        return task.notice(text);
    }
    let text = event.to_string();
    if !task.run.recorder.mention(text.len(), Event::Activity { task: task.spec().id.clone(), text }) {
        *missed += 1;
    }
}
