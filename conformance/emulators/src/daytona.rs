//! Daytona's v2 platform: its control plane, each sandbox's toolbox, and preview links.

mod account;
mod control;
mod create;
mod images;
mod logs;
mod toolbox;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};

use self::images::Image;
use self::logs::Process;
use crate::api::Api;
use crate::call::{Answer, Call, Reply, bearer, json, merged, with_header};
use crate::machine::{Disk, Machine};
use crate::world::{World, random_id};
use crate::{Sandbox, proxy};

pub(crate) const QUIRKS: &[(&str, &str)] = &[
    ("slow-start", "a create answers `pending`, and the sandbox runs a moment later"),
    ("short-tokens", "a sandbox's tokens expire after 3 s, however long they were said to last"),
    ("short-streams", "a log stream closes with no `eof` after 20 events"),
    ("late-frames", "log frames follow the `state` event"),
    ("slow-delete", "a deleted sandbox stays `deleting` for a minute"),
    ("no-search", "search is not configured, so only the unfiltered listing works"),
    ("paid-plan", "a sandbox may have eight GPUs, and not only one"),
    ("no-pausing", "Linux sandboxes cannot be persistent, as Daytona's older documentation says"),
    ("no-persistent-room", "the organization has as many persistent sandboxes as it may"),
    ("no-capacity", "no runner has room in the first ten minutes"),
    ("empty-wallet", "whatever costs money is refused"),
    ("key-cannot-delete", "the key lacks `delete:sandboxes`"),
    ("key-without-images", "the key has no permission for images"),
];
const KEY: &str = "dtn_0000000000000000000000000000000000000000";
/// How long search takes to learn of a change.
const SEARCH_LAG: Duration = Duration::from_secs(2);

pub(crate) struct Daytona {
    world: Arc<World>,
    started: Timestamp,
    /// Deleted ones too, which stay readable for a while.
    sandboxes: Mutex<HashMap<String, Arc<Vm>>>,
    images: Mutex<Vec<Image>>,
    creating: tokio::sync::Mutex<()>,
}

struct Vm {
    id: String,
    request: Value,
    /// Its endpoint and idempotency key.
    key: (bool, String),
    created: Timestamp,
    life: Mutex<Life>,
    processes: Mutex<Vec<Arc<Process>>>,
    /// When each token expires. A signed link's is for one port.
    tokens: Mutex<HashMap<String, (Option<u16>, Timestamp)>>,
    /// Whether each exposed port is public.
    ports: Mutex<HashMap<u16, bool>>,
}

#[derive(Clone)]
struct Life {
    status: &'static str,
    since: Timestamp,
    /// What it becomes by itself, and when.
    next: Option<(&'static str, Timestamp)>,
    timeout: Duration,
    timeout_at: Timestamp,
    on_timeout: String,
    machine: Option<Arc<Machine>>,
    disk: Option<Arc<Disk>>,
}

impl Vm {
    fn life(&self) -> Life {
        self.life.lock().clone()
    }

    fn is_deleted(&self) -> bool {
        matches!(self.life().status, "deleting" | "deleted")
    }

    /// Moves to `status`, and does to the machine what that means.
    fn enter(&self, status: &'static str, now: Timestamp) {
        let mut life = self.life.lock();
        (life.status, life.since, life.next) = (status, now, None);
        match status {
            "running" | "paused" => {
                life.timeout_at = now + life.timeout;
                if let Some(machine) = &life.machine {
                    machine.freeze(status == "paused");
                }
            }
            _ => {
                if let Some(machine) = life.machine.take() {
                    machine.switch_off();
                }
                if status != "stopped" {
                    life.disk = None;
                }
                self.processes.lock().drain(..).for_each(|process| process.lose());
            }
        }
    }
}

fn error(status: u16, code: &str, message: impl AsRef<str>) -> Reply {
    detailed_error(status, code, message.as_ref(), Value::Null)
}

/// An error whose body also has the members of `details`.
fn detailed_error(status: u16, code: &str, message: &str, details: Value) -> Reply {
    let trace = random_id(32);
    let body = json!({ "code": code, "message": message, "source": "DAYTONA_API", "trace_id": trace });
    with_header(json(status, merged(body, details)), "x-daytona-trace-id", &trace)
}

fn bad_request(message: impl AsRef<str>) -> Reply {
    error(400, "BAD_REQUEST", message)
}

fn not_found(message: impl AsRef<str>) -> Reply {
    error(404, "NOT_FOUND", message)
}

fn internal(why: std::io::Error) -> Reply {
    error(500, "INTERNAL", why.to_string())
}

fn too_fast() -> Reply {
    with_header(error(429, "RATE_LIMITED", "too many requests"), "retry-after", "1")
}

impl Daytona {
    pub(crate) fn new(world: Arc<World>) -> Self {
        let images = Mutex::new(vec![Image::platform_default(&world)]);
        Self { started: world.now(), world, sandboxes: Mutex::default(), images, creating: Default::default() }
    }

