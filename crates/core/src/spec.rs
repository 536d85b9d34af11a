use std::collections::BTreeSet;
use std::fmt;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use crate::{Cancel, Capabilities, Capability, Error, ErrorKind, GitRef, Result, WorkspaceId};

/// The code that a workspace starts from. Reading it changes no file, index, ref or setting.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// A commit.
    Commit {
        /// Any folder of the repository.
        repo: PathBuf,
        /// A revision, in git's syntax.
        rev: String,
    },
    /// The checkout at this path, with its staged, unstaged and untracked changes. Those inside a
    /// submodule are left out, with a [warning](Progress::Warning).
    Dirty(PathBuf),
    /// The files in this folder that its `.gitignore` files do not exclude. Needs no repository.
    Directory(PathBuf),
    /// No files.
    Empty,
}

impl Source {
    /// The commit `rev` of the repository that holds the folder `repo`.
    pub fn commit(repo: impl Into<PathBuf>, rev: impl Into<String>) -> Self {
        Self::Commit { repo: repo.into(), rev: rev.into() }
    }

    /// The `HEAD` commit of the repository that holds the folder `repo`.
    pub fn head(repo: impl Into<PathBuf>) -> Self {
        Self::commit(repo, "HEAD")
    }
}

/// What commands in a workspace may connect to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub enum Network {
    /// Whatever the backend can reach.
    #[default]
    All,
    /// Only the workspace's own loopback.
    None,
}

/// A request for GPUs. As text: `A100`, `H100:2`, or a bare count.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Gpu {
    /// The type, or `None` for any.
    pub model: Option<String>,
    /// How many.
    pub count: NonZeroU32,
}

impl FromStr for Gpu {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (model, count) = match text.split_once(':') {
            Some((model, count)) => (Some(model), count),
            None if text.parse::<f64>().is_ok() => (None, text),
            None => (Some(text), "1"),
        };
        match count.parse() {
            Ok(count) if model.is_none_or(|model| Labels::is_valid(model.trim_end_matches(['!', '+']))) => {
                Ok(Self { model: model.map(Into::into), count })
            }
            _ => Err(Error::invalid(format!(
                "{text:?} is not a GPU request: write a type (\"A100\"), a type and count (\"H100:2\") or a count"
            ))),
        }
    }
}

/// What a workspace needs from its machine. `None` leaves the choice to the provider.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Resources {
    /// The most CPU time, in cores.
    pub cpus: Option<f64>,
    /// The most memory, in bytes.
    pub memory: Option<u64>,
    /// GPUs.
    pub gpu: Option<Gpu>,
    /// What commands may connect to.
    pub network: Network,
    /// Ports that must be reachable through [`Ports`](crate::Ports).
    pub ports: BTreeSet<u16>,
}

/// Names for people, kept with a workspace and shown in listings.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Labels {
    /// Who works there, such as `claude`.
    pub agent: Option<String>,
    /// What the work is called.
    pub name: Option<String>,
}

impl Labels {
    /// The rule that [`is_valid`](Self::is_valid) applies, for messages.
    pub const RULE: &str = "use up to 64 letters, digits, `-`, `_` and single dots, start with a letter or digit, and \
                            do not end in `.` or `.lock`";

    /// Makes labels.
    pub fn new(agent: Option<String>, name: Option<String>) -> Self {
        Self { agent, name }
    }

    /// Whether `text` is safe as part of a folder's name, a branch's name and a vendor's label.
    pub fn is_valid(text: &str) -> bool {
        text.len() <= 64
            && text.starts_with(|first: char| first.is_ascii_alphanumeric())
            && text.chars().all(|char| char.is_ascii_alphanumeric() || "-_.".contains(char))
            && !(text.contains("..") || text.ends_with('.') || text.ends_with(".lock"))
    }
}

/// News from a slow [`create`](crate::Workspace::create).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Progress {
    /// What is happening now, such as pulling an image. The next step replaces it.
    Step(String),
    /// Something that the user should know about the result.
    Warning(String),
    /// The account has no room, in the vendor's words, and the create waits until it has.
    Queued(String),
}

/// The workspace to create.
///
/// A spec and its clones have one id, so they stand for one workspace. Once that has been created, another
/// create is refused unless the id was [set](Self::id). Make a new spec for each workspace.
///
/// ```
/// # use sandfan_core::{Source, Spec};
/// let spec = Spec::new(Source::head(".")).agent("claude").name("fix-login");
/// assert!(spec.get_id().as_str().starts_with("ws-"));
/// ```
#[derive(Clone)]
#[must_use]
pub struct Spec {
    id: WorkspaceId,
    /// Whether a create has succeeded. It is `None` if the id may be created again.
    is_used: Option<Arc<Mutex<bool>>>,
    source: Source,
    refs: Option<Arc<[GitRef]>>,
    labels: Labels,
    resources: Resources,
    lifetime: Option<Duration>,
    collect_within: Option<Duration>,
    snapshot: Option<String>,
    cancel: Cancel,
    progress: Arc<dyn Fn(Progress) + Send + Sync>,
}

