use std::fmt;

use sandfan_core::{
    Capability, Diff, DiffOptions, Endpoint, Ports, Result, Snapshot, SnapshotTag, WorkspaceId, async_trait,
};
use sandfan_process::{Launcher, Script, Shell};

use crate::{Fleet, Machine, Vendor};

/// The most job output and scratch files that wait on the host while a snapshot is taken.
const MAX_HELD: u64 = 16 * 1024 * 1024 * 1024;

/// A workspace on a [`Machine`]. Clones share it.
pub struct Sandbox<V: Vendor> {
    fleet: Fleet<V>,
    machine: V::Machine,
    launcher: Launcher,
}

impl<V: Vendor> Sandbox<V> {
    pub(crate) fn new(fleet: &Fleet<V>, machine: V::Machine, id: &WorkspaceId) -> Self {
        let launcher = Launcher::new(V::KIND, Shell::new(machine.clone()), id.clone(), machine.layout());
        Self { fleet: fleet.clone(), machine, launcher }
    }

    /// Its machine.
    pub fn machine(&self) -> &V::Machine {
        &self.machine
    }

    /// Its commands, files and jobs.
    pub fn launcher(&self) -> &Launcher {
        &self.launcher
    }

    /// Itself, if its vendor has `capability`.
    pub fn with(&self, capability: Capability) -> Option<&Self> {
        self.fleet.vendor().capabilities().has(capability).then_some(self)
    }

    /// [`Workspace::fetch_diff_with`](sandfan_core::Workspace::fetch_diff_with).
    pub async fn fetch_diff(&self, options: &DiffOptions) -> Result<Diff> {
        sandfan_git::fetch_diff(&self.launcher, options).await
    }

    /// [`Workspace::destroy`](sandfan_core::Workspace::destroy).
    pub async fn destroy(&self) -> Result<()> {
        self.fleet.remove(self.launcher.id()).await.map_err(self.launcher.blame("destroy"))
    }

    /// The mark holds the id, since a machine made from a snapshot has its parent's.
    fn about_mark(&self, code: &'static str) -> Script {
        Script::new(code).var("id", self.launcher.id().as_str()).repeatable()
    }

    pub(crate) async fn mark_ready(&self) -> Result<()> {
        self.launcher.run(&self.about_mark(r#"echo "$id" >"$sf_state/ready""#)).await.map(drop)
    }

    /// Whether its code is in, or ever was.
    pub(crate) async fn is_ready(&self) -> Result<bool> {
        let look =
            r#"[ ! -e "$sf_state/ready" ] || { read -r mark <"$sf_state/ready"; [ "$mark" != "$id" ] || echo; }"#;
        match self.launcher.run(&self.about_mark(look)).await {
            Ok(answer) if !answer.is_empty() => Ok(true),
            Err(error) if !error.kind().is_gone() => {
                self.machine.has_stored_work().await.unwrap_or(false).then_some(true).ok_or(error)
            }
            _ => self.machine.has_stored_work().await,
        }
    }
}

#[async_trait]
impl<V: Vendor> Ports for Sandbox<V> {
    async fn endpoint(&self, port: u16) -> Result<Endpoint> {
        self.machine.endpoint(port).await.map_err(self.launcher.blame("endpoint"))
    }
}

/// Vendors save the whole disk, so what must stay out waits on the host meanwhile.
#[async_trait]
impl<V: Vendor> Snapshot for Sandbox<V> {
    async fn take_tagged(&self, tag: &SnapshotTag) -> Result<String> {
        let name = format!("{}{tag}", crate::settings::SNAPSHOT_PREFIX);
        let Self { machine, launcher, .. } = self.clone();
        let script = |code| Script::new(r#"cd "$sf_state/run" || exit"#).then(code).repeatable();
        let save = async move {
            let held = launcher.collect(&script("tar -cf - ."), MAX_HELD).await?;
            let saved = async {
                launcher.run(&script("rm -rf ./* 2>/dev/null || { chmod -R u+rwx . && rm -rf ./*; }")).await?;
                machine.save_disk(&name).await
            };
            let saved = saved.await;
            launcher.run(&script(r#"head -c "$sf_size" | tar -xpf -"#).input(held)).await.and(saved)
        };
        sandfan_git::without_included_files(&self.launcher, save).await.map_err(self.launcher.blame("snapshot"))
    }
}

impl<V: Vendor> Clone for Sandbox<V> {
    fn clone(&self) -> Self {
        Self { fleet: self.fleet.clone(), machine: self.machine.clone(), launcher: self.launcher.clone() }
    }
}

impl<V: Vendor> fmt::Debug for Sandbox<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sandbox").field(self.launcher.id()).finish()
    }
}
