//! What a workspace offers only with a capability.

use sandfan_core::{
    Checkpoints, Command, Endpoint, Error, ErrorKind, Pause, Ports, Process, Pty, Result, Snapshot, SnapshotTag,
    Snapshots, Spec, TerminalSize, Workspace, async_trait,
};

use crate::state::{Machine, ROOT, SCRATCH};
use crate::{Call, FakeProvider, FakeWorkspace, Operation};

#[async_trait]
impl Pty for FakeWorkspace {
    async fn open(&self, command: &Command, _size: TerminalSize) -> Result<Process> {
        self.stream(&command.clone().piped_stdin()).await
    }
}

#[async_trait]
impl Ports for FakeWorkspace {
    async fn endpoint(&self, port: u16) -> Result<Endpoint> {
        let endpoint = Endpoint::new(format!("http://{}.invalid:{port}", self.id), false);
        self.perform(self.call(Operation::Endpoint), |_| Ok(endpoint)).await
    }
}

#[async_trait]
impl Pause for FakeWorkspace {
    async fn pause(&self) -> Result<()> {
        self.perform(self.call(Operation::Pause), |_| Ok(())).await
    }
}

#[async_trait]
impl Snapshot for FakeWorkspace {
    async fn take(&self) -> Result<String> {
        // The default tag is random. The number of calls so far is as unique.
        let tag = self.provider.state().calls.len().to_string().parse()?;
        self.take_tagged(&tag).await
    }

    async fn take_tagged(&self, tag: &SnapshotTag) -> Result<String> {
        let take = async {
            let mut state = self.provider.state();
            let mut disk = state.machine(&self.id)?.disk.clone();
            // The work tree comes from the next workspace's source.
            disk.retain(|path, _| !path.starts_with(ROOT) && !path.starts_with(SCRATCH));
            let name = format!("snapshot-{tag}");
            state.snapshots.insert(name.clone(), disk);
            Ok(name)
        };
        self.provider.perform(self.call(Operation::TakeSnapshot), take).await
    }
}

#[async_trait]
impl Snapshots for FakeProvider {
    async fn origin(&self, _spec: &Spec) -> Result<Option<String>> {
        Ok(Some("fake".into()))
    }

    async fn list(&self) -> Result<Vec<String>> {
        let list = async { Ok(self.state().snapshots.keys().cloned().collect()) };
        self.perform(Call::new(Operation::ListSnapshots), list).await
    }

    async fn remove(&self, name: &str) -> Result<()> {
        let remove = async {
            self.state().snapshots.remove(name);
            Ok(())
        };
        self.perform(Call::new(Operation::RemoveSnapshot), remove).await
    }
}

#[async_trait]
impl Checkpoints for FakeWorkspace {
    async fn create(&self) -> Result<String> {
        let create = |machine: &mut Machine| {
            let name = format!("checkpoint-{}", machine.checkpoints.len() + 1);
            machine.checkpoints.insert(name.clone(), machine.disk.clone());
            Ok(name)
        };
        self.perform(self.call(Operation::CreateCheckpoint), create).await
    }

    async fn restore(&self, name: &str) -> Result<()> {
        let restore = |machine: &mut Machine| {
            let missing = || Error::new(ErrorKind::NotFound, format!("there is no checkpoint {name:?}"));
            machine.disk = machine.checkpoints.get(name).ok_or_else(missing)?.clone();
            Ok(())
        };
        self.perform(self.call(Operation::RestoreCheckpoint), restore).await
    }
}
