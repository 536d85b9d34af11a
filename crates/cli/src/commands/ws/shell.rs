//! `ws shell`: a terminal in a workspace.

use std::io::IsTerminal;

use rustix::termios::{self, OptionalActions, Termios};
use sandfan::{Command, Context, Error, ProcessHandle, Result, TerminalSize, Workspace};
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::exec::{exit_code, relay};
use super::{find, unsupported};
use crate::args::Shell;
use crate::exit::Exit;
use crate::signals::Interrupts;

/// The account's own shell, or the best that the workspace has.
const LOGIN_SHELL: &str =
    r#"for shell in "$SHELL" bash; do command -v "$shell" >/dev/null && exec "$shell" -i; done; exec sh -i"#;

pub(super) async fn shell(args: Shell) -> Exit {
    let found = find(args.target).await?;
    let workspace = found.attach().await?;
    let pty = workspace.pty().ok_or_else(|| unsupported(&found, "has no terminals: use `sandfan ws exec`"))?;
    if !std::io::stdin().is_terminal() {
        return Err(Error::invalid("stdin is not a terminal: use `sandfan ws exec`").into());
    }
    let mut argv = args.argv.into_iter();
    let command = argv.next().map_or(Command::shell(LOGIN_SHELL), |program| Command::new(program).args(argv));

    let resizes = signal(SignalKind::window_change()).context(|| "cannot catch signals")?;
    let interrupts = Interrupts::catch()?;
    let process = pty.open(&command, size()).await?;
    let raw = RawMode::enter()?;
    tokio::spawn(mirror(resizes, interrupts, process.handle()));
    let status = relay(process, true).await;
    drop(raw);
    Ok(exit_code(status?))
}

fn size() -> TerminalSize {
    let size = termios::tcgetwinsize(std::io::stdin()).ok().filter(|size| size.ws_col > 0 && size.ws_row > 0);
    size.map_or(TerminalSize { columns: 80, rows: 24 }, |size| TerminalSize { columns: size.ws_col, rows: size.ws_row })
}

/// Passes on each change of size. In raw mode Ctrl-C is only a key, so a signal means that the terminal has closed.
async fn mirror(mut resizes: Signal, mut interrupts: Interrupts, shell: ProcessHandle) {
    loop {
        tokio::select! {
            _ = resizes.recv() => drop(shell.resize(size()).await),
            _ = interrupts.next() => return drop(shell.kill().await),
        }
    }
}

/// Sends every key to the workspace, until it is dropped.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> Result<Self> {
        let enter = || {
            let before = termios::tcgetattr(std::io::stdin())?;
            let mut raw = before.clone();
            raw.make_raw();
            termios::tcsetattr(std::io::stdin(), OptionalActions::Drain, &raw).map(|()| Self(before))
        };
        enter().map_err(std::io::Error::from).context(|| "cannot set up the terminal")
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        termios::tcsetattr(std::io::stdin(), OptionalActions::Drain, &self.0).ok();
    }
}
