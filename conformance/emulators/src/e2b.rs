//! E2B: its control plane, its proxy, and envd, the agent in each sandbox.

mod connect;
mod control;
mod create;
mod files;
mod input;
mod process;
mod templates;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use self::process::Process;
use self::templates::Template;
use crate::api::Api;
use crate::call::{Answer, Call, Reply, empty, json, reply, with_header};
use crate::machine::Machine;
use crate::world::World;
use crate::{Sandbox, proxy};

pub(crate) const QUIRKS: &[(&str, &str)] = &[
    ("old-server", "a server of August 2026: no v2 create or connect, no idempotency keys, no sizes, no retention"),
    ("frozen-envd", "on a current server, envd does not respond at a pause, so the sandbox resumes only from its disk"),
    ("dropped-input-reply", "the proxy answers 502 to input that starts with `drop the reply`, once envd has taken it"),
    ("team-features", "the team may choose a sandbox's size, and take snapshots without memory"),
];
const KEY: &str = "e2b_0000000000000000000000000000000000000000";
const ENVD_PORT: u16 = 49983;

pub(crate) struct E2b {
    world: Arc<World>,
    sandboxes: Mutex<HashMap<String, Arc<Vm>>>,
    templates: Mutex<Vec<Template>>,
    /// The body and the answer of each create that had an idempotency key. Creates take turns here.
    keys: tokio::sync::Mutex<HashMap<String, (Value, Value)>>,
}

struct Vm {
    id: String,
    request: Value,
    template: Template,
    cpus: u64,
    memory_mb: u64,
    token: Option<String>,
    traffic_token: Option<String>,
    machine: Machine,
    processes: Mutex<BTreeMap<i32, Arc<Process>>>,
    life: Mutex<Life>,
}

#[derive(Clone)]
struct Life {
    started: Timestamp,
    /// For a paused sandbox, when it was paused.
    end: Timestamp,
    is_paused: bool,
    /// Raised by a pause, which breaks open streams.
    run: CancellationToken,
}

impl Vm {
    fn life(&self) -> Life {
        self.life.lock().clone()
    }

    fn state(&self) -> &'static str {
        if self.life().is_paused { "paused" } else { "running" }
    }

    fn pause(&self, now: Timestamp) {
        let mut life = self.life.lock();
        (life.is_paused, life.end) = (true, now);
        life.run.cancel();
        self.machine.freeze(true);
    }
}

/// An error of the control plane, or of envd's routes that are not RPCs.
fn error(status: u16, message: impl AsRef<str>) -> Reply {
    json(status, json!({ "code": status, "message": message.as_ref() }))
}

/// A refusal of the control plane that has a name, and that no repeat would change.
fn coded_error(status: u16, code: &str, message: &str) -> Reply {
    let body = json!({ "code": status, "message": message, "error_code": code });
    with_header(json(status, body), "should-retry", "false")
}

fn proxy_error(sandbox: &str, status: u16, message: &str) -> Reply {
    json(status, json!({ "sandboxId": sandbox, "message": message, "code": status }))
}

fn too_fast() -> Reply {
    with_header(error(429, "Rate limit exceeded"), "retry-after", "1")
}

impl E2b {
    pub(crate) fn new(world: Arc<World>) -> Self {
        let templates = Mutex::new(Template::public(world.has_quirk("old-server")));
        Self { world, sandboxes: Mutex::default(), templates, keys: Default::default() }
    }

    /// Whether the features that E2B switches on team by team are on.
    fn has_team_features(&self) -> bool {
        self.world.has_quirk("team-features")
    }

    fn all(&self) -> Vec<Arc<Vm>> {
        self.sandboxes.lock().values().cloned().collect()
    }

    fn running(&self) -> usize {
        self.all().iter().filter(|vm| !vm.life().is_paused).count()
    }

    fn retention(&self, vm: &Vm) -> Option<Duration> {
        let asked = vm.request["pausedRetentionSeconds"].as_u64().map(Duration::from_secs);
        if self.world.has_quirk("old-server") { None } else { asked }
    }

