use std::path::{Path, PathBuf};

use crate::{Error, Result};

fn xdg_dir(variable: &str, default: &str) -> Result<PathBuf> {
    let named = std::env::var_os(variable).map(PathBuf::from).filter(|folder| folder.is_absolute());
    let folder = named.or_else(|| Some(std::env::home_dir()?.join(default)).filter(|folder| folder.is_absolute()));
    Ok(folder.ok_or_else(|| Error::other(format!("there is no home folder: set HOME or {variable}")))?.join("sandfan"))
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
    path.strip_prefix("~").ok().and_then(|rest| Some(std::env::home_dir()?.join(rest))).unwrap_or_else(|| path.into())
}
