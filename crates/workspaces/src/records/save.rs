//! Brings a workspace's work to a branch on the host.

use std::path::PathBuf;
use std::sync::Arc;

use sandfan_core::{
    Ancestry, AnyWorkspace, Diff, DiffOptions, Error, ErrorKind, FileChange, LeftBehindReason, ObjectId, Result,
    Workspace,
};
use sandfan_runner::{Saved, lossy};
use sandfan_secrets::Secrets;

use crate::records::{Fetched, LastSave, WorkspaceRecord, Workspaces};

/// The largest file that is encrypted on the host. No commit takes a larger one.
const MAX_ENCRYPTED: u64 = 1024 * 1024 * 1024;

/// An open workspace, and how it is saved.
pub(crate) struct Saver {
    pub(crate) workspaces: Workspaces,
    pub(crate) workspace: AnyWorkspace,
    pub(crate) options: DiffOptions,
    /// The folder for what is not on the branch. With `None` that stays in the workspace.
    pub(crate) artifacts: Option<PathBuf>,
    pub(crate) secrets: Arc<Secrets>,
    /// Whether changes since its last save may join that save's branch. If not, they get another.
    pub(crate) adds_to_branch: bool,
}

/// Where new work goes, on a branch that the workspace has already.
struct Addition {
    /// A commit with the workspace's files.
    own: ObjectId,
    /// That commit, with what others have added to the branch. `None` if the two do not go together.
    tip: Option<ObjectId>,
}

impl Saver {
    pub(crate) async fn save(&self, record: &mut WorkspaceRecord) -> Result<Saved> {
        let mut diff = self.workspace.fetch_diff_with(&self.options).await?;
        let mut saved = self.save_commits(&mut diff, record).await?;
        self.fetch_artifacts(&diff.left_behind, &mut saved).await?;
        Ok(saved)
    }

    /// Puts a diff on the workspace's branch.
    pub(crate) async fn save_commits(&self, diff: &mut Diff, record: &mut WorkspaceRecord) -> Result<Saved> {
        if let Some(fetched) = self.import(diff, record).await? {
            return self.workspaces.branch(&fetched, &diff.commit, record, self.adds_to_branch).await;
        }
        let mut saved = Saved::default();
        saved.unfinished = diff.unfinished;
        Ok(saved)
    }

    /// The commit that a save would leave at the tip of the workspace's branch. No ref moves.
    pub(crate) async fn preview(&self, record: &WorkspaceRecord) -> Result<Option<ObjectId>> {
        let mut diff = self.workspace.fetch_diff_with(&self.options).await?;
        let Some(fetched) = self.import(&mut diff, record).await? else { return Ok(None) };
        let Some(tip) = self.workspaces.tip_of(record).await? else { return Ok(Some(fetched.commit)) };
        let Addition { own, tip } = self.workspaces.add(&fetched, &tip, record).await?;
        Ok(Some(tip.unwrap_or(own)))
    }

    /// Imports a diff. `None` if it holds no work for a branch. Files that are encrypted here leave its `left_behind`.
    async fn import(&self, diff: &mut Diff, record: &WorkspaceRecord) -> Result<Option<Fetched>> {
        let Self { workspaces: Workspaces { repo }, workspace, secrets, .. } = self;
        if diff.base != record.base {
            return Err(Error::new(ErrorKind::Corrupt, "the workspace names another base than the one it was given"));
        }
        repo.import(diff).await?;
        let (mut commit, mut tree) = (diff.commit.clone(), diff.tree.clone());
        if diff.lacks_filters {
            let mut plain = Vec::new();
            for left in diff.left_behind.iter().filter(|left| left.reason == LeftBehindReason::Encrypted) {
                plain.push((left.path.clone(), workspace.files().download(&left.rescue, MAX_ENCRYPTED).await?));
            }
            let filtered = repo.apply_filters(diff, &plain).await?;
            diff.left_behind.retain(|left| !filtered.encrypted.contains(&left.path));
            (commit, tree) = (filtered.commit, filtered.tree);
        }
        // Checking an older commit out is no work. Undoing an earlier save is.
        let has_only_looked = diff.ancestry == Ancestry::Switched && repo.is_ancestor(&commit, &diff.base).await?;
        if has_only_looked || (commit == diff.base && record.last_save.is_none()) {
            return Ok(None);
        }
        let mut places = secrets.in_history(repo, &diff.base, &commit).await?;
        places.extend(diff.committed_secrets.iter().map(lossy));
        let committed_secrets = Vec::from_iter(places);
        Ok(Some(Fetched { commit, tree, committed_secrets, ancestry: diff.ancestry, unfinished: diff.unfinished }))
    }

