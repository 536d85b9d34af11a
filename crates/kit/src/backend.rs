use std::time::Duration;

use sandfan_core::{Capabilities, Error, Result, Snapshots, Spec, WorkspaceId, WorkspaceInfo, async_trait};
use sandfan_git::{Code, CodeIn};

use crate::Host;

/// What differs from one provider to the next.
///
/// A create calls [`pack`](Self::pack), [`acquire`](Self::acquire), [`install`](Self::install) and
/// [`mark_ready`](Self::mark_ready), and [`release`](Self::release) if either of the last two fails. None of
/// the four is dropped halfway: a dropped create raises the spec's [`Cancel`](sandfan_core::Cancel) instead.
/// Creating, finding and releasing one id take turns within a process.
#[async_trait]
pub trait Backend: Send + Sync + 'static {
    /// The provider's `kind` in a config file.
    const KIND: &'static str;

    /// Where one workspace lives. A [`Launcher`](sandfan_process::Launcher) is the simplest.
    type Host: Host;

    /// See [`Provider::capabilities`](sandfan_core::Provider::capabilities).
    fn capabilities(&self) -> Capabilities;

    /// What packs the code for its workspaces.
    fn code_in(&self) -> &CodeIn;

    /// Returns the host for the spec's id, and makes it if there is none. It clears one that an earlier create
    /// left without the [mark](Self::mark_ready). If it fails, it must leave nothing new: see [`release_after`].
    async fn acquire(&self, spec: &Spec, code: &Code) -> Result<Acquired<Self::Host>>;

    /// Records that the code is in, where every process can see it, unless [`install`](Self::install) has done so.
    async fn mark_ready(&self, host: &Self::Host) -> Result<()>;

    /// Returns the host of a workspace that was marked ready, woken if need be.
    async fn find(&self, id: &WorkspaceId) -> Result<Option<Self::Host>>;

    /// See [`Provider::list`](sandfan_core::Provider::list).
    async fn list(&self) -> Result<Vec<WorkspaceInfo>>;

    /// Removes a workspace, also a half-made one. It is not an error if there is none.
    async fn release(&self, id: &WorkspaceId) -> Result<()>;

    /// Refuses what the backend cannot give, with no I/O. The spec has passed [`Spec::validate`].
    fn validate(&self, _spec: &Spec) -> Result<()> {
        Ok(())
    }

    /// Packs the spec's source.
    async fn pack(&self, spec: &Spec) -> Result<Code> {
        self.code_in().pack(spec).await
    }

    /// Puts the code on a new host. It should end early if the spec is cancelled.
    async fn install(&self, host: &mut Self::Host, spec: &Spec, code: &Code) -> Result<()> {
        let launcher = host.launcher();
        launcher.fill_unless(spec.get_cancel(), code.install(launcher)).await
    }

    /// Like [`find`](Self::find), for [`Provider::reopen`](sandfan_core::Provider::reopen).
    async fn reopen(&self, spec: &Spec) -> Result<Option<Self::Host>> {
        self.find(spec.get_id()).await
    }

    /// Whether a host that was found has the mark. A backend that keeps the mark on the host looks for it
    /// here and not in [`find`](Self::find), so that a removal never waits for a host that does not answer.
    async fn is_ready(&self, _host: &Self::Host) -> Result<bool> {
        Ok(true)
    }

    /// See [`Provider::check`](sandfan_core::Provider::check). The default asks for a listing.
    async fn check(&self) -> Result<()> {
        self.list().await.map(drop)
    }

    /// See [`Provider::account`](sandfan_core::Provider::account).
    async fn account(&self) -> Result<Option<String>> {
        Ok(None)
    }

    /// See [`Provider::has_secrets`](sandfan_core::Provider::has_secrets).
    fn has_secrets(&self) -> bool {
        false
    }

    /// See [`Provider::is_local`](sandfan_core::Provider::is_local).
    fn is_local(&self) -> bool {
        false
    }

    /// See [`Provider::expiry`](sandfan_core::Provider::expiry).
    fn expiry(&self, _spec: &Spec) -> Option<Duration> {
        None
    }

    /// See [`Provider::snapshots`](sandfan_core::Provider::snapshots).
    fn snapshots(&self) -> Option<&dyn Snapshots> {
        None
    }
}

/// What [`Backend::acquire`] came up with.
#[derive(Debug)]
pub enum Acquired<H> {
    /// It holds no work, and needs its code.
    New(H),
    /// It was marked ready before, and is left as it is.
    Ready(H),
}

impl<H> Acquired<H> {
    /// [`New`](Self::New) or [`Ready`](Self::Ready).
    pub fn of(host: H, is_new: bool) -> Self {
        if is_new { Self::New(host) } else { Self::Ready(host) }
    }
}

/// Releases the host of a create that has failed with `error`. If the host remains, the error tells of both failures.
pub async fn release_after(backend: &impl Backend, id: &WorkspaceId, error: &Error) -> Result<()> {
    let message = format!("{error:#}; and {id} could not be removed");
    backend.release(id).await.map_err(|stuck| Error::new(error.kind(), message).with_source(stuck))
}
