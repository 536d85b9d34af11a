//! Runs a test again inside namespaces, where it can see and signal only its own processes.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process;
use std::time::Duration;

use futures::TryStreamExt;
use sandfan_core::{Chunk, Command, Job, JobEvent, Jobs, Offsets, Result, WorkspaceId, async_trait};
use sandfan_process::{BOOT, Channel, Launcher, Layout, Local, Quirks, Script, Shell, Transport};
use sandfan_testkit::{Ran, require};

/// Set inside the namespaces, to the test's folder.
const FOLDER: &str = "SANDFAN_TEST_HOST";
/// Only a test that hangs takes this long.
const PATIENCE: Duration = Duration::from_secs(90);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Linux,
    /// It has no `/proc` and no adoption of orphans. `ps` is Apple's, and `sh` is bash with the rules of 3.2.
    Mac,
}

pub(crate) struct Host {
    pub(crate) launcher: Launcher,
    pub(crate) folder: PathBuf,
}

/// [`Local`] as it is on macOS, for the shell at this path.
pub(crate) struct NoAdoption(pub(crate) &'static str);

#[async_trait]
impl Transport for NoAdoption {
    async fn open(&self) -> Result<Channel> {
        let mut shell = process::Command::new(self.0);
        shell.args(["-c", BOOT]);
        Channel::spawn(shell)
    }

    fn quirks(&self) -> Quirks {
        Local::default().quirks()
    }
}

/// Runs `test` on a host of this kind.
pub(crate) fn on(kind: Kind, test: impl AsyncFnOnce(Host)) {
    let Some(folder) = std::env::var_os(FOLDER) else { return run_again_inside(kind) };
    let shell = match kind {
        Kind::Linux => Shell::new(Local::default()),
        Kind::Mac => Shell::new(NoAdoption("/bin/sh")),
    };
    let run = async { tokio::time::timeout(PATIENCE, test(Host::new(folder.into(), shell).await)).await };
    tokio::runtime::Runtime::new().unwrap().block_on(run).expect("the test hangs");
}

fn bubblewrap() -> process::Command {
    let mut command = process::Command::new("bwrap");
    command.args(["--unshare-user", "--unshare-pid", "--die-with-parent"]).args(sandfan_testkit::bind_host_files());
    command
}

fn run_again_inside(kind: Kind) {
    let probe = bubblewrap().args(["/usr/bin/python3", "-c", ""]).status();
    require(probe.is_ok_and(|status| status.success()), "bubblewrap and Python");
    let top = tempfile::tempdir().unwrap();
    let folder = top.path().canonicalize().unwrap();
    std::fs::create_dir(folder.join("bin")).unwrap();
    let mut command = bubblewrap();
    command.arg("--proc").arg(folder.join("proc"));
    if kind == Kind::Mac {
        // Under the name `sh`, bash is in its POSIX mode.
        command.args(["--tmpfs", "/proc", "--ro-bind", "/bin/bash"]).arg(Path::new("/bin/sh").canonicalize().unwrap());
        command.env("BASH_COMPAT", "3.2");
        for name in ["ps", "lsof"] {
            install(&folder, name, include_str!("apple_tools.py"));
        }
    } else {
        // The capability lets a test choose the next pid in its namespace.
        command.args(["--proc", "/proc", "--cap-add", "CAP_SYS_ADMIN"]);
    }
    command.arg(std::env::current_exe().unwrap()).args(["--exact", std::thread::current().name().unwrap()]);
    command.env(FOLDER, &folder).env("PATH", format!("{}/bin:/usr/bin:/bin", folder.display()));
    let ran = Ran::from(&mut command);
    assert!(ran.stdout().contains("1 passed"), "{}{}", ran.stdout(), ran.stderr());
}

/// Puts a program ahead of the system's.
pub(crate) fn install(folder: &Path, name: &str, text: &str) {
    let path = folder.join("bin").join(name);
    std::fs::write(&path, text).unwrap();
    std::fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
}

impl Host {
    pub(crate) async fn new(folder: PathBuf, shell: Shell) -> Self {
        let layout = Layout::new(folder.join("work"), folder.join("state"));
        let launcher = Launcher::new("test", shell, WorkspaceId::generate("test"), layout);
        launcher.set_up(&Script::new(":")).await.unwrap();
        Self { launcher, folder }
    }

    /// Starts the job `job`, and returns it with the first thing that it prints.
    pub(crate) async fn start(&self, command: Command) -> (Job, String) {
        let job = self.launcher.start(&"job".parse().unwrap(), &command).await.unwrap();
        match job.follow(Offsets::default()).try_next().await.unwrap() {
            Some(JobEvent::Output(Chunk::Stdout(bytes))) => (job, String::from_utf8_lossy(&bytes).trim().to_owned()),
            other => panic!("{other:?}"),
        }
    }

    /// A file in the folder of the job `job`.
    pub(crate) fn job_file(&self, name: &str) -> PathBuf {
        self.launcher.layout().run().join("jobs/job").join(name)
    }

    /// The job's helpers, starting with the two that store its output.
    pub(crate) fn helpers(&self) -> Vec<String> {
        let owner = std::fs::read_to_string(self.job_file("owner")).unwrap();
        owner.split_whitespace().skip(2).map(Into::into).collect()
    }

    /// What the kernel says of a process in one of its files, or nothing if the process has gone.
    pub(crate) fn about(&self, pid: &str, file: &str) -> String {
        std::fs::read_to_string(self.folder.join("proc").join(pid).join(file)).unwrap_or_default()
    }

    /// How many of these processes are alive. A zombie is not.
    pub(crate) fn living(&self, pids: &str) -> usize {
        let stats = pids.split_whitespace().map(|pid| self.about(pid, "stat"));
        stats.filter(|stat| !stat.is_empty() && !stat.contains(") Z ")).count()
    }
}
