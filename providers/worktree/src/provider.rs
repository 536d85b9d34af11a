use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use sandfan_core::{
    Capabilities, Capability, Context, Error, ErrorKind, Result, Spec, WorkspaceId, WorkspaceInfo, WorkspaceStatus,
    async_trait, digest, user_state_dir,
};
use sandfan_git::{Code, CodeIn, Repo};
use sandfan_kit::{Acquired, Backend, ManagedProvider, release_after};
use sandfan_process::{GpuSlots, Launcher, Layout, Local, Shell, blocking};
use tokio::sync::OnceCell;

use crate::checkout;
use crate::environment::redirected;
use crate::record::{Record, ready_flag};
use crate::spares::{self, Spares};
use crate::trees::NameClaim;
use crate::workspace::Worktree;
use crate::{KIND, WorktreeConfig, trees};

/// The file in a worktree's state folder that stands in for the user's global git config.
const GLOBAL_CONFIG: &str = "global-config";

/// Makes git worktrees on this machine. Clones share the provider.
///
/// Its spare trees are deleted when the last clone and the last handle to a workspace are dropped. That
/// blocks for about 50 ms at most, and leaves the rest to an `rm` in the background.
#[derive(Clone, Debug)]
pub struct WorktreeProvider(pub(crate) ManagedProvider<Worktrees>);

pub(crate) struct Worktrees {
    project: PathBuf,
    dir: PathBuf,
    code_in: CodeIn,
    records: OnceCell<Records>,

    gpus: GpuSlots,
    reuses: bool,
    spares: OnceLock<Option<Arc<Spares>>>,
}

/// The folder that lists the worktrees.
#[derive(Debug)]
struct Records {
    folder: PathBuf,
    /// The git directory that holds it, with its inode.
    repository: Option<(PathBuf, Option<u64>)>,
}

fn inode(path: &Path) -> Option<u64> {
    path.metadata().ok().map(|file| file.ino())
}

impl WorktreeProvider {
    /// Makes a provider that keeps its list of workspaces in the repository that holds the folder
    /// `project`, or in the user's state folder if there is none. A workspace may start from any source.
    pub fn new(project: impl Into<PathBuf>, config: WorktreeConfig) -> Result<Self> {
        config.check()?;
        Ok(Self(ManagedProvider::new(Worktrees {
            project: project.into(),
            dir: sandfan_core::expand_home(&config.dir),
            code_in: CodeIn::new().lfs(config.lfs).include(config.include),
            records: OnceCell::new(),
            gpus: GpuSlots::new(&config.gpus, "this machine"),
            reuses: config.reuse,
            spares: OnceLock::new(),
        })))
    }
}

impl Worktrees {
    async fn records(&self) -> Result<&PathBuf> {
        let find = async || match Repo::discover(&self.project).await {
            Ok(repo) => {
                let repository = Some((repo.common_dir().to_owned(), inode(repo.common_dir())));
                Ok(Records { folder: repo.state_dir().join("worktrees"), repository })
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Ok(Records { folder: user_state_dir()?.join("worktrees"), repository: None })
            }
            Err(error) => Err(error),
        };
        match self.records.get_or_try_init(find).await? {
            // Its worktrees would seem to be gone, and their work with them.
            Records { repository: Some((git_dir, known)), .. } if inode(git_dir) != *known => Err(Error::other(
                format!("the repository is no longer at {}: move it back to reach its worktrees", git_dir.display()),
            )),
            Records { folder, .. } => Ok(folder),
        }
    }

    async fn spares_folder(&self) -> Result<PathBuf> {
        Ok(self.records().await?.with_file_name("spare-trees"))
    }

    async fn state(&self, id: &WorkspaceId) -> Result<PathBuf> {
        Ok(self.records().await?.join(id.as_str()))
    }

    async fn check_out(&self, spec: &Spec, code: &Code, launcher: &Launcher) -> Result<()> {
        let folder = self.spares_folder().await?;
        let spares = self.spares.get_or_init(|| Spares::new(folder).ok().map(Arc::new));
        let (true, Some(spares), Some(key)) = (self.reuses, spares, code.reuse_key()) else {
            return launcher.fill_unless(spec.get_cancel(), code.install(launcher)).await;
        };
        let is_spare = checkout::borrow(spares, key, launcher).await?;
        launcher.fill_unless(spec.get_cancel(), code.check_out(launcher)).await?;
        if (is_spare || spares.has_room())
            && let Some(baseline) = checkout::note(key, launcher).await
        {
            spares.watch(spec.get_id(), baseline);
        }
        code.add_included_files(launcher).await
    }

