//! One stream of a step: masked, stored, and read for activity.

use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use sandfan_agents::{AgentEvent, Transcript};
use tokio::fs::File;
use tokio::io::AsyncWriteExt;

use crate::Event;
use crate::attempt::Attempt;
use crate::attempt::mask::Masker;

/// How much stored plain output is read again: enough for a final message, after the longest secret.
const OVERLAP: u64 = 256 * 1024;

pub(crate) struct Log {
    path: PathBuf,
    file: Option<io::Result<File>>,
    masker: Masker,
    pub(crate) transcript: Transcript,
    /// Whether the transcript masks its events itself. Masking its input could break an agent's JSON.
    reads_raw: bool,
    missed: u64,
    /// Where in the file the job's output starts.
    start: u64,
    /// The job's offset to read from.
    pub(crate) from: u64,
    /// How many bytes after that are stored already, and are yet to pass: as they come, and masked.
    known: [u64; 2],
}

/// Where the next job's output starts. An agent's later turns go on in the same file, each from a line of its own.
pub(crate) fn next_start(path: &Path) -> u64 {
    let end = || {
        let (file, mut last) = (std::fs::File::open(path).ok()?, [0]);
        let length = file.metadata().ok()?.len();
        file.read_exact_at(&mut last, length.checked_sub(1)?).ok()?;
        Some(length + u64::from(last != *b"\n"))
    };
    end().unwrap_or(0)
}

/// Splits off as much of `bytes` as is `known`.
fn split<'a>(bytes: &'a [u8], known: &mut u64) -> (&'a [u8], &'a [u8]) {
    let old = (*known).min(bytes.len() as u64);
    *known -= old;
    bytes.split_at(old as usize)
}

impl Log {
    /// What the file holds after `start` came from the same job, through an earlier runner.
    pub(crate) fn new(attempt: &Attempt, path: PathBuf, start: u64, mut transcript: Transcript) -> Self {
        let (masker, stored) = (attempt.env.masker.clone(), path.metadata().map_or(0, |file| file.len()));
        let reads_raw = transcript.redact_with(move |text| masker.text(text));
        // An agent's events make sense only from the first.
        let stored = stored.saturating_sub(start);
        let from = if reads_raw { 0 } else { stored.saturating_sub(OVERLAP) };
        let (masker, known) = (attempt.env.masker.clone(), [stored - from; 2]);
        Self { path, file: None, masker, transcript, reads_raw, missed: 0, start, from, known }
    }

    /// Takes more output, or with `None` its end.
    pub(crate) async fn push(&mut self, attempt: &Attempt, bytes: Option<&[u8]>) {
        let masked = match bytes {
            Some(bytes) => self.masker.push(bytes),
            None => self.masker.finish(),
        };
        let Self { transcript, missed, reads_raw, known: [known_raw, known_masked], .. } = self;
        let (raw, masked) = (split(bytes.unwrap_or_default(), known_raw), split(&masked, known_masked));
        let tell = |text: String| {
            attempt.shared.recorder.mention(text.len(), Event::Activity { task: attempt.task.id.clone(), text })
        };
        let mut show = |event| match event {
            AgentEvent::Notice { text, .. } => attempt.notice(text),
            event => *missed += u64::from(!tell(event.to_string())),
        };
        let ((old, new), (_, masked)) = (if *reads_raw { raw } else { masked }, masked);
        transcript.push(old, drop);
        transcript.push(new, &mut show);
        if bytes.is_none() {
            transcript.finish(show);
            if *missed > 0 {
                attempt.notice(format!("{missed} lines of output were not shown; the task's logs have them"));
            }
        }
        // A full disk must not end the task: its work may still be saved.
        if !masked.is_empty()
            && !matches!(self.file, Some(Err(_)))
            && let Err(error) = self.store(masked).await
        {
            attempt.notice(format!("cannot write {}, so it is cut short: {error}", self.path.display()));
            self.file = Some(Err(error));
        }
    }

    async fn store(&mut self, bytes: &[u8]) -> io::Result<()> {
        let mut file = match self.file.take() {
            Some(file) => file?,
            None => append_to(&self.path, self.start).await?,
        };
        file.write_all(bytes).await?;
        file.flush().await?;
        self.file = Some(Ok(file));
        Ok(())
    }
}

async fn append_to(path: &Path, start: u64) -> io::Result<File> {
    tokio::fs::create_dir_all(path.parent().unwrap_or(path)).await?;
    let mut file = File::options().append(true).create(true).open(path).await?;
    if start > 0 && file.metadata().await?.len() < start {
        file.write_all(b"\n").await?;
    }
    Ok(file)
}
