//! Making, reading and deleting sprites.

use std::time::Duration;

use sandfan_cloud::{all_pages, settings};
use sandfan_core::{Error, ErrorKind, Result, Secret, Spec};
use sandfan_http::{Address, Dialect, Pacer, Refusal, Service, Verdict};
use serde::Deserialize;
use serde_json::Value;

use crate::SpritesConfig;

const ROUTE_WORDS: &[&str] = &[
    "v1",
    "sprites",
    "exec",
    "kill",
    "fs",
    "read",
    "write",
    "checkpoint",
    "checkpoints",
    "restore",
    "policy",
    "network",
    "proxy",
];
const DIALECT: Dialect = Dialect::new("Sprites", judge).with_route_words(ROUTE_WORDS);
const CLOUD: &str = "https://api.sprites.dev";
const CREATE_TIME: Duration = Duration::from_secs(130);
/// A get can miss a sprite that was just made.
const CREATE_TRIES: u32 = 8;

/// The statuses of the limit errors are not known, so their words decide.
fn judge(refusal: &Refusal) -> Option<Verdict> {
    let says = |text| refusal.field("error").contains(text) || refusal.message.contains(text);
    if says("concurrent_sprite_limit_exceeded") || says("max sprites per org exceeded") {
        return Some(Verdict::Final(ErrorKind::Quota));
    }
    says("sprite_creation_rate_limited").then_some(Verdict::NotNow)
}

/// A sprite. A listing may give its name alone.
#[derive(Deserialize)]
pub(crate) struct Described {
    pub(crate) name: String,
    pub(crate) url: Option<String>,
    pub(crate) labels: Option<Vec<String>>,
}

pub(crate) struct Api {
    /// At `/v1/sprites`.
    pub(crate) service: Service,
    creates: Pacer,
}

impl Api {
    pub(crate) fn new(config: &SpritesConfig) -> Result<Self> {
        let address = match settings::find("api_url", config.api_url.as_deref(), &["SPRITES_API_URL"]) {
            Some(found) => Address::parse(found.value.expose(), &found.origin)?,
            None => Address::parse(CLOUD, "the default URL")?,
        };
        let token =
            settings::find("token", config.token.as_ref().map(Secret::expose), &["SPRITES_TOKEN", "SPRITE_TOKEN"]);
        let token = token.ok_or_else(|| Error::new(ErrorKind::Auth, "there is no Sprites token: set SPRITES_TOKEN"))?;
        let service = Service::new(address.join(&["v1", "sprites"]), DIALECT);
        let service = service.credential("authorization", "Bearer ", &token.value, &token.origin)?;
        Ok(Self { service, creates: Pacer::per_second(config.creates_per_second) })
    }

    pub(crate) async fn check(&self) -> Result<()> {
        Ok(self.service.get(&[]).query("max_results", "1").send().await.map(drop)?)
    }

    pub(crate) async fn get(&self, name: &str) -> Result<Option<Described>> {
        self.service.get(&[name]).send_if_there().await?.map(|answer| answer.json()).transpose()
    }

    /// Returns the sprite that `body` names, and whether it is certain that this call made it.
    /// Names are unique, so a repeat makes no second one.
    pub(crate) async fn create(&self, name: &str, body: &Value, spec: &Spec) -> Result<(Described, bool)> {
        let mut tries = 0u32;
        loop {
            tries += 1;
            let create = self.service.post(&[]).json(body).deadline(Some(CREATE_TIME)).paced(&self.creates);
            // After a try that is in doubt, cancelling could leave a sprite that nobody knows of.
            let create = if tries == 1 { create.cancel_with(spec.get_cancel()) } else { create };
            let failure = match create.send().await {
                Ok(answer) => return Ok((answer.json()?, true)),
                Err(failure) => failure,
            };
            let is_in_doubt = failure.in_doubt;
            let warn = |error| if is_in_doubt { sandfan_cloud::may_yet_appear(error, spec.get_id()) } else { error };
            // A taken name gets either of these, and a full account may be refused first.
            let may_exist = failure.in_doubt || matches!(failure.status(), Some(400 | 409));
            if may_exist || failure.error.kind() == ErrorKind::Quota {
                tokio::time::sleep(Duration::from_millis(50) * (tries - 1).pow(2)).await;
                if let Some(found) = self.get(name).await.map_err(warn)? {
                    return Ok((found, false));
                }
            }
            let is_only_invalid = tries == 1 && failure.status() == Some(400);
            if !may_exist || is_only_invalid || tries == CREATE_TRIES {
                return Err(warn(failure.error));
            }
        }
    }

    pub(crate) async fn list(&self, prefix: &str) -> Result<Vec<Described>> {
        #[derive(Deserialize)]
        struct Page {
            sprites: Option<Vec<Described>>,
            has_more: Option<bool>,
            next_continuation_token: Option<String>,
        }

        all_pages(async |token| {
            let list = self.service.get(&[]).query("prefix", prefix).query("max_results", "50");
            let page: Page = list.query_if("continuation_token", token).send().await?.json()?;
            let next = if page.has_more == Some(false) { None } else { page.next_continuation_token };
            Ok((page.sprites.unwrap_or_default(), next))
        })
        .await
    }

    pub(crate) async fn delete(&self, name: &str) -> Result<()> {
        Ok(self.service.delete(&[name]).send_if_there().await.map(drop)?)
    }
}
