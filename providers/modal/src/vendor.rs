//! Rents, finds and returns sandboxes.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures::future::try_join_all;
use sandfan_cloud::{Launched, Tags, Vendor, all_pages, lost};
use sandfan_core::{
    Capabilities, Capability, Error, ErrorKind, Network, Progress, Result, Snapshots, Source, Spec, WorkspaceId,
    WorkspaceInfo, WorkspaceStatus, async_trait,
};
use sandfan_http::Pacer;
use sandfan_process::Once;
use tokio::sync::OnceCell;
use tonic::Code;

use crate::control::Control;
use crate::definition::{self, Shared};
use crate::machine::{FOLDER, ModalMachine, UNTIL_TAG};
use crate::parking::{self, PARK_TAG, Shelf, Shelves};
use crate::wire::*;
use crate::{KIND, ModalConfig, images, rpc};

/// The longest value that Modal's SDK allows in an app's tags.
const MAX_TAG: usize = 63;
/// How often to ask, a second apart, for the name of a sandbox that has just parked.
const MAX_ASKS: u32 = 60;

pub(crate) struct Modal {
    config: Arc<ModalConfig>,
    control: OnceCell<Arc<Control>>,
    shared: Once<Shared>,
    image: Once<String>,
    creates: Pacer,
    /// The sandbox of each workspace that we made.
    made: Mutex<HashMap<WorkspaceId, String>>,
}

/// A sandbox that has not ended.
struct Live {
    id: String,
    tags: Tags,
    is_starting: bool,
}

fn tag((name, value): (&str, &str)) -> SandboxTag {
    SandboxTag { tag_name: name.into(), tag_value: value.into() }
}

impl Modal {
    pub(crate) fn new(config: ModalConfig) -> Self {
        let (creates, (control, shared, image, made)) =
            (Pacer::per_second(config.creates_per_second), Default::default());
        Self { config: config.into(), control, shared, image, creates, made }
    }

    async fn control(&self) -> Result<&Arc<Control>> {
        self.control.get_or_try_init(async || Control::connect(&self.config).await.map(Arc::new)).await
    }

    fn made(&self) -> MutexGuard<'_, HashMap<WorkspaceId, String>> {
        self.made.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn app(&self, control: &Control, creation: ObjectCreationType) -> AppGetOrCreateRequest {
        AppGetOrCreateRequest {
            app_name: self.config.app.clone(),
            environment_name: control.environment(),
            object_creation_type: creation.into(),
        }
    }

    /// The ids of the secrets and volumes, which must exist already.
    async fn shared(&self) -> Result<Shared> {
        let resolve = async {
            let control = self.control().await?;
            let secrets = try_join_all(self.config.secrets.iter().map(|name| secret(control, name)));
            let volumes = try_join_all(self.config.volumes.iter().map(|(path, name)| volume(control, path, name)));
            let (secret_ids, volume_mounts) = tokio::try_join!(secrets, volumes)?;
            let app_id = control.call(self.app(control, ObjectCreationType::CreateIfMissing)).await?.app_id;
            Ok(Shared { app_id, secret_ids, volume_mounts })
        };
        self.shared.get(resolve).await
    }

    async fn image(&self, spec: &Spec) -> Result<String> {
        let control = self.control().await?;
        let build = async {
            let registry_secret =
                try_join_all(self.config.registry_secret.iter().map(|name| secret(control, name))).await?.pop();
            images::build(control, &self.config, &self.shared().await?.app_id, registry_secret, spec).await
        };
        match spec.get_snapshot() {
            Some(name) => images::of_snapshot(control, name).await,
            None => self.image.get(build).await,
        }
    }

    async fn live(&self, control: &Control, entry: SandboxEntry) -> Result<Option<Live>> {
        let Some(SandboxInfo { id, task_info, mut tags, status }) = entry.sandbox else { return Ok(None) };
        let (state, result) = (status.unwrap_or_default().state(), task_info.and_then(|task| task.result));
        if matches!(state, State::Terminating | State::Terminated)
            || result.is_some_and(|result| result.status != 0)
            || control.ended().contains(&id)
        {
            return Ok(None);
        }
        if tags.is_empty() {
            tags =
                control.call_if_there(SandboxTagsGetRequest { sandbox_id: id.clone() }).await?.unwrap_or_default().tags;
        }
        let tags = Tags::from(Some(BTreeMap::from_iter(tags.into_iter().map(|tag| (tag.tag_name, tag.tag_value)))));
        Ok(Some(Live { id, tags, is_starting: matches!(state, State::Created | State::Scheduled | State::Starting) }))
    }

