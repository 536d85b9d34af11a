//! Making a sandbox.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::{Value, json};

use super::templates::USUAL_MEMORY_MB;
use super::{E2b, Life, Vm, error, too_fast};
use crate::call::{Answer, Reply, json, strings};
use crate::machine::{Disk, Machine, User};
use crate::world::{Limit, random_id};

const USER: User = User { name: "user", id: 1000, home: "/home/user" };
const EVERYWHERE: &str = "0.0.0.0/0";

impl E2b {
    pub(super) fn timeout(&self, asked: &Value, default: Option<i64>) -> Answer<Duration> {
        let seconds = if asked.is_null() { default } else { asked.as_i64() };
        let seconds = seconds.ok_or_else(|| error(400, "validation error: timeout must be an integer"))?;
        let limit = self.world.options.max_lifetime;
        match u64::try_from(seconds).map(Duration::from_secs) {
            Ok(timeout) if timeout > limit => {
                Err(error(400, format!("Timeout cannot be greater than {} hours", limit.as_secs() / 3600)))
            }
            Ok(timeout) if !timeout.is_zero() => Ok(timeout),
            _ => Err(error(400, "Timeout must be greater than 0")),
        }
    }

    pub(super) fn full(&self) -> Reply {
        let limit = self.world.options.max_sandboxes;
        error(429, format!("you have reached the maximum number of concurrent E2B sandboxes ({limit})."))
    }

    pub(super) async fn create(&self, request: Value, key: Option<&str>, is_v2: bool) -> Answer {
        let key = if self.world.has_quirk("old-server") { None } else { key };
        let is_valid =
            |key: &str| key.len() <= 255 && key.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
        if !key.is_none_or(is_valid) {
            return Err(error(400, "validation error: parameter \"Idempotency-Key\" does not match its pattern"));
        }
        let mut keys = self.keys.lock().await;
        match key.and_then(|key| keys.get(key)) {
            Some((first, answer)) if *first == request => return Ok(json(201, answer.clone())),
            Some(_) => {
                let message = "The idempotency key was used with another request";
                let code = "idempotency_request_mismatch";
                return Ok(json(422, json!({ "code": 422, "message": message, "error_code": code })));
            }
            None => {}
        }
        let vm = Arc::new(self.boot(request.clone(), is_v2).await?);
        self.sandboxes.lock().insert(vm.id.clone(), vm.clone());
        keys.extend(key.map(|key| (key.into(), (request, self.connection(&vm)))));
        Ok(json(201, self.connection(&vm)))
    }

    async fn boot(&self, request: Value, is_v2: bool) -> Answer<Vm> {
        let name =
            request["templateID"].as_str().ok_or_else(|| error(400, "validation error: templateID is missing"))?;
        let template = self.templates.lock().iter().find(|template| template.is_called(name)).cloned();
        let template = template.ok_or_else(|| error(404, format!("template '{name}' not found")))?;
        let timeout = self.timeout(&request["timeout"], Some(if is_v2 { 300 } else { 15 }))?;
        let (cpus, memory_mb) = self.size(&template, &request)?;
        let is_secure = is_v2 || request["secure"] == true;
        let is_private = request["network"]["allowPublicTraffic"] == false;
        if is_private && !is_secure {
            let message = "You cannot create a sandbox without public access unless you enable secure envd access";
            return Err(error(400, message));
        }
        let is_online = is_online(&request)?;
        self.world.admit(self.running()).map_err(|limit| match limit {
            Limit::Rate => too_fast(),
            Limit::Count => self.full(),
        })?;

        let start = async {
            let disk = match &template.disk {
                Some(saved) => saved.copy().await?,
                None => Disk::new(&self.world, USER)?,
            };
            // Watching memory takes much of the host's time, so it is done only where a limit is the point.
            let is_watched = request["memoryMB"].is_u64() || memory_mb < USUAL_MEMORY_MB;
            let machine = Machine::boot(&self.world, Arc::new(disk), is_watched.then_some(memory_mb << 20)).await?;
            if let Some(profile) = template.profile {
                machine.write("/etc/profile", futures::stream::iter([Ok(profile.into())])).await?;
            }
            std::io::Result::Ok(machine)
        };
        let machine = start.await.map_err(|why| error(500, format!("Failed to create sandbox: {why}")))?;
        machine.set_online(is_online);
        let now = self.world.now();
        Ok(Vm {
            id: format!("i{}", random_id(20)),
            cpus,
            memory_mb,
            token: is_secure.then(|| random_id(64)),
            traffic_token: is_private.then(|| random_id(64)),
            life: Mutex::new(Life { started: now, end: now + timeout, is_paused: false, run: Default::default() }),
            processes: Mutex::default(),
            request,
            template,
            machine,
        })
    }
}

/// Whether the policy lets the sandbox reach the one host that there is.
fn is_online(request: &Value) -> Answer<bool> {
    let (allowed, denied) = (strings(&request["network"]["allowOut"]), strings(&request["network"]["denyOut"]));
    let denies_all = denied.iter().any(|block| block == EVERYWHERE);
    if !denies_all && allowed.iter().any(|entry| entry.contains(|char: char| char.is_ascii_alphabetic())) {
        let message = "When specifying allowed domains in allow out, you must include 'ALL_TRAFFIC' in deny out";
        return Err(error(400, message));
    }
    let is_allowed = allowed.iter().any(|entry| ["localhost", "127.0.0.1", EVERYWHERE].contains(&entry.as_str()));
    Ok(is_allowed || !(denies_all || request["allow_internet_access"] == false))
}
