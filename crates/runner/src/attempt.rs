//! One attempt at a task: create, prepare, run, save, verify, destroy. An attempt that an earlier
//! runner began goes through the same steps, less those that the journal says are done.
//!
//! A future is as large as its largest step, for all its life. Large steps are boxed, to keep a waiting task small.

pub(crate) mod briefing;
pub(crate) mod collect;
pub(crate) mod conversation;
pub(crate) mod environment;
pub(crate) mod in_process;
pub(crate) mod inputs;
pub(crate) mod lifetime;
pub(crate) mod log;
pub(crate) mod pairing;
mod ports;
pub(crate) mod preparation;
mod program;
pub(crate) mod reports;
pub(crate) mod retry;
pub(crate) mod sites;
pub(crate) mod step;
pub(crate) mod turns;

use std::ffi::OsStr;
use std::sync::{Arc, OnceLock};

use sandfan_core::{AnyWorkspace, Cancel, Command, Error, ErrorKind, ObjectId, Result, Workspace};
use tokio::sync::Mutex;

use crate::attempt::environment::Environment;
use crate::attempt::pairing::helper;
use crate::attempt::retry::Next;
use crate::attempt::sites::Site;
use crate::attempt::step::Step;
use crate::plan::Work;
use crate::run::budget::Share;
use crate::run::desk::Desk;
use crate::run::schedule::Shared;
use crate::runner::Pool;
use crate::secrets::Secrets;
use crate::store::progress::Mark;
use crate::{Event, Outcome, Phase, Task, TaskState, TaskStatus};

pub(crate) struct Attempt {
    pub(crate) shared: Arc<Shared>,
    pub(crate) task: Task,
    pub(crate) pool: Pool,
    pub(crate) desk: Arc<Desk>,
    pub(crate) env: Environment,
    /// The task's state when this began. It has a base if it goes on from its own earlier work.
    pub(crate) earlier: TaskState,
    pub(crate) cancel: Cancel,
    /// Raised when the workspace is about to expire.
    pub(crate) expiring: Cancel,
    /// The money that an earlier runner gave to the agent's latest turn.
    pub(crate) held_share: Mutex<Option<Share>>,
    /// The first of the task's ten ports, if it shares a machine's network.
    first_port: OnceLock<u16>,
}

/// Where a task's steps run. The two are one workspace, unless its agent is on the host.
#[derive(Clone, Copy)]
pub(crate) struct Places<'a> {
    pub(crate) agent: &'a AnyWorkspace,
    pub(crate) commands: &'a AnyWorkspace,
    /// The `PATH` that the agent's workspace has of its own.
    path: &'a OsStr,
    /// Where the change under review starts.
    pub(crate) fork: Option<&'a ObjectId>,
}

impl Places<'_> {
    pub(crate) fn are_two(&self) -> bool {
        self.agent.id() != self.commands.id()
    }
}

impl Attempt {
    pub(crate) fn new(shared: Arc<Shared>, task: Task, pool: Pool, desk: Arc<Desk>) -> Self {
        let env = Environment::new(&task, shared.runner.agent_of(&task), shared.stored.id());
        let (mut earlier, cancel) = (shared.recorder.task(&task.id), desk.cancel());
        if earlier.progress.is_under_way() && !earlier.progress.continues {
            earlier.base = None;
        }
        let held = earlier.progress.talk().and_then(|talk| Some(shared.budget.as_ref()?.reclaim(talk.allowed?)));
        let (expiring, held_share, first_port) = (Cancel::new(), Mutex::new(held), OnceLock::new());
        Self { shared, task, pool, desk, env, earlier, cancel, expiring, held_share, first_port }
    }

    pub(crate) fn secrets(&self) -> &Secrets {
        &self.shared.runner.secrets
    }

    pub(crate) fn failure(&self, error: &Error) -> Outcome {
        match error.kind() {
            ErrorKind::Cancelled => self.desk.cancelled(&self.shared),
            kind => Outcome { error_kind: Some(kind), ..Outcome::new(TaskStatus::Failed, format!("{error:#}")) },
        }
    }

