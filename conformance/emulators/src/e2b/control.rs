//! The control plane, but for creating.

use std::sync::Arc;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::templates::TEAM;
use super::{E2b, KEY, Life, Vm, coded_error, error};
use crate::api::Api;
use crate::call::{Answer, Call, Head, empty, json, merged, with_header};
use crate::world::{newest_first, random_id};

const MAX_PAGE: usize = 100;

impl E2b {
    pub(super) async fn control(&self, mut call: Call) -> Answer {
        let body = call.json().await.ok_or_else(|| error(400, "validation error: request body has an error"))?;
        let (head, segments, has_v2) = (call.head.clone(), call.head.segments(), !self.world.has_quirk("old-server"));
        // The server keeps what a sandbox was created with, its labels and variables among it.
        self.world.log(body.to_string());
        let invalid = "Invalid API key, please visit https://e2b.dev/docs/api-key for more information.";
        match head.header("x-api-key") {
            Some(KEY) => {}
            Some(_) => return Err(error(401, invalid)),
            None => return Err(error(401, "authorization header is missing")),
        }
        match (head.method(), &segments.iter().map(String::as_str).collect::<Vec<_>>()[..]) {
            ("POST", ["v2", "sandboxes"]) if has_v2 => self.create(body, head.header("idempotency-key"), true).await,
            ("POST", ["v2", "sandboxes"]) => Err(error(400, "validation error: method not allowed")),
            ("POST", ["sandboxes"]) => self.create(body, head.header("idempotency-key"), false).await,
            ("GET", ["v2", "sandboxes"]) => self.list(&head),
            ("GET", ["sandboxes", id]) => Ok(json(200, self.detail(&*self.find(id)?))),
            ("DELETE", ["sandboxes", id]) => {
                self.vanish(&self.find(id)?.id);
                self.world.release();
                Ok(empty(204))
            }
            ("POST", ["v2", "sandboxes", id, "connect"]) if has_v2 => {
                self.connect(id, self.timeout(&body["timeout"], Some(300))?, &body)
            }
            ("POST", ["sandboxes", id, "connect"]) => self.connect(id, self.timeout(&body["timeout"], None)?, &body),
            ("POST", ["sandboxes", id, "timeout"]) => {
                let timeout = Duration::from_secs(body["timeout"].as_u64().unwrap_or(0));
                self.move_end(&*self.find_running(id)?, timeout, true);
                Ok(empty(204))
            }
            ("POST", ["sandboxes", id, "pause"]) => self.pause(id),
            ("POST", ["sandboxes", id, "snapshots"]) => self.snapshot(id, &body).await,
            ("GET", ["snapshots"]) => self.snapshots(&head),
            ("DELETE", ["templates", name]) => self.delete_snapshot(name),
            _ => Err(error(404, "validation error: no matching operation was found")),
        }
    }

