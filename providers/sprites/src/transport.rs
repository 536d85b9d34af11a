//! A shell on a sprite.

use std::path::{Path, PathBuf};

use backon::Retryable;
use sandfan_cloud::{Machine, RemoteInput, channel_of_calls, input_path};
use sandfan_core::{ErrorKind, Payload, Result, TerminalSize, async_trait};
use sandfan_process::{Channel, Quirks, Transport};

use crate::machine::SpriteMachine;
use crate::relay;
use crate::socket::exec;

/// The pauses before further tries at a shell whose connection broke.
const RETRIES: [std::time::Duration; 4] = [std::time::Duration::ZERO; 4];

#[async_trait]
impl Transport for SpriteMachine {
    async fn open(&self) -> Result<Channel> {
        if let Some(shell) = self.first_shell.lock().await.take() {
            return Ok(shell);
        }
        let open = || relay::open(&self.sprite);
        open.retry(RETRIES.into_iter()).when(|error| error.kind() == ErrorKind::Transport).await
    }

    async fn open_terminal(&self, script: &Path, size: TerminalSize) -> Result<Channel> {
        let gated = ["/bin/sh", "-c", r#"read -r _ && exec /bin/sh "$0""#, &script.to_string_lossy()];
        let (input, output) = exec(&self.sprite, &gated, Some(size)).await?;
        input.write("\n".into()).await?;
        Ok(channel_of_calls(input.clone(), output.into_stream()).with_resize(input))
    }

    async fn store(&self, input: &Payload) -> Result<Option<PathBuf>> {
        let sprite = &self.sprite;
        let path = input_path(&self.layout());
        let write = sprite.service().put(&[&sprite.name, "fs", "write"]).query("path", path.to_string_lossy());
        let write = write.query("workingDir", "/").query("mode", "0600").query("mkdirParents", "true");
        match write.raw_file(input).send().await {
            Ok(_) => Ok(Some(path)),
            Err(failure) => Err(sprite.diagnose(failure).await),
        }
    }

    fn quirks(&self) -> Quirks {
        let mut quirks = Quirks::default();
        quirks.own_kernel = true;
        quirks.beside_jobs = Some(include_str!("stay_awake.sh"));
        quirks
    }
}