    /// Keeps the work so far under `refs/sandfan/`, in case the workspace vanishes.
    pub(crate) async fn save_interim(&self, mut diff: Diff, record: &mut WorkspaceRecord) -> Result<()> {
        if !diff.lacks_filters && record.interim.as_ref().is_some_and(|earlier| earlier.tree == diff.tree) {
            return Ok(());
        }
        let Some(fetched) = self.import(&mut diff, record).await? else { return Ok(()) };
        record.interim = Some(fetched.clone());
        self.workspaces.write(record)?;
        self.workspaces.repo.pin(&record.interim_pin(), &fetched.commit).await
    }
}

impl Workspaces {
    /// For a workspace that has vanished: puts the work that was last fetched from it on a branch, if there is any.
    pub async fn salvage(&self, record: &mut WorkspaceRecord) -> Result<Option<Saved>> {
        // A claim is from the final save, which is newer.
        match record.claim.clone().map(|(_, fetched)| fetched).or(record.interim.clone()) {
            Some(fetched) => self.branch(&fetched, &fetched.commit, record, true).await.map(Some),
            None => Ok(None),
        }
    }

    async fn tip_of(&self, record: &WorkspaceRecord) -> Result<Option<ObjectId>> {
        match &record.branch {
            Some(branch) => self.repo.branch_tip(branch).await,
            None => Ok(None),
        }
    }

    /// Works out how `fetched` joins the branch whose tip is `tip`.
    async fn add(&self, fetched: &Fetched, tip: &ObjectId, record: &WorkspaceRecord) -> Result<Addition> {
        let repo = &self.repo;
        let own = fetched.commit.clone();
        if repo.tree(tip).await? == fetched.tree {
            return Ok(Addition { own: tip.clone(), tip: Some(tip.clone()) });
        }
        // A follow-up moves the branch only from where it started.
        let Some(LastSave { commit: earlier, .. }) = &record.last_save else {
            let may_move = *tip == record.base && repo.is_ancestor(tip, &own).await?;
            return Ok(Addition { tip: may_move.then(|| own.clone()), own });
        };
        if repo.tree(earlier).await.is_ok_and(|tree| tree == fetched.tree) {
            return Ok(Addition { own: earlier.clone(), tip: Some(tip.clone()) });
        }
        let is_on_the_branch = repo.is_ancestor(earlier, tip).await.unwrap_or(false);
        let fork = async |commit| repo.fork_point(&record.base, commit).await;
        if !is_on_the_branch || fork(earlier).await? != fork(&own).await? {
            return Ok(Addition { own, tip: None });
        }
        // These files were made by editing those of the earlier save, so that is a parent.
        let message = format!("Save the later changes in {}", record.id);
        let own = if repo.is_ancestor(earlier, &own).await? {
            own
        } else if repo.is_ancestor(&own, earlier).await? {
            repo.commit(&own, &[earlier], &message).await?
        } else {
            repo.commit(&own, &[earlier, &own], &message).await?
        };
        match repo.merge(tip, &own, &message).await {
            Err(error) if error.kind() == ErrorKind::Conflict => Ok(Addition { own, tip: None }),
            merged => Ok(Addition { own, tip: Some(merged?) }),
        }
    }

