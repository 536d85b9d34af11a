//! Shares connections between channels, and replaces those that die.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use backon::Retryable;
use futures::FutureExt;
use parking_lot::Mutex;
use russh::Channel;
use russh::client::{Handle, Msg};
use sandfan_core::{Error, ErrorKind, Result};
use tokio::sync::{OnceCell, Semaphore};

use crate::SshConfig;
use crate::connection::{Connection, HostCheck};
use crate::route::{self, Hop};

/// A stock server allows ten channels, and frees one only some time after we have closed it.
const CHANNELS: usize = 8;
/// A stock server starts dropping connections once ten are logging in.
const HANDSHAKES: usize = 4;
/// How many unused connections stay open.
const IDLE: usize = 4;
const TRIES: u32 = 5;

/// Proving russh's types to be `Send` takes the compiler seconds. Behind `dyn` it does so once, and not for
/// each method of everything that holds a pool.
type AnyConnection = Box<dyn Deref<Target = Connection> + Send + Sync>;

/// A place in the pool for one connection.
#[derive(Default)]
struct Slot {
    /// Channels are promised before the connection is made, so that many callers wait for one login.
    connection: OnceCell<Result<AnyConnection>>,
    used: AtomicUsize,
    retired: AtomicBool,
}

impl Slot {
    fn is_dead(&self) -> bool {
        let has_failed =
            |connection: &Result<AnyConnection>| connection.as_ref().map_or(true, |open| open.session.is_closed());
        self.retired.load(Ordering::Relaxed) || self.connection.get().is_some_and(has_failed)
    }
}

/// The right to use part or all of a connection, which stays open for as long as this lives.
pub(crate) struct Lease {
    slot: Arc<Slot>,
    share: usize,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.slot.used.fetch_sub(self.share, Ordering::Relaxed);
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
    slots: Mutex<Vec<Arc<Slot>>>,
    handshakes: Semaphore,
    /// How many channels share a connection. It shrinks for a server that allows fewer.
    capacity: AtomicUsize,
}

impl Pool {
    pub(crate) fn new(config: SshConfig) -> Self {
        let handshakes = Semaphore::new(HANDSHAKES);
        Self { config, hops: OnceCell::new(), slots: Mutex::default(), handshakes, capacity: CHANNELS.into() }
    }

    fn lease(&self, purpose: Purpose) -> Lease {
        let mut slots = self.slots.lock();
        let mut idle = 0;
        slots.retain(|slot| {
            let is_idle = slot.used.load(Ordering::Relaxed) == 0;
            idle += usize::from(is_idle);
            !slot.is_dead() && (!is_idle || idle <= IDLE)
        });
        let share = if matches!(purpose, Purpose::Shared) { 1 } else { CHANNELS };
        let has_room = |slot: &&Arc<Slot>| match slot.used.load(Ordering::Relaxed) {
            0 => true,
            used => used + share <= self.capacity.load(Ordering::Relaxed),
        };
        // The fullest comes first, which leaves idle ones for those who need a whole one.
        let fullest = slots.iter().filter(has_room).max_by_key(|slot| slot.used.load(Ordering::Relaxed)).cloned();
        let slot = fullest.unwrap_or_else(|| {
            let slot = Arc::<Slot>::default();
            slots.push(slot.clone());
            slot
        });
        slot.used.fetch_add(share, Ordering::Relaxed);
        Lease { slot, share }
    }

    async fn session<'a>(&self, slot: &'a Slot) -> Result<&'a Handle<HostCheck>> {
        let connect = async || {
            let hops = self.hops.get_or_try_init(|| route::resolve(&self.config)).await?;
            let _turn = self.handshakes.acquire().await;
            tracing::debug!(host = self.config.host, "connecting");
            let connection = Connection::open(hops).boxed().await?;
            Ok(Box::new(Box::new(connection)) as AnyConnection)
        };
        slot.connection.get_or_init(connect).await.as_ref().map(|connection| &connection.session).map_err(Clone::clone)
    }

    /// Connects if need be.
    pub(crate) async fn check(&self) -> Result<()> {
        with_retries(|| async { self.session(&self.lease(Purpose::Shared).slot).await.map(drop) }).await
    }

    /// Opens a channel, on another connection if one is full or has died.
    pub(crate) async fn open(&self, purpose: Purpose) -> Result<(Channel<Msg>, Lease)> {
        with_retries(|| async {
            let lease = self.lease(purpose);
            let channel = self.open_on(self.session(&lease.slot).await?, &lease, purpose).await?;
            Ok((channel, lease))
        })
        .await
    }

    async fn open_on(&self, session: &Handle<HostCheck>, lease: &Lease, purpose: Purpose) -> Result<Channel<Msg>> {
        let opened = match purpose {
            Purpose::Port(port) => session.channel_open_direct_tcpip("localhost", port.into(), "127.0.0.1", 0).await,
            _ => session.channel_open_session().await,
        };
        opened.map_err(|error| match (error, purpose) {
            (error @ russh::Error::ChannelOpenFailure(_), Purpose::Port(port)) => {
                Error::other(format!("the host does not forward to its port {port}")).with_source(error)
            }
            (error, _) => {
                let is_first = !lease.slot.retired.swap(true, Ordering::Relaxed);
                if is_first && matches!(error, russh::Error::ChannelOpenFailure(_)) {
                    self.capacity.fetch_min((lease.slot.used.load(Ordering::Relaxed) / 2).max(1), Ordering::Relaxed);
                }
                Error::new(ErrorKind::Transport, format!("cannot open a channel to {}", self.config.host))
                    .with_source(error)
            }
        })
    }
}

/// Tries again after a failure that may pass. A refused login is not repeated.
async fn with_retries<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> Result<T> {
    let pauses = (0..TRIES - 1).map(|tries| Duration::from_millis(50) * tries.pow(2));
    attempt.retry(pauses).when(Error::is_retryable).await
}