    /// A sandbox has its workspace's id as its name, which Modal keeps unique within the app.
    async fn look_up(&self, control: &Control, id: &WorkspaceId) -> Result<Option<Live>> {
        let request = SandboxGetByNameRequest {
            name: id.to_string(),
            app_name: self.config.app.clone(),
            environment_name: control.environment(),
        };
        let entry = match control.call_if_there(request).await?.and_then(|reply| reply.sandbox) {
            Some(entry) => entry,
            None => SandboxEntry { sandbox: self.look_up_the_old_way(control, id).await? },
        };
        Ok(self.live(control, entry).await?.filter(|live| live.tags.id().as_ref() == Some(id)))
    }

    /// Modal's own SDK does not count on the newer call to find a V1 sandbox. The older one gives only its id.
    async fn look_up_the_old_way(&self, control: &Control, id: &WorkspaceId) -> Result<Option<SandboxInfo>> {
        let request = SandboxGetFromNameRequest {
            sandbox_name: id.to_string(),
            environment_name: control.environment(),
            app_name: self.config.app.clone(),
        };
        let Some(SandboxGetFromNameResponse { sandbox_id }) = control.call_if_there(request).await? else {
            return Ok(None);
        };
        let reply = control.call_if_there(SandboxGetStatusRequest { sandbox_id: sandbox_id.clone() }).await?;
        Ok(reply.map(|reply| SandboxInfo { id: sandbox_id, status: reply.status, ..Default::default() }))
    }

    /// With a volume, the sandbox parks there.
    async fn rent(&self, spec: &Spec, volume_id: Option<String>) -> Result<Launched<ModalMachine>> {
        let (control, id, shared) = (self.control().await?, spec.get_id(), self.shared().await?);
        let mut definition = definition::define(&self.config, &shared, self.image(spec).await?, spec);
        let until = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
            + u64::from(definition.timeout_secs);
        let mut tags = Tags::new(spec).with(UNTIL_TAG, &until.to_string());
        if let Some(volume_id) = volume_id {
            parking::equip(&mut definition, &self.config, volume_id, until);
            tags = tags.with(PARK_TAG, &parking::pause(&self.config).to_string());
        }
        let tags = self.config.tags.iter().fold(tags, |tags, (key, value)| tags.with(key, value));
        let sent = tags.iter().filter(|(_, value)| value.len() <= MAX_TAG).map(tag).collect();
        let request = SandboxCreateRequest { app_id: shared.app_id, definition: Some(definition), tags: sent };
        let live = match control.try_paced(request, Some(&self.creates), spec.get_cancel()).await {
            Ok(created) => Live { id: created.sandbox_id, tags, is_starting: true },
            Err(status) if status.code() == Code::AlreadyExists => {
                let stopping = || Error::new(ErrorKind::Quota, "an earlier sandbox of this name is still stopping");
                self.look_up(control, id).await?.ok_or_else(stopping)?
            }
            Err(status) if rpc::is_in_doubt(&status) => {
                let in_doubt = || sandfan_cloud::may_yet_appear(control.explain(&status), id);
                self.look_up(control, id).await.ok().flatten().ok_or_else(in_doubt)?
            }
            Err(status) => return Err(control.explain(&status)),
        };
        self.made().insert(id.clone(), live.id.clone());
        let is_new = live.is_starting;
        Ok(Launched::of(self.machine(control, live), is_new))
    }

    /// Rents a sandbox for the files on a volume.
    async fn take_up(&self, spec: &Spec, volume_id: String, shelf: Shelf) -> Result<ModalMachine> {
        let (Launched::New(machine) | Launched::Found(machine)) = self.rent(spec, Some(volume_id)).await?;
        if shelf == Shelf::Interrupted {
            let news = "Modal pre-empted the sandbox or shut it down, which ended its commands; its files were kept";
            spec.report(Progress::Warning(news.into()));
        }
        spec.report(Progress::Step("waiting for a machine to take up its files".into()));
        Ok(machine)
    }

