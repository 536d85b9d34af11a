use std::path::Path;
use std::time::SystemTime;

use sandfan_core::{
    Bytes, Capability, Checkpoints, Command, Diff, DiffOptions, Error, ErrorKind, Files, Jobs, Pause, Payload, Ports,
    Process, Provider, Pty, Result, Snapshot, Spec, Workspace, WorkspaceId, async_trait,
};

use crate::state::{Machine, ROOT, SCRATCH, resolve};
use crate::{Call, FakeProvider, Operation, Tree, diff, process};

/// A workspace of a [`FakeProvider`]. Its work tree is `/work`, and its scratch folder is `/scratch`.
#[derive(Clone, Debug)]
pub struct FakeWorkspace {
    pub(crate) provider: FakeProvider,
    pub(crate) id: WorkspaceId,
}

/// Looking at it. None of this counts as a call or meets a fault.
impl FakeWorkspace {
    /// What it was created from, or `None` once it is gone.
    pub fn spec(&self) -> Option<Spec> {
        self.with_machine(|machine| machine.spec.clone()).ok()
    }

    /// The content of a file, if it exists. The path is absolute, or relative to the work tree.
    pub fn file(&self, path: impl AsRef<Path>) -> Option<Bytes> {
        self.with_machine(|machine| machine.disk.get(&resolve(path.as_ref())).cloned()).ok()?
    }

    /// The files of the work tree, by their paths from its root. There are none once the workspace is gone.
    pub fn tree(&self) -> Tree {
        self.with_machine(|machine| machine.tree()).unwrap_or_default()
    }

    fn with_machine<T>(&self, action: impl FnOnce(&mut Machine) -> T) -> Result<T> {
        self.provider.state().machine(&self.id).map(action)
    }

    pub(crate) fn call(&self, operation: Operation) -> Call {
        Call::on(&self.id, operation)
    }

    /// Performs a call that concerns only this workspace's machine.
    pub(crate) async fn perform<T>(&self, call: Call, effect: impl FnOnce(&mut Machine) -> Result<T>) -> Result<T> {
        self.provider.perform(call, async { self.with_machine(effect)? }).await
    }
}

#[async_trait]
impl Workspace for FakeWorkspace {
    type Provider = FakeProvider;

    async fn create(provider: &FakeProvider, spec: &Spec) -> Result<Self> {
        spec.create_once(|spec| async move { provider.create_workspace(&spec).await }).await
    }

    async fn stream(&self, command: &Command) -> Result<Process> {
        let call = Call { command: Some(command.clone()), ..self.call(Operation::Exec) };
        let start = async {
            let index = self.provider.start(self, None, command)?;
            Ok(process::new(&self.provider, index))
        };
        self.provider.perform(call, start).await
    }

    async fn fetch_diff_with(&self, options: &DiffOptions) -> Result<Diff> {
        options.validate()?;
        let fetch = async { diff::fetch(&mut self.provider.state(), &self.id, options) };
        self.provider.perform(self.call(Operation::FetchDiff), fetch).await
    }

    async fn destroy(&self) -> Result<()> {
        self.provider.remove(&self.id).await
    }

    fn id(&self) -> &WorkspaceId {
        &self.id
    }

    fn files(&self) -> &dyn Files {
        self
    }

    fn jobs(&self) -> &dyn Jobs {
        self
    }

    async fn keep_alive(&self, _until: SystemTime) -> Result<()> {
        self.perform(self.call(Operation::KeepAlive), |_| Ok(())).await
    }

    fn pty(&self) -> Option<&dyn Pty> {
        self.provider.has(Capability::Pty).then_some(self)
    }

    fn ports(&self) -> Option<&dyn Ports> {
        self.provider.has(Capability::Ports).then_some(self)
    }

    fn snapshot(&self) -> Option<&dyn Snapshot> {
        self.provider.has(Capability::Snapshot).then_some(self)
    }

    fn checkpoints(&self) -> Option<&dyn Checkpoints> {
        self.provider.has(Capability::Checkpoint).then_some(self)
    }

    fn pause(&self) -> Option<&dyn Pause> {
        self.provider.has(Capability::Pause).then_some(self)
    }
}

#[async_trait]
impl Files for FakeWorkspace {
    fn root(&self) -> &Path {
        Path::new(ROOT)
    }

    fn scratch(&self) -> &Path {
        Path::new(SCRATCH)
    }

    async fn download(&self, path: &Path, limit: u64) -> Result<Payload> {
        let call = Call { path: Some(path.into()), ..self.call(Operation::Download) };
        let read = |machine: &mut Machine| match machine.disk.get(&resolve(path)) {
            None => Err(Error::new(ErrorKind::NotFound, format!("there is no file {path:?}"))),
            Some(content) if content.len() as u64 > limit => {
                Err(Error::new(ErrorKind::TooLarge, format!("{path:?} is larger than the limit of {limit} bytes")))
            }
            Some(content) => Ok(content.clone().into()),
        };
        self.perform(call, read).await
    }

    async fn upload(&self, path: &Path, content: &Payload) -> Result<()> {
        let call = Call { path: Some(path.into()), ..self.call(Operation::Upload) };
        let content = content.bytes().await?;
        let write = |machine: &mut Machine| {
            machine.disk.insert(resolve(path), content);
            Ok(())
        };
        self.perform(call, write).await
    }
}
