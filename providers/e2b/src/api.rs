//! The control plane's calls, and what they answer.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use jiff::Timestamp;
use sandfan_cloud::settings::seconds;
use sandfan_cloud::{Tags, all_pages};
use sandfan_core::{Cancel, ErrorKind, Result, Secret, WorkspaceId};
use sandfan_http::{Dialect, Failure, Pacer, Refusal, Request, Response, Service, Verdict};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::E2bConfig;
use crate::account::Account;
use crate::size::Size;
use crate::team::Team;

const ROUTE_WORDS: &[&str] = &["v2", "sandboxes", "templates", "snapshots", "connect", "pause"];
const DIALECT: Dialect = Dialect::new("E2B", judge).with_route_words(ROUTE_WORDS);
/// E2B takes about four seconds for each GiB of memory.
const SAVE_TIME: Duration = Duration::from_secs(600);
const WAIT_FOR_ROOM: Duration = Duration::from_secs(3600);

fn judge(refusal: &Refusal) -> Option<Verdict> {
    let says = |text| refusal.message.contains(text);
    Some(match (refusal.status, refusal.field("error_code")) {
        (429, _) if says("maximum number of concurrent") => Verdict::Final(ErrorKind::Quota),
        (_, "sandbox_capacity_unavailable") => Verdict::Final(ErrorKind::Quota),
        (_, "sandbox_create_refused") => Verdict::Final(ErrorKind::Other),
        (_, "idempotency_in_progress" | "idempotency_outcome_unknown") => Verdict::InDoubt,
        (403, _) if says("template") => Verdict::Final(ErrorKind::NotFound),
        (400, _) if ["Timeout cannot be greater", "Max instance length", "envd"].into_iter().any(says) => {
            Verdict::Final(ErrorKind::Unsupported)
        }
        (409, "") if says("filesystem-only") => Verdict::Final(ErrorKind::Other),
        (409, "") if !says("already paused") => Verdict::NotNow,
        _ => return None,
    })
}

/// E2B's name for a refusal, or `""`.
pub(crate) fn error_code(failure: &Failure) -> &str {
    failure.refusal.as_ref().map_or("", |refusal| refusal.field("error_code"))
}

/// A sandbox as any call describes it. Each leaves out some of the fields.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Described {
    #[serde(rename = "sandboxID")]
    pub(crate) id: String,
    #[serde(default)]
    pub(crate) envd_version: String,
    pub(crate) envd_access_token: Option<Secret>,
    pub(crate) domain: Option<String>,
    pub(crate) state: Option<String>,
    pub(crate) started_at: Option<Timestamp>,
    pub(crate) end_at: Option<Timestamp>,
    cpu_count: Option<u64>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u64>,
    #[serde(default)]
    pub(crate) metadata: Tags,
}

impl Described {
    pub(crate) fn is_paused(&self) -> bool {
        self.state.as_deref() == Some("paused")
    }

    pub(crate) fn size(&self) -> Size {
        Size { cpus: self.cpu_count, memory_mb: self.memory_mb }
    }
}

#[derive(Deserialize)]
struct SnapshotInfo {
    #[serde(rename = "snapshotID")]
    id: String,
}

pub(crate) struct Api {
    pub(crate) account: Account,
    pub(crate) service: Service,
    pub(crate) team: Team,
    creates: Pacer,
    /// A self-hosted server may have only the older routes to create and connect.
    lacks_v2: AtomicBool,
}

impl Api {
    pub(crate) fn new(config: &E2bConfig) -> Result<Self> {
        let account = Account::find(config)?;
        let service = Service::new(account.api.clone(), DIALECT);
        let service = service.credential("x-api-key", "", &account.key.value, &account.key.origin)?;
        let creates = Pacer::per_second(config.creates_per_second);
        Ok(Self { account, service, team: Team::default(), creates, lacks_v2: AtomicBool::new(false) })
    }

    pub(crate) async fn check(&self) -> Result<()> {
        self.service.get(&["v2", "sandboxes"]).query("limit", "1").send().await?.json::<Vec<Described>>().map(drop)
    }

    /// Posts to `path` under `/v2`, or without that if the server has no such route.
    async fn post_newest<'a>(
        &'a self,
        path: &[&str],
        finish: impl Fn(Request<'a>, bool) -> Request<'a>,
    ) -> Result<Response, Failure> {
        if !self.lacks_v2.load(Ordering::Relaxed) {
            match finish(self.service.post(&[&["v2"], path].concat()), true).send().await {
                Err(failure) if is_unknown_route(&failure) => self.lacks_v2.store(true, Ordering::Relaxed),
                answer => return answer,
            }
        }
        finish(self.service.post(path), false).send().await
    }

