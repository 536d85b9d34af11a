//! `ws`: one workspace by hand.

mod checkpoint;
mod exec;
mod lifecycle;
mod reach;
mod shell;

use sandfan::{Ancestry, Error, ErrorKind, FoundWorkspace, Workspace};
use serde_json::json;

use crate::args::{Target, Ws};
use crate::exit::{self, Exit, Failure};
use crate::output::warn;
use crate::project;

pub(super) async fn dispatch(command: Ws, json: bool) -> Exit {
    let as_exec = |failure| Failure { code: exit::EXEC_FAILED, ..failure };
    match command {
        Ws::Create(args) => lifecycle::create(args, json).await,
        Ws::Exec(args) => exec::exec(args, json).await.map_err(as_exec),
        Ws::Shell(args) => shell::shell(args).await.map_err(as_exec),
        Ws::Cp(args) => reach::cp(args).await,
        Ws::Url { target, port } => reach::url(find(target).await?, port, json).await,
        Ws::SshConfig(target) => reach::ssh_config(find(target).await?, json).await,
        Ws::Checkpoint(target) => checkpoint::create(find(target).await?, json).await,
        Ws::Restore { target, checkpoint, discard } => {
            checkpoint::restore(find(target).await?, &checkpoint, discard, json).await
        }
        Ws::Diff(target) => diff(find(target).await?, json).await,
        Ws::Ls { provider } => lifecycle::list(provider.as_deref(), json).await,
        Ws::Destroy { target, discard, force } => {
            lifecycle::destroy(find(target).await?.force(force), discard, json).await
        }
    }
}

async fn find(target: Target) -> Result<FoundWorkspace, Failure> {
    let project = project::open().await.map_err(Failure::usage)?;
    project.workspace(&target.id, target.provider.as_deref()).await.map_err(Failure::usage)
}

/// The error for something that the workspace's provider cannot do.
fn unsupported(found: &FoundWorkspace, lack: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("`{}` {lack}", found.provider_name))
}

async fn diff(found: FoundWorkspace, json: bool) -> Exit {
    let diff = found.attach().await?.fetch_diff().await?;
    if diff.ancestry != Ancestry::Descends {
        warn("HEAD there lacks the base, so this patch may undo commits; `ws destroy` saves a branch that does not");
    }
    for left in &diff.left_behind {
        warn(format!("the work in {} is not in this patch; `ws destroy` saves it", left.path.display()));
    }
    let about = json!({ "base": diff.base, "commit": diff.commit, "tree": diff.tree });
    super::look::print_changes(about, &diff.files, &diff.patch, json).await
}
