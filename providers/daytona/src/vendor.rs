//! Rents, finds and returns sandboxes.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use sandfan_cloud::settings::{OnExpiry, check_whole_cpus};
use sandfan_cloud::{Launched, Vendor};
use sandfan_core::{
    Capabilities, Capability, ErrorKind, Result, Snapshots, Spec, WorkspaceId, WorkspaceInfo, WorkspaceStatus,
    async_trait,
};
use sandfan_http::{Pacer, Service};
use sandfan_process::Once;
use tokio::sync::OnceCell;
use tokio::time::Instant;

use crate::api::{self, Described, State};
use crate::create::Earlier;
use crate::key::Key;
use crate::machine::DaytonaMachine;
use crate::{DaytonaConfig, KIND, images};

/// A new sandbox takes two or three seconds to be listed, so one is absent only after this long.
const SEARCH_LAG: Duration = Duration::from_secs(5);
const READS_AT_ONCE: usize = 16;

pub(crate) struct Daytona {
    pub(crate) config: DaytonaConfig,
    api: OnceCell<Service>,
    image: Once<String>,
    key: OnceCell<Key>,
    pub(crate) creates: Pacer,
    pub(crate) earlier: Earlier,
    /// The workspaces whose sandbox will be deleted when its time is up, whatever we would have preferred.
    unpaused: Mutex<HashSet<WorkspaceId>>,
    /// The sandbox of each workspace that we have met, or `None` once we have removed it.
    known: Mutex<HashMap<WorkspaceId, Option<String>>>,
}

impl Daytona {
    pub(crate) fn new(config: DaytonaConfig) -> Self {
        let creates = Pacer::per_second(config.creates_per_second);
        let (api, image, key, earlier, unpaused, known) = Default::default();
        Self { config, api, image, key, creates, earlier, unpaused, known }
    }

    async fn api(&self) -> Result<&Service> {
        self.api.get_or_try_init(async || api::connect(&self.config)).await
    }

    fn known(&self) -> MutexGuard<'_, HashMap<WorkspaceId, Option<String>>> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn key(&self) -> Result<&Key> {
        self.key.get_or_try_init(async || Key::describe(self.api().await?).await).await
    }

    /// Refuses a key that could not see a task through, before anything is created.
    async fn check_key(&self, needs_image: bool) -> Result<()> {
        let (key, image) = (self.key().await?, &self.config.image);
        key.require_sandboxes()?;
        if needs_image && images::needs_import(image) { key.require_import(image) } else { Ok(()) }
    }

    fn unpaused(&self) -> MutexGuard<'_, HashSet<WorkspaceId>> {
        self.unpaused.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn image(&self, spec: &Spec) -> Result<String> {
        match spec.get_snapshot() {
            Some(name) => Ok(name.into()),
            None => self.image.get(async { images::resolve(self.api().await?, &self.config, spec).await }).await,
        }
    }

    /// The sandboxes of a workspace that have not been deleted. There is more than one only across regions.
    async fn look_up(&self, api: &Service, id: &WorkspaceId) -> Result<Vec<Described>> {
        let known = self.known().get(id).cloned();
        if let Some(Some(sandbox)) = &known
            && let Some(found) = api::read(api.get(&["sandboxes", sandbox])).await?
        {
            return Ok(vec![found]);
        }
        let deadline = Instant::now() + if known.is_some() { Duration::ZERO } else { SEARCH_LAG };
        loop {
            let is_last = Instant::now() >= deadline;
            let found = confirm(api, api::search(api, Some(id)).await?).await?;
            if !found.is_empty() || is_last {
                return Ok(found);
            }
            tokio::time::sleep(SEARCH_LAG / 5).await;
        }
    }

    fn machine(&self, api: &Service, id: &WorkspaceId, described: Described) -> DaytonaMachine {
        self.known().insert(id.clone(), Some(described.id.clone()));
        if described.lifecycle_policy.as_ref().is_some_and(|policy| policy.on_timeout.as_deref() == Some("delete")) {
            self.unpaused().insert(id.clone());
        }
        DaytonaMachine::new(api.clone(), described, &self.config)
    }
}

/// A listing only nominates.
async fn confirm(api: &Service, ids: impl IntoIterator<Item = String>) -> Result<Vec<Described>> {
    let reads: Vec<_> = ids.into_iter().map(|id| api::read(api.get(&["sandboxes", &id]))).collect();
    let read: Vec<_> = futures::stream::iter(reads).buffered(READS_AT_ONCE).try_collect().await?;
    Ok(read.into_iter().flatten().collect())
}

