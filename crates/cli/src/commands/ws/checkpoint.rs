//! `ws checkpoint` and `ws restore`.

use sandfan::{Error, FoundWorkspace, Workspace};
use serde_json::json;

use super::unsupported;
use crate::exit::{self, Exit};
use crate::hints::explain;
use crate::output::{Tone, note, print_json, print_result, warn};

const NO_CHECKPOINTS: &str = "has no checkpoints: use a provider with the `checkpoint` capability";

pub(super) async fn create(found: FoundWorkspace, json: bool) -> Exit {
    let workspace = found.attach().await?;
    let name = workspace.checkpoints().ok_or_else(|| unsupported(&found, NO_CHECKPOINTS))?.create().await?;
    print_result(json, &json!({ "checkpoint": name }), &name);
    Ok(exit::SUCCESS)
}

pub(super) async fn restore(found: FoundWorkspace, name: &str, discard: bool, json: bool) -> Exit {
    let workspace = found.attach().await?;
    let checkpoints = workspace.checkpoints().ok_or_else(|| unsupported(&found, NO_CHECKPOINTS))?;
    let unkept = |error: Error| {
        let message = "nothing was restored, since the present state cannot be kept (--discard goes ahead without it)";
        Error::new(error.kind(), message).with_source(error)
    };
    let before = if discard { None } else { Some(checkpoints.create().await.map_err(unkept)?) };
    if let Some(before) = &before {
        let kept = |text| note(Tone::Plain, "kept:", text);
        kept(format!("the present state is the checkpoint {before}, until the workspace is destroyed"));
        // A workspace is often restored because it is damaged.
        match found.save_copy(before).await {
            Ok(Some(branch)) => kept(format!("its work is on {branch}")),
            Ok(None) => {}
            Err(error) => warn(format!("its work could not be put on a branch: {}", explain(&error))),
        }
    }
    checkpoints.restore(name).await?;
    if json {
        print_json(&json!({ "checkpoint": name, "before": before }));
    }
    Ok(exit::SUCCESS)
}
