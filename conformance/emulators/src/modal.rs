//! Modal's control plane and command router, for V1 sandboxes.

mod control;
mod grpc;
mod images;
mod plan;
mod protobuf;
mod router;
mod sandboxes;
mod volumes;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use futures::stream;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};

use self::grpc::{Code, Outcome, Requests, Status};
use self::images::Images;
use self::protobuf::{items, number};
use self::sandboxes::{Ending, Vm};
use crate::api::Api;
use crate::call::{Answer, Call, Head, Reply, bearer, reply};
use crate::machine::User;
use crate::world::{World, random_id};
use crate::{Sandbox, proxy};

pub(crate) const QUIRKS: &[(&str, &str)] = &[
    ("late-task", "a sandbox is scheduled a moment after it is created"),
    ("few-gpus", "there are eight GPUs, and further sandboxes wait for one"),
    ("short-tokens", "both kinds of JWT expire after 3 s"),
    ("short-streams", "a build's log stream ends with no result after each entry"),
    ("bare-lists", "listings have no tags, and hold finished sandboxes"),
    ("lagging-status", "a sandbox that has died is said to run for 2 s more"),
    ("entrypoint", "every registry image has an entry point that exits"),
    ("old-names", "only SandboxGetFromName finds a sandbox by its name"),
    ("warnings", "every reply carries a warning for the user"),
    ("preemption-notice", "a pre-empted sandbox's first process gets SIGINT, and 30 s to exit"),
    ("paid-plan", "there are 50 GPUs in place of 10, and no limit of $30 on spending"),
];
const TOKEN: [&str; 2] = ["ak-0000000000000000000000", "as-0000000000000000000000"];
/// The calls that carry secrets' values or a command's input. The rest are logged whole, in case Modal does so.
const UNLOGGED: [&str; 3] = ["SecretGetOrCreate", "TaskExecStdinWrite", "TaskExecStdinWriteStream"];
const ROOT: User = User { name: "root", id: 0, home: "/root" };
/// The secret and the volume that the account starts with.
const EXAMPLE: &str = "example";

pub(crate) struct Modal {
    world: Arc<World>,
    /// Finished ones too.
    sandboxes: Mutex<Vec<Arc<Vm>>>,
    images: Images,
    /// The ids of apps, secrets and volumes, by their prefix and name.
    names: Mutex<HashMap<(&'static str, String), String>>,
    /// The `VolumeMetadata` of each volume, by its id.
    volumes: Mutex<HashMap<String, Value>>,
    /// The variables of each secret.
    secrets: Mutex<HashMap<String, Vec<(String, String)>>>,
    /// The task that each JWT is for, if any, and when it expires.
    tokens: Mutex<HashMap<String, (String, Timestamp)>>,
    /// The answer to each create, by its idempotency key. Creates take turns here.
    creates: tokio::sync::Mutex<HashMap<String, Value>>,
    /// The emulator's own, since a tick may come from any thread.
    runtime: OnceLock<tokio::runtime::Handle>,
}

fn new_id(prefix: &str) -> String {
    format!("{prefix}-{}", random_id(22))
}

impl Modal {
    pub(crate) fn new(world: Arc<World>) -> Self {
        let (secret, volume) = (new_id("st"), new_id("vo"));
        let secrets =
            Mutex::new([(secret.clone(), vec![("EXAMPLE_TOKEN".into(), "example-token-value".into())])].into());
        let names = Mutex::new([(("st", EXAMPLE.into()), secret), (("vo", EXAMPLE.into()), volume)].into());
        let (sandboxes, images, volumes, tokens, creates, runtime) = Default::default();
        Self { world, sandboxes, images, names, volumes, secrets, tokens, creates, runtime }
    }

    fn all(&self) -> Vec<Arc<Vm>> {
        self.sandboxes.lock().clone()
    }

    /// By its own id, or its task's.
    fn find(&self, id: &str) -> Outcome<Arc<Vm>> {
        let found = self.sandboxes.lock().iter().find(|vm| vm.id == id || vm.task == id).cloned();
        found.ok_or_else(|| Code::NotFound.because(format!("No Sandbox with ID '{id}' found")))
    }

    fn mint(&self, task: &str) -> String {
        let expiry =
            self.world.now() + Duration::from_secs(if self.world.has_quirk("short-tokens") { 3 } else { 3600 });
        let claims = BASE64_URL_SAFE_NO_PAD.encode(json!({ "exp": expiry.as_second() }).to_string());
        let token = format!("e30.{claims}.{}", random_id(20));
        self.tokens.lock().insert(token.clone(), (task.into(), expiry));
        token
    }

    /// The task that a JWT is for.
    fn verify(&self, token: Option<&str>) -> Outcome<String> {
        let known = token.and_then(|token| self.tokens.lock().get(token).cloned());
        let valid = known.filter(|(_, expiry)| *expiry > self.world.now());
        valid.map(|(task, _)| task).ok_or_else(|| Code::Unauthenticated.because("Invalid or expired token"))
    }

