//! A sandbox's life: queued, started, ended.

use std::collections::HashMap;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use jiff::Timestamp;
use parking_lot::Mutex;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::grpc::{Code, Outcome, Status};
use super::images::Image;
use super::protobuf::{items, number, text};
use super::router::Exec;
use super::{Modal, new_id};
use crate::call::strings;
use crate::machine::{Machine, PATH, Spawn};
use crate::world::{Limit, World};

const GPU_TYPES: [&str; 10] = ["T4", "L4", "A10", "L40S", "A100", "RTX-PRO-6000", "H100", "H200", "B200", "B300"];
/// How long a sandbox has after notice of its pre-emption.
const GRACE: Duration = Duration::from_secs(30);
/// Where Modal puts programs of its own.
const TOOLS: &str = "/__modal/.bin";

/// A `TerminationReason`, its name, and the `GenericStatus` that goes with it.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Ending(u8, &'static str, u8);

impl Ending {
    const EXITED: Self = Self(1, "exited", 1);
    const FAILED: Self = Self(2, "failed", 2);
    const START_FAILED: Self = Self(3, "start_failed", 5);
    pub(super) const USER_TERMINATED: Self = Self(4, "user_terminated", 3);
    const PREEMPTED: Self = Self(5, "preempted", 3);
    const MEMORY_LIMIT: Self = Self(8, "memory_limit", 10);
    const TIMEOUT: Self = Self(9, "timeout", 4);
    pub(super) const PLATFORM_ERROR: Self = Self(11, "platform_error", 6);
    const SPEND_LIMIT: Self = Self(13, "spend_limit", 3);
}

pub(super) struct Vm {
    pub(super) id: String,
    pub(super) task: String,
    pub(super) request: Value,
    pub(super) created: Timestamp,
    pub(super) env: Vec<(String, String)>,
    pub(super) execs: Mutex<HashMap<String, Arc<Exec>>>,
    /// The image that each snapshot became. Starts and snapshots take turns here.
    pub(super) snapshots: tokio::sync::Mutex<HashMap<String, String>>,
    pub(super) image: Image,
    world: Arc<World>,
    life: Mutex<Life>,
}

#[derive(Clone, Default)]
struct Life {
    is_scheduled: bool,
    deadline: Option<Timestamp>,
    machine: Option<Arc<Machine>>,
    /// The pid of its first command.
    first: i32,
    /// When it is ended, if it has had notice.
    preempted_at: Option<Timestamp>,
    /// With the time from which the control plane knows.
    ending: Option<(Ending, Timestamp)>,
}

impl Vm {
    fn life(&self) -> Life {
        self.life.lock().clone()
    }

    pub(super) fn definition(&self) -> &Value {
        &self.request["definition"]
    }

    pub(super) fn gpus(&self) -> u64 {
        number(&self.definition()["resources"]["gpu_config"]["count"])
    }

    pub(super) fn has_started(&self) -> bool {
        self.life().deadline.is_some()
    }

    pub(super) fn has_ended(&self) -> bool {
        self.life().ending.is_some()
    }

    pub(super) fn hours_run(&self) -> f64 {
        let Life { deadline: Some(deadline), ending, .. } = self.life() else { return 0.0 };
        let start = deadline - self.timeout();
        let end = ending.map_or(self.world.now(), |(_, known)| known).min(deadline);
        end.duration_since(start).as_secs_f64() / 3600.0
    }

    fn timeout(&self) -> Duration {
        Duration::from_secs(number(&self.definition()["timeout_secs"]))
    }

    /// How it ended, as far as the control plane knows.
    pub(super) fn ending(&self) -> Option<Ending> {
        self.life().ending.filter(|(_, known)| *known <= self.world.now()).map(|(ending, _)| ending)
    }

    pub(super) fn machine(&self) -> Outcome<Arc<Machine>> {
        self.life().machine.ok_or_else(|| Code::FailedPrecondition.because("Sandbox is shutting down"))
    }

    pub(super) fn state(&self) -> (u8, &'static str) {
        match self.life() {
            _ if self.ending().is_some() => (6, "terminated"),
            Life { deadline: Some(_), .. } => (4, "ready"),
            Life { is_scheduled: true, .. } => (3, "starting"),
            _ => (1, "created"),
        }
    }

