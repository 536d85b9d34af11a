use std::path::PathBuf;

use sandfan_core::{Error, Result};
use serde::Deserialize;

/// The settings of a [`WorktreeProvider`](crate::WorktreeProvider).
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct WorktreeConfig {
    /// The folder that holds the worktrees: absolute, or relative to the repository's root.
    /// `.worktrees` by default, or a folder in the user's state folder if the checkout has `node_modules`
    /// or `.venv`, which tools in a worktree would find above them.
    pub dir: PathBuf,
    /// The numbers of the GPUs to hand out, each to one workspace at a time.
    pub gpus: Vec<u32>,
    /// Whether Git LFS files get their content, where this machine has it. On by default.
    pub lfs: bool,
    /// `.gitignore` patterns of ignored files to copy in, besides those in `.worktreeinclude`.
    pub include: Vec<String>,
    /// Whether finished trees are made like new and used again, for as long as the provider lives. On by default.
    pub reuse: bool,
}

impl WorktreeConfig {
    /// The keys that a file in a repository must not set. There are none.
    pub const USER_KEYS: &[&str] = &[];

    pub(crate) fn check(&self) -> Result<()> {
        if self.dir.as_os_str().is_empty() {
            return Err(Error::invalid("`dir` is empty: leave it out for `.worktrees`"));
        }
        Ok(())
    }
}

impl Default for WorktreeConfig {
    fn default() -> Self {
        Self { dir: ".worktrees".into(), gpus: Vec::new(), lfs: true, include: Vec::new(), reuse: true }
    }
}
