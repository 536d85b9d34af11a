use std::path::Path;

use sandfan_core::{Context, Error, ErrorKind, ObjectId, Result, Source};
use tempfile::TempDir;

use crate::Repo;
use crate::command::Git;

/// A source as a commit in some repository on the host.
#[derive(Debug)]
pub(crate) struct Base {
    pub(crate) repo: Repo,
    pub(crate) commit: ObjectId,
    /// Holds the repository of a source that has none.
    pub(crate) temporary: Option<TempDir>,
}

impl Base {
    pub(crate) async fn of(source: &Source) -> Result<Self> {
        match source {
            Source::Commit { repo, rev } => {
                let repo = Repo::discover(repo).await?;
                Ok(Self { commit: repo.resolve(rev).await?, repo, temporary: None })
            }
            Source::Dirty(folder) => {
                let repo = Repo::discover(folder).await?;
                repo.resolve("HEAD").await?;
                Ok(Self { commit: repo.commit_checkout().await?, repo, temporary: None })
            }
            Source::Directory(folder) => Self::of_folder(Some(folder)).await,
            Source::Empty => Self::of_folder(None).await,
            other => Err(Error::new(ErrorKind::Unsupported, format!("cannot start from {other:?}"))),
        }
    }

    async fn of_folder(folder: Option<&Path>) -> Result<Self> {
        let temporary = tempfile::tempdir().context(|| "cannot make a temporary folder (see TMPDIR)")?;
        let root = temporary.path().canonicalize().context(|| "cannot find a temporary folder")?;
        let folder = folder.unwrap_or(&root);
        let work_tree = folder.canonicalize().context(|| format!("cannot open the folder {}", folder.display()))?;
        if !work_tree.is_dir() {
            return Err(Error::invalid(format!("{} is not a folder", folder.display())));
        }
        Git::new(&root, "init -q --template=").env("GIT_DEFAULT_HASH", "sha1").run().await?;
        let repo = Repo { git_dir: root.join(".git"), common_dir: root.join(".git"), work_tree: Some(work_tree) };
        Ok(Self { commit: repo.capture("Start").await?, repo, temporary: Some(temporary) })
    }
}