    /// Whether the spec's id surely has neither a sandbox nor parked files.
    async fn is_unknown(&self, spec: &Spec) -> bool {
        let Ok(control) = self.control().await else { return false };
        matches!(self.look_up(control, spec.get_id()).await, Ok(None))
            && matches!(Shelves::new(control, &self.config).of_workspace(spec.get_id()).await, Ok(Shelf::Empty))
    }

    fn machine(&self, control: &Arc<Control>, live: Live) -> ModalMachine {
        ModalMachine::new(control.clone(), self.config.clone(), live.id, &live.tags)
    }
}

fn missing(what: &str, name: &str) -> Error {
    Error::new(ErrorKind::NotFound, format!("Modal has no {what} `{name}`: make it with `modal {what} create {name}`"))
}

async fn secret(control: &Control, name: &str) -> Result<String> {
    let request = SecretGetOrCreateRequest { deployment_name: name.into(), environment_name: control.environment() };
    Ok(control.call_if_there(request).await?.ok_or_else(|| missing("secret", name))?.secret_id)
}

async fn volume(control: &Control, path: &str, name: &str) -> Result<VolumeMount> {
    let (deployment_name, environment_name) = (name.into(), control.environment());
    let request = VolumeGetOrCreateRequest { deployment_name, environment_name, ..Default::default() };
    let volume_id = control.call_if_there(request).await?.ok_or_else(|| missing("volume", name))?.volume_id;
    Ok(VolumeMount { volume_id, mount_path: path.into(), allow_background_commits: true })
}

#[async_trait]
impl Vendor for Modal {
    const KIND: &'static str = KIND;
    type Machine = ModalMachine;

    async fn account(&self) -> Result<Option<String>> {
        let account = &self.control().await?.account;
        let parts =
            (account.servers[0].origin(), account.token_id.value.expose(), &account.environment, &self.config.app);
        Ok(Some(sandfan_core::digest(format!("{parts:?}"), 4)))
    }

    fn has_secrets(&self) -> bool {
        !self.config.secrets.is_empty()
    }

    /// Modal has no call that resizes a terminal.
    fn capabilities(&self) -> Capabilities {
        use Capability::{Gpu, Isolation, Limits, NetworkPolicy, Ports, PreviewUrl, Snapshot};
        [Isolation, Limits, Gpu, Ports, PreviewUrl, NetworkPolicy, Snapshot].into()
    }

    fn validate(&self, spec: &Spec) -> Result<()> {
        definition::validate(&self.config, spec)
    }

    fn expiry(&self, spec: &Spec) -> Option<Duration> {
        spec.get_collect_within().is_none().then(|| definition::lifetime(&self.config, spec))
    }

    async fn check(&self) -> Result<()> {
        let control = self.control().await?;
        if self.config.secrets.is_empty() && self.config.volumes.is_empty() {
            return control.call(AuthTokenGetRequest {}).await.map(drop);
        }
        // So that a missing one is named before any task starts. The app that this makes costs nothing.
        self.shared().await.map(drop)
    }

    async fn prepare(&self, spec: &Spec) -> Result<()> {
        self.shared().await?;
        self.image(spec).await.map(drop)
    }

    async fn launch(&self, spec: &Spec) -> Result<Launched<ModalMachine>> {
        if spec.get_collect_within().is_none() {
            return self.rent(spec, None).await;
        }
        let shelves = Shelves::new(self.control().await?, &self.config);
        let volume_id = shelves.make(spec.get_id()).await?;
        let rent = async {
            match shelves.of_volume(volume_id.clone()).await? {
                Shelf::Empty => self.rent(spec, Some(volume_id)).await.map(Some),
                Shelf::Parked | Shelf::Interrupted => Ok(None),
            }
        };
        match rent.await {
            Ok(Some(launched)) => Ok(launched),
            Ok(None) => self.reopen(spec).await?.map(Launched::Found).ok_or_else(lost),
            Err(error) => {
                // A create that is in doubt may yet need its volume.
                if !matches!(error.kind(), ErrorKind::Transport | ErrorKind::Timeout) && self.is_unknown(spec).await {
                    shelves.remove(spec.get_id()).await.ok();
                }
                Err(error)
            }
        }
    }

