//! Fly.io Sprites: persistent machines that sleep when idle.

mod api;
mod checkpoints;
mod exec;
mod socket;
mod tasks;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};

use self::checkpoints::Checkpoint;
use self::tasks::Tasks;
use crate::api::Api;
use crate::call::{Answer, Call, Reply, bearer, json, with_header};
use crate::machine::{Disk, Machine};
use crate::world::World;
use crate::{Sandbox, proxy};

/// The plan's real rate. It holds wherever creates are limited at all.
const CREATES_PER_MINUTE: usize = 10;

pub(crate) const QUIRKS: &[(&str, &str)] = &[
    ("linger", "the server closes an exec's socket only 5 s after the exit"),
    ("early-output", "of what a command writes before its socket is attached, only the last 16 KiB arrive"),
    ("no-exit", "one exec in three closes with no exit frame"),
    ("merged-stderr", "one exec in four delivers its stderr as stdout"),
    ("numeric-ids", "session ids are numbers"),
    ("duplicate-400", "a taken name gets 400, not 409"),
    ("create-500", "one create in three works, and answers 500"),
    ("limit-at-create", "an account with no room to wake a sprite cannot create one either"),
    ("detached-awake", "an exec keeps its sprite awake after its client has gone"),
    ("bare-list", "entries of a listing have no labels, id or status"),
];
const TOKEN: &str = "emulated/0000000000/00000000000000000000000000000000";
const ORGANISATION: &str = "emu";
const WARM_AFTER: Duration = Duration::from_secs(30);
const COLD_AFTER: Duration = Duration::from_secs(600);

pub(crate) struct Sprites {
    world: Arc<World>,
    sprites: Mutex<BTreeMap<String, Arc<Sprite>>>,
    /// Counts execs, for the quirks that hit some of them.
    sessions: AtomicUsize,
    /// When the creates of the last minute were made.
    creates: Mutex<Vec<Timestamp>>,
}

struct Sprite {
    id: String,
    request: Value,
    created: Timestamp,
    state: Mutex<State>,
    waking: tokio::sync::Mutex<()>,
    tasks: Tasks,
}

#[derive(Default)]
struct State {
    /// `None` once the sprite has been destroyed.
    disk: Option<Arc<Disk>>,
    /// `None` while it is cold.
    machine: Option<Arc<Machine>>,
    /// Whether it counts against the account: from when it starts to wake until it sleeps.
    is_awake: bool,
    /// How many things are keeping it awake.
    users: usize,
    last_active: Timestamp,
    rules: Value,
    checkpoints: Vec<Checkpoint>,
    /// The process of each session.
    sessions: HashMap<String, i32>,
}

/// Keeps a sprite awake until it is dropped.
struct Awake {
    sprite: Arc<Sprite>,
    machine: Arc<Machine>,
    world: Arc<World>,
}

impl Drop for Awake {
    fn drop(&mut self) {
        let mut state = self.sprite.state.lock();
        (state.users, state.last_active) = (state.users - 1, self.world.now());
    }
}

impl State {
    fn status(&self) -> &'static str {
        match (&self.machine, self.is_awake) {
            (None, _) => "cold",
            (_, false) => "warm",
            (_, true) => "running",
        }
    }

    fn switch_off(&mut self) {
        if let Some(machine) = self.machine.take() {
            machine.switch_off();
        }
        self.is_awake = false;
    }

    /// With no rules nothing is enforced. The most specific rule wins.
    fn apply_rules(&self) {
        let rules = self.rules.as_array().map_or(&[][..], Vec::as_slice);
        let action = |domain| rules.iter().find(|rule| rule["domain"] == domain).map(|rule| rule["action"] == "allow");
        if let Some(machine) = &self.machine {
            machine.set_online(action("localhost").or(action("*")).unwrap_or(rules.is_empty()));
        }
    }
}

fn error(status: u16, code: &str, message: impl AsRef<str>) -> Reply {
    json(status, json!({ "error": code, "message": message.as_ref() }))
}

fn bad_request(message: impl AsRef<str>) -> Reply {
    error(400, "bad_request", message)
}

fn not_found(message: &str) -> Reply {
    error(404, "not_found", message)
}

fn too_fast(code: &str) -> Reply {
    let body =
        json!({ "error": code, "message": "slow down", "limit": 10, "window_seconds": 60, "retry_after_seconds": 1 });
    with_header(json(429, body), "retry-after", "1")
}

fn count_awake(sprites: &BTreeMap<String, Arc<Sprite>>) -> usize {
    sprites.values().filter(|sprite| sprite.state.lock().is_awake).count()
}

fn internal(why: io::Error) -> Reply {
    error(500, "internal_error", why.to_string())
}

