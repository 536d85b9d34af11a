use std::error::Error as StdError;
use std::sync::Arc;
use std::{fmt, io};

use serde::{Deserialize, Serialize};

use crate::Hint;

/// The result of any sandfan operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in the terms that a caller acts on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// Credentials are missing or were refused, or the other side could not prove who it is.
    Auth,
    /// The workspace id, file, folder, revision, image or job does not exist.
    NotFound,
    /// The program of a command does not exist or is not executable, so nothing ran.
    ProgramNotFound,
    /// The workspace behind a handle is gone: destroyed, expired or dropped by its provider.
    WorkspaceLost,
    /// The provider took the workspace's machine back, and it is gone. A new one may fare better.
    Preempted,
    /// A job [died with no status](crate::JobEnd::Lost). Its workspace is still there.
    Lost,
    /// Too many requests.
    RateLimited,
    /// The account has no room for another workspace.
    Quota,
    /// The provider cannot honour the request. Nothing was created.
    Unsupported,
    /// The request is malformed. Nothing was done.
    InvalidInput,
    /// Something is past a stated limit.
    TooLarge,
    /// What a workspace returned failed its checks, and was discarded.
    Corrupt,
    /// Two sets of changes cannot be merged.
    Conflict,
    /// The provider did not answer in time. (A command's own timeout is an
    /// [`ExitCause`](crate::ExitCause), not an error.)
    Timeout,
    /// The provider cannot be reached, or the connection broke.
    Transport,
    /// A [`Cancel`](crate::Cancel) was raised.
    Cancelled,
    /// Anything else. The message says what.
    Other,
}

impl ErrorKind {
    /// Whether it says that the workspace no longer exists.
    pub fn is_gone(self) -> bool {
        matches!(self, Self::WorkspaceLost | Self::Preempted)
    }
}

/// The one error type. A command that exits non-zero is a result, not an error.
///
/// `{}` prints the provider, the operation and the message; `{:#}` adds the chain of sources.
/// Messages can quote a workspace, so pass them through [`text::printable`](crate::text::printable)
/// before they reach a terminal.
#[derive(Clone, Debug)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    message: String,
    retryable: bool,
    hint: Option<Hint>,
    origin: Option<(&'static str, &'static str)>,
    source: Option<Arc<dyn StdError + Send + Sync>>,
}

impl Error {
    /// Makes an error. Rate limits, quotas, pre-emptions, timeouts and transport errors start out retryable.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        use ErrorKind::{Preempted, Quota, RateLimited, Timeout, Transport};
        let retryable = matches!(kind, RateLimited | Preempted | Quota | Timeout | Transport);
        Self(Box::new(Details { kind, message: message.into(), retryable, hint: None, origin: None, source: None }))
    }

    /// Makes an [`ErrorKind::InvalidInput`] error.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// Makes an [`ErrorKind::Other`] error.
    pub fn other(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Other, message)
    }

    /// Attaches the underlying error.
    #[must_use]
    pub fn with_source(mut self, source: impl Into<Box<dyn StdError + Send + Sync>>) -> Self {
        self.0.source = Some(source.into().into());
        self
    }

    /// Sets whether trying again may help.
    #[must_use]
    pub fn with_retryable(mut self, retryable: bool) -> Self {
        self.0.retryable = retryable;
        self
    }

    /// Attaches the way out.
    #[must_use]
    pub fn with_hint(mut self, hint: Hint) -> Self {
        self.0.hint = Some(hint);
        self
    }

    /// Names the kind of provider and the operation that failed. The outermost call wins.
    #[must_use]
    pub fn during(mut self, provider: &'static str, operation: &'static str) -> Self {
        self.0.origin = Some((provider, operation));
        self
    }

    /// The kind to match on.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The message alone.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// Whether the cause may pass. It does not say that repeating a command is harmless.
    pub fn is_retryable(&self) -> bool {
        self.0.retryable
    }

    /// Whether the account has no room now, and will have once another workspace is gone.
    pub fn is_account_full(&self) -> bool {
        self.kind() == ErrorKind::Quota && self.is_retryable()
    }

    /// The way out, from this error or the nearest of its sources that has one. `{}` leaves it out.
    pub fn hint(&self) -> Option<&Hint> {
        self.0.hint.as_ref().or_else(|| self.source()?.downcast_ref::<Self>()?.hint())
    }

    /// The kind of provider that failed, such as `docker`.
    pub fn provider(&self) -> Option<&'static str> {
        self.0.origin.map(|(provider, _)| provider)
    }

    /// The operation that failed, such as `create`.
    pub fn operation(&self) -> Option<&'static str> {
        self.0.origin.map(|(_, operation)| operation)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some((provider, operation)) = self.0.origin {
            write!(f, "{provider} {operation}: ")?;
        }
        f.write_str(&self.0.message)?;
        if f.alternate() {
            for source in std::iter::successors(self.source(), |&error| error.source()) {
                write!(f, ": {source}")?;
            }
        }
        Ok(())
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}

/// Turns an I/O error on the host into an [`Error`] that says what was being done.
pub trait Context<T> {
    /// Wraps the error with the message that `what` returns.
    fn context<M: Into<String>>(self, what: impl FnOnce() -> M) -> Result<T>;
}

impl<T> Context<T> for io::Result<T> {
    fn context<M: Into<String>>(self, what: impl FnOnce() -> M) -> Result<T> {
        self.map_err(|source| {
            let missing = source.kind() == io::ErrorKind::NotFound;
            let kind = if missing { ErrorKind::NotFound } else { ErrorKind::Other };
            Error::new(kind, what()).with_source(source)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_alternate_form_prints_the_whole_chain() {
        let error = Error::new(ErrorKind::Transport, "no answer")
            .with_source(io::Error::other("reset"))
            .during("ssh", "create");
        assert_eq!(error.to_string(), "ssh create: no answer");
        assert_eq!(format!("{error:#}"), "ssh create: no answer: reset");
        assert!(error.is_retryable());
        assert!(!Error::invalid("bad").is_retryable());
    }
}
