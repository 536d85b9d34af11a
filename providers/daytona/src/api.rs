//! The control plane: where it is, how it refuses, and reading sandboxes from it.

use jiff::Timestamp;
use sandfan_cloud::{Tags, all_pages, settings};
use sandfan_core::{Error, ErrorKind, Result, Secret, WorkspaceId};
use sandfan_http::{Address, Dialect, Failure, Refusal, Request, Service, Verdict};
use serde::Deserialize;
use serde_json::json;

use crate::DaytonaConfig;

const ROUTE_WORDS: &[&str] = &[
    "access-token",
    "api-keys",
    "current",
    "files",
    "images",
    "lifecycle-policy",
    "logs",
    "pause",
    "ports",
    "processes",
    "resize",
    "resume",
    "sandboxes",
    "search",
    "signed-preview-urls",
    "start",
    "stdin",
    "toolbox",
    "upload",
];
pub(crate) const DIALECT: Dialect = Dialect::new("Daytona", judge).with_route_words(ROUTE_WORDS);
const CLOUD: &str = "https://api.daytona.com";
/// How long the server may hold a request that waits for a state.
pub(crate) const LONG_POLL_MS: &str = "30000";

fn judge(refusal: &Refusal) -> Option<Verdict> {
    Some(match (refusal.status, refusal.field("code")) {
        (429, _) if refusal.message.contains("failed authentication") => Verdict::Final(ErrorKind::Auth),
        (_, "LIMIT_EXCEEDED" | "PLACEMENT_UNAVAILABLE") => Verdict::Final(ErrorKind::Quota),
        // A verdict of `Quota` would be retryable, so `explain` gives these their kind.
        _ if advice_on_account(refusal).is_some() => Verdict::Final(ErrorKind::Other),
        (_, "REGION_UNAVAILABLE") => Verdict::Final(ErrorKind::Unsupported),
        // Unlike a load balancer's 503, the control plane's own says that nothing was done.
        (503, _) if matches!(refusal.field("source"), "DAYTONA_API" | "DAYTONA_ROUTER") => Verdict::NotNow,
        (_, "SANDBOX_TRANSITION_IN_PROGRESS" | "SANDBOX_WAKING") => Verdict::NotNow,
        (_, "FILE_ACCESS_DENIED" | "PROCESS_START_FAILED") => Verdict::Final(ErrorKind::Other),
        _ => return None,
    })
}

/// What to do about a refusal that lies with the account, and that waiting will not end.
fn advice_on_account(refusal: &Refusal) -> Option<&'static str> {
    match (refusal.status, refusal.field("code")) {
        (402, _) => Some("see the organization's billing and the project's budget in Daytona's dashboard"),
        (_, "FEATURE_NOT_ENABLED" | "ENTITLEMENT_REQUIRED" | "GPU_ACCESS_UNDER_REVIEW") => {
            Some("ask Daytona to enable it for the organization")
        }
        _ => None,
    }
}

/// The error of a call that the account's wallet or features may rule out.
pub(crate) fn explain(failure: Failure) -> Error {
    match failure.refusal.as_deref().and_then(advice_on_account) {
        Some(advice) => settings::account_limit(failure.error.message(), advice),
        None => failure.error,
    }
}

/// The vendor's code for a failure, or `""`.
pub(crate) fn code(failure: &Failure) -> &str {
    failure.refusal.as_ref().map_or("", |refusal| refusal.field("code"))
}

pub(crate) fn is_missing_route(failure: &Failure) -> bool {
    matches!(failure.status(), Some(404 | 501))
}

/// Makes the control plane's service. It does no I/O.
pub(crate) fn connect(config: &DaytonaConfig) -> Result<Service> {
    let address = match settings::find("api_url", config.api_url.as_deref(), &["DAYTONA_V2_API_URL"]) {
        Some(found) => Address::parse(found.value.expose(), &found.origin)?,
        None => refuse_self_hosted().and_then(|()| Address::parse(CLOUD, "the default URL"))?,
    };
    let key = settings::find("api_key", config.api_key.as_ref().map(Secret::expose), &["DAYTONA_API_KEY"]);
    let missing = "there is no Daytona key: set DAYTONA_API_KEY (sandfan does not use DAYTONA_JWT_TOKEN)";
    let key = key.ok_or_else(|| Error::new(ErrorKind::Auth, missing))?;
    Service::new(address, DIALECT).credential("authorization", "Bearer ", &key.value, &key.origin)
}

