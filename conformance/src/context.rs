//! What a check works with.

use std::sync::Arc;
use std::time::Instant;

use sandfan_core::{AnyProvider, AnyWorkspace, Command, Gpu, Result, SnapshotTag, Source, Spec, Workspace};
use tokio::sync::OnceCell;

use crate::fixture::Fixture;
use crate::ledger::{Creation, Ledger};
use crate::owner::{AGENT, Owner};
use crate::report::bug::Versions;

/// How many commands are timed.
const TIMED_COMMANDS: usize = 10;

/// What all the checks of a run share.
pub(crate) struct Run {
    provider: AnyProvider,
    gpu: Option<Gpu>,
    reachable: Option<String>,
    pub(crate) owner: Owner,
    pub(crate) ledger: Ledger,
    fixture: OnceCell<Fixture>,
    workspace: OnceCell<Creation>,
}

impl Run {
    pub(crate) fn new(provider: AnyProvider, gpu: Option<Gpu>, reachable: Option<String>) -> Self {
        let ledger = Ledger::new(provider.clone());
        Self {
            provider,
            gpu,
            reachable,
            owner: Owner::new(),
            ledger,
            fixture: OnceCell::new(),
            workspace: OnceCell::new(),
        }
    }

    async fn standard_repo(&self) -> Result<&Fixture> {
        self.fixture.get_or_try_init(|| Fixture::repository(&self.owner, "")).await
    }

    /// The versions of the programs that a provider relies on, here and in the shared workspace.
    pub(crate) async fn versions(&self) -> Result<Versions> {
        let ask = |place| format!(r#"echo "{place}_kernel $(uname -r)"; echo "{place}_git $(git --version)""#);
        let fixture = self.standard_repo().await?;
        let mut said = fixture.sh_with(r#"sh -c "$1""#, ask("host")).await? + "\n";
        if let Some(Ok(workspace)) = self.workspace.get().and_then(Creation::peek)
            && let Ok(output) = workspace.exec(&Command::shell(ask("workspace"))).await
        {
            said += &output.stdout_text();
        }
        Ok(Versions::read(&said))
    }

    /// The seconds that each of some trivial commands takes in the shared workspace, if there is one.
    pub(crate) async fn time_commands(&self) -> Result<Vec<f64>> {
        let Some(workspace) = self.workspace.get().and_then(Creation::peek) else { return Ok(Vec::new()) };
        let mut seconds = Vec::new();
        for _ in 0..TIMED_COMMANDS {
            let started = Instant::now();
            workspace.clone()?.exec(&Command::new("true")).await?;
            seconds.push(started.elapsed().as_secs_f64());
        }
        Ok(seconds)
    }
}

/// One check's view of the run. What it makes through this is removed when it ends.
#[derive(Clone)]
pub(crate) struct Cx {
    run: Arc<Run>,
    pub(crate) ledger: Arc<Ledger>,
}

impl Cx {
    pub(crate) fn new(run: Arc<Run>) -> Self {
        Self { ledger: Ledger::new(run.provider.clone()).into(), run }
    }

    pub(crate) fn provider(&self) -> &AnyProvider {
        &self.run.provider
    }

    pub(crate) fn gpu(&self) -> Option<&Gpu> {
        self.run.gpu.as_ref()
    }

    pub(crate) fn reachable(&self) -> Option<&str> {
        self.run.reachable.as_deref()
    }

    /// The standard repository. No check may change it.
    pub(crate) async fn standard_repo(&self) -> Result<&Fixture> {
        self.run.standard_repo().await
    }

    /// A repository of this check's own: the standard one, then `script`.
    pub(crate) async fn repo(&self, script: &'static str) -> Result<Fixture> {
        let fixture = Fixture::repository(&self.run.owner, script).await?;
        self.ledger.keep(fixture.clone());
        Ok(fixture)
    }

    /// An empty folder of this check's own, then `script`.
    pub(crate) async fn folder(&self, script: &'static str) -> Result<Fixture> {
        Fixture::folder(&self.run.owner, script).await.inspect(|fixture| self.ledger.keep(fixture.clone()))
    }

    /// The workspace that many checks share. They leave its tracked files and its history alone.
    pub(crate) async fn shared(&self) -> Result<AnyWorkspace> {
        let spec = self.owned(self.standard_repo().await?.head());
        self.run.workspace.get_or_init(async || self.run.ledger.create(spec)).await.clone().await
    }

    fn owned(&self, source: Source) -> Spec {
        Spec::new(source).id(self.run.owner.new_id()).agent(AGENT)
    }

    /// A spec whose id is removed at the end of the check, whoever creates it.
    pub(crate) fn spec(&self, source: Source) -> Spec {
        let spec = self.owned(source);
        self.ledger.expect(spec.get_id());
        spec
    }

    pub(crate) async fn standard_spec(&self) -> Result<Spec> {
        Ok(self.spec(self.standard_repo().await?.head()))
    }

    pub(crate) async fn create(&self, spec: &Spec) -> Result<AnyWorkspace> {
        self.ledger.create(spec.clone()).await
    }

    /// A workspace of this check's own.
    pub(crate) async fn start(&self, source: Source) -> Result<AnyWorkspace> {
        self.create(&self.spec(source)).await
    }

    /// A workspace of this check's own, from the standard repository.
    pub(crate) async fn fresh(&self) -> Result<AnyWorkspace> {
        self.create(&self.standard_spec().await?).await
    }

    /// A tag of the greatest length, by which the run knows its snapshot.
    pub(crate) fn snapshot_tag(&self) -> Result<SnapshotTag> {
        self.run.owner.new_tag()
    }

    pub(crate) fn remove_later(&self, snapshot: &str) {
        self.ledger.expect_snapshot(snapshot);
    }

    /// The vendor's words, if the check has had to wait for room in the account.
    pub(crate) fn queued(&self) -> Option<String> {
        self.ledger.tally().queued.into_values().chain(self.run.ledger.tally().queued.into_values()).next()
    }
}
