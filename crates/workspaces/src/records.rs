//! The workspaces that were made for a repository. Each has a file in `sandfan/workspaces/` from
//! before it is created until after it is destroyed, so that none can be lost track of.

mod artifacts;
mod owner;
pub(crate) mod save;
pub(crate) mod snapshots;

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use sandfan_core::{
    Ancestry, AnyProvider, AnyWorkspace, Context, DiffOptions, Error, ErrorKind, Hint, ObjectId, Provider, Result,
    Source, Spec, Unfinished, Workspace, WorkspaceId, WorkspaceStatus,
};
use sandfan_git::Repo;
use sandfan_runner::{TaskContext, lossy, read_versioned};
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

/// What the host knows about a workspace, and need not ask it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct WorkspaceRecord {
    pub(crate) version: u32,
    /// Its id.
    pub id: WorkspaceId,
    /// The name of its provider.
    pub provider: String,
    /// How to build that provider again, where its name is not enough. See `Runner::provider_config`.
    pub provider_config: Option<String>,
    /// Who works there.
    pub agent: String,
    /// What the work is called: for a task, its id.
    pub name: Option<String>,
    /// The commit that it starts from.
    pub base: ObjectId,
    /// Whether a ref under `refs/sandfan/` keeps the base, since no branch may lead to it.
    pub pinned: bool,
    /// The run that made it, if it is a task's.
    pub run: Option<String>,
    /// The branch that its work was last saved on.
    pub branch: Option<String>,
    /// Its remote workspace, if its agent is on the host.
    pub pairing: Option<Pairing>,
    /// If it continues a task's work, the commit that the task first started from.
    pub(crate) first_base: Option<ObjectId>,
    /// The branch that was about to be made for its work, and that work.
    pub(crate) claim: Option<(String, Fetched)>,
    /// Its work as last fetched while its task ran.
    pub(crate) interim: Option<Fetched>,
    /// Whether it is only there to have a snapshot taken, and so holds no work.
    #[serde(default, rename = "is_scaffold")]
    pub(crate) is_for_snapshot: bool,
    /// The snapshot of set-up that it started from.
    pub(crate) snapshot: Option<String>,
    /// What its latest save gave.
    pub(crate) last_save: Option<LastSave>,
    /// The git directory of the repository that made it. A copy of that repository has this record too.
    pub(crate) home: Option<String>,
    /// The [account](Provider::account) that its provider had when it was made.
    pub(crate) account: Option<String>,
    /// The first of its ten ports, if it shares its machine's network.
    pub(crate) first_port: Option<u16>,
}

/// In the record of an agent's workspace on the host: its remote one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Pairing {
    /// The workspace that runs its commands.
    pub remote: WorkspaceId,
    pub(crate) max_file_size: u64,
    pub(crate) artifacts: Vec<String>,
}

/// Work whose objects are in the repository.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Fetched {
    commit: ObjectId,
    tree: ObjectId,
    committed_secrets: Vec<String>,
    #[serde(default)]
    ancestry: Ancestry,
    unfinished: Option<Unfinished>,
}

/// What a workspace's latest save gave.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct LastSave {
    /// The commit that the workspace itself made.
    pub(crate) returned: ObjectId,
    /// The commit on the branch that has the same work.
    commit: ObjectId,
}

/// What has become of a workspace.
pub(crate) enum Found {
    Ready(AnyWorkspace),
    /// Its create or its removal was cut short, so it holds no work.
    HalfMade,
    Absent,
}

impl WorkspaceRecord {
    /// The pin that keeps its base.
    fn base_pin(&self) -> String {
        format!("base/{}", self.id)
    }

    /// The pin that keeps what was last fetched while its task ran.
    fn interim_pin(&self) -> String {
        format!("saves/{}", self.id)
    }

    /// The pin that keeps the tree which it and its remote workspace last had.
    pub(crate) fn sync_pin(&self) -> String {
        format!("sync/{}", self.id)
    }

    /// The branch that its work was saved on, or else the one that it will be if the name is free.
    pub fn branch_name(&self) -> String {
        self.branch.clone().unwrap_or_else(|| self.wanted_branch())
    }

    pub(crate) fn wanted_branch(&self) -> String {
        format!("agent/{}/{}", self.agent, self.name.as_deref().unwrap_or(self.id.as_str()))
    }
}

/// The workspaces that were made for one repository, by runs or by hand.
#[derive(Clone, Debug)]
pub struct Workspaces {
    pub(crate) repo: Repo,
}

impl Workspaces {
    /// The workspaces of `repo`. It does no I/O.
    pub fn new(repo: Repo) -> Self {
        Self { repo }
    }

    pub(crate) fn of(task: &TaskContext) -> Self {
        Self::new(task.settings().repo.clone())
    }

    fn folder(&self) -> PathBuf {
        self.repo.state_dir().join("workspaces")
    }

