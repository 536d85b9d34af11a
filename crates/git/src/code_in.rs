use std::collections::VecDeque;
use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use sandfan_core::{Context, ObjectId, Progress, Result, Source, Spec, digest};
use sandfan_process::{Launcher, Layout, Script, blocking};
use serde::de::{self, Deserialize, Deserializer};
use tokio::sync::OnceCell;

use crate::base::Base;
use crate::command::git_script;
use crate::include::{self, Included};
use crate::parcel::{Packing, Parcel};
use crate::settings::Config;
use crate::{Repo, private_dir};

/// How many packed bases are kept for reuse. Each is a temporary file.
const CACHED: usize = 8;

/// A repeat of the installation starts over, so the workspace must not seem ready meanwhile.
const UNMARK: &str = r#"[ ! -e "$sf_mark" ] || rm -f "$sf_mark" || exit"#;
/// Files that came with an image must be set aside first.
const MARK: &str = r#"[ -z "$sf_mark" ] || [ -e "$sf_state/run/has-extras" ] || echo "$sf_id" >"$sf_mark""#;

/// How much history a workspace gets. In a config file: a number, or `"all"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum History {
    /// About this many of the newest commits. The default is 2: the parent costs only one commit's
    /// change, and lets the base be amended.
    Commits(u32),
    /// Every ancestor of the base.
    All,
}

impl Default for History {
    fn default() -> Self {
        Self::Commits(2)
    }
}

#[cfg(feature = "schema")]
impl schemars::JsonSchema for History {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "History".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({ "anyOf": [{ "type": "integer", "minimum": 1 }, { "const": "all" }] })
    }
}

impl<'de> Deserialize<'de> for History {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;

        impl de::Visitor<'_> for Visitor {
            type Value = History;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a number of commits from 1 up, or \"all\"")
            }

            fn visit_i64<E: de::Error>(self, count: i64) -> Result<History, E> {
                let valid = u32::try_from(count).ok().filter(|&count| count > 0);
                valid.map(History::Commits).ok_or_else(|| E::invalid_value(de::Unexpected::Signed(count), &self))
            }

            fn visit_u64<E: de::Error>(self, count: u64) -> Result<History, E> {
                self.visit_i64(count.try_into().unwrap_or(i64::MAX))
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<History, E> {
                match text {
                    "all" => Ok(History::All),
                    _ => Err(E::invalid_value(de::Unexpected::Str(text), &self)),
                }
            }
        }

        deserializer.deserialize_any(Visitor)
    }
}

type Slot = Arc<OnceCell<Arc<Parcel>>>;

/// Packs sources for one provider, each once however many workspaces start from it.
#[derive(Debug, Default)]
#[must_use]
pub struct CodeIn {
    history: History,
    lfs_pointers: bool,
    include: Vec<String>,
    cache: Mutex<VecDeque<(String, Slot)>>,
}

impl CodeIn {
    /// Sends two commits, with submodules and LFS content, and no ignored file.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets how much history is sent.
    pub fn history(mut self, history: History) -> Self {
        self.history = history;
        self
    }

    /// Sets whether Git LFS files get their content, or stay pointers.
    pub fn lfs(mut self, content: bool) -> Self {
        self.lfs_pointers = !content;
        self
    }

    /// Also sends the ignored files that match these `.gitignore` patterns. No diff takes them in.
    pub fn include(mut self, patterns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.include.extend(patterns.into_iter().map(Into::into));
        self
    }

    /// What [`include`](Self::include) was given, for
    /// [`Provider::include_patterns`](sandfan_core::Provider::include_patterns).
    pub fn include_patterns(&self) -> &[String] {
        &self.include
    }

    /// Packs the spec's source, and reports what cannot travel. Call it before creating anything,
    /// since it is what finds a bad revision.
    pub async fn pack(&self, spec: &Spec) -> Result<Code> {
        spec.get_cancel().unless(self.pack_for(spec, None)).await
    }

    /// Like [`pack`](Self::pack), for a worktree under `worktrees` (relative to the repository's
    /// root). If the source has a repository, its objects stay out and `.worktreeinclude` applies.
    pub async fn pack_for_worktree(&self, spec: &Spec, worktrees: &Path) -> Result<Code> {
        spec.get_cancel().unless(self.pack_for(spec, Some(worktrees))).await
    }

    async fn pack_for(&self, spec: &Spec, worktrees: Option<&Path>) -> Result<Code> {
        let base = Base::of(spec.get_source()).await?;
        let Base { repo, commit, temporary } = &base;
        let warn = |warning| spec.report(Progress::Warning(warning));
        if let Source::Dirty(_) = spec.get_source()
            && let Some(warning) = repo.uncaptured_changes().await?
        {
            warn(warning);
        }
        let linked = worktrees.is_some() && temporary.is_none();
        let config = Config::read(repo).await?;
        let origin = if temporary.is_some() { Path::new("") } else { &repo.git_dir };
        let key = digest(
            format!("{:?}", (origin, commit, linked, config.has_filter("lfs"), config.travelling_files(repo))),
            16,
        );
        let refs = match spec.get_refs() {
            Some(refs) => refs.clone(),
            None => repo.refs().await?,
        };
        let packing = Packing { history: self.history, lfs: !self.lfs_pointers, linked };
        let pack = async || {
            spec.report(Progress::Step("packing the code".into()));
            Parcel::pack(repo, commit, &refs, packing).await.map(Arc::new)
        };
        let parcel = self.slot(digest(format!("{key} {refs:?}"), 16)).get_or_try_init(pack).await?.clone();

        let rules = include::rules(repo, &self.include, worktrees.is_some());
        let skip = repo.root().join(worktrees.unwrap_or(Path::new(".worktrees")));
        let included = Included::select(&base, &rules, &skip).await?;
        for warning in parcel.warnings.iter().cloned().chain(included.iter().flat_map(Included::warnings)) {
            warn(warning);
        }
        Ok(Code { base, key, parcel, included, packing, config, spec: spec.clone() })
    }

