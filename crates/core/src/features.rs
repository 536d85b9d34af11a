//! What only some providers offer. Each trait goes with a [`Capability`](crate::Capability).

use async_trait::async_trait;

use crate::id::{checked_string, is_slug};
use crate::{Command, Error, ErrorKind, Process, Result, Spec, random_token};

/// The size of a terminal, in characters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TerminalSize {
    /// The width.
    pub columns: u16,
    /// The height.
    pub rows: u16,
}

/// Commands on a terminal.
#[async_trait]
pub trait Pty: Send + Sync {
    /// Starts `command` on a new terminal. All its output arrives as stdout, and stdin is always
    /// open: type byte 4 for end of input. `TERM` is `xterm-256color` unless the command sets it.
    async fn open(&self, command: &Command, size: TerminalSize) -> Result<Process>;
}

/// Where a server in a workspace can be reached.
#[derive(Clone, derive_more::Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Endpoint {
    /// An `http` or `https` URL. `Debug` leaves it out, since it can be all that it takes to reach the server.
    #[debug(skip)]
    pub url: String,
    /// Whether the URL is a tunnel through this process, open until the workspace's handle and all
    /// its clones are dropped.
    pub tunnelled: bool,
}

impl Endpoint {
    /// Makes an endpoint. For providers.
    pub fn new(url: impl Into<String>, tunnelled: bool) -> Self {
        Self { url: url.into(), tunnelled }
    }

    /// Makes an endpoint of a URL that a vendor gave, or refuses one that is not plain `http` or `https`.
    pub fn checked(url: String) -> Result<Self> {
        let is_plain = url.bytes().all(|byte| byte.is_ascii_graphic() && !b"\"\\".contains(&byte));
        let is_http = url.starts_with("https://") || url.starts_with("http://");
        if !is_plain || !is_http {
            return Err(Error::new(ErrorKind::Corrupt, "the vendor gave a malformed URL"));
        }
        Ok(Self::new(url, false))
    }
}

/// Servers that run in a workspace.
#[async_trait]
pub trait Ports: Send + Sync {
    /// Returns where `port` can be reached. Any port named in [`Spec::port`](crate::Spec::port)
    /// works for a server that listens on all addresses; other ports may not.
    async fn endpoint(&self, port: u16) -> Result<Endpoint>;
}

/// A part of a snapshot's name: `a-z`, `0-9` and `-` between them, at most 40 characters.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SnapshotTag(String);

checked_string!(
    SnapshotTag,
    |text| is_slug(text) && text.len() <= 40 && text.trim_matches('-') == text,
    "a snapshot's tag (a-z, 0-9 and `-` between them, at most 40 characters)"
);

/// Saving one workspace as the starting point of others.
#[async_trait]
pub trait Snapshot: Send + Sync {
    /// Saves the workspace's disk, and returns a name for
    /// [`Spec::snapshot`](crate::Spec::snapshot).
    ///
    /// The snapshot holds no included file, job output or scratch file. It outlives the workspace,
    /// until [`Snapshots::remove`]. Run no command meanwhile.
    async fn take(&self) -> Result<String> {
        self.take_tagged(&SnapshotTag(random_token(8))).await
    }

    /// Like [`take`](Self::take), under a name that holds `tag`. The caller can then know the snapshot
    /// in a listing, although a crash lost the answer. Use each tag once.
    async fn take_tagged(&self, tag: &SnapshotTag) -> Result<String>;
}

/// The snapshots that a provider keeps.
#[async_trait]
pub trait Snapshots: Send + Sync {
    /// Any text that differs when the disk that `spec` would start with does, such as the image's
    /// id. With `None`, the runner keeps no snapshots of set-up here.
    async fn origin(&self, _spec: &Spec) -> Result<Option<String>> {
        Ok(None)
    }

    /// The names of all that sandfan made.
    async fn list(&self) -> Result<Vec<String>>;

    /// Removes one. It is not an error if it is gone already.
    async fn remove(&self, name: &str) -> Result<()>;
}

/// Rolling one workspace back.
#[async_trait]
pub trait Checkpoints: Send + Sync {
    /// Saves the workspace's disk, and returns the checkpoint's name.
    async fn create(&self) -> Result<String>;

    /// Puts the disk back as it was at that checkpoint.
    async fn restore(&self, name: &str) -> Result<()>;
}

/// Putting one workspace to sleep.
#[async_trait]
pub trait Pause: Send + Sync {
    /// Freezes the workspace. Open streams fail, and jobs carry on once it wakes, which it does
    /// when it is next used or attached to. A job that is being followed wakes it at once.
    async fn pause(&self) -> Result<()>;
}
