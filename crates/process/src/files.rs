use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use sandfan_core::{Command, Error, ErrorKind, Files, Payload, Result, async_trait};

use crate::frames::garbled;
use crate::shell::drain;
use crate::{Launcher, Script};

/// Gives a relative path a leading `./`, so that no tool takes it for an option or searches for it.
pub(crate) fn anchored(path: &Path) -> PathBuf {
    Path::new(".").join(path)
}

/// The command that unpacks a tar `archive` in a workspace, and then removes it. Its one entry, `item`,
/// goes to `path`, or inside it as `name` if that is a folder. A failure leaves the old files.
pub fn unpack_command(archive: &Path, path: &Path, name: &OsStr) -> Command {
    let script = Script::new(include_str!("sh/replace.sh")).var("sf_path", anchored(path));
    script.var("sf_archive", archive).var("sf_name", name).then(include_str!("sh/unpack.sh")).command()
}

fn script_for(path: &Path) -> Result<Script> {
    let bytes = path.as_os_str().as_encoded_bytes();
    if bytes.is_empty() || bytes.contains(&0) || bytes.len() > 4096 {
        return Err(Error::invalid("a path must have 1 to 4096 bytes, none of them zero"));
    }
    Ok(Script::default().var("sf_path", anchored(path)).repeatable())
}

#[async_trait]
impl Files for Launcher {
    fn root(&self) -> &Path {
        self.place.layout.work()
    }

    fn scratch(&self) -> &Path {
        &self.place.scratch
    }

    async fn download(&self, path: &Path, limit: u64) -> Result<Payload> {
        let download = async {
            let script = script_for(path)?.step(include_str!("sh/download.sh"));
            let script = self.inside(&script.var("sf_limit", limit.min(i64::MAX as u64).to_string()));
            let attempt = || async {
                let mut call = self.shell.start(&script).await?;
                let length: u64 = call.read_line().await?.parse().map_err(|_| garbled())?;
                let content = drain(call, length.min(limit)).await?;
                if content.len() != length {
                    return Err(Error::new(ErrorKind::Other, format!("{} shrank while it was read", path.display())));
                }
                Ok(content)
            };
            self.shell.retrying(&script, attempt).await
        };
        download.await.map_err(self.blame("download"))
    }

    async fn upload(&self, path: &Path, content: &Payload) -> Result<()> {
        let script = script_for(path).map_err(self.blame("upload"))?.input(content.clone());
        let script = script.then(include_str!("sh/replace.sh")).step(include_str!("sh/upload.sh"));
        self.run(&script).await.map(drop).map_err(self.blame("upload"))
    }
}
