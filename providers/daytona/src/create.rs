//! Asks for a sandbox, and asks again for less where the organization may not have it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use sandfan_cloud::Tags;
use sandfan_cloud::settings::{AllowList, OnExpiry, SHORTEN, account_limit, seconds};
use sandfan_core::{Cancel, Error, ErrorKind, Network, Progress, Resources, Spec, format_duration};
use sandfan_http::{Failure, Service};
use serde_json::{Value, json};

use crate::api::{self, Described, code};
use crate::vendor::Daytona;

/// What every plan allows.
const SHORTEST_SESSION: Duration = Duration::from_secs(24 * 3600);

/// When a sandbox's time is up, and whether it is then paused or deleted.
#[derive(Clone, Copy)]
pub(crate) struct Terms {
    pub(crate) lifetime: Duration,
    pub(crate) pauses: bool,
}

/// What earlier creates have found out, or said.
#[derive(Default)]
pub(crate) struct Earlier {
    cannot_pause: AtomicBool,
    has_told_of_deletion: AtomicBool,
    has_told_of_mixture: AtomicBool,
}

/// Whether a sandbox was refused for being persistent, or as one persistent sandbox too many.
/// Daytona documents no words for the first, so this looks for any that name it.
fn refuses_persistence(failure: &Failure) -> bool {
    let Some(refusal) = failure.refusal.as_ref().filter(|refusal| refusal.status < 500) else { return false };
    let words = [&refusal.message, refusal.field("limit"), refusal.field("feature"), refusal.field("entitlement")];
    let words = words.join(" ").to_lowercase();
    ["persisten", "pause", "pausing", "on_timeout"].iter().any(|word| words.contains(word))
        || code(failure) == "NOT_SUPPORTED_FOR_CLASS"
}

fn is_about(failure: &Failure, words: &[&str]) -> bool {
    failure.status() == Some(400) && words.iter().any(|word| failure.says(word))
}

impl Daytona {
    /// What we ask for at first. A sandbox with a GPU cannot be persistent, which pausing needs.
    pub(crate) fn preferred_terms(&self, spec: &Spec) -> Terms {
        let is_useful = spec.get_collect_within().is_some() && spec.get_resources().gpu.is_none();
        Terms {
            lifetime: spec.get_lifetime().unwrap_or(self.config.lifetime),
            pauses: self.config.on_expiry.map_or(is_useful, |action| action == OnExpiry::Pause),
        }
    }

    pub(crate) fn tags(&self, spec: &Spec) -> Tags {
        Tags::new(spec).in_folder(&self.config.folder)
    }

    /// Every timer is set, since the project's defaults could end a task midway.
    fn request(&self, spec: &Spec, image: &str, terms: Terms) -> Value {
        let Resources { cpus, memory, gpu, network, .. } = spec.get_resources();
        let mut body = json!({
            "image": image,
            "name": spec.get_id(),
            "labels": self.tags(spec),
            "lifecycle_policy": {
                "timeout_seconds": seconds(terms.lifetime),
                "on_timeout": if terms.pauses { "pause" } else { "delete" },
                "idle_expiry_seconds": -1,
            },
            // Later than our own limit, at which a sandbox is replaced.
            "create_timeout_seconds": (seconds(self.config.start_timeout) + 60).min(86400),
        });
        // One of Daytona's cores is two CPUs.
        let cores = cpus.map(|cpus| cpus / 2.0);
        let memory_mib = memory.map(|bytes| bytes.div_ceil(1 << 20));
        let optional = [
            ("persistent", json!(terms.pauses.then_some(true))),
            ("region_id", json!(self.config.region)),
            ("cpu", json!(cores)),
            ("cores_max", json!(cores)),
            ("memory_mib", json!(memory_mib)),
            ("memory_max_mib", json!(memory_mib)),
            ("gpu", json!(gpu.as_ref().map(|gpu| gpu.count))),
            ("gpu_type", json!(gpu.as_ref().and_then(|gpu| gpu.model.as_deref()).map(str::to_lowercase))),
            ("network_policy", json!(self.network_policy(*network))),
        ];
        for (field, value) in optional.into_iter().filter(|(_, value)| !value.is_null()) {
            body[field] = value;
        }
        body
    }

    fn network_policy(&self, network: Network) -> Option<Value> {
        let mut policy = json!({ "block_all": true });
        if network != Network::All {
            return Some(policy);
        }
        let AllowList { blocks, domains, .. } = AllowList::new(&self.config.allow);
        for (list, entries) in [("allow_cidrs", blocks), ("allow_domains", domains)] {
            if !entries.is_empty() {
                policy[list] = entries.into();
            }
        }
        (!self.config.allow.is_empty()).then_some(policy)
    }

