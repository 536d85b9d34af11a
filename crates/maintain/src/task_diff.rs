//! What merging one task would bring.

use futures::TryStreamExt;
use sandfan_core::{Context, Error, ErrorKind, FileChange, ObjectId, Payload, PayloadWriter, Result};
use sandfan_plan::{Settings, StoredPlan};
use sandfan_runner::{StoredRun, TaskState};
use sandfan_secrets::Masker;

use crate::results::{Results, listed};

/// What `Runner::diff` found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct TaskDiff {
    /// The commit that the patch applies to.
    pub base: Option<ObjectId>,
    /// The task's work, unless there is none.
    pub commit: Option<ObjectId>,
    /// The files that change.
    pub files: Vec<FileChange>,
    /// The change, as a patch that `git apply` accepts. A secret in it is masked.
    pub patch: Payload,
    /// What the user should know about it.
    pub notices: Vec<String>,
}

async fn masked(patch: &Payload, mut masker: Masker) -> Result<Payload> {
    let mut masked = PayloadWriter::new(u64::MAX);
    let mut chunks = patch.chunks();
    while let Some(chunk) = chunks.try_next().await.context(|| "cannot read a temporary file")? {
        masked.push(&masker.push(&chunk)).await?;
    }
    masked.push(&masker.finish()).await?;
    Ok(masked.finish())
}

/// What a merge would bring in for one task of `run`. It moves no branch.
pub async fn diff(settings: &Settings, run: &StoredRun, plan: &StoredPlan, task: &str) -> Result<TaskDiff> {
    let results = Results::read(settings, run, plan).await?;
    let missing = || Error::new(ErrorKind::NotFound, format!("the run {} has no task `{task}`", run.id()));
    let task = results.state.task(task).ok_or_else(missing)?;
    let mut diff = TaskDiff::default();
    let Some(commit) = results.latest(task, &mut diff.notices).await? else {
        return Ok(TaskDiff { base: task.base.clone(), ..diff });
    };
    let (from, to) = results.range(task, &commit, &mut diff).await?;
    (diff.files, diff.patch) = tokio::try_join!(settings.repo.changes(&from, &to), settings.repo.patch(&from, &to))?;
    if let Some(secrets) = results.about_secrets(task, &commit, &from).await? {
        diff.patch = masked(&diff.patch, results.plan.settings.secrets.masker()).await?;
        diff.notices.push(format!("{secrets}, which is masked here: `git diff {from} {commit}` is exact"));
    }
    Ok(TaskDiff { base: Some(from), commit: Some(commit), ..diff })
}

impl Results {
    async fn latest(&self, task: &TaskState, notices: &mut Vec<String>) -> Result<Option<ObjectId>> {
        match self.files().preview(&self.state, task).await {
            Ok(Some(commit)) => return Ok(Some(commit)),
            Ok(None) => {}
            Err(error) if task.commit.is_none() => return Err(error),
            Err(error) => {
                notices.push(format!("this lacks any edits in its workspace, which cannot be read: {error:#}"))
            }
        }
        Ok(self.on_branch(task).await?.map(|work| work.commit))
    }

    /// What to compare. Where a merge would bring nothing, or would conflict, that is the task's own change.
    async fn range(&self, task: &TaskState, commit: &ObjectId, diff: &mut TaskDiff) -> Result<(ObjectId, ObjectId)> {
        let repo = self.repo();
        let start = self.start().await?;
        let (base, notice) = if start.holds(commit).await? {
            (task.base.as_ref().unwrap_or(&self.base), "HEAD has this work already".into())
        } else if self.plan.base_is_loose && !start.holds(&self.base).await? {
            (&self.base, "a merge also brings the changes that were uncommitted when the run began".into())
        } else if repo.fork_point(&start.lineage, commit).await?.is_none() {
            (&self.base, "it shares no history with HEAD, so it cannot be merged".into())
        } else if repo.is_ancestor(&start.tip, commit).await? {
            return Ok((start.tip, commit.clone()));
        } else {
            let merged = repo.merge_trees(&start.lineage, commit).await?;
            if merged.conflicts.is_empty() {
                return Ok((start.tip, merged.tree));
            }
            (&start.lineage, format!("it conflicts with your newer commits in {}", listed(&merged.conflicts)))
        };
        diff.notices.push(notice);
        Ok((repo.fork_point(base, commit).await?.unwrap_or(base.clone()), commit.clone()))
    }
}
