//! Gives a task what the tasks in its `collect` produced, and the change that it is to review.

use std::fs::File;
use std::path::{Path, PathBuf};

use futures::TryStreamExt;
use sandfan_core::{AnyWorkspace, Context, ObjectId, Payload, Result, Workspace};

use crate::TaskState;
use crate::attempt::Attempt;

pub(crate) fn folder(workspace: &AnyWorkspace) -> PathBuf {
    workspace.files().scratch().join("inputs")
}

pub(crate) fn patch_under_review(workspace: &AnyWorkspace) -> PathBuf {
    workspace.files().scratch().join("review.patch")
}

/// A task's summary, with a line for each finding.
pub(crate) fn summary(task: &TaskState) -> String {
    let findings = task.findings.iter().map(|finding| format!("- {finding}\n"));
    task.summary.iter().map(|summary| format!("{summary}\n")).chain(findings).collect()
}

impl Attempt {
    /// Provides the commit of `--against`, and the patch since the point where `base` forked from it,
    /// as a pull request shows it. Returns that point.
    pub(crate) async fn provide_review(&self, workspace: &AnyWorkspace, base: &ObjectId) -> Result<Option<ObjectId>> {
        let (Some(against), repo) = (&self.shared.against, &self.shared.runner.repo) else { return Ok(None) };
        let reviewed = self.earlier.base.as_ref().unwrap_or(base);
        let fork = repo.fork_point(against, reviewed).await?.unwrap_or(against.clone());
        if self.earlier.progress.job.is_none() {
            repo.send_commits(workspace, base, &[against.clone(), fork.clone()]).await?;
            workspace.files().write(patch_under_review(workspace), repo.patch(&fork, reviewed).await?).await?;
        }
        Ok(Some(fork))
    }

    pub(crate) async fn provide_inputs(&self, workspace: &AnyWorkspace) -> Result<()> {
        let names = futures::stream::iter(self.task.collect.clone().into_iter().map(Ok));
        names.try_for_each_concurrent(4, |name| self.provide(workspace, name)).await
    }

    async fn provide(&self, workspace: &AnyWorkspace, name: String) -> Result<()> {
        let (task, folder, files) =
            (self.shared.recorder.task(&name), folder(workspace).join(&name), workspace.files());
        let patch = match task.base.as_ref().zip(task.commit.as_ref()) {
            Some((base, commit)) => self.shared.runner.repo.patch(base, commit).await?,
            None => Payload::default(),
        };
        files.write(folder.join("status"), format!("{}\n", task.status)).await?;
        let reports = serde_json::to_string_pretty(&self.shared.recorder.reports(&name)).unwrap_or_default();
        files.write(folder.join("reports"), reports + "\n").await?;
        files.write(folder.join("summary"), summary(&task)).await?;
        files.write(folder.join("result"), task.result.clone().map(|text| text + "\n").unwrap_or_default()).await?;
        files.write(folder.join("patch"), patch).await?;
        let stored = self.shared.stored.artifacts(&task);
        for path in files_under(&stored) {
            let file = File::open(&path).context(|| format!("cannot read {}", path.display()))?;
            let inside = path.strip_prefix(&stored).unwrap_or(&path);
            files.write(folder.join("artifacts").join(inside), Payload::from_file(file)?).await?;
        }
        Ok(())
    }
}

pub(crate) fn files_under(folder: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    entries.flat_map(|path| if path.is_dir() && !path.is_symlink() { files_under(&path) } else { vec![path] }).collect()
}
