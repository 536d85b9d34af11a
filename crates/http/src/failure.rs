use std::time::Duration;

use sandfan_core::{Error, ErrorKind};
use serde_json::Value;

/// An answer whose status is not a success.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Refusal {
    /// The HTTP status.
    pub status: u16,
    /// The vendor's message as one printable line, with our secrets taken out.
    pub message: String,
    /// The body, or `Null` if it is not JSON.
    pub body: Value,
    /// How long the server asked us to wait.
    pub retry_after: Option<Duration>,
}

impl Refusal {
    /// A field of the body, or `""` if it is not text.
    pub fn field(&self, name: &str) -> &str {
        self.body[name].as_str().unwrap_or_default()
    }

    /// What the status alone means.
    pub(crate) fn usual_verdict(&self) -> Verdict {
        match self.status {
            429 => Verdict::NotNow,
            408 | 500 | 502..=504 | 520..=530 => Verdict::InDoubt,
            400 | 422 => Verdict::Final(ErrorKind::InvalidInput),
            401..=403 => Verdict::Final(ErrorKind::Auth),
            404 | 410 => Verdict::Final(ErrorKind::NotFound),
            413 | 414 => Verdict::Final(ErrorKind::TooLarge),
            _ => Verdict::Final(ErrorKind::Other),
        }
    }
}

/// What a [`Refusal`] means for its request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// Nothing was done, and the same request may work in a moment.
    NotNow,
    /// It may or may not have been carried out.
    InDoubt,
    /// Nothing was done, and sending it again at once will not help.
    Final(ErrorKind),
}

/// Why a request has no successful answer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Failure {
    /// The error to pass on.
    pub error: Error,
    /// The server's last answer, if it gave one.
    pub refusal: Option<Box<Refusal>>,
    /// Whether this try, or an earlier one, may have been carried out.
    pub in_doubt: bool,
}

impl Failure {
    /// The failure of a request that may have been carried out.
    pub fn in_doubt(error: Error) -> Self {
        Self { error, refusal: None, in_doubt: true }
    }

    /// The status of the server's last answer.
    pub fn status(&self) -> Option<u16> {
        self.refusal.as_ref().map(|refusal| refusal.status)
    }

    /// Whether the vendor's message holds `text`.
    pub fn says(&self, text: &str) -> bool {
        self.refusal.as_ref().is_some_and(|refusal| refusal.message.contains(text))
    }

    /// An error of another kind, with `advice` after the vendor's words.
    pub fn advise(self, kind: ErrorKind, advice: impl AsRef<str>) -> Error {
        Error::new(kind, format!("{}; {}", self.error.message(), advice.as_ref()))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, refusal: None, in_doubt: false }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.error
    }
}
