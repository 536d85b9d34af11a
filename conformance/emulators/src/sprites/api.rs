//! The routes under `/v1/sprites`: sprites themselves, their files and their policy.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio_util::io::ReaderStream;

use super::tasks::Tasks;
use super::{
    CREATES_PER_MINUTE, ORGANISATION, Sprite, Sprites, State, bad_request, count_awake, error, internal, not_found,
    too_fast,
};
use crate::api::Api;
use crate::call::{Answer, Call, Head, Reply, empty, json, merged, streamed};
use crate::machine::{Disk, User};
use crate::world::{Limit, random_id};

const USER: User = User { name: "sprite", id: 1001, home: "/home/sprite" };

impl Sprites {
    pub(super) async fn api(&self, path: &[&str], mut call: Call) -> Answer {
        let head = &call.head.clone();
        match (head.method(), path) {
            ("PUT", [name, "fs", "write"]) => return self.write(&self.find(name)?, call).await,
            ("GET", [name, "exec"]) => return self.exec(&self.find(name)?, head).await,
            ("GET", [name, "proxy"]) => return self.tunnel(&self.find(name)?, head).await,
            _ => {}
        }
        let body = call.json().await.ok_or_else(|| bad_request("the body is not a JSON object"))?;
        // Labels, rules and comments are stored, and shown to the whole organisation.
        if head.method() == "POST" {
            self.world.log(body.to_string());
        }
        match (head.method(), path) {
            ("POST", []) => self.create(body),
            ("GET", []) => self.list(head),
            ("GET", [name]) => Ok(json(200, self.describe(&*self.find(name)?))),
            ("DELETE", [name]) => {
                if self.find(name)?.state.lock().is_awake {
                    self.world.release();
                }
                self.vanish(name);
                Ok(empty(204))
            }
            ("GET", [name, "fs", "read"]) => {
                let file =
                    self.wake(&self.find(name)?).await?.machine.open(&file_path(head)).await.map_err(file_error)?;
                Ok(streamed("application/octet-stream", ReaderStream::new(file)))
            }
            ("GET", [name, "policy", "network"]) => {
                Ok(json(200, json!({ "rules": self.find(name)?.state.lock().rules })))
            }
            ("POST", [name, "policy", "network"]) => self.set_rules(&*self.find(name)?, &body["rules"]),
            ("POST", [name, "exec", id, "kill"]) => self.kill(&*self.find(name)?, id),
            ("POST", [name, "checkpoint"]) => self.checkpoint(&*self.find(name)?, &body).await,
            ("GET", [name, "checkpoints"]) => Ok(self.checkpoints(&*self.find(name)?)),
            ("POST", [name, "checkpoints", id, "restore"]) => self.restore(self.find(name)?, id).await,
            _ => Err(not_found("no such route")),
        }
    }

    fn create(&self, request: Value) -> Answer {
        let is_name = |name: &&str| {
            (1..=63).contains(&name.len())
                && name.trim_matches('-') == *name
                && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
        };
        let name = request["name"].as_str().filter(is_name).ok_or_else(|| bad_request("invalid name"))?.to_owned();
        let mut sprites = self.sprites.lock();
        if sprites.contains_key(&name) {
            let status = if self.world.has_quirk("duplicate-400") { 400 } else { 409 };
            return Err(error(status, "name_taken", "the name is taken"));
        }
        self.admit(count_awake(&sprites))?;
        let (tasks, now) = (Tasks::serve(&self.world).map_err(internal)?, self.world.now());
        let mut disk = Disk::new(&self.world, USER).map_err(internal)?;
        disk.extras = tasks.mount();
        let state =
            Mutex::new(State { disk: Some(Arc::new(disk)), last_active: now, rules: json!([]), ..State::default() });
        let id = format!("sprite-{}", random_id(32));
        let sprite = Sprite { id, request, created: now, state, waking: Default::default(), tasks };
        let described = self.describe(&sprite);
        sprites.insert(name, Arc::new(sprite));
        if self.world.has_quirk("create-500") && self.world.traffic.lock().created % 3 == 1 {
            Err(error(500, "internal_error", "the request timed out"))
        } else {
            Ok(json(201, described))
        }
    }

