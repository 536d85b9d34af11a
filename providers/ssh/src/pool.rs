//! Shares connections between channels, and replaces those that die.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use russh::Channel;
use russh::client::{Handle, Msg};
use sandfan_core::{Error, ErrorKind, Result};
use tokio::sync::{OnceCell, Semaphore};

use crate::SshConfig;
use crate::connection::{Connection, Guard};
use crate::route::{self, Hop};

/// A stock server allows ten channels, and frees one only some time after we have closed it.
const CHANNELS: usize = 8;
/// A stock server starts dropping connections once ten are logging in.
const HANDSHAKES: usize = 4;
/// How many unused connections stay open.
const IDLE: usize = 4;
const TRIES: u32 = 5;

struct Line {
    /// Channels are promised before the connection is made, so that many callers wait for one login.
    connection: OnceCell<Result<Connection>>,
    used: AtomicUsize,
    retired: AtomicBool,
}

impl Line {
    fn is_dead(&self) -> bool {
        let has_failed =
            |connection: &Result<Connection>| connection.as_ref().map_or(true, |open| open.session.is_closed());
        self.retired.load(Ordering::Relaxed) || self.connection.get().is_some_and(has_failed)
    }
}

/// The right to use part or all of a connection, which stays open for as long as this lives.
pub(crate) struct Lease {
    line: Arc<Line>,
    share: usize,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.line.used.fetch_sub(self.share, Ordering::Relaxed);
    }
}

/// What a channel is for.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    /// A command that shares its connection.
    Shared,
    /// A command with a connection to itself, which it may therefore hold up.
    Alone,
    /// Likewise, but to this port on the host's loopback.
    Port(u16),
}

pub(crate) struct Pool {
    config: SshConfig,
    hops: OnceCell<Vec<Hop>>,
    lines: Mutex<Vec<Arc<Line>>>,
    handshakes: Semaphore,
    /// How many channels share a connection. It shrinks for a server that allows fewer.
    capacity: AtomicUsize,
}

impl Pool {
    pub(crate) fn new(config: SshConfig) -> Self {
        Self {
            config,
            hops: OnceCell::new(),
            lines: Mutex::default(),
            handshakes: Semaphore::new(HANDSHAKES),
            capacity: CHANNELS.into(),
        }
    }

    fn lines(&self) -> MutexGuard<'_, Vec<Arc<Line>>> {
        self.lines.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn lease(&self, purpose: Purpose) -> Lease {
        let mut lines = self.lines();
        let mut idle = 0;
        lines.retain(|line| {
            let is_idle = line.used.load(Ordering::Relaxed) == 0;
            idle += usize::from(is_idle);
            !line.is_dead() && (!is_idle || idle <= IDLE)
        });
        let share = if matches!(purpose, Purpose::Shared) { 1 } else { CHANNELS };
        let has_room = |line: &&Arc<Line>| match line.used.load(Ordering::Relaxed) {
            0 => true,
            used => used + share <= self.capacity.load(Ordering::Relaxed),
        };
        // The fullest comes first, which leaves idle ones for those who need a whole one.
        let line =
            lines.iter().filter(has_room).max_by_key(|line| line.used.load(Ordering::Relaxed)).cloned().unwrap_or_else(
                || {
                    let line = Arc::new(Line { connection: OnceCell::new(), used: 0.into(), retired: false.into() });
                    lines.push(line.clone());
                    line
                },
            );
        line.used.fetch_add(share, Ordering::Relaxed);
        Lease { line, share }
    }

    async fn session<'a>(&self, line: &'a Line) -> Result<&'a Handle<Guard>> {
        let connect = async || {
            let hops = self.hops.get_or_try_init(|| route::resolve(&self.config)).await?;
            let _turn = self.handshakes.acquire().await;
            tracing::debug!(host = self.config.host, "connecting");
            Connection::open(hops).await
        };
        line.connection.get_or_init(connect).await.as_ref().map(|connection| &connection.session).map_err(Clone::clone)
    }

    /// Connects if need be.
    pub(crate) async fn check(&self) -> Result<()> {
        persist(|| async { self.session(&self.lease(Purpose::Shared).line).await.map(drop) }).await
    }

    /// Opens a channel, on another connection if one is full or has died.
    pub(crate) async fn open(&self, purpose: Purpose) -> Result<(Channel<Msg>, Lease)> {
        persist(|| async {
            let lease = self.lease(purpose);
            let channel = self.open_on(self.session(&lease.line).await?, &lease, purpose).await?;
            Ok((channel, lease))
        })
        .await
    }

    async fn open_on(&self, session: &Handle<Guard>, lease: &Lease, purpose: Purpose) -> Result<Channel<Msg>> {
        let opened = match purpose {
            Purpose::Port(port) => session.channel_open_direct_tcpip("localhost", port.into(), "127.0.0.1", 0).await,
            _ => session.channel_open_session().await,
        };
        opened.map_err(|error| match (error, purpose) {
            (error @ russh::Error::ChannelOpenFailure(_), Purpose::Port(port)) => {
                Error::other(format!("the host does not forward to its port {port}")).with_source(error)
            }
            (error, _) => {
                let is_first = !lease.line.retired.swap(true, Ordering::Relaxed);
                if is_first && matches!(error, russh::Error::ChannelOpenFailure(_)) {
                    self.capacity.fetch_min((lease.line.used.load(Ordering::Relaxed) / 2).max(1), Ordering::Relaxed);
                }
                Error::new(ErrorKind::Transport, format!("cannot open a channel to {}", self.config.host))
                    .with_source(error)
            }
        })
    }
}

/// Tries again after a failure that may pass. A refused login is not repeated.
async fn persist<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> Result<T> {
    for tries in 0..TRIES - 1 {
        match attempt().await {
            Err(error) if error.is_retryable() => tokio::time::sleep(Duration::from_millis(50) * tries.pow(2)).await,
            result => return result,
        }
    }
    attempt().await
}
