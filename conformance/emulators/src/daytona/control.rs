//! The control plane's routes, and all about sandboxes but their making.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::Instant;

use super::{Daytona, SEARCH_LAG, Vm, bad_request, error, not_found};
use crate::call::{Answer, Call, Head, json, merged, pairs};
use crate::world::newest_first;

const RESERVED_PORTS: [u16; 3] = [2280, 2281, 22220];

impl Daytona {
    pub(super) async fn control(&self, path: &[&str], mut call: Call) -> Answer {
        let body = call.json().await.ok_or_else(|| bad_request("the body is not a JSON object"))?;
        let head = &call.head;
        // The audit log has each call, and a sandbox's record its labels and variables.
        self.world.log(body.to_string());
        self.authorize(head.method(), path)?;
        match (head.method(), path) {
            ("GET", ["api-keys", "current"]) => Ok(json(200, self.describe_key())),
            ("POST", ["sandboxes"]) => self.create(body, head.header("idempotency-key"), false).await,
            ("POST", ["sandboxes", "gpu"]) => self.create(body, head.header("idempotency-key"), true).await,
            ("GET", ["sandboxes"]) if self.world.has_quirk("no-search") => self.list(head, false),
            ("GET", ["sandboxes"]) => Err(error(410, "GONE", "use /sandboxes/search")),
            ("GET", ["sandboxes", "search"]) if self.world.has_quirk("no-search") => {
                Err(error(501, "SEARCH_NOT_CONFIGURED", "search is not configured"))
            }
            ("GET", ["sandboxes", "search"]) => self.list(head, true),
            ("GET", ["sandboxes", "batch-wait"]) => {
                let found: Vec<_> =
                    head.query("ids").unwrap_or_default().split(',').filter_map(|id| self.find(id).ok()).collect();
                let described = futures::future::join_all(found.iter().map(|vm| self.wait(vm, head))).await;
                let unlabelled = described.into_iter().map(|one| merged(one, json!({ "labels": null })));
                Ok(json(200, json!({ "sandboxes": Value::from_iter(unlabelled) })))
            }
            ("GET", ["sandboxes", id]) => Ok(json(200, self.wait(&*self.find(id)?, head).await)),
            ("DELETE", ["sandboxes", id]) => {
                let vm = self.find(id)?;
                self.delete(&vm);
                Ok(accepted(&vm))
            }
            (method, ["sandboxes", id, rest @ ..]) => self.act(method, &self.find(id)?, rest, &body).await,
            (method, ["images", rest @ ..]) => self.images(method, rest, head, &body).await,
            _ => Err(not_found("no such route")),
        }
    }

    fn describe_key(&self) -> Value {
        json!({
            "id": "key_1", "name": "emulated", "created_at": self.world.now(), "project_id": "prj_1",
            "sync_to_v0": true, "project_permissions": self.permissions(),
            "context": { "org_id": "org_1", "org_name": "emulated", "project_name": "default" },
        })
    }

    pub(super) fn describe(&self, vm: &Vm) -> Value {
        let (life, request) = (vm.life(), &vm.request);
        let or = |field: &str, default: Value| request.get(field).cloned().unwrap_or(default);
        json!({
            "id": vm.id, "name": or("name", vm.id.as_str().into()), "status": life.status, "labels": or("labels", json!({})),
            "class": if vm.key.0 { "gpu" } else { "linux" }, "gpu_count": request["gpu"], "gpu_type": request["gpu_type"],
            "cpu": or("cpu", 0.5.into()), "cores_max": or("cores_max", 16.into()), "memory_mib": or("memory_mib", 1024.into()),
            "disk_mib": 10240, "port_map": [], "region_id": or("region_id", "earth".into()), "created_at": vm.created,
            "persistent": request["persistent"] == true, "toolbox_proxy_url": format!("{}/toolbox", self.world.url()),
            "error": (life.status == "lost").then_some("the sandbox's runner stopped responding"),
            "lifecycle_policy": {
                "timeout_seconds": life.timeout.as_secs(), "timeout_at": life.timeout_at, "on_timeout": life.on_timeout,
                "wake_on_request": false,
            },
        })
    }