    pub(super) fn status(&self) -> Value {
        let ((state, name), ending) = (self.state(), self.ending());
        json!({
            "state": state, "state_str": name, "is_running": state == 4,
            "termination_reason": ending.map(|ending| ending.0), "termination_reason_str": ending.map(|ending| ending.1),
        })
    }

    pub(super) fn result(&self) -> Option<Value> {
        let Ending(_, name, status) = self.ending()?;
        Some(json!({ "status": status, "exception": name, "exitcode": u8::from(status != 1) }))
    }

    pub(super) fn end(&self, ending: Ending) {
        let mut life = self.life.lock();
        if life.ending.is_none() {
            let lag = Duration::from_secs(if self.world.has_quirk("lagging-status") { 2 } else { 0 });
            life.ending = Some((ending, self.world.now() + lag));
            if let Some(machine) = life.machine.take() {
                machine.switch_off();
            }
            self.execs.lock().clear();
            self.world.release();
        }
    }

    /// Modal documents a notice only for its Functions, so by default there is none.
    pub(super) fn preempt(&self) {
        match self.life() {
            Life { machine: Some(machine), first, .. } if self.world.has_quirk("preemption-notice") => {
                self.life.lock().preempted_at.get_or_insert(self.world.now() + GRACE);
                machine.signal(first, Signal::INT);
            }
            _ => self.end(Ending::PREEMPTED),
        }
    }

    /// Why it has to end at `now`, if it does.
    fn due(&self, now: Timestamp) -> Option<Ending> {
        match self.life() {
            Life { deadline: Some(time), .. } if time <= now => Some(Ending::TIMEOUT),
            Life { preempted_at: Some(time), .. } if time <= now => Some(Ending::PREEMPTED),
            _ => None,
        }
    }

    /// A command with the sandbox's variables.
    pub(super) fn command(&self, machine: &Machine, argv: Vec<String>) -> Spawn {
        let mut spawn = machine.command(argv);
        spawn.env.extend([("PATH".into(), format!("{PATH}:{TOOLS}"))].into_iter().chain(self.env.clone()));
        spawn
    }

    /// Starts the machine, and waits for its first command to end.
    async fn run(&self) -> io::Result<Ending> {
        let (definition, mut disk) = (self.definition(), self.image.disk.copy().await?);
        let (tools, gpu) = (self.world.folder().join(&self.id), &definition["resources"]["gpu_config"]);
        fs::create_dir(&tools)?;
        if self.gpus() > 0 {
            let names = format!("echo NVIDIA {}\n", text(&gpu["gpu_type"])).repeat(self.gpus() as usize);
            fs::write(tools.join("nvidia-smi"), format!("#!/bin/sh\n{names}"))?;
            fs::set_permissions(tools.join("nvidia-smi"), fs::Permissions::from_mode(0o755))?;
        }
        disk.extras.push((tools, TOOLS.into()));
        for mount in items(&definition["volume_mounts"]) {
            let folder = self.world.folder().join(text(&mount["volume_id"]));
            fs::create_dir_all(&folder)?;
            disk.extras.push((folder, text(&mount["mount_path"]).into()));
        }
        let memory = Some(number(&definition["resources"]["memory_mb_max"]) << 20).filter(|&limit| limit > 0);
        let machine = Arc::new(Machine::boot(&self.world, Arc::new(disk), memory).await?);
        machine.set_online(number(&definition["network_access"]["network_access_type"]) <= 1);
        let mut argv = [self.image.entrypoint.clone(), strings(&definition["entrypoint_args"])].concat();
        if argv.is_empty() {
            argv.push("bash".into());
        }
        let first = machine.spawn(self.command(&machine, argv)).await?;
        if let Life { ending: None, deadline, machine: slot, first: pid, .. } = &mut *self.life.lock() {
            *deadline = Some(self.world.now() + self.timeout());
            *pid = first.pid;
            *slot = Some(machine.clone());
        } else {
            machine.switch_off();
        }
        Ok(match first.exit.await {
            _ if machine.disk.has_oom_kill() => Ending::MEMORY_LIMIT,
            _ if self.life().preempted_at.is_some() => Ending::PREEMPTED,
            status if status.success() => Ending::EXITED,
            _ => Ending::FAILED,
        })
    }
}

impl Modal {
    pub(super) fn holder_of(&self, app: &Value, name: &Value) -> Option<Arc<Vm>> {
        let holds =
            |vm: &Arc<Vm>| vm.request["app_id"] == *app && vm.definition()["name"] == *name && vm.ending().is_none();
        self.all().into_iter().find(holds).filter(|_| !text(name).is_empty())
    }

