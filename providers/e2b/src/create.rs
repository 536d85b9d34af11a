//! Asks for a sandbox, and asks again for less where the team may not have it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use sandfan_cloud::Tags;
use sandfan_cloud::settings::{SHORTEN, account_limit, seconds};
use sandfan_core::{Error, ErrorKind, Network, Progress, Result, Spec, format_duration, random_token};
use sandfan_http::Failure;
use serde_json::{Value, json};

use crate::OnExpiry;
use crate::api::{Api, Described, error_code};
use crate::machine::PUBLIC_TAG;
use crate::size::Size;
use crate::team::is_too_long;
use crate::vendor::E2b;

const BASE_TEMPLATE: &str = "base";
/// E2B's template for Claude Code has the name that we give that agent.
const CLAUDE: &str = "claude";
const PAUSED_RETENTION: Duration = Duration::from_secs(7 * 24 * 3600);
/// How often a create whose answer was lost is looked for and sent again. The pauses add up to
/// more than the 70 s for which the server may still be at work on it.
const CREATE_TRIES: u32 = 9;
const FIRST_PAUSE: Duration = Duration::from_millis(200);

/// What earlier creates have found out, or said.
#[derive(Default)]
pub(crate) struct Earlier {
    /// A self-hosted server has none of E2B's templates for agents.
    lacks_claude: AtomicBool,
    has_told_of_pauses: AtomicBool,
}

impl E2b {
    pub(crate) fn lifetime(&self, spec: &Spec) -> Duration {
        spec.get_lifetime().unwrap_or(self.config.lifetime)
    }

    /// The configured template, or else the best for the workspace's agent.
    pub(crate) fn preferred_template(&self, spec: &Spec) -> &str {
        let is_for_claude = spec.get_labels().agent.as_deref() == Some(CLAUDE);
        self.config.chosen_template().unwrap_or(if is_for_claude { CLAUDE } else { BASE_TEMPLATE })
    }

    fn template<'a>(&'a self, spec: &'a Spec) -> &'a str {
        match spec.get_snapshot() {
            Some(snapshot) => snapshot,
            None if self.earlier.lacks_claude.load(Ordering::Relaxed) => BASE_TEMPLATE,
            None => self.preferred_template(spec),
        }
    }

    pub(crate) fn tags(&self, spec: &Spec) -> Tags {
        let tags = Tags::new(spec).in_folder(&self.config.folder);
        if spec.get_resources().ports.is_empty() { tags } else { tags.with(PUBLIC_TAG, "1") }
    }

    /// How long the sandbox runs at first. Only one that is then paused can have less than it needs, and lose nothing.
    fn first_run(&self, api: &Api, spec: &Spec) -> Duration {
        let lifetime = self.lifetime(spec);
        if self.config.on_expiry == OnExpiry::Pause { api.team.allowed(lifetime) } else { lifetime }
    }

    fn request(&self, api: &Api, spec: &Spec) -> Value {
        let resources = spec.get_resources();
        let mut body = json!({
            "templateID": self.template(spec),
            "timeout": seconds(self.first_run(api, spec)),
            "metadata": self.tags(spec),
            "autoPause": self.config.on_expiry == OnExpiry::Pause,
            "pausedRetentionSeconds": seconds(spec.get_collect_within().unwrap_or_default().max(PAUSED_RETENTION)),
            // Otherwise anyone who learns the id reaches every server that an agent starts.
            "network": { "allowPublicTraffic": !resources.ports.is_empty() },
        });
        if resources.network != Network::All {
            body["allow_internet_access"] = false.into();
        } else if !self.config.allow.is_empty() {
            body["network"]["allowOut"] = json!(self.config.allow);
            body["network"]["denyOut"] = json!(["0.0.0.0/0"]);
        }
        // A team that may not name a size can still have a template of that size.
        let size = if api.team.why_no_sizes().is_some() { Size::default() } else { Size::of(spec) };
        if let Some(cpus) = size.cpus {
            body["cpuCount"] = cpus.into();
        }
        if let Some(memory_mb) = size.memory_mb {
            body["memoryMB"] = memory_mb.into();
        }
        body
    }

    /// After a refusal it asks again, if what that has taught us changes the request.
    pub(crate) async fn create(&self, api: &Api, spec: &Spec) -> Result<Described> {
        loop {
            let body = self.request(api, spec);
            let refused = match self.create_once(api, spec, &body).await? {
                Ok(created) => {
                    self.tell_of_pauses(api, spec);
                    return Ok(created);
                }
                Err(refused) => refused,
            };
            api.team.learn(&refused);
            let is_our_choice = self.config.chosen_template().is_none() && spec.get_snapshot().is_none();
            if is_our_choice && body["templateID"] == CLAUDE && refused.error.kind() == ErrorKind::NotFound {
                self.earlier.lacks_claude.store(true, Ordering::Relaxed);
            }
            if self.request(api, spec) == body {
                return Err(self.explain(refused, spec));
            }
        }
    }

    fn tell_of_pauses(&self, api: &Api, spec: &Spec) {
        let first_run = self.first_run(api, spec);
        if first_run < self.lifetime(spec) && !self.earlier.has_told_of_pauses.swap(true, Ordering::Relaxed) {
            spec.report(Progress::Warning(format!(
                "E2B's plan lets a sandbox run for {} at a time: it is then paused, and resumed when it is next used",
                format_duration(first_run)
            )));
        }
    }

    /// Sees one request through, under an idempotency key of its own. The inner error is a refusal, which has made nothing.
    async fn create_once(&self, api: &Api, spec: &Spec, body: &Value) -> Result<Result<Described, Failure>> {
        let key = random_token(16);
        let mut doubts = 0;
        loop {
            let failure = match api.create(body, &key, spec.get_cancel()).await {
                Ok(created) => return Ok(Ok(created)),
                Err(failure) => failure,
            };
            doubts += u32::from(failure.in_doubt);
            if doubts == 0 {
                return Ok(Err(failure));
            }
            tokio::time::sleep(FIRST_PAUSE * 2u32.pow(doubts - 1)).await;
            let in_doubt = |error| sandfan_cloud::may_yet_appear(error, spec.get_id());
            if let Some(found) = self.look_up(api, spec.get_id()).await.map_err(in_doubt)? {
                return Ok(Ok(found));
            } else if !failure.in_doubt {
                return Ok(Err(failure));
            } else if !failure.error.is_retryable() || doubts == CREATE_TRIES {
                return Err(in_doubt(self.explain(failure, spec)));
            }
        }
    }

    fn explain(&self, failure: Failure, spec: &Spec) -> Error {
        let is_about_size = ["cpu", "CPU", "memory", "Memory"].iter().any(|word| failure.says(word));
        match failure.error.kind() {
            ErrorKind::NotFound if spec.get_snapshot().is_none() => {
                failure.advise(ErrorKind::NotFound, "set `template` to one that `e2b template list` shows")
            }
            _ if is_too_long(&failure) => {
                let needed = format_duration(self.lifetime(spec));
                let fix = format!("{SHORTEN}; or move to a plan with longer sandboxes");
                account_limit(failure.error.message(), &format!("this one must last {needed}: {fix}"))
            }
            _ if error_code(&failure).ends_with("_team_limit") => {
                account_limit(failure.error.message(), "ask for less in `cpus` or `memory`, or move to a larger plan")
            }
            ErrorKind::InvalidInput if is_about_size && Size::of(spec) != Size::default() => {
                failure.advise(ErrorKind::Unsupported, Size::ADVICE)
            }
            _ => failure.error,
        }
    }
}
