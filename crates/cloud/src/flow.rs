//! Flow control, for a vendor that never makes a process wait for its reader.
//!
//! Such a vendor drops old output, or keeps it without bound. So `relay.sh` holds the shell back,
//! until we say how much we have read.

use std::path::PathBuf;
use std::sync::Arc;

use futures::{Stream, StreamExt, TryStreamExt};
use sandfan_core::{Result, random_token};
use sandfan_process::{BOOT, Frame, Layout};
use tokio::sync::{Semaphore, mpsc, watch};
use tokio_util::task::AbortOnDropHandle;

/// With what the relay may add, both streams together stay at 5 MiB.
const WINDOW: u64 = 1536 * 1024;
/// We report whenever we have read this much more.
const STEP: u64 = 512 * 1024;
/// How much output may wait here for a slow reader. It is more than a relay lets through.
const MAX_UNREAD: usize = 7 * 1024 * 1024;
const EVERYTHING: u64 = 1 << 62;
const REPORT: &str = r#"cd "$0" || exit 0; echo "$1" 1<>1.read; echo "$2" 1<>2.read"#;

/// The relay in front of one shell. The vendor never has more than 5 MiB of its output unread.
#[derive(Clone, Debug)]
pub struct Relay(PathBuf);

fn shell(script: &str, arguments: impl IntoIterator<Item = String>) -> Vec<String> {
    ["/bin/sh", "-c", script].map(String::from).into_iter().chain(arguments).collect()
}

impl Relay {
    /// Names a new relay, whose FIFOs go beside the workspace's folders.
    pub fn new(layout: &Layout) -> Self {
        Self(layout.state().with_file_name("flow").join(random_token(8)))
    }

    fn folder(&self) -> String {
        self.0.to_string_lossy().into()
    }

    /// The command that starts the relay and its shell.
    pub fn command(&self) -> Vec<String> {
        let code: Vec<_> =
            include_str!("relay.sh").lines().map(str::trim).filter(|line| !line.starts_with('#')).collect();
        shell(&code.join("\n"), [BOOT.into(), self.folder(), WINDOW.to_string(), EVERYTHING.to_string()])
    }

    /// The command that lets the shell go on for good, once nobody reads it any more.
    pub fn release(&self) -> Vec<String> {
        self.report([EVERYTHING; 2])
    }

    fn report(&self, read: [u64; 2]) -> Vec<String> {
        shell(REPORT, [self.folder(), read[0].to_string(), read[1].to_string()])
    }

    /// Reports to the relay how far `frames` have been read. `run` starts a command, and may repeat it.
    pub fn meter<S, R, F>(&self, frames: S, run: R) -> impl Stream<Item = Result<Frame>> + Send + use<S, R, F>
    where
        S: Stream<Item = Result<Frame>> + Send + 'static,
        R: Fn(Vec<String>) -> F + Send + Sync + 'static,
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let (relay, (reported, mut reports), mut read) = (self.clone(), watch::channel([0; 2]), [0; 2]);
        let keep_reporting = async move {
            while reports.changed().await.is_ok() {
                let read = *reports.borrow_and_update();
                run(relay.report(read)).await?;
            }
            Ok(())
        };
        read_ahead(frames, keep_reporting).inspect_ok(move |frame| {
            let stream = usize::from(matches!(frame, Frame::Stderr(_)));
            read[stream] += size(frame) as u64;
            if read[stream] - reported.borrow()[stream] >= STEP {
                reported.send_replace(read);
            }
        })
    }
}

fn size(frame: &Frame) -> usize {
    if let Frame::Stdout(bytes) | Frame::Stderr(bytes) = frame { bytes.len() } else { 0 }
}

/// Fetches `frames` as they come, since vendors forget them ten minutes after an exit. It also runs
/// `beside`, whose failure is the stream's.
pub fn read_ahead(
    frames: impl Stream<Item = Result<Frame>> + Send + 'static,
    beside: impl Future<Output = Result<()>> + Send + 'static,
) -> impl Stream<Item = Result<Frame>> + Send + 'static {
    let ((sender, mut receiver), room) = (mpsc::unbounded_channel(), Arc::new(Semaphore::new(MAX_UNREAD)));
    let fetching = AbortOnDropHandle::new(tokio::spawn(async move {
        let fetch = frames.try_for_each(async |frame| {
            let place =
                room.clone().acquire_many_owned((size(&frame) + size_of::<Frame>()).min(MAX_UNREAD) as u32).await;
            sender.send((Ok(frame), place.ok())).ok();
            Ok(())
        });
        let ended = tokio::select! { ended = fetch => ended, Err(error) = beside => Err(error) };
        ended.or_else(|error| sender.send((Err(error), None))).ok();
    }));
    futures::stream::poll_fn(move |cx| receiver.poll_recv(cx)).map(move |(frame, _place)| {
        let _for_as_long_as_the_stream = &fetching;
        frame
    })
}
