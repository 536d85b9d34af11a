//! The append-only record of a run: a line with the format's version, then one JSON object a line.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use sandfan_core::{Context, Error, ErrorKind, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::store::attempt::Entry;
use crate::store::event::Event;
use crate::store::state::RunState;

const VERSION: u32 = 1;
const FILE: &str = "journal.jsonl";

#[derive(Serialize, Deserialize)]
struct Header {
    version: u32,
}

#[derive(Serialize, Deserialize)]
struct Line {
    at: i64,
    #[serde(flatten)]
    entry: Entry,
}

/// The writing end of a journal.
pub(crate) trait Journal: Send {
    fn append(&mut self, at: i64, entry: Entry) -> io::Result<()>;

    /// Returns a future that ends once all that has been appended would survive a crash.
    fn flush(&mut self) -> BoxFuture<'static, io::Result<()>>;
}

/// Its lock on the file says that the runner is alive.
pub(crate) struct JournalFile {
    file: Arc<File>,
    /// What a full disk has not taken yet. Each write tries it first, so the file never has a gap.
    backlog: Vec<u8>,
}

impl JournalFile {
    /// The journal appears whole, locked and with its first event, or not at all.
    pub(crate) fn create(folder: &Path, at: i64, first: &Event) -> io::Result<Self> {
        let partial = folder.join("journal.partial");
        let file = File::options().append(true).create_new(true).open(&partial)?;
        file.lock()?;
        let mut journal = Self { file: Arc::new(file), backlog: Vec::new() };
        journal.write_line(&Header { version: VERSION })?;
        journal.append(at, first.clone().into())?;
        std::fs::rename(partial, folder.join(FILE)).map(|()| journal)
    }

    /// Takes over the journal of an earlier runner, unless another process holds it.
    pub(crate) async fn reopen(folder: &Path) -> io::Result<Option<Self>> {
        let file = File::options().read(true).append(true).open(folder.join(FILE))?;
        for _ in 0..20 {
            match file.try_lock() {
                // Whoever asks whether the run is live holds the lock for a moment.
                Err(std::fs::TryLockError::WouldBlock) => tokio::time::sleep(Duration::from_millis(10)).await,
                locked => {
                    let mut last = [0];
                    locked?;
                    file.read_exact_at(&mut last, file.metadata()?.len().saturating_sub(1))?;
                    let backlog = if last == *b"\n" { Vec::new() } else { b"\n".into() };
                    return Ok(Some(Self { file: Arc::new(file), backlog }));
                }
            }
        }
        Ok(None)
    }

    fn write_line(&mut self, value: &impl Serialize) -> io::Result<()> {
        self.backlog.extend(serde_json::to_vec(value)?.into_iter().chain(*b"\n"));
        self.write_backlog()
    }

    fn write_backlog(&mut self) -> io::Result<()> {
        while !self.backlog.is_empty() {
            match (&*self.file).write(&self.backlog)? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                written => drop(self.backlog.drain(..written)),
            }
        }
        Ok(())
    }
}

impl Journal for JournalFile {
    fn append(&mut self, at: i64, entry: Entry) -> io::Result<()> {
        self.write_line(&Line { at, entry })
    }

    fn flush(&mut self) -> BoxFuture<'static, io::Result<()>> {
        let written = self.write_backlog();
        let file = self.file.clone();
        async { tokio::task::spawn_blocking(move || written.and_then(|()| file.sync_data())).await? }.boxed()
    }
}

impl Drop for JournalFile {
    /// A flush or a child process may still share the descriptor, so closing it is not enough.
    fn drop(&mut self) {
        self.file.unlock().ok();
    }
}

pub(crate) fn path(folder: &Path) -> PathBuf {
    folder.join(FILE)
}

pub(crate) fn is_live(folder: &Path) -> bool {
    File::open(folder.join(FILE))
        .is_ok_and(|file| matches!(file.try_lock_shared(), Err(std::fs::TryLockError::WouldBlock)))
}

/// The reading end, which can follow a journal that grows.
#[derive(Debug)]
pub(crate) struct Reader {
    file: BufReader<File>,
    path: PathBuf,
    /// A line whose end may be yet to come.
    line: Vec<u8>,
    pub(crate) state: RunState,
    /// How many events are in the state.
    pub(crate) count: u64,
}

