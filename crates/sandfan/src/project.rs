//! A repository with its config.

mod listing;
mod runs;
mod workspace;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use self::listing::{ListedWorkspace, Listing};
pub use self::runs::{Cancellation, ResumeOptions};
pub use self::workspace::FoundWorkspace;
use crate::runner::{Gc, Runner, Workspaces};
use crate::{AnyProvider, Config, ConfigBuilder, Error, ErrorKind, Repo, Result};

/// A repository with its config. It reaches the runs and workspaces there, whichever process made them.
///
/// Each call that needs the config reads it again, so one that does not still works while a file is broken.
///
/// ```no_run
/// use sandfan::Project;
/// use sandfan::runner::{Merge, Plan, Task};
///
/// # async fn example() -> sandfan::Result<()> {
/// let project = Project::discover(".").await?;
/// let run = project.run(Plan::from_iter([Task::shell("format", "cargo fmt")])).await?;
/// let stored = run.stored().clone();
/// run.wait().await;
/// println!("the work is on {}", project.merge(&stored, &Merge::default()).await?.into);
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Project {
    root: PathBuf,
    repo: Result<Repo>,
    add_sources: Arc<dyn Fn(ConfigBuilder) -> Result<ConfigBuilder> + Send + Sync>,
    adjust_runner: Arc<dyn Fn(Runner) -> Runner + Send + Sync>,
}

impl Project {
    /// The project that holds `folder`. Outside a repository, it has only a config and workspaces.
    pub async fn discover(folder: impl AsRef<Path>) -> Result<Self> {
        let repo = match Repo::discover(&folder).await {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Err(Error::invalid(format!("{error}: go to one, or make one with `git init` and a commit")))
            }
            found => Ok(found?),
        };
        let root = repo.as_ref().map_or(folder.as_ref(), Repo::root).to_owned();
        let add_sources = Arc::new(ConfigBuilder::standard_files);
        Ok(Self { root, repo, add_sources, adjust_runner: Arc::new(|runner| runner) })
    }

    /// Sets where the config comes from, in place of the [standard files](ConfigBuilder::standard_files).
    pub fn with_sources(self, add: impl Fn(ConfigBuilder) -> Result<ConfigBuilder> + Send + Sync + 'static) -> Self {
        Self { add_sources: Arc::new(add), ..self }
    }

    /// Passes each runner through `adjust`, which can add what no file describes, such as an in-process agent.
    pub fn with_runner(self, adjust: impl Fn(Runner) -> Runner + Send + Sync + 'static) -> Self {
        Self { adjust_runner: Arc::new(adjust), ..self }
    }

    /// The repository, or an error if there is none.
    pub fn repo(&self) -> Result<&Repo> {
        self.repo.as_ref().map_err(Error::clone)
    }

    /// The sources of the config, to add a plan file or overrides to.
    pub fn sources(&self) -> Result<ConfigBuilder> {
        (self.add_sources)(Config::builder(&self.root))
    }

    /// The config.
    pub fn config(&self) -> Result<Config> {
        self.sources()?.build()
    }

    /// A runner for this repository, with the providers and agents of `config`.
    pub fn runner(&self, config: &Config) -> Result<Runner> {
        Ok((self.adjust_runner)(config.runner(self.repo()?.clone())))
    }

    /// A pass over what dead runs have left, on each provider that is configured or that a workspace's record names.
    pub fn gc(&self) -> Result<Gc> {
        let (project, config) = (self.clone(), Arc::new(self.config()?));
        let shared = config.clone();
        let mut gc = Gc::new(self.repo()?.clone(), move |record| {
            project.provider(&shared, &record.provider, record.provider_config.as_deref())
        });
        for name in config.provider_names() {
            if let Ok(provider) = config.provider(name) {
                gc = gc.provider(name, provider);
            }
        }
        Ok(gc)
    }

    fn records(&self) -> Result<Workspaces> {
        self.repo.clone().map(Workspaces::new)
    }

    /// The provider with this name. `table` is what a workspace's record keeps of the plan file that described it.
    fn provider(&self, config: &Config, name: &str, table: Option<&str>) -> Result<AnyProvider> {
        match table {
            Some(table) => self.sources()?.reader("the workspace's record", table.as_bytes())?.build()?.provider(name),
            None => config.provider(name),
        }
    }
}

impl fmt::Debug for Project {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Project").field(&self.root).finish()
    }
}