    fn slot(&self, key: String) -> Slot {
        let mut cache = self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        let known = cache.iter().position(|(known, _)| *known == key).and_then(|index| cache.remove(index));
        let (key, slot) = known.unwrap_or((key, Slot::default()));
        cache.push_front((key, slot.clone()));
        cache.truncate(CACHED);
        slot
    }
}

/// A source, packed and ready for one workspace.
#[derive(Debug)]
pub struct Code {
    base: Base,
    key: String,
    parcel: Arc<Parcel>,
    included: Option<Included>,
    packing: Packing,
    config: Config,
    spec: Spec,
}

impl Code {
    /// The commit that the workspace starts from.
    pub fn commit(&self) -> &ObjectId {
        &self.base.commit
    }

    /// The repository whose objects the workspace is to share, if it was
    /// [packed for a worktree](CodeIn::pack_for_worktree). [`add_worktree`](Self::add_worktree) must then come
    /// before [`install`](Self::install).
    pub fn shared_repo(&self) -> Option<&Repo> {
        self.packing.linked.then_some(&self.base.repo)
    }

    /// Registers an empty worktree with the [shared repository](Self::shared_repo), if there is one, and gives
    /// it a git directory of its own. Its path must be canonical.
    pub async fn add_worktree(&self, layout: &Layout) -> Result<()> {
        let Some(repo) = self.shared_repo() else { return Ok(()) };
        repo.register_worktree(layout.work(), &self.parcel.borrowed).await?;
        let (repo, commit, layout) = (repo.clone(), self.commit().clone(), layout.clone());
        let (config, parcel) = (self.config.clone(), self.parcel.clone());
        let make = blocking(move || private_dir::make(&repo, &commit, &config, &parcel, &layout));
        make.await.context(|| "cannot make the worktree's git directory")
    }

    /// The text of a file for `GIT_CONFIG_GLOBAL` in a worktree, which keeps `git config --global` inside it.
    pub fn global_config(&self) -> Vec<u8> {
        private_dir::global_config(&self.config)
    }

    /// Makes the workspace's folders, checks the code out there, and installs `sandfan-report`. A tree that is in use
    /// already is moved to this source, and keeps its ignored files. Files that came with an image stay, as by-products.
    pub async fn install(&self, launcher: &Launcher) -> Result<()> {
        self.install_and_mark(launcher, Path::new("")).await
    }

    /// Like [`install`](Self::install), and at the very end writes the workspace's id to the file `mark`.
    /// All of it takes one command, unless an image has put files in the work tree.
    pub async fn install_and_mark(&self, launcher: &Launcher, mark: &Path) -> Result<()> {
        let mark = Script::new(MARK).var("sf_mark", mark).var("sf_id", launcher.id().as_str()).repeatable();
        let has_extras = self.unpack(launcher, &mark).await?;
        self.add_included_files(launcher).await?;
        if has_extras {
            crate::set_aside(launcher).await?;
            launcher.run(&Script::new(r#"rm -f "$sf_state/run/has-extras""#).join(&mark)).await?;
        }
        Ok(())
    }

    /// For a worktree whose files are sure to be the same each time, a text that stands for them.
    pub fn reuse_key(&self) -> Option<&str> {
        (self.packing.linked && self.parcel.is_plain).then_some(&self.key)
    }

    /// The first half of [`install`](Self::install), for a worktree.
    pub async fn check_out(&self, launcher: &Launcher) -> Result<()> {
        self.unpack(launcher, &Script::default()).await.map(drop)
    }

    /// The second half: copies the included files into a worktree. Any other workspace gets them with its code.
    pub async fn add_included_files(&self, launcher: &Launcher) -> Result<()> {
        match &self.included {
            Some(included) if self.packing.linked => included.copy(launcher.layout()).await,
            _ => Ok(()),
        }
    }

    /// Runs `last` at the end. Returns whether the tree has files that came with an image.
    async fn unpack(&self, launcher: &Launcher, last: &Script) -> Result<bool> {
        self.spec.report(Progress::Step("checking the code out".into()));
        let mut script = git_script(include_str!("sh/ignored.sh"))
            .then(UNMARK)
            .step(include_str!("sh/code_in.sh"))
            .flag("sf_linked", self.packing.linked)
            .flag("sf_lfs_pointers", !self.packing.lfs)
            .input(self.parcel.archive.clone())
            .repeatable();
        if let (Some(included), false) = (&self.included, self.packing.linked) {
            let both = included.add_to(&self.parcel.archive, launcher.layout().work()).await?;
            script = script.step(include_str!("sh/include.sh")).input(both);
        }
        let remarks = launcher.set_up_with_reports(&script, last).await?;
        let remarks = String::from_utf8_lossy(&remarks);
        if remarks.contains("no-lfs") {
            let warning = "Git LFS files arrive as pointers, since git is set to use `git-lfs` and it is not on PATH";
            self.spec.report(Progress::Warning(warning.into()));
        }
        Ok(remarks.contains("extras"))
    }
}
