//! `sandfan-report`, the program through which a task sends findings to whoever started it.
//!
//! Each report is a numbered file in the workspace, so a connection that is cut loses none. Its text is `report` or
//! `done`, and then each argument in hex. Reports normally arrive [with a job's output](sandfan_core::Jobs::run).

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use backon::Retryable;
use bytes::Bytes;
use sandfan_core::text::one_line;
use sandfan_core::{Command, Error, Files, Result, Workspace};

use crate::shell::backoff;
use crate::{Launcher, Script};

/// The program's name.
pub const PROGRAM: &str = "sandfan-report";
/// The `BASH_ENV` that keeps the program on the `PATH` of a login shell. Bash expands this value, so the
/// folder's own path must not be in it.
pub const BASH_ENV: &str = "$SANDFAN_PREFIX/bash-env";
/// More than all the reports that the program accepts take as text.
pub const MAX_TEXT: usize = 72 * 1024 * 1024;
const RETRIES: usize = 7;

/// The folder `$SANDFAN_PREFIX`. Its `bin` holds our own programs, and an agent that we install.
pub fn prefix(files: &dyn Files) -> PathBuf {
    files.scratch().join("tools")
}

/// Puts the programs under the [`prefix`] ahead of `path`.
pub fn with_tools(files: &dyn Files, path: &OsStr, command: Command) -> Command {
    let path = [prefix(files).join("bin").as_os_str(), path].join(OsStr::new(":"));
    command.env("PATH", path).env("SANDFAN_PREFIX", prefix(files))
}

/// Installs the program, and returns the workspace's own `PATH`. It takes no command if creating the workspace did both.
pub async fn install(workspace: &impl Workspace) -> Result<OsString> {
    match workspace.jobs().known_path() {
        Some(path) => Ok(path.to_owned()),
        None => Ok(split_path(run(workspace, installer(workspace.files())).await?).1),
    }
}

/// Reads the reports after the first `seen`, with a command of its own.
pub async fn read(workspace: &impl Workspace, seen: u64) -> Result<Vec<String>> {
    Ok(parse(&run(workspace, printer(workspace.files(), seen).then("sf_print_reports")).await?))
}

/// Starts a script that can call `sf_print_reports`, which prints the reports after the first `seen`.
pub fn printer(files: &dyn Files, seen: u64) -> Script {
    let script = Script::new(include_str!("sh/reports_print.sh")).var("sf_reports", prefix(files).join("reports"));
    script.var("sf_reports_seen", seen.min(u32::MAX.into()).to_string())
}

/// Takes apart what `sf_print_reports` printed. A last line that is cut short is left out.
pub fn parse(printed: &[u8]) -> Vec<String> {
    let text = String::from_utf8_lossy(printed);
    text.split_inclusive('\n').filter_map(|line| line.strip_prefix('+')?.strip_suffix('\n')).map(Into::into).collect()
}

fn installer(files: &dyn Files) -> Script {
    let script =
        Script::default().var("sf_tools", prefix(files)).var("sf_report_program", include_str!("sh/report.sh"));
    script.step(include_str!("sh/reports_install.sh"))
}

/// Splits the output of a script that ran the installer into what came before, and the `PATH`.
fn split_path(printed: Bytes) -> (Bytes, OsString) {
    match memchr::memrchr(0, &printed) {
        Some(zero) => (printed.slice(..zero), OsStr::from_bytes(&printed[zero + 1..]).to_owned()),
        None => (printed, OsString::new()),
    }
}

/// Runs a script that is safe to repeat.
async fn run(workspace: &impl Workspace, script: Script) -> Result<Bytes> {
    let command = script.command().output_limit(MAX_TEXT);
    let attempt = || async {
        let output = workspace.exec(&command).await?;
        if output.status.success() {
            Ok(output.stdout)
        } else {
            Err(Error::other(format!("cannot pass reports on: {}", one_line(&output.stderr, 300))))
        }
    };
    attempt.retry(backoff().with_max_times(RETRIES)).when(|error: &Error| !error.kind().is_gone()).await
}

impl Launcher {
    /// [`set_up`](Self::set_up) with one script that runs `first`, installs `sandfan-report`, and runs `last`.
    /// Returns what `first` printed. `last` must print nothing.
    pub async fn set_up_with_reports(&self, first: &Script, last: &Script) -> Result<Bytes> {
        let install = self.environment(None).then("(sf_set_env").join(&installer(self)).then(") || exit");
        let (printed, path) = split_path(self.set_up(&first.clone().join(&install).join(last)).await?);
        self.place.path.set(path).ok();
        Ok(printed)
    }
}