    fn find(&self, id: &str) -> Answer<Arc<Vm>> {
        if !id.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit()) {
            return Err(error(400, "Invalid sandbox ID"));
        }
        let missing = || error(404, format!("Sandbox \"{id}\" doesn't exist or you don't have access to it"));
        self.sandboxes.lock().get(id).cloned().ok_or_else(missing)
    }

    fn find_running(&self, id: &str) -> Answer<Arc<Vm>> {
        let vm = self.find(id)?;
        if vm.life().is_paused { Err(error(404, format!("Sandbox \"{id}\" not found"))) } else { Ok(vm) }
    }

    fn identity(&self, vm: &Vm) -> Value {
        json!({
            "templateID": vm.template.id, "alias": vm.template.alias, "sandboxID": vm.id, "clientID": "6532622b",
            "envdVersion": vm.template.envd_version,
        })
    }

    /// What a create or a connect answers.
    pub(super) fn connection(&self, vm: &Vm) -> Value {
        let access = json!({ "trafficAccessToken": vm.traffic_token, "domain": self.world.domain() });
        let size = if self.world.has_quirk("old-server") {
            Value::Null
        } else {
            json!({ "cpuCount": vm.cpus, "memoryMB": vm.memory_mb })
        };
        with_token(merged(merged(self.identity(vm), access), size), vm)
    }

    fn listed(&self, vm: &Vm) -> Value {
        let Life { started, end, is_paused, .. } = vm.life();
        let life = json!({ "startedAt": started, "endAt": end, "state": vm.state() });
        let size = json!({ "cpuCount": vm.cpus, "memoryMB": vm.memory_mb, "diskSizeMB": 10240 });
        let mut listed = merged(merged(self.identity(vm), life), size);
        if vm.request["metadata"].as_object().is_some_and(|labels| !labels.is_empty()) {
            listed["metadata"] = vm.request["metadata"].clone();
        }
        if !self.world.has_quirk("old-server") {
            listed["pausedRetentionSeconds"] = vm.request["pausedRetentionSeconds"].clone();
            listed["expiresAt"] = json!(self.retention(vm).filter(|_| is_paused).map(|kept| end + kept));
        }
        listed
    }

    fn detail(&self, vm: &Vm) -> Value {
        let on_timeout = if vm.request["autoPause"] == true { "pause" } else { "kill" };
        let more =
            json!({ "domain": self.world.domain(), "lifecycle": { "onTimeout": on_timeout, "autoResume": false } });
        with_token(merged(self.listed(vm), more), vm)
    }

    fn paged(&self, head: &Head, items: Vec<(String, Value)>) -> Answer {
        let Ok(limit @ 1..=MAX_PAGE) = head.query("limit").map_or(Ok(MAX_PAGE), |limit| limit.parse()) else {
            return Err(error(400, "validation error: limit"));
        };
        let page = self.world.page(items, head.query("nextToken").as_deref(), limit);
        let (page, next) = page.ok_or_else(|| error(400, "Invalid next token"))?;
        let reply = json(200, page.into());
        Ok(if let Some(next) = next { with_header(reply, "x-next-token", &next) } else { reply })
    }

    fn list(&self, head: &Head) -> Answer {
        let filter = head.query("metadata").map_or(Some(Vec::new()), |query| parse_filter(&query));
        let filter = filter.ok_or_else(|| error(400, "Error parsing metadata: invalid key value pair in query"))?;
        let states = head.query("state").unwrap_or("running,paused".into());
        let matches = |vm: &&Arc<Vm>| {
            states.split(',').any(|state| state == vm.state())
                && filter.iter().all(|(key, value)| vm.request["metadata"][key] == **value)
        };
        let entry = |vm: &Arc<Vm>| (newest_first(vm.life().started, &vm.id), self.listed(vm));
        self.paged(head, self.all().iter().filter(matches).map(entry).collect())
    }

    /// The plan's limit is applied in silence.
    fn move_end(&self, vm: &Vm, timeout: Duration, may_shorten: bool) {
        let (mut life, limit) = (vm.life.lock(), self.world.options.max_lifetime);
        let end = (self.world.now() + timeout.min(limit)).min(life.started + limit);
        life.end = if may_shorten { end } else { end.max(life.end) };
    }

    fn connect(&self, id: &str, timeout: Duration, body: &Value) -> Answer {
        let vm = self.find(id)?;
        if !vm.life().is_paused {
            self.move_end(&vm, timeout, false);
            return Ok(json(200, self.connection(&vm)));
        }
        if !self.world.has_room(self.running()) {
            return Err(self.full());
        }
        if body["memory"] == false {
            vm.machine.signal(-1, rustix::process::Signal::KILL);
        } else if self.world.has_quirk("frozen-envd") && !self.world.has_quirk("old-server") {
            let message = "The sandbox can only be resumed from its disk";
            let code = "sandbox_snapshot_guest_agent_unresponsive";
            return Ok(json(409, json!({ "code": 409, "message": message, "error_code": code })));
        }
        let now = self.world.now();
        *vm.life.lock() = Life { started: now, end: now + timeout, is_paused: false, run: Default::default() };
        vm.machine.freeze(false);
        Ok(json(201, self.connection(&vm)))
    }

    fn pause(&self, id: &str) -> Answer {
        let vm = self.find(id)?;
        if vm.life().is_paused {
            return Err(error(409, format!("Error pausing sandbox - sandbox '{id}' is already paused")));
        }
        vm.pause(self.world.now());
        Ok(empty(204))
    }

    async fn snapshot(&self, id: &str, body: &Value) -> Answer {
        let vm = self.find_running(id)?;

        if body["memory"] == false && !self.has_team_features() && !self.world.has_quirk("old-server") {
            let message = "Snapshots without memory (memory: false) are not enabled for this team";
            return Err(coded_error(400, "snapshot_filesystem_only_disabled", message));
        }
        let disk = vm.machine.disk.copy().await.map_err(|_| error(500, "Error creating snapshot template"))?;
        let mut template = vm.template.clone();
        (template.id, template.disk) = (random_id(20), Some(Arc::new(disk)));
        template.alias = body["name"].as_str().unwrap_or(&template.id).into();
        let (info, mut templates) = (snapshot_info(&template.id, &template.alias), self.templates.lock());
        templates.retain(|known| known.disk.is_none() || known.alias != template.alias);
        templates.push(template);
        Ok(json(201, info))
    }

    fn snapshots(&self, head: &Head) -> Answer {
        let templates = self.templates.lock().clone().into_iter().filter(|template| template.disk.is_some());
        let entries = templates.map(|template| (template.id.clone(), snapshot_info(&template.id, &template.alias)));
        self.paged(head, entries.collect())
    }

    fn delete_snapshot(&self, name: &str) -> Answer {
        let mut templates = self.templates.lock();
        let index = templates.iter().position(|template| template.disk.is_some() && template.is_called(name));
        let index = index.ok_or_else(|| error(404, format!("template '{name}' not found")))?;
        let id = &templates[index].id;
        if self.all().iter().any(|vm| vm.template.id == *id) {
            let message = format!("cannot delete template '{id}' because there are running sandboxes using it");
            return Err(error(400, message));
        }
        templates.remove(index);
        Ok(empty(204))
    }
}

fn with_token(mut object: Value, vm: &Vm) -> Value {
    if let Some(token) = &vm.token {
        object["envdAccessToken"] = json!(token);
    }
    object
}

fn snapshot_info(id: &str, alias: &str) -> Value {
    let names = Vec::from_iter((id != alias).then(|| format!("{TEAM}/{alias}")));
    json!({ "snapshotID": format!("{}:default", names.first().map_or(id, String::as_str)), "names": names })
}

/// The value has been decoded once. It is decoded again whole, and a third time in parts.
fn parse_filter(query: &str) -> Option<Vec<(String, String)>> {
    let decode = |text: &str| percent_decode_str(&text.replace('+', " ")).decode_utf8().ok().map(String::from);
    let pair = |text: &str| match text.split('=').collect::<Vec<_>>()[..] {
        [key, value] => decode(key).zip(decode(value)),
        _ => None,
    };
    decode(query)?.split('&').map(pair).collect()
}