    async fn envd(&self, vm: Arc<Vm>, call: Call) -> Answer {
        let segments = call.head.segments();
        if segments != ["health"] && vm.token.is_some() && call.head.header("x-access-token") != vm.token.as_deref() {
            let message = "unauthorized access, please provide a valid access token or method signing if supported";
            return Err(error(401, message));
        }
        match (call.head.method(), &segments.iter().map(String::as_str).collect::<Vec<_>>()[..]) {
            ("GET", ["health"]) => Ok(empty(204)),
            ("GET", ["files"]) => files::download(&vm, call).await,
            ("POST", ["files"]) => files::upload(&vm, call).await,
            ("POST", ["process.Process", method]) => self.process_service(vm, method, call).await,
            _ => Ok(reply(404, "text/plain", "404 page not found\n")),
        }
    }
}

#[async_trait]
impl Api for E2b {
    async fn answer(self: Arc<Self>, call: Call) -> Answer {
        let by_headers = (call.head.header("e2b-sandbox-port"), call.head.header("e2b-sandbox-id"));
        let target = match (call.head.subdomain(), by_headers) {
            (Some(label), _) => proxy::port_and_name(label),
            (None, (None, None)) => return self.control(call).await,
            (None, (port, id)) => port.and_then(|port| port.parse().ok()).zip(id),
        };
        let (port, id) = target.ok_or_else(|| reply(400, "text/plain", "Invalid host"))?;
        let id = id.to_owned();
        let refuse = |status, message| proxy_error(&id, status, message);
        let vm = self.sandboxes.lock().get(&id).cloned().filter(|vm| !vm.life().is_paused);
        let vm = vm.ok_or_else(|| refuse(502, "The sandbox was not found"))?;
        if port == ENVD_PORT {
            return self.envd(vm, call).await;
        }
        if vm.traffic_token.as_deref().is_some_and(|token| call.head.header("e2b-traffic-access-token") != Some(token))
        {
            return Ok(refuse(403, "Sandbox is secured with traffic access token. Token header is missing or wrong"));
        }
        let forwarded = proxy::forward(&vm.machine, port, call).await;
        forwarded.map_err(|_| refuse(502, "The sandbox is running but port is not open"))
    }

    fn environment(&self) -> BTreeMap<&'static str, String> {
        let (url, guard) = (self.world.url(), "e2b.invalid".into());
        [("E2B_API_KEY", KEY.into()), ("E2B_API_URL", url.clone()), ("E2B_SANDBOX_URL", url), ("E2B_DOMAIN", guard)]
            .into()
    }

    fn rate_limited(&self, call: &Call) -> Reply {
        let Some(id) = call.head.header("e2b-sandbox-id") else { return too_fast() };
        let message = "The sandbox has too many concurrent incoming connections";
        json(429, json!({ "sandboxId": id, "message": message, "code": 429, "connectionLimit": 100 }))
    }

    fn tick(&self) {
        let now = self.world.now();
        for vm in self.all() {
            let Life { end, is_paused, .. } = vm.life();
            let pauses = vm.request["autoPause"] == true;
            if !is_paused && end <= now && pauses {
                vm.pause(end);
            }
            let kept = if pauses || is_paused { self.retention(&vm) } else { Some(Duration::ZERO) };
            if kept.is_some_and(|kept| end + kept <= now) {
                self.vanish(&vm.id);
            }
        }
    }

    fn sandboxes(&self) -> Vec<Sandbox> {
        let show = |vm: &Arc<Vm>| Sandbox { id: vm.id.clone(), state: vm.state().into(), request: vm.request.clone() };
        self.all().iter().map(show).collect()
    }

    fn vanish(&self, id: &str) {
        let vm = self.sandboxes.lock().remove(id);
        if let Some(vm) = vm {
            vm.machine.switch_off();
        }
    }
}