impl Reader {
    pub(crate) fn open(folder: &Path, run: &str) -> Result<Self> {
        let path = folder.join(FILE);
        let mut header = Vec::new();
        let cannot_read = || format!("cannot read {}", path.display());
        let mut file = BufReader::new(File::open(&path).context(cannot_read)?);
        file.read_until(b'\n', &mut header).context(cannot_read)?;
        check_version(&path, &header, VERSION)?;
        Ok(Self { file, path, line: Vec::new(), state: RunState::new(run), count: 0 })
    }

    /// Folds in what is new, and shows `each` the events with their numbers from 1. A line that was
    /// cut short is passed over.
    pub(crate) fn catch_up(&mut self, mut each: impl FnMut(u64, &Event)) -> Result<()> {
        let cannot_read = || format!("cannot read {}", self.path.display());
        while self.file.read_until(b'\n', &mut self.line).context(cannot_read)? > 0 {
            if let Ok(Line { at, entry }) = serde_json::from_slice(&self.line) {
                if let Entry::Event(event) = &entry {
                    self.count += 1;
                    each(self.count, event);
                }
                self.state.apply(at, entry);
            } else if self.line.ends_with(b"\n") {
                self.state.is_damaged |= !self.line.trim_ascii().is_empty();
            } else {
                continue;
            }
            self.line.clear();
        }
        match self.state.base {
            Some(_) => Ok(()),
            None => Err(Error::new(ErrorKind::Corrupt, format!("{}: its list of tasks is damaged", cannot_read()))),
        }
    }
}

pub(crate) fn read(folder: &Path, run: &str) -> Result<RunState> {
    let mut reader = Reader::open(folder, run)?;
    reader.catch_up(|_, _| {}).map(|()| reader.state)
}

/// Reads a JSON file, and refuses one whose `version` is not `known`.
pub fn read_versioned<T: DeserializeOwned>(path: &Path, known: u32) -> Result<T> {
    let cannot_read = || format!("cannot read {}", path.display());
    let json = std::fs::read(path).context(cannot_read)?;
    check_version(path, &json, known)?;
    serde_json::from_slice(&json).map_err(|error| Error::new(ErrorKind::Corrupt, cannot_read()).with_source(error))
}

fn check_version(path: &Path, json: &[u8], known: u32) -> Result<()> {
    let cannot_read = format!("cannot read {}", path.display());
    match serde_json::from_slice(json) {
        Ok(Header { version }) if version == known => Ok(()),
        Ok(Header { version }) => {
            let message = format!("{cannot_read}: it has format {version}, so a newer sandfan wrote it; upgrade");
            Err(Error::new(ErrorKind::Unsupported, message))
        }
        Err(error) => Err(Error::new(ErrorKind::Corrupt, cannot_read).with_source(error)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::TaskStatus;

    /// Format 1, which every later release must read.
    const STORED: &str = include_str!("../../tests/journal-1.jsonl");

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
        assert!(STORED.lines().skip(1).all(|line| serde_json::from_str::<Line>(line).is_ok()));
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
    fn absurd_times_neither_overflow_nor_count_backwards() {
        for (start, end, time) in [(i64::MIN, i64::MAX, i64::MAX as u64), (i64::MAX, i64::MIN, 0), (9, 4, 0)] {
            let redate = |line: &str| {
                let mut entry: serde_json::Value = serde_json::from_str(line).unwrap();
                entry["at"] = if entry["event"] == "task_started" { start } else { end }.into();
                format!("{entry}\n")
            };
            let ended: String = STORED.lines().map(redate).collect();
            for journal in [ended.clone(), ended + r#"{"at":0,"event":"task_reopened","task":"edit"}"#] {
                assert_eq!(fold(&journal).unwrap().task("edit").unwrap().time(), Some(Duration::from_millis(time)));
            }
        }
    }

    #[test]
    fn a_newer_format_is_refused_by_name() {
        assert!(fold("{\"version\":2}\n").unwrap_err().message().contains("newer sandfan"));
    }
}
