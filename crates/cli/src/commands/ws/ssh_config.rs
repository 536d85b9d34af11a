//! `ws ssh-config`.

use std::ffi::OsStr;

use sandfan::runner::Workspaces;
use sandfan::{Capability, Context, Error, ErrorKind, Provider, SshAccess, Workspace};
use serde_json::json;

use super::find::Found;
use crate::args::Target;
use crate::exit::{self, Exit};
use crate::output::{Tone, note, print, print_json};

pub(super) async fn ssh_config(target: Target, json: bool) -> Exit {
    let found = Found::look_up(target).await?;
    if !found.provider.capabilities().has(Capability::Isolation) {
        let message =
            format!("a workspace of `{}` is a folder, not a machine: `sandfan ws ls` shows where", found.provider_name);
        return Err(Error::new(ErrorKind::Unsupported, message).into());
    }
    let repo = found.repo.clone().ok_or_else(|| Error::invalid("run this in a repository, which keeps the keys"))?;
    let workspace = found.attach().await?;
    let access = SshAccess::grant(&workspace, &Workspaces::new(repo.clone()).private_folder(&found.id)).await?;

    let program = std::env::current_exe().context(|| "cannot find sandfan's own path")?;
    let enter = ["sh", "-c", r#"cd "$0" && exec "$@""#].map(OsStr::new);
    let exec = ["ws", "exec", found.id.as_str(), "--provider", &found.provider_name, "--"].map(OsStr::new);
    let alias = found.record.as_ref().and_then(|record| Some(format!("sandfan-{}", record.name.as_ref()?)));
    let config = access
        .config(&[&enter[..], &[repo.root().as_os_str(), program.as_os_str()], &exec].concat(), alias.as_deref())?;
    let path = workspace.files().root().to_string_lossy();
    if json {
        print_json(&json!({ "host": found.id, "user": access.user, "path": path, "config": config }));
    } else {
        print(config);
        note(
            Tone::Plain,
            "next:",
            format!("save this to a file, and run `ssh -F FILE {}`; the code is in {path}", found.id),
        );
    }
    Ok(exit::SUCCESS)
}
