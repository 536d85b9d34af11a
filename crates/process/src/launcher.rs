use std::ffi::OsString;
use std::path::{Path, PathBuf};

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use sandfan_core::{Cancel, Error, Payload, Result, WorkspaceId, digest};

use crate::shell::{MAX_ANSWER, drain};
use crate::{Script, Shell};

/// How often the scripts of a cancelled create are killed, and for how long.
const KILL_EVERY: Duration = Duration::from_millis(50);
const STOP_WITHIN: Duration = Duration::from_secs(3);

pub(crate) const CHECK_EXISTS: &str =
    r#"[ -d "$sf_state/run" ] || sf_fail workspace_lost "the workspace no longer exists""#;

/// Where a workspace is on its machine. Both paths are absolute, and neither holds the other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    work: PathBuf,
    state: PathBuf,
}

impl Layout {
    /// A work tree and a private state folder, each where it is told.
    pub fn new(work: impl Into<PathBuf>, state: impl Into<PathBuf>) -> Self {
        Self { work: work.into(), state: state.into() }
    }

    /// The work tree.
    pub fn work(&self) -> &Path {
        &self.work
    }

    /// What sandfan keeps about the workspace.
    pub fn state(&self) -> &Path {
        &self.state
    }

    /// The part of the state that a snapshot must leave out: job output and scratch files. The
    /// workspace exists for as long as this folder does, and [`Launcher::set_up`] makes it.
    pub fn run(&self) -> PathBuf {
        self.state.join("run")
    }

    /// See [`Files::scratch`](sandfan_core::Files::scratch).
    pub fn scratch(&self) -> PathBuf {
        self.run().join("scratch")
    }
}

/// Runs things in one workspace. Clones share it.
///
/// It gives a provider [`stream`](Self::stream), and implements [`Files`](sandfan_core::Files),
/// [`Jobs`](sandfan_core::Jobs) and [`Pty`](sandfan_core::Pty).
#[derive(Clone, Debug)]
pub struct Launcher {
    pub(crate) shell: Shell,
    pub(crate) place: Arc<Place>,
}

#[derive(Clone)]
pub(crate) struct Place {
    kind: &'static str,
    id: WorkspaceId,
    pub(crate) layout: Layout,
    pub(crate) scratch: PathBuf,
    /// The name of a variable that every process of the workspace inherits. The name is the unique
    /// part, so a sandfan inside a workspace adds its own marker and replaces none.
    pub(crate) marker: String,
    /// What to set for each command, and with `None` what to remove.
    pub(crate) env: Vec<(String, Option<OsString>)>,
    /// The `PATH` of a command, once `sandfan-report` has been installed.
    pub(crate) path: OnceLock<OsString>,
}

impl std::fmt::Debug for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Place").field("id", &self.id).field("layout", &self.layout).finish_non_exhaustive()
    }
}

impl Launcher {
    /// Makes a launcher for the workspace `id` of a provider of this `kind`. It does no I/O.
    pub fn new(kind: &'static str, shell: Shell, id: WorkspaceId, layout: Layout) -> Self {
        let identity = [id.as_str().as_bytes(), layout.state.as_os_str().as_encoded_bytes()].concat();
        let marker = format!("SANDFAN_WS_{}", digest(identity, 12));
        let place =
            Place { kind, id, scratch: layout.scratch(), layout, marker, env: Vec::new(), path: OnceLock::new() };
        Self { shell, place: Arc::new(place) }
    }

    /// Sets a variable for every command that does not set it itself.
    pub fn with_env(self, name: impl Into<String>, value: impl Into<OsString>) -> Result<Self> {
        self.change_env(name.into(), Some(value.into()))
    }

    /// Keeps commands from inheriting a variable.
    pub fn without_env(self, name: impl Into<String>) -> Result<Self> {
        self.change_env(name.into(), None)
    }

    fn change_env(mut self, name: String, value: Option<OsString>) -> Result<Self> {
        sandfan_core::Command::validate_env_name(&name)?;
        let place = Arc::make_mut(&mut self.place);
        if name == "PATH" {
            place.path.take();
        }
        place.env.push((name, value));
        Ok(self)
    }

    /// The workspace's id.
    pub fn id(&self) -> &WorkspaceId {
        &self.place.id
    }

    /// The workspace's folders.
    pub fn layout(&self) -> &Layout {
        &self.place.layout
    }

    /// Makes the workspace's folders if they are missing, then runs `script` as [`run`](Self::run)
    /// does. A repeat first ends every process there, since an earlier try may still be at work, and
    /// keeps one that has not begun from doing so.
    pub async fn set_up(&self, script: &Script) -> Result<Bytes> {
        let fifos = self.place.layout.run().join(format!("set-up.{}", crate::call::new_token()));
        let tries = AtomicU32::new(0);
        let attempt = || async {
            let number = tries.fetch_add(1, Ordering::Relaxed);
            let mut steps = self.located().var("sf_tries", &fifos).var("sf_try", number.to_string());
            steps = steps.then(include_str!("sh/set_up_begin.sh"));
            if number > 0 {
                steps = steps.join(&self.stopper(&self.place.marker)).step(include_str!("sh/set_up_take_over.sh"));
            }
            drain(self.shell.start(&steps.join(&self.inside(script))).await?, MAX_ANSWER).await?.bytes().await
        };
        self.shell.retrying(script, attempt).await
    }

