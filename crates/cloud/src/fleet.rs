use std::fmt;
use std::sync::Arc;

use sandfan_core::{Error, ErrorKind, Progress, Result, Spec, WorkspaceId};
use sandfan_git::{Code, CodeIn};
use sandfan_process::IdLocks;

use crate::queue::Queue;
use crate::{Launched, Machine, Sandbox, Vendor};

/// The workspaces of one [`Vendor`]. Clones share them.
pub struct Fleet<V>(Arc<Shared<V>>);

struct Shared<V> {
    vendor: V,
    code_in: CodeIn,
    turns: IdLocks,
    queue: Queue,
}

impl<V: Vendor> Fleet<V> {
    /// Makes a fleet. It does no I/O.
    pub fn new(vendor: V, code_in: CodeIn) -> Self {
        Self(Arc::new(Shared { vendor, code_in, turns: IdLocks::default(), queue: Queue::default() }))
    }

    /// The vendor.
    pub fn vendor(&self) -> &V {
        &self.0.vendor
    }

    /// [`Provider::validate`](sandfan_core::Provider::validate).
    pub fn validate(&self, spec: &Spec) -> Result<()> {
        spec.validate(&self.vendor().capabilities())?;
        self.vendor().validate(spec)
    }

    /// [`Workspace::create`](sandfan_core::Workspace::create).
    pub async fn create(&self, spec: &Spec) -> Result<Sandbox<V>> {
        self.make(spec).await.map_err(|error| error.during(V::KIND, "create"))
    }

    async fn make(&self, spec: &Spec) -> Result<Sandbox<V>> {
        self.validate(spec)?;
        let (id, cancel) = (spec.get_id(), spec.get_cancel());
        let turn = self.0.turns.lock(id).await;
        let code = self.0.code_in.pack(spec).await?;
        cancel.unless(self.vendor().prepare(spec)).await?;
        spec.report(Progress::Step("starting the sandbox".into()));
        // If our caller drops this, the rent is still seen through before `remove` gets its turn.
        let (fleet, own_spec, in_line) = (self.clone(), spec.clone(), cancel.child());
        let _leave_the_line = in_line.on_drop();
        let launch = tokio::spawn(async move {
            let spec = own_spec.cancel_with(in_line);
            (fleet.0.queue.pass(&spec, || fleet.vendor().launch(&spec)).await, turn)
        });
        let (launched, _turn) = launch.await.map_err(|error| Error::other("a create failed").with_source(error))?;
        let (machine, is_new) = match launched? {
            Launched::New(machine) => (machine, true),
            Launched::Found(machine) => (machine, false),
        };
        let sandbox = Sandbox::new(self, machine, id);
        // A failure here says nothing about what the machine holds, so it stays.
        if !is_new && cancel.unless(sandbox.is_ready()).await? {
            return Ok(sandbox);
        }
        match cancel.unless(furnish(&sandbox, spec, &code)).await {
            Ok(()) => Ok(sandbox),
            Err(error) => Err(match self.give_back(id).await {
                Ok(()) => error,
                Err(stuck) => {
                    Error::new(error.kind(), format!("{error:#}; and {id} could not be removed")).with_source(stuck)
                }
            }),
        }
    }

    /// [`Provider::attach`](sandfan_core::Provider::attach).
    pub async fn attach(&self, id: &WorkspaceId) -> Result<Sandbox<V>> {
        match self.vendor().reach(id).await?.map(|machine| Sandbox::new(self, machine, id)) {
            Some(sandbox) if sandbox.is_ready().await? => Ok(sandbox),
            _ => Err(Error::new(ErrorKind::NotFound, format!("there is no workspace {id}"))),
        }
    }

    /// [`Provider::remove`](sandfan_core::Provider::remove). It waits for a create of that id that is under way.
    pub async fn remove(&self, id: &WorkspaceId) -> Result<()> {
        let _turn = self.0.turns.lock(id).await;
        self.give_back(id).await
    }

    async fn give_back(&self, id: &WorkspaceId) -> Result<()> {
        self.vendor().remove(id).await.inspect(|()| self.0.queue.make_room())
    }
}

async fn furnish<V: Vendor>(sandbox: &Sandbox<V>, spec: &Spec, code: &Code) -> Result<()> {
    sandbox.machine().boot(spec).await?;
    code.install(sandbox.launcher()).await?;
    sandbox.mark_ready().await
}

impl<V> Clone for Fleet<V> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<V: Vendor> fmt::Debug for Fleet<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Fleet").field(&V::KIND).finish()
    }
}
