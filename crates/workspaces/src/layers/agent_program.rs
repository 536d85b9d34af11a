//! Finds out that an agent's program is missing before `prepare` has taken its time.

use std::ffi::OsStr;

use sandfan_core::{AnyWorkspace, Command, Error, ErrorKind, Result, Workspace};
use sandfan_process::reports;
use sandfan_runner::TaskContext;

/// The agent's program, unless something is still to come that may put it in the workspace.
fn needed_now(task: &TaskContext) -> Option<&str> {
    let spec = task.spec();
    let program = task.agent()?.program();
    let is_installed_later = task.is_isolated() && task.settings().installer_of(spec).is_some();
    // As with `.venv/bin/agent`, or a `PATH` that leads there.
    let is_in_work_tree = (program.contains('/') && !program.starts_with('/')) || spec.env.contains_key("PATH");
    let name = program.rsplit('/').next()?;
    let is_named_by_prepare = spec.prepare.as_ref().is_some_and(|line| line.contains(name));
    if is_installed_later || is_in_work_tree || is_named_by_prepare { None } else { Some(program) }
}

/// Fails if the program is not on `path`.
pub(crate) async fn look_for(task: &TaskContext, workspace: &AnyWorkspace, path: &OsStr) -> Result<()> {
    let Some(program) = needed_now(task) else { return Ok(()) };
    let look = reports::with_tools(workspace.files(), path, Command::shell(r#"command -v "$0""#).arg(program));
    match task.cancel.unless(workspace.exec(&look)).await {
        Ok(output) if !output.status.success() => {
            let skipped = "`prepare` was not run; if that installs it, name the program in its line";
            let message = format!("there is no executable program named {program} ({skipped})");
            Err(Error::new(ErrorKind::ProgramNotFound, message))
        }
        // A look that fails proves nothing, and the agent's start will tell.
        _ => task.cancel.check(),
    }
}