    /// Runs one of our own scripts, as [`Shell::run`] does. `$sf_work` and `$sf_state` are set, and
    /// it fails with [`WorkspaceLost`](sandfan_core::ErrorKind::WorkspaceLost) if they are gone.
    pub async fn run(&self, script: &Script) -> Result<Bytes> {
        self.shell.run(&self.inside(script)).await
    }

    /// Like [`run`](Self::run), for up to `limit` bytes and in bounded memory.
    pub async fn collect(&self, script: &Script, limit: u64) -> Result<Payload> {
        self.shell.collect(&self.inside(script), limit).await
    }

    /// Runs `work`, which fills the workspace, unless `cancel` is raised. Its scripts are then stopped and
    /// waited for. One that was only dropped would go on, and could make folders after their removal.
    pub async fn fill_unless<T>(&self, cancel: &Cancel, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut work = std::pin::pin!(work);
        cancel.check()?;
        let cancelled = match cancel.unless(async { Ok(work.as_mut().await) }).await {
            Ok(result) => return result,
            Err(cancelled) => cancelled,
        };
        let keep_killing = async {
            while self.shell.run(&self.killer(false)).await.is_ok() {
                tokio::time::sleep(KILL_EVERY).await;
            }
        };
        tokio::select! {
            _ = tokio::time::timeout(STOP_WITHIN, work) => {}
            () = keep_killing => {}
        }
        Err(cancelled)
    }

    /// Kills every process of the workspace, and returns once they are dead. New commands are
    /// refused from then on.
    pub async fn shut_down(&self) -> Result<()> {
        self.shell.run(&self.killer(true)).await.map(drop)
    }

    /// The script that kills every process of the workspace, and that first closes it if `for_good`.
    pub(crate) fn killer(&self, for_good: bool) -> Script {
        self.stopper(&self.place.marker).step(include_str!("sh/kill_all.sh")).flag("sf_for_good", for_good).repeatable()
    }

    /// Says in an error that it came from this provider, during `operation`.
    pub fn blame(&self, operation: &'static str) -> impl Fn(Error) -> Error + Send + 'static + use<> {
        let kind = self.place.kind;
        move |error| error.during(kind, operation)
    }

    pub(crate) fn located(&self) -> Script {
        let Layout { work, state } = &self.place.layout;
        Script::default().var("sf_work", work).var("sf_state", state).var("sf_proc", "/proc")
    }

    pub(crate) fn inside(&self, script: &Script) -> Script {
        let mark = format!("export {}=1", self.place.marker);
        self.located().then(CHECK_EXISTS).raw(mark.as_bytes()).join(script)
    }

    /// Defines `sf_stop` for the tree that carries `marker`.
    pub(crate) fn stopper(&self, marker: &str) -> Script {
        // The marker of a workspace stands for many wrappers.
        let adopts = self.shell.transport.quirks().detached && marker != self.place.marker;
        let script = self.located().var("sf_marker", marker).flag("sf_adopts", adopts);
        script.then("sf_stop() {").step(include_str!("sh/stop.sh")).then("}")
    }
}

#[cfg(test)]
mod tests {
    use sandfan_core::{Command, Pty, TerminalSize};
    use tokio::io::AsyncWriteExt;

    use super::*;
    use crate::Local;

    async fn local() -> (tempfile::TempDir, Launcher) {
        let folder = tempfile::tempdir().unwrap();
        let layout = Layout::new(folder.path().join("work"), folder.path().join("state"));
        let launcher = Launcher::new("test", Shell::new(Local::default()), WorkspaceId::generate("test"), layout);
        launcher.set_up(&Script::new(":")).await.unwrap();
        (folder, launcher)
    }

    #[tokio::test]
    async fn a_terminal_takes_more_input_than_it_can_hold_and_then_what_is_typed() {
        let ((folder, launcher), lines) = (local().await, "line\n".repeat(100_000));
        let command = Command::new("tee").arg("typed").input(lines.clone());
        let talk = async {
            let (mut stdin, output, _handle) =
                launcher.open(&command, TerminalSize { columns: 80, rows: 24 }).await.unwrap().split();
            tokio::join!(stdin.write_all(b"last\n\x04"), output.collect_up_to(0)).1.unwrap()
        };
        assert!(tokio::time::timeout(std::time::Duration::from_secs(60), talk).await.unwrap().status.success());
        assert!(std::fs::read_to_string(folder.path().join("work/typed")).unwrap() == lines + "last\n");
    }
}
