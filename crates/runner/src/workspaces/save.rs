//! Brings a workspace's work to the host: commits to a branch, and the rest to files.

use std::path::Path;

use sandfan_core::{
    AnyWorkspace, Context, Diff, DiffOptions, Error, ErrorKind, LeftBehindReason, ObjectId, Payload, Result, Workspace,
    WorkspaceId,
};
use serde::{Deserialize, Serialize};
use tokio::fs::File;

use crate::store::event::lossy;
use crate::{Saved, WorkspaceRecord, Workspaces};

/// New, uncommitted files above this size stay off the branch, unless a task says otherwise.
pub(crate) const MAX_FILE_SIZE: u64 = 50_000_000;
/// The most that one workspace may bring back beside its branch.
const MAX_ARTIFACTS: u64 = 64 * 1024 * 1024 * 1024;

/// Work whose objects are in the repository.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Fetched {
    commit: ObjectId,
    tree: ObjectId,
    committed_secrets: Vec<String>,
}

/// The pin that keeps what was last fetched while a task ran.
pub(crate) fn interim_pin(id: &WorkspaceId) -> String {
    format!("saves/{id}")
}

/// A file that is there already stays whole until the new one is.
pub(crate) async fn store(path: &Path, content: &Payload) -> Result<()> {
    let partial = path.with_file_name(".sandfan-partial");
    let write = async {
        tokio::fs::create_dir_all(path.parent().unwrap_or(path)).await?;
        let mut file = File::create(&partial).await?;
        content.write_to(&mut file).await?;
        file.sync_data().await?;
        tokio::fs::rename(&partial, path).await
    };
    write
        .await
        .inspect_err(|_| drop(std::fs::remove_file(&partial)))
        .context(|| format!("cannot write {}", path.display()))
}

impl Workspaces {
    /// Saves a workspace's work on the branch `agent/AGENT/NAME`, or one like it if that is taken.
    /// Work that is on its branch already makes no new one.
    pub async fn save(&self, workspace: &AnyWorkspace, record: &mut WorkspaceRecord) -> Result<Saved> {
        let options =
            DiffOptions::default().message(format!("Save the work in {}", record.id)).max_file_size(MAX_FILE_SIZE);
        let (artifacts, mut result) =
            (self.repo.state_dir().join("artifacts").join(record.id.as_str()), Saved::default());
        self.save_into(workspace, record, options, &artifacts, |saved| result = saved).await.map(|()| result)
    }

    /// Calls `announce` with what was saved, also if the artifacts then fail.
    pub(crate) async fn save_into(
        &self,
        workspace: &AnyWorkspace,
        record: &mut WorkspaceRecord,
        options: DiffOptions,
        artifacts: &Path,
        announce: impl FnOnce(Saved),
    ) -> Result<()> {
        let diff = workspace.fetch_diff_with(&options.without_patch()).await?;
        let mut saved = match self.take_in(&diff, record).await? {
            Some(fetched) => self.branch(&fetched, record).await?,
            None => Saved::default(),
        };
        let rescued = rescue(workspace, &diff, artifacts, &mut saved).await;
        announce(saved);
        rescued
    }

    async fn take_in(&self, diff: &Diff, record: &WorkspaceRecord) -> Result<Option<Fetched>> {
        if diff.base != record.base {
            return Err(Error::new(ErrorKind::Corrupt, "the workspace names another base than the one it was given"));
        }
        self.repo.import(diff).await?;
        let (commit, tree) = (diff.commit.clone(), diff.tree.clone());
        let committed_secrets = diff.committed_secrets.iter().map(lossy).collect();
        Ok((!diff.is_empty()).then_some(Fetched { commit, tree, committed_secrets }))
    }

    /// Keeps the work so far under `refs/sandfan/`, in case the workspace vanishes.
    pub(crate) async fn save_interim(&self, diff: &Diff, record: &mut WorkspaceRecord) -> Result<()> {
        if record.interim.as_ref().is_some_and(|earlier| earlier.tree == diff.tree) {
            return Ok(());
        }
        let Some(fetched) = self.take_in(diff, record).await? else { return Ok(()) };
        record.interim = Some(fetched);
        self.write(record)?;
        self.repo.pin(&interim_pin(&record.id), &diff.commit).await
    }

