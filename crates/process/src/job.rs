//! Jobs: commands that run detached, with their output and status kept in the workspace.

mod follow;

use std::ffi::OsStr;
use std::time::Duration;

use bytes::Bytes;
use sandfan_core::{Command, Job, JobControl, JobEnd, JobEvents, JobId, Jobs, Offsets, Result, Stdin, async_trait};

use self::follow::Follower;
use crate::call::new_token;
use crate::command::command_marker;
use crate::frames::parse_status;
use crate::launcher::CHECK_EXISTS;
use crate::shell::{LARGE_INPUT, converse, drain};
use crate::{Launcher, Reader, Script};

/// `sleep` takes no more on some systems.
const MAX_SECONDS: Duration = Duration::from_secs(i32::MAX as u64);

/// Starts the wrapper in a session of its own, and lets the channel close once it has answered.
/// `setsid` run twice forks and, unlike `&`, leaves `INT` working. macOS has none, but its shell
/// makes a group under `set -m`.
const DETACH: &str = r#"
    if command -v setsid >/dev/null; then
      setsid setsid "$0" -c "$sf_boot"
    else
      exec 3<&0
      set -m 2>/dev/null
      "$0" -c "$sf_boot" <&3 3<&- &
    fi 2>&1 | cat
    exit 1"#;

#[async_trait]
impl Jobs for Launcher {
    async fn start(&self, id: &JobId, command: &Command) -> Result<Job> {
        let job = SpooledJob { launcher: self.clone(), id: id.clone() };
        job.start(command).await.map_err(self.blame("start job"))?;
        Ok(Job::new(job))
    }

    async fn run(&self, id: &JobId, command: &Command, from: Offsets, reports_seen: u64) -> Result<(Job, JobEvents)> {
        let job = SpooledJob { launcher: self.clone(), id: id.clone() };
        let mut follower = Follower::new(job.clone(), from, Some(reports_seen));
        // Starting is safe to repeat. So whatever goes wrong on the one channel, a plain start retries or explains it.
        if !job.start_on_channel_of(&mut follower, command).await {
            job.start(command).await.map_err(self.blame("start job"))?;
        }
        Ok((Job::new(job), follower.into_events()))
    }

    fn known_path(&self) -> Option<&OsStr> {
        self.place.path.get().map(AsRef::as_ref)
    }

    fn attach(&self, id: &JobId) -> Job {
        Job::new(SpooledJob { launcher: self.clone(), id: id.clone() })
    }

    async fn kill_all(&self) -> Result<()> {
        self.shell.run(&self.killer(false)).await.map(drop).map_err(self.blame("kill"))
    }
}

impl Launcher {
    /// The script that does what [`Job::stop`] does. It leaves nothing behind, so another script may follow it.
    pub fn stop_job_script(&self, id: &JobId, grace: Duration) -> Script {
        // A wrapper that has not listed its helpers has not started the command, and will see the file.
        let stop = r#"
            true 2>/dev/null >stop
            read -r _ _ sf_helpers <owner
            sf_marker=$sf_marker$sf_job_token sf_leaders=$sf_wrapper
            [ -z "$sf_helpers" ] || sf_stop "$sf_signal" "$sf_grace""#;
        let job = SpooledJob { launcher: self.clone(), id: id.clone() };
        Script::new("(")
            .join(&self.stopper(&command_marker("")))
            .join(&job.script(stop))
            .then(")")
            .var("sf_signal", if grace.is_zero() { "KILL" } else { "TERM" })
            .var("sf_grace", grace.min(MAX_SECONDS / 10).as_millis().div_ceil(100).to_string())
    }
}

#[derive(Clone)]
struct SpooledJob {
    launcher: Launcher,
    id: JobId,
}

impl SpooledJob {
    fn located(&self) -> Script {
        Script::default().var("sf_job", self.launcher.layout().run().join("jobs").join(self.id.as_str())).repeatable()
    }

    fn script(&self, code: &'static str) -> Script {
        self.located().then(include_str!("sh/job.sh")).then(code)
    }