#[async_trait]
impl Vendor for Daytona {
    const KIND: &'static str = KIND;
    type Machine = DaytonaMachine;

    async fn account(&self) -> Result<Option<String>> {
        Ok(Some(self.api().await?.account()))
    }

    fn capabilities(&self) -> Capabilities {
        use Capability::{Gpu, Isolation, Limits, NetworkPolicy, Pause, Ports, PreviewUrl, Pty, Snapshot};
        let either = if self.config.on_expiry == Some(OnExpiry::Pause) { Pause } else { Gpu };
        [Isolation, Limits, Pty, Ports, PreviewUrl, NetworkPolicy, Snapshot, either].into()
    }

    fn validate(&self, spec: &Spec) -> Result<()> {
        check_whole_cpus("Daytona", spec)
    }

    fn expiry(&self, spec: &Spec) -> Option<Duration> {
        let terms = self.preferred_terms(spec);
        (!terms.pauses || self.unpaused().contains(spec.get_id())).then_some(terms.lifetime)
    }

    async fn check(&self) -> Result<()> {
        // A key that worked a while ago may have been revoked since.
        let key = Key::describe(self.api().await?).await?;
        self.key.set(key).ok();
        self.check_key(true).await
    }

    async fn prepare(&self, spec: &Spec) -> Result<()> {
        self.check_key(spec.get_snapshot().is_none()).await?;
        self.warn_of_mixed_allow_list(spec);
        self.image(spec).await.map(drop)
    }

    async fn launch(&self, spec: &Spec) -> Result<Launched<DaytonaMachine>> {
        let (api, id) = (self.api().await?, spec.get_id());
        match self.create(api, spec, &self.image(spec).await?).await {
            Ok((created, terms)) => {
                match terms.pauses {
                    true => self.unpaused().remove(id),
                    false => self.unpaused().insert(id.clone()),
                };
                // A repeat has no token. If the sandbox is still on its first boot, it has no work either.
                let is_new =
                    created.access_token.is_some() || ["queued", "pending", "assigned"].contains(&&*created.status);
                let machine = self.machine(api, id, Described { labels: self.tags(spec), ..created });
                Ok(Launched::of(machine, is_new))
            }
            // The key was used with other settings.
            Err(failure) if failure.status() == Some(409) && failure.error.kind() == ErrorKind::Other => {
                self.reach(id).await?.map(Launched::Found).ok_or_else(|| self.explain(failure, spec))
            }
            Err(failure) if failure.in_doubt => Err(sandfan_cloud::may_yet_appear(self.explain(failure, spec), id)),
            Err(failure) => Err(self.explain(failure, spec)),
        }
    }

    async fn reach(&self, id: &WorkspaceId) -> Result<Option<DaytonaMachine>> {
        let api = self.api().await?;
        Ok(self.look_up(api, id).await?.into_iter().next().map(|found| self.machine(api, id, found)))
    }

    async fn list(&self) -> Result<Vec<WorkspaceInfo>> {
        let api = self.api().await?;
        let mut nominated = BTreeSet::from_iter(api::search(api, None).await?);
        nominated.extend(self.known().values().flatten().cloned());
        let info = |sandbox: Described| {
            let status = match sandbox.state() {
                State::Running => WorkspaceStatus::Ready,
                State::Asleep(_) => WorkspaceStatus::Stopped,
                _ => WorkspaceStatus::Incomplete,
            };
            sandbox.labels.info(&self.config.folder, status)
        };
        Ok(confirm(api, nominated).await?.into_iter().filter_map(info).collect())
    }

    /// An accepted delete is done, although the sandbox may linger for minutes.
    async fn remove(&self, id: &WorkspaceId) -> Result<()> {
        let api = self.api().await?;
        for sandbox in self.look_up(api, id).await? {
            api.delete(&["sandboxes", &sandbox.id]).send_if_there().await?;
        }
        self.known().insert(id.clone(), None);
        Ok(())
    }

    fn snapshots(&self) -> Option<&dyn Snapshots> {
        Some(self)
    }
}

#[async_trait]
impl Snapshots for Daytona {
    async fn origin(&self, _: &Spec) -> Result<Option<String>> {
        let origin = format!("{:?}", (&self.config.image, &self.config.folder, &self.config.region));
        Ok(self.key().await?.can_keep_snapshots().then_some(origin))
    }

    async fn list(&self) -> Result<Vec<String>> {
        match self.key().await?.can_list_images() {
            true => images::snapshots(self.api().await?).await,
            false => Ok(Vec::new()),
        }
    }

    async fn remove(&self, name: &str) -> Result<()> {
        images::remove(self.api().await?, name).await
    }
}
