//! Keeps inherited variables from leading into the user's checkout, where a task's tests would find the
//! user's code in place of its own.

use std::fs;
use std::path::{Path, PathBuf};

use sandfan_core::Command;
use sandfan_git::{is_editable_install, relocate};
use sandfan_process::REPOSITORY_VARIABLES;

/// The shell sets these itself.
const SET_BY_THE_SHELL: [&str; 3] = ["PWD", "OLDPWD", "_"];
/// These name a folder that must exist, which it would not in a new worktree.
const MUST_EXIST: [&str; 3] = ["TMPDIR", "TMP", "TEMP"];

struct Move<'a> {
    checkout: &'a Path,
    work: &'a Path,
    /// The home folder, if it is inside the checkout, as with a repository of dotfiles. What is in it stays.
    home: Option<PathBuf>,
    /// Python environments elsewhere that have the checkout installed in editable mode.
    tied: Vec<PathBuf>,
}

/// The variables to change for a worktree at `work`: each with its new value, or `None` to remove it.
pub(crate) fn redirected(checkout: &Path, work: &Path) -> Vec<(String, Option<String>)> {
    let home = std::env::home_dir().map(|home| resolved(&home)).filter(|home| home.starts_with(checkout));
    let path = std::env::var_os("PATH").unwrap_or_default();
    let environments = std::env::split_paths(&path).filter_map(|folder| Some(folder.parent()?.to_owned()));
    let is_tied = |folder: &PathBuf| !resolved(folder).starts_with(checkout) && imports_from(folder, checkout);
    let the_move = Move { checkout, work, home, tied: environments.filter(is_tied).collect() };

    let mut changes = Vec::new();
    for (name, value) in std::env::vars_os() {
        let (Ok(name), Ok(value)) = (name.into_string(), value.into_string()) else { continue };
        // The launcher removes git's own, such as `GIT_DIR`.
        let is_not_inherited = SET_BY_THE_SHELL.iter().chain(REPOSITORY_VARIABLES).any(|known| *known == name);
        if is_not_inherited || Command::validate_env_name(&name).is_err() {
            continue;
        }
        let entries = Vec::from_iter(value.split(':').filter_map(|entry| the_move.entry(entry)));
        if entries.join(":") != value {
            let is_removed = entries.is_empty() || MUST_EXIST.contains(&name.as_str());
            changes.push((name, (!is_removed).then(|| entries.join(":"))));
        }
    }
    changes
}

impl Move<'_> {
    /// What becomes of one part of a value, between colons. `None` drops it.
    fn entry(&self, entry: &str) -> Option<String> {
        let path = Path::new(entry);
        if self.tied.iter().any(|environment| path.starts_with(environment)) {
            return None;
        }
        let real = if path.is_absolute() { resolved(path) } else { PathBuf::new() };
        if self.home.as_ref().is_some_and(|home| home == self.checkout || real.starts_with(home)) {
            return Some(entry.into());
        }
        let (Some(checkout), Some(work)) = (self.checkout.to_str(), self.work.to_str()) else {
            return Some(entry.into());
        };
        let mut moved = relocate(entry, checkout, work);
        // It may reach the checkout through a link.
        if moved.is_none() && real.starts_with(self.checkout) {
            moved = real.to_str().and_then(|real| relocate(real, checkout, work));
        }
        Some(moved.unwrap_or_else(|| entry.into()))
    }
}

/// The path with no links in it, as far as it exists.
fn resolved(path: &Path) -> PathBuf {
    let resolve = |start: &Path| {
        let real = start.canonicalize().ok()?;
        let rest = path.strip_prefix(start).ok()?;
        Some(real.components().chain(rest.components()).collect())
    };
    path.ancestors().find_map(resolve).unwrap_or_else(|| path.into())
}

/// Whether `folder` is a virtual or conda environment with an editable install of something in `checkout`.
fn imports_from(folder: &Path, checkout: &Path) -> bool {
    if !folder.join("pyvenv.cfg").exists() && !folder.join("conda-meta").exists() {
        return false;
    }
    let inside = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());

    let files = inside(folder.join("lib")).flat_map(|version| inside(version.join("site-packages")));
    let mut texts = files.filter(|file| is_editable_install(file)).filter_map(|file| fs::read_to_string(file).ok());
    texts.any(|text| relocate(&text, &checkout.to_string_lossy(), "").is_some())
}
