//! The snapshots of set-up that runs of one repository keep on its providers.
//!
//! A snapshot's name holds its owner and its key, so the provider's listing is the truth, and a
//! crash cannot lose track of one. `sandfan/snapshots/KEY.json` only adds when it was last used,
//! as its time, and how to reach its provider. `KEY.refused` says why a set-up is not worth one.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use itertools::Itertools;
use sandfan_core::{AnyProvider, Provider, Result, SnapshotTag, digest, random_token};
use sandfan_runner::now;
use serde::Serialize;

use crate::records::{WorkspaceRecord, Workspaces, entries, is_older, owner};

/// How many one repository keeps on one provider. Taking another removes those longest unused.
pub(crate) const MAX_KEPT: usize = 4;

/// A disk on which `prepare` has run and an agent is installed.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SetUpSnapshot {
    /// What its provider calls it.
    pub name: String,
    /// The name of its provider.
    pub provider: String,
    /// When a run last used it, in milliseconds since the Unix epoch.
    pub used_at: Option<i64>,
    #[serde(skip)]
    pub(crate) key: String,
}

/// Removes the snapshots on `provider` that no workspace needs and no run has used for `age`, and adds them to `removed`.
pub async fn remove_unused_snapshots(
    workspaces: &Workspaces,
    name: &str,
    provider: &AnyProvider,
    age: Duration,
    is_dry_run: bool,
    removed: &mut Vec<SetUpSnapshot>,
) -> Result<()> {
    for snapshot in workspaces.snapshots(name, provider).await? {
        let is_unused = snapshot.used_at.is_none_or(|at| u128::try_from(now() - at).unwrap_or(0) >= age.as_millis());
        if !is_unused || workspaces.needs(&snapshot) || removed.iter().any(|known| known.name == snapshot.name) {
            continue;
        }
        if !is_dry_run {
            workspaces.remove_snapshot(provider, &snapshot).await?;
        }
        removed.push(snapshot);
    }
    Ok(())
}

/// Lets the set-ups that were refused a snapshot this long ago try for one again.
pub fn forget_refusals(workspaces: &Workspaces, age: Duration) {
    for path in workspaces.notes_of_kind("refused").filter(|path| is_older(path, age)) {
        fs::remove_file(path).ok();
    }
}

impl Workspaces {
    fn notes(&self) -> PathBuf {
        self.repo.state_dir().join("snapshots")
    }

    fn note(&self, key: &str, extension: &str) -> PathBuf {
        self.notes().join(format!("{key}.{extension}"))
    }

    fn notes_of_kind(&self, extension: &'static str) -> impl Iterator<Item = PathBuf> + use<> {
        entries(&self.notes()).filter(move |path| path.extension().is_some_and(|found| found == extension))
    }

    fn write_note(&self, key: &str, extension: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.notes()).and_then(|()| fs::write(self.note(key, extension), content)).ok();
    }

    fn prefix(&self) -> String {
        format!("s{}-", digest(owner::name(&self.repo), 4))
    }

    pub(crate) fn new_tag(&self, key: &str) -> Result<SnapshotTag> {
        format!("{}{key}-{}", self.prefix(), random_token(4)).parse()
    }

    /// This repository's snapshots of set-up on `provider`, which is called `name`. The last used comes first.
    pub async fn snapshots(&self, name: &str, provider: &AnyProvider) -> Result<Vec<SetUpSnapshot>> {
        let Some(store) = provider.snapshots() else { return Ok(Vec::new()) };
        let prefix = self.prefix();
        let recognise = |snapshot: String| {
            let (key, _) = snapshot.split_once(&prefix)?.1.split_once('-')?;
            let key = key.to_owned();
            if !key.bytes().all(|byte| byte.is_ascii_hexdigit()) {
                return None;
            }
            let used = self.note(&key, "json").metadata().and_then(|note| note.modified()).ok();
            let used_at =
                used.and_then(|at| at.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_millis().try_into().ok());
            Some(SetUpSnapshot { name: snapshot, provider: name.into(), used_at, key })
        };
        let ours = store.list().await?.into_iter().filter_map(recognise);
        Ok(ours.sorted_by_key(|snapshot| std::cmp::Reverse(snapshot.used_at)).collect())
    }

    /// For each provider that may have snapshots of ours, the record of a workspace that was made there.
    pub fn snapshot_makers(&self) -> Vec<WorkspaceRecord> {
        let read = |path| serde_json::from_slice::<WorkspaceRecord>(&fs::read(path).ok()?).ok();
        let records = self.notes_of_kind("json").filter_map(read);
        records.unique_by(|record| (record.provider.clone(), record.provider_config.clone())).collect()
    }

    pub(crate) fn note_use(&self, key: &str, record: &WorkspaceRecord) {
        self.write_note(key, "json", serde_json::to_vec(record).unwrap_or_default());
    }

    /// Whether a workspace that started from it is still there, and may need it to be reopened.
    pub(crate) fn needs(&self, snapshot: &SetUpSnapshot) -> bool {
        self.list().iter().any(|record| record.snapshot.as_ref() == Some(&snapshot.name))
    }

    pub(crate) async fn remove_snapshot(&self, provider: &AnyProvider, snapshot: &SetUpSnapshot) -> Result<()> {
        if let Some(store) = provider.snapshots() {
            store.remove(&snapshot.name).await?;
        }
        fs::remove_file(self.note(&snapshot.key, "json")).ok();
        Ok(())
    }

    pub(crate) fn refuse(&self, key: &str, why: &str) {
        self.write_note(key, "refused", why);
    }

    pub(crate) fn is_refused(&self, key: &str) -> bool {
        self.note(key, "refused").exists()
    }
}
