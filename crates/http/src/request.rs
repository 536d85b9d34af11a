//! One request, and the rules for sending it again.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use bytes::Bytes;
use reqwest::header::{CONTENT_LENGTH, HeaderMap, HeaderName};
use reqwest::{Method, StatusCode};
use sandfan_core::exchange::{self, Exchange};
use sandfan_core::{Cancel, Error, ErrorKind, Payload, Result};
use serde::Serialize;
use tokio::time::Instant;
use url::Url;

use crate::body::Body;
use crate::response::{Incoming, Response};
use crate::service::header_value;
use crate::{Dialect, Failure, Pacer, Refusal, Service, Verdict, shape};

/// A little more than the vendors allow themselves for one request.
const DEADLINE: Duration = Duration::from_secs(80);
/// A large body earns a second for this many bytes.
const SLOWEST_UPLOAD: u64 = 32 * 1024;
/// No try starts later than this after the first, not counting time in a [`Pacer`]'s line.
const PATIENCE: Duration = Duration::from_secs(120);
/// A server that cannot be reached at all is more often a wrong address than a passing fault.
const MAX_UNREACHED: u32 = 5;
const MAX_IN_DOUBT: u32 = 9;

/// A request that is being put together. Dropping its future leaves it in doubt.
#[derive(derive_more::Debug)]
#[debug("Request({method} to {service:?})")]
#[must_use]
pub struct Request<'a> {
    service: &'a Service,
    method: Method,
    url: Url,
    headers: Result<HeaderMap>,
    body: Body,
    repeatable: bool,
    deadline: Option<Duration>,
    pacer: Option<&'a Pacer>,
    cancel: Cancel,
}

/// How one try went wrong.
enum TryError {
    /// No connection was made, so nothing was sent.
    Unreached(Error),
    /// The answer did not come whole.
    Broken(Error),
    Refused(Box<Refusal>, Verdict, Error),
}

impl<'a> Request<'a> {
    pub(crate) fn new(service: &'a Service, method: Method, path: &[&str]) -> Self {
        Self {
            service,
            method,
            url: service.address.join(path).0,
            headers: Ok(service.headers.clone()),
            body: Body::default(),
            repeatable: false,
            deadline: Some(DEADLINE),
            pacer: None,
            cancel: Cancel::new(),
        }
    }

    /// Adds a query parameter.
    pub fn query(mut self, name: &str, value: impl AsRef<str>) -> Self {
        self.url.query_pairs_mut().append_pair(name, value.as_ref());
        self
    }

    /// Adds a query parameter, if there is a value.
    pub fn query_if(self, name: &str, value: Option<impl AsRef<str>>) -> Self {
        match value {
            Some(value) => self.query(name, value),
            None => self,
        }
    }

    /// Sets a header. `name` must be in lower case.
    pub fn header(mut self, name: &'static str, value: &str) -> Self {
        self.headers = self.headers.and_then(|mut headers| {
            headers.insert(HeaderName::from_static(name), header_value(name, value)?);
            Ok(headers)
        });
        self
    }

    /// Sends `value` as JSON.
    pub fn json(self, value: &impl Serialize) -> Self {
        match serde_json::to_vec(value) {
            Ok(json) => self.bytes("application/json", json),
            Err(error) => {
                let error = Error::invalid("a request cannot be written as JSON").with_source(error);
                Self { headers: Err(error), ..self }
            }
        }
    }

    /// Sends these bytes.
    pub fn bytes(self, content_type: &str, bytes: impl Into<Bytes>) -> Self {
        Self { body: Body::small(bytes), ..self }.header("content-type", content_type)
    }

    /// Sends `content` as it is, in bounded memory.
    pub fn raw_file(self, content: &Payload) -> Self {
        Self { body: Body::raw(content.clone()), ..self }.header("content-type", "application/octet-stream")
    }

    /// Sends `content` as the part `file` of a multipart form, in bounded memory.
    pub fn form_file(self, content: &Payload) -> Self {
        let (body, content_type) = Body::form(content.clone());
        Self { body, ..self }.header("content-type", &content_type)
    }

    /// Says that carrying the request out twice is harmless.
    pub fn repeatable(mut self) -> Self {
        self.repeatable = true;
        self
    }