    pub(crate) fn path(&self, id: &WorkspaceId) -> PathBuf {
        self.folder().join(format!("{id}.json"))
    }

    /// A folder on the host for what belongs to one workspace, such as its keys. It may not exist,
    /// and goes when the workspace is destroyed.
    pub fn private_folder(&self, id: &WorkspaceId) -> PathBuf {
        self.folder().join(id.as_str())
    }

    /// Whether this id was made for this repository, on this machine.
    pub fn owns(&self, id: &WorkspaceId) -> bool {
        match self.get(id) {
            Ok(Some(record)) => self.check_home(&record).is_ok(),
            Ok(None) => id.is_owned_by(&owner::name(&self.repo)),
            Err(_) => true,
        }
    }

    /// Fails if this repository is a copy, and the original still has the workspace. One that has been moved keeps its own.
    pub fn check_home(&self, record: &WorkspaceRecord) -> Result<()> {
        let Some(home) = &record.home else { return Ok(()) };
        let original = PathBuf::from(home).join(format!("sandfan/workspaces/{}.json", record.id));
        if let (Ok(original), Ok(own)) = (original.canonicalize(), self.path(&record.id).canonicalize())
            && own != original
        {
            let problem = format!("the workspace {} belongs to the repository at {home}", record.id);
            return Err(Error::invalid(format!("{problem}, of which this is a copy")));
        }
        Ok(())
    }

    /// Fails if a workspace that `provider` does not have may be in another account.
    pub(crate) async fn check_account(&self, provider: &AnyProvider, record: &WorkspaceRecord) -> Result<()> {
        if record.account.is_none() || record.account == provider.account().await? {
            return Ok(());
        }
        let WorkspaceRecord { id, provider, .. } = record;
        let problem =
            format!("`{provider}` does not have it, but it was made with another key, account, daemon or host");
        Err(Error::other(format!("{problem}: use that one again")).with_hint(Hint::Discard { workspace: id.clone() }))
    }

    /// Finds out what has become of a workspace. What cannot be known is an error.
    pub(crate) async fn find(&self, provider: &AnyProvider, record: &WorkspaceRecord) -> Result<Found> {
        match provider.attach(&record.id).await {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            attached => return attached.map(Found::Ready),
        }
        match provider.list().await?.iter().find(|info| info.id == record.id).map(|info| info.status) {
            Some(WorkspaceStatus::Incomplete) => Ok(Found::HalfMade),
            None => self.check_account(provider, record).await.map(|()| Found::Absent),
            // Only its volume is left, with nothing on it.
            Some(WorkspaceStatus::Stopped) => Ok(Found::Absent),
            Some(_) => Err(Error::new(
                ErrorKind::Corrupt,
                "it is there but does not open: its create was cut short, or its state folder is damaged",
            )),
        }
    }

    /// Like [`find`](Self::find), and ends its processes.
    pub(crate) async fn find_and_stop(&self, provider: &AnyProvider, record: &WorkspaceRecord) -> Result<Found> {
        let found = self.find(provider, record).await?;
        if let Found::Ready(workspace) = &found {
            workspace.jobs().kill_all().await?;
        }
        Ok(found)
    }

    /// Keeps the base from being pruned for as long as the workspace is there.
    pub(crate) async fn pin_base(&self, record: &mut WorkspaceRecord) -> Result<()> {
        record.pinned = true;
        self.write(record)?;
        self.repo.pin(&record.base_pin(), &record.base).await
    }

    /// Describes a workspace that is yet to be made, with a new id that names this machine and repository.
    pub fn plan(&self, provider: &str, agent: &str, name: Option<&str>, base: ObjectId) -> WorkspaceRecord {
        WorkspaceRecord {
            version: VERSION,
            id: self.new_id(),
            provider: provider.into(),
            provider_config: None,
            agent: agent.into(),
            name: name.map(Into::into),
            base,
            pinned: false,
            run: None,
            branch: None,
            pairing: None,
            first_base: None,
            claim: None,
            interim: None,
            is_for_snapshot: false,
            snapshot: None,
            last_save: None,
            home: Some(lossy(self.repo.common_dir())),
            account: None,
            first_port: None,
        }
    }

    pub(crate) fn new_id(&self) -> WorkspaceId {
        WorkspaceId::generate(&owner::name(&self.repo))
    }

    /// Describes a workspace that something else made, so that its work can be saved.
    pub async fn adopt(&self, provider: &str, workspace: &AnyWorkspace) -> Result<WorkspaceRecord> {
        let base = workspace.fetch_diff_with(&DiffOptions::default().without_patch()).await?.base;
        self.repo.resolve(base.as_str()).await.map_err(|_| Error::invalid("it did not start from this repository"))?;
        Ok(WorkspaceRecord { id: workspace.id().clone(), ..self.plan(provider, "shell", None, base) })
    }

