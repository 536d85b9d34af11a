//! The append-only record of a run: a line with the format's version, then one JSON object a line.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::sync::Arc;

use sandfan_core::{Context, Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use crate::{Event, RunState};

const VERSION: u32 = 1;
const FILE: &str = "journal.jsonl";

#[derive(Serialize, Deserialize)]
struct Header {
    version: u32,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    at: i64,
    #[serde(flatten)]
    event: Event,
}

/// The writing end. Its lock on the file says that the runner is alive.
pub(crate) struct Journal {
    file: Arc<File>,
    torn: bool,
}

impl Journal {
    /// The journal appears whole, locked and with its first event, or not at all.
    pub(crate) fn create(folder: &Path, at: i64, first: &Event) -> io::Result<Self> {
        let partial = folder.join("journal.partial");
        let file = File::options().append(true).create_new(true).open(&partial)?;
        file.lock()?;
        let mut journal = Self { file: Arc::new(file), torn: false };
        journal.write_line(&Header { version: VERSION })?;
        journal.append(at, first)?;
        std::fs::rename(partial, folder.join(FILE)).map(|()| journal)
    }

    pub(crate) fn append(&mut self, at: i64, event: &Event) -> io::Result<()> {
        self.write_line(&Entry { at, event: event.clone() })
    }

    /// After a failed write, as on a full disk, the next entry starts a line of its own.
    fn write_line(&mut self, value: &impl Serialize) -> io::Result<()> {
        let line = [if self.torn { &b"\n"[..] } else { b"" }, &serde_json::to_vec(value)?, b"\n"].concat();
        let written = (&*self.file).write_all(&line);
        self.torn = written.is_err();
        written
    }

    /// Returns a future that ends once all that was appended is on the disk.
    pub(crate) fn sync(&self) -> impl Future<Output = io::Result<()>> + use<> {
        let file = self.file.clone();
        async { tokio::task::spawn_blocking(move || file.sync_data()).await? }
    }

    pub(crate) fn close(&self) {
        self.file.unlock().ok();
    }
}

pub(crate) fn exists(folder: &Path) -> bool {
    folder.join(FILE).is_file()
}

pub(crate) fn is_live(folder: &Path) -> bool {
    File::open(folder.join(FILE))
        .is_ok_and(|file| matches!(file.try_lock_shared(), Err(std::fs::TryLockError::WouldBlock)))
}

/// Folds the journal. A line that was cut short is passed over.
pub(crate) fn read(folder: &Path, run: &str) -> Result<RunState> {
    let path = folder.join(FILE);
    let cannot_read = || format!("cannot read {}", path.display());
    let mut lines = BufReader::new(File::open(&path).context(cannot_read)?).split(b'\n');
    match serde_json::from_slice(&lines.next().transpose().context(cannot_read)?.unwrap_or_default()) {
        Ok(Header { version: VERSION }) => {}
        Ok(Header { version }) => {
            let message = format!("{}: it has format {version}, so a newer sandfan wrote it; upgrade", cannot_read());
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Err(error) => return Err(Error::new(ErrorKind::Corrupt, cannot_read()).with_source(error)),
    }
    let mut state = RunState::new(run);
    for line in lines {
        if let Ok(Entry { at, event }) = serde_json::from_slice(&line.context(cannot_read)?) {
            state.apply(at, event);
        }
    }
    match state.base {
        Some(_) => Ok(state),
        None => Err(Error::new(ErrorKind::Corrupt, format!("{}: its list of tasks is damaged", cannot_read()))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::TaskStatus;

    /// Format 1, which every later release must read.
    const STORED: &str = include_str!("../tests/journal-1.jsonl");

    fn fold(text: &str) -> Result<RunState> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(FILE), text).unwrap();
        read(folder.path(), "run")
    }

    #[test]
    fn format_1_is_read_whole() {
        let state = fold(STORED).unwrap();
        let task = state.task("edit").unwrap();
        assert_eq!((task.status, task.branch.as_deref()), (TaskStatus::Succeeded, Some("agent/shell/edit")));
        assert_eq!((task.exit_code, task.files, &task.workspace, state.ended), (Some(0), 1, &None, true));
        assert_eq!(state.task("later").unwrap().status, TaskStatus::Failed);
        assert!(STORED.lines().skip(1).all(|line| serde_json::from_str::<Entry>(line).is_ok()));
    }

    #[test]
    fn a_torn_line_costs_only_itself() {
        let second_line = STORED.match_indices('\n').nth(1).unwrap().0;
        for cut in second_line..STORED.len() {
            let whole_lines = &STORED[..STORED[..=cut].rfind('\n').unwrap()];
            assert_eq!(fold(&STORED[..cut]).unwrap(), fold(whole_lines).unwrap());
        }
    }

    #[test]
    fn a_newer_format_is_refused_by_name() {
        assert!(fold("{\"version\":2}\n").unwrap_err().message().contains("newer sandfan"));
    }
}
