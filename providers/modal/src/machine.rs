//! One sandbox: its start, its end, its ports and its disk.

use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use sandfan_cloud::settings::time_until;
use sandfan_cloud::{Machine, Tags, lost};
use sandfan_core::text::one_line;
use sandfan_core::{Endpoint, Error, ErrorKind, Hint, Progress, Result, Spec, async_trait, format_duration};
use sandfan_process::Layout;
use tokio::sync::OnceCell;
use tokio::time::Instant;

use crate::control::{Control, uuid};
use crate::router::Router;
use crate::wire::*;
use crate::{ModalConfig, definition, images, parking, spending};

/// Everything in a sandbox runs as root.
pub(crate) const FOLDER: &str = "/root/sandfan";
/// The earliest that the sandbox can expire, in seconds since 1970.
pub(crate) const UNTIL_TAG: &str = "sandfan.until";
/// How long Modal can go on saying that a dead sandbox runs.
const STATUS_LAG: Duration = Duration::from_secs(45);
/// A sandbox that takes longer than this is waiting for capacity.
const PROMPT_START: Duration = Duration::from_secs(1);
/// For this long, a sandbox in the queue is not given up because Modal cannot be asked about it.
const OUTAGE: Duration = Duration::from_secs(20 * 60);
const SNAPSHOT_TIME: Duration = Duration::from_secs(15 * 60);

#[derive(Clone)]
pub(crate) struct ModalMachine(Arc<Shared>);

struct Shared {
    control: Arc<Control>,
    config: Arc<ModalConfig>,
    id: String,
    layout: Layout,
    until: Option<SystemTime>,
    parks: bool,
    router: OnceCell<Router>,
    /// Why it is gone, once it is.
    ending: OnceCell<Error>,
}

fn time(seconds: u64) -> Option<SystemTime> {
    UNIX_EPOCH.checked_add(Duration::from_secs(seconds))
}

fn why_it_ended(status: &SandboxStatus) -> Option<Error> {
    use TerminationReason::*;
    let gone = |why: &str| Error::new(ErrorKind::WorkspaceLost, format!("the sandbox no longer exists: {why}"));
    matches!(status.state(), State::Terminating | State::Terminated).then(|| match status.termination_reason() {
        Preempted => Error::new(ErrorKind::Preempted, "Modal pre-empted the sandbox, as it may any that has a GPU"),
        MemoryContention | MemoryThrashing | MemoryLimit => gone("it ran out of memory, so raise `memory`"),
        SchedulingTimeout => Error::new(ErrorKind::Preempted, "Modal found no machine for the sandbox in time"),
        SpendLimit => gone("Modal ended it, since the account has reached its spend limit"),
        UserTerminated | Timeout => lost(),
        Unspecified => gone(&one_line(format!("{} {}", status.termination_reason_str, status.message()), 500)),
    })
}

/// A sandbox that the spend limit ended before it started held no work. That is a refused create.
fn failure_to_start(error: Error) -> Error {
    match error.kind().is_gone() && spending::is_about_limit(error.message()) {
        true => spending::refusal("Modal did not start the sandbox, since the account has reached its spend limit"),
        false => error,
    }
}

/// Keeps a sandbox from parking, for as long as there is a handle to it.
async fn attend(machine: Weak<Shared>, pause: Duration) {
    loop {
        tokio::time::sleep(pause).await;
        let Some(machine) = machine.upgrade().map(ModalMachine) else { return };
        let greeted = tokio::time::timeout(pause * 2, machine.start(parking::greeting())).await;
        if matches!(greeted, Ok(Err(error)) if error.kind().is_gone()) {
            return;
        }
    }
}

impl ModalMachine {
    pub(crate) fn new(control: Arc<Control>, config: Arc<ModalConfig>, id: String, tags: &Tags) -> Self {
        let (layout, until) = (tags.layout(FOLDER), tags.get(UNTIL_TAG).and_then(|text| time(text.parse().ok()?)));
        let pause = tags.get(parking::PARK_TAG).and_then(|text| text.parse::<u32>().ok());
        let (parks, (router, ending)) = (pause.is_some(), Default::default());
        let shared = Arc::new(Shared { control, config, id, layout, until, parks, router, ending });
        pause.map(|seconds| tokio::spawn(attend(Arc::downgrade(&shared), Duration::from_secs(seconds.max(1).into()))));
        Self(shared)
    }

    pub(crate) fn parks(&self) -> bool {
        self.0.parks
    }

    /// Waits until its files are in place. If it is parking, this fails once it has gone.
    pub(crate) async fn wake(&self) -> Result<()> {
        if self.parks() { self.run(parking::greeting()).await.map(drop) } else { Ok(()) }
    }

