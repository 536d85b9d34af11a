//! Single gRPC calls, and when to repeat one.

use std::error::Error as _;
use std::time::Duration;

use futures::Stream;
use prost::Message;
use sandfan_core::exchange::{self, Exchange};
use sandfan_core::text::one_line;
use sandfan_core::{Error, ErrorKind, Result};
use tokio::time::Instant;
use tonic::client::Grpc;
use tonic::codegen::http::uri::PathAndQuery;
use tonic::metadata::{AsciiMetadataValue, MetadataMap};
use tonic::transport::Channel;
use tonic::{Code, Extensions, Request, Status, Streaming};
use tonic_prost::ProstCodec;

use crate::wire::{RPCRetryPolicy, RPCStatus, Rpc};
use crate::{spending, warnings};

/// For a call that answers at once.
pub(crate) const DEADLINE: Duration = Duration::from_secs(60);
const MAX_MESSAGE: usize = 100 << 20;
/// Their pauses add up to about 40 s.
const TRIES: u32 = 11;
/// How long a call goes on while the server says to wait.
const MAX_THROTTLE: Duration = Duration::from_secs(300);

/// A header that is never logged. The error names `origin`, and does not quote the value.
pub(crate) fn header(value: &str, origin: &str) -> Result<AsciiMetadataValue> {
    let unfit = |_| Error::new(ErrorKind::Auth, format!("{origin} holds a character that cannot be sent"));
    let mut value: AsciiMetadataValue = value.parse().map_err(unfit)?;
    value.set_sensitive(true);
    Ok(value)
}

/// Notes a call for a bug report. Its name fixes the types of its messages.
fn record(call: &str, failure: Option<&Status>) {
    exchange::record(|| Exchange {
        call: call.into(),
        sent: "protobuf".into(),
        status: failure.map_or("success".into(), |status| format!("{:?}", status.code())),
        received: if failure.is_some() { "nothing" } else { "protobuf" }.into(),
    });
}

/// Sends `requests`, and returns the stream of replies.
pub(crate) async fn open<R: Rpc>(
    channel: &Channel,
    headers: MetadataMap,
    requests: impl Stream<Item = R> + Send + 'static,
) -> Result<Streaming<R::Reply>, Status> {
    let mut grpc = Grpc::new(channel.clone()).max_decoding_message_size(MAX_MESSAGE);
    grpc.ready().await.map_err(|error| Status::from_error(error.into()))?;
    let path = PathAndQuery::from_static(R::PATH_AND_REQUEST.trim_end_matches("Request"));
    let request = Request::from_parts(headers, Extensions::new(), requests);
    let opened = grpc.streaming(request, path, ProstCodec::default()).await;
    record(R::PATH_AND_REQUEST.trim_end_matches("Request"), opened.as_ref().err());
    let reply = opened.inspect_err(|status| warnings::show(status.metadata()))?;
    warnings::show(reply.metadata());
    Ok(reply.into_inner())
}

/// The next reply, or `None` if the server has said that there are no more.
pub(crate) async fn next<M>(replies: &mut Streaming<M>, deadline: Duration) -> Result<Option<M>, Status> {
    let reply = within(deadline, replies.message()).await.inspect_err(|status| {
        record("the next reply of an open call", Some(status));
        warnings::show(status.metadata());
    })?;
    // An empty stream may have had its status in its headers, and no trailers. One with no status at all is an error above.
    if reply.is_none()
        && let Some(trailers) = replies.trailers().await?
    {
        warnings::show(&trailers);
    }
    Ok(reply)
}

/// Sends `requests`, and returns the one reply.
pub(crate) async fn call<R: Rpc>(
    channel: &Channel,
    headers: MetadataMap,
    requests: impl Stream<Item = R> + Send + 'static,
) -> Result<R::Reply, Status> {
    let mut replies = open(channel, headers, requests).await?;
    let reply = next(&mut replies, Duration::MAX).await?.ok_or_else(|| Status::unavailable("the reply was empty"))?;
    next(&mut replies, DEADLINE).await.map(|_| reply)
}

pub(crate) fn once<R: Rpc>(request: &R) -> impl Stream<Item = R> + Send + use<R> {
    futures::stream::iter([request.clone()])
}

pub(crate) async fn within<T>(deadline: Duration, call: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
    tokio::time::timeout(deadline, call).await.unwrap_or_else(|_| Err(Status::deadline_exceeded("no answer in time")))
}

