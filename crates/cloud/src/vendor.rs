use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use sandfan_core::{
    Capabilities, Checkpoints, Endpoint, Error, ErrorKind, Hint, Pause, Result, Snapshots, Spec, WorkspaceId,
    WorkspaceInfo, async_trait, random_token,
};
use sandfan_process::{Layout, Transport};

/// One account at one vendor.
#[async_trait]
pub trait Vendor: Send + Sync + 'static {
    /// The provider's `kind`.
    const KIND: &'static str;

    /// What it rents out.
    type Machine: Machine;

    /// See [`Provider::capabilities`](sandfan_core::Provider::capabilities).
    fn capabilities(&self) -> Capabilities;

    /// See [`Provider::has_secrets`](sandfan_core::Provider::has_secrets).
    fn has_secrets(&self) -> bool {
        false
    }

    /// Refuses what the vendor cannot give. The spec has passed [`Spec::validate`].
    fn validate(&self, _spec: &Spec) -> Result<()> {
        Ok(())
    }

    /// See [`Provider::expiry`](sandfan_core::Provider::expiry).
    fn expiry(&self, _spec: &Spec) -> Option<Duration> {
        None
    }

    /// See [`Provider::account`](sandfan_core::Provider::account).
    async fn account(&self) -> Result<Option<String>> {
        Ok(None)
    }

    /// See [`Provider::check`](sandfan_core::Provider::check).
    async fn check(&self) -> Result<()>;

    /// Gets ready for [`launch`](Self::launch), as by building an image. It may be dropped at any time.
    async fn prepare(&self, _spec: &Spec) -> Result<()> {
        Ok(())
    }

    /// Returns the machine for the spec's id, and rents it if there is none. It is never dropped
    /// halfway, so it should heed the spec's [`Cancel`](sandfan_core::Cancel) where that leaks
    /// nothing. If it fails it must leave nothing new, or say that one [`may_yet_appear`]. After a retryable
    /// [`Quota`](ErrorKind::Quota) or rate limit it is called again when there may be room.
    async fn launch(&self, spec: &Spec) -> Result<Launched<Self::Machine>>;

    /// Returns the machine for `id`, woken if need be.
    async fn reach(&self, id: &WorkspaceId) -> Result<Option<Self::Machine>>;

    /// See [`Provider::reopen`](sandfan_core::Provider::reopen).
    async fn reopen(&self, spec: &Spec) -> Result<Option<Self::Machine>> {
        self.reach(spec.get_id()).await
    }

    /// See [`Provider::list`](sandfan_core::Provider::list). It wakes nothing.
    async fn list(&self) -> Result<Vec<WorkspaceInfo>>;

    /// See [`Provider::remove`](sandfan_core::Provider::remove).
    async fn remove(&self, id: &WorkspaceId) -> Result<()>;

    /// See [`Provider::snapshots`](sandfan_core::Provider::snapshots).
    fn snapshots(&self) -> Option<&dyn Snapshots> {
        None
    }
}

/// What [`Vendor::launch`] came up with.
#[derive(Debug)]
pub enum Launched<M> {
    /// This call rented it, so it holds no work.
    New(M),
    /// It may have been there before.
    Found(M),
}

impl<M> Launched<M> {
    /// [`New`](Self::New) or [`Found`](Self::Found).
    pub fn of(machine: M, is_new: bool) -> Self {
        if is_new { Self::New(machine) } else { Self::Found(machine) }
    }
}

/// The error of a machine that has gone.
pub fn lost() -> Error {
    Error::new(ErrorKind::WorkspaceLost, "the sandbox no longer exists: it was deleted, or its lifetime ran out")
}

/// Adds a warning to the error of a create that may have been carried out all the same.
pub fn may_yet_appear(error: Error, id: &WorkspaceId) -> Error {
    Error::new(error.kind(), format!("{error:#}; a sandbox for {id} may yet appear"))
        .with_retryable(error.is_retryable())
        .with_hint(Hint::Discard { workspace: id.clone() })
}

/// A new path for [`Transport::store`], which no snapshot takes in.
pub fn input_path(layout: &Layout) -> PathBuf {
    layout.run().join(format!("input.{}", random_token(8)))
}

/// One rented machine. Once it is gone, its calls fail with [`WorkspaceLost`](ErrorKind::WorkspaceLost).
#[async_trait]
pub trait Machine: Transport + Clone {
    /// Where the workspace is on it.
    fn layout(&self) -> Layout;

    /// Takes a place in the account, at a vendor that counts only machines that are awake. It may be
    /// dropped at any time. After a retryable [`Quota`](ErrorKind::Quota) the machine is kept, and this is
    /// called again when there may be room. Any other trouble is for the first command to report.
    async fn wake(&self) -> Result<()> {
        Ok(())
    }

    /// Waits until a machine that was just launched runs and is as `spec` asks. It may be dropped at
    /// any time. After a [`Timeout`](ErrorKind::Timeout), the machine is replaced once. After a
    /// [`Quota`](ErrorKind::Quota), which says that it is still waiting for room, as often as it takes.
    async fn boot(&self, _spec: &Spec) -> Result<()> {
        Ok(())
    }

    /// Whether the vendor keeps work for it that its disk may have lost, such as a checkpoint.
    async fn has_stored_work(&self) -> Result<bool> {
        Ok(false)
    }

    /// See [`Workspace::keep_alive`](sandfan_core::Workspace::keep_alive).
    async fn keep_alive(&self, until: SystemTime) -> Result<()>;

    /// See [`Ports::endpoint`](sandfan_core::Ports::endpoint).
    async fn endpoint(&self, port: u16) -> Result<Endpoint>;

    /// Saves the disk as `name`, and returns the vendor's form of that name. What a snapshot must not hold is off the disk meanwhile.
    async fn save_disk(&self, _name: &str) -> Result<String> {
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