/// The key of a self-hosted install must not go to the public cloud.
fn refuse_self_hosted() -> Result<()> {
    let is_daytonas = |address: Address| ["app.daytona.io", "api.daytona.com"].contains(&address.host());
    for name in ["DAYTONA_API_URL", "DAYTONA_SERVER_URL", "DAYTONA_V0_API_URL"] {
        let Some(url) = settings::find("", None, &[name]) else { continue };
        if !Address::parse(url.value.expose(), name).is_ok_and(is_daytonas) {
            let message = format!(
                "{name} points at a self-hosted (v0) Daytona, which is not supported, so your key was sent nowhere; \
                 to use Daytona's cloud, unset it or set DAYTONA_V2_API_URL"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
    }
    Ok(())
}

/// A sandbox as any call describes it.
#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Described {
    pub(crate) id: String,
    pub(crate) status: String,
    pub(crate) error: Option<String>,
    pub(crate) toolbox_proxy_url: Option<String>,
    pub(crate) access_token: Option<Secret>,
    pub(crate) access_token_expires_at: Option<Timestamp>,
    pub(crate) lifecycle_policy: Option<Lifecycle>,
    #[serde(default)]
    pub(crate) labels: Tags,
}

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Lifecycle {
    pub(crate) timeout_at: Option<Timestamp>,
    pub(crate) on_timeout: Option<String>,
}

/// Daytona's many statuses, by what we do about them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum State {
    Running,
    /// On its way to another state, or in one that we do not know.
    Changing,
    /// It has its disk, and this call wakes it.
    Asleep(&'static str),
    Broken,
    Gone,
}

impl Described {
    pub(crate) fn state(&self) -> State {
        match self.status.as_str() {
            "running" => State::Running,
            "paused" => State::Asleep("resume"),
            "stopped" => State::Asleep("start"),
            "failed" | "lost" => State::Broken,
            "deleting" | "deleted" => State::Gone,
            _ => State::Changing,
        }
    }
}

/// Reads a sandbox by id, which never lags. `None` if it has gone, or its delete was accepted.
pub(crate) async fn read(request: Request<'_>) -> Result<Option<Described>> {
    let described = request.send_if_there().await?.map(|answer| answer.json::<Described>()).transpose()?;
    Ok(described.filter(|described| described.state() != State::Gone))
}

/// The ids that a listing has for one workspace, or for all of ours. It can miss new sandboxes and hold deleted ones.
pub(crate) async fn search(api: &Service, workspace: Option<&WorkspaceId>) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    struct Page {
        sandboxes: Vec<Described>,
        next_cursor: Option<String>,
    }

    let (key, value) = Tags::filter(workspace);
    let pages = async |path: &[&str], labels: Option<String>| {
        all_pages(async |cursor| {
            let page = api.get(path).query_if("labels", labels.as_ref()).query_if("cursor", cursor).send().await;
            let page: Page = match page {
                Err(failure) if is_missing_route(&failure) => {
                    return Err(Error::new(ErrorKind::Unsupported, failure.error.message()));
                }
                page => page?.json()?,
            };
            Ok((page.sandboxes, page.next_cursor))
        })
        .await
    };
    let listed = match pages(&["sandboxes", "search"], Some(json!({ key: value }).to_string())).await {
        Err(error) if error.kind() == ErrorKind::Unsupported => pages(&["sandboxes"], None).await?,
        listed => listed?,
    };
    Ok(listed.into_iter().filter(|sandbox| sandbox.labels.get(key) == Some(value)).map(|sandbox| sandbox.id).collect())
}
