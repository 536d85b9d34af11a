//! Commands that outlive their handles.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use sandfan_core::{
    Bytes, Command, Job, JobControl, JobEnd, JobEvent, JobEvents, JobId, Jobs, Offsets, Result, async_trait,
};

use crate::execution::{KILLED, TERMINATED};
use crate::process::{Read, Reader};
use crate::state::State;
use crate::{Call, Execution, FakeWorkspace, Fault, Operation, call};

#[async_trait]
impl Jobs for FakeWorkspace {
    async fn start(&self, id: &JobId, command: &Command) -> Result<Job> {
        let call = Call { job: Some(id.clone()), command: Some(command.clone()), ..self.call(Operation::StartJob) };
        self.provider.perform(call, async { self.provider.start(self, Some(id), command) }).await?;
        Ok(self.attach(id))
    }

    fn attach(&self, id: &JobId) -> Job {
        Job::new(FakeJob { workspace: self.clone(), id: id.clone() })
    }

    async fn kill_all(&self) -> Result<()> {
        let kill = |state: &mut State| {
            state.machine(&self.id)?;
            state.end_all(&self.id, |execution| execution.exit(KILLED));
            Ok(())
        };
        self.provider.perform(self.call(Operation::KillAll), async { self.provider.change(kill) }).await
    }
}

#[derive(Clone)]
struct FakeJob {
    workspace: FakeWorkspace,
    id: JobId,
}

impl FakeJob {
    fn call(&self, operation: Operation) -> Call {
        Call { job: Some(self.id.clone()), ..self.workspace.call(operation) }
    }

    fn index(&self) -> Result<usize> {
        self.workspace.provider.state().job(&self.workspace.id, &self.id)
    }

    /// Performs a call that changes the job.
    async fn change(&self, operation: Operation, change: impl FnOnce(&mut Execution)) -> Result<()> {
        let provider = &self.workspace.provider;
        let effect = async {
            let index = self.index()?;
            provider.change(|state| change(&mut state.executions[index]));
            Ok(())
        };
        provider.perform(self.call(operation), effect).await
    }

    async fn open(self, from: Offsets) -> Result<JobEvents> {
        let provider = &self.workspace.provider;
        let faults = provider.begin(self.call(Operation::FollowJob)).await?;
        let reader = Reader::new(provider, self.index()?, from);
        Ok(stream::try_unfold(Some((reader, faults)), next_event).boxed())
    }
}

/// A reader and the faults that the job's end will meet, or `None` after the end.
type Following = Option<(Reader, Vec<Fault>)>;

async fn next_event(following: Following) -> Result<Option<(JobEvent, Following)>> {
    let Some((mut reader, faults)) = following else { return Ok(None) };
    match reader.next().await? {
        Read::Output(chunk) => Ok(Some((JobEvent::Output(chunk), Some((reader, faults))))),
        Read::End(end) => {
            call::finish(faults).await?;
            Ok(Some((JobEvent::End(end), None)))
        }
    }
}

#[async_trait]
impl JobControl for FakeJob {
    fn follow(&self, from: Offsets) -> JobEvents {
        stream::once(self.clone().open(from)).try_flatten().boxed()
    }

    async fn wait(&self) -> Result<JobEnd> {
        let provider = &self.workspace.provider;
        let end = async { provider.wait_for(self.index()?, |execution| execution.end).await };
        provider.perform(self.call(Operation::FollowJob), end).await
    }

    async fn send(&self, number: u64, message: Option<Bytes>) -> Result<()> {
        self.change(Operation::SendToJob, |execution| execution.receive(number, message)).await
    }

    async fn stop(&self, _grace: Duration) -> Result<()> {
        self.change(Operation::StopJob, |execution| execution.exit(TERMINATED)).await
    }
}
