//! The project of the current folder, as this program sets it up.

use std::path::PathBuf;

use sandfan::{ConfigBuilder, Context, History, Kind, Project, Registry, Result};
use sandfan_conformance::reference::{self, ReferenceProvider};
use sandfan_git::CodeIn;
use serde::Deserialize;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ReferenceConfig {
    root: Option<PathBuf>,
    history: History,
    include: Vec<String>,
}

/// The built-in kinds, and the suite's reference provider. That shows how a plan behaves on a remote backend.
pub(crate) fn registry() -> Registry {
    Registry::default().with(Kind::new(reference::KIND, |config: ReferenceConfig, _| {
        let root = match config.root {
            Some(root) => sandfan::expand_home(&root),
            None => sandfan::user_state_dir()?.join("reference"),
        };
        Ok(ReferenceProvider::with_code_in(root, CodeIn::new().history(config.history).include(config.include)))
    }))
}

pub(crate) fn current_folder() -> Result<PathBuf> {
    std::env::current_dir().context(|| "cannot find the current folder")
}

pub(crate) fn standard_sources(builder: ConfigBuilder) -> Result<ConfigBuilder> {
    builder.registry(registry()).standard_files()
}

pub(crate) async fn open() -> Result<Project> {
    let project = Project::discover(current_folder()?).await?.with_sources(standard_sources);
    Ok(project.with_runner(|runner| runner.sandfan_program(std::env::current_exe().unwrap_or("sandfan".into()))))
}

/// Applies `--provider`.
pub(crate) fn on_provider(sources: Result<ConfigBuilder>, provider: Option<&str>) -> Result<ConfigBuilder> {
    match provider {
        Some(name) => Ok(sources?.provider(name)),
        None => sources,
    }
}
