//! Flow control for a shell's output.
//!
//! Daytona never makes a process wait. It keeps the last 8 MiB of its output and drops the rest. So
//! `relay.sh` holds the shell back, until we say how much we have read.

use std::path::Path;

use sandfan_process::{BOOT, Frame};
use tokio::sync::watch;

/// With what the relay may add, both streams together stay at 5 MiB.
const WINDOW: u64 = 1536 * 1024;
/// We report whenever we have read this much more.
const STEP: u64 = 512 * 1024;
pub(crate) const EVERYTHING: u64 = 1 << 62;
const REPORT: &str = r#"cd "$0" || exit 0; echo "$1" 1<>1.read; echo "$2" 1<>2.read"#;

fn shell(script: &str, arguments: impl IntoIterator<Item = String>) -> Vec<String> {
    ["/bin/sh", "-c", script].map(String::from).into_iter().chain(arguments).collect()
}

/// The command that starts a shell behind a relay.
pub(crate) fn relay(folder: &Path) -> Vec<String> {
    let code: Vec<_> = include_str!("relay.sh").lines().map(str::trim).filter(|line| !line.starts_with('#')).collect();
    shell(&code.join("\n"), [BOOT.into(), folder.to_string_lossy().into(), WINDOW.to_string(), EVERYTHING.to_string()])
}

/// The command that tells the relay how much of each stream has been read. A repeat does no harm.
pub(crate) fn report(folder: &Path, read: [u64; 2]) -> Vec<String> {
    shell(REPORT, [folder.to_string_lossy().into(), read[0].to_string(), read[1].to_string()])
}

/// Counts what has been read, and says when a report is due.
pub(crate) struct Meter {
    read: [u64; 2],
    pub(crate) reported: watch::Sender<[u64; 2]>,
}

impl Meter {
    pub(crate) fn new() -> Self {
        Self { read: [0; 2], reported: watch::Sender::new([0; 2]) }
    }

    pub(crate) fn count(&mut self, frame: &Frame) {
        let (stream, bytes) = match frame {
            Frame::Stdout(bytes) => (0, bytes),
            Frame::Stderr(bytes) => (1, bytes),
            _ => return,
        };
        self.read[stream] += bytes.len() as u64;
        if self.read[stream] - self.reported.borrow()[stream] >= STEP {
            self.reported.send_replace(self.read);
        }
    }
}
