//! A request, and the means to answer it.

use std::io;

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::header::{HeaderName, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Request, Response, StatusCode};
use percent_encoding::percent_decode_str;
use serde_json::Value;
use tokio_util::codec::LengthDelimitedCodec;
use tokio_util::io::StreamReader;

pub(crate) type Reply = Response<UnsyncBoxBody<Bytes, io::Error>>;
/// The error is a refusal. It is sent like any other reply, but lets a handler leave early with `?`.
pub(crate) type Answer<T = Reply> = Result<T, Reply>;
pub(crate) type Pieces = BoxStream<'static, io::Result<Bytes>>;

pub(crate) struct Call {
    pub(crate) head: Head,
    pub(crate) body: Pieces,
}

/// All of a request but its body.
#[derive(Clone)]
pub(crate) struct Head(pub(crate) Parts);

impl Head {
    pub(crate) fn method(&self) -> &str {
        self.0.method.as_str()
    }

    /// The path's segments, decoded.
    pub(crate) fn segments(&self) -> Vec<String> {
        let segments = self.0.uri.path().split('/').skip(1);
        segments.map(|segment| percent_decode_str(segment).decode_utf8_lossy().into()).collect()
    }

    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.0.headers.get(name)?.to_str().ok()
    }

    pub(crate) fn queries(&self, name: &str) -> Vec<String> {
        let pairs = url::form_urlencoded::parse(self.0.uri.query().unwrap_or_default().as_bytes());
        pairs.filter(|(key, _)| key == name).map(|(_, value)| value.into()).collect()
    }

    pub(crate) fn query(&self, name: &str) -> Option<String> {
        self.queries(name).into_iter().next()
    }

    /// A query parameter as a number, or `default` if it is absent or no number.
    pub(crate) fn number<T: std::str::FromStr>(&self, name: &str, default: T) -> T {
        self.query(name).and_then(|text| text.parse().ok()).unwrap_or(default)
    }

    /// The first label of a host name under the emulator's domain.
    pub(crate) fn subdomain(&self) -> Option<&str> {
        Some(self.header("host")?.split_once(".localhost")?.0)
    }
}

impl From<Request<Incoming>> for Call {
    fn from(request: Request<Incoming>) -> Self {
        let (parts, body) = request.into_parts();
        Self { head: Head(parts), body: body.into_data_stream().map_err(io::Error::other).boxed() }
    }
}

impl Call {
    pub(crate) async fn bytes(&mut self) -> io::Result<Vec<u8>> {
        self.body.by_ref().map_ok(Vec::from).try_concat().await
    }

    /// Takes the whole body off the connection, to be read later.
    pub(crate) async fn buffer(&mut self) -> io::Result<()> {
        self.body = futures::stream::iter([Ok(self.bytes().await?.into())]).boxed();
        Ok(())
    }

    /// The body as a JSON object. An empty body is an empty object.
    pub(crate) async fn json(&mut self) -> Option<Value> {
        let bytes = self.bytes().await.ok()?;
        serde_json::from_slice(if bytes.is_empty() { b"{}" } else { &bytes }).ok().filter(Value::is_object)
    }

    /// The first part named `file` of a multipart form, and its file name.
    pub(crate) async fn form_file(self) -> Option<multer::Field<'static>> {
        let mut form =
            multer::Multipart::new(self.body, multer::parse_boundary(self.head.header("content-type")?).ok()?);
        loop {
            let field = form.next_field().await.ok()??;
            if field.name() == Some("file") {
                return Some(field);
            }
        }
    }
}

/// Puts a message in the envelope that gRPC and Connect share: a byte of flags, and a length of four bytes.
pub(crate) fn envelope(flags: u8, message: &[u8]) -> Bytes {
    [&[flags][..], &(message.len() as u32).to_be_bytes(), message].concat().into()
}

/// The messages in a stream of such envelopes. No flag is supported.
pub(crate) fn messages(body: Pieces) -> Pieces {
    let mut codec = LengthDelimitedCodec::builder();
    codec.length_field_offset(1).length_adjustment(5).num_skip(0).max_frame_length(1 << 30);
    let envelopes = codec.new_read(StreamReader::new(body));
    let open = async |envelope: bytes::BytesMut| match envelope[0] {
        0 => Ok(envelope.freeze().slice(5..)),
        _ => Err(io::Error::other("an envelope has flags")),
    };
    envelopes.and_then(open).boxed()
}

pub(crate) fn reply(status: u16, content_type: &str, body: impl Into<Bytes>) -> Reply {
    let mut reply = Response::new(Full::new(body.into()).map_err(io::Error::other).boxed_unsync());
    *reply.status_mut() = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    if content_type.is_empty() { reply } else { with_header(reply, "content-type", content_type) }
}

pub(crate) fn empty(status: u16) -> Reply {
    reply(status, "", "")
}

pub(crate) fn json(status: u16, value: Value) -> Reply {
    reply(status, "application/json", value.to_string())
}

pub(crate) fn streamed(content_type: &str, pieces: impl Stream<Item = io::Result<Bytes>> + Send + 'static) -> Reply {
    reply(200, content_type, "").map(|_| StreamBody::new(pieces.map_ok(Frame::data)).boxed_unsync())
}

pub(crate) fn with_header(mut reply: Reply, name: &'static str, value: &str) -> Reply {
    reply.headers_mut().extend(HeaderValue::from_str(value).map(|value| (HeaderName::from_static(name), value)));
    reply
}

/// The strings of a JSON array.
pub(crate) fn strings(array: &Value) -> Vec<String> {
    array.as_array().into_iter().flatten().filter_map(|item| item.as_str().map(Into::into)).collect()
}

/// The pairs of a JSON object of strings.
pub(crate) fn pairs(object: &Value) -> Vec<(String, String)> {
    let members = object.as_object().into_iter().flatten();
    members.filter_map(|(key, value)| Some((key.clone(), value.as_str()?.into()))).collect()
}

/// `object` with the members of `more`.
pub(crate) fn merged(mut object: Value, more: Value) -> Value {
    for (key, value) in more.as_object().into_iter().flatten() {
        object[key] = value.clone();
    }
    object
}

/// The bearer token.
pub(crate) fn bearer(head: &Head) -> Option<&str> {
    head.header("authorization")?.strip_prefix("Bearer ")
}
