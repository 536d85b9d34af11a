//! `ws exec`.

use std::io::IsTerminal;

use futures::TryStreamExt;
use sandfan::{AnyWorkspace, Chunk, Command, Error, ExitCause, ExitStatus, Process, ProcessHandle, Result, Workspace};
use serde_json::json;
use tokio::io::AsyncWriteExt;

use super::find;
use crate::args::Exec;
use crate::exit::{self, Exit};
use crate::output::{complain, print_json, warn, write_data};
use crate::signals::Interrupts;

pub(super) async fn exec(args: Exec, json: bool) -> Exit {
    let mut argv = args.argv.into_iter();
    let mut command = Command::new(argv.next().unwrap_or_default()).args(argv);
    if let Some(limit) = args.timeout {
        command = command.timeout(limit);
    }
    if let Some(folder) = args.cwd {
        command = command.cwd(folder);
    }
    for name in args.env {
        Command::validate_env_name(&name)?;
        let value = std::env::var_os(&name)
            .ok_or_else(|| Error::invalid(format!("{name} is not set, so --env cannot pass it on")))?;
        command = command.env(name, value);
    }
    let found = find(args.target).await?;
    let workspace = found.attach().await?;
    let Some(remote) = found.remote().await? else { return run(&workspace, command, json).await };
    let sync = async || {
        if let Some(warning) = found.sync(&workspace, &remote).await? {
            warn(warning);
        }
        Ok::<_, Error>(())
    };
    sync().await?;
    let ran = run(&remote, command, json).await;
    let synced = sync().await;
    let code = ran?;
    synced?;
    Ok(code)
}

async fn run(workspace: &AnyWorkspace, command: Command, json: bool) -> Exit {
    // Reading a terminal would stop us in the background, and take keys meant for the user's shell.
    let has_input = !std::io::stdin().is_terminal();
    let interrupts = Interrupts::catch()?;
    let process = workspace.stream(&command.piped_stdin()).await?;
    tokio::spawn(forward(interrupts, process.handle()));
    Ok(exit_code(if json { Some(collect(process, has_input).await?) } else { relay(process, has_input).await? }))
}

pub(super) fn exit_code(status: Option<ExitStatus>) -> u8 {
    let Some(status) = status else { return exit::BROKEN_PIPE };
    if status.cause() != ExitCause::Exited {
        complain(status.to_string());
    }
    if status.timed_out() { exit::TIMED_OUT } else { status.code() as u8 }
}

/// Passes the first signal on, and kills at the second.
async fn forward(mut interrupts: Interrupts, command: ProcessHandle) {
    command.signal(interrupts.next().await).await.ok();
    interrupts.next().await;
    command.kill().await.ok();
}

fn feed(process: Process, has_input: bool) -> (sandfan::ProcessOutput, ProcessHandle) {
    let (mut stdin, output, handle) = process.split();
    if has_input {
        tokio::spawn(async move {
            tokio::io::copy(&mut tokio::io::stdin(), &mut stdin).await.ok();
            stdin.shutdown().await.ok();
        });
    }
    (output, handle)
}

/// Copies the output as it comes. Returns `None` if our reader went away, which ends the command.
pub(super) async fn relay(process: Process, has_input: bool) -> Result<Option<ExitStatus>> {
    let (mut output, handle) = feed(process, has_input);
    while let Some(chunk) = output.try_next().await? {
        let is_read = match chunk {
            Chunk::Stdout(bytes) => write_data(&mut std::io::stdout(), &bytes),
            Chunk::Stderr(bytes) => write_data(&mut std::io::stderr(), &bytes),
        };
        if !matches!(is_read, Ok(true)) {
            handle.kill().await?;
            return is_read.map(|_| None);
        }
    }
    handle.wait().await.map(Some)
}

async fn collect(process: Process, has_input: bool) -> Result<ExitStatus> {
    let output = feed(process, has_input).0.collect_up_to(Command::DEFAULT_OUTPUT_LIMIT).await?;
    print_json(&json!({
        "exit_code": output.status.code(),
        "timed_out": output.status.timed_out(),
        "stdout": output.stdout_text(),
        "stderr": output.stderr_text(),
        "truncated": output.truncated(),
    }));
    Ok(output.status)
}