    /// Counts a create against the account. A new sprite is cold, so it needs no room yet.
    fn admit(&self, awake: usize) -> Answer<()> {
        let (now, mut creates) = (self.world.now(), self.creates.lock());
        creates.retain(|&time| time + Duration::from_secs(60) > now);
        let admitted = if self.world.options.creates_per_second > 0 && creates.len() >= CREATES_PER_MINUTE {
            Err(Limit::Rate)
        } else {
            self.world.admit(if self.world.has_quirk("limit-at-create") { awake } else { 0 })
        };
        admitted.map(|()| creates.push(now)).map_err(|limit| match limit {
            Limit::Rate => too_fast("sprite_creation_rate_limited"),
            Limit::Count => self.too_many(awake),
        })
    }

    fn bare(&self, sprite: &Sprite) -> Value {
        json!({ "name": sprite.request["name"], "org_slug": ORGANISATION, "updated_at": sprite.created })
    }

    fn describe(&self, sprite: &Sprite) -> Value {
        let (request, name) = (&sprite.request, sprite.request["name"].as_str().unwrap_or_default());
        merged(
            self.bare(sprite),
            json!({
                "id": sprite.id, "organization": ORGANISATION, "status": sprite.state.lock().status(), "created_at": sprite.created,
                "url": format!("http://{name}-{ORGANISATION}.{}", self.world.domain()),
                "url_settings": { "auth": request["url_settings"]["auth"].as_str().unwrap_or("sprite") },
                "labels": request.get("labels").unwrap_or(&json!([])),
            }),
        )
    }

    fn list(&self, head: &Head) -> Answer {
        let (prefix, sprites) = (head.query("prefix").unwrap_or_default(), self.sprites.lock().clone());
        let entry = |sprite| if self.world.has_quirk("bare-list") { self.bare(sprite) } else { self.describe(sprite) };
        let named = sprites.iter().filter(|(name, _)| name.starts_with(&prefix));
        let entries = named.map(|(name, sprite)| (name.clone(), entry(sprite)));
        let limit = head.number("max_results", 50usize).clamp(1, 50);
        let page = self.world.page(entries.collect(), head.query("continuation_token").as_deref(), limit);
        let (page, next) = page.ok_or_else(|| bad_request("invalid continuation token"))?;
        Ok(json(200, json!({ "sprites": page, "has_more": next.is_some(), "next_continuation_token": next })))
    }

    fn set_rules(&self, sprite: &Sprite, rules: &Value) -> Answer {
        let is_rule = |rule: &Value| {
            rule["include"] == "defaults"
                || (rule["domain"].is_string() && (rule["action"] == "allow" || rule["action"] == "deny"))
        };
        if !rules.as_array().is_some_and(|rules| rules.iter().all(is_rule)) {
            return Err(bad_request("invalid policy"));
        }
        let mut state = sprite.state.lock();
        state.rules = rules.clone();
        state.apply_rules();
        Ok(empty(204))
    }

    async fn write(&self, sprite: &Arc<Sprite>, call: Call) -> Answer {
        let (path, mode) = (file_path(&call.head), call.head.query("mode").unwrap_or("0644".into()));
        let bits = u32::from_str_radix(&mode, 8).map_err(|_| bad_request("invalid mode"))?;
        let file = self.wake(sprite).await?.machine.write(&path, call.body).await.map_err(file_error)?;
        file.set_permissions(PermissionsExt::from_mode(bits & 0o777)).await.map_err(internal)?;
        Ok(json(200, json!({ "path": path, "size": file.metadata().await.map_err(internal)?.len(), "mode": mode })))
    }
}

fn file_path(head: &Head) -> String {
    let folder = std::path::PathBuf::from(head.query("workingDir").unwrap_or(USER.home.into()));
    folder.join(head.query("path").unwrap_or_default()).to_string_lossy().into()
}

fn file_error(why: io::Error) -> Reply {
    let (status, code) = match why.kind() {
        io::ErrorKind::NotFound => (404, "ENOENT"),
        io::ErrorKind::IsADirectory => (400, "EISDIR"),
        _ => (400, "EACCES"),
    };
    json(status, json!({ "error": why.to_string(), "code": code }))
}
