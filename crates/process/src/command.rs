//! Turns a [`Command`] into a script, and starts it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bytes::Bytes;
use futures::StreamExt;
use sandfan_core::{Command, Error, Output, Process, Pty, Result, Stdin, TerminalSize, async_trait};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::task::AbortOnDropHandle;

use crate::call::{Call, new_token, wrap};
use crate::files::anchored;
use crate::launcher::CHECK_EXISTS;
use crate::running::Running;
use crate::shell::when_there_is_room;
use crate::transport::Input;
use crate::{BOOT, Channel, Launcher, Quirks, Reader, Script, quote};

/// How many bytes a caller may write to a terminal while its first input is still being typed.
const TYPE_AHEAD: usize = 4096;
const CGROUP_COUNTERS: &str = "/sys/fs/cgroup/memory.events /sys/fs/cgroup/memory/memory.oom_control";

/// The name of the variable that marks one command's tree.
pub(crate) fn command_marker(token: &str) -> String {
    format!("SANDFAN_CMD_{token}")
}

impl Launcher {
    /// [`Workspace::stream`](sandfan_core::Workspace::stream).
    pub async fn stream(&self, command: &Command) -> Result<Process> {
        self.start_command(command, Reader::Paced).await.map_err(self.blame("exec"))
    }

    /// [`Workspace::exec`](sandfan_core::Workspace::exec), which may share a connection where `stream` cannot.
    pub async fn exec(&self, command: &Command) -> Result<Output> {
        let process = self.start_command(command, Reader::Eager).await.map_err(self.blame("exec"))?;
        // In a task of its own, the output is read even while our caller is not polled.
        let collect = AbortOnDropHandle::new(tokio::spawn(process.wait_with_output(command.get_output_limit())));
        collect.await.map_err(|error| Error::other("cannot collect a command's output").with_source(error))?
    }

    async fn start_command(&self, command: &Command, reader: Reader) -> Result<Process> {
        command.validate()?;
        let token = new_token();
        let stdin = command.get_stdin().clone();
        let (redirect, linger) = match stdin {
            Stdin::Empty => ("exec </dev/null", self.shell.linger_until_read(reader)),
            // The command has used up stdin, so its end cannot say that the output has been read.
            _ if self.shell.transport.quirks().cuts_output => (":", "sf_linger() { exec sleep 86400; }"),
            _ => (":", "sf_linger() { :; }"),
        };
        let script = self.wrap_command(command, &token, false, redirect, linger);
        // A shell's own environment shows the markers only once it has been executed again. It
        // leads a session from then on, unless there is no `setsid` to make one.
        let restart = r#"if ! kill -0 "-$$" 2>/dev/null && command -v setsid >/dev/null; then
              exec setsid "$0" -c "$sf_boot"
            fi
            exec "$0" -c "$sf_boot""#;
        let lines = [self.markers(&token).then(restart).line(), script.line()].concat();

        let open = || async {
            match stdin {
                Stdin::Empty => self.shell.open(reader).await,
                _ => self.shell.transport.open_for(reader).await,
            }
        };
        let Channel { mut input, output, .. } = when_there_is_room(open).await?;
        let running = Running::new(self.clone(), token.clone(), None);
        let mut call = Call::new(output, &token, false);
        let greeting = {
            let write = async {
                if input.write_all(&lines).await.and(input.flush().await).is_err() {
                    input.shutdown().await.ok();
                }
                Ok(())
            };
            tokio::try_join!(write, call.read_line()).map(|((), greeting)| greeting)
        };
        running.begin(greeting, call, input, stdin, command.get_timeout()).await
    }

    /// Exports the markers of the workspace and of one command.
    pub(crate) fn markers(&self, token: &str) -> Script {
        let export = format!("export {}=1 {}=1", self.place.marker, command_marker(token));
        Script::default().var("sf_boot", BOOT).raw(export.as_bytes())
    }