    /// The way to its commands. It waits for as long as Modal keeps the sandbox in its queue.
    pub(crate) async fn router(&self) -> Result<&Router> {
        let Shared { control, id, router, ending, .. } = &*self.0;
        if let Some(error) = ending.get().cloned().or_else(|| control.ended().contains(id).then(lost)) {
            return Err(error);
        }
        let wait = async || {
            let started = Instant::now();
            loop {
                let reply = match control.call_if_there(SandboxGetTaskIdRequest { sandbox_id: id.clone() }).await {
                    Err(error) if error.is_retryable() && started.elapsed() < OUTAGE => Default::default(),
                    reply => reply?.ok_or_else(lost)?,
                };
                match (
                    reply.task_result.filter(|result| result.status != 0),
                    reply.task_id.filter(|task| !task.is_empty()),
                ) {
                    (Some(_), _) => return Err(self.ending().await),
                    (None, Some(task)) => return Ok(Router::new(control.clone(), task)),
                    (None, None) => {
                        tokio::time::sleep((started.elapsed() / 4).clamp(PROMPT_START / 20, PROMPT_START * 2)).await
                    }
                }
            }
        };
        router.get_or_try_init(wait).await
    }

    /// Fails if the sandbox has ended.
    async fn status(&self) -> Result<SandboxStatus> {
        let Shared { control, id, .. } = &*self.0;
        let reply = control.call_if_there(SandboxGetStatusRequest { sandbox_id: id.clone() }).await?;
        let status = reply.filter(|_| !control.ended().contains(id)).ok_or_else(lost)?.status.unwrap_or_default();
        why_it_ended(&status).map_or(Ok(status), Err)
    }

    /// Why a sandbox that is known to be gone has gone.
    pub(crate) async fn ending(&self) -> Error {
        let ask = async || {
            let started = Instant::now();
            loop {
                match self.status().await {
                    Ok(_) if started.elapsed() < STATUS_LAG => tokio::time::sleep(PROMPT_START).await,
                    Err(error) if error.kind().is_gone() => return error,
                    _ => return lost(),
                }
            }
        };
        self.0.ending.get_or_init(ask).await.clone()
    }

    /// Says why a call failed, if it is because the sandbox has gone.
    pub(crate) async fn diagnose(&self, error: Error) -> Error {
        if error.kind().is_gone() {
            return self.ending().await;
        }
        self.status().await.err().filter(|ending| ending.kind().is_gone()).unwrap_or(error)
    }
}

#[async_trait]
impl Machine for ModalMachine {
    fn layout(&self) -> Layout {
        self.0.layout.clone()
    }

    async fn boot(&self, spec: &Spec) -> Result<()> {
        let mut start = std::pin::pin!(self.router());
        if let Ok(started) = tokio::time::timeout(PROMPT_START, &mut start).await {
            return started.map(drop).map_err(failure_to_start);
        }
        let wanted = spec.get_resources().gpu.as_ref().map(|gpu| format!("a GPU ({})", definition::gpu_type(gpu)));
        spec.report(Progress::Step(format!("waiting for {}", wanted.as_deref().unwrap_or("a machine"))));
        let needed = definition::lifetime(&self.0.config, spec)
            .min(definition::MAX_LIFETIME.saturating_sub(self.0.config.queue_allowance));
        let spare = self.0.until.map_or(Duration::MAX, |until| time_until(until).saturating_sub(needed));
        match tokio::time::timeout(spare, start).await {
            Ok(started) => started.map(drop).map_err(failure_to_start),
            Err(_) => Err(Error::new(
                ErrorKind::Quota,
                "the wait for a machine may have used up some of the sandbox's lifetime",
            )),
        }
    }

    async fn keep_alive(&self, until: SystemTime) -> Result<()> {
        self.status().await?;
        let Some(end) = self.0.until.filter(|&end| end < until) else { return Ok(()) };
        let left = format_duration(Duration::from_secs(time_until(end).as_secs()));
        Err(Error::new(ErrorKind::Unsupported, format!("Modal cannot extend a sandbox, and this one ends in {left}")))
    }

    async fn endpoint(&self, port: u16) -> Result<Endpoint> {
        let Shared { control, id, .. } = &*self.0;
        let reply = control
            .call_if_there(SandboxGetTunnelsRequest { sandbox_id: id.clone(), timeout: 50.0 })
            .await?
            .ok_or_else(lost)?;
        if reply.result.is_some_and(|result| result.status() == GenericStatus::Timeout) {
            return Err(Error::new(ErrorKind::Timeout, "the sandbox's tunnels are not ready yet"));
        }
        let Some(tunnel) = reply.tunnels.iter().find(|tunnel| tunnel.container_port == u32::from(port)) else {
            let error = Error::new(ErrorKind::NotFound, format!("port {port} has no tunnel"));
            return Err(self.diagnose(error.with_hint(Hint::DeclarePort)).await);
        };
        let scheme = if control.address.is_secure() { "https" } else { "http" };
        Endpoint::checked(format!("{scheme}://{}:{}", tunnel.host, tunnel.port).trim_end_matches(":443").into())
    }

    async fn save_disk(&self, name: &str) -> Result<String> {
        let router = self.router().await?;
        // It lasts until it is removed, as on every other provider.
        let request =
            TaskSnapshotFilesystemRequest { task_id: router.task_id(), snapshot_id: uuid(), ttl_seconds: Some(-1) };
        match router.call(&router.lane().await?, request, SNAPSHOT_TIME).await {
            Ok(saved) => images::name_snapshot(&self.0.control, saved.image_id, name.into()).await,
            Err(status) => Err(self.diagnose(router.explain(&status)).await),
        }
    }
}