    pub(crate) fn failure_to_start(&self, places: Places<'_>, error: &Error) -> Outcome {
        if error.kind() != ErrorKind::ProgramNotFound {
            return self.failure(error);
        }
        let place =
            if places.are_two() { "on this machine".into() } else { format!("where `{}` runs tasks", self.pool.name) };
        self.failure(&Error::new(error.kind(), format!("{}: install it {place}", error.message())))
    }

    /// With `may_return`, a workspace that seems to have gone is looked for again.
    pub(crate) async fn run(self, may_return: bool) -> Next {
        let mut sites = match self.sites().await {
            Ok(sites) => sites,
            Err(error) => return self.announce(self.failure(&error)),
        };
        let workspaces = Box::pin(self.open_all(&mut sites)).await;
        let mut outcome = match &workspaces {
            Ok(workspaces) => {
                let (agent, commands) = (&workspaces[0], &workspaces[workspaces.len() - 1]);
                tokio::select! {
                    outcome = self.work_and_report(agent, commands, &mut sites) => outcome,
                    never = self.renew(commands) => match never {},
                }
            }
            Err(error) => Box::pin(self.failure_to_open(error, &mut sites)).await,
        };
        if outcome.is_gone() && workspaces.is_ok() && may_return && self.has_parked(&sites).await {
            return Next::Return;
        }
        if outcome.is_gone() {
            self.salvage(&mut sites[0], &mut outcome).await;
        }
        if let Some(site) = sites.iter().find(|site| site.is_unsaved) {
            let way_out = format!(
                "the workspace is kept: `sandfan resume` tries again, `sandfan ws exec {0} -- ...` reaches it, and \
                 `sandfan ws destroy {0}` saves and removes it",
                site.record.id
            );
            (outcome.error, outcome.is_unsaved) = (outcome.error.map(|error| format!("{error}; {way_out}")), true);
        } else if self.retry(&outcome, workspaces.is_ok()).await {
            // A provider that is down can take minutes to say that it cannot remove them.
            return Next::Retry(tokio::spawn(sites::destroy(self.shared, self.task.id, sites)));
        }
        let is_kept = outcome.is_unsaved || (self.shared.runner.keep && workspaces.is_ok() && !outcome.is_gone());
        if let Some(commands) = workspaces.iter().flatten().last().filter(|_| is_kept && !outcome.is_cut_off()) {
            self.hold(commands).await;
        }
        if is_kept {
            // The run's own pin goes when it ends.
            for site in &mut sites {
                self.shared.workspaces.pin_base(&mut site.record).await.ok();
            }
        }
        if !outcome.is_cut_off() {
            self.release_ports(workspaces.iter().flatten().last().filter(|_| is_kept)).await;
        }
        self.announce(outcome);
        // If the journal lacks the outcome, a later runner needs the workspace to find it again.
        if let Err(error) = self.shared.recorder.settle().await {
            self.notice(format!("{error:#}; the workspace is kept: make room, and run `sandfan resume`"));
        } else if !is_kept && sites::destroy(self.shared.clone(), self.task.id.clone(), sites).await {
            self.shared.recorder.record(Event::Destroyed { task: self.task.id.clone() });
        }
        Next::Done
    }

    pub(crate) fn masked(&self, outcome: Outcome) -> Outcome {
        Outcome { error: outcome.error.as_ref().map(|error| self.secrets().mask(error)), ..outcome }
    }

    fn announce(&self, outcome: Outcome) -> Next {
        self.desk.announce(&self.shared, &self.task.id, self.masked(outcome));
        Next::Done
    }

    async fn failure_to_open(&self, error: &Error, sites: &mut [Site]) -> Outcome {
        let progress = &self.earlier.progress;
        match progress.collected.clone().filter(|_| error.kind().is_gone()) {
            Some(worked) if self.task.verify.is_none() || !worked.succeeded() => worked,
            _ => {
                // An agent on the host has its work there, whatever became of its remote workspace.
                let is_there = match (error.kind().is_gone(), &mut *sites) {
                    (true, [host, _]) if progress.job.is_some() => {
                        !matches!(self.save_what_is_left(host).await, Ok(Some(_)))
                    }
                    (is_gone, _) => !is_gone,
                };
                sites[0].is_unsaved = progress.job.is_some() && is_there;
                self.failure(error)
            }
        }
    }

