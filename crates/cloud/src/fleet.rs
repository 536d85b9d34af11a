use std::fmt;
use std::time::Duration;

use sandfan_core::{
    Capabilities, ErrorKind, Jobs, Progress, Result, Snapshots, Spec, WorkspaceId, WorkspaceInfo, async_trait,
};
use sandfan_git::{Code, CodeIn};
use sandfan_kit::{Acquired, Backend, Host, ManagedProvider, release_after};

use crate::queue::Queue;
use crate::{Launched, Machine, Sandbox, Vendor};

/// The [`Backend`] of a [`Vendor`]. It waits for room in a full account, and replaces a machine that does not boot.
pub struct Fleet<V> {
    vendor: V,
    code_in: CodeIn,
    launches: Queue,
    /// A queue of its own, since a machine that exists must not wait behind a create that needs its place.
    wakes: Queue,
}

impl<V: Vendor> Fleet<V> {
    /// Makes the provider for `vendor`. It does no I/O.
    pub fn provider(vendor: V, code_in: CodeIn) -> ManagedProvider<Self> {
        ManagedProvider::new(Self { vendor, code_in, launches: Queue::default(), wakes: Queue::default() })
    }

    async fn wake(&self, spec: &Spec, machine: &V::Machine) -> Result<()> {
        self.wakes.try_first(spec, || machine.wake()).await
    }

    /// Gets a machine that holds no work ready for its code.
    async fn boot(&self, spec: &Spec, sandbox: &Sandbox<V::Machine>, is_new: bool) -> Result<()> {
        if is_new {
            self.wake(spec, &sandbox.machine).await?;
        }
        sandbox.machine.boot(spec).await?;
        if !is_new {
            // The checkout of a create that was cut short may still be running.
            sandbox.launcher().kill_all().await?;
        }
        Ok(())
    }
}

#[async_trait]
impl<V: Vendor> Backend for Fleet<V> {
    const KIND: &'static str = V::KIND;
    type Host = Sandbox<V::Machine>;

    async fn acquire(&self, spec: &Spec, _: &Code) -> Result<Acquired<Self::Host>> {
        let (id, cancel) = (spec.get_id(), spec.get_cancel());
        cancel.unless(self.vendor.prepare(spec)).await?;
        let mut was_replaced = false;
        loop {
            spec.report(Progress::Step("starting the sandbox".into()));
            let (machine, is_new) = match self.launches.pass(spec, || self.vendor.launch(spec)).await? {
                Launched::New(machine) => (machine, true),
                Launched::Found(machine) => (machine, false),
            };
            let sandbox = Sandbox::new(V::KIND, machine, id);
            if !is_new {
                // A failure here says nothing about what the machine holds, so it stays.
                self.wake(spec, &sandbox.machine).await?;
                if sandbox.is_ready().await? {
                    return Ok(Acquired::Ready(sandbox));
                }
            }
            let Err(error) = cancel.unless(self.boot(spec, &sandbox, is_new)).await else {
                return Ok(Acquired::New(sandbox));
            };

            release_after(self, id, &error).await?;
            if error.is_account_full() {
                continue;
            }
            let timed_out = error.kind() == ErrorKind::Timeout && error.is_retryable();
            if !timed_out || was_replaced {
                return Err(error);
            }
            was_replaced = true;
            spec.report(Progress::Warning(format!("{}, so it is replaced", error.message())));
        }
    }

    /// Giving the machine back ends whatever a cancelled install leaves running.
    async fn install(&self, sandbox: &mut Self::Host, spec: &Spec, code: &Code) -> Result<()> {
        spec.get_cancel().unless(code.install_and_mark(sandbox.launcher(), &sandbox.mark())).await
    }

    /// The command that installs the code also writes the mark, which saves a request.
    async fn mark_ready(&self, _: &Self::Host) -> Result<()> {
        Ok(())
    }

    async fn is_ready(&self, sandbox: &Self::Host) -> Result<bool> {
        sandbox.is_ready().await
    }

    async fn find(&self, id: &WorkspaceId) -> Result<Option<Self::Host>> {
        Ok(self.vendor.reach(id).await?.map(|machine| Sandbox::new(V::KIND, machine, id)))
    }

    async fn reopen(&self, spec: &Spec) -> Result<Option<Self::Host>> {
        let Some(machine) = self.launches.pass(spec, || self.vendor.reopen(spec)).await? else { return Ok(None) };
        self.wake(spec, &machine).await?;
        Ok(Some(Sandbox::new(V::KIND, machine, spec.get_id())))
    }

    async fn release(&self, id: &WorkspaceId) -> Result<()> {
        self.vendor.remove(id).await?;
        self.wakes.make_room();
        self.launches.make_room();
        Ok(())
    }

    async fn list(&self) -> Result<Vec<WorkspaceInfo>> {
        self.vendor.list().await
    }

    async fn check(&self) -> Result<()> {
        self.vendor.check().await
    }

    async fn account(&self) -> Result<Option<String>> {
        self.vendor.account().await
    }

    fn capabilities(&self) -> Capabilities {
        self.vendor.capabilities()
    }

    fn code_in(&self) -> &CodeIn {
        &self.code_in
    }

    fn validate(&self, spec: &Spec) -> Result<()> {
        self.vendor.validate(spec)
    }

    fn has_secrets(&self) -> bool {
        self.vendor.has_secrets()
    }

    fn expiry(&self, spec: &Spec) -> Option<Duration> {
        self.vendor.expiry(spec)
    }

    fn snapshots(&self) -> Option<&dyn Snapshots> {
        self.vendor.snapshots()
    }
}

impl<V: Vendor> fmt::Debug for Fleet<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Fleet").field(&V::KIND).finish()
    }
}