    /// Makes the empty folder `AGENT-NAME`, with the id added if another workspace has that name.
    fn reserve(&self, spec: &Spec, code: &Code, state: &Path) -> Result<Record> {
        let (id, labels) = (spec.get_id(), spec.get_labels());

        let parent = match code.shared_repo() {
            Some(repo) if self.would_find_packages_above(repo) => {
                let checkout = digest(repo.root().as_os_str().as_encoded_bytes(), 4);
                user_state_dir()?.join("trees").join(checkout)
            }
            Some(repo) => repo.root().join(&self.dir),
            None if self.dir.is_absolute() => self.dir.clone(),
            None => user_state_dir()?.join("trees"),
        };
        let named: Vec<_> = [labels.agent.as_deref(), labels.name.as_deref()].into_iter().flatten().collect();
        let name = named.join("-");
        if let (Some(repo), Some(_)) = (code.shared_repo(), &labels.name) {
            let claim = NameClaim::new(repo.common_dir(), name.as_ref(), id);
            if let Some(work) = make_claimed(&claim, &parent.join(&name)) {
                return Ok(Record::new(state, labels.clone(), &work, Some(repo)));
            }
        }
        let name_with_id = if name.is_empty() { id.to_string() } else { format!("{name}-{id}") };
        let work = trees::make(&parent.join(name_with_id));
        let work = work.context(|| format!("cannot make a folder in {}", parent.display()))?;
        Ok(Record::new(state, labels.clone(), &work, code.shared_repo()))
    }

    /// Node and uv look for packages in every folder above them. In the checkout's, a task's tests would find
    /// the user's code, and an install would change the user's packages.
    fn would_find_packages_above(&self, repo: &Repo) -> bool {
        let has_packages = ["node_modules", ".venv"].iter().any(|name| repo.root().join(name).is_dir());
        has_packages && self.dir == WorktreeConfig::default().dir
    }

    fn worktree(&self, id: &WorkspaceId, record: &Record, state: &Path) -> Result<Worktree> {
        self.gpus.confine(launcher(id, record, state)?).map(Worktree)
    }

    /// The record goes last, so that a removal that is cut short can be listed and repeated.
    async fn clear(&self, id: &WorkspaceId) -> Result<()> {
        let state = self.state(id).await?;
        let Some(record) = Record::read(&state)? else { return self.clear_remains(id, &state) };
        fs::remove_file(ready_flag(&state)).ok();
        launcher(id, &record, &state)?.shut_down().await?;
        let work = record.work.path().to_owned();
        if let Some(repository) = &record.repository {
            Repo::forget_worktree(repository.path(), &work).await?;
        }
        let (spares, owner) = (self.spares.get().cloned().flatten(), id.clone());
        let remove = blocking(move || {
            if let Some(spares) = spares {
                spares.accept(&owner, &work);
            }
            trees::remove(&work).and_then(|()| trees::remove_all(&state))
        });
        remove.await.context(|| format!("cannot remove {}", record.work.path().display()))?;
        if let Some((repository, name)) = record.repository.as_ref().zip(record.work.path().file_name()) {
            NameClaim::new(repository.path(), name, id).release();
        }
        Ok(())
    }

    /// A process that is killed just before it writes the record, or just after it removes it, leaves a name taken.
    fn clear_remains(&self, id: &WorkspaceId, state: &Path) -> Result<()> {
        for name in state.ancestors().nth(3).into_iter().flat_map(|repository| NameClaim::release_all(repository, id)) {
            trees::remove_if_empty(&self.project.join(&self.dir).join(name));
        }
        if Record::exists(state) {
            return Ok(());
        }
        trees::remove_all(state).context(|| format!("cannot remove {}", state.display()))
    }
}

/// Makes the folder `work`, unless another workspace has claimed its name.
fn make_claimed(claim: &NameClaim, work: &Path) -> Option<PathBuf> {
    // A create of this id was cut short.
    if claim.release() {
        trees::remove_if_empty(work);
    }
    if !claim.take() {
        return None;
    }
    let made = trees::make(work).ok();
    if made.is_none() {
        claim.release();
    }
    made
}

fn write_file(path: &Path, content: &[u8]) -> Result<()> {
    fs::write(path, content).context(|| format!("cannot write {}", path.display()))
}

