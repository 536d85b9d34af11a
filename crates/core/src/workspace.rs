use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;

use crate::{
    AnyProvider, Checkpoints, Command, Diff, DiffOptions, Files, JobId, Jobs, ObjectId, Output, Pause, Ports, Process,
    Provider, Pty, Result, Snapshot, Spec, WorkspaceId,
};

/// A copy of some code, and the means to run commands in it.
///
/// The work tree is a git checkout with a detached `HEAD` at the base commit and a usable identity,
/// whatever the [`Source`](crate::Source). Its branches, tags, stash, config and hooks are its own.
/// All methods may be called at the same time. Dropping the
/// value ends nothing: call [`destroy`](Self::destroy). Once the workspace is gone, the other
/// methods fail with [`WorkspaceLost`](crate::ErrorKind::WorkspaceLost).
#[async_trait]
pub trait Workspace: Send + Sync + 'static {
    /// What workspaces of this type share.
    type Provider: Provider
    where
        Self: Sized;

    /// Creates the workspace that `spec` describes.
    ///
    /// Creating one [`Spec::id`] twice gives one workspace, with its changes intact. A spec whose id was not set
    /// is refused the second time, with [`InvalidInput`](crate::ErrorKind::InvalidInput). A request that the
    /// provider cannot honour fails with [`Unsupported`](crate::ErrorKind::Unsupported) before
    /// anything is made, and a create that fails later leaves nothing behind.
    async fn create(provider: &Self::Provider, spec: &Spec) -> Result<Self>
    where
        Self: Sized;

    /// Runs a command to its end and collects its output, up to the command's
    /// [limit](Command::output_limit). It behaves as [`stream`](Self::stream) does.
    async fn exec(&self, command: &Command) -> Result<Output> {
        self.stream(command).await?.wait_with_output(command.get_output_limit()).await
    }

    /// Starts a command, and returns once it runs.
    ///
    /// A non-zero exit is a result. A program that does not exist is the error
    /// [`ProgramNotFound`](crate::ErrorKind::ProgramNotFound), and a working directory that does
    /// not is [`NotFound`](crate::ErrorKind::NotFound). A command is never run twice.
    async fn stream(&self, command: &Command) -> Result<Process>;

    /// Captures the commits made in the workspace, and its staged, unstaged and untracked changes.
    ///
    /// It disturbs neither the index nor `HEAD`, so it may be called at any time and as often as
    /// wanted. Ignored files stay out, and a nested repository comes back as ordinary files.
    async fn fetch_diff(&self) -> Result<Diff> {
        self.fetch_diff_with(&DiffOptions::default()).await
    }

    /// [`fetch_diff`](Self::fetch_diff), with options.
    async fn fetch_diff_with(&self, options: &DiffOptions) -> Result<Diff>;

    /// [Stops](crate::Job::stop) what is left of one job, and then [fetches the diff](Self::fetch_diff_with), also if
    /// the stop has failed. Other jobs' processes live on.
    ///
    /// A provider that does this in one command also returns the [reports](crate::Job::follow_with_reports) after
    /// the first `reports_seen`. The default returns `None`, and leaves them for the caller to read.
    async fn stop_and_fetch(
        &self,
        job: &JobId,
        grace: Duration,
        _reports_seen: u64,
        options: &DiffOptions,
    ) -> Result<(Diff, Option<Vec<String>>)> {
        self.jobs().attach(job).stop(grace).await.ok();
        Ok((self.fetch_diff_with(options).await?, None))
    }

    /// Marks the changes so far as by-products, as of installing dependencies. Later diffs leave out each
    /// such file until it changes again. With `since`, the commit of an earlier diff of this workspace, only
    /// the changes after that commit are by-products. `options` are those that later diffs will use.
    ///
    /// The default goes through [`fetch_diff_with`](Self::fetch_diff_with), and says so in
    /// [`DiffOptions::is_set_aside`].
    async fn set_aside(&self, options: &DiffOptions, since: Option<&ObjectId>) -> Result<()> {
        let options = options.clone().without_patch().for_set_aside(since);
        self.fetch_diff_with(&options).await.map(drop)
    }

    /// Ends every process in the workspace and removes it, with any work not fetched.
    ///
    /// It is not an error if the workspace is gone already.
    async fn destroy(&self) -> Result<()>;

    /// The id that the workspace was created with.
    fn id(&self) -> &WorkspaceId;

    /// Reading and writing files.
    fn files(&self) -> &dyn Files;

    /// Commands that outlive the connection.
    fn jobs(&self) -> &dyn Jobs;

    /// Makes sure that the workspace does not expire before `until`, or fails. The default suits
    /// a provider whose workspaces never expire.
    async fn keep_alive(&self, _until: SystemTime) -> Result<()> {
        Ok(())
    }

    /// Terminals, if the provider has [`Capability::Pty`](crate::Capability::Pty).
    fn pty(&self) -> Option<&dyn Pty> {
        None
    }

    /// Ports, if the provider has [`Capability::Ports`](crate::Capability::Ports).
    fn ports(&self) -> Option<&dyn Ports> {
        None
    }

    /// Snapshots, if the provider has [`Capability::Snapshot`](crate::Capability::Snapshot).
    fn snapshot(&self) -> Option<&dyn Snapshot> {
        None
    }

    /// Checkpoints, if the provider has [`Capability::Checkpoint`](crate::Capability::Checkpoint).
    fn checkpoints(&self) -> Option<&dyn Checkpoints> {
        None
    }

    /// Pausing, if the provider has [`Capability::Pause`](crate::Capability::Pause).
    fn pause(&self) -> Option<&dyn Pause> {
        None
    }
}

