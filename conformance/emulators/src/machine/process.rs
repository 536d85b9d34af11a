//! Commands on a machine.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use rustix::termios::Winsize;
use serde_json::json;
use tokio::net::unix::pipe::{Receiver, Sender};
use tokio_util::io::ReaderStream;

use super::link::gone;
use super::{Machine, PATH};

/// What to start.
pub(crate) struct Spawn {
    pub(crate) argv: Vec<String>,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) cwd: String,
    /// Rows and columns.
    pub(crate) terminal: Option<(u16, u16)>,
    /// Without this, stdin is `/dev/null`.
    pub(crate) has_stdin: bool,
    /// Without this, it shares a process group with every other such command.
    pub(crate) own_session: bool,
    /// The most that is read from its output at a time.
    pub(crate) piece: usize,
}

/// Which output a piece came from. A terminal's counts as stdout.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pipe {
    Stdout,
    Stderr,
}

pub(crate) struct Child {
    pub(crate) pid: i32,
    pub(crate) stdin: Option<Sender>,
    /// It ends when no process holds the pipes any more. The command waits while it is not read.
    pub(crate) output: BoxStream<'static, (Pipe, Bytes)>,
    pub(crate) terminal: Option<Terminal>,
    /// A command whose machine is switched off counts as killed.
    pub(crate) exit: BoxFuture<'static, ExitStatus>,
}

pub(crate) struct Terminal(OwnedFd);

impl Terminal {
    pub(crate) fn resize(&self, (ws_row, ws_col): (u16, u16)) {
        rustix::termios::tcsetwinsize(&self.0, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).ok();
    }
}

impl Machine {
    /// A command of the default user's, in their home folder.
    pub(crate) fn command(&self, argv: Vec<String>) -> Spawn {
        let (name, home) = (self.disk.user.name, self.disk.user.home);
        let env = [("PATH", PATH), ("HOME", home), ("USER", name), ("LOGNAME", name)];
        let env = env.map(|(name, value)| (name.into(), value.into())).into();
        Spawn { argv, env, cwd: home.into(), terminal: None, has_stdin: true, own_session: false, piece: 32 * 1024 }
    }

    /// Fails with `NotFound` if the program or the working directory does not exist.
    pub(crate) async fn spawn(&self, spawn: Spawn) -> io::Result<Child> {
        let (stdio, stdin, outputs, terminal) = match spawn.terminal {
            Some(size) => {
                let (_, ends) = self.link.ask(&json!({ "do": "terminal" }), &[])?.next().await?;
                let [near, far] = <[OwnedFd; 2]>::try_from(ends).map_err(|_| gone())?;
                let (stdin, stdout, terminal) = (near.try_clone()?, near.try_clone()?, Terminal(near));
                terminal.resize(size);
                ([far.try_clone()?, far.try_clone()?, far], Some(stdin), vec![(Pipe::Stdout, stdout)], Some(terminal))
            }
            None => {
                let pipe = || io::pipe().map(|(reader, writer)| (OwnedFd::from(reader), OwnedFd::from(writer)));
                let (stdin, stdout, stderr) = (pipe()?, pipe()?, pipe()?);
                let stdin =
                    if spawn.has_stdin { (stdin.0, Some(stdin.1)) } else { (File::open("/dev/null")?.into(), None) };
                ([stdin.0, stdout.1, stderr.1], stdin.1, vec![(Pipe::Stdout, stdout.0), (Pipe::Stderr, stderr.0)], None)
            }
        };
        let request = json!({
            "do": "spawn", "argv": spawn.argv, "env": spawn.env, "cwd": spawn.cwd,
            "terminal": terminal.is_some(), "session": spawn.own_session,
        });
        let answers = self.link.ask(&request, &stdio.each_ref().map(AsFd::as_fd))?;
        let pid = answers.next().await?.0["pid"].as_i64().ok_or_else(gone)? as i32;
        let exit = async move {
            let status = answers.next().await.ok().and_then(|(answer, _)| answer["status"].as_i64());
            ExitStatus::from_raw(status.unwrap_or(9) as i32)
        };

        let unblocked = |end: OwnedFd| rustix::io::ioctl_fionbio(&end, true).map(|()| end);
        let mut output = futures::stream::SelectAll::new();
        for (pipe, end) in outputs {
            let pieces = ReaderStream::with_capacity(Receiver::from_owned_fd_unchecked(unblocked(end)?)?, spawn.piece);
            // A terminal's end is an error.
            output.push(pieces.filter_map(move |piece| std::future::ready(piece.ok().map(|piece| (pipe, piece)))));
        }
        let stdin = stdin.map(|end| Sender::from_owned_fd_unchecked(unblocked(end)?)).transpose()?;
        Ok(Child { pid, stdin, output: output.boxed(), terminal, exit: exit.boxed() })
    }
}
