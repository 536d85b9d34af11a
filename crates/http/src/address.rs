use std::fmt;

use sandfan_core::{Error, Result};
use url::{Host, Url};

/// The base URL of a service. It prints as its host and port alone.
#[derive(Clone, derive_more::Debug, PartialEq, Eq)]
#[debug("Address({})", self)]
pub struct Address(pub(crate) Url);

impl Address {
    /// Parses `text`. An error names `setting` as where it came from, and does not quote it.
    pub fn parse(text: &str, setting: &str) -> Result<Self> {
        let is_plain = |url: &Url| {
            matches!(url.scheme(), "http" | "https")
                && url.username().is_empty()
                && (url.password(), url.query(), url.fragment()) == (None, None, None)
        };
        Url::parse(text.trim()).ok().filter(is_plain).map(Self).ok_or_else(|| {
            Error::invalid(format!("{setting} must be an http:// or https:// URL, with no login or query"))
        })
    }

    /// The host's name or address.
    pub fn host(&self) -> &str {
        self.0.host_str().unwrap_or_default()
    }

    /// The scheme, host and port, as a URL.
    pub fn origin(&self) -> String {
        self.0.origin().ascii_serialization()
    }

    /// Whether it is `https`.
    pub fn is_secure(&self) -> bool {
        self.0.scheme() == "https"
    }

    /// Whether it is on this machine.
    pub fn is_loopback(&self) -> bool {
        match self.0.host() {
            Some(Host::Domain(name)) => name == "localhost",
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            None => false,
        }
    }

    /// Appends path segments. Each stays one segment, whatever it holds.
    #[must_use]
    pub fn join(&self, segments: &[&str]) -> Self {
        let mut url = self.0.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            // The URL parser would drop these, and the request would go to another route.
            let named = |segment| if matches!(segment, "" | "." | "..") { "_" } else { segment };
            path.pop_if_empty().extend(segments.iter().copied().map(named));
        }
        Self(url)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.port() {
            Some(port) => write!(f, "{}:{port}", self.host()),
            None => f.write_str(self.host()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_segment_cannot_change_the_route() {
        let base = Address::parse("https://example.invalid/api/", "URL").unwrap();
        assert_eq!(base.join(&["a/../b?c#d", "..", ""]).0.path(), "/api/a%2F..%2Fb%3Fc%23d/_/_");
    }

    #[test]
    fn a_bad_url_is_named_and_not_quoted() {
        for text in ["", "example.invalid", "ftp://x", "https://me:hunter2@x", "https://x/?key=hunter2"] {
            let message = Address::parse(text, "MY_URL").unwrap_err().to_string();
            assert!(message.contains("MY_URL") && !message.contains("hunter2"), "{message}");
        }
    }
}