impl Spec {
    /// The [owner](WorkspaceId::generate) of the id that a new spec has.
    pub const DEFAULT_OWNER: &str = "library";

    /// Describes a workspace that starts from `source`, with a new id.
    pub fn new(source: Source) -> Self {
        Self {
            id: WorkspaceId::generate(Self::DEFAULT_OWNER),
            is_used: Some(Arc::default()),
            source,
            refs: None,
            labels: Labels::default(),
            resources: Resources::default(),
            lifetime: None,
            collect_within: None,
            snapshot: None,
            cancel: Cancel::new(),
            progress: Arc::new(drop),
        }
    }

    /// Sets the id. Creating it again gives the same workspace, as recovery needs.
    pub fn id(mut self, id: WorkspaceId) -> Self {
        self.id = id;
        self.is_used = None;
        self
    }

    /// Sets an id that can be created only once, as that of a new spec can.
    pub fn single_use_id(mut self, id: WorkspaceId) -> Self {
        self.id = id;
        self.is_used = Some(Arc::default());
        self
    }

    /// Gives the workspace these branches and tags, in place of those that the source's repository has when it
    /// is created. Either way it gets only those whose commits travel with it.
    pub fn refs(mut self, refs: Arc<[GitRef]>) -> Self {
        self.refs = Some(refs);
        self
    }

    /// Sets [`Labels::agent`].
    pub fn agent(mut self, agent: impl Into<String>) -> Self {
        self.labels.agent = Some(agent.into());
        self
    }

    /// Sets [`Labels::name`].
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.labels.name = Some(name.into());
        self
    }

    /// Sets all resources at once.
    pub fn resources(mut self, resources: Resources) -> Self {
        self.resources = resources;
        self
    }

    /// Sets [`Resources::cpus`].
    pub fn cpus(mut self, cores: f64) -> Self {
        self.resources.cpus = Some(cores);
        self
    }

    /// Sets [`Resources::memory`].
    pub fn memory(mut self, bytes: u64) -> Self {
        self.resources.memory = Some(bytes);
        self
    }

    /// Sets [`Resources::gpu`].
    pub fn gpu(mut self, gpu: Gpu) -> Self {
        self.resources.gpu = Some(gpu);
        self
    }

    /// Sets [`Resources::network`].
    pub fn network(mut self, network: Network) -> Self {
        self.resources.network = network;
        self
    }

    /// Adds to [`Resources::ports`].
    pub fn port(mut self, port: u16) -> Self {
        self.resources.ports.insert(port);
        self
    }

    /// Asks that the workspace last at least this long. A provider whose workspaces expire sets
    /// the expiry from it, or refuses; a [persistent](Capability::Persistent) one has nothing to do.
    pub fn lifetime(mut self, lifetime: Duration) -> Self {
        self.lifetime = Some(lifetime);
        self
    }

    /// Asks that, if its jobs end while no process holds a handle to it, the workspace stop billing for
    /// compute and keep its files and jobs' output for at least this long. Its other processes may end.
    /// A provider that cannot do so says how long there is instead, in [`expiry`](crate::Provider::expiry).
    pub fn collect_within(mut self, time: Duration) -> Self {
        self.collect_within = Some(time);
        self
    }

    /// Starts from a [snapshot](crate::Snapshot). Its work tree is moved to the source, and keeps
    /// its ignored files.
    pub fn snapshot(mut self, name: impl Into<String>) -> Self {
        self.snapshot = Some(name.into());
        self
    }

    /// Lets `cancel` end a slow create early, with [`ErrorKind::Cancelled`] and nothing left.
    /// A create that is nearly done may still succeed.
    pub fn cancel_with(mut self, cancel: Cancel) -> Self {
        self.cancel = cancel;
        self
    }

    /// Calls `listener` with news of slow steps and with warnings. It must not block.
    pub fn on_progress(mut self, listener: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        self.progress = Arc::new(listener);
        self
    }

    /// The id.
    pub fn get_id(&self) -> &WorkspaceId {
        &self.id
    }

    /// The code to start from.
    pub fn get_source(&self) -> &Source {
        &self.source
    }

    /// The branches and tags, if they were set.
    pub fn get_refs(&self) -> Option<&Arc<[GitRef]>> {
        self.refs.as_ref()
    }

    /// The labels.
    pub fn get_labels(&self) -> &Labels {
        &self.labels
    }

    /// The resources.
    pub fn get_resources(&self) -> &Resources {
        &self.resources
    }

    /// The least lifetime, if one was set.
    pub fn get_lifetime(&self) -> Option<Duration> {
        self.lifetime
    }

    /// How long it is to stay collectable, if that was set.
    pub fn get_collect_within(&self) -> Option<Duration> {
        self.collect_within
    }

    /// The snapshot to start from, if any.
    pub fn get_snapshot(&self) -> Option<&str> {
        self.snapshot.as_deref()
    }

    /// The request that ends a create early.
    pub fn get_cancel(&self) -> &Cancel {
        &self.cancel
    }

    /// Tells the listener. For providers.
    pub fn report(&self, progress: Progress) {
        (self.progress)(progress);
    }

    /// Runs `create`, or refuses a spec that has made its workspace already. A create that failed or was
    /// dropped does not count. For providers; [`AnyProvider`](crate::AnyProvider) does it for any that does not.
    pub async fn create_once<T, F>(&self, create: impl FnOnce(Self) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let Some(is_used) = &self.is_used else { return create(self.clone()).await };
        let mut is_used = self.cancel.unless(async { Ok(is_used.lock().await) }).await?;
        if *is_used {
            let fix = "make a new `Spec` for each workspace, or set `Spec::id` to get the same one again";
            return Err(Error::invalid(format!("this spec has already made the workspace {}: {fix}", self.id)));
        }
        // With its id set, the copy passes this check in a provider that another one wraps.
        let created = create(self.clone().id(self.id.clone())).await?;
        *is_used = true;
        Ok(created)
    }

    /// Refuses a malformed spec, and one that needs more than `capabilities`. Every provider calls
    /// this before it creates anything.
    pub fn validate(&self, capabilities: &Capabilities) -> Result<()> {
        let Resources { cpus, memory, gpu, network, ports } = &self.resources;
        for label in [&self.labels.agent, &self.labels.name].into_iter().flatten() {
            if !Labels::is_valid(label) {
                return Err(Error::invalid(format!("{label:?} is not a safe name: {}", Labels::RULE)));
            }
        }
        if cpus.is_some_and(|cores| !cores.is_finite() || cores <= 0.0) || *memory == Some(0) || ports.contains(&0) {
            return Err(Error::invalid("cpus, memory and ports must be above zero"));
        }
        let needs = [
            (gpu.is_some(), Capability::Gpu, "give a GPU"),
            (cpus.is_some(), Capability::Limits, "limit CPUs"),
            (memory.is_some(), Capability::Limits, "limit memory"),
            (*network != Network::All, Capability::NetworkPolicy, "restrict the network"),
            (!ports.is_empty(), Capability::Ports, "expose ports"),
            (self.snapshot.is_some(), Capability::Snapshot, "start from a snapshot"),
        ];
        match needs.into_iter().find(|(wanted, capability, _)| *wanted && !capabilities.has(*capability)) {
            Some((_, capability, action)) => Err(Error::new(
                ErrorKind::Unsupported,
                format!("this provider cannot {action}; choose one with the `{capability}` capability"),
            )),
            None => Ok(()),
        }
    }
}

