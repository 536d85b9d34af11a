use std::path::{Path, PathBuf};

use sandfan_core::{Error, ErrorKind, Files, Payload, Result, async_trait};

use crate::frames::garbled;
use crate::shell::drain;
use crate::{Launcher, Script};

/// Gives a relative path a leading `./`, so that no tool takes it for an option or searches for it.
pub(crate) fn anchored(path: &Path) -> PathBuf {
    Path::new(".").join(path)
}

fn script_for(code: &'static str, path: &Path) -> Result<Script> {
    let bytes = path.as_os_str().as_encoded_bytes();
    if bytes.is_empty() || bytes.contains(&0) || bytes.len() > 4096 {
        return Err(Error::invalid("a path must have 1 to 4096 bytes, none of them zero"));
    }
    Ok(Script::new(code).var("sf_path", anchored(path)).repeatable())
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
            let script = script_for(include_str!("sh/download.sh"), path)?;
            let script = self.inside(&script.var("sf_limit", limit.min(i64::MAX as u64).to_string()));
            let attempt = || async {
                let mut call = self.shell.start(&script).await?;
                let length: u64 = call.first_line().await?.parse().map_err(|_| garbled())?;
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
        let upload = async { self.run(&script_for(include_str!("sh/upload.sh"), path)?.input(content.clone())).await };
        upload.await.map(drop).map_err(self.blame("upload"))
    }
}
