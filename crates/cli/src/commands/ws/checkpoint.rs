//! `ws checkpoint` and `ws restore`.

use sandfan::{AnyWorkspace, Checkpoints, Error, ErrorKind, Workspace};
use serde_json::json;

use super::find::Found;
use crate::args::Target;
use crate::exit::{self, Exit};
use crate::output::{Tone, note, print, print_json};

fn checkpoints<'a>(found: &Found, workspace: &'a AnyWorkspace) -> sandfan::Result<&'a dyn Checkpoints> {
    let message =
        format!("`{}` has no checkpoints: use a provider with the `checkpoint` capability", found.provider_name);
    workspace.checkpoints().ok_or_else(|| Error::new(ErrorKind::Unsupported, message))
}

pub(super) async fn create(target: Target, json: bool) -> Exit {
    let found = Found::look_up(target).await?;
    let name = checkpoints(&found, &found.attach().await?)?.create().await?;
    if json {
        print_json(&json!({ "checkpoint": name }))
    } else {
        print(&name)
    }
    Ok(exit::SUCCESS)
}

pub(super) async fn restore(target: Target, name: &str, discard: bool, json: bool) -> Exit {
    let found = Found::look_up(target).await?;
    let workspace = found.attach().await?;
    let checkpoints = checkpoints(&found, &workspace)?;
    let unkept = |error: Error| {
        let message = "nothing was restored, since the present state cannot be kept (--discard goes ahead without it)";
        Error::new(error.kind(), message).with_source(error)
    };
    let before = if discard { None } else { Some(checkpoints.create().await.map_err(unkept)?) };
    if let Some(before) = &before {
        note(
            Tone::Plain,
            "kept:",
            format!("the present state is the checkpoint {before}, until the workspace is destroyed"),
        );
        // A workspace is often restored because it is damaged.
        match save(&found, &workspace, before).await {
            Ok(branch) => {
                branch.iter().for_each(|branch| note(Tone::Plain, "kept:", format!("its work is on {branch}")))
            }
            Err(error) => note(Tone::Warning, "warning:", format!("its work could not be put on a branch: {error:#}")),
        }
    }
    checkpoints.restore(name).await?;
    if json {
        print_json(&json!({ "checkpoint": name, "before": before }));
    }
    Ok(exit::SUCCESS)
}

async fn save(found: &Found, workspace: &AnyWorkspace, checkpoint: &str) -> sandfan::Result<Option<String>> {
    let diff = workspace.fetch_diff().await?;
    let Some((repo, record)) = found.repo.as_ref().zip(found.record.as_ref()).filter(|_| !diff.is_empty()) else {
        return Ok(None);
    };
    repo.import(&diff).await?;
    repo.create_branch(&format!("{}-{checkpoint}", record.branch_name()), &diff.commit).await.map(Some)
}
