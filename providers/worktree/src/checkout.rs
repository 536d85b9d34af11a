//! Fills a worktree: from a spare tree if one fits, and so that it can become one.

use std::fs;
use std::io;
use std::sync::Arc;

use sandfan_core::{Context, Result};
use sandfan_git::Code;
use sandfan_process::Launcher;

use crate::manifest::Manifest;
use crate::spares::{Baseline, Spares};

/// What git has put back is checked out for every later task too, until it is this much and the tree is noted anew.
const MAX_LACKING: usize = 256;

pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Moves a spare into the registered, empty worktree. It must not be cancelled.
pub(crate) async fn borrow(spares: &Arc<Spares>, key: &str, launcher: &Launcher) -> Result<Option<Baseline>> {
    let (spares, key, layout) = (spares.clone(), key.to_owned(), launcher.layout().clone());
    let lend = blocking(move || {
        let Some((baseline, lacking)) = spares.lend(&key, layout.work())? else { return Ok(None) };
        // Each file that is left is known to be right, and older than this copy.
        fs::write(layout.state().join("git/index"), &baseline.index)?;
        Ok((lacking <= MAX_LACKING).then_some(baseline))
    });
    lend.await.context(|| format!("cannot reuse a tree for {}", launcher.layout().work().display()))
}

/// Notes what a tree is like that has just been checked out.
pub(crate) async fn note(key: &str, code: &Code, launcher: &Launcher) -> Option<Baseline> {
    let work = launcher.layout().work().to_owned();
    let manifest = blocking(move || Manifest::take(&work)).await;
    code.shared_repo()?.refresh_worktree(launcher.layout()).await.ok()?;
    let index = fs::read(launcher.layout().state().join("git/index")).ok()?;
    Some(Baseline { key: key.into(), manifest: manifest.ok()?, index })
}