impl fmt::Debug for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Spec")
            .field("id", &self.id)
            .field("source", &self.source)
            .field("labels", &self.labels)
            .field("resources", &self.resources)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    async fn create(spec: &Spec) -> Result<()> {
        // Two layers, as with a provider inside an `AnyProvider`.
        spec.create_once(|spec| async move { spec.create_once(|_| tokio::task::yield_now().map(Ok)).await }).await
    }

    #[tokio::test]
    async fn a_spec_and_its_clones_succeed_once_unless_the_id_is_set() {
        let spec = Spec::new(Source::Empty);
        spec.create_once(async |_| Err::<(), _>(Error::other("no room"))).await.unwrap_err();
        let clone = spec.clone().name("other");
        let (first, second) = tokio::join!(create(&spec), create(&clone));
        assert_eq!(first.and(second).unwrap_err().kind(), ErrorKind::InvalidInput);
        create(&spec).await.unwrap_err();

        let again = clone.id(spec.get_id().clone());
        tokio::try_join!(create(&again), create(&again)).unwrap();
    }

    #[test]
    fn gpu_requests_parse() {
        let parse = |text: &str| text.parse::<Gpu>().ok().map(|gpu| (gpu.model, gpu.count.get()));
        assert_eq!(parse("A100"), Some((Some("A100".into()), 1)));
        assert_eq!(parse("H100:2"), Some((Some("H100".into()), 2)));
        assert_eq!(parse("3"), Some((None, 3)));
        for bad in ["", "0", "-1", "1.5", "H100:0", ":2", "a b"] {
            assert_eq!(parse(bad), None, "{bad}");
        }
    }

    #[test]
    fn labels_are_safe_in_paths_and_branches() {
        assert!(Labels::is_valid("sweep-0.1_B"));
        for bad in ["", "a/b", "..", "a..b", "-x", ".x", "x.", "x.lock", "a b", "é"] {
            assert!(!Labels::is_valid(bad), "{bad}");
        }
    }
}