impl Sprites {
    pub(crate) fn new(world: Arc<World>) -> Self {
        Self { world, sprites: Mutex::default(), sessions: AtomicUsize::new(0), creates: Mutex::default() }
    }

    fn find(&self, name: &str) -> Answer<Arc<Sprite>> {
        self.sprites.lock().get(name).cloned().ok_or_else(|| not_found("sprite not found"))
    }

    fn next_session(&self) -> usize {
        self.sessions.fetch_add(1, Ordering::Relaxed) + 1
    }

    fn too_many(&self, awake: usize) -> Reply {
        let body = json!({
            "error": "concurrent_sprite_limit_exceeded", "message": "too many sprites are running",
            "limit": self.world.options.max_sandboxes, "current_count": awake, "upgrade_available": true,
        });
        json(429, body)
    }

    /// Counts the sprite as awake, if the account has room.
    fn take_place(&self, sprite: &Sprite) -> Answer<()> {
        let sprites = self.sprites.lock();
        let awake = count_awake(&sprites);
        let mut state = sprite.state.lock();
        if !state.is_awake {
            if !self.world.has_room(awake) {
                return Err(self.too_many(awake));
            }
            if let Some(machine) = &state.machine {
                machine.freeze(false);
            }
        }
        (state.is_awake, state.last_active) = (true, self.world.now());
        Ok(())
    }

    async fn wake(&self, sprite: &Arc<Sprite>) -> Answer<Awake> {
        let (_turn, gone) = (sprite.waking.lock().await, || not_found("sprite not found"));
        self.take_place(sprite)?;
        let (disk, running) = {
            let state = sprite.state.lock();
            (state.disk.clone().ok_or_else(gone)?, state.machine.clone())
        };
        let machine = match running {
            Some(machine) => machine,
            None => Arc::new(Machine::boot(&self.world, disk, None).await.map_err(internal)?),
        };
        let mut state = sprite.state.lock();
        state.disk.as_ref().ok_or_else(gone)?;
        (state.machine, state.users) = (Some(machine.clone()), state.users + 1);
        state.apply_rules();
        Ok(Awake { sprite: sprite.clone(), machine, world: self.world.clone() })
    }
}

#[async_trait]
impl Api for Sprites {
    async fn answer(self: Arc<Self>, call: Call) -> Answer {
        let is_member = bearer(&call.head) == Some(TOKEN);
        let refused = || error(401, "unauthorized", "authentication failed");
        if let Some(label) = call.head.subdomain() {
            let sprite = self.find(label.strip_suffix(&format!("-{ORGANISATION}")).unwrap_or_default())?;
            if !is_member && sprite.request["url_settings"]["auth"] != "public" {
                return Err(refused());
            }
            let forwarded = proxy::forward(&self.wake(&sprite).await?.machine, 8080, call).await;
            return forwarded.map_err(|_| error(502, "bad_gateway", "nothing is listening"));
        }
        let segments = call.head.segments();
        match &segments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            _ if !is_member => Err(refused()),
            ["v1", "sprites", path @ ..] => self.api(path, call).await,
            _ => Err(not_found("no such route")),
        }
    }
    fn environment(&self) -> BTreeMap<&'static str, String> {
        [("SPRITES_TOKEN", TOKEN.into()), ("SPRITES_API_URL", self.world.url()), ("SPRITES_CLIENT_SIGNALS", "0".into())]
            .into()
    }

    fn rate_limited(&self, _: &Call) -> Reply {
        too_fast("rate_limited")
    }

    fn tick(&self) {
        let (now, sprites) = (self.world.now(), self.sprites.lock().clone());
        for sprite in sprites.values() {
            let mut state = sprite.state.lock();
            let idle_since = state.last_active.max(sprite.tasks.held_until(now));
            match &state.machine {
                _ if state.users > 0 || sprite.waking.try_lock().is_err() => {}
                Some(_) if idle_since + COLD_AFTER <= now => state.switch_off(),
                Some(machine) if idle_since + WARM_AFTER <= now && state.is_awake => {
                    machine.freeze(true);
                    state.is_awake = false;
                }
                _ => {}
            }
        }
    }

    fn sandboxes(&self) -> Vec<Sandbox> {
        let show = |(name, sprite): (&String, &Arc<Sprite>)| Sandbox {
            id: name.clone(),
            state: sprite.state.lock().status().into(),
            request: sprite.request.clone(),
        };
        self.sprites.lock().iter().map(show).collect()
    }

    fn vanish(&self, name: &str) {
        let sprite = self.sprites.lock().remove(name);
        if let Some(mut state) = sprite.as_ref().map(|sprite| sprite.state.lock()) {
            state.switch_off();
            (state.disk, state.checkpoints) = (None, Vec::new());
        }
    }
}
