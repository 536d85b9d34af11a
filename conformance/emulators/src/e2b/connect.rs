//! The Connect protocol's envelopes and errors, in its JSON form.

use bytes::Bytes;
use futures::TryStreamExt;
use serde_json::{Value, json};

use crate::call::{self, Pieces, Reply, json, reply};

pub(super) const STREAM: &str = "application/connect+json";
const END_OF_STREAM: u8 = 2;

fn envelope(flags: u8, message: &Value) -> Bytes {
    call::envelope(flags, message.to_string().as_bytes())
}

pub(super) fn message(message: &Value) -> Bytes {
    envelope(0, message)
}

/// The end of a stream that went well.
pub(super) fn end() -> Bytes {
    envelope(END_OF_STREAM, &json!({}))
}

/// An error of an RPC.
pub(super) struct Failed {
    code: &'static str,
    message: String,
}

impl Failed {
    pub(super) fn new(code: &'static str, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    fn body(&self) -> Value {
        json!({ "code": self.code, "message": self.message })
    }

    /// The end of a stream that has begun.
    pub(super) fn ending(&self) -> Bytes {
        envelope(END_OF_STREAM, &json!({ "error": self.body() }))
    }

    /// The whole reply to a streaming call, whose status is 200 whatever has happened.
    pub(super) fn in_stream(self) -> Reply {
        reply(200, STREAM, self.ending())
    }
}

/// The reply to a unary call.
impl From<Failed> for Reply {
    fn from(failed: Failed) -> Self {
        let status = match failed.code {
            "invalid_argument" | "failed_precondition" => 400,
            "not_found" => 404,
            "unimplemented" => 501,
            _ => 500,
        };
        json(status, failed.body())
    }
}

pub(super) fn parse(bytes: &[u8]) -> Result<Value, Failed> {
    serde_json::from_slice(bytes).map_err(|why| Failed::new("invalid_argument", format!("unmarshal message: {why}")))
}

/// The next of the [messages](call::messages) of a streaming call.
pub(super) async fn next(messages: &mut Pieces) -> Result<Option<Value>, Failed> {
    let incomplete = |_| Failed::new("invalid_argument", "protocol error: incomplete envelope");
    messages.try_next().await.map_err(incomplete)?.map(|message| parse(&message)).transpose()
}
