//! A sprite for each workspace, or folders on one that is kept.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use sandfan_cloud::{Launched, Machine, Vendor};
use sandfan_core::{
    Capabilities, Capability, Labels, Network, Result, Spec, WorkspaceId, WorkspaceInfo, WorkspaceStatus, async_trait,
};
use sandfan_process::{Folders, Layout, Shell};
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use crate::api::{Api, Described};
use crate::machine::SpriteMachine;
use crate::{KIND, SpritesConfig};

const ROOT: &str = "/home/sprite/sandfan";
/// Labels are plain words, so these are their prefixes.
const AGENT: &str = "agent-";
const NAME: &str = "name-";
const READS_AT_ONCE: usize = 16;

pub(crate) struct Sprites {
    config: SpritesConfig,
    api: OnceCell<Arc<Api>>,
    folders: OnceCell<Folders>,
}

fn layout(folder: &str) -> Layout {
    Layout::new(format!("{folder}/work"), format!("{folder}/state"))
}

impl Sprites {
    pub(crate) fn new(config: SpritesConfig) -> Self {
        Self { config, api: OnceCell::new(), folders: OnceCell::new() }
    }

    async fn api(&self) -> Result<&Arc<Api>> {
        self.api.get_or_try_init(async || Api::new(&self.config).map(Arc::new)).await
    }

    fn own_name(&self, id: &WorkspaceId) -> String {
        format!("{}{id}", self.config.prefix)
    }

    fn machine(&self, api: &Arc<Api>, id: &WorkspaceId, found: Described, rules: Option<Value>) -> SpriteMachine {
        let (name, layout) = match &self.config.sprite {
            Some(kept) if found.name == *kept => (kept.clone(), layout(&format!("{ROOT}/{id}"))),
            _ => (self.own_name(id), layout(ROOT)),
        };
        SpriteMachine::new(api.clone(), name, layout, found.url.filter(|_| self.config.public_url), rules)
    }

    /// The folders on the kept sprite, which must exist.
    async fn folders(&self, api: &Arc<Api>, kept: &str) -> &Folders {
        let machine = || SpriteMachine::new(api.clone(), kept.into(), layout(ROOT), None, None);
        self.folders.get_or_init(async || Folders::new(KIND, Shell::new(machine()), ROOT)).await
    }

    /// An empty list of rules would mean no policy at all.
    fn rules(&self, network: Network) -> Option<Value> {
        let rule = |entry: &String| match entry.as_str() {
            "defaults" => json!({ "include": entry }),
            _ => json!({ "domain": entry, "action": "allow" }),
        };
        let allowed = if network == Network::All { &self.config.allow[..] } else { &[] };
        let rules = allowed.iter().map(rule).chain([json!({ "domain": "*", "action": "deny" })]);
        (network != Network::All || !allowed.is_empty()).then(|| rules.collect())
    }

    async fn info(&self, api: &Api, listed: Described) -> Result<Option<WorkspaceInfo>> {
        let Some(id) = listed.name.strip_prefix(&self.config.prefix).and_then(|id| id.parse().ok()) else {
            return Ok(None);
        };
        let labels = match listed.labels {
            Some(labels) => labels,
            None => match api.get(&listed.name).await? {
                Some(sprite) => sprite.labels.unwrap_or_default(),
                None => return Ok(None),
            },
        };
        let label =
            |prefix| labels.iter().find_map(|label| label.strip_prefix(prefix)).filter(|text| Labels::is_valid(text));
        let labels = Labels::new(label(AGENT).map(Into::into), label(NAME).map(Into::into));
        // A sprite that sleeps wakes by itself.
        Ok(Some(WorkspaceInfo::new(id, labels, layout(ROOT).work().into(), WorkspaceStatus::Ready)))
    }
}

#[async_trait]
impl Vendor for Sprites {
    const KIND: &'static str = KIND;
    type Machine = SpriteMachine;

    /// On a kept sprite, a policy or a restore would also hit every other workspace.
    fn capabilities(&self) -> Capabilities {
        use Capability::{Checkpoint, Isolation, NetworkPolicy, Persistent, Ports, Pty};
        match self.config.sprite {
            Some(_) => [Pty, Ports, Persistent].into(),
            None => [Isolation, Pty, Ports, NetworkPolicy, Persistent, Checkpoint].into(),
        }
    }

    async fn account(&self) -> Result<Option<String>> {
        let parts = (self.api().await?.service.account(), &self.config.prefix, &self.config.sprite);
        Ok(Some(sandfan_core::digest(format!("{parts:?}"), 4)))
    }

    async fn check(&self) -> Result<()> {
        self.api().await?.check().await
    }

    async fn launch(&self, spec: &Spec) -> Result<Launched<SpriteMachine>> {
        let (api, id) = (self.api().await?, spec.get_id());
        let name = self.config.sprite.clone().unwrap_or_else(|| self.own_name(id));
        if self.config.sprite.is_some() {
            let sprite = match api.get(&name).await? {
                Some(sprite) => sprite,
                None => api.create(&name, &json!({ "name": name }), spec).await?.0,
            };
            let machine = self.machine(api, id, sprite, None);
            machine.wake().await?;
            // The folder is marked at once, so that a later claim never clears it. The fleet has a mark of its own.
            let folders = self.folders(api, &name).await;
            let is_new = folders.claim(spec).await?;
            if is_new && let Err(error) = folders.mark_ready(id).await {
                return folders.remove(id).await.and(Err(error));
            }
            return Ok(Launched::of(machine, is_new));
        }
        let Labels { agent, name: title, .. } = spec.get_labels();
        let labels = [(AGENT, agent), (NAME, title)].map(|(prefix, text)| Some(format!("{prefix}{}", text.as_ref()?)));
        let body = json!({
            "name": name,
            "labels": labels.into_iter().flatten().chain(["sandfan".into()]).collect::<Vec<_>>(),
            "url_settings": { "auth": if self.config.public_url { "public" } else { "sprite" } },
        });
        let (sprite, is_new) = api.create(&name, &body, spec).await?;
        Ok(Launched::of(self.machine(api, id, sprite, self.rules(spec.get_resources().network)), is_new))
    }

    /// Sprites of their own, from before `sprite` was set, stay within reach.
    async fn reach(&self, id: &WorkspaceId) -> Result<Option<SpriteMachine>> {
        let api = self.api().await?;
        let found = match (api.get(&self.own_name(id)).await?, &self.config.sprite) {
            (None, Some(kept)) => api.get(kept).await?,
            (found, _) => found,
        };
        Ok(found.map(|sprite| self.machine(api, id, sprite, None)))
    }

    async fn list(&self) -> Result<Vec<WorkspaceInfo>> {
        let api = self.api().await?;
        let listed = api.list(&format!("{}ws-", self.config.prefix)).await?;
        let infos: Vec<_> = listed.into_iter().map(|listed| self.info(api, listed)).collect();
        let infos: Vec<_> = futures::stream::iter(infos).buffered(READS_AT_ONCE).try_collect().await?;
        let folders = match &self.config.sprite {
            Some(kept) if api.get(kept).await?.is_some() => self.folders(api, kept).await.list().await?,
            _ => Vec::new(),
        };
        Ok(infos.into_iter().flatten().chain(folders).collect())
    }

    async fn remove(&self, id: &WorkspaceId) -> Result<()> {
        let api = self.api().await?;
        api.delete(&self.own_name(id)).await?;
        match &self.config.sprite {
            Some(kept) if api.get(kept).await?.is_some() => self.folders(api, kept).await.remove(id).await,
            _ => Ok(()),
        }
    }
}
