use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::{AnyWorkspace, Capabilities, Labels, Result, Snapshots, Spec, WorkspaceId};

/// What the workspaces of one backend share: a connection, credentials, a resolved image.
///
/// Building a provider does no I/O. Set-up happens once, on first use, however many workspaces are
/// created at the same moment.
#[async_trait]
pub trait Provider: Send + Sync + 'static {
    /// The name of the backend, as in a config file's `kind`.
    fn kind(&self) -> &'static str;

    /// What this provider can do beyond the five verbs.
    fn capabilities(&self) -> Capabilities;

    /// Refuses a spec that [`create`](Self::create) would refuse on sight. It does no I/O, so a
    /// whole plan can be checked before any of it starts.
    fn validate(&self, spec: &Spec) -> Result<()> {
        spec.validate(&self.capabilities())
    }

    /// Whether its workspaces get secrets that the backend keeps, which may hold an agent's credentials.
    fn has_secrets(&self) -> bool {
        false
    }

    /// Whether code that is put in its workspaces stays on this machine. It uses no network.
    fn is_local(&self) -> bool {
        false
    }

    /// The `.gitignore` patterns of the ignored files that it copies into its workspaces. A runner
    /// masks the secrets in those files.
    fn include_patterns(&self) -> &[String] {
        &[]
    }

    /// A digest of whatever decides which workspaces it can see: the account, the daemon or the host. A
    /// workspace that was made under another digest is out of sight, and need not be gone.
    async fn account(&self) -> Result<Option<String>> {
        Ok(None)
    }

    /// How long a workspace made from `spec` lasts if nothing renews it, where its work would go
    /// with it. `None` if it never expires, or honours [`Spec::collect_within`].
    fn expiry(&self, _spec: &Spec) -> Option<Duration> {
        None
    }

    /// Checks that the backend can be reached and accepts our credentials. Creates nothing.
    async fn check(&self) -> Result<()>;

    /// [`Workspace::create`](crate::Workspace::create), with the type hidden.
    async fn create(&self, spec: &Spec) -> Result<AnyWorkspace>;

    /// Lists the workspaces that sandfan made here, in any process, half-made ones included.
    /// A listing may lag behind a create or a destroy.
    async fn list(&self) -> Result<Vec<WorkspaceInfo>>;

    /// Returns a new handle to a workspace, or fails with [`NotFound`](crate::ErrorKind::NotFound).
    async fn attach(&self, id: &WorkspaceId) -> Result<AnyWorkspace>;

    /// Like [`attach`](Self::attach), for the spec's id. A workspace that has given its machine back
    /// gets the one that `spec` asks for, where `attach` may give it the least that can read its files.
    async fn reopen(&self, spec: &Spec) -> Result<AnyWorkspace> {
        self.attach(spec.get_id()).await
    }

    /// Destroys a workspace, also a half-made one. It is not an error if there is none.
    async fn remove(&self, id: &WorkspaceId) -> Result<()>;

    /// The stored snapshots, if the provider has
    /// [`Capability::Snapshot`](crate::Capability::Snapshot).
    fn snapshots(&self) -> Option<&dyn Snapshots> {
        None
    }
}

/// One entry of [`Provider::list`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WorkspaceInfo {
    /// The id.
    pub id: WorkspaceId,
    /// The labels that it was created with.
    pub labels: Labels,
    /// The work tree, as its commands see it.
    pub path: PathBuf,
    /// Whether it can be used.
    pub status: WorkspaceStatus,
}

impl WorkspaceInfo {
    /// Makes an entry. For providers.
    pub fn new(id: WorkspaceId, labels: Labels, path: PathBuf, status: WorkspaceStatus) -> Self {
        Self { id, labels, path, status }
    }
}

/// Whether a listed workspace can be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum WorkspaceStatus {
    /// It can run commands.
    Ready,
    /// It is stopped or paused, and attaching starts it.
    Stopped,
    /// It is being created or destroyed, or that was cut short.
    Incomplete,
}

impl fmt::Display for WorkspaceStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A provider of any backend. Clones share the provider.
#[derive(Clone, derive_more::Debug)]
pub struct AnyProvider(#[debug("{:?}", _0.kind())] Arc<dyn Provider>);

impl AnyProvider {
    /// Hides the type of `provider`.
    pub fn new(provider: impl Provider) -> Self {
        Self(Arc::new(provider))
    }
}

#[async_trait]
#[deny(clippy::missing_trait_methods)]
impl Provider for AnyProvider {
    delegate::delegate! {
        to self.0 {
            fn kind(&self) -> &'static str;
            fn capabilities(&self) -> Capabilities;
            fn validate(&self, spec: &Spec) -> Result<()>;
            fn has_secrets(&self) -> bool;
            fn is_local(&self) -> bool;
            fn include_patterns(&self) -> &[String];
            fn expiry(&self, spec: &Spec) -> Option<Duration>;
            fn snapshots(&self) -> Option<&dyn Snapshots>;
        }
    }

    async fn account(&self) -> Result<Option<String>> {
        self.0.account().await.map_err(|error| error.during(self.kind(), "check"))
    }

    async fn check(&self) -> Result<()> {
        self.0.check().await.map_err(|error| error.during(self.kind(), "check"))
    }

    async fn create(&self, spec: &Spec) -> Result<AnyWorkspace> {
        let created = spec.create_once(|spec| async move { self.0.create(&spec).await }).await;
        created.map_err(|error| error.during(self.kind(), "create"))
    }

    async fn list(&self) -> Result<Vec<WorkspaceInfo>> {
        self.0.list().await.map_err(|error| error.during(self.kind(), "list"))
    }

    async fn attach(&self, id: &WorkspaceId) -> Result<AnyWorkspace> {
        self.0.attach(id).await.map_err(|error| error.during(self.kind(), "attach"))
    }

    async fn reopen(&self, spec: &Spec) -> Result<AnyWorkspace> {
        self.0.reopen(spec).await.map_err(|error| error.during(self.kind(), "attach"))
    }

    async fn remove(&self, id: &WorkspaceId) -> Result<()> {
        self.0.remove(id).await.map_err(|error| error.during(self.kind(), "remove"))
    }
}
