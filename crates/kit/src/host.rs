use std::time::SystemTime;

use sandfan_core::{Checkpoints, Endpoint, Error, ErrorKind, Jobs, Pause, Result, SnapshotTag, async_trait};
use sandfan_process::Launcher;

/// Where one workspace lives: a folder, a container or a machine.
///
/// An optional feature is offered only if the backend declares its [`Capability`](sandfan_core::Capability).
#[async_trait]
pub trait Host: Send + Sync + 'static {
    /// What runs the workspace's commands, over the backend's transport.
    fn launcher(&self) -> &Launcher;

    /// See [`Workspace::jobs`](sandfan_core::Workspace::jobs).
    fn jobs(&self) -> &dyn Jobs {
        self.launcher()
    }

    /// See [`Workspace::keep_alive`](sandfan_core::Workspace::keep_alive).
    async fn keep_alive(&self, _until: SystemTime) -> Result<()> {
        Ok(())
    }

    /// See [`Ports::endpoint`](sandfan_core::Ports::endpoint).
    async fn endpoint(&self, _port: u16) -> Result<Endpoint> {
        Err(Error::new(ErrorKind::Unsupported, "this provider has no ports"))
    }

    /// See [`Snapshot::take_tagged`](sandfan_core::Snapshot::take_tagged).
    async fn take_snapshot(&self, _tag: &SnapshotTag) -> Result<String> {
        Err(Error::new(ErrorKind::Unsupported, "this provider has no snapshots"))
    }

    /// See [`Workspace::checkpoints`](sandfan_core::Workspace::checkpoints).
    fn checkpoints(&self) -> Option<&dyn Checkpoints> {
        None
    }

    /// See [`Workspace::pause`](sandfan_core::Workspace::pause).
    fn pause(&self) -> Option<&dyn Pause> {
        None
    }
}

impl Host for Launcher {
    fn launcher(&self) -> &Launcher {
        self
    }
}
