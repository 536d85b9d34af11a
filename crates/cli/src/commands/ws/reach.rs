//! `ws cp`, `ws url` and `ws ssh-config`: the ways to reach a workspace from other programs.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use sandfan::runner::Workspaces;
use sandfan::{Capability, Context, Error, ErrorKind, FoundWorkspace, Payload, Provider, SshAccess, Workspace, copy};
use serde_json::json;

use super::{find, unsupported};
use crate::args::{Cp, Target};
use crate::exit::{self, Exit};
use crate::output::{Tone, next, note, print_patch, print_result};
use crate::project;
use crate::signals::Interrupts;

/// Splits `ID:PATH`. A path on the host that holds a colon is written with `./` or `/` in front.
fn in_workspace(word: &OsStr) -> Option<(String, &Path)> {
    let bytes = word.as_bytes();
    let colon = bytes.iter().position(|&byte| byte == b':')?;
    if !bytes[0].is_ascii_alphanumeric() {
        return None;
    }
    let (id, path) = (&bytes[..colon], &bytes[colon + 1..]);
    let path = if path.is_empty() { b"." } else { path };
    Some((String::from_utf8_lossy(id).into(), Path::new(OsStr::from_bytes(path))))
}

fn spool_stdin() -> sandfan::Result<Payload> {
    let spool = || {
        let mut file = tempfile::tempfile()?;
        std::io::copy(&mut std::io::stdin(), &mut file).map(|_| file)
    };
    Payload::from_file(spool().context(|| "cannot read stdin into a temporary file (see TMPDIR)")?)
}

pub(super) async fn cp(Cp { from, to, provider }: Cp) -> Exit {
    let attach = async |id| Ok::<_, exit::Failure>(find(Target { id, provider }).await?.attach().await?);
    let ambiguous = "exactly one of the two paths must be in a workspace, written as ID:PATH";
    let left_out = match (in_workspace(&from), in_workspace(&to)) {
        (None, Some((id, path))) if from == "-" => {
            attach(id).await?.files().upload(path, &spool_stdin()?).await?;
            Vec::new()
        }
        (Some((id, path)), None) if to == "-" => {
            print_patch(&attach(id).await?.files().download(path, u64::MAX).await?).await?;
            Vec::new()
        }
        (None, Some((id, path))) => copy::to_workspace(&attach(id).await?, from.as_ref(), path).await?,
        (Some((id, path)), None) => copy::from_workspace(&attach(id).await?, path, to.as_ref()).await?,
        _ => return Err(Error::invalid(ambiguous).into()),
    };
    left_out.iter().for_each(|path| note(Tone::Warning, "left out:", path.display().to_string()));
    Ok(exit::SUCCESS)
}

pub(super) async fn url(found: FoundWorkspace, port: u16, json: bool) -> Exit {
    let workspace = found.attach().await?;
    let endpoint = workspace.ports().ok_or_else(|| unsupported(&found, "cannot expose ports"))?.endpoint(port).await?;
    let mut interrupts = Interrupts::catch()?;
    print_result(json, &json!({ "url": endpoint.url, "tunnelled": endpoint.tunnelled }), &endpoint.url);
    if endpoint.tunnelled {
        note(Tone::Plain, "tunnel:", "the URL works until you press Ctrl-C");
        interrupts.next().await;
    }
    Ok(exit::SUCCESS)
}

pub(super) async fn ssh_config(found: FoundWorkspace, json: bool) -> Exit {
    let FoundWorkspace { id, provider_name, .. } = &found;
    if !found.provider.capabilities().has(Capability::Isolation) {
        let message =
            format!("a workspace of `{provider_name}` is a folder, not a machine: `sandfan ws ls` shows where");
        return Err(Error::new(ErrorKind::Unsupported, message).into());
    }
    let project = project::open().await?;
    let repo = project.repo().map_err(|_| Error::invalid("run this in a repository, which keeps the keys"))?;
    let workspace = found.attach().await?;
    let access = SshAccess::grant(&workspace, &Workspaces::new(repo.clone()).private_folder(id)).await?;

    let program = std::env::current_exe().context(|| "cannot find sandfan's own path")?;
    let enter = ["sh", "-c", r#"cd "$0" && exec "$@""#].map(OsStr::new);
    let exec = ["ws", "exec", id.as_str(), "--provider", provider_name, "--"].map(OsStr::new);
    let command = [&enter[..], &[repo.root().as_os_str(), program.as_os_str()], &exec].concat();
    let alias = found.record.as_ref().and_then(|record| Some(format!("sandfan-{}", record.name.as_ref()?)));
    let config = access.config(&command, alias.as_deref())?;
    let path = workspace.files().root().to_string_lossy();
    print_result(json, &json!({ "host": id, "user": access.user, "path": path, "config": config }), &config);
    if !json {
        next(format!("save this to a file, and run `ssh -F FILE {id}`; the code is in {path}"));
    }
    Ok(exit::SUCCESS)
}