    /// For a workspace that has vanished: puts the work that was last fetched from it on a branch, if there is any.
    pub async fn salvage(&self, record: &mut WorkspaceRecord) -> Result<Option<Saved>> {
        // A claim is from the final save, which is newer.
        match record.claim.clone().map(|(_, fetched)| fetched).or(record.interim.clone()) {
            Some(fetched) => self.branch(&fetched, record).await.map(Some),
            None => Ok(None),
        }
    }

    async fn branch(&self, fetched: &Fetched, record: &mut WorkspaceRecord) -> Result<Saved> {
        // A runner was killed while it made the branch.
        if let Some((name, Fetched { commit, .. })) =
            record.claim.clone().filter(|(name, _)| record.branch.as_ref() != Some(name))
        {
            self.repo.set_branch(&name, None, &commit).await.ok();
            if self.repo.branch_tip(&name).await? == Some(commit) {
                record.branch = Some(name);
            }
        }
        let mut saved = Saved::default();
        let earlier = match &record.branch {
            Some(branch) => self.repo.resolve(&format!("refs/heads/{branch}")).await.ok(),
            None => None,
        };
        let commit = match earlier {
            Some(tip) if self.repo.changes(&tip, &fetched.commit).await?.is_empty() => tip,
            Some(tip) if self.advance(record, &tip, fetched).await? => fetched.commit.clone(),
            _ => {
                let wanted = record.wanted_branch();
                // On a full disk the branch may still fit.
                let claim = |name: &str| {
                    record.claim = Some((name.into(), fetched.clone()));
                    self.write(record).ok();
                };
                let branch = self.repo.create_branch_noting(&wanted, &fetched.commit, claim).await?;
                if let Some(own) = record.branch.as_ref().filter(|own| record.first_base.is_some() && **own != branch) {
                    saved.notices.push(format!("{own} is checked out or has been moved, so the work is on {branch}"));
                } else if branch != wanted {
                    saved.notices.push(format!("the name {wanted} is taken or blocked, so the work is on {branch}"));
                }
                record.branch = Some(branch);
                // The work is safe by now, whatever becomes of the record.
                self.write(record).ok();
                fetched.commit.clone()
            }
        };
        // The workspace's own list of changes is only its word.
        let changes = self.repo.changes(record.first_base.as_ref().unwrap_or(&record.base), &commit).await?;
        (saved.branch, saved.commit, saved.files) = (record.branch.clone(), Some(commit), changes.len());
        saved.insertions = changes.iter().filter_map(|change| change.insertions).sum();
        saved.deletions = changes.iter().filter_map(|change| change.deletions).sum();
        saved.committed_secrets = fetched.committed_secrets.clone();
        if !saved.committed_secrets.is_empty() {
            let files = saved.committed_secrets.join(", ");
            saved.notices.push(format!(
                "a commit on the branch holds the included file {files}, which may be a secret: do not push it"
            ));
        }
        Ok(saved)
    }

    /// Moves the branch of a follow-up, if it is still where the follow-up started from.
    async fn advance(&self, record: &mut WorkspaceRecord, tip: &ObjectId, to: &Fetched) -> Result<bool> {
        record.claim = Some((record.branch_name(), to.clone()));
        self.write(record).ok();
        Ok(*tip == record.base && self.repo.advance_branch(&record.branch_name(), tip, &to.commit).await?)
    }
}

pub(crate) async fn rescue(workspace: &AnyWorkspace, diff: &Diff, folder: &Path, saved: &mut Saved) -> Result<()> {
    let mut room = MAX_ARTIFACTS;
    for left in &diff.left_behind {
        let (mut target, name) = (folder.join(&left.path), left.path.display());
        let what = match left.reason {
            LeftBehindReason::Submodule => {
                target.as_mut_os_string().push(".patch");
                format!("changes in the submodule {name} are not on the branch; their patch is")
            }
            LeftBehindReason::OffHead => {
                target.as_mut_os_string().push(".patch");
                format!("the work in {name} was not under HEAD, so it is not on the branch; its patch is")
            }
            LeftBehindReason::Artifact => String::new(),
            _ => format!("{name} is too large for the branch (see max_file_size); it is"),
        };
        let content = workspace.files().download(&left.rescue, room).await?;
        room -= content.len();
        store(&target, &content).await?;
        saved.notices.extend((!what.is_empty()).then(|| format!("{what} at {}", target.display())));
        saved.artifacts.push(lossy(target));
    }
    Ok(())
}