    pub(crate) fn notice(&self, text: impl AsRef<str>) {
        self.shared.recorder.notice(&self.task.id, self.secrets().mask(text.as_ref()));
    }

    pub(crate) fn enter(&self, phase: Phase) {
        self.shared.recorder.record(Event::Phase { task: self.task.id.clone(), phase });
    }

    async fn work_and_report(&self, agent: &AnyWorkspace, commands: &AnyWorkspace, sites: &mut [Site]) -> Outcome {
        let is_used = self.earlier.progress.job.is_some();
        let provide = async {
            self.reserve_ports(commands, sites).await?;
            tokio::try_join!(reports::set_up(agent), self.provide_review(agent, &sites[0].record.base))
        };
        // Work that is there must be saved, also in a run that is being cancelled.
        let cancel = if is_used { &Cancel::new() } else { &self.cancel };
        let (path, fork) = match cancel.unless(Box::pin(provide)).await {
            Ok(both) => both,
            Err(error) if is_used => return sites[0].unsaved(Outcome::default(), &error),
            Err(error) => return self.failure(&error),
        };
        let places = Places { agent, commands, path: self.env.get("PATH").unwrap_or(&path), fork: fork.as_ref() };
        let (outcome, heard) = self.with_reports(agent, Box::pin(self.work_and_verify(places, sites))).await;
        match heard {
            Ok(()) => outcome,
            Err(error) => sites[0].unsaved(outcome, &error),
        }
    }

    async fn work_and_verify(&self, places: Places<'_>, sites: &mut [Site]) -> Outcome {
        let mut outcome = match self.earlier.progress.collected.clone() {
            Some(outcome) => outcome,
            None => match self.work_and_save(places, sites).await {
                Ok(outcome) => outcome,
                Err(outcome) => return *outcome,
            },
        };
        if let Some(line) = self.task.verify.as_ref().filter(|_| outcome.succeeded()) {
            let verified = match Box::pin(self.restore_artifacts(places.commands)).await {
                Ok(()) => {
                    self.command(places.commands, Phase::Verify, self.for_commands(places, Phase::Verify, line)).await
                }
                Err(error) => self.failure(&error),
            };
            sites[0].is_unsaved = verified.is_cut_off();
            (outcome.status, outcome.error, outcome.error_kind) =
                (verified.status, verified.error, verified.error_kind);
        }
        let has_just_run = self.earlier.progress.collected.is_none() || self.task.verify.is_some();
        if self.shared.runner.keep && has_just_run && !sites[0].is_unsaved && !places.are_two() {
            Box::pin(self.set_aside_what_is_no_work(places.agent, &sites[0].record)).await;
        }
        outcome
    }

    /// Fails with the outcome of a task whose work has not been saved, or never began.
    async fn work_and_save(&self, places: Places<'_>, sites: &mut [Site]) -> Result<Outcome, Box<Outcome>> {
        if let Some(Outcome { status, error, error_kind, .. }) =
            Box::pin(self.set_up(places)).await.map_err(|error| self.failure(&error))?
        {
            return Err(Outcome { status, error, error_kind, ..Outcome::default() }.into());
        }
        self.warn_of_borrowed_packages(places.commands);
        let work = async {
            match (&self.task.work, self.shared.runner.agent_of(&self.task)) {
                (Work::Prompt { prompt, .. }, Some(agent)) => self.converse(places, agent, prompt).await,
                (Work::Prompt { agent, prompt }, None) => {
                    let called = match self.shared.runner.function_of(&self.task) {
                        Some(function) => self.call(places, function, prompt).await,
                        None => Err(Error::invalid(format!("there is no agent `{agent}`"))),
                    };
                    called.unwrap_or_else(|error| self.failure(&error))
                }
                (Work::Shell(line), _) => {
                    let outcome =
                        self.command(places.agent, Phase::Run, self.for_work(places, Command::shell(line))).await;
                    Outcome { result: None, ..outcome }
                }
            }
        };
        let outcome = self.saving(places.agent, &mut sites[0], Box::pin(work)).await;
        if outcome.is_cut_off() {
            sites[0].is_unsaved = true;
            return Err(outcome.into());
        }
        Box::pin(self.collect(places, sites, outcome)).await
    }