    async fn start(&self, command: &Command) -> Result<()> {
        command.validate()?;
        let Launcher { shell, .. } = &self.launcher;
        let detach = if shell.transport.quirks().detached { r#"exec "$0" -c "$sf_boot" 2>&1"# } else { DETACH };
        let attempt = || async {
            let token = new_token();
            let script = self.wrapper(command, &token);
            let lines = [self.launcher.markers(&token).then(detach).line(), script.line()].concat();
            drain(converse(shell.open(Reader::Eager).await?, lines, script.input, &token, true), 0).await
        };
        shell.retrying(&self.located(), attempt).await.map(drop)
    }

    /// Starts the job on the first channel that `follower` reads. Returns whether that has worked.
    async fn start_on_channel_of(&self, follower: &mut Follower, command: &Command) -> bool {
        let input = match command.get_stdin() {
            Stdin::Bytes(bytes) => &bytes[..],
            _ => &[],
        };
        // A detached shell becomes the job's wrapper, and cannot read as well.
        if self.launcher.shell.transport.quirks().detached || command.validate().is_err() {
            return false;
        }
        let token = new_token();
        let line = self.wrapper(command, &token).line();
        // A large input may go through a file, and the command's variables must not.
        if (line.len() + input.len()) as u64 > LARGE_INPUT {
            return false;
        }
        let start = Script::new("(").join(&self.launcher.markers(&token)).then(DETACH).then(") >/dev/null 2>&1");
        follower.connect_after(start.input([&line, input].concat().into())).await.is_ok()
    }

    fn wrapper(&self, command: &Command, token: &str) -> Script {
        let mut script = Script::new(include_str!("sh/prelude.sh"))
            .var("sf_token", token)
            .var("sf_spool_blocks", (Job::SPOOL_LIMIT / 512 + 1).to_string())
            .flag("sf_piped", matches!(command.get_stdin(), Stdin::Piped))
            .var("sf_last_line", command.get_last_line().unwrap_or_default())
            .join(&self.located())
            .join(&self.launcher.describe(command, "sf_linger() { :; }"));
        if let Stdin::Bytes(bytes) = command.get_stdin() {
            script = script.input(bytes.clone().into());
        }
        if let Some(timeout) = command.get_timeout() {
            let seconds = timeout.min(MAX_SECONDS).as_millis() as f64 / 1000.0;
            script = script.var("sf_timeout", seconds.to_string()).join(&self.launcher.stopper(&command_marker(token)));
        }
        if let Some(code) = self.launcher.shell.transport.quirks().beside_jobs {
            script = script.flag("sf_has_companion", true).then("sf_companion() {").then(code).then("}");
        }
        script.then(CHECK_EXISTS).then(include_str!("sh/job_start.sh"))
    }
}

/// Reads a job's `status` file, as it is once the wrapper has gone.
fn parse_end(status: &str) -> Result<JobEnd> {
    match status.trim() {
        "running" => Ok(JobEnd::Lost),
        status => parse_status(status).map(JobEnd::Exited),
    }
}

#[async_trait]
impl JobControl for SpooledJob {
    fn follow(&self, from: Offsets) -> JobEvents {
        Follower::new(self.clone(), from, None).into_events()
    }

    fn follow_with_reports(&self, from: Offsets, reports_seen: u64) -> JobEvents {
        Follower::new(self.clone(), from, Some(reports_seen)).into_events()
    }

    async fn wait(&self) -> Result<JobEnd> {
        follow::wait(self).await.map_err(self.launcher.blame("wait for job"))
    }

    async fn send(&self, number: u64, message: Option<Bytes>) -> Result<()> {
        // Neither `ln` nor `mkdir` replaces what is there, so the first copy of a message stands.
        let script = match message {
            Some(bytes) => self
                .script(r#"sf_receive "new.$sf_token"; ln "new.$sf_token" "in.$sf_number"; rm -f "new.$sf_token""#)
                .input(bytes.into()),
            None => self.script(r#"mkdir "in.$sf_number""#),
        };
        let script = script.var("sf_number", number.to_string()).then(r#"[ -e "in.$sf_number" ] && echo 1<>wake"#);
        self.launcher.run(&script).await.map(drop).map_err(self.launcher.blame("send to job"))
    }

    async fn stop(&self, grace: Duration) -> Result<()> {
        let script = self.launcher.stop_job_script(&self.id, grace);
        self.launcher.run(&script).await.map(drop).map_err(self.launcher.blame("stop job"))
    }
}
