//! `status` and `diff`.

use sandfan::{FileChange, Payload, Project};
use serde_json::{Value, json};

use crate::display;
use crate::exit::{self, Exit, Failure};
use crate::output::{Tone, note, print_json, print_patch};

pub(super) fn status(project: &Project, run: Option<&str>, json: bool) -> Exit {
    let run = project.runs()?.find(run).map_err(Failure::usage)?;
    let state = display::read_state(&run)?;
    display::summarise(&run, &state, json);
    Ok(exit::SUCCESS)
}

pub(super) async fn diff(project: &Project, name: &str, json: bool) -> Exit {
    let (run, task) = project.runs()?.find_task(name).map_err(Failure::usage)?;
    let diff = project.diff(&run, &task.id).await?;
    diff.notices.iter().for_each(|notice| note(Tone::Warning, "note:", notice));
    let about =
        json!({ "run": run.id(), "id": task.id, "branch": task.branch, "base": diff.base, "commit": diff.commit });
    print_changes(about, &diff.files, &diff.patch, json).await
}

/// Prints the patch, or a document with `about`, the files and the patch.
pub(super) async fn print_changes(mut about: Value, files: &[FileChange], patch: &Payload, json: bool) -> Exit {
    if !json {
        print_patch(patch).await?;
        return Ok(exit::SUCCESS);
    }
    let describe = |FileChange { path, kind, insertions, deletions, .. }: &FileChange| json!({ "path": path.to_string_lossy(), "status": kind, "insertions": insertions, "deletions": deletions });
    about["files"] = files.iter().map(describe).collect();
    // JSON cannot hold a patch that is not UTF-8, and one that was mended would not apply.
    about["patch"] = str::from_utf8(&patch.bytes().await?).ok().into();
    print_json(&about);
    Ok(exit::SUCCESS)
}
