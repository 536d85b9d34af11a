use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use sandfan_core::{
    AnyWorkspace, Bytes, Capabilities, Capability, Command, Error, ErrorKind, JobId, Provider, Result, Snapshots, Spec,
    Workspace, WorkspaceId, WorkspaceInfo, WorkspaceStatus, async_trait,
};
use tokio::sync::Notify;
use tokio::time::timeout_at;

use crate::state::{Machine, ROOT, State, resolve};
use crate::{Call, Execution, FakeWorkspace, Fault, Operation, Reply, Tree, call, diff};

type ReplyScript = Box<dyn FnMut(&FakeWorkspace, &Command) -> Reply + Send>;
type FaultScript = Box<dyn FnMut(&Call) -> Vec<Fault> + Send>;

/// A provider whose workspaces are in memory and whose commands are scripted. Clones share everything,
/// so keep one to look at while the code under test has another.
#[derive(Clone)]
pub struct FakeProvider(Arc<Shared>);

// The scripts have locks of their own, so that they can look at the state.
struct Shared {
    state: Mutex<State>,
    replies: Mutex<ReplyScript>,
    faults: Mutex<FaultScript>,
    /// Wakes those who wait for a command, when something other than time may have changed it.
    changed: Notify,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Default for FakeProvider {
    fn default() -> Self {
        Self::new()
    }
}

/// Setting up.
impl FakeProvider {
    /// Makes a provider on which every command succeeds at once. It has the capabilities
    /// [`Isolation`](Capability::Isolation) and [`Persistent`](Capability::Persistent).
    pub fn new() -> Self {
        let capabilities = [Capability::Isolation, Capability::Persistent].into();
        Self(Arc::new(Shared {
            state: Mutex::new(State { capabilities, ..State::default() }),
            replies: Mutex::new(Box::new(|_, _| Reply::new())),
            faults: Mutex::new(Box::new(|_| Vec::new())),
            changed: Notify::new(),
        }))
    }

    /// Replaces its capabilities.
    #[must_use]
    pub fn with_capabilities(self, capabilities: impl Into<Capabilities>) -> Self {
        self.state().capabilities = capabilities.into();
        self
    }

    /// Puts a file in the work tree of new workspaces, in place of reading their source.
    ///
    /// An empty source still has no files. A source that names the commit of an earlier diff has that diff's files.
    #[must_use]
    pub fn with_file(self, path: impl Into<PathBuf>, content: impl Into<Bytes>) -> Self {
        self.state().source.insert(path.into(), content.into());
        self
    }

    /// Sets what commands and jobs do. `reply` is called once for each that is about to start.
    pub fn on_command(&self, reply: impl FnMut(&FakeWorkspace, &Command) -> Reply + Send + 'static) {
        *lock(&self.0.replies) = Box::new(reply);
    }

    /// Lets `faults` choose what each call meets, in order. It may look at the provider.
    pub fn on_call(&self, faults: impl FnMut(&Call) -> Vec<Fault> + Send + 'static) {
        *lock(&self.0.faults) = Box::new(faults);
    }

    /// Makes the next call of this kind meet `fault`. Faults for one kind queue up, one for each call.
    pub fn inject(&self, operation: Operation, fault: Fault) {
        self.state().injected.entry(operation).or_default().push_back(fault);
    }

    /// Takes a workspace away with its files and jobs, as when it expires.
    pub fn vanish(&self, id: &WorkspaceId) {
        self.change(|state| state.take_machine(id));
    }
}

/// Looking at it. None of this counts as a call or meets a fault.
impl FakeProvider {
    /// The workspaces that exist, in the order of their ids.
    pub fn workspaces(&self) -> Vec<FakeWorkspace> {
        self.state().machines.keys().map(|id| self.handle(id)).collect()
    }

    /// The workspace with this id, if it exists.
    pub fn workspace(&self, id: &WorkspaceId) -> Option<FakeWorkspace> {
        self.state().machines.get(id).map(|_| self.handle(id))
    }

    /// The workspaces that callers have removed, in order, each with its work tree as it was then.
    pub fn removed(&self) -> Vec<(WorkspaceId, Tree)> {
        self.state().removed.clone()
    }

    /// Every command and job that has started, in order, also in workspaces that are gone.
    pub fn executions(&self) -> Vec<Execution> {
        self.state().executions.clone()
    }

    /// Every call so far, in order.
    pub fn calls(&self) -> Vec<Call> {
        self.state().calls.clone()
    }
}

impl FakeProvider {
    /// The state as it is now.
    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        let mut state = lock(&self.0.state);
        state.catch_up();
        state
    }

