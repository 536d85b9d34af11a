//! One stream of a step: masked, stored, and read for activity.

use std::io::{self, SeekFrom};
use std::path::{Path, PathBuf};

use sandfan_agents::{AgentEvent, Transcript};
use tokio::fs::File;
use tokio::io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt};

use crate::attempt::Attempt;
use crate::mask::Masker;
use crate::{Event, LogStream, Phase};

pub(crate) struct Log {
    path: PathBuf,
    file: Option<io::Result<File>>,
    masker: Masker,
    pub(crate) transcript: Transcript,
    /// Whether the transcript masks its events itself. Masking its input could break an agent's JSON.
    reads_raw: bool,
    missed: u64,
}

impl Log {
    pub(crate) fn new(attempt: &Attempt, phase: Phase, stream: LogStream, mut transcript: Transcript) -> Self {
        let path = attempt.shared.stored.log(&attempt.task.id, phase, stream);
        let masker = attempt.env.masker.clone();
        let reads_raw = transcript.redact_with(move |text| masker.text(text));
        Self { path, file: None, masker: attempt.env.masker.clone(), transcript, reads_raw, missed: 0 }
    }

    /// Takes more output, or with `None` its end.
    pub(crate) async fn push(&mut self, attempt: &Attempt, bytes: Option<&[u8]>) {
        let masked = match bytes {
            Some(bytes) => self.masker.push(bytes),
            None => self.masker.finish(),
        };
        let Self { transcript, missed, reads_raw, .. } = self;
        let tell = |text: String| {
            attempt.shared.recorder.mention(text.len(), Event::Activity { task: attempt.task.id.clone(), text })
        };
        let mut show = |event| match event {
            AgentEvent::Notice { text, .. } => attempt.notice(text),
            event => *missed += u64::from(!tell(event.to_string())),
        };
        transcript.push(if *reads_raw { bytes.unwrap_or_default() } else { &masked }, &mut show);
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

    async fn store(&mut self, bytes: &[u8]) -> io::Result<()> {
        let mut file = match self.file.take() {
            Some(file) => file?,
            None => append_to(&self.path).await?,
        };
        file.write_all(bytes).await?;
        file.flush().await?;
        self.file = Some(Ok(file));
        Ok(())
    }
}

/// An agent's later turns go on in the same file, each from a line of its own.
async fn append_to(path: &Path) -> io::Result<File> {
    tokio::fs::create_dir_all(path.parent().unwrap_or(path)).await?;
    let mut file = File::options().read(true).append(true).create(true).open(path).await?;
    if file.seek(SeekFrom::End(-1)).await.is_ok() && file.read_u8().await? != b'\n' {
        file.write_all(b"\n").await?;
    }
    Ok(file)
}
