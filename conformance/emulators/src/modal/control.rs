//! The control plane's calls.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::grpc::{Code, Outcome};
use super::protobuf::{entries, items, number, text};
use super::sandboxes::{Ending, Vm};
use super::{Modal, new_id};
use crate::call::Head;
use crate::world::newest_first;

impl Modal {
    /// Looks an object up by name, or makes it, as the request's creation type says.
    pub(super) fn get_or_create(&self, prefix: &'static str, name: &Value, request: &Value) -> Outcome<(String, bool)> {
        let (key, mut names) = ((prefix, text(name).to_owned()), self.names.lock());
        match (number(&request["object_creation_type"]), names.get(&key)) {
            (0 | 1, Some(id)) => Ok((id.clone(), false)),
            (0, None) => Err(Code::NotFound.because(format!("'{}' not found in environment 'main'", key.1))),
            (2, Some(_)) => Err(Code::AlreadyExists.because(format!("'{}' already exists", key.1))),
            (1..=3, _) => Ok((names.entry(key).insert_entry(new_id(prefix)).get().clone(), true)),
            _ => Ok((new_id(prefix), true)),
        }
    }

    pub(super) fn knows(&self, id: &Value) -> Outcome<()> {
        let is_known = self.names.lock().values().any(|known| known == id);
        is_known.then_some(()).ok_or_else(|| Code::NotFound.because(format!("{id} not found")))
    }

    /// The newest first.
    fn listed(&self, request: &Value) -> Vec<Arc<Vm>> {
        let has_tags = |vm: &Vm| items(&request["tags"]).iter().all(|tag| items(&vm.request["tags"]).contains(tag));
        let is_shown = |vm: &Vm| vm.ending().is_none() || self.world.has_quirk("bare-lists");
        let newest_first = self.all().into_iter().rev();
        newest_first.filter(|vm| vm.request["app_id"] == request["app_id"] && has_tags(vm) && is_shown(vm)).collect()
    }

    fn describe(&self, vm: &Vm) -> Value {
        json!({
            "id": vm.id,
            "created_at": vm.created.as_duration().as_secs_f64(),
            "task_info": { "id": vm.task, "result": vm.result() },
            "app_id": vm.request["app_id"],
            "tags": Some(&vm.request["tags"]).filter(|_| !self.world.has_quirk("bare-lists")),
            "name": vm.definition()["name"],
            "status": vm.status(),
        })
    }

    pub(super) async fn control(self: &Arc<Self>, rpc: &str, head: &Head, request: Value) -> Outcome {
        let sandbox = || self.find(text(&request["sandbox_id"]));
        Ok(match rpc {
            "ClientHello" => json!({}),
            "AuthTokenGet" => json!({ "token": self.mint("") }),
            "EnvironmentGetOrCreate" => json!({
                "environment_id": "en-0000000000000000000000",
                "metadata": { "name": "main", "settings": { "image_builder_version": "2025.06" } },
            }),
            "AppGetOrCreate" => json!({ "app_id": self.get_or_create("ap", &request["app_name"], &request)?.0 }),
            _ if rpc.starts_with("Volume") => self.about_volumes(rpc, &request)?,
            "SecretGetOrCreate" => {
                let (id, is_new) = self.get_or_create("st", &request["deployment_name"], &request)?;
                if is_new {
                    self.secrets.lock().insert(id.clone(), entries(&request["env_dict"]).collect());
                }
                json!({ "secret_id": id })
            }
            "SandboxCreate" => {
                let key = head.header("x-idempotency-key").map_or(new_id(""), Into::into);
                let mut creates = self.creates.lock().await;
                if !creates.contains_key(&key) {
                    creates.insert(key.clone(), json!({ "sandbox_id": self.create(request)? }));
                }
                creates[&key].clone()
            }
            "SandboxGetTaskId" => {
                let vm = sandbox()?;
                json!({ "task_id": vm.has_started().then_some(&vm.task), "task_result": vm.result() })
            }
            "SandboxWait" => {
                let (vm, patience) = (sandbox()?, request["timeout"].as_f64().unwrap_or_default().clamp(0.0, 55.0));
                let ends = async {
                    while vm.ending().is_none() {
                        tokio::time::sleep(Duration::from_millis(20)).await;
                    }
                };
                tokio::time::timeout(Duration::from_secs_f64(patience), ends).await.ok();
                json!({ "result": vm.result() })
            }
            "SandboxTerminate" => sandbox().map(|vm| vm.end(Ending::USER_TERMINATED)).map(|()| json!({}))?,
            "SandboxGetStatus" => json!({ "status": sandbox()?.status() }),
            "SandboxTagsGet" => json!({ "tags": sandbox()?.request["tags"] }),
            "SandboxGetTunnels" => {
                let vm = sandbox()?;
                let tunnel = |open: &Value| json!({ "host": format!("{}-{}.localhost", open["port"], vm.id), "port": self.world.port, "container_port": open["port"] });
                json!({ "tunnels": Vec::from_iter(items(&vm.definition()["open_ports"]["ports"]).iter().map(tunnel)) })
            }
            "SandboxGetByName" if self.world.has_quirk("old-names") => {
                return Err(Code::NotFound.because("Sandbox not found"));
            }
            "SandboxGetByName" | "SandboxGetFromName" => {
                let (app, _) = self.get_or_create("ap", &request["app_name"], &Value::Null)?;
                let name = request.get("name").unwrap_or(&request["sandbox_name"]);
                let vm =
                    self.holder_of(&app.into(), name).ok_or_else(|| Code::NotFound.because("Sandbox not found"))?;
                json!({ "sandbox": { "sandbox": self.describe(&vm) }, "sandbox_id": vm.id })
            }
            "SandboxList" => {
                let before = request["before_timestamp"].as_f64().unwrap_or(f64::MAX);
                let older =
                    self.listed(&request).into_iter().filter(|vm| vm.created.as_duration().as_secs_f64() < before);
                let page = older.filter(|vm| vm.ending().is_none()).take(self.world.options.page_size);
                json!({ "sandboxes": Vec::from_iter(page.map(|vm| self.describe(&vm))) })
            }
            "SandboxListPage" => {
                let entry = |vm: Arc<Vm>| (newest_first(vm.created, &vm.id), json!({ "sandbox": self.describe(&vm) }));
                let (page, next) = self.page(self.listed(&request).into_iter().map(entry).collect(), &request)?;
                json!({ "sandboxes": page, "next_page_token": next })
            }
            "TaskGetCommandRouterAccess" => match self.find(text(&request["task_id"]))? {
                vm if vm.ending().is_some() => {
                    return Err(Code::FailedPrecondition.because("Task has already finished"));
                }
                vm => json!({ "jwt": self.mint(&vm.task), "url": self.world.url() }),
            },
            _ => self.about_images(rpc, request)?,
        })
    }

    pub(super) fn page(&self, entries: Vec<(String, Value)>, request: &Value) -> Outcome<(Vec<Value>, Option<String>)> {
        let page = self.world.page(entries, request["page_token"].as_str().filter(|token| !token.is_empty()), 100);
        page.ok_or_else(|| Code::InvalidArgument.because("Invalid page token"))
    }
}
