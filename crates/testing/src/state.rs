//! All that the fake backend holds.
//!
//! No task drives the commands. Whoever looks at the state first lets them catch up with the clock.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::{Component, Path, PathBuf};

use sandfan_core::{Bytes, Capabilities, Error, ErrorKind, JobEnd, JobId, ObjectId, Result, Spec, WorkspaceId};
use tokio::time::Instant;

use crate::{Call, Execution, Fault, Operation};

pub(crate) const ROOT: &str = "/work";
pub(crate) const SCRATCH: &str = "/scratch";

/// The content of files, by path.
pub type Tree = BTreeMap<PathBuf, Bytes>;

#[derive(Default)]
pub(crate) struct State {
    pub(crate) capabilities: Capabilities,
    /// The work tree of a new workspace.
    pub(crate) source: Tree,
    /// The work tree of each commit that a diff has named.
    pub(crate) commits: BTreeMap<ObjectId, Tree>,
    pub(crate) snapshots: BTreeMap<String, Tree>,
    pub(crate) machines: BTreeMap<WorkspaceId, Machine>,
    pub(crate) removed: Vec<(WorkspaceId, Tree)>,
    pub(crate) executions: Vec<Execution>,
    /// The indices of the executions that may not have ended.
    pub(crate) running: BTreeSet<usize>,
    pub(crate) calls: Vec<Call>,
    pub(crate) injected: BTreeMap<Operation, VecDeque<Fault>>,
}

/// A workspace that exists.
pub(crate) struct Machine {
    pub(crate) spec: Spec,
    pub(crate) base: ObjectId,
    pub(crate) base_tree: Tree,
    /// Every file, by its absolute path.
    pub(crate) disk: Tree,
    /// The changes that diffs leave out. `None` is a deletion.
    pub(crate) set_aside: BTreeMap<PathBuf, Option<Bytes>>,
    /// The index of each job's execution, by the job's id.
    pub(crate) jobs: BTreeMap<String, usize>,
    pub(crate) checkpoints: BTreeMap<String, Tree>,
}

impl Machine {
    /// The files of the work tree, by their paths from its root.
    pub(crate) fn tree(&self) -> Tree {
        let relative =
            |(path, content): (&PathBuf, &Bytes)| Some((path.strip_prefix(ROOT).ok()?.into(), content.clone()));
        self.disk.iter().filter_map(relative).collect()
    }
}

impl State {
    /// Performs every step that is due, earliest first.
    pub(crate) fn catch_up(&mut self) {
        let now = Instant::now();
        self.running.retain(|&index| self.executions[index].end.is_none());
        while let Some((at, index)) = self.next_due()
            && at <= now
        {
            let execution = &mut self.executions[index];
            match self.machines.get_mut(&execution.workspace) {
                Some(machine) => execution.advance(&mut machine.disk),
                None => execution.finish(JobEnd::Lost),
            }
        }
    }

    fn next_due(&self) -> Option<(Instant, usize)> {
        self.running.iter().filter_map(|&index| Some((self.executions[index].due_at()?, index))).min()
    }

    pub(crate) fn machine(&mut self, id: &WorkspaceId) -> Result<&mut Machine> {
        let lost = || Error::new(ErrorKind::WorkspaceLost, format!("the workspace {id} is gone"));
        self.machines.get_mut(id).ok_or_else(lost)
    }

    /// The index of a job's execution.
    pub(crate) fn job(&mut self, workspace: &WorkspaceId, job: &JobId) -> Result<usize> {
        let index = self.machine(workspace)?.jobs.get(job.as_str()).copied();
        index.ok_or_else(|| Error::new(ErrorKind::NotFound, format!("the job {job} was never started")))
    }

    /// Ends all that runs in a workspace.
    pub(crate) fn end_all(&mut self, workspace: &WorkspaceId, end: impl Fn(&mut Execution)) {
        for &index in &self.running {
            let execution = &mut self.executions[index];
            if execution.workspace == *workspace {
                end(execution);
            }
        }
    }

    /// Takes a workspace away, with all that runs there.
    pub(crate) fn take_machine(&mut self, id: &WorkspaceId) -> Option<Machine> {
        self.end_all(id, |execution| execution.finish(JobEnd::Lost));
        self.machines.remove(id)
    }
}

/// The absolute form of a path that may be relative to the work tree.
pub(crate) fn resolve(path: &Path) -> PathBuf {
    let mut resolved = PathBuf::from(ROOT);
    for component in path.components() {
        match component {
            Component::CurDir => {}
            Component::ParentDir => {
                resolved.pop();
            }
            other => resolved.push(other),
        }
    }
    resolved
}
