//! What every vendor's API shares: the clock, the account's limits, and the counters.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Serialize;
use tempfile::TempDir;

use crate::Options;
use crate::faults::Faults;

/// What an emulator has served.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Traffic {
    /// Connections accepted.
    pub connections: u64,
    /// Requests, failed ones included.
    pub requests: u64,
    /// Requests that were given a fault.
    pub faults: u64,
    /// Bytes from clients, headers included.
    pub bytes_in: u64,
    /// Bytes to clients, headers included.
    pub bytes_out: u64,
    /// Sandboxes created.
    pub created: u64,
}

/// One request and its reply.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Recorded {
    /// Its method.
    pub method: String,
    /// Its path, as sent.
    pub path: String,
    /// Its query, as sent.
    pub query: String,
    /// Its headers, by their names in lower case.
    pub headers: BTreeMap<String, String>,
    /// As much of its body as was read.
    pub body: Vec<u8>,
    /// The reply's status, or 0 if there was none.
    pub status: u16,
    /// The reply's content type.
    pub reply_type: String,
    /// As much of the reply's body as was sent.
    pub reply: Vec<u8>,
}

pub(crate) struct World {
    pub(crate) options: Options,
    pub(crate) port: u16,
    pub(crate) faults: Mutex<Faults>,
    pub(crate) traffic: Mutex<Traffic>,
    pub(crate) recorded: Mutex<Vec<Recorded>>,
    /// What the service would keep in its own logs.
    pub(crate) log: Mutex<Vec<String>>,
    folder: TempDir,
    ahead: Mutex<Duration>,
    creates: Mutex<VecDeque<Timestamp>>,
    /// When each deleted sandbox stops counting.
    deleting: Mutex<Vec<Timestamp>>,
}

/// Why a create is refused.
pub(crate) enum Limit {
    Rate,
    Count,
}

impl World {
    pub(crate) fn new(options: Options, port: u16) -> io::Result<Self> {
        let folder = tempfile::Builder::new().prefix("sandfan-emulator-").tempdir()?;
        let faults = Mutex::new(Faults::new(options.seed, options.fault_rate));
        let (traffic, recorded, log, ahead, creates, deleting) = Default::default();
        Ok(Self { options, port, faults, traffic, recorded, log, folder, ahead, creates, deleting })
    }

    pub(crate) fn url(&self) -> String {
        let scheme = if self.options.tls { "https" } else { "http" };
        format!("{scheme}://127.0.0.1:{}", self.port)
    }

    /// Where its TLS certificate is.
    pub(crate) fn certificate(&self) -> PathBuf {
        self.folder().join("certificate.pem")
    }

    /// Adds a line to the service's request log.
    pub(crate) fn log(&self, line: impl Into<String>) {
        self.log.lock().push(line.into());
    }

    /// Browsers and curl take every name under this for the emulator.
    pub(crate) fn domain(&self) -> String {
        format!("localhost:{}", self.port)
    }

    pub(crate) fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub(crate) fn socket(&self) -> PathBuf {
        self.folder().join("socket")
    }

    pub(crate) fn has_quirk(&self, name: &str) -> bool {
        self.options.quirks.iter().any(|quirk| quirk == name || quirk == "all")
    }

    pub(crate) fn now(&self) -> Timestamp {
        Timestamp::now() + *self.ahead.lock()
    }

    pub(crate) fn advance(&self, time: Duration) {
        *self.ahead.lock() += time;
    }

    /// Whether there is room for one more beside `running`.
    pub(crate) fn has_room(&self, running: usize) -> bool {
        let (now, mut deleting) = (self.now(), self.deleting.lock());
        deleting.retain(|&until| until > now);
        running + deleting.len() < self.options.max_sandboxes
    }

    /// Counts a create against the account, unless it is refused.
    pub(crate) fn admit(&self, running: usize) -> Result<(), Limit> {
        let (now, mut creates) = (self.now(), self.creates.lock());
        creates.retain(|&time| time + Duration::from_secs(1) > now);
        if (1..=creates.len()).contains(&self.options.creates_per_second) {
            return Err(Limit::Rate);
        }
        creates.push_back(now);
        if !self.has_room(running) {
            return Err(Limit::Count);
        }
        self.traffic.lock().created += 1;
        Ok(())
    }

    /// Notes a delete, and returns when it will be complete.
    pub(crate) fn release(&self) -> Timestamp {
        let until = self.now() + self.options.delete_time;
        self.deleting.lock().push(until);
        until
    }

    /// The page of `items` that starts at `token`, and the token of the next. `None` for a bad token.
    pub(crate) fn page<T>(
        &self,
        items: Vec<(String, T)>,
        token: Option<&str>,
        limit: usize,
    ) -> Option<(Vec<T>, Option<String>)> {
        let start = token.map_or(Some(""), |token| token.strip_prefix("page-"))?;
        let mut rest = items.into_iter().collect::<BTreeMap<_, _>>().split_off(start).into_iter();
        let page = rest.by_ref().take(limit.min(self.options.page_size)).map(|(_, item)| item).collect();
        Some((page, rest.next().map(|(key, _)| format!("page-{key}"))))
    }
}

/// Random lower-case letters and digits.
pub(crate) fn random_id(length: usize) -> String {
    std::iter::repeat_with(|| fastrand::digit(36)).take(length).collect()
}

/// A key that sorts the newest first.
pub(crate) fn newest_first(created: Timestamp, id: &str) -> String {
    format!("{:020}{id}", i64::MAX - created.as_microsecond())
}
