//! Turns bollard's errors into ours.

use bollard::errors::Error as DockerError;
use sandfan_core::text::one_line;
use sandfan_core::{Error, ErrorKind, Result};

/// The HTTP status of the daemon's refusal.
pub(crate) fn status(error: &DockerError) -> Option<u16> {
    match error {
        DockerError::DockerResponseServerError { status_code, .. } => Some(*status_code),
        _ => None,
    }
}

/// What the daemon said, if it answered at all.
pub(crate) fn answer(error: &DockerError) -> Option<&str> {
    match error {
        DockerError::DockerResponseServerError { message, .. } | DockerError::DockerStreamError { error: message } => {
            Some(message)
        }
        _ => None,
    }
}

pub(crate) fn failed(what: &str, error: DockerError) -> Error {
    let kind = match (status(&error), &error) {
        (Some(400), _) => ErrorKind::InvalidInput,
        (Some(401 | 403), _) => ErrorKind::Auth,
        (Some(404), _) => ErrorKind::NotFound,
        (_, DockerError::RequestTimeoutError) => ErrorKind::Timeout,
        (_, DockerError::IOError { .. } | DockerError::HyperResponseError { .. }) => ErrorKind::Transport,
        (_, DockerError::HyperLegacyError { .. }) => ErrorKind::Transport,
        _ => ErrorKind::Other,
    };
    // Such an error holds the whole reply, which may have an image's variables.
    if let DockerError::JsonDataError { message, .. } = &error {
        let why = one_line(message, 300);
        return Error::other(format!("cannot {what}: the daemon's reply is not understood: {why}"));
    }
    match answer(&error) {
        Some(answer) => Error::new(kind, format!("cannot {what}: {}", one_line(answer, 600))),
        None => Error::new(kind, format!("cannot {what}")).with_source(error),
    }
}

/// Says what a call to the daemon was for.
pub(crate) trait Purpose<T> {
    fn to(self, what: &str) -> Result<T>;

    /// Like [`to`](Self::to), but a 404 is `None`.
    fn if_there(self, what: &str) -> Result<Option<T>>;
}

impl<T> Purpose<T> for Result<T, DockerError> {
    fn to(self, what: &str) -> Result<T> {
        self.map_err(|error| failed(what, error))
    }

    fn if_there(self, what: &str) -> Result<Option<T>> {
        match self {
            Err(error) if status(&error) == Some(404) => Ok(None),
            other => other.map(Some).to(what),
        }
    }
}
