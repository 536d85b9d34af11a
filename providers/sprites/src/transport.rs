//! A shell on a sprite.

use std::path::{Path, PathBuf};

use futures::{StreamExt, TryStreamExt};
use sandfan_cloud::{Machine, RemoteInput, channel_of_calls, input_path};
use sandfan_core::{Error, ErrorKind, Payload, Result, TerminalSize, async_trait, random_token};
use sandfan_process::{BOOT, Channel, Frame, Quirks, Transport};

use crate::machine::SpriteMachine;
use crate::socket::{Input, Output, exec};

const SHELL: [&str; 3] = ["/bin/sh", "-c", BOOT];
const OPEN_TRIES: u32 = 5;

/// Has the shell run `code`, and then wait for its next line.
async fn prime(input: &Input, code: &str) -> Result<()> {
    input.write(format!("{code}; {BOOT}\n").into()).await.map(drop)
}

impl SpriteMachine {
    /// Some sessions deliver stderr as stdout. A probe tells, and their stderr then goes through a
    /// FIFO to a second session.
    async fn try_open(&self) -> Result<Channel> {
        let (input, mut output) = exec(&self.sprite, &SHELL, None).await?;
        prime(&input, "printf . >&2").await?;
        if !is_merged(&mut output).await? {
            return Ok(channel_of_calls(input, output.into_stream()));
        }
        let make = format!("sf_fifo=/tmp/sandfan-{}; mkfifo -m 600 $sf_fifo 2>/dev/null", random_token(8));
        let (second_input, second_output) = exec(&self.sprite, &SHELL, None).await?;
        prime(&second_input, &format!("{make}; exec cat $sf_fifo")).await?;
        prime(&input, &format!("{make}; exec 2>$sf_fifo; rm -f $sf_fifo")).await?;
        let stderr = second_output.into_stream().try_filter_map(|frame| {
            std::future::ready(Ok(if let Frame::Stdout(bytes) = frame { Some(Frame::Stderr(bytes)) } else { None }))
        });
        Ok(channel_of_calls(input, futures::stream::select(output.into_stream().boxed(), stderr.boxed())))
    }
}

async fn is_merged(output: &mut Output) -> Result<bool> {
    loop {
        match output.next().await? {
            Some(Frame::Stdout(bytes)) if bytes.ends_with(b".") => return Ok(true),
            Some(Frame::Stderr(bytes)) if bytes.ends_with(b".") => return Ok(false),
            Some(_) => {}
            None => return Err(Error::new(ErrorKind::Transport, "the sprite's shell ended at once")),
        }
    }
}

#[async_trait]
impl Transport for SpriteMachine {
    async fn open(&self) -> Result<Channel> {
        for _ in 1..OPEN_TRIES {
            match self.try_open().await {
                Err(error) if error.kind() == ErrorKind::Transport => {}
                result => return result,
            }
        }
        self.try_open().await
    }

    async fn open_terminal(&self, script: &Path, size: TerminalSize) -> Result<Channel> {
        let gated = ["/bin/sh", "-c", r#"read -r _ && exec /bin/sh "$0""#, &script.to_string_lossy()];
        let (input, output) = exec(&self.sprite, &gated, Some(size)).await?;
        input.write("\n".into()).await?;
        Ok(channel_of_calls(input.clone(), output.into_stream()).with_resize(input))
    }

    async fn store(&self, input: &Payload) -> Result<Option<PathBuf>> {
        let (sprite, path) = (&self.sprite, input_path(&self.layout()));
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