    /// Changes the state in a way that may concern those who wait.
    pub(crate) fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.state());
        self.0.changed.notify_waiters();
        result
    }

    /// Waits until `look` finds something in an execution. Fails once its workspace is gone.
    pub(crate) async fn wait_for<T>(&self, index: usize, mut look: impl FnMut(&Execution) -> Option<T>) -> Result<T> {
        loop {
            let changed = self.0.changed.notified();
            let due_at = {
                let mut state = self.state();
                let workspace = state.executions[index].workspace.clone();
                state.machine(&workspace)?;
                if let Some(found) = look(&state.executions[index]) {
                    return Ok(found);
                }
                state.executions[index].due_at()
            };
            match due_at {
                Some(at) => timeout_at(at, changed).await.unwrap_or_default(),
                None => changed.await,
            }
        }
    }

    pub(crate) fn has(&self, capability: Capability) -> bool {
        self.state().capabilities.has(capability)
    }

    /// Records `call`, and returns the faults that it meets.
    pub(crate) fn faults_for(&self, call: &Call) -> Vec<Fault> {
        self.state().calls.push(call.clone());
        let mut faults = lock(&self.0.faults)(call);
        faults.extend(self.state().injected.get_mut(&call.operation).and_then(VecDeque::pop_front));
        faults
    }

    /// Starts a command, or a job that has not started yet. Returns the index of its execution.
    pub(crate) fn start(&self, workspace: &FakeWorkspace, job: Option<&JobId>, command: &Command) -> Result<usize> {
        command.validate()?;
        let id = workspace.id();
        // This lock is held to the end, so two threads cannot both find a job's id free.
        let mut replies = lock(&self.0.replies);
        self.state().machine(id)?;
        if let Some(job) = job
            && let Ok(index) = self.state().job(id, job)
        {
            return Ok(index);
        }
        let reply = replies(workspace, command);
        if let Some(error) = reply.refusal {
            return Err(error);
        }

        let mut state = self.state();
        let index = state.executions.len();
        let machine = state.machine(id)?;
        if let Some(job) = job {
            machine.jobs.insert(job.to_string(), index);
        }
        state.executions.push(Execution::new(id.clone(), job.cloned(), command.clone(), reply.steps));
        state.running.insert(index);
        Ok(index)
    }

    pub(crate) async fn create_workspace(&self, spec: &Spec) -> Result<FakeWorkspace> {
        self.validate(spec)?;
        let faults = spec.get_cancel().unless(self.begin(Call::on(spec.get_id(), Operation::Create))).await?;
        self.add_machine(spec)?;
        call::finish(faults).await?;
        Ok(self.handle(spec.get_id()))
    }

    fn add_machine(&self, spec: &Spec) -> Result<()> {
        let mut state = self.state();
        if state.machines.contains_key(spec.get_id()) {
            return Ok(());
        }
        let mut disk = Tree::new();
        if let Some(name) = spec.get_snapshot() {
            let missing = || Error::new(ErrorKind::NotFound, format!("there is no snapshot {name:?}"));
            disk = state.snapshots.get(name).ok_or_else(missing)?.clone();
        }
        let (base, base_tree) = diff::base_of(&state, spec.get_source());
        disk.extend(base_tree.iter().map(|(path, content)| (resolve(path), content.clone())));
        let machine = Machine {
            spec: spec.clone(),
            base,
            base_tree,
            disk,
            set_aside: BTreeMap::new(),
            jobs: BTreeMap::new(),
            checkpoints: BTreeMap::new(),
        };
        state.machines.insert(spec.get_id().clone(), machine);
        Ok(())
    }

    fn handle(&self, id: &WorkspaceId) -> FakeWorkspace {
        FakeWorkspace { provider: self.clone(), id: id.clone() }
    }
}

#[async_trait]
impl Provider for FakeProvider {
    fn kind(&self) -> &'static str {
        "fake"
    }

    fn capabilities(&self) -> Capabilities {
        self.state().capabilities.clone()
    }

    async fn check(&self) -> Result<()> {
        self.perform(Call::new(Operation::Check), async { Ok(()) }).await
    }

    async fn create(&self, spec: &Spec) -> Result<AnyWorkspace> {
        <FakeWorkspace as sandfan_core::Workspace>::create(self, spec).await.map(AnyWorkspace::new)
    }

    async fn list(&self) -> Result<Vec<WorkspaceInfo>> {
        let describe = |(id, machine): (&WorkspaceId, &Machine)| {
            WorkspaceInfo::new(id.clone(), machine.spec.get_labels().clone(), ROOT.into(), WorkspaceStatus::Ready)
        };
        let list = async { Ok(self.state().machines.iter().map(describe).collect()) };
        self.perform(Call::new(Operation::List), list).await
    }

    async fn attach(&self, id: &WorkspaceId) -> Result<AnyWorkspace> {
        let missing = || Error::new(ErrorKind::NotFound, format!("there is no workspace {id}"));
        let attach = async { self.workspace(id).map(AnyWorkspace::new).ok_or_else(missing) };
        self.perform(Call::on(id, Operation::Attach), attach).await
    }

    async fn remove(&self, id: &WorkspaceId) -> Result<()> {
        let remove = |state: &mut State| {
            if let Some(machine) = state.take_machine(id) {
                state.removed.push((id.clone(), machine.tree()));
            }
            Ok(())
        };
        self.perform(Call::on(id, Operation::Remove), async { self.change(remove) }).await
    }

    fn snapshots(&self) -> Option<&dyn Snapshots> {
        self.has(Capability::Snapshot).then_some(self)
    }
}

impl fmt::Debug for FakeProvider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FakeProvider").finish_non_exhaustive()
    }
}
