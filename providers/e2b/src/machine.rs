//! One sandbox: its size, lifetime, ports and sleep.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use sandfan_cloud::settings::{account_limit, time_until};
use sandfan_cloud::{Machine, lost};
use sandfan_core::{Endpoint, Error, ErrorKind, Hint, Pause, Result, Spec, async_trait, format_duration};
use sandfan_http::{Failure, Service};
use sandfan_process::Layout;
use tokio::sync::OnceCell;

use crate::account::ENVD_PORT;
use crate::api::{Api, Described, needs_memory};
use crate::{E2bConfig, KIND, OnExpiry, connect};

/// Marks a sandbox whose ports anyone can reach.
pub(crate) const PUBLIC_TAG: &str = "sandfan.public";
/// Allows for the time that calls take, and for a server's clock that is given in whole seconds.
const SLACK: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(crate) struct E2bMachine(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) api: Arc<Api>,
    pub(crate) described: Described,
    /// How long it lasts after it has been woken.
    lifetime: Duration,
    pauses_at_expiry: bool,
    /// Whether it is known to be given no secret, so that a snapshot may hold its memory.
    has_no_secrets: bool,
    pub(crate) layout: Layout,
    pub(crate) envd: Service,
    pub(crate) envd_for_input: Service,
    pub(crate) login_path: OnceCell<Option<String>>,
}

fn or_lost(failure: Failure) -> Error {
    if failure.error.kind() == ErrorKind::NotFound { lost() } else { failure.error }
}

impl E2bMachine {
    pub(crate) fn new(api: Arc<Api>, described: Described, config: &E2bConfig, has_no_secrets: bool) -> Result<Self> {
        let Described { id, domain, envd_access_token, metadata, .. } = &described;
        // It becomes part of a host's name.
        if id.is_empty() || !id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            return Err(Error::new(ErrorKind::Corrupt, "E2B named a sandbox with a malformed id"));
        }
        let unguarded = "E2B gave the sandbox no access token, so anyone could use it: rebuild the template";
        let token = envd_access_token.as_ref().ok_or_else(|| Error::new(ErrorKind::Unsupported, unguarded))?;
        let connect = |dialect| {
            let envd = api.service.at(api.account.envd(id, domain.as_deref())?, dialect);
            let envd = envd.header("e2b-sandbox-id", id)?.header("e2b-sandbox-port", &ENVD_PORT.to_string())?;
            envd.credential("x-access-token", "", token, "the sandbox's access token")
        };
        let (envd, envd_for_input) = (connect(connect::DIALECT)?, connect(connect::INPUT_DIALECT)?);
        let layout = metadata.layout(&config.folder);
        Ok(Self(Arc::new(Shared {
            api,
            described,
            lifetime: config.lifetime,
            pauses_at_expiry: config.on_expiry == OnExpiry::Pause,
            has_no_secrets,
            layout,
            envd,
            envd_for_input,
            login_path: OnceCell::new(),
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

    pub(crate) async fn describe(&self) -> Result<(Described, Duration)> {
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
        self.check_size(spec).await?;
        self.warn_of_little_memory(spec).await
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
            let error = Error::new(ErrorKind::NotFound, "this sandbox's ports are private");
            return Err(error.with_hint(Hint::DeclarePort));
        }
        Ok(Endpoint::new(self.0.api.account.port_url(id, domain.as_deref(), port), false))
    }

    async fn save_disk(&self, name: &str) -> Result<String> {
        let save = |with_memory| self.0.api.snapshot(self.id(), name, with_memory);
        match save(false).await {
            Err(failure) if needs_memory(&failure) && self.0.has_no_secrets => save(true).await.map_err(or_lost),
            Err(failure) if needs_memory(&failure) => {
                let advice = "this sandbox's memory may hold secrets, so ask E2B for snapshots without memory";
                Err(account_limit(failure.error.message(), advice))
            }
            saved => saved.map_err(or_lost),
        }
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
