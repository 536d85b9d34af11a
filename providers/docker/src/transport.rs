//! A shell in a container, through the exec API.

use std::path::Path;
use std::time::Duration;

use bollard::Docker;
use bollard::container::LogOutput;
use bollard::exec::{CreateExecOptions, ResizeExecOptions, StartExecOptions, StartExecResults};
use bollard::models::ContainerStateStatusEnum as Status;
use futures::StreamExt;
use sandfan_core::{Error, ErrorKind, Result, TerminalSize, async_trait};
use sandfan_process::{BOOT, Channel, Frame, Quirks, Resize, Transport};

use crate::container::SPARE_HOME;
use crate::devcontainer::LOAD_PROFILE;
use crate::errors::{Purpose, status};
use crate::states;

/// The daemon records an exit code a moment after it closes the streams.
const STATUS_TRIES: u32 = 20;

#[derive(Clone)]
pub(crate) struct Exec {
    pub(crate) client: Docker,
    pub(crate) container: String,
}

fn lost() -> Error {
    Error::new(ErrorKind::WorkspaceLost, "the container no longer exists")
}

impl Exec {
    /// Runs `line` with `sh -c`, and returns the channel and the exec's id.
    async fn start(&self, line: &str, argument: &str, tty: bool) -> Result<(Channel, String)> {
        // A user whom the image does not know has no home of their own.
        let line = format!(r#"[ -w "$HOME" ] && [ "$HOME" != / ] || export HOME={SPARE_HOME}; {LOAD_PROFILE}; {line}"#);
        let options = CreateExecOptions {
            attach_stdin: Some(true),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            tty: Some(tty),
            // The usual keys, Ctrl-P and Ctrl-Q, belong to the program.
            detach_keys: Some("ctrl-^,ctrl-_,ctrl-],ctrl-^,ctrl-_"),
            cmd: Some(vec!["/bin/sh", "-c", &line, argument]),
            working_dir: Some("/"),
            ..Default::default()
        };
        let mut created = self.client.create_exec(&self.container, options.clone()).await;
        let is_revived = match created.as_ref().err().and_then(status) {
            Some(409) => self.revive().await.map(|()| true)?,
            // Podman's answer for a stopped container is that for any other fault.
            Some(500) => self.revive().await.is_ok(),
            _ => false,
        };
        if is_revived {
            created = self.client.create_exec(&self.container, options).await;
        }
        let busy = |error: Error| if error.kind() == ErrorKind::Other { error.with_retryable(true) } else { error };
        let id = created.if_there("start a command").map_err(busy)?.ok_or_else(lost)?.id;
        // Asking for no terminal here gets its output in frames too. Bare, bollard would take
        // bytes 0 to 2 for a frame's header.
        let options = StartExecOptions { detach: false, tty: false, output_capacity: Some(64 * 1024) };
        let started = self.client.start_exec(&id, Some(options)).await.if_there("start a command").map_err(busy)?;
        let StartExecResults::Attached { output, input } = started.ok_or_else(lost)? else {
            return Err(Error::other("the daemon did not attach to a command"));
        };
        let frames = output.map(move |piece| match piece.to("read a command's output")? {
            LogOutput::StdOut { message } => Ok(Frame::Stdout(message)),
            LogOutput::StdErr { message } => Ok(Frame::Stderr(message)),
            LogOutput::Console { message } if tty => Ok(Frame::Stdout(message)),
            _ => Err(Error::new(ErrorKind::Transport, "a command's output was cut short")),
        });
        let exit = futures::stream::once(self.clone().last_frame(id.clone())).filter_map(std::future::ready);
        Ok((Channel::new(input, frames.chain(exit)), id))
    }

    async fn last_frame(self, exec: String) -> Option<Result<Frame>> {
        let code = exit_code(&self.client, &exec).await?;
        let is_running = async || states::inspect(&self.client, &self.container).await.ok()?.state?.running;
        // The daemon accepts a command for a container that is stopping, and then gives it this code.
        if code == 126 && is_running().await != Some(true) {
            Some(Err(Error::new(ErrorKind::Transport, "the container stopped")))
        } else {
            Some(Ok(Frame::Exit(code)))
        }
    }

    /// Starts a container that was stopped, since it still holds its work.
    pub(crate) async fn revive(&self) -> Result<()> {
        let container = states::inspect(&self.client, &self.container).await.if_there("inspect the container")?;
        match container.and_then(|container| container.state?.status) {
            Some(Status::EXITED | Status::CREATED) => match self.client.start_container(&self.container, None).await {
                Err(error) if matches!(status(&error), Some(404 | 409)) => Err(lost()),
                started => started.to("start the container again"),
            },
            None | Some(Status::REMOVING | Status::DEAD) => Err(lost()),
            Some(_) => Ok(()),
        }
    }
}

async fn exit_code(client: &Docker, exec: &str) -> Option<i32> {
    for tries in 1..=STATUS_TRIES {
        let state = client.inspect_exec(exec).await.ok()?;
        if let (Some(code), Some(false)) = (state.exit_code, state.running) {
            return code.try_into().ok();
        }
        tokio::time::sleep(Duration::from_millis(10) * tries).await;
    }
    None
}

#[async_trait]
impl Transport for Exec {
    async fn open(&self) -> Result<Channel> {
        Ok(self.start(BOOT, "/bin/sh", false).await?.0)
    }

    async fn open_terminal(&self, script: &Path, _: TerminalSize) -> Result<Channel> {
        let (channel, exec) = self.start(r#"exec /bin/sh "$0""#, &script.to_string_lossy(), true).await?;
        Ok(channel.with_resize(Terminal { client: self.client.clone(), exec }))
    }

    fn quirks(&self) -> Quirks {
        let mut quirks = Quirks::default();
        // The daemon drops what is unread two seconds after a process exits.
        quirks.cuts_output = true;
        quirks.own_cgroup = true;
        quirks.slow_to_open = true;
        quirks
    }
}

struct Terminal {
    client: Docker,
    exec: String,
}

#[async_trait]
impl Resize for Terminal {
    async fn resize(&self, size: TerminalSize) -> Result<()> {
        let options = ResizeExecOptions { height: size.rows, width: size.columns };
        self.client.resize_exec(&self.exec, options).await.to("resize a terminal")
    }
}