    /// It is not sent again when in doubt, since an older server ignores `key`.
    pub(crate) async fn create<'a>(&'a self, body: &Value, key: &str, cancel: &Cancel) -> Result<Described, Failure> {
        let mut older_body = body.clone();
        older_body["secure"] = true.into();
        if let Some(fields) = older_body.as_object_mut() {
            fields.remove("pausedRetentionSeconds");
        }
        let finish = |request: Request<'a>, is_v2: bool| {
            let request = request.json(if is_v2 { body } else { &older_body });
            request.header("idempotency-key", key).paced(&self.creates).cancel_with(cancel)
        };
        let answer = self.post_newest(&["sandboxes"], finish).await?;
        answer.json().map_err(Failure::in_doubt)
    }

    /// Resumes the sandbox if it is paused, and makes it last for `lifetime` or more, as far as the plan allows.
    pub(crate) async fn connect<'a>(&'a self, id: &str, lifetime: Duration) -> Result<(), Failure> {
        let allowed = || seconds(self.team.allowed(lifetime));
        let mut body = json!({ "timeout": allowed() });
        let started = Instant::now();
        loop {
            let sent = body.clone();
            let connect = |request: Request<'a>, _| request.json(&sent).repeatable();
            let answer = self.post_newest(&["sandboxes", id, "connect"], connect).await;
            match answer.inspect_err(|failure| self.team.learn(failure)) {
                Err(_) if sent["timeout"] != allowed() => body["timeout"] = allowed().into(),
                // It holds work, so it waits for room in the account as a create would.
                Err(failure) if failure.error.kind() == ErrorKind::Quota && started.elapsed() < WAIT_FOR_ROOM => {
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
                // Its saved memory is of no use, but its disk boots.
                Err(failure) if is_unresponsive(&failure) && sent.get("memory").is_none() => {
                    body["memory"] = false.into()
                }
                answer => return answer.map(drop),
            }
        }
    }

    /// Returns the sandbox and how long it has left, with no side effect.
    pub(crate) async fn get(&self, id: &str) -> Result<Option<(Described, Duration)>> {
        let Some(answer) = self.service.get(&["sandboxes", id]).send_if_there().await? else { return Ok(None) };
        let described: Described = answer.json()?;
        let left =
            described.end_at.and_then(|end| SystemTime::try_from(end).ok()?.duration_since(answer.server_time()).ok());
        Ok(Some((described, left.unwrap_or_default())))
    }

    /// The sandboxes of one workspace, or all of ours, the oldest first.
    pub(crate) async fn list(&self, workspace: Option<&WorkspaceId>) -> Result<Vec<Described>> {
        // The server decodes this three times, which changes none of these characters.
        let (key, value) = Tags::filter(workspace);
        let mut listed: Vec<Described> = self.pages(&["v2", "sandboxes"], Some(&format!("{key}={value}"))).await?;
        // A server that ignored the filter must not make us delete what is not ours.
        listed.retain(|sandbox| sandbox.metadata.id().is_some() && sandbox.metadata.get(key) == Some(value));
        listed.sort_by_key(|sandbox| sandbox.started_at);
        Ok(listed)
    }

    async fn pages<T: serde::de::DeserializeOwned>(&self, path: &[&str], metadata: Option<&str>) -> Result<Vec<T>> {
        all_pages(async |token| {
            let page =
                self.service.get(path).query_if("metadata", metadata).query_if("nextToken", token).send().await?;
            Ok((page.json()?, page.header("x-next-token").map(Into::into)))
        })
        .await
    }

    pub(crate) async fn delete(&self, id: &str) -> Result<()> {
        self.service.delete(&["sandboxes", id]).send_if_there().await?;
        Ok(())
    }

    pub(crate) async fn pause(&self, id: &str) -> Result<(), Failure> {
        let pause = self.service.post(&["sandboxes", id, "pause"]).json(&json!({}));
        match pause.repeatable().deadline(Some(SAVE_TIME)).send().await {
            Err(failure) if failure.says("already paused") => Ok(()),
            answer => answer.map(drop),
        }
    }

    /// A repeat adds a build to the snapshot of that name, and makes no second one.
    pub(crate) async fn snapshot(&self, id: &str, name: &str, with_memory: bool) -> Result<String, Failure> {
        let body = json!({ "name": name, "memory": with_memory });
        let save = self.service.post(&["sandboxes", id, "snapshots"]).json(&body).repeatable();
        let saved = save.deadline(Some(SAVE_TIME)).send().await.inspect_err(|failure| self.team.learn(failure))?;
        Ok(saved.json::<SnapshotInfo>()?.id)
    }

    pub(crate) async fn snapshots(&self) -> Result<Vec<String>> {
        Ok(self.pages::<SnapshotInfo>(&["snapshots"], None).await?.into_iter().map(|info| info.id).collect())
    }

    pub(crate) async fn delete_snapshot(&self, id: &str) -> Result<()> {
        self.service.delete(&["templates", id]).send_if_there().await?;
        Ok(())
    }
}

fn is_unknown_route(failure: &Failure) -> bool {
    failure.status() == Some(405)
        || ["method not allowed", "no matching operation"].iter().any(|text| failure.says(text))
}

fn is_unresponsive(failure: &Failure) -> bool {
    error_code(failure) == "sandbox_snapshot_guest_agent_unresponsive"
}

/// Whether a snapshot was refused only because it was to leave memory out.
pub(crate) fn needs_memory(failure: &Failure) -> bool {
    error_code(failure).starts_with("snapshot_filesystem_only_") || failure.says("snapshotted filesystem-only")
}
