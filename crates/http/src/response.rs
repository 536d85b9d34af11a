use std::borrow::Cow;

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use jiff::fmt::rfc2822::DateTimeParser;
use reqwest::header::HeaderMap;
use sandfan_core::{Error, ErrorKind, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::{Refusal, Service};

const MAX_ANSWER: usize = 64 * 1024 * 1024;
const MAX_REFUSAL: usize = 64 * 1024;
const REQUEST_IDS: [&str; 5] = ["x-request-id", "x-trace-id", "x-daytona-trace-id", "fly-request-id", "cf-ray"];

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn parse_date(text: &str) -> Option<SystemTime> {
    DateTimeParser::new().parse_timestamp(text).ok()?.try_into().ok()
}

fn server_time(headers: &HeaderMap) -> SystemTime {
    text(headers, "date").and_then(parse_date).unwrap_or_else(SystemTime::now)
}

/// How long the server asks us to wait: in the body, or in a header as seconds or as a date.
fn retry_after(body: &Value, headers: &HeaderMap) -> Option<Duration> {
    if let Some(Ok(wait)) = body["retry_after_seconds"].as_f64().map(Duration::try_from_secs_f64) {
        return Some(wait);
    }
    let asked = text(headers, "retry-after")?.trim();
    match asked.parse() {
        Ok(seconds) => Some(Duration::from_secs(seconds)),
        Err(_) => Some(parse_date(asked)?.duration_since(server_time(headers)).unwrap_or_default()),
    }
}

/// A successful answer, read whole.
#[derive(derive_more::Debug)]
#[debug("Response({} bytes)", body.len())]
pub struct Response {
    name: &'static str,
    headers: HeaderMap,
    body: Bytes,
}

impl Response {
    /// A header's value.
    pub fn header(&self, name: &str) -> Option<&str> {
        text(&self.headers, name)
    }

    /// The server's clock, to the second, or ours if it did not say. Compare its timestamps with this.
    pub fn server_time(&self) -> SystemTime {
        server_time(&self.headers)
    }

    pub(crate) fn shape(&self) -> String {
        crate::shape::body(&self.body)
    }

    /// The body as text.
    pub fn text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.body)
    }

    /// Reads the body as JSON, whatever its content type.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.body).map_err(|error| {
            // The parser's own message can quote a value, which may be a token.
            let place = format!("at line {}, column {}", error.line(), error.column());
            Error::new(ErrorKind::Corrupt, format!("{} gave an answer that sandfan cannot read: {place}", self.name))
        })
    }
}

/// The two directions of an upgraded connection.
pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Duplex for T {}

/// An answer whose body is still to come. It is read only as fast as it is asked for, and dropping
/// it closes the connection.
#[derive(derive_more::Debug)]
#[debug("Incoming({})", response.status())]
pub struct Incoming {
    name: &'static str,
    response: reqwest::Response,
}

impl Incoming {
    pub(crate) fn new(response: reqwest::Response, name: &'static str) -> Self {
        Self { name, response }
    }

    /// A header's value.
    pub fn header(&self, name: &str) -> Option<&str> {
        text(self.response.headers(), name)
    }

    /// The next piece of the body, or `None` at its end. It fails if it has to wait longer than
    /// `silence`, but a stream as a whole has no deadline. Safe to cancel.
    pub async fn next(&mut self, silence: Duration) -> Result<Option<Bytes>> {
        match tokio::time::timeout(silence, self.response.chunk()).await {
            Ok(piece) => piece.map_err(|error| broken(self.name, error)),
            Err(_) => Err(Error::new(ErrorKind::Transport, format!("{} sent nothing for {silence:?}", self.name))),
        }
    }

    /// The connection itself, after a `101 Switching Protocols`.
    pub async fn upgrade(self) -> Result<Box<dyn Duplex>> {
        Ok(Box::new(self.response.upgrade().await.map_err(|error| broken(self.name, error))?))
    }

    /// Appends the body to `body`, and says whether all of it fitted.
    async fn read_into(&mut self, body: &mut Vec<u8>, limit: usize) -> Result<bool> {
        while let Some(piece) = self.response.chunk().await.map_err(|error| broken(self.name, error))? {
            if body.len() + piece.len() > limit {
                return Ok(false);
            }
            body.extend_from_slice(&piece);
        }
        Ok(true)
    }

    pub(crate) async fn read(mut self) -> Result<Response> {
        let mut body = Vec::new();
        if !self.read_into(&mut body, MAX_ANSWER).await? {
            return Err(Error::new(ErrorKind::TooLarge, format!("{} gave an answer of more than 64 MiB", self.name)));
        }
        Ok(Response { name: self.name, headers: std::mem::take(self.response.headers_mut()), body: body.into() })
    }

    /// Reads a failed answer. Returns the request's id too.
    pub(crate) async fn into_refusal(mut self, service: &Service) -> (Refusal, Option<String>) {
        let mut bytes = Vec::new();
        // The status stands, whatever becomes of the body.
        self.read_into(&mut bytes, MAX_REFUSAL).await.ok();
        let status = self.response.status();
        let headers = self.response.headers();
        let body = serde_json::from_slice(&bytes).unwrap_or(Value::Null);
        let plain = String::from_utf8_lossy(&bytes);
        let words = [body["message"].as_str(), body["error"].as_str(), Some(plain.trim()), status.canonical_reason()];
        let message = words.into_iter().flatten().find(|words| !words.is_empty() && !words.starts_with('<'));
        let message = service.quote(message.unwrap_or("no reason given"));
        let id = REQUEST_IDS.iter().find_map(|name| text(headers, name)).or(body["trace_id"].as_str());
        let id = id.map(|id| service.quote(id));
        (Refusal { status: status.as_u16(), message, retry_after: retry_after(&body, headers), body }, id)
    }
}

fn broken(name: &str, error: reqwest::Error) -> Error {
    Error::new(ErrorKind::Transport, format!("the connection to {name} broke")).with_source(error.without_url())
}
