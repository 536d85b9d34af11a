//! Brings the work that is not on the branch to files on the host.

use std::path::{Path, PathBuf};

use futures::TryStreamExt;
use sandfan_core::text::counted;
use sandfan_core::{Context, LeftBehind, LeftBehindReason, Payload, Result, Workspace};
use sandfan_runner::{Saved, lossy};
use sandfan_secrets::Masker;
use tokio::fs::File;
use tokio::io::AsyncWriteExt;

use crate::records::Workspaces;
use crate::records::save::Saver;

/// The most that one workspace may bring back beside its branch.
const MAX_ARTIFACTS: u64 = 64 * 1024 * 1024 * 1024;

impl Workspaces {
    /// Writes a file in the repository's state folder. One that is there already stays whole until the new one is.
    pub(crate) async fn store(&self, path: &Path, content: &Payload, mut masker: Masker) -> Result<()> {
        let partial = path.with_file_name(".sandfan-partial");
        let write = async {
            // If the repository has been moved, nothing is made in its old place.
            self.repo.common_dir().metadata()?;
            tokio::fs::create_dir_all(path.parent().unwrap_or(path)).await?;
            let mut file = File::create(&partial).await?;
            let mut chunks = content.chunks();
            while let Some(chunk) = chunks.try_next().await? {
                file.write_all(&masker.push(&chunk)).await?;
            }
            file.write_all(&masker.finish()).await?;
            file.flush().await?;
            file.sync_data().await?;
            tokio::fs::rename(&partial, path).await
        };
        let written = write.await.inspect_err(|_| drop(std::fs::remove_file(&partial)));
        written.context(|| format!("cannot write {}", path.display()))
    }
}

impl Saver {
    /// Fetches what a diff has left behind. One file that fails does not keep the others from coming.
    pub(crate) async fn fetch_artifacts(&self, left_behind: &[LeftBehind], saved: &mut Saved) -> Result<()> {
        let Self { workspaces, workspace, secrets, artifacts: Some(folder), .. } = self else { return Ok(()) };
        let mut room = MAX_ARTIFACTS;
        let mut result = Ok(());
        let mut ignored = 0;
        for left in left_behind {
            let content = match workspace.files().download(&left.rescue, room).await {
                Err(error) if error.is_retryable() || error.kind().is_gone() => return Err(error),
                Err(error) => {
                    result = result.and(Err(error));
                    continue;
                }
                Ok(content) => content,
            };
            room -= content.len();
            // A file that the task was asked for, or that would be on the branch, stays exact.
            let is_exact = matches!(
                left.reason,
                LeftBehindReason::Artifact | LeftBehindReason::TooLarge | LeftBehindReason::Encrypted
            );
            let (target, notice) = describe(left, folder);
            workspaces.store(&target, &content, if is_exact { Masker::default() } else { secrets.masker() }).await?;
            ignored += usize::from(left.reason == LeftBehindReason::Ignored);
            saved.notices.extend(notice.map(|what| format!("{what} at {}", target.display())));
            saved.artifacts.push(lossy(target));
        }
        if ignored > 0 {
            let count = counted(ignored, "artifact");
            saved.notices.push(format!("files that git ignores came back as {count} in {}", folder.display()));
        }
        result
    }
}

/// Where it goes, and the start of a notice about it.
fn describe(left: &LeftBehind, folder: &Path) -> (PathBuf, Option<String>) {
    let mut target = folder.join(&left.path);
    let name = left.path.display();
    if matches!(left.reason, LeftBehindReason::Submodule | LeftBehindReason::OffHead) {
        target.as_mut_os_string().push(".patch");
    }
    let notice = match left.reason {
        LeftBehindReason::Artifact | LeftBehindReason::Ignored => return (target, None),
        LeftBehindReason::Submodule => format!("changes in the submodule {name} are not on the branch; their patch is"),
        LeftBehindReason::OffHead => {
            format!("the work in {name} was not under HEAD, so it is not on the branch; its patch is")
        }
        LeftBehindReason::Encrypted => {
            format!("{name} cannot be encrypted here, so it is not on the branch; its plain text is")
        }
        _ => format!("{name} is too large for the branch (see max_file_size); it is"),
    };
    (target, Some(notice))
}