fn launcher(id: &WorkspaceId, record: &Record, state: &Path) -> Result<Launcher> {
    let layout = Layout::new(record.work.path(), state);
    let mut launcher = Launcher::new(KIND, Shell::new(Local::default()), id.clone(), layout);
    for (name, value) in record.checkout.iter().flat_map(|checkout| redirected(checkout.path(), record.work.path())) {
        launcher = match value {
            Some(value) => launcher.with_env(name, value)?,
            None => launcher.without_env(name)?,
        };
    }
    match state.join(GLOBAL_CONFIG) {
        file if file.exists() => launcher.with_env("GIT_CONFIG_GLOBAL", file),
        _ => Ok(launcher),
    }
}

#[async_trait]
impl Backend for Worktrees {
    const KIND: &'static str = KIND;
    type Host = Worktree;

    fn capabilities(&self) -> Capabilities {
        let gpu = (!self.gpus.is_empty()).then_some(Capability::Gpu);
        [Capability::Pty, Capability::Ports, Capability::Persistent].into_iter().chain(gpu).collect()
    }

    fn code_in(&self) -> &CodeIn {
        &self.code_in
    }

    fn validate(&self, spec: &Spec) -> Result<()> {
        self.gpus.validate(spec)
    }

    fn is_local(&self) -> bool {
        true
    }

    async fn check(&self) -> Result<()> {
        self.records().await.map(drop)
    }

    async fn pack(&self, spec: &Spec) -> Result<Code> {
        // It says so if the repository has moved, where git would only miss a revision.
        self.check().await?;
        self.code_in.pack_for_worktree(spec, &self.dir).await
    }

    async fn acquire(&self, spec: &Spec, code: &Code) -> Result<Acquired<Worktree>> {
        let id = spec.get_id();
        let state = self.state(id).await?;
        match Record::read(&state)? {
            Some(record) if ready_flag(&state).exists() => {
                return self.worktree(id, &record, &state).map(Acquired::Ready);
            }
            Some(_) => self.clear(id).await?,
            None => {}
        }
        // The loans of every repository are in one place, so each says where its workspace's record is.
        let exists = async |_, state| Ok(Path::new(&OsString::from_vec(state)).exists());
        let _loan = self.gpus.borrow(spec, state.as_os_str().as_encoded_bytes(), exists).await?;
        let record = self.reserve(spec, code, &state)?;
        if let Err(error) = record.write(&state) {
            trees::remove(record.work.path()).ok();
            return Err(error);
        }
        let written = write_file(&state.join(GLOBAL_CONFIG), &code.global_config());
        match written.and_then(|()| self.worktree(id, &record, &state)) {
            Ok(worktree) => Ok(Acquired::New(worktree)),
            Err(error) => release_after(self, id, &error).await.and(Err(error)),
        }
    }

    async fn install(&self, worktree: &mut Worktree, spec: &Spec, code: &Code) -> Result<()> {
        let launcher = &worktree.0;
        code.add_worktree(launcher.layout()).await?;
        self.check_out(spec, code, launcher).await?;
        launcher.check_gpu_type(spec).await
    }

    async fn mark_ready(&self, worktree: &Worktree) -> Result<()> {
        write_file(&ready_flag(worktree.0.layout().state()), b"")
    }

    async fn list(&self) -> Result<Vec<WorkspaceInfo>> {
        let (records, spare_trees) = (self.records().await?, self.spares_folder().await?);
        // They hold no work, so whoever comes across those of a dead process removes them.
        tokio::task::spawn_blocking(move || spares::sweep(&spare_trees)).await.ok();
        let entries = match fs::read_dir(records) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.context(|| format!("cannot read {}", records.display()))?,
        };
        let mut listing = Vec::new();
        for entry in entries.flatten() {
            let (state, Ok(id)) = (entry.path(), entry.file_name().to_string_lossy().parse()) else { continue };
            let is_ready = |record: &Record| ready_flag(&state).exists() && record.work.path().is_dir();
            let (labels, path, ready) = match Record::read(&state) {
                Ok(Some(record)) => (record.labels.clone(), record.work.path().into(), is_ready(&record)),
                Ok(None) => continue,
                Err(_) => Default::default(),
            };
            let status = if ready { WorkspaceStatus::Ready } else { WorkspaceStatus::Incomplete };
            listing.push(WorkspaceInfo::new(id, labels, path, status));
        }
        listing.sort_by(|one, other| one.id.cmp(&other.id));
        Ok(listing)
    }

    async fn find(&self, id: &WorkspaceId) -> Result<Option<Worktree>> {
        let state = self.state(id).await?;
        match Record::read(&state)? {
            Some(record) if ready_flag(&state).exists() => self.worktree(id, &record, &state).map(Some),
            _ => Ok(None),
        }
    }

    async fn release(&self, id: &WorkspaceId) -> Result<()> {
        self.clear(id).await?;
        self.gpus.give_back();
        Ok(())
    }
}