    /// A long poll. It also ends at any state from which the sandbox will not get there by itself.
    async fn wait(&self, vm: &Vm, head: &Head) -> Value {
        let deadline = Instant::now() + Duration::from_millis(head.number("timeout_ms", 0));
        let is_there = || match (vm.life().status, head.query("wait"), head.query("wait_exact")) {
            (status, _, Some(wanted)) => status == wanted,
            (status, Some(wanted), _) => {
                status == wanted || ["stopped", "deleting", "deleted", "failed", "lost"].contains(&status)
            }
            _ => true,
        };
        while !is_there() && Instant::now() < deadline {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        self.describe(vm)
    }

    /// Search shows the past: it misses new sandboxes, and has deleted ones as running.
    fn list(&self, head: &Head, is_search: bool) -> Answer {
        let labels = match head.query("labels") {
            Some(text) if is_search => serde_json::from_str(&text),
            _ => Ok(Value::Null),
        };
        let labels = pairs(&labels.map_err(|_| bad_request("labels must be a JSON object"))?);
        let then = self.world.now() - if is_search { SEARCH_LAG } else { Duration::ZERO };
        let entry = |vm: Arc<Vm>| {
            let was_there = vm.created <= then && (!vm.is_deleted() || vm.life().since > then);
            let key = newest_first(vm.created, &vm.id);
            let status = if vm.is_deleted() { "running" } else { vm.life().status };
            let matches = labels.iter().all(|(key, value)| vm.request["labels"][key] == **value);
            (was_there && matches)
                .then(|| (key.clone(), merged(self.describe(&vm), json!({ "cursor": key, "status": status }))))
        };
        let entries: Vec<_> = self.all().into_iter().filter_map(entry).collect();
        Ok(json(200, self.page("sandboxes", entries, head)?))
    }

    pub(super) fn page(&self, field: &str, entries: Vec<(String, Value)>, head: &Head) -> Answer<Value> {
        let limit = head.number("limit", 100usize).clamp(1, 200);
        // Only a search counts what it has found.
        let is_search = head.segments().last().is_some_and(|last| last == "search");
        let total = if is_search { json!({ "total": entries.len(), "total_relation": "eq" }) } else { Value::Null };
        let page = self.world.page(entries, head.query("cursor").as_deref(), limit);
        let (page, next) = page.ok_or_else(|| error(400, "INVALID_CURSOR", "the cursor is not valid"))?;
        Ok(merged(json!({ field: page, "next_cursor": next }), total))
    }

    async fn act(&self, method: &str, vm: &Arc<Vm>, path: &[&str], body: &Value) -> Answer {
        let (status, now, is_persistent) = (vm.life().status, self.world.now(), vm.request["persistent"] == true);
        if vm.life().disk.is_none() {
            return Err(error(409, "SANDBOX_NOT_RUNNING", format!("the sandbox is {status}")));
        }
        let seconds = |field: &str, default| Duration::from_secs(body[field].as_u64().unwrap_or(default));
        let port = |text: &str| {
            let port = text.parse().ok().filter(|port| !RESERVED_PORTS.contains(port));
            port.ok_or_else(|| bad_request(format!("port {text} is reserved or invalid")))
        };
        let link = |port, name: &str| format!("http://{port}-{name}.{}/", self.world.domain());
        match (method, path) {
            ("POST", ["access-token"]) => {
                let (token, expiry) = self.mint(vm, None, seconds("ttl_seconds", 3600).min(Duration::from_secs(86400)));
                let minted = json!({ "access_token": token, "expires_at": expiry, "operations": ["toolbox"] });
                Ok(json(201, merged(minted, json!({ "token_type": "Bearer" }))))
            }
            ("PATCH", ["lifecycle-policy"]) => {
                if let Some(timeout) = self.timeout(body, is_persistent)? {
                    let mut life = vm.life.lock();
                    (life.timeout, life.timeout_at) = (timeout, now + timeout);
                }
                Ok(json(200, json!({ "id": vm.id, "lifecycle_policy": self.describe(vm)["lifecycle_policy"] })))
            }
            ("POST", [change @ ("pause" | "resume" | "stop" | "start")]) => {
                let _turn = self.creating.lock().await;
                match (*change, vm.life().status) {
                    _ if !is_persistent => return Err(error(409, "CONFLICT", "the sandbox is not persistent")),
                    ("pause", "running") => vm.enter("paused", now),
                    ("resume", "paused") => vm.enter("running", now),
                    ("stop", "running" | "paused") => vm.enter("stopped", now),
                    ("start", "stopped") => self.boot(vm).await?,
                    (_, "pending" | "booting") => {
                        return Err(error(409, "SANDBOX_TRANSITION_IN_PROGRESS", "try again"));
                    }
                    (_, status) => {
                        return Err(error(409, "CONFLICT", format!("cannot {change} a sandbox that is {status}")));
                    }
                }
                Ok(accepted(vm))
            }
            ("POST", ["images"]) => self.capture(vm, body).await,
            ("PUT" | "GET", ["ports", text]) => {
                let port = port(text)?;
                let mut ports = vm.ports.lock();
                if method == "PUT" {
                    ports.insert(port, body["public"] == true);
                }
                let is_public = ports.get(&port).ok_or_else(|| not_found("the port is not exposed"))?;
                let url = link(port, &vm.id);
                Ok(json(200, json!({ "port": port, "public": is_public, "url": url, "created_at": now })))
            }
            ("POST", ["ports", text, "signed-preview-urls"]) => {
                let (port, life) = (port(text)?, seconds("expires_in_seconds", 60));
                if !(1..=7 * 86400).contains(&life.as_secs()) {
                    return Err(bad_request("expires_in_seconds must be from 1 to 604800"));
                }
                let (token, expiry) = self.mint(vm, Some(port), life);
                Ok(json(201, json!({ "url": link(port, &token), "token": token, "expires_at": expiry })))
            }
            _ => Err(not_found("no such route")),
        }
    }
}

fn accepted(vm: &Vm) -> crate::call::Reply {
    json(202, json!({ "id": vm.id, "status": vm.life().status }))
}