    fn wrap_command(
        &self,
        command: &Command,
        token: &str,
        tty: bool,
        first: &'static str,
        linger: &'static str,
    ) -> Script {
        let main = Script::new(first).then(CHECK_EXISTS).then(r#"sf_enter; echo "started $$"; sf_exec"#);
        wrap(token, tty, &self.describe(command, linger), &main)
    }

    /// Defines `sf_set_env`, which sets the workspace's variables and then those of `command`.
    pub(crate) fn environment(&self, command: Option<&Command>) -> Script {
        let defaults =
            self.place.env.iter().map(|(name, value)| (name.as_str(), value.as_deref().map(OsStr::as_bytes)));
        let own = command.into_iter().flat_map(Command::get_env).map(|(name, value)| (name, value.expose()));
        let mut script = Script::new("sf_set_env() { :");
        for (name, value) in defaults.chain(own) {
            script = match value {
                Some(value) => script.raw(&[b"export ", name.as_bytes(), b"=", &quote(value)].concat()),
                None => script.raw(format!("unset {name}").as_bytes()),
            };
        }
        script.then("}")
    }

    /// Defines what `sh/command.sh` needs, and `sf_linger`.
    pub(crate) fn describe(&self, command: &Command, linger: &'static str) -> Script {
        let quirks = self.shell.transport.quirks();
        let argv = command.get_argv();
        let args: Vec<_> = argv[1..].iter().map(|arg| quote(arg.as_encoded_bytes())).collect();
        // `exec` would take a leading dash for an option.
        let program = if argv[0].as_bytes().contains(&b'/') && argv[0].as_bytes().starts_with(b"-") {
            anchored(Path::new(&argv[0])).into()
        } else {
            argv[0].clone()
        };
        let oom_counters = match quirks {
            Quirks { own_kernel: true, .. } => "/proc/vmstat",
            Quirks { own_cgroup: true, .. } => CGROUP_COUNTERS,
            _ => "",
        };
        self.located()
            .var("sf_program", program)
            .var("sf_cwd", anchored(command.get_cwd().unwrap_or(Path::new("."))))
            .var("sf_oom_files", oom_counters)
            .join(&self.environment(Some(command)))
            .raw(&[br#"sf_exec() { exec "$sf_program" "#, args.join(&b' ').as_slice(), b"; }"].concat())
            .then(include_str!("sh/command.sh"))
            .then(if quirks.detached { "sf_linger() { sf_keep_orphans; }" } else { linger })
    }

    async fn start_on_terminal(&self, command: &Command, size: TerminalSize) -> Result<Process> {
        command.validate()?;
        let token = new_token();
        let marker = command_marker(&token);
        // A terminal would echo and edit a script sent through it, so this one goes in a file.
        let restart =
            format!(r#"[ -n "${marker}" ] || {{ export {}=1 {marker}=1; exec sh "$0"; }}"#, self.place.marker);
        let script = Script::default().raw(restart.as_bytes()).then(r#"rm -f "$0"; export TERM=xterm-256color"#);
        // Some backends can size a terminal only once its program runs.
        let script = script.raw(format!("stty rows {} columns {} 2>/dev/null", size.rows, size.columns).as_bytes());
        let script = script.join(&self.wrap_command(command, &token, true, ":", "sf_linger() { :; }"));
        let path = self.place.layout.run().join(format!("terminal.{token}"));
        let store = Script::new(r#"umask 077; sf_receive "$path""#).var("path", &path).repeatable();
        self.run(&store.input(script.text().into())).await?;

        let Channel { input, output, resize } = self.shell.transport.open_terminal(&path, size).await?;
        let running = Running::new(self.clone(), token.clone(), resize);
        let mut call = Call::new(output.boxed(), &token, true);
        let greeting = call.read_line().await;
        let input = match (&greeting, command.get_stdin()) {
            (Ok(_), Stdin::Bytes(bytes)) => after_typing(bytes.clone(), input),
            _ => input,
        };
        running.begin(greeting, call, input, Stdin::Piped, command.get_timeout()).await
    }
}

/// Types `bytes` ahead of what the caller writes. That is done in the background, since a terminal
/// takes more only as its output is read.
fn after_typing(bytes: Bytes, mut terminal: Input) -> Input {
    let (input, later) = tokio::io::duplex(TYPE_AHEAD);
    tokio::spawn(async move {
        tokio::io::copy(&mut AsyncReadExt::chain(&bytes[..], later), &mut terminal).await.ok();
        terminal.shutdown().await.ok();
    });
    Box::pin(input)
}

#[async_trait]
impl Pty for Launcher {
    async fn open(&self, command: &Command, size: TerminalSize) -> Result<Process> {
        self.start_on_terminal(command, size).await.map_err(self.blame("pty"))
    }
}
