//! Gives a task what the tasks in its `collect` produced, and the change that it is to review. The test of a
//! merge gets what the task that it tests had.

use std::fs::File;
use std::path::{Path, PathBuf};

use futures::TryStreamExt;
use sandfan_core::{AnyWorkspace, Command, Context, ObjectId, Payload, Result, Workspace};
use sandfan_git::Repo;
use sandfan_plan::TaskSpec;
use sandfan_runner::{Opened, Report, RunState, StoredRun, TaskContext, TaskState};

use crate::records::{files_under, record_of};

/// What one task produced.
#[derive(Clone, Debug)]
struct Collected {
    task: TaskState,
    reports: Vec<Report>,
    artifacts: PathBuf,
}

/// A task of another run whose work is being tested. Its `verify` may need more than its commits.
#[derive(Debug)]
pub struct Tested {
    artifacts: Option<PathBuf>,
    collected: Vec<Collected>,
}

fn collected_by(task: &TaskSpec, run: &StoredRun, state: &RunState) -> Vec<Collected> {
    let describe = |earlier: &TaskState| Collected {
        reports: state.reports.iter().filter(|report| report.task == earlier.id).cloned().collect(),
        artifacts: run.artifacts(earlier),
        task: earlier.clone(),
    };
    task.collect.iter().filter_map(|name| state.task(name)).map(describe).collect()
}

impl Tested {
    /// Notes what `task` had in `run`.
    pub fn new(run: &StoredRun, state: &RunState, task: &TaskSpec) -> Self {
        let artifacts = state.task(&task.id).map(|task| run.artifacts(task));
        Self { artifacts, collected: collected_by(task, run, state) }
    }

    /// Puts the task's artifacts back where it made them. The commit's own files win.
    pub(super) async fn restore_artifacts(&self, workspace: &AnyWorkspace) -> Result<()> {
        let Some(stored) = &self.artifacts else { return Ok(()) };
        for path in files_under(stored) {
            let inside = path.strip_prefix(stored).unwrap_or(&path);
            let is_there = Command::shell(r#"[ -e "./$0" ]"#).arg(inside);
            if !workspace.exec(&is_there).await?.status.success() {
                workspace.files().write(inside, read(&path)?).await?;
            }
        }
        Ok(())
    }
}

fn read(path: &Path) -> Result<Payload> {
    Payload::from_file(File::open(path).context(|| format!("cannot read {}", path.display()))?)
}

pub(super) fn folder(workspace: &AnyWorkspace) -> PathBuf {
    workspace.files().scratch().join("inputs")
}

pub(super) fn patch_under_review(workspace: &AnyWorkspace) -> PathBuf {
    workspace.files().scratch().join("review.patch")
}

/// A task's summary, with a line for each finding.
pub fn summary(task: &TaskState) -> String {
    let findings = task.findings.iter().map(|finding| format!("- {finding}\n"));
    task.summary.iter().map(|summary| format!("{summary}\n")).chain(findings).collect()
}

/// Provides the commit that the run is against, and the patch since the point where the task's base forked
/// from it, as a pull request shows it. Returns that point.
pub(super) async fn provide_review(task: &TaskContext, opened: &mut Opened) -> Result<Option<ObjectId>> {
    let Some(against) = &task.run.plan.against else { return Ok(None) };
    let repo = &task.settings().repo;
    let record = record_of(task)?;
    let reviewed = record.first_base.as_ref().unwrap_or(&record.base);
    let fork = repo.fork_point(against, reviewed).await?.unwrap_or(against.clone());
    let patch = patch_under_review(&opened.workspace);
    if !task.attempt().has_job() {
        repo.send_commits(&opened.workspace, &record.base, &[against.clone(), fork.clone()]).await?;
        opened.workspace.files().write(&patch, repo.patch(&fork, reviewed).await?).await?;
    }
    opened.variables.extend([("SANDFAN_AGAINST", against.as_str().into()), ("SANDFAN_PATCH", patch.into())]);
    Ok(Some(fork))
}

/// Provides the results of the tasks that it collects, in each of its workspaces.
pub(super) async fn provide_collected(task: &TaskContext, tested: Option<&Tested>, opened: &mut Opened) -> Result<()> {
    let collected = match tested {
        Some(tested) => tested.collected.clone(),
        None => task.run.recorder.read(|state| collected_by(task.spec(), &task.run.stored, state)),
    };
    if collected.is_empty() {
        return Ok(());
    }
    let own = (&opened.workspace, &mut opened.variables);
    let remote = opened.remote.as_ref().map(|remote| (remote, &mut opened.remote_variables));
    for (workspace, variables) in [Some(own), remote].into_iter().flatten() {
        variables.push(("SANDFAN_INPUTS", folder(workspace).into()));
        if !task.attempt().has_job() {
            let all = futures::stream::iter(Vec::from_iter(collected.iter().map(Ok)));
            all.try_for_each_concurrent(4, |one| provide(&task.settings().repo, workspace, one)).await?;
        }
    }
    Ok(())
}

async fn provide(repo: &Repo, workspace: &AnyWorkspace, collected: &Collected) -> Result<()> {
    let Collected { task, reports, artifacts } = collected;
    let folder = folder(workspace).join(&task.id);
    let files = workspace.files();
    let patch = match task.base.as_ref().zip(task.commit.as_ref()) {
        Some((base, commit)) => {
            repo.patch(&repo.fork_point(base, commit).await?.unwrap_or(base.clone()), commit).await?
        }
        None => Payload::default(),
    };
    files.write(folder.join("status"), format!("{}\n", task.status)).await?;
    files.write(folder.join("reports"), serde_json::to_string_pretty(reports).unwrap_or_default() + "\n").await?;
    files.write(folder.join("summary"), summary(task)).await?;
    files.write(folder.join("result"), task.result.clone().map(|text| text + "\n").unwrap_or_default()).await?;
    files.write(folder.join("patch"), patch).await?;
    for path in files_under(artifacts) {
        let inside = path.strip_prefix(artifacts).unwrap_or(&path);
        files.write(folder.join("artifacts").join(inside), read(&path)?).await?;
    }
    Ok(())
}