    pub(crate) fn warn_of_mixed_allow_list(&self, spec: &Spec) {
        let AllowList { blocks, domains, .. } = AllowList::new(&self.config.allow);
        let is_mixed = !blocks.is_empty() && !domains.is_empty() && spec.get_resources().network == Network::All;
        if is_mixed && !self.earlier.has_told_of_mixture.swap(true, Ordering::Relaxed) {
            let warning = "`allow` has both domains and addresses, so Daytona closes ports 80 and 443 of the \
                           addresses: list each web server by its name";
            spec.report(Progress::Warning(warning.into()));
        }
    }

    /// Returns the sandbox, and the terms that it was asked for on.
    pub(crate) async fn create(&self, api: &Service, spec: &Spec, image: &str) -> Result<(Described, Terms), Failure> {
        let may_give_up_pausing = self.config.on_expiry.is_none();
        let mut terms = self.preferred_terms(spec);
        terms.pauses &= !self.earlier.cannot_pause.load(Ordering::Relaxed);
        loop {
            let failure = match self.send_create(api, spec, &self.request(spec, image, terms)).await {
                Ok(created) => return Ok((created, terms)),
                Err(failure) => failure,
            };
            if terms.pauses && terms.lifetime > SHORTEST_SESSION && is_about(&failure, &["timeout_seconds"]) {
                // A shorter run loses nothing, since the sandbox is then paused and not deleted.
                terms.lifetime = SHORTEST_SESSION;
            } else if terms.pauses && may_give_up_pausing && refuses_persistence(&failure) {
                self.give_up_pausing(&failure, spec);
                terms = Terms { pauses: false, ..self.preferred_terms(spec) };
            } else {
                return Err(failure);
            }
        }
    }

    /// A wait for room among the persistent sandboxes could last for ever, since paused ones never expire.
    fn give_up_pausing(&self, failure: &Failure, spec: &Spec) {
        if code(failure) != "LIMIT_EXCEEDED" {
            self.earlier.cannot_pause.store(true, Ordering::Relaxed);
        }
        if !self.earlier.has_told_of_deletion.swap(true, Ordering::Relaxed) {
            spec.report(Progress::Warning(format!(
                "a sandbox that cannot be persistent is deleted when its time is up, and not paused: {}",
                failure.error.message()
            )));
        }
    }

    /// The workspace's id is the idempotency key, so a repeat, from any process, gets the same sandbox.
    async fn send_create(&self, api: &Service, spec: &Spec, body: &Value) -> Result<Described, Failure> {
        let path: &[&str] = if body.get("gpu").is_some() { &["sandboxes", "gpu"] } else { &["sandboxes"] };
        let send = |cancel: &Cancel| {
            let mut request = api.post(path).json(body).header("idempotency-key", spec.get_id().as_str());
            if let Some(region) = &self.config.region {
                request = request.header("x-daytona-region", region);
            }
            request.repeatable().paced(&self.creates).cancel_with(cancel).send()
        };
        let answer = match send(spec.get_cancel()).await {
            // The sandbox may exist, and only the answer gives the id that is needed to remove it.
            Err(failure) if failure.in_doubt && failure.error.kind() == ErrorKind::Cancelled => {
                send(&Cancel::new()).await
            }
            answer => answer,
        };
        Ok(answer?.json()?)
    }

    pub(crate) fn explain(&self, failure: Failure, spec: &Spec) -> Error {
        let terms = self.preferred_terms(spec);
        let words = failure.error.message();
        let is_about_size = is_about(&failure, &["cpu", "cores", "memory", "gpu"]);
        let resize = "change `cpus`, `memory` or `gpu`";
        if failure.error.kind() == ErrorKind::NotFound && spec.get_snapshot().is_none() {
            failure.advise(ErrorKind::NotFound, "set `image` to one of the project's, or give a tag, as in \"node:22\"")
        } else if is_about(&failure, &["timeout_seconds"]) {
            account_limit(words, &format!("this one must last {}: {SHORTEN}", format_duration(terms.lifetime)))
        } else if terms.pauses && code(&failure) == "LIMIT_EXCEEDED" && refuses_persistence(&failure) {
            failure.advise(ErrorKind::Quota, "paused sandboxes never expire: destroy some, or leave `on_expiry` out")
        } else if terms.pauses && refuses_persistence(&failure) {
            account_limit(words, "pausing needs a persistent sandbox: leave `on_expiry` out")
        } else if is_about_size && is_about(&failure, &["plan", "limit"]) {
            account_limit(words, resize)
        } else if is_about_size {
            failure.advise(ErrorKind::Unsupported, resize)
        } else {
            api::explain(failure)
        }
    }
}
