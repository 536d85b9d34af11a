//! One command or job that has started, and how it works through its reply.

use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};

use sandfan_core::{Bytes, Chunk, Command, ExitCause, ExitStatus, JobEnd, JobId, Offsets, Stdin, WorkspaceId};
use tokio::time::Instant;

use crate::reply::Step;
use crate::state::{ROOT, Tree, resolve};

pub(crate) const TERMINATED: i32 = 128 + 15;
pub(crate) const KILLED: i32 = 128 + 9;

/// A command or job that really started.
#[derive(Clone)]
pub struct Execution {
    /// Where it ran.
    pub workspace: WorkspaceId,
    /// Its id, if it is a job.
    pub job: Option<JobId>,
    /// What was asked.
    pub command: Command,
    /// How it ended, or `None` while it runs. It is lost if its workspace went first.
    pub end: Option<JobEnd>,
    stdout: Vec<u8>,
    stderr: Vec<u8>,
    /// The messages to stdin by number. `None` is the end of input.
    messages: BTreeMap<u64, Option<Bytes>>,
    steps: VecDeque<Step>,
    /// When the next step happens. `None` if time alone will not bring it.
    next_step_at: Option<Instant>,
    deadline: Option<Instant>,
}

impl Execution {
    pub(crate) fn new(workspace: WorkspaceId, job: Option<JobId>, command: Command, steps: VecDeque<Step>) -> Self {
        let now = Instant::now();
        let messages = match command.get_stdin() {
            Stdin::Piped => BTreeMap::new(),
            Stdin::Bytes(bytes) => BTreeMap::from([(0, Some(bytes.clone())), (1, None)]),
            _ => BTreeMap::from([(0, None)]),
        };
        Self {
            deadline: command.get_timeout().and_then(|timeout| now.checked_add(timeout)),
            next_step_at: Some(now),
            workspace,
            job,
            command,
            end: None,
            stdout: Vec::new(),
            stderr: Vec::new(),
            messages,
            steps,
        }
    }

    /// What has reached its stdin so far.
    pub fn stdin(&self) -> Vec<u8> {
        self.delivered().map_while(Option::as_deref).flatten().copied().collect()
    }

    /// The messages up to the first number that has not been sent.
    fn delivered(&self) -> impl Iterator<Item = &Option<Bytes>> {
        (0..).map_while(|number| self.messages.get(&number))
    }

    pub(crate) fn is_stdin_closed(&self) -> bool {
        self.delivered().any(Option::is_none)
    }

    /// The number of the first message that has not been sent.
    pub(crate) fn next_message(&self) -> u64 {
        self.delivered().count() as u64
    }

    pub(crate) fn receive(&mut self, number: u64, message: Option<Bytes>) {
        if self.end.is_some() {
            return;
        }
        self.messages.entry(number).or_insert(message);
        let is_waiting = self.next_step_at.is_none() && matches!(self.steps.front(), Some(Step::ReadStdin));
        if is_waiting {
            self.next_step_at = Some(Instant::now());
        }
    }

    /// Returns the output after `offsets`, one stream at a time, and moves them past it.
    pub(crate) fn read(&self, offsets: &mut Offsets) -> Option<Chunk> {
        if let Some(bytes) = read_from(&self.stdout, &mut offsets.stdout) {
            return Some(Chunk::Stdout(bytes));
        }
        read_from(&self.stderr, &mut offsets.stderr).map(Chunk::Stderr)
    }

    /// When it next does something of its own accord.
    pub(crate) fn due_at(&self) -> Option<Instant> {
        [self.next_step_at, self.deadline].into_iter().flatten().min()
    }

    /// Does the one thing that is due: the next step, or timing out.
    pub(crate) fn advance(&mut self, disk: &mut Tree) {
        let Some(now) = self.next_step_at.filter(|&at| Some(at) == self.due_at()) else {
            self.finish(JobEnd::Exited(ExitStatus::new(TERMINATED, ExitCause::TimedOut)));
            return;
        };
        match self.steps.pop_front() {
            Some(Step::Stdout(bytes)) => self.stdout.extend_from_slice(&bytes),
            Some(Step::Stderr(bytes)) => self.stderr.extend_from_slice(&bytes),
            Some(Step::Write(path, content)) => {
                disk.insert(self.absolute(&path), content);
            }
            Some(Step::Remove(path)) => {
                let removed = self.absolute(&path);
                disk.retain(|file, _| !file.starts_with(&removed));
            }
            Some(Step::Sleep(duration)) => {
                self.next_step_at = now.checked_add(duration);
                if self.next_step_at.is_none() {
                    self.steps.clear();
                }
            }
            Some(Step::ReadStdin) if self.is_stdin_closed() => {}
            Some(Step::ReadStdin) => {
                self.steps.push_front(Step::ReadStdin);
                self.next_step_at = None;
            }
            Some(Step::End(end)) => self.finish(end),
            None => self.exit(0),
        }
    }

    pub(crate) fn exit(&mut self, code: i32) {
        self.finish(JobEnd::Exited(ExitStatus::new(code, ExitCause::Exited)));
    }

    /// Ends it, unless it has ended already.
    pub(crate) fn finish(&mut self, end: JobEnd) {
        self.end.get_or_insert(end);
        self.next_step_at = None;
        self.deadline = None;
    }

    fn absolute(&self, path: &Path) -> PathBuf {
        let cwd = self.command.get_cwd().unwrap_or(Path::new(ROOT));
        resolve(&cwd.join(path))
    }
}

fn read_from(stream: &[u8], offset: &mut u64) -> Option<Bytes> {
    let rest = stream.get(usize::try_from(*offset).ok()?..)?;
    if rest.is_empty() {
        return None;
    }
    *offset += rest.len() as u64;
    Some(Bytes::copy_from_slice(rest))
}

// Input and output can hold secrets.
impl std::fmt::Debug for Execution {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Execution")
            .field("workspace", &self.workspace)
            .field("job", &self.job)
            .field("command", &self.command)
            .field("end", &self.end)
            .finish_non_exhaustive()
    }
}
