//! Finds runs, and names the files of each.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use sandfan_core::text::{one_line, suggest};
use sandfan_core::{Context, Error, ErrorKind, Result};
use sandfan_git::Repo;
use sandfan_plan::{Phase, RunPlan, StoredPlan};

use crate::store::journal;
use crate::store::state::{RunState, TaskState};

/// Ends the id of a run that a merge made, to verify or to resolve. It never counts as the latest.
const FOR_MERGE: &str = "-merge";
const PLAN: &str = "plan.json";

/// One of a command's two output streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogStream {
    /// Its stdout.
    Stdout,
    /// Its stderr.
    Stderr,
}

/// The runs of one repository, whichever process made them.
#[derive(Clone, Debug)]
pub struct Runs {
    folder: PathBuf,
}

impl Runs {
    /// The runs of `repo`. It does no I/O.
    pub fn new(repo: &Repo) -> Self {
        Self { folder: repo.state_dir().join("runs") }
    }

    /// Every run, the newest first.
    pub fn list(&self) -> Result<Vec<StoredRun>> {
        let entries = match fs::read_dir(&self.folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.context(|| format!("cannot read {}", self.folder.display()))?,
        };
        let runs = entries
            .flatten()
            .filter_map(|entry| Some(StoredRun { id: entry.file_name().into_string().ok()?, folder: entry.path() }));
        let mut runs: Vec<_> = runs.filter(|run| run.journal().is_file()).collect();
        runs.sort_by(|one, other| other.id.cmp(&one.id));
        Ok(runs)
    }

    /// The run with this id, or else the latest.
    pub fn find(&self, id: Option<&str>) -> Result<StoredRun> {
        let runs = self.list()?;
        let missing = || match id {
            Some(id) => {
                format!("there is no run `{}`; {}", one_line(id, 70), suggest(id, runs.iter().map(StoredRun::id)))
            }
            None => "this repository has no runs yet".into(),
        };
        let found = runs.iter().find(|run| id.map_or(!run.is_for_merge(), |id| run.id == id));
        found.cloned().ok_or_else(|| Error::new(ErrorKind::NotFound, missing()))
    }

    /// The task `RUN/ID`, or for a bare `ID` the one in the latest run that has such a task.
    pub fn find_task(&self, name: &str) -> Result<(StoredRun, TaskState)> {
        let (runs, id) = match name.split_once('/') {
            Some((run, id)) => (vec![self.find(Some(run))?], id),
            None => (self.find(None).and(self.list())?.into_iter().filter(|run| !run.is_for_merge()).collect(), name),
        };
        let mut hint = None;
        for run in runs {
            let state = run.state()?;
            if let Some(task) = state.task(id) {
                return Ok((run, task.clone()));
            }
            hint.get_or_insert_with(|| suggest(id, state.tasks.iter().map(|task| task.id.as_str())));
        }
        Err(Error::new(
            ErrorKind::NotFound,
            format!("there is no task `{}`; {}", one_line(id, 70), hint.unwrap_or_default()),
        ))
    }

    /// The runs that a runner is at work on, the newest first.
    pub fn live(&self) -> Result<Vec<StoredRun>> {
        Ok(self.list()?.into_iter().filter(StoredRun::is_live).collect())
    }

    /// Makes the folder of a new run, and stores its plan. Ids are the time in UTC, so they sort by age.
    pub(crate) fn create(&self, plan: &RunPlan) -> io::Result<StoredRun> {
        fs::create_dir_all(&self.folder)?;
        let suffix = if plan.settings.is_for_merge { FOR_MERGE } else { "" };
        let run = loop {
            let id = format!("{}{suffix}", jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S-%3f"));
            let folder = self.folder.join(&id);
            match fs::DirBuilder::new().mode(0o700).create(&folder) {
                Ok(()) => break StoredRun { id, folder },
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                Err(error) => return Err(error),
            }
        };
        let mut file = fs::File::create(run.folder.join(PLAN))?;
        file.write_all(&serde_json::to_vec(&plan.to_stored())?)?;
        file.sync_data()?;
        Ok(run)
    }
}

/// One run's files.
#[derive(Clone, Debug)]
pub struct StoredRun {
    pub(crate) id: String,
    pub(crate) folder: PathBuf,
}

impl StoredRun {
    /// The run's id.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Reads the run's state from its journal.
    pub fn state(&self) -> Result<RunState> {
        journal::read(&self.folder, &self.id)
    }

    /// Reads what the run was started with.
    pub fn plan(&self) -> Result<StoredPlan> {
        journal::read_versioned(&self.folder.join(PLAN), RunPlan::FORMAT)
    }

    /// Whether a runner is at work on it.
    pub fn is_live(&self) -> bool {
        journal::is_live(&self.folder)
    }

    /// The file with what a task printed in one phase, exact but for masked secrets. It is missing
    /// if the task printed nothing.
    pub fn log(&self, task: &TaskState, phase: Phase, stream: LogStream) -> PathBuf {
        let stream = if stream == LogStream::Stdout { "stdout" } else { "stderr" };
        self.attempt(task).join(format!("{phase}.{stream}"))
    }

    /// Whether a merge made it, to test or to resolve.
    pub fn is_for_merge(&self) -> bool {
        self.id.ends_with(FOR_MERGE)
    }

    /// The folder with all its files.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The file of its journal.
    pub fn journal(&self) -> PathBuf {
        journal::path(&self.folder)
    }

    /// The folder with the logs of a task's latest attempt.
    pub fn attempt(&self, task: &TaskState) -> PathBuf {
        self.folder.join("tasks").join(&task.id).join(task.attempt.to_string())
    }

    /// The folder with what that attempt brought back beside its branch.
    pub fn artifacts(&self, task: &TaskState) -> PathBuf {
        self.attempt(task).join("artifacts")
    }
}