    /// Sets how long one try may take, or with `None` that it may take any time. The default is
    /// 80 s, and more for a large body. For a stream it covers only the wait for the headers.
    pub fn deadline(mut self, deadline: Option<Duration>) -> Self {
        self.deadline = deadline;
        self
    }

    /// Makes every try wait for its turn at `pacer`.
    pub fn paced(mut self, pacer: &'a Pacer) -> Self {
        self.pacer = Some(pacer);
        self
    }

    /// Lets `cancel` end the waits before and between tries. A try that has left is seen through.
    pub fn cancel_with(mut self, cancel: &Cancel) -> Self {
        self.cancel = cancel.clone();
        self
    }

    /// Sends the request, and reads the whole answer, of at most 64 MiB.
    pub async fn send(self) -> Result<Response, Failure> {
        self.retry(Incoming::read, Response::shape).await
    }

    /// Like [`send`](Self::send), where [`NotFound`](ErrorKind::NotFound) is `None`.
    pub async fn send_if_there(self) -> Result<Option<Response>, Failure> {
        match self.send().await {
            Err(failure) if failure.refusal.is_some() && failure.error.kind() == ErrorKind::NotFound => Ok(None),
            answer => answer.map(Some),
        }
    }

    /// Sends the request, and returns as soon as the headers of a success, or of an upgrade, have come.
    pub async fn open(self) -> Result<Incoming, Failure> {
        self.retry(|incoming| std::future::ready(Ok(incoming)), |_| "a stream".into()).await
    }

    /// Tries until `finish` has read an answer, or until another try is unsafe or hopeless.
    async fn retry<T, F>(self, finish: impl Fn(Incoming) -> F, shape: fn(&T) -> String) -> Result<T, Failure>
    where
        F: Future<Output = Result<T>>,
    {
        let pauses = ExponentialBuilder::new().with_min_delay(Duration::from_millis(50)).with_jitter();
        let mut pauses = pauses.with_max_delay(Duration::from_secs(5)).without_max_times().build();
        let (mut unreached, mut doubts) = (0, 0);
        let mut spent = Duration::ZERO;
        let mut pause = Duration::ZERO;
        loop {
            let turn = self.cancel.unless(self.wait(pause)).await;
            turn.map_err(|error| Failure { in_doubt: doubts > 0, ..error.into() })?;
            let started = Instant::now();
            let tried = self.try_once(&finish).await?;
            exchange::record(|| self.describe(tried.as_ref().map(shape)));
            let (error, refusal, verdict) = match tried {
                Ok(answer) => {
                    if let Some(pacer) = self.pacer {
                        pacer.speed_up();
                    }
                    return Ok(answer);
                }
                Err(TryError::Unreached(error)) => {
                    unreached += 1;
                    (error, None, Verdict::NotNow)
                }
                Err(TryError::Broken(error)) => (error, None, Verdict::InDoubt),
                Err(TryError::Refused(refusal, verdict, error)) => (error, Some(refusal), verdict),
            };
            doubts += u32::from(verdict == Verdict::InDoubt);
            let asked = refusal.as_ref().and_then(|refusal| refusal.retry_after);
            let backoff = pauses.next().unwrap_or(PATIENCE);
            pause =
                asked.map_or(backoff, |asked| asked.min(PATIENCE).mul_f64(1.0 + fastrand::f64() / 5.0).max(backoff));
            spent += started.elapsed() + pause;
            let may_repeat = match verdict {
                Verdict::NotNow => unreached < MAX_UNREACHED,
                Verdict::InDoubt => self.repeatable && doubts < MAX_IN_DOUBT,
                Verdict::Final(_) => false,
            };
            if !may_repeat || !error.is_retryable() || spent > PATIENCE {
                return Err(Failure { error, refusal, in_doubt: doubts > 0 });
            }
            if let Some(pacer) = self.pacer
                && error.kind() == ErrorKind::RateLimited
            {
                pacer.slow_down(asked.unwrap_or(pause));
            }
            tracing::debug!(%error, ?pause, "trying a request again");
        }
    }

