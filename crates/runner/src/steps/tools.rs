//! The programs that every task's workspace gets, such as `sandfan-report`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::time::Duration;

use sandfan_core::text::one_line;
use sandfan_core::{AnyWorkspace, Command, Error, Output, Result, Workspace};

pub(super) const REPORT_PROGRAM: &str = "sandfan-report";
/// A file that [`install`] writes. Bash expands this value, so the path itself must not be in it.
pub(super) const BASH_ENV: &str = "$SANDFAN_PREFIX/bash-env";
pub(super) const TRIES: u32 = 8;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const MAX_PAUSE: Duration = Duration::from_secs(3);

/// Where our own programs go, and an agent that we install.
pub fn prefix(workspace: &AnyWorkspace) -> PathBuf {
    workspace.files().scratch().join("tools")
}

/// Gives a command those programs, ahead of the ones on `path`.
pub fn add_to(command: Command, workspace: &AnyWorkspace, path: &OsStr) -> Command {
    let path = [prefix(workspace).join("bin").as_os_str(), path].join(OsStr::new(":"));
    command.env("PATH", path).env("SANDFAN_PREFIX", prefix(workspace))
}

/// Installs `sandfan-report`, and returns the workspace's own `PATH`.
pub async fn install(workspace: &AnyWorkspace) -> Result<OsString> {
    let command = Command::shell(include_str!("sh/set_up_reports.sh")).arg(prefix(workspace));
    let output = exec_with_retries(workspace, &command.arg(include_str!("sh/report.sh")), TRIES).await?;
    Ok(OsString::from_vec(output.stdout.to_vec()))
}

/// Runs a command that is safe to repeat, until it succeeds or has waited its time.
pub(super) async fn exec_with_retries(workspace: &AnyWorkspace, command: &Command, mut tries: u32) -> Result<Output> {
    let mut pause = FIRST_PAUSE;
    loop {
        let error = match workspace.exec(command).await {
            Ok(output) if output.status.success() || output.status.timed_out() => return Ok(output),
            Ok(output) => Error::other(format!("cannot pass reports on: {}", one_line(&output.stderr, 300))),
            Err(error) => error,
        };
        tries -= 1;
        if tries == 0 || error.kind().is_gone() {
            return Err(error);
        }
        tokio::time::sleep(pause).await;
        pause = MAX_PAUSE.min(pause * 2);
    }
}