    async fn command(&self, workspace: &AnyWorkspace, phase: Phase, command: Command) -> Outcome {
        let ended = self.step(workspace, Step::plain(phase, command)).await;
        ended.map_or_else(|error| self.failure(&error), |ended| ended.outcome)
    }

    /// Does all that comes before the work. Returns the outcome of a step that did not succeed.
    async fn set_up(&self, places: Places<'_>) -> Result<Option<Outcome>> {
        let progress = &self.earlier.progress;
        if progress.is_in(Phase::Run) {
            return Ok(None);
        }
        if progress.job.is_none() {
            self.cancel.unless(self.provide_inputs(places.agent)).await?;
        }
        if progress.job.is_none() && places.are_two() {
            self.cancel.unless(self.provide_inputs(places.commands)).await?;
            self.write_helper(places.agent).await?;
        }
        if progress.job.is_none() && self.take_up_snapshot(places.agent).await? {
            return Ok(None);
        }
        if let Some(line) = self.task.prepare.as_ref().filter(|_| !progress.is_prepared) {
            if progress.job.is_none()
                && let Err(error) = self.look_for_agent(places.agent, places.path, self.is_isolated(places)).await
            {
                return Ok(Some(self.failure_to_start(places, &error)));
            }
            let prepared =
                self.command(places.commands, Phase::Prepare, self.for_commands(places, Phase::Prepare, line)).await;
            if !prepared.succeeded() {
                return Ok(Some(prepared));
            }
            places.commands.set_aside(&self.task.diff_options(), None).await?;
            self.shared.recorder.mark(Mark::Prepared { task: self.task.id.clone() });
        }
        let agent = self.shared.runner.agent_of(&self.task).filter(|_| self.task.install && self.is_isolated(places));
        let Some(installer) = agent.and_then(|agent| agent.installer()) else { return Ok(None) };
        let installer = self.for_work(places, installer).cwd(".");
        Ok(Some(self.command(places.agent, Phase::Install, installer).await).filter(|outcome| !outcome.succeeded()))
    }

    /// Node looks for packages in every folder above the work tree, and the user may have put that in their checkout.
    fn warn_of_borrowed_packages(&self, workspace: &AnyWorkspace) {
        let (own, checkout) = (workspace.files().root(), self.shared.runner.repo.root());
        let has_packages = |folder: &std::path::Path| folder.join("node_modules").is_dir();
        if !self.pool.isolates() && own.starts_with(checkout) && has_packages(checkout) && !has_packages(own) {
            self.notice(
                "the worktree has no node_modules, so imports resolve in your checkout's, and tests can pass that \
                 should fail: set `prepare` to your install command, as `sandfan init` does",
            );
        }
    }

    /// Adds the task's folder, its variables and its timeout.
    fn equip(&self, workspace: &AnyWorkspace, command: Command) -> Command {
        let command = self.env.add_own(self.with_ports(command.cwd(&self.task.folders.dir)));
        let command = match self.collected_tasks().is_empty() {
            true => command.env_remove("SANDFAN_INPUTS"),
            false => command.env("SANDFAN_INPUTS", inputs::folder(workspace)),
        };
        self.task.timeout.into_iter().fold(command, Command::timeout)
    }

    /// Equips a command for the agent's workspace, which has our programs and the change under review.
    pub(crate) fn for_work(&self, places: Places<'_>, command: Command) -> Command {
        let workspace = places.agent;
        let command = reports::with_tools(workspace, places.path, self.equip(workspace, command));
        let command = match &self.shared.against {
            Some(against) => command
                .env("SANDFAN_AGAINST", against.as_str())
                .env("SANDFAN_PATCH", inputs::patch_under_review(workspace)),
            None => command,
        };
        if places.are_two() { command.env("SANDFAN_REMOTE", helper(workspace)) } else { command }
    }

    /// The command for `prepare` or `verify`.
    fn for_commands(&self, places: Places<'_>, phase: Phase, line: &str) -> Command {
        let command = match places.are_two() {
            true => self.equip(places.commands, Command::shell(line)),
            false => self.for_work(places, Command::shell(line)),
        };
        command.cwd(self.task.folders.of(phase))
    }
}
