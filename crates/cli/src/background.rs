//! `--detach`. The command is run again as a child, which reports its own errors and, once the run
//! has started, leaves our session and our pipes.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Command, Stdio};

use sandfan::{Context, Result};

use crate::exit::{self, Exit};
use crate::output::write_data;

/// The last byte from a child that lives on.
const LEFT: u8 = 0;

// This process starts no other child, so none can inherit the pipe.
#[allow(clippy::disallowed_methods)]
pub(crate) fn start() -> Exit {
    let run = || {
        let mut command = Command::new(std::env::current_exe()?);
        let mut child =
            command.arg("--as-background").args(std::env::args_os().skip(1)).stdout(Stdio::piped()).spawn()?;
        let mut said = Vec::new();
        if let Some(mut pipe) = child.stdout.take() {
            pipe.read_to_end(&mut said)?;
        }
        let code = match said.pop_if(|last| *last == LEFT) {
            Some(_) => exit::SUCCESS,
            None => child.wait()?.code().map_or(exit::FAILED, |code| code as u8),
        };
        std::io::Result::Ok((said, code))
    };
    let (said, code) = run().context(|| "cannot start a runner in the background")?;
    write_data(&mut std::io::stdout(), &said)?;
    Ok(code)
}

/// Lets the parent return, with what has been printed.
pub(crate) fn leave() -> Result<()> {
    let leave = || {
        let nothing = File::options().read(true).write(true).open("/dev/null")?;
        rustix::process::setsid()?;
        rustix::stdio::dup2_stdin(&nothing).and(rustix::stdio::dup2_stderr(&nothing))?;
        std::io::stdout().write_all(&[LEFT]).and_then(|()| std::io::stdout().flush()).ok();
        std::io::Result::Ok(rustix::stdio::dup2_stdout(&nothing)?)
    };
    leave().context(|| "cannot go into the background, so the run stays in the foreground")
}
