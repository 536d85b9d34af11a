//! The repository and the config of the current folder.

use std::path::{Path, PathBuf};

use sandfan::runner::Runner;
use sandfan::{Config, ConfigBuilder, Error, ErrorKind, History, Kind, Registry, Repo, Result};
use sandfan_conformance::reference::{self, ReferenceProvider};
use sandfan_git::CodeIn;
use serde::Deserialize;

use crate::exit::Failure;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ReferenceConfig {
    root: Option<PathBuf>,
    history: History,
    include: Vec<String>,
}

/// The suite's reference provider shows how a plan behaves on a remote backend, with no daemon.
fn reference_kind() -> Kind {
    Kind::new(reference::KIND, |config: ReferenceConfig, _| {
        let root = config.root.map_or_else(
            || sandfan::user_state_dir().map(|state| state.join("reference")),
            |root| Ok(sandfan::expand_home(&root)),
        )?;
        Ok(ReferenceProvider::with_code_in(root, CodeIn::new().history(config.history).include(config.include)))
    })
}

pub(crate) async fn repo() -> Result<Repo, Failure> {
    Repo::discover(current_folder()?).await.map_err(|error| match error.message().ends_with("git repository") {
        true => Failure::usage(Error::invalid(format!("{error}: go to one, or make one with `git init` and a commit"))),
        false => Failure::usage(error),
    })
}

/// For commands that also work outside a repository.
pub(crate) async fn repo_if_any() -> Result<Option<Repo>, Failure> {
    match Repo::discover(current_folder()?).await {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        found => found.map(Some).map_err(Failure::usage),
    }
}

fn current_folder() -> Result<PathBuf, Failure> {
    std::env::current_dir()
        .map_err(|error| Failure::usage(Error::other("cannot find the current folder").with_source(error)))
}

/// The standard files, and `--provider`.
pub(crate) fn sources(repo: Option<&Repo>, provider: Option<String>) -> Result<ConfigBuilder> {
    let builder =
        Config::builder(repo.map_or(Path::new("."), Repo::root)).registry(Registry::default().with(reference_kind()));
    Ok(provider.into_iter().fold(builder.standard_files()?, ConfigBuilder::provider))
}

pub(crate) fn config(repo: Option<&Repo>, provider: Option<String>) -> Result<Config, Failure> {
    sources(repo, provider).and_then(ConfigBuilder::build).map_err(Failure::usage)
}

pub(crate) fn runner(config: &Config, repo: &Repo) -> Runner {
    std::env::current_exe().into_iter().fold(config.runner(repo.clone()), Runner::sandfan_program)
}
