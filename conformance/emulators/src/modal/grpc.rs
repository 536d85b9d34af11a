//! gRPC's frames and statuses.

use std::io;

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::HeaderMap;
use hyper::body::Frame;
use hyper::header::HeaderValue;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use super::protobuf::{decode, encode};
use crate::call::{self, Pieces, Reply, envelope, reply, with_header};

#[derive(Clone, Copy)]
pub(super) enum Code {
    InvalidArgument = 3,
    NotFound = 5,
    AlreadyExists = 6,
    ResourceExhausted = 8,
    FailedPrecondition = 9,
    Unimplemented = 12,
    Internal = 13,
    Unauthenticated = 16,
}

pub(super) struct Status {
    code: Code,
    message: String,
    retry_after: Option<f32>,
}

pub(super) type Outcome<T = Value> = Result<T, Status>;

impl Code {
    pub(super) fn because(self, message: impl Into<String>) -> Status {
        Status { code: self, message: message.into(), retry_after: None }
    }
}

impl From<io::Error> for Status {
    fn from(error: io::Error) -> Self {
        Code::Internal.because(error.to_string())
    }
}

impl Status {
    pub(super) fn throttled() -> Self {
        Self { retry_after: Some(0.3), ..Code::ResourceExhausted.because("Rate limit exceeded") }
    }

    /// A reply that is only trailers.
    pub(super) fn reply(self) -> Reply {
        let (code, empty) = (self.code as u8, reply(200, "application/grpc", ""));
        let message = utf8_percent_encode(&self.message, NON_ALPHANUMERIC).to_string();
        let refusal = with_header(with_header(empty, "grpc-status", &code.to_string()), "grpc-message", &message);
        let Some(seconds) = self.retry_after else { return refusal };
        let policy = BASE64_STANDARD.encode(encode("RPCRetryPolicy", &json!({ "retry_after_secs": seconds })));
        let detail = json!({ "type_url": "type.modal.com/modal.client.RPCRetryPolicy", "value": policy });
        let status = encode("RPCStatus", &json!({ "code": code, "message": self.message, "details": [detail] }));
        with_header(refusal, "grpc-status-details-bin", &BASE64_STANDARD_NO_PAD.encode(status))
    }
}

/// A reply of encoded messages, which ends in success. As in Modal's gRPC library, the headers wait for
/// the first message. If there is none, the status goes with them and no trailers follow.
pub(super) async fn replies(messages: impl Stream<Item = Vec<u8>> + Send + 'static) -> Reply {
    let mut rest = messages.boxed();
    let Some(first) = rest.next().await else {
        return with_header(reply(200, "application/grpc", ""), "grpc-status", "0");
    };
    let messages = stream::iter([first]).chain(rest);
    let frame = |message: Vec<u8>| Frame::data(envelope(0, &message));
    let success = HeaderMap::from_iter([(hyper::header::HeaderName::from_static("grpc-status"), 0.into())]);
    let frames = messages.map(frame).chain(stream::iter([Frame::trailers(success)])).map(Ok);
    reply(200, "application/grpc", "").map(|_| StreamBody::new(frames).boxed_unsync())
}

/// Puts a warning for the user beside the reply's status, wherever that is.
pub(super) fn with_warning(reply: Reply, text: &str) -> Reply {
    const NAME: &str = "x-modal-warning";
    let encoded = utf8_percent_encode(text, NON_ALPHANUMERIC).to_string();
    if reply.headers().contains_key("grpc-status") {
        return with_header(reply, NAME, &encoded);
    }
    let add_to_trailers = move |mut frame: Frame<Bytes>| {
        if let (Some(trailers), Ok(value)) = (frame.trailers_mut(), HeaderValue::from_str(&encoded)) {
            trailers.insert(NAME, value);
        }
        frame
    };
    reply.map(|body| body.map_frame(add_to_trailers).boxed_unsync())
}

/// The messages of one call.
pub(super) struct Requests {
    kind: String,
    messages: Pieces,
}

impl Requests {
    pub(super) fn new(rpc: &str, body: Pieces) -> Self {
        Self { kind: format!("{rpc}Request"), messages: call::messages(body) }
    }

    pub(super) async fn next(&mut self) -> Outcome {
        let message = self.messages.try_next().await?;
        let message = message.ok_or_else(|| Code::InvalidArgument.because("a message is missing"))?;
        decode(&self.kind, &message).ok_or_else(|| Code::InvalidArgument.because("malformed message"))
    }

    /// Reads to the end of the request, so that the stream need not be reset.
    pub(super) async fn finish(&mut self) {
        while let Some(Ok(_)) = self.messages.next().await {}
    }
}
