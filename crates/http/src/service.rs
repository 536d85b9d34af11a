use std::sync::Arc;

use reqwest::Method;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use sandfan_core::text::one_line;
use sandfan_core::{Error, ErrorKind, Result, Secret};

use crate::connections::Connections;
use crate::{Address, Refusal, Request, Verdict};

/// What is particular to one vendor's errors.
#[derive(Clone, Copy, Debug)]
pub struct Dialect {
    pub(crate) name: &'static str,
    pub(crate) judge: fn(&Refusal) -> Option<Verdict>,
    pub(crate) route_words: &'static [&'static str],
}

impl Dialect {
    /// Errors call the vendor `name`. `judge` knows the refusals that their status alone does not explain.
    pub const fn new(name: &'static str, judge: fn(&Refusal) -> Option<Verdict>) -> Self {
        Self { name, judge, route_words: &[] }
    }

    /// Names the fixed parts of the vendor's paths. A bug report shows `*` for every other part.
    #[must_use]
    pub const fn with_route_words(self, route_words: &'static [&'static str]) -> Self {
        Self { route_words, ..self }
    }
}

/// One vendor's API at one address. Clones, and services made with [`at`](Self::at), share connections.
#[derive(Clone, derive_more::Debug)]
#[debug("Service({} at {address})", dialect.name)]
#[must_use]
pub struct Service {
    pub(crate) connections: Arc<Connections>,
    pub(crate) address: Address,
    pub(crate) dialect: Dialect,
    pub(crate) headers: HeaderMap,
    pub(crate) auth_advice: Option<String>,
    secrets: Vec<Secret>,
}

impl Service {
    /// Makes a service. It does no I/O.
    pub fn new(address: Address, dialect: Dialect) -> Self {
        let connections = Arc::default();
        Self { connections, address, dialect, headers: HeaderMap::new(), auth_advice: None, secrets: Vec::new() }
    }

    /// Another service on the same connections. It has none of this one's headers or credentials.
    pub fn at(&self, address: Address, dialect: Dialect) -> Self {
        Self { connections: self.connections.clone(), ..Self::new(address, dialect) }
    }

    /// Its address.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Sends this header with every request. `name` must be in lower case.
    pub fn header(mut self, name: &'static str, value: &str) -> Result<Self> {
        self.headers.insert(HeaderName::from_static(name), header_value(name, value)?);
        Ok(self)
    }

    /// Sends `prefix` and `secret` as this header with every request, and keeps the secret out of
    /// errors. `origin` is where it came from, such as a variable's name.
    pub fn credential(mut self, name: &'static str, prefix: &str, secret: &Secret, origin: &str) -> Result<Self> {
        let secret = secret.expose().trim();
        let malformed = |_| Error::new(ErrorKind::Auth, format!("{origin} holds characters that no credential has"));
        let mut value = header_value(name, &format!("{prefix}{secret}")).map_err(malformed)?;
        value.set_sensitive(true);
        self.headers.insert(HeaderName::from_static(name), value);
        if !secret.is_empty() {
            self.secrets.push(secret.into());
        }
        self.auth_advice = Some(format!("check {origin}"));
        Ok(self)
    }

    /// A short digest of its address and its credentials, which tells one account from another.
    pub fn account(&self) -> String {
        let credentials = Vec::from_iter(self.secrets.iter().map(Secret::expose));
        sandfan_core::digest(format!("{} {}", self.address.origin(), credentials.join(" ")), 4)
    }

    /// A `GET`, which is [repeatable](Request::repeatable).
    pub fn get(&self, path: &[&str]) -> Request<'_> {
        Request::new(self, Method::GET, path).repeatable()
    }

    /// A `PUT`, which is [repeatable](Request::repeatable).
    pub fn put(&self, path: &[&str]) -> Request<'_> {
        Request::new(self, Method::PUT, path).repeatable()
    }

    /// A `DELETE`, which is [repeatable](Request::repeatable).
    pub fn delete(&self, path: &[&str]) -> Request<'_> {
        Request::new(self, Method::DELETE, path).repeatable()
    }

    /// A `POST`.
    pub fn post(&self, path: &[&str]) -> Request<'_> {
        Request::new(self, Method::POST, path)
    }

    /// A `PATCH`.
    pub fn patch(&self, path: &[&str]) -> Request<'_> {
        Request::new(self, Method::PATCH, path)
    }

    /// Makes the vendor's `text` fit for an error: one short, printable line with none of our secrets.
    pub fn quote(&self, text: &str) -> String {
        one_line(self.secrets.iter().fold(text.to_owned(), |text, secret| text.replace(secret.expose(), "***")), 400)
    }
}

pub(crate) fn header_value(name: &str, value: &str) -> Result<HeaderValue> {
    let parsed = HeaderValue::from_str(value).ok().filter(|_| value.is_ascii());
    parsed.ok_or_else(|| Error::invalid(format!("the value for {name} cannot go in a header")))
}