    pub(super) fn variables_of(&self, secret: &Value) -> Outcome<Vec<(String, String)>> {
        self.secrets.lock().get(text(secret)).cloned().ok_or_else(|| Code::NotFound.because("Secret not found"))
    }

    fn check(&self, definition: &Value) -> Outcome<()> {
        let (gpu, network) = (&definition["resources"]["gpu_config"], &definition["network_access"]);
        let (kind, longest) = (text(&gpu["gpu_type"]), self.world.options.max_lifetime.as_secs());
        let is_plain = kind.chars().all(|char| char.is_ascii_alphanumeric() || "-!+".contains(char));
        let is_gpu = is_plain && GPU_TYPES.iter().any(|known| kind.starts_with(known)) && number(&gpu["count"]) <= 8;
        let is_region = |region: &String| {
            ["us", "eu", "ap", "uk", "ca", "me", "sa", "af"].iter().any(|area| region.starts_with(area))
        };
        let problem = if !(10..=longest).contains(&number(&definition["timeout_secs"])) {
            format!("Timeout must be between 10s and {longest}s")
        } else if gpu["count"].is_number() && !is_gpu {
            format!("{kind:?} is not a valid GPU type, or there are too many")
        } else if !strings(&definition["scheduler_placement"]["regions"]).iter().all(is_region) {
            "Regions are not supported".into()
        } else if network["network_access_type"] == 2 && definition["open_ports"]["ports"].is_array() {
            "Cannot specify open ports when the network is blocked".into()
        } else if !strings(&network["allowed_cidrs"]).iter().all(|block| block.contains('/')) {
            "Invalid CIDR".into()
        } else {
            return items(&definition["volume_mounts"]).iter().try_for_each(|mount| self.knows(&mount["volume_id"]));
        };
        Err(Code::InvalidArgument.because(problem))
    }

    pub(super) fn create(&self, request: Value) -> Outcome<String> {
        let definition = &request["definition"];
        self.knows(&request["app_id"]).and(self.check(definition))?;
        self.check_spending()?;
        let image = self.images.get(&definition["image_id"])?;
        let mut env = Vec::new();
        for secret in items(&definition["secret_ids"]) {
            env.extend(self.variables_of(secret)?);
        }
        if self.holder_of(&request["app_id"], &definition["name"]).is_some() {
            return Err(Code::AlreadyExists.because("A Sandbox with this name is already running"));
        }
        self.world.admit(self.all().iter().filter(|vm| !vm.has_ended()).count()).map_err(|limit| match limit {
            Limit::Rate => Status::throttled(),
            Limit::Count => Code::ResourceExhausted.because("The workspace has reached its limit of containers"),
        })?;
        let id = new_id("sb");
        let task = new_id("ta");
        let world = self.world.clone();
        let (execs, snapshots, life) = Default::default();
        let vm = Vm { id: id.clone(), task, request, created: world.now(), env, execs, snapshots, image, world, life };
        self.sandboxes.lock().push(Arc::new(vm));
        self.runtime.get_or_init(tokio::runtime::Handle::current);
        self.schedule();
        Ok(id)
    }

    /// Ends the sandboxes whose time or money is up, and starts those for which there is room.
    pub(super) fn schedule(&self) {
        let unpaid = self.is_out_of_money().then_some(Ending::SPEND_LIMIT);
        let (now, sandboxes) = (self.world.now(), self.sandboxes.lock());
        let live = || sandboxes.iter().filter(|vm| !vm.has_ended());
        for vm in live() {
            if let Some(ending) = vm.due(now).or(unpaid) {
                vm.end(ending);
            }
        }
        let Some(runtime) = self.runtime.get() else { return };
        let mut busy: u64 = live().filter(|vm| vm.life().is_scheduled).map(|vm| vm.gpus()).sum();
        let delay = Duration::from_millis(if self.world.has_quirk("late-task") { 200 } else { 0 });
        for vm in live().filter(|vm| !vm.life().is_scheduled && vm.created + delay <= now) {
            if busy + vm.gpus() <= self.max_gpus() {
                (busy, vm.life.lock().is_scheduled) = (busy + vm.gpus(), true);
                let vm = vm.clone();
                runtime.spawn(async move { vm.end(vm.run().await.unwrap_or(Ending::START_FAILED)) });
            }
        }
    }
}