    fn authenticate(&self, head: &Head, rpc: &str) -> Outcome<()> {
        let major =
            head.header("x-modal-client-version").and_then(|version| version.split('.').next()?.parse::<u32>().ok());
        if major.is_none_or(|major| major < 1) || head.header("x-modal-client-type").is_none() {
            return Err(Code::FailedPrecondition.because("This client version is no longer supported"));
        }
        if ["x-modal-token-id", "x-modal-token-secret"].map(|name| head.header(name)) != TOKEN.map(Some) {
            return Err(Code::Unauthenticated.because("Token not found"));
        }
        if ["SandboxListPage", "SandboxGetByName", "SandboxGetStatus"].contains(&rpc) {
            self.verify(head.header("x-modal-auth-token")).map(drop)
        } else {
            Ok(())
        }
    }

    async fn serve(self: Arc<Self>, Call { head, body }: Call) -> Outcome<Reply> {
        let [service, rpc] = head.segments().try_into().map_err(|_| Code::Unimplemented.because("Method not found"))?;
        let mut requests = Requests::new(&rpc, body);
        let request = requests.next().await?;
        if rpc != "TaskExecStdinWriteStream" {
            requests.finish().await;
        }
        if !UNLOGGED.contains(&rpc.as_str()) {
            self.world.log(format!("{rpc} {request}"));
        }
        let answer = match service.as_str() {
            "modal.client.ModalClient" => {
                self.authenticate(&head, &rpc)?;
                match rpc.as_str() {
                    "ImageJoinStreaming" => return self.follow_build(&request).await,
                    "VolumeListFiles2" => return self.list_files(&request).await,
                    _ => self.control(&rpc, &head, request).await?,
                }
            }
            "modal.task_command_router.TaskCommandRouter" => {
                let vm = self.find(&self.verify(bearer(&head))?)?;
                if rpc == "TaskExecStdioRead" {
                    return vm.exec(&request)?.read(&request).await;
                }
                self.route(&rpc, &vm, request, requests).await?
            }
            _ => return Err(Code::Unimplemented.because("Service not found")),
        };
        Ok(grpc::replies(stream::iter([protobuf::encode(&format!("{rpc}Response"), &answer)])).await)
    }

    async fn tunnel(&self, port: u16, name: &str, call: Call) -> Option<Reply> {
        let vm = self.find(name).ok()?;
        items(&vm.definition()["open_ports"]["ports"]).iter().find(|open| number(&open["port"]) == u64::from(port))?;
        proxy::forward(&*vm.machine().ok()?, port, call).await.ok()
    }
}

#[async_trait]
impl Api for Modal {
    fn environment(&self) -> BTreeMap<&'static str, String> {
        let tokens = [("MODAL_TOKEN_ID", TOKEN[0].into()), ("MODAL_TOKEN_SECRET", TOKEN[1].into())];
        [("MODAL_SERVER_URL", self.world.url()), ("MODAL_SANDBOX_V2", "0".into())].into_iter().chain(tokens).collect()
    }

    async fn answer(self: Arc<Self>, call: Call) -> Answer {
        let head = call.head.clone();
        if let Some((port, name)) = head.subdomain().and_then(proxy::port_and_name) {
            return self.tunnel(port, name, call).await.ok_or_else(|| reply(502, "", ""));
        }
        let reply = self.clone().serve(call).await.unwrap_or_else(Status::reply);
        if !self.world.has_quirk("warnings") {
            return Ok(reply);
        }
        let rpc = head.segments().pop().unwrap_or_default();
        Ok(grpc::with_warning(reply, &format!("{rpc} is deprecated")))
    }

    fn rate_limited(&self, _: &Call) -> Reply {
        Status::throttled().reply()
    }

    fn tick(&self) {
        self.schedule();
    }

    fn sandboxes(&self) -> Vec<Sandbox> {
        let show = |vm: Arc<Vm>| Sandbox { id: vm.id.clone(), state: vm.state().1.into(), request: vm.request.clone() };
        self.all().into_iter().filter(|vm| !vm.has_ended()).map(show).collect()
    }

    /// One that has a GPU is pre-empted.
    fn vanish(&self, id: &str) {
        match self.find(id) {
            Ok(vm) if vm.gpus() > 0 => vm.preempt(),
            Ok(vm) => vm.end(Ending::PLATFORM_ERROR),
            Err(_) => {}
        }
    }
}

/// Sandboxes that were given notice must be off before their disks are removed.
impl Drop for Modal {
    fn drop(&mut self) {
        self.all().iter().for_each(|vm| vm.end(Ending::PLATFORM_ERROR));
    }
}