/// How long the server asks us to wait before we send the call again.
pub(crate) fn throttle(status: &Status) -> Option<Duration> {
    let details = RPCStatus::decode(status.details()).ok()?.details;
    let policy = details.into_iter().find(|detail| detail.type_url.ends_with("/modal.client.RPCRetryPolicy"))?;
    Duration::try_from_secs_f32(RPCRetryPolicy::decode(policy.value).ok()?.retry_after_secs.max(0.1)).ok()
}

/// Whether the call may or may not have been carried out.
pub(crate) fn is_in_doubt(status: &Status) -> bool {
    use Code::{Cancelled, DeadlineExceeded, Internal, Unavailable, Unknown};
    let may_pass = matches!(status.code(), Cancelled | Unknown | DeadlineExceeded | Internal | Unavailable);
    may_pass && !spending::is_about_limit(status.message()) && !is_untrusted(status)
}

/// What went wrong on our side of the connection, if anything did.
fn cause(status: &Status) -> Option<String> {
    std::iter::successors(status.source(), |&error| error.source()).last().map(ToString::to_string)
}

/// Whether the server could not prove who it is.
pub(crate) fn is_untrusted(status: &Status) -> bool {
    cause(status).is_some_and(|cause| cause.contains("invalid peer certificate"))
}

/// The tries of one call. Every call of ours has a key, an id or an offset that makes a repeat safe.
pub(crate) struct Tries {
    pub(crate) failed: u32,
    pub(crate) throttled: u32,
    pub(crate) first: Instant,
    has_renewed: bool,
}

impl Tries {
    pub(crate) fn new() -> Self {
        Self { failed: 0, throttled: 0, first: Instant::now(), has_renewed: false }
    }

    /// The pause before the next try, or `status` if there is none. A refused token is worth one renewal.
    pub(crate) fn after(&mut self, status: Status) -> Result<Duration, Status> {
        let is_refused = status.code() == Code::Unauthenticated;
        let had_renewed = std::mem::replace(&mut self.has_renewed, is_refused);
        match throttle(&status) {
            _ if spending::is_about_limit(status.message()) => Err(status),
            Some(pause) if self.first.elapsed().saturating_add(pause) < MAX_THROTTLE => {
                self.throttled += 1;
                Ok(pause)
            }
            None if self.failed + 1 < TRIES && (is_in_doubt(&status) || (is_refused && !had_renewed)) => {
                self.failed += 1;
                Ok((Duration::from_millis(20) * 2u32.pow(self.failed)).mul_f64(0.5 + fastrand::f64()))
            }
            _ => Err(status),
        }
    }

    pub(crate) async fn pause_after(&mut self, status: Status) -> Result<(), Status> {
        tokio::time::sleep(self.after(status)?).await;
        Ok(())
    }
}

/// Lets an error of our own pass through a call, and out of [`to_error`] as it was.
pub(crate) fn wrap_error(error: Error) -> Status {
    let mut status = Status::data_loss("");
    status.set_source(std::sync::Arc::new(error));
    status
}

/// `secret` is taken out of the server's words.
pub(crate) fn to_error(status: &Status, secret: &str) -> Error {
    if let Some(own) = status.source().and_then(|source| source.downcast_ref::<Error>()) {
        return own.clone();
    }
    let kind = match status.code() {
        _ if throttle(status).is_some() => ErrorKind::RateLimited,
        Code::DeadlineExceeded => ErrorKind::Timeout,
        _ if is_in_doubt(status) => ErrorKind::Transport,
        Code::Unauthenticated | Code::PermissionDenied => ErrorKind::Auth,
        Code::NotFound => ErrorKind::NotFound,
        Code::InvalidArgument | Code::OutOfRange => ErrorKind::InvalidInput,
        Code::ResourceExhausted => ErrorKind::Quota,
        Code::Unimplemented => ErrorKind::Unsupported,
        _ => ErrorKind::Other,
    };
    // What a load balancer answers is not gRPC.
    let message = status.message().rsplit("while receiving response with ").next().unwrap_or_default();
    let (speaker, words) = match cause(status) {
        Some(cause) => ("cannot reach Modal", cause),
        None => ("Modal says", message.into()),
    };
    let text = format!("{speaker}: {} ({:?})", one_line(words.replace(secret, "***"), 500), status.code());
    if is_untrusted(status) {
        let fix = "if a proxy or a private CA signs for it, name that CA in SSL_CERT_FILE or MODAL_EXTRA_CA_CERT_FILE";
        Error::new(ErrorKind::Auth, format!("{text}; {fix}"))
    } else if spending::is_about_limit(&text) {
        spending::refusal(&text)
    } else {
        Error::new(kind, text)
    }
}
