//! One sandbox: its size, lifetime, ports and sleep.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use sandfan_cloud::settings::time_until;
use sandfan_cloud::{Machine, lost};
use sandfan_core::{Endpoint, Error, ErrorKind, Pause, Result, Spec, async_trait, format_duration};
use sandfan_http::{Failure, Service};
use sandfan_process::Layout;

use crate::account::ENVD_PORT;
use crate::api::{Api, Described};
use crate::{E2bConfig, KIND, OnExpiry, connect};

/// Marks a sandbox whose ports anyone can reach.
pub(crate) const PUBLIC_TAG: &str = "sandfan.public";
/// Allows for the time that calls take, and for a server's clock that is given in whole seconds.
const SLACK: Duration = Duration::from_secs(2);
/// The first with a default user.
const OLDEST_ENVD: [u32; 3] = [0, 4, 0];
const MEMORY_STEP_MB: u64 = 128;

/// What a spec asks for, in E2B's units.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Size {
    pub(crate) cpus: Option<u64>,
    pub(crate) memory_mb: Option<u64>,
}

impl Size {
    pub(crate) const ADVICE: &str =
        "on E2B the size belongs to the template: build one of this size, or leave `cpus` and `memory` out";

    /// Memory is rounded up to the steps that E2B sells.
    pub(crate) fn of(spec: &Spec) -> Self {
        let resources = spec.get_resources();
        let memory_mb = resources.memory.map(|bytes| bytes.div_ceil(MEMORY_STEP_MB << 20) * MEMORY_STEP_MB);
        Self { cpus: resources.cpus.map(|cpus| cpus as u64), memory_mb }
    }
}

#[derive(Clone)]
pub(crate) struct E2bMachine(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    api: Arc<Api>,
    described: Described,
    /// How long it lasts after it has been woken.
    lifetime: Duration,
    pauses_at_expiry: bool,
    pub(crate) layout: Layout,
    pub(crate) envd: Service,
}

fn or_lost(failure: Failure) -> Error {
    if failure.error.kind() == ErrorKind::NotFound { lost() } else { failure.error }
}

impl E2bMachine {
    pub(crate) fn new(api: Arc<Api>, described: Described, config: &E2bConfig) -> Result<Self> {
        let Described { id, domain, envd_access_token, metadata, .. } = &described;
        // It becomes part of a host's name.
        if id.is_empty() || !id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            return Err(Error::new(ErrorKind::Corrupt, "E2B named a sandbox with a malformed id"));
        }
        let unguarded = "E2B gave the sandbox no access token, so anyone could use it: rebuild the template";
        let token = envd_access_token.as_ref().ok_or_else(|| Error::new(ErrorKind::Unsupported, unguarded))?;
        let envd = api.service.at(api.account.envd(id, domain.as_deref())?, connect::DIALECT);
        let envd = envd.header("e2b-sandbox-id", id)?.header("e2b-sandbox-port", &ENVD_PORT.to_string())?;
        let envd = envd.credential("x-access-token", "", token, "the sandbox's access token")?;
        let layout = metadata.layout(&config.folder);
        Ok(Self(Arc::new(Shared {
            api,
            described,
            lifetime: config.lifetime,
            pauses_at_expiry: config.on_expiry == OnExpiry::Pause,
            layout,
            envd,
        })))
    }

    fn id(&self) -> &str {
        &self.0.described.id
    }

    /// Old templates run old versions of envd. One that we cannot read counts as new.
    pub(crate) fn envd_is_before(&self, version: [u32; 3]) -> bool {
        let parts: Result<Vec<u32>, _> = self.0.described.envd_version.split('.').map(str::parse).collect();
        parts.is_ok_and(|parts| parts[..] < version[..])
    }

    async fn describe(&self) -> Result<(Described, Duration)> {
        self.0.api.get(self.id()).await?.ok_or_else(lost)
    }

    /// Finds out why the proxy does not know the sandbox, and resumes it if it was paused.
    pub(crate) async fn wake(&self) -> Result<()> {
        match self.describe().await?.0.is_paused() {
            true => self.0.api.connect(self.id(), self.0.lifetime).await.map_err(or_lost),
            false => Ok(()),
        }
    }

    /// Says why a stream broke, if it is because the sandbox has gone.
    pub(crate) async fn diagnose(&self, error: Error) -> Error {
        if matches!(self.0.api.get(self.id()).await, Ok(None)) { lost() } else { error }
    }
}

#[async_trait]
impl Machine for E2bMachine {
    fn layout(&self) -> Layout {
        self.0.layout.clone()
    }

    async fn boot(&self, spec: &Spec) -> Result<()> {
        if self.envd_is_before(OLDEST_ENVD) {
            let message = "the template is too old: build it again, which gives it envd 0.4.0 or later";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let asked = Size::of(spec);
        if asked == Size::default() {
            return Ok(());
        }
        // An older server ignores a size, and gives the template's.
        let Described { cpu_count, memory_mb, .. } = self.describe().await?.0;
        if asked.cpus.is_none_or(|_| asked.cpus == cpu_count)
            && asked.memory_mb.is_none_or(|_| asked.memory_mb == memory_mb)
        {
            return Ok(());
        }
        let given = format!("{} CPUs and {} MiB", cpu_count.unwrap_or(0), memory_mb.unwrap_or(0));
        Err(Error::new(ErrorKind::Unsupported, format!("E2B gave {given}; {}", Size::ADVICE)))
    }

    async fn keep_alive(&self, until: SystemTime) -> Result<()> {
        let wanted = time_until(until);
        self.0.api.connect(self.id(), wanted).await.map_err(or_lost)?;
        // E2B cuts the time down to the plan's limit, and reports success. A sandbox that is paused
        // there loses nothing, and gets a new allowance when it is next used.
        if self.0.pauses_at_expiry {
            return Ok(());
        }
        let (_, left) = self.describe().await?;
        if left + SLACK >= time_until(until) {
            return Ok(());
        }
        let left = format_duration(Duration::from_secs(left.as_secs()));
        Err(Error::new(ErrorKind::Unsupported, format!("the account's plan lets the sandbox run for only {left} more")))
    }

    async fn endpoint(&self, port: u16) -> Result<Endpoint> {
        let Described { id, domain, metadata, .. } = &self.0.described;
        if metadata.get(PUBLIC_TAG).is_none() {
            let fix = "name a port when the workspace is created (`ports` in a task, `--port` by hand)";
            return Err(Error::new(ErrorKind::NotFound, format!("this sandbox's ports are private: {fix}")));
        }
        Ok(Endpoint::new(self.0.api.account.port_url(id, domain.as_deref(), port), false))
    }

    async fn save_disk(&self, name: &str) -> Result<String> {
        self.0.api.snapshot(self.id(), name).await.map_err(or_lost)
    }

    fn pause(&self) -> Option<&dyn Pause> {
        Some(self)
    }
}

#[async_trait]
impl Pause for E2bMachine {
    async fn pause(&self) -> Result<()> {
        self.0.api.pause(self.id()).await.map_err(|failure| or_lost(failure).during(KIND, "pause"))
    }
}