    /// Puts `fetched` on the workspace's branch, or on a new one. `returned` is the commit as the workspace made it.
    async fn branch(
        &self,
        fetched: &Fetched,
        returned: &ObjectId,
        record: &mut WorkspaceRecord,
        may_add: bool,
    ) -> Result<Saved> {
        // A runner was killed while it made the branch.
        if let Some((name, Fetched { commit, .. })) = record.claim.clone()
            && record.branch.as_ref() != Some(&name)
        {
            self.repo.set_branch(&name, None, &commit).await.ok();
            if self.repo.branch_tip(&name).await? == Some(commit) {
                record.branch = Some(name);
            }
        }
        let mut saved = Saved::default();
        saved.ancestry = fetched.ancestry;
        saved.unfinished = fetched.unfinished;
        let old_tip = self.tip_of(record).await?;
        let Addition { own, tip } = match &old_tip {
            Some(tip) => self.add(fetched, tip, record).await?,
            None => Addition { own: fetched.commit.clone(), tip: None },
        };
        let work = Fetched { commit: tip.clone().unwrap_or(own.clone()), ..fetched.clone() };
        let is_in_place = match old_tip.zip(tip) {
            Some((old, new)) => old == new || (may_add && self.advance(record, &old, &work).await?),
            None => false,
        };
        if !is_in_place {
            saved.notices.extend(self.new_branch(record, &work, may_add).await?);
        }
        record.last_save = Some(LastSave { returned: returned.clone(), commit: own });
        // The work is safe by now, whatever becomes of the record.
        self.write(record).ok();

        // Count the changes on the host, because a workspace can misreport them.
        let changes = self.changes_brought(record, &work).await?;
        saved.branch = record.branch.clone();
        saved.commit = Some(work.commit);
        saved.files = changes.len();
        saved.insertions = changes.iter().filter_map(|change| change.insertions).sum();
        saved.deletions = changes.iter().filter_map(|change| change.deletions).sum();
        saved.committed_secrets = work.committed_secrets;
        if !saved.committed_secrets.is_empty() {
            let files = saved.committed_secrets.join(", ");
            let notice = format!("a commit on the branch holds a secret or an included file ({files}): do not push it");
            saved.notices.push(notice);
        }
        Ok(saved)
    }

    /// What merging `work` would change in the commit that its task first started from.
    async fn changes_brought(&self, record: &WorkspaceRecord, work: &Fetched) -> Result<Vec<FileChange>> {
        let repo = &self.repo;
        let base = record.first_base.as_ref().unwrap_or(&record.base);
        if work.ancestry == Ancestry::Descends && record.first_base.is_none() {
            return repo.changes(base, &work.commit).await;
        }
        match repo.merge_trees(base, &work.commit).await {
            Ok(merged) if merged.conflicts.is_empty() => repo.changes(base, &merged.tree).await,
            _ => repo.changes(repo.fork_point(base, &work.commit).await?.as_ref().unwrap_or(base), &work.commit).await,
        }
    }

    /// Returns a notice if the branch could not have the name that was expected.
    async fn new_branch(&self, record: &mut WorkspaceRecord, work: &Fetched, may_add: bool) -> Result<Option<String>> {
        let wanted = record.wanted_branch();
        // On a full disk the branch may still fit.
        let claim = |name: &str| {
            record.claim = Some((name.into(), work.clone()));
            self.write(record).ok();
        };
        let branch = self.repo.create_branch_noting(&wanted, &work.commit, claim).await?;
        Ok(match record.branch.replace(branch.clone()) {
            Some(own) if own != branch => {
                let why = if may_add { "is checked out or has been moved" } else { "must not get what `verify` wrote" };
                Some(format!("{own} {why}, so the work is on {branch}"))
            }
            _ if branch != wanted => Some(format!("the name {wanted} is taken or blocked, so the work is on {branch}")),
            _ => None,
        })
    }

    /// Moves the branch forward, unless it is checked out or has moved meanwhile.
    async fn advance(&self, record: &mut WorkspaceRecord, tip: &ObjectId, to: &Fetched) -> Result<bool> {
        record.claim = Some((record.branch_name(), to.clone()));
        self.write(record).ok();
        self.repo.advance_branch(&record.branch_name(), tip, &to.commit).await
    }
}