/// A workspace of any backend. Clones share the workspace.
#[derive(Clone, derive_more::Debug)]
pub struct AnyWorkspace(#[debug("{:?}", _0.id())] Arc<dyn Workspace>);

impl AnyWorkspace {
    /// Hides the type of `workspace`.
    pub fn new(workspace: impl Workspace) -> Self {
        Self(Arc::new(workspace))
    }
}

#[async_trait]
#[deny(clippy::missing_trait_methods)]
impl Workspace for AnyWorkspace {
    type Provider = AnyProvider;

    async fn create(provider: &AnyProvider, spec: &Spec) -> Result<Self> {
        provider.create(spec).await
    }

    async fn exec(&self, command: &Command) -> Result<Output> {
        self.0.exec(command).await
    }

    async fn stream(&self, command: &Command) -> Result<Process> {
        self.0.stream(command).await
    }

    async fn fetch_diff(&self) -> Result<Diff> {
        self.0.fetch_diff().await
    }

    async fn fetch_diff_with(&self, options: &DiffOptions) -> Result<Diff> {
        self.0.fetch_diff_with(options).await
    }

    async fn set_aside(&self, options: &DiffOptions, since: Option<&ObjectId>) -> Result<()> {
        self.0.set_aside(options, since).await
    }

    async fn stop_and_fetch(
        &self,
        job: &JobId,
        grace: Duration,
        reports_seen: u64,
        options: &DiffOptions,
    ) -> Result<(Diff, Option<Vec<String>>)> {
        self.0.stop_and_fetch(job, grace, reports_seen, options).await
    }

    async fn destroy(&self) -> Result<()> {
        self.0.destroy().await
    }

    async fn keep_alive(&self, until: SystemTime) -> Result<()> {
        self.0.keep_alive(until).await
    }

    delegate::delegate! {
        to self.0 {
            fn id(&self) -> &WorkspaceId;
            fn files(&self) -> &dyn Files;
            fn jobs(&self) -> &dyn Jobs;
            fn pty(&self) -> Option<&dyn Pty>;
            fn ports(&self) -> Option<&dyn Ports>;
            fn snapshot(&self) -> Option<&dyn Snapshot>;
            fn checkpoints(&self) -> Option<&dyn Checkpoints>;
            fn pause(&self) -> Option<&dyn Pause>;
        }
    }
}
