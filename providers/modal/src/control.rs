//! Calls to the control plane.

use std::collections::HashSet;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use sandfan_cloud::Renewed;
use sandfan_core::{Cancel, Error, ErrorKind, Result, random_token};
use sandfan_http::{Address, Pacer};
use tonic::metadata::{AsciiMetadataValue, MetadataMap};
use tonic::transport::{Channel, ClientTlsConfig};
use tonic::{Code, Status, Streaming};

use crate::account::Account;
use crate::rpc::{self, DEADLINE, Tries, header, once, within};
use crate::wire::{AuthTokenGetRequest, Rpc};
use crate::{ModalConfig, connection};

/// A token is renewed after this long, or as soon as it is refused.
pub(crate) const TOKEN_LIFE: Duration = Duration::from_secs(600);

pub(crate) struct Control {
    pub(crate) account: Account,
    pub(crate) address: Address,
    pub(crate) tls: ClientTlsConfig,
    channel: Channel,
    headers: MetadataMap,
    token: Renewed<AsciiMetadataValue>,
    /// The sandboxes that we have terminated, which Modal may report as running for a while.
    ended: Mutex<HashSet<String>>,
}

/// A random UUID, for a call that must take effect once.
pub(crate) fn uuid() -> String {
    let hex = random_token(16);
    format!("{}-{}-4{}-8{}-{}", &hex[..8], &hex[8..12], &hex[13..16], &hex[17..20], &hex[20..])
}

impl Control {
    /// Connects to the first server that answers.
    pub(crate) async fn connect(config: &ModalConfig) -> Result<Self> {
        let account = Account::find(config)?;
        let mut headers = MetadataMap::new();
        let Account { token_id, token_secret, .. } = &account;
        headers.insert("x-modal-token-id", header(token_id.value.expose(), &token_id.origin)?);
        headers.insert("x-modal-token-secret", header(token_secret.value.expose(), &token_secret.origin)?);
        headers.insert("x-modal-client-type", config.client_type.into());
        headers.insert("x-modal-client-version", header(&config.client_version, "`client_version`")?);
        let version = AsciiMetadataValue::from_static(concat!("sandfan-modal/", env!("CARGO_PKG_VERSION")));
        headers.insert("x-modal-libmodal-version", version);

        let address = account.servers[0].clone();
        let others = account.servers[1..].to_vec();
        let tls = connection::trust(&account).await?;
        let channel = connection::channel(&address, &tls)?;
        let mut control =
            Self { account, address, tls, channel, headers, token: Renewed::new(None), ended: Mutex::default() };
        for other in others {
            let is_unreached = |status: Status| rpc::is_in_doubt(&status) || rpc::is_untrusted(&status);
            if !control.token.get(control.new_token()).await.is_err_and(is_unreached) {
                break;
            }
            control.channel = connection::channel(&other, &control.tls)?;
            control.address = other;
        }
        Ok(control)
    }

    pub(crate) fn environment(&self) -> String {
        self.account.environment.clone()
    }

    pub(crate) fn ended(&self) -> MutexGuard<'_, HashSet<String>> {
        self.ended.lock()
    }

    async fn new_token(&self) -> Result<(AsciiMetadataValue, Duration), Status> {
        let reply =
            within(DEADLINE / 4, rpc::call(&self.channel, self.headers.clone(), once(&AuthTokenGetRequest {}))).await?;
        Ok((header(&reply.token, "Modal's token").map_err(rpc::wrap_error)?, TOKEN_LIFE))
    }

    async fn attempt<R: Rpc>(&self, request: &R, key: &str, tries: &Tries) -> Result<R::Reply, Status> {
        let token = self.token.get(self.new_token()).await?;
        let mut headers = self.headers.clone();
        headers.insert("x-modal-auth-token", (*token).clone());
        headers.insert("x-idempotency-key", header(key, "a key").map_err(rpc::wrap_error)?);
        headers.insert("x-retry-attempt", tries.failed.into());
        headers.insert("x-throttle-retry-attempt", tries.throttled.into());
        let reply = within(DEADLINE, rpc::call(&self.channel, headers, once(request))).await;
        if reply.as_ref().is_err_and(|status| status.code() == Code::Unauthenticated) {
            self.token.discard(&token).await;
        }
        reply
    }

    pub(crate) async fn try_call<R: Rpc>(&self, request: R) -> Result<R::Reply, Status> {
        self.try_paced(request, None, &Cancel::new()).await
    }

    /// `cancel` is heeded only while no try can have taken effect.
    pub(crate) async fn try_paced<R: Rpc>(
        &self,
        request: R,
        pacer: Option<&Pacer>,
        cancel: &Cancel,
    ) -> Result<R::Reply, Status> {
        let key = uuid();
        let mut tries = Tries::new();
        let mut pause = Duration::ZERO;
        loop {
            let wait = async {
                if !pause.is_zero() {
                    tokio::time::sleep(pause).await;
                }
                if let Some(pacer) = pacer {
                    pacer.turn().await;
                }
                Ok(())
            };
            let waited = if tries.failed == 0 { cancel.unless(wait).await } else { wait.await };
            waited.map_err(rpc::wrap_error)?;
            let reply = self.attempt(&request, &key, &tries).await;
            match (pacer, reply.as_ref().map_err(rpc::throttle)) {
                (Some(pacer), Ok(_)) => pacer.speed_up(),
                (Some(pacer), Err(Some(asked))) => pacer.slow_down(asked),
                _ => {}
            }
            match reply {
                Ok(reply) => return Ok(reply),
                Err(status) => pause = tries.after(status)?,
            }
        }
    }

    pub(crate) async fn call<R: Rpc>(&self, request: R) -> Result<R::Reply> {
        self.try_call(request).await.map_err(|status| self.explain(&status))
    }

    pub(crate) async fn call_if_there<R: Rpc>(&self, request: R) -> Result<Option<R::Reply>> {
        match self.call(request).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            reply => reply.map(Some),
        }
    }

    /// One try at a call with many replies.
    pub(crate) async fn open<R: Rpc>(&self, request: &R) -> Result<Streaming<R::Reply>, Status> {
        within(DEADLINE * 2, rpc::open(&self.channel, self.headers.clone(), once(request))).await
    }

    pub(crate) fn explain(&self, status: &Status) -> Error {
        let Account { token_id, token_secret, .. } = &self.account;
        let error = rpc::to_error(status, token_secret.value.expose());
        let words = status.message().to_lowercase();
        let advise = |kind, advice: &str| Error::new(kind, format!("{}; {advice}", error.message()));
        let is_about_client = words.contains("client") && (words.contains("version") || words.contains("type"));
        if is_about_client && !rpc::is_in_doubt(status) {
            let fix = "Modal promises nothing to other clients than its own, and has refused this one: \
                       set `client_version` or `client_type` in the provider's table";
            advise(ErrorKind::Unsupported, fix)
        } else if status.code() == Code::Unauthenticated {
            advise(ErrorKind::Auth, &format!("check {} and {}", token_id.origin, token_secret.origin))
        } else {
            error
        }
    }
}
