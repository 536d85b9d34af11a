//! Making a sandbox, and starting its machine.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::{Value, json};

use super::account::limit_exceeded;
use super::{Daytona, Life, Vm, bad_request, error, internal, too_fast};
use crate::call::{Answer, json, merged, pairs, strings};
use crate::machine::{Disk, Machine, User};
use crate::world::{Limit, random_id};

const USER: User = User { name: "root", id: 0, home: "/root" };
const POLICY_KEYS: [&str; 5] =
    ["timeout_seconds", "on_timeout", "idle_expiry_seconds", "on_idle_timeout", "wake_on_request"];

impl Daytona {
    /// Checks a lifecycle policy, and returns its timeout.
    pub(super) fn timeout(&self, policy: &Value, is_persistent: bool) -> Answer<Option<Duration>> {
        let mut keys = policy.as_object().into_iter().flat_map(|policy| policy.keys());
        if let Some(key) = keys.find(|key| !POLICY_KEYS.contains(&key.as_str())) {
            return Err(bad_request(format!("unknown field `{key}` in lifecycle_policy")));
        }
        if !is_persistent && policy["on_timeout"].as_str().is_some_and(|action| action != "delete") {
            return Err(bad_request("on_timeout must be `delete` for a sandbox that is not persistent"));
        }
        let limit = self.world.options.max_lifetime.as_secs();
        match policy["timeout_seconds"].as_i64() {
            Some(seconds) if !(1..=limit as i64).contains(&seconds) => {
                Err(bad_request(format!("timeout_seconds must be from 1 to {limit}")))
            }
            seconds => Ok(seconds.map(|seconds| Duration::from_secs(seconds as u64))),
        }
    }

    pub(super) async fn create(&self, request: Value, key: Option<&str>, has_gpu: bool) -> Answer {
        let key = key.ok_or_else(|| error(400, "IDEMPOTENCY_KEY_REQUIRED", "Idempotency-Key is required"))?;
        let key = (has_gpu, key.to_owned());
        let _turn = self.creating.lock().await;
        if let Some(vm) = self.all().into_iter().find(|vm| vm.key == key && !vm.is_deleted()) {
            let essence =
                |request: &Value| merged(request.clone(), json!({ "wait_seconds": 0, "create_timeout_seconds": 0 }));
            if essence(&vm.request) != essence(&request) {
                return Err(error(409, "IDEMPOTENCY_KEY_REUSED", "the key was used with a different request"));
            }
            return Ok(json(202, merged(self.operation(&vm), json!({ "access_token": null }))));
        }
        check(&request, has_gpu)?;
        let is_persistent = request["persistent"] == true;
        let timeout = self.timeout(&request["lifecycle_policy"], is_persistent)?.unwrap_or(Duration::from_secs(300));
        let image = self.image(request["image"].as_str().unwrap_or("daytona-base"))?;
        self.check_account(&request)?;
        let running = self.all().iter().filter(|vm| vm.life().machine.is_some()).count();
        self.world.admit(running).map_err(|limit| match limit {
            Limit::Rate => too_fast(),
            Limit::Count => limit_exceeded("max_concurrent_vms"),
        })?;

        let disk = match &image.disk {
            Some(saved) => saved.copy().await,
            None => Disk::new(&self.world, USER),
        };
        let (now, default_action) = (self.world.now(), if is_persistent { "pause" } else { "delete" });
        let life = Life {
            status: "pending",
            since: now,
            next: None,
            timeout,
            timeout_at: now + timeout,
            on_timeout: request["lifecycle_policy"]["on_timeout"].as_str().unwrap_or(default_action).into(),
            machine: None,
            disk: Some(Arc::new(disk.map_err(internal)?)),
        };
        let (id, life) = (format!("sbx_{}", random_id(20)), Mutex::new(life));
        let (processes, tokens, ports) = Default::default();
        let vm = Arc::new(Vm { id, request, key, created: now, life, processes, tokens, ports });
        if !image.wedges_a_start() {
            self.boot(&vm).await?;
        }
        self.sandboxes.lock().insert(vm.id.clone(), vm.clone());
        let (token, expiry) = self.mint(&vm, None, Duration::from_secs(3600));
        Ok(json(202, merged(self.operation(&vm), json!({ "access_token": token, "access_token_expires_at": expiry }))))
    }

    pub(super) async fn boot(&self, vm: &Vm) -> Answer<()> {
        let disk = vm.life().disk.ok_or_else(|| error(409, "SANDBOX_START_FAILED", "the sandbox has no disk"))?;
        let memory = vm.request["memory_max_mib"].as_u64().map(|size| size << 20);
        let machine = Machine::boot(&self.world, disk, memory).await.map_err(internal)?;
        let policy = &vm.request["network_policy"];
        let (domains, blocks) = (strings(&policy["allow_domains"]), strings(&policy["allow_cidrs"]));
        // The one host that there is counts as a web server. With any list of domains, only a listed name reaches one.
        let is_allowed = if policy["allow_domains"].is_null() {
            blocks.iter().any(|block| block == "127.0.0.1/32")
        } else {
            domains.iter().any(|domain| domain == "localhost")
        };
        machine.set_online(is_allowed || (policy["block_all"] != true && domains.is_empty()));
        let (mut life, now) = (vm.life.lock(), self.world.now());
        life.machine = Some(Arc::new(machine));
        if self.world.has_quirk("slow-start") {
            life.status = if life.status == "pending" { "pending" } else { "booting" };
            life.next = Some(("running", now + Duration::from_millis(300)));
        } else {
            (life.status, life.timeout_at) = ("running", now + life.timeout);
        }
        Ok(())
    }

    fn operation(&self, vm: &Vm) -> Value {
        let described = self.describe(vm);
        let shared = ["id", "name", "status", "toolbox_proxy_url", "lifecycle_policy"];
        let shared = shared.into_iter().map(|field| (field, described[field].clone())).collect();
        merged(shared, json!({ "wait_cap_seconds": 3 }))
    }
}

fn check(request: &Value, has_gpu: bool) -> Answer<()> {
    let number = |field: &str| request[field].as_f64();
    if number("cores_max").is_some_and(|cores| cores % 0.5 != 0.0 || !(0.5..=64.0).contains(&cores)) {
        return Err(bad_request("cores_max must be a multiple of 0.5, up to 64"));
    }
    if number("memory_max_mib").is_some_and(|most| most > 131_072.0 || most < number("memory_mib").unwrap_or(1024.0)) {
        return Err(bad_request("memory_max_mib must be from memory_mib to 131072"));
    }
    let has_too_many = number("gpu").is_some_and(|count| count > 8.0);
    if has_gpu != request["gpu"].is_u64() || has_too_many || (has_gpu && request["persistent"] == true) {
        return Err(bad_request("gpu must be from 1 to 8, on a GPU sandbox that is not persistent"));
    }
    if request["gpu_type"].as_str().is_some_and(|name| !["h100", "gb10"].contains(&name)) {
        return Err(bad_request("gpu_type must be one of h100, gb10"));
    }
    if pairs(&request["env"]).iter().any(|(name, _)| name.starts_with("DAYTONA_")) {
        return Err(bad_request("env names that start with DAYTONA_ are reserved"));
    }
    let policy = &request["network_policy"];
    if !policy["allow_cidrs"].is_null() && policy["block_all"] != true && policy["allow_domains"].is_null() {
        return Err(bad_request("allow_cidrs needs block_all or allow_domains"));
    }
    Ok(())
}