    /// The spec that `record` stands for, to add resources to.
    pub fn spec(&self, record: &WorkspaceRecord) -> Spec {
        let spec = Spec::new(Source::commit(self.repo.root(), record.base.as_str())).id(record.id.clone());
        match &record.name {
            Some(name) => spec.agent(&record.agent).name(name),
            None => spec.agent(&record.agent),
        }
    }

    /// Stores the record, then creates the workspace. If that fails, call [`destroy`](Self::destroy).
    pub async fn create(&self, provider: &AnyProvider, record: &WorkspaceRecord, spec: &Spec) -> Result<AnyWorkspace> {
        self.write(&WorkspaceRecord { account: provider.account().await?, ..record.clone() })?;
        let flush = async { tokio::fs::File::open(self.path(&record.id)).await?.sync_data().await };
        flush.await.context(|| format!("cannot write {}", self.path(&record.id).display()))?;
        if record.pinned {
            self.repo.pin(&record.base_pin(), &record.base).await?;
        }
        provider.create(spec).await
    }

    /// Destroys a workspace with any work that was not saved, then forgets it.
    pub async fn destroy(&self, provider: &AnyProvider, id: &WorkspaceId) -> Result<()> {
        provider.remove(id).await?;
        if let Some(record) = self.get(id)? {
            if record.pinned {
                self.repo.unpin(&record.base_pin()).await?;
            }
            if record.pairing.is_some() {
                self.repo.unpin(&record.sync_pin()).await?;
            }
            if record.interim.is_some() {
                self.repo.unpin(&record.interim_pin()).await?;
            }
        }
        fs::remove_dir_all(self.private_folder(id)).ok();
        self.remove_partial_record(id);
        match fs::remove_file(self.path(id)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed.context(|| format!("cannot remove {}", self.path(id).display())),
        }
    }

    pub(crate) fn remove_partial_record(&self, id: &WorkspaceId) {
        fs::remove_file(self.path(id).with_extension("partial")).ok();
    }

    /// The record of one workspace.
    pub fn get(&self, id: &WorkspaceId) -> Result<Option<WorkspaceRecord>> {
        match read_versioned(&self.path(id), VERSION) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            record => record.map(Some),
        }
    }

    /// The record of the remote workspace that `record` is paired with.
    pub(crate) fn remote_of(&self, record: &WorkspaceRecord) -> Result<Option<WorkspaceRecord>> {
        record.pairing.as_ref().map_or(Ok(None), |pairing| self.get(&pairing.remote))
    }

    /// The records of a workspace and of any remote one that it is paired with. The remote one comes first.
    pub(crate) fn with_remote(&self, id: &WorkspaceId) -> Result<Vec<WorkspaceRecord>> {
        let Some(record) = self.get(id)? else { return Ok(Vec::new()) };
        Ok(self.remote_of(&record)?.into_iter().chain([record]).collect())
    }

    /// Every record that can be read.
    pub fn list(&self) -> Vec<WorkspaceRecord> {
        self.read_all().flatten().collect()
    }

    /// Every record, or why it cannot be read.
    pub fn read_all(&self) -> impl Iterator<Item = Result<WorkspaceRecord>> {
        let id_of = |path: PathBuf| path.file_name()?.to_str()?.strip_suffix(".json")?.parse().ok();
        entries(&self.folder()).filter_map(id_of).filter_map(|id| self.get(&id).transpose())
    }

    pub(crate) fn write(&self, record: &WorkspaceRecord) -> Result<()> {
        let path = self.path(&record.id);
        let write = || {
            // If the repository has been moved, nothing is made in its old place.
            self.repo.common_dir().metadata()?;
            fs::create_dir_all(self.folder())?;
            fs::write(path.with_extension("partial"), serde_json::to_vec(record)?)?;
            fs::rename(path.with_extension("partial"), &path)
        };
        write().context(|| format!("cannot write {}", path.display()))
    }
}

/// The record of the workspace of a task's present attempt.
pub(crate) fn record_of(task: &TaskContext) -> Result<WorkspaceRecord> {
    let record = task.attempt().workspace.map(|id| Workspaces::of(task).get(&id)).transpose()?.flatten();
    record.ok_or_else(|| Error::other("the record of its workspace is gone: has the repository been moved?"))
}

/// What is in a folder, as far as that can be read.
pub fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The files in a folder and in all below it. Links are not followed.
pub fn files_under(folder: &Path) -> Vec<PathBuf> {
    let files = |path: PathBuf| if path.is_dir() && !path.is_symlink() { files_under(&path) } else { vec![path] };
    entries(folder).flat_map(files).collect()
}

/// Whether a file has been left unchanged for this long.
pub fn is_older(path: &Path, age: Duration) -> bool {
    path.metadata().and_then(|file| file.modified()).is_ok_and(|time| time.elapsed().is_ok_and(|since| since >= age))
}
