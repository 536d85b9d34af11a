use std::path::{Path, PathBuf};

use crate::{Error, Result};

fn xdg_dir(variable: &str, default: &str) -> Result<PathBuf> {
    let named = std::env::var_os(variable).map(PathBuf::from).filter(|folder| folder.is_absolute());
    let in_home = std::env::home_dir().map(|home| home.join(default)).filter(|folder| folder.is_absolute());
    match named.or(in_home) {
        Some(folder) => Ok(folder.join("sandfan")),
        None => Err(Error::other(format!("there is no home folder: set HOME or {variable}"))),
    }
}

/// The user's `sandfan` folder for state that belongs to no repository: under `XDG_STATE_HOME`, or
/// `~/.local/state`. It may not exist.
pub fn user_state_dir() -> Result<PathBuf> {
    xdg_dir("XDG_STATE_HOME", ".local/state")
}

/// The user's `sandfan` folder for config: under `XDG_CONFIG_HOME`, or `~/.config`. It may not exist.
pub fn user_config_dir() -> Result<PathBuf> {
    xdg_dir("XDG_CONFIG_HOME", ".config")
}

/// Replaces a leading `~` by the user's home folder, as a shell would.
pub fn expand_home(path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path.into(),
    }
}
