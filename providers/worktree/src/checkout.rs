//! Fills a worktree: from a spare tree if one fits, and so that it can become one.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use sandfan_core::{Context, Result};
use sandfan_git::Code;
use sandfan_process::Launcher;
use sandfan_process::blocking;

use crate::manifest::{Manifest, back_date, checkout_time};
use crate::spares::{Baseline, Spares};

/// What git has put back is checked out for every later task too, until it is this much and the tree is noted anew.
const MAX_LACKING: usize = 256;

/// Moves a spare into the registered, empty worktree. It must not be cancelled.
pub(crate) async fn borrow(
    spares: &Arc<Spares>,
    key: &str,
    launcher: &Launcher,
) -> Result<Option<(Baseline, Vec<PathBuf>)>> {
    let (spares, key, layout) = (spares.clone(), key.to_owned(), launcher.layout().clone());
    let lend = blocking(move || {
        let Some((baseline, lacking)) = spares.lend(&key, layout.work())? else { return Ok(None) };
        // Each file that is left is known to be right, and older than this copy.
        fs::write(layout.state().join("git/index"), &baseline.index)?;
        Ok((lacking.len() <= MAX_LACKING).then_some((baseline, lacking)))
    });
    lend.await.context(|| format!("cannot reuse a tree for {}", launcher.layout().work().display()))
}

/// Gives the files that git has put back in a spare the time of all the others.
pub(crate) async fn level(baseline: &Baseline, files: &[PathBuf], code: &Code, launcher: &Launcher) -> Result<()> {
    let (layout, Some(repo), false) = (launcher.layout(), code.shared_repo(), files.is_empty()) else { return Ok(()) };
    let levelled = files.iter().try_for_each(|file| back_date(&layout.work().join(file), &baseline.time));
    levelled.context(|| format!("cannot reuse a tree for {}", layout.work().display()))?;
    // It fails for a file that git finds changed in any checkout, as with wrong line endings.
    repo.refresh_worktree(layout).await.ok();
    Ok(())
}

/// Notes what a tree is like that has just been checked out.
pub(crate) async fn note(key: &str, code: &Code, launcher: &Launcher) -> Option<Baseline> {
    let (work, time) = (launcher.layout().work().to_owned(), checkout_time().ok()?);
    let manifest = blocking(move || Manifest::take(&work, &time).map(|manifest| (manifest, time))).await;
    code.shared_repo()?.refresh_worktree(launcher.layout()).await.ok()?;
    let index = fs::read(launcher.layout().state().join("git/index")).ok()?;
    manifest.ok().map(|(manifest, time)| Baseline { key: key.into(), manifest, index, time })
}