    /// One try, given the shape of its answer or what went wrong.
    fn describe(&self, outcome: Result<String, &TryError>) -> Exchange {
        let (status, received) = match outcome {
            Ok(shape) => ("success".into(), shape),
            Err(TryError::Refused(refusal, ..)) => (refusal.status.to_string(), shape::json_body(&refusal.body)),
            Err(TryError::Unreached(_)) => ("no connection".into(), "nothing".into()),
            Err(TryError::Broken(error)) => (format!("no whole answer ({:?})", error.kind()), "nothing".into()),
        };
        let call = format!("{} {}", self.method, shape::route(&self.url, self.service.dialect.route_words));
        Exchange { call, sent: self.body.shape(), status, received }
    }

    async fn wait(&self, pause: Duration) -> Result<()> {
        if !pause.is_zero() {
            tokio::time::sleep(pause).await;
        }
        if let Some(pacer) = self.pacer {
            pacer.turn().await;
        }
        Ok(())
    }

    async fn try_once<T, F>(&self, finish: impl Fn(Incoming) -> F) -> Result<Result<T, TryError>>
    where
        F: Future<Output = Result<T>>,
    {
        let Service { connections, address, dialect, .. } = self.service;
        let client = connections.to(address).await?;
        let mut request = client.request(self.method.clone(), self.url.clone()).headers(self.headers.clone()?);
        if self.body.len() > 0 || self.method == Method::POST {
            request = request.header(CONTENT_LENGTH, self.body.len()).body(self.body.to_wire());
        }
        let exchange = async {
            let response = request.send().await.map_err(|error| self.unanswered(error))?;
            // A path can hold a token.
            tracing::debug!(service = dialect.name, method = %self.method, status = response.status().as_u16(), "request");
            let is_success = response.status().is_success() || response.status() == StatusCode::SWITCHING_PROTOCOLS;
            let incoming = Incoming::new(response, dialect.name);
            if is_success {
                finish(incoming).await.map_err(TryError::Broken)
            } else {
                Err(self.refused(incoming).await)
            }
        };
        let Some(deadline) = self.deadline else { return Ok(exchange.await) };
        let deadline = deadline + Duration::from_secs(self.body.len() / SLOWEST_UPLOAD);
        let late = || Error::new(ErrorKind::Timeout, format!("{} did not answer in {deadline:?}", dialect.name));
        Ok(tokio::time::timeout(deadline, exchange).await.unwrap_or_else(|_| Err(TryError::Broken(late()))))
    }

    fn unanswered(&self, error: reqwest::Error) -> TryError {
        let Service { address, dialect: Dialect { name, .. }, .. } = self.service;
        let error = error.without_url();
        if !error.is_connect() {
            let message = format!("the connection to {name} broke before it answered");
            return TryError::Broken(Error::new(ErrorKind::Transport, message).with_source(error));
        }
        let unreached =
            Error::new(ErrorKind::Transport, format!("cannot reach {name} at {address}")).with_source(error);
        if !format!("{unreached:#}").contains("certificate") {
            return TryError::Unreached(unreached);
        }
        let fix = "if a proxy or a private CA signs for it, name that CA in SSL_CERT_FILE";
        let message = format!("{address} cannot prove that it is {name}: {fix}");
        TryError::Unreached(Error::new(ErrorKind::Auth, message).with_source(unreached))
    }

    async fn refused(&self, incoming: Incoming) -> TryError {
        let forbids_retry = incoming.header("should-retry") == Some("false");
        let (refusal, request_id) = incoming.into_refusal(self.service).await;
        let verdict = (self.service.dialect.judge)(&refusal).unwrap_or_else(|| refusal.usual_verdict());
        let kind = match verdict {
            Verdict::NotNow if refusal.status == 429 => ErrorKind::RateLimited,
            Verdict::NotNow | Verdict::InDoubt => ErrorKind::Transport,
            Verdict::Final(kind) => kind,
        };
        let mut message = format!("{} answered {}: {}", self.service.dialect.name, refusal.status, refusal.message);
        if let Some(id) = request_id {
            message += &format!(" (request {id})");
        }
        if let Some(advice) = &self.service.auth_advice
            && kind == ErrorKind::Auth
        {
            message += &format!("; {advice}");
        }
        let error = Error::new(kind, message);
        let is_retryable = error.is_retryable() && !forbids_retry;
        TryError::Refused(Box::new(refusal), verdict, error.with_retryable(is_retryable))
    }
}
