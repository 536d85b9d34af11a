//! Fills a worktree: from a spare tree if one fits, and so that it can become one.

use std::fs;
use std::sync::Arc;

use sandfan_core::{Context, Result};
use sandfan_process::{Launcher, blocking};

use crate::manifest::{Manifest, touch_all};
use crate::spares::{Baseline, Spares};

/// Moves a spare into the registered, empty worktree, if one fits. It must not be cancelled.
pub(crate) async fn borrow(spares: &Arc<Spares>, key: &str, launcher: &Launcher) -> Result<bool> {
    let spares = spares.clone();
    let key = key.to_owned();
    let layout = launcher.layout().clone();
    let lend = blocking(move || {
        let Some(baseline) = spares.lend(&key, layout.work())? else { return Ok(false) };
        fs::write(layout.state().join("git/index"), &baseline.index)?;
        // With its old time, `make` would take another task's output for a build of such a file.
        touch_all(layout.work()).map(|()| true)
    });
    lend.await.context(|| format!("cannot reuse a tree for {}", launcher.layout().work().display()))
}

/// Notes what a tree is like that has just been checked out.
pub(crate) async fn note(key: &str, launcher: &Launcher) -> Option<Baseline> {
    let work = launcher.layout().work().to_owned();
    let manifest = blocking(move || Manifest::take(&work)).await.ok()?;
    let index = fs::read(launcher.layout().state().join("git/index")).ok()?;
    Some(Baseline { key: key.into(), manifest, index })
}
