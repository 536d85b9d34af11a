//! Calls to a sandbox's command router.

use std::sync::Arc;
use std::time::Duration;

use futures::Stream;
use parking_lot::Mutex;
use sandfan_cloud::{Renewed, lost};
use sandfan_core::{Error, ErrorKind, Result};
use sandfan_http::Address;
use tonic::metadata::{AsciiMetadataValue, MetadataMap};
use tonic::transport::Channel;
use tonic::{Code, Status, Streaming};

use crate::connection;
use crate::control::{Control, TOKEN_LIFE};
use crate::rpc::{self, Tries, once, within};
use crate::wire::{Rpc, TaskGetCommandRouterAccessRequest};

/// Each has up to four calls open, and a server may allow a connection as few as 100.
const COMMANDS_PER_LANE: usize = 20;

/// A connection, held for as long as a command uses it.
pub(crate) type Lane = Arc<Channel>;

pub(crate) struct Router {
    control: Arc<Control>,
    task_id: String,
    access: Renewed<(AsciiMetadataValue, Address)>,
    lanes: Mutex<Vec<Lane>>,
}

impl Router {
    pub(crate) fn new(control: Arc<Control>, task_id: String) -> Self {
        Self { control, task_id, access: Renewed::new(None), lanes: Mutex::default() }
    }

    pub(crate) fn task_id(&self) -> String {
        self.task_id.clone()
    }

    async fn access(&self) -> Result<Arc<(AsciiMetadataValue, Address)>> {
        let renew = async {
            let request = TaskGetCommandRouterAccessRequest { task_id: self.task_id() };
            let reply = match self.control.try_call(request).await {
                Err(status) if matches!(status.code(), Code::FailedPrecondition | Code::NotFound) => return Err(lost()),
                reply => reply.map_err(|status| self.control.explain(&status))?,
            };
            let address = Address::parse(&reply.url, "the router that Modal named")?;
            if !(address.is_secure() || address.is_loopback() && self.control.address.is_loopback()) {
                return Err(Error::new(ErrorKind::Corrupt, "Modal named a router with no TLS, which gets no token"));
            }
            Ok(((rpc::header(&format!("Bearer {}", reply.jwt), "Modal's token")?, address), TOKEN_LIFE))
        };
        self.access.get(renew).await
    }

    /// A connection with room for one more command.
    pub(crate) async fn lane(&self) -> Result<Lane> {
        let access = self.access().await?;
        let mut lanes = self.lanes.lock();
        if let Some(lane) = lanes.iter().find(|lane| Arc::strong_count(lane) <= COMMANDS_PER_LANE) {
            return Ok(lane.clone());
        }
        let lane = Arc::new(connection::channel(&access.1, &self.control.tls)?);
        lanes.push(lane.clone());
        Ok(lane)
    }

    /// One try, with a token that is given up if it is refused.
    async fn authorized<T, F>(&self, call: impl FnOnce(MetadataMap) -> F) -> Result<T, Status>
    where
        F: Future<Output = Result<T, Status>>,
    {
        let access = self.access().await.map_err(rpc::wrap_error)?;
        let mut headers = MetadataMap::new();
        headers.insert("authorization", access.0.clone());
        let reply = call(headers).await;
        if reply.as_ref().is_err_and(|status| status.code() == Code::Unauthenticated) {
            self.access.discard(&access).await;
        }
        reply
    }

    /// One try at a call with many requests.
    pub(crate) async fn send<R: Rpc>(
        &self,
        lane: &Lane,
        requests: impl Stream<Item = R> + Send + 'static,
    ) -> Result<R::Reply, Status> {
        self.authorized(|headers| rpc::call(lane, headers, requests)).await
    }

    /// One try at a call with many replies.
    pub(crate) async fn open<R: Rpc>(&self, lane: &Lane, request: &R) -> Result<Streaming<R::Reply>, Status> {
        self.authorized(|headers| rpc::open(lane, headers, once(request))).await
    }

    pub(crate) async fn call<R: Rpc>(&self, lane: &Lane, request: R, deadline: Duration) -> Result<R::Reply, Status> {
        let mut tries = Tries::new();
        loop {
            match within(deadline, self.send(lane, once(&request))).await {
                Err(status) => tries.pause_after(status).await?,
                reply => return reply,
            }
        }
    }

    /// The router knows that a sandbox has gone long before the control plane does.
    pub(crate) fn explain(&self, status: &Status) -> Error {
        match status.code() {
            Code::NotFound => lost(),
            Code::FailedPrecondition if status.message().contains("shutting down") => lost(),
            _ => rpc::to_error(status, self.control.account.token_secret.value.expose()),
        }
    }
}