    fn all(&self) -> Vec<Arc<Vm>> {
        self.sandboxes.lock().values().cloned().collect()
    }

    fn find(&self, id: &str) -> Answer<Arc<Vm>> {
        self.sandboxes.lock().get(id).cloned().ok_or_else(|| error(404, "SANDBOX_NOT_FOUND", "sandbox not found"))
    }

    /// A new token, and when it is said to expire.
    fn mint(&self, vm: &Vm, port: Option<u16>, life: Duration) -> (String, Timestamp) {
        let (token, now) = (random_id(32), self.world.now());
        let true_life =
            if port.is_none() && self.world.has_quirk("short-tokens") { Duration::from_secs(3) } else { life };
        vm.tokens.lock().insert(token.clone(), (port, now + true_life));
        (token, now + life)
    }

    fn accepts(&self, vm: &Vm, token: Option<&str>, port: Option<u16>) -> bool {
        let known = token.and_then(|token| vm.tokens.lock().get(token).copied());
        known.is_some_and(|(its_port, expiry)| its_port == port && expiry > self.world.now())
    }

    fn delete(&self, vm: &Vm) {
        if !vm.is_deleted() {
            let linger = Duration::from_secs(if self.world.has_quirk("slow-delete") { 60 } else { 0 });
            vm.enter("deleting", self.world.now());
            vm.life.lock().next = Some(("deleted", self.world.release() + linger));
        }
    }
}

#[async_trait]
impl Api for Daytona {
    async fn answer(self: Arc<Self>, call: Call) -> Answer {
        if let Some((port, name)) = call.head.subdomain().and_then(proxy::port_and_name) {
            let is_open = |vm: &Arc<Vm>| match vm.ports.lock().get(&port) {
                Some(&is_public) => (is_public && vm.id == name) || self.accepts(vm, Some(name), Some(port)),
                None => false,
            };
            let machine = self.all().into_iter().find(is_open).and_then(|vm| vm.life().machine);
            let machine =
                machine.ok_or_else(|| error(401, "UNAUTHORIZED", "this port is private, or the link has expired"))?;
            let forwarded = proxy::forward(&machine, port, call).await;
            return forwarded.map_err(|_| error(502, "BAD_GATEWAY", "nothing is listening"));
        }
        let segments = call.head.segments();
        match &segments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            ["toolbox", id, path @ ..] => {
                let vm = self.find(id)?;
                if !self.accepts(&vm, bearer(&call.head), None) {
                    return Err(error(401, "UNAUTHORIZED", "the sandbox token is invalid or has expired"));
                }
                self.toolbox(&vm, path, call).await
            }
            path if bearer(&call.head) == Some(KEY) => self.control(path, call).await,
            _ => Err(error(401, "UNAUTHORIZED", "invalid credentials")),
        }
    }
    fn environment(&self) -> BTreeMap<&'static str, String> {
        let url = self.world.url();
        [("DAYTONA_API_KEY", KEY.into()), ("DAYTONA_V2_API_URL", url), ("DAYTONA_SANDBOX_EVENTS", "0".into())].into()
    }

    fn rate_limited(&self, _: &Call) -> Reply {
        too_fast()
    }

    fn tick(&self) {
        let now = self.world.now();
        for vm in self.all() {
            let life = vm.life();
            match (life.status, life.next) {
                (_, Some((status, due))) if due <= now => vm.enter(status, now),
                ("running", _) if life.timeout_at <= now => match life.on_timeout.as_str() {
                    "pause" => vm.enter("paused", now),
                    "stop" => vm.enter("stopped", now),
                    _ => self.delete(&vm),
                },
                ("deleted", _) if life.since + 5 * SEARCH_LAG <= now => drop(self.sandboxes.lock().remove(&vm.id)),
                _ => logs::expire(&mut vm.processes.lock(), now),
            }
        }
    }

    fn sandboxes(&self) -> Vec<Sandbox> {
        let show =
            |vm: Arc<Vm>| Sandbox { id: vm.id.clone(), state: vm.life().status.into(), request: vm.request.clone() };
        self.all().into_iter().filter(|vm| !vm.is_deleted()).map(show).collect()
    }

    fn vanish(&self, id: &str) {
        if let Ok(vm) = self.find(id) {
            vm.enter("lost", self.world.now());
        }
    }
}