    /// With nothing to say what a parked workspace was allowed, it gets no network.
    async fn reach(&self, id: &WorkspaceId) -> Result<Option<ModalMachine>> {
        self.reopen(&Spec::new(Source::Empty).id(id.clone()).network(Network::None)).await
    }

    async fn reopen(&self, spec: &Spec) -> Result<Option<ModalMachine>> {
        let (control, id) = (self.control().await?, spec.get_id());
        let (shelves, mut asks) = (Shelves::new(control, &self.config), 0);
        loop {
            let machine = match self.look_up(control, id).await? {
                Some(live) if !live.is_starting => Ok(self.machine(control, live)),
                _ => match shelves.of_workspace(id).await? {
                    Shelf::Empty => return Ok(None),
                    shelf => self.take_up(spec, shelves.make(id).await?, shelf).await,
                },
            };

            let woken = spec.get_cancel().unless(async { machine.clone()?.wake().await }).await;
            match woken {
                Err(error) if asks < MAX_ASKS && (error.kind().is_gone() || error.is_account_full()) => {
                    asks += if error.kind().is_gone() { MAX_ASKS / 3 } else { 1 };
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
                woken => return woken.and(machine).map(Some),
            }
        }
    }

    async fn list(&self) -> Result<Vec<WorkspaceInfo>> {
        let control = self.control().await?;
        let Some(app) = control.call_if_there(self.app(control, ObjectCreationType::Unspecified)).await? else {
            return Ok(Vec::new());
        };
        let entries = all_pages(async |token: Option<String>| {
            let (app_id, tags) = (app.app_id.clone(), vec![tag(Tags::filter(None))]);
            let page =
                control.call(SandboxListPageRequest { app_id, tags, page_token: token.unwrap_or_default() }).await?;
            Ok((page.sandboxes, Some(page.next_page_token)))
        });
        let live = try_join_all(entries.await?.into_iter().map(|entry| self.live(control, entry))).await?;
        let status = |live: &Live| if live.is_starting { WorkspaceStatus::Incomplete } else { WorkspaceStatus::Ready };
        let mut listing = Vec::from_iter(live.iter().flatten().filter_map(|live| live.tags.info(FOLDER, status(live))));
        let mut parked = Shelves::new(control, &self.config).list().await?;
        parked.retain(|id| listing.iter().all(|info| info.id != *id));
        let describe = |id| Tags::new(&Spec::new(Source::Empty).id(id)).info(FOLDER, WorkspaceStatus::Stopped);
        listing.extend(parked.into_iter().filter_map(describe));
        Ok(listing)
    }

    async fn remove(&self, id: &WorkspaceId) -> Result<()> {
        let (control, known) = (self.control().await?, self.made().get(id).cloned());
        // Another process may have reopened it in a new sandbox, and ours may be too new to be found by name.
        let named = self.look_up(control, id).await?.map(|live| live.id);
        for sandbox_id in std::collections::BTreeSet::from_iter(known.into_iter().chain(named)) {
            control.call_if_there(SandboxTerminateRequest { sandbox_id: sandbox_id.clone() }).await?;
            control.ended().insert(sandbox_id);
        }
        self.made().remove(id);
        Shelves::new(control, &self.config).remove(id).await
    }

    fn snapshots(&self) -> Option<&dyn Snapshots> {
        Some(self)
    }
}

#[async_trait]
impl Snapshots for Modal {
    /// Secrets are in the environment of every command, which may write them to the disk.
    async fn origin(&self, _: &Spec) -> Result<Option<String>> {
        Ok(self
            .config
            .secrets
            .is_empty()
            .then(|| format!("{:?}", (&self.config.image, &self.config.setup, &self.config.volumes))))
    }

    async fn list(&self) -> Result<Vec<String>> {
        images::snapshots(self.control().await?).await
    }

    async fn remove(&self, name: &str) -> Result<()> {
        images::remove_snapshot(self.control().await?, name).await
    }
}
