use std::fmt;
use std::path::PathBuf;
use std::time::SystemTime;

use sandfan_core::{Checkpoints, Endpoint, Pause, Result, SnapshotTag, WorkspaceId, async_trait};
use sandfan_kit::Host;
use sandfan_process::{Launcher, Script, Shell};

use crate::Machine;

/// The most job output and scratch files that wait on the host while a snapshot is taken.
const MAX_HELD: u64 = 16 * 1024 * 1024 * 1024;

/// The [`Host`] of a workspace on a [`Machine`].
pub struct Sandbox<M> {
    pub(crate) machine: M,
    launcher: Launcher,
}

impl<M: Machine> Sandbox<M> {
    pub(crate) fn new(kind: &'static str, machine: M, id: &WorkspaceId) -> Self {
        let launcher = Launcher::new(kind, Shell::new(machine.clone()), id.clone(), machine.layout());
        Self { machine, launcher }
    }

    /// The file that says that the code is in. It holds the id, since a machine made from a snapshot has its parent's.
    pub(crate) fn mark(&self) -> PathBuf {
        self.launcher.layout().state().join("ready")
    }

    /// Whether its code is in, or ever was.
    pub(crate) async fn is_ready(&self) -> Result<bool> {
        let look = Script::new(r#"[ ! -e "$mark" ] || { read -r marked <"$mark"; [ "$marked" != "$id" ] || echo; }"#);
        let look = look.var("mark", self.mark()).var("id", self.launcher.id().as_str()).repeatable();
        match self.launcher.run(&look).await {
            Ok(answer) if !answer.is_empty() => Ok(true),
            Err(error) if !error.kind().is_gone() => match self.machine.has_stored_work().await {
                Ok(true) => Ok(true),
                _ => Err(error),
            },
            _ => self.machine.has_stored_work().await,
        }
    }
}

#[async_trait]
impl<M: Machine> Host for Sandbox<M> {
    fn launcher(&self) -> &Launcher {
        &self.launcher
    }

    async fn keep_alive(&self, until: SystemTime) -> Result<()> {
        self.machine.keep_alive(until).await
    }

    async fn endpoint(&self, port: u16) -> Result<Endpoint> {
        self.machine.endpoint(port).await
    }

    fn checkpoints(&self) -> Option<&dyn Checkpoints> {
        self.machine.checkpoints()
    }

    fn pause(&self) -> Option<&dyn Pause> {
        self.machine.pause()
    }

    /// Vendors save the whole disk, so what must stay out waits on our own machine meanwhile.
    async fn take_snapshot(&self, tag: &SnapshotTag) -> Result<String> {
        let name = format!("{}{tag}", crate::settings::SNAPSHOT_PREFIX);
        let machine = self.machine.clone();
        let launcher = self.launcher.clone();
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
        sandfan_git::without_included_files(&self.launcher, save).await
    }
}

impl<M> fmt::Debug for Sandbox<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sandbox").field(self.launcher.id()).finish()
    }
}
