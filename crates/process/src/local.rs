//! Shells on the host.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::pin::Pin;
use std::process::Stdio;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{self, Poll};

use bytes::{Bytes, BytesMut};
use futures::stream::{self, Stream, StreamExt};
use sandfan_core::{Context, Error, Result, TerminalSize, async_trait};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::process::{Child, ChildStdin};

use crate::spawn::{spawn, spawn_on_terminal};
use crate::{BOOT, Channel, Frame, Quirks, Resize, Transport};

/// Variables that tie git to one repository. A hook or `git rebase --exec` sets them, and they
/// would point git in a workspace at the user's own index and files.
pub const REPOSITORY_VARIABLES: &[&str] = &[
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_COMMON_DIR",
    "GIT_DIR",
    "GIT_GRAFT_FILE",
    "GIT_IMPLICIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_NAMESPACE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_PREFIX",
    "GIT_QUARANTINE_PATH",
    "GIT_SHALLOW_FILE",
    "GIT_WORK_TREE",
];

const SH: &str = "/bin/sh";
/// The size of a quiet stream's reads, and of a busy one's.
const READ_BYTES: (usize, usize) = (4 * 1024, 512 * 1024);

/// The host as a [`Transport`]. Shells inherit this process's environment, except for
/// [`REPOSITORY_VARIABLES`].
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Local;

#[async_trait]
impl Transport for Local {
    async fn open(&self) -> Result<Channel> {
        let mut command = std::process::Command::new(SH);
        command.args(["-c", BOOT]).current_dir("/");
        for name in REPOSITORY_VARIABLES {
            command.env_remove(name);
        }
        before_exec(&mut command, adopt_orphans);
        Channel::spawn(command)
    }

    async fn open_terminal(&self, script: &Path, size: TerminalSize) -> Result<Channel> {
        let failed = |error| Error::other("cannot open a terminal").with_source(error);
        let command = pty_process::Command::new(SH).arg(script).current_dir("/");
        let command = REPOSITORY_VARIABLES.iter().fold(command, |command, name| command.env_remove(name));
        #[allow(unsafe_code)]
        // SAFETY: both functions make only system calls that are safe between fork and exec.
        let command = unsafe { command.pre_exec(|| reset_signals().and_then(|()| adopt_orphans())) };
        let (pty, child) = spawn_on_terminal(command, pty_size(size)).map_err(failed)?;
        let (reader, writer) = pty.into_split();
        let terminal = Terminal(Arc::new(Mutex::new(writer)));
        // Linux reports the end of a terminal as an error.
        let output = frames(reader, Frame::Stdout, |_| {}).take_while(|frame| std::future::ready(frame.is_ok()));
        Ok(Channel::new(terminal.clone(), stream::select(output, exit_frame(child))).with_resize(terminal))
    }

    fn quirks(&self) -> Quirks {
        Quirks { detached: true, ..Quirks::default() }
    }
}

impl Channel {
    /// Runs `command` on the host as a channel: a shell, or a program that leads to one, as
    /// `kubectl exec -i` does. It gets a session of its own, out of reach of the user's Ctrl-C.
    pub fn spawn(mut command: std::process::Command) -> Result<Self> {
        before_exec(&mut command, || {
            // In the other order, a Ctrl-C between the two would kill it.
            rustix::process::setsid()?;
            reset_signals()
        });
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let program = command.get_program().to_owned();
        let mut child = spawn(&mut command.into()).context(|| format!("cannot start {program:?}"))?;
        let (Some(stdin), Some(stdout), Some(stderr)) = (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            return Err(Error::other("a child process has no pipes"));
        };
        let output = stream::select(frames(stdout, Frame::Stdout, widen), frames(stderr, Frame::Stderr, widen));
        Ok(Self::new(Pipe(Some(stdin)), stream::select(output, exit_frame(child))))
    }
}

/// `on_busy` is called when the output fills a pipe of the usual size.
fn frames<R: AsyncRead + Unpin>(
    reader: R,
    frame: fn(Bytes) -> Frame,
    on_busy: fn(&R),
) -> impl Stream<Item = Result<Frame>> {
    stream::try_unfold((reader, READ_BYTES.0), move |(mut reader, size)| async move {
        let mut buffer = BytesMut::with_capacity(size);
        let length = reader.read_buf(&mut buffer).await.context(|| "cannot read a pipe")?;
        let next = (length * 4).clamp(READ_BYTES.0, READ_BYTES.1);
        if size < next && next >= READ_BYTES.1 / 2 {
            on_busy(&reader);
        }
        Ok((length > 0).then(|| (frame(buffer.freeze()), (reader, next))))
    })
}

/// Saves wake-ups. Only busy pipes get this, since a user's pipes share one allowance.
fn widen(_pipe: &impl AsFd) {
    #[cfg(target_os = "linux")]
    rustix::pipe::fcntl_setpipe_size(_pipe, READ_BYTES.1).ok();
}

fn exit_frame(mut child: Child) -> impl Stream<Item = Result<Frame>> {
    stream::once(async move {
        let status = child.wait().await.context(|| "cannot wait for a child process")?;
        Ok(Frame::Exit(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0))))
    })
}

/// Runs `step` in the child. Every step in this file is safe between fork and exec.
fn before_exec(command: &mut std::process::Command, step: fn() -> io::Result<()>) {
    #[allow(unsafe_code)]
    // SAFETY: the steps make only system calls, and neither allocate nor lock.
    unsafe {
        command.pre_exec(step);
    }
}

/// A shell cannot take back a signal that it inherits ignored, as under `nohup` or `&`.
fn reset_signals() -> io::Result<()> {
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGALRM] {
        #[allow(unsafe_code)]
        // SAFETY: this installs no handler, and `signal` is async-signal-safe.
        unsafe {
            libc::signal(signal, libc::SIG_DFL);
        }
    }
    Ok(())
}

/// Makes the shell a subreaper where there is such a thing, so that no daemon can leave its tree.
fn adopt_orphans() -> io::Result<()> {
    #[cfg(target_os = "linux")]
    rustix::process::set_child_subreaper(Some(rustix::process::getpid())).ok();
    Ok(())
}

/// A child's stdin. Shutting it down closes it.
struct Pipe(Option<ChildStdin>);

impl AsyncWrite for Pipe {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        let pipe = self.0.as_mut().ok_or(io::ErrorKind::BrokenPipe)?;
        // Trying first needs no turn of the reactor, which a runtime that is stopping never gives.
        match rustix::io::write(pipe.as_fd(), buf) {
            Ok(written) => Poll::Ready(Ok(written)),
            Err(_) => Pin::new(pipe).poll_write(cx, buf),
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        self.0 = None;
        Poll::Ready(Ok(()))
    }
}

#[derive(Clone)]
struct Terminal(Arc<Mutex<pty_process::OwnedWritePty>>);

impl Terminal {
    fn lock(&self) -> MutexGuard<'_, pty_process::OwnedWritePty> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn pty_size(size: TerminalSize) -> pty_process::Size {
    pty_process::Size::new(size.rows, size.columns)
}

#[async_trait]
impl Resize for Terminal {
    async fn resize(&self, size: TerminalSize) -> Result<()> {
        self.lock().resize(pty_size(size)).map_err(|error| Error::other("cannot resize a terminal").with_source(error))
    }
}

impl AsyncWrite for Terminal {
    fn poll_write(self: Pin<&mut Self>, cx: &mut task::Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut *self.lock()).poll_write(cx, buf)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
