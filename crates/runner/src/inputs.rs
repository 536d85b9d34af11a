//! Gives a task what the tasks in its `collect` produced.

use std::fs::File;
use std::path::{Path, PathBuf};

use futures::TryStreamExt;
use sandfan_core::{AnyWorkspace, Context, Payload, Result, Workspace};

use crate::attempt::Attempt;

pub(crate) fn folder(workspace: &AnyWorkspace) -> PathBuf {
    workspace.files().scratch().join("inputs")
}

impl Attempt {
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
        files.write(folder.join("result"), task.result.map(|text| text + "\n").unwrap_or_default()).await?;
        files.write(folder.join("patch"), patch).await?;
        let stored = self.shared.stored.artifacts(&name);
        for path in files_under(&stored) {
            let file = File::open(&path).context(|| format!("cannot read {}", path.display()))?;
            let inside = path.strip_prefix(&stored).unwrap_or(&path);
            files.write(folder.join("artifacts").join(inside), Payload::from_file(file)?).await?;
        }
        Ok(())
    }
}

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    entries.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}
