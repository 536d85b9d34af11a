//! One task's life: create, prepare, run, save, verify, destroy.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use sandfan_core::text::one_line;
use sandfan_core::{
    AnyWorkspace, Cancel, Command, DiffOptions, Error, ErrorKind, ObjectId, Progress, Resources, Result, Spec,
    Workspace,
};

use crate::environment::Environment;
use crate::pairing::helper;
use crate::plan::Work;
use crate::runner::Pool;
use crate::schedule::{Desk, Shared};
use crate::step::Step;
use crate::{AgentOn, Event, Outcome, Phase, Saved, Task, TaskState, TaskStatus, WorkspaceRecord, inputs, reports};

pub(crate) struct Attempt {
    pub(crate) shared: Arc<Shared>,
    pub(crate) task: Task,
    pub(crate) pool: Pool,
    pub(crate) desk: Arc<Desk>,
    pub(crate) env: Environment,
    /// The task's state before this attempt. It has a base if this is a follow-up.
    pub(crate) earlier: TaskState,
    pub(crate) cancel: Cancel,
    /// Raised when the workspace is about to expire.
    pub(crate) expiring: Cancel,
    /// How many times the work has been started.
    pub(crate) turns: AtomicU32,
}

/// A workspace of the task's, from before it is created.
struct Site {
    pool: Pool,
    record: WorkspaceRecord,
    /// Whether it holds work that is not on the host.
    is_unsaved: bool,
}

/// Where a task's steps run. The two are one workspace, unless its agent is on the host.
#[derive(Clone, Copy)]
pub(crate) struct Places<'a> {
    pub(crate) agent: &'a AnyWorkspace,
    commands: &'a AnyWorkspace,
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

impl Site {
    /// The outcome of a task whose work here could not be saved. The workspace is kept, if it is still there.
    fn unsaved(&mut self, outcome: Outcome, error: &Error) -> Outcome {
        let (id, error_kind) = (&self.record.id, Some(error.kind()));
        self.is_unsaved = !error.kind().is_gone();
        let way_out = format!(
            "; the workspace is kept: `sandfan ws exec {id} -- ...` reaches it, and `sandfan ws destroy {id}` saves again"
        );
        let unsaved = format!("the work was not saved: {error:#}{}", if self.is_unsaved { &way_out } else { "" });
        let error = Some(match outcome.error {
            Some(first) if !self.is_unsaved && outcome.error_kind == error_kind => format!("{first}; its work is lost"),
            Some(first) => format!("{first}; {unsaved}"),
            None => unsaved,
        });
        Outcome { status: TaskStatus::Failed, error, error_kind, ..outcome }
    }
}

impl Attempt {
    pub(crate) fn new(shared: Arc<Shared>, task: Task, pool: Pool, desk: Arc<Desk>) -> Self {
        let env = Environment::new(&task, shared.runner.agent_of(&task), shared.stored.id());
        let (earlier, cancel) = (shared.recorder.task(&task.id), desk.cancel());
        Self { shared, task, pool, desk, env, earlier, cancel, expiring: Cancel::new(), turns: AtomicU32::new(0) }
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

    pub(crate) async fn run(self) {
        let announce = |mut outcome: Outcome| {
            outcome.error = outcome.error.map(|error| self.env.masker.text(&error));
            self.desk.announce(&self.shared, &self.task.id, outcome);
        };
        let mut sites = match self.plan_sites().await {
            Ok(sites) => sites,
            Err(error) => return announce(self.failure(&error)),
        };
        let workspaces = self.create_all(&sites).await;
        let is_kept = |site: &Site| workspaces.is_ok() && (site.is_unsaved || self.shared.runner.keep);
        match &workspaces {
            Ok(workspaces) => {
                let (agent, commands) = (&workspaces[0], &workspaces[workspaces.len() - 1]);
                let outcome = tokio::select! {
                    outcome = self.work_and_report(agent, commands, &mut sites) => outcome,
                    never = self.renew(commands) => match never {},
                };
                if sites.last().is_some_and(is_kept) {
                    self.hold(commands).await;
                }
                announce(outcome);
            }
            Err(error) => announce(self.failure(error)),
        }
        let mut are_all_gone = !sites.iter().any(is_kept);
        for Site { pool, record, .. } in sites.iter().rev().filter(|site| !is_kept(site)) {
            if let Err(error) = self.shared.workspaces.destroy(&pool.provider, &record.id).await {
                self.notice(format!("the workspace {} could not be removed: {error:#}", record.id));
                are_all_gone = false;
            }
        }
        if are_all_gone {
            self.shared.recorder.record(Event::Destroyed { task: self.task.id.clone() });
        }
    }

    pub(crate) fn notice(&self, text: impl AsRef<str>) {
        self.shared.recorder.notice(&self.task.id, self.env.masker.text(text.as_ref()));
    }

    pub(crate) fn enter(&self, phase: Phase) {
        self.shared.recorder.record(Event::Phase { task: self.task.id.clone(), phase });
    }

    /// The first is the one whose work becomes the branch, and the last is the one on the task's provider.
    async fn plan_sites(&self) -> Result<Vec<Site>> {
        let base = match &self.earlier.base {
            Some(first) => self.continued_base(first).await?,
            None => self.merged_base().await?,
        };
        let mut record =
            self.shared.workspaces.plan(&self.pool.name, self.task.agent_name(), Some(&self.task.id), base);
        record.provider_config = self.shared.runner.provider_configs.get(&self.pool.name).cloned();
        record.run = Some(self.shared.stored.id().into());
        record.pinned = self.shared.base_is_loose || self.task.after.len() > 1 || self.earlier.base.is_some();
        (record.branch, record.first_base) = (self.earlier.branch.clone(), self.earlier.base.clone());
        let host = self.shared.runner.host_pool().filter(|_| self.task.agent_on == AgentOn::Host);
        let host = host.map(|pool| (pool, self.plan_host(&pool.name, &mut record)));
        let site = |(pool, record): (&Pool, _)| Site { pool: pool.clone(), record, is_unsaved: false };
        Ok(host.into_iter().chain([(&self.pool, record)]).map(site).collect())
    }

    /// The task's own work so far, with what the user has added to its branch since.
    async fn continued_base(&self, first: &ObjectId) -> Result<ObjectId> {
        let (repo, TaskState { branch, commit, workspace, .. }) = (&self.shared.runner.repo, &self.earlier);
        if let Some(kept) =
            workspace.as_ref().filter(|id| self.shared.workspaces.get(id).is_ok_and(|record| record.is_some()))
        {
            self.notice(format!(
                "it goes on from its saved work, and not in the workspace {kept}, which is still there"
            ));
        }
        let Some((branch, commit)) = branch.as_ref().zip(commit.as_ref()) else { return Ok(first.clone()) };
        match repo.resolve(&format!("refs/heads/{branch}")).await {
            Ok(tip) if repo.is_ancestor(commit, &tip).await? => Ok(tip),
            _ => repo.resolve(commit.as_str()).await,
        }
    }

    /// The work of all the tasks in `after`, as one commit.
    async fn merged_base(&self) -> Result<ObjectId> {
        let mut base = self.shared.base.clone();
        for (index, name) in self.task.after.iter().enumerate() {
            let earlier = self.shared.recorder.task(name);
            if let Some(secret) = earlier.committed_secrets.first() {
                return Err(Error::other(format!(
                    "`{name}` committed the included file {secret}, so its work is not passed on"
                )));
            }
            let Some(commit) = earlier.commit.or(earlier.base) else { continue };
            let message = format!("Merge the work of {name} for {}", self.task.id);
            base = self.shared.runner.repo.merge(&base, &commit, &message).await.map_err(|error| {
                let others = self.task.after[..index].join("`, `");
                Error::new(error.kind(), format!("cannot merge the work of `{name}` with that of `{others}`"))
                    .with_source(error)
            })?;
        }
        Ok(base)
    }

    async fn create_all(&self, sites: &[Site]) -> Result<Vec<AnyWorkspace>> {
        let WorkspaceRecord { id, base, .. } = sites[0].record.clone();
        self.shared.recorder.intend(Event::TaskStarted { task: self.task.id.clone(), workspace: id, base }).await?;
        // Each is seen through, so that a failure of one leaves the other removable.
        futures::future::join_all(sites.iter().map(|site| self.create(site))).await.into_iter().collect()
    }

    async fn create(&self, Site { pool, record, .. }: &Site) -> Result<AnyWorkspace> {
        let (shared, task) = (self.shared.clone(), self.task.id.clone());
        let resources = if record.pairing.is_some() { Resources::default() } else { self.task.resources.clone() };
        let spec = shared.workspaces.spec(record).resources(resources).cancel_with(self.cancel.clone());
        let spec = self.task.lifetime().into_iter().fold(spec, Spec::lifetime).on_progress(move |news| match news {
            Progress::Warning(text) => shared.recorder.notice(&task, text),
            Progress::Step(text) => {
                _ = shared.recorder.mention(text.len(), Event::Progress { task: task.clone(), text })
            }
            _ => {}
        });
        self.shared.workspaces.create(&pool.provider, record, &spec).await
    }

    async fn work_and_report(&self, agent: &AnyWorkspace, commands: &AnyWorkspace, sites: &mut [Site]) -> Outcome {
        let review = self.provide_review(agent, &sites[0].record.base);
        let (path, fork) = match self.cancel.unless(async { tokio::try_join!(reports::set_up(agent), review) }).await {
            Ok(both) => both,
            Err(error) => return self.failure(&error),
        };
        let places = Places { agent, commands, path: self.env.get("PATH").unwrap_or(&path), fork: fork.as_ref() };
        self.with_reports(agent, self.work(places, sites)).await
    }

    async fn work(&self, places: Places<'_>, sites: &mut [Site]) -> Outcome {
        match self.set_up(places).await {
            Ok(None) => {}
            Ok(Some(outcome)) => {
                return Outcome {
                    status: outcome.status,
                    error: outcome.error,
                    error_kind: outcome.error_kind,
                    ..Outcome::default()
                };
            }
            Err(error) => return self.failure(&error),
        }
        let mut outcome = match (&self.task.work, self.shared.runner.agent_of(&self.task)) {
            (Work::Prompt { prompt, .. }, Some(agent)) => self.converse(places, agent, prompt).await,
            (Work::Prompt { agent, .. }, None) => {
                return self.failure(&Error::invalid(format!("there is no agent `{agent}`")));
            }
            (Work::Shell(line), _) => {
                let outcome = self.command(places.agent, Phase::Run, self.for_work(places, Command::shell(line))).await;
                Outcome { result: None, ..outcome }
            }
        };
        self.enter(Phase::Save);
        let mut from_remote = Saved::default();
        if let [host, remote] = sites
            && let Err(error) = self.gather(places, &host.record, &mut from_remote).await
        {
            outcome = remote.unsaved(outcome, &error);
        }
        if let Err(error) = self.save(places.agent, &mut sites[0].record, from_remote).await {
            return sites[0].unsaved(outcome, &error);
        }
        if let Err(error) = self.keep_conversation(places, outcome.session.as_deref()).await {
            self.notice(format!("the agent's conversation was not kept: {error:#}"));
        }
        if let Some(line) = self.task.verify.as_ref().filter(|_| outcome.succeeded()) {
            let verified = self.command(places.commands, Phase::Verify, self.for_commands(places, line)).await;
            (outcome.status, outcome.error, outcome.error_kind) =
                (verified.status, verified.error, verified.error_kind);
        }
        outcome
    }

    async fn command(&self, workspace: &AnyWorkspace, phase: Phase, command: Command) -> Outcome {
        let ended = self.step(workspace, Step::plain(phase, command)).await;
        ended.map_or_else(|error| self.failure(&error), |ended| ended.outcome)
    }

    /// Does all that comes before the work. Returns the outcome of a step that did not succeed.
    async fn set_up(&self, places: Places<'_>) -> Result<Option<Outcome>> {
        self.cancel.unless(self.provide_inputs(places.agent)).await?;
        if places.are_two() {
            self.cancel.unless(self.provide_inputs(places.commands)).await?;
            self.write_helper(places.agent).await?;
        }
        if let Some(line) = &self.task.prepare {
            let prepared = self.command(places.commands, Phase::Prepare, self.for_commands(places, line)).await;
            if !prepared.succeeded() {
                return Ok(Some(prepared));
            }
            places.commands.fetch_diff_with(&self.diff_options().without_patch().set_aside()).await?;
        }
        let agent = self.shared.runner.agent_of(&self.task).filter(|_| self.task.install && self.is_isolated(places));
        let Some(installer) = agent.and_then(|agent| agent.installer()) else { return Ok(None) };
        let installer = self.for_work(places, installer);
        Ok(Some(self.command(places.agent, Phase::Install, installer).await).filter(|outcome| !outcome.succeeded()))
    }

    /// Adds the task's variables and its timeout.
    fn equip(&self, workspace: &AnyWorkspace, command: Command) -> Command {
        let command = match self.task.collect.is_empty() {
            true => self.env.add_own(command).env_remove("SANDFAN_INPUTS"),
            false => self.env.add_own(command).env("SANDFAN_INPUTS", inputs::folder(workspace)),
        };
        self.task.timeout.into_iter().fold(command, Command::timeout)
    }

    /// Equips a command for the agent's workspace, which has our programs and the change under review.
    pub(crate) fn for_work(&self, places: Places<'_>, command: Command) -> Command {
        let workspace = places.agent;
        let path = [reports::prefix(workspace).join("bin").as_os_str(), places.path].join(OsStr::new(":"));
        let command =
            self.equip(workspace, command).env("PATH", path).env("SANDFAN_PREFIX", reports::prefix(workspace));
        let command = match &self.shared.against {
            Some(against) => command
                .env("SANDFAN_AGAINST", against.as_str())
                .env("SANDFAN_PATCH", inputs::patch_under_review(workspace)),
            None => command,
        };
        if places.are_two() { command.env("SANDFAN_REMOTE", helper(workspace)) } else { command }
    }

    /// The command for `prepare` or `verify`.
    fn for_commands(&self, places: Places<'_>, line: &str) -> Command {
        match places.are_two() {
            true => self.equip(places.commands, Command::shell(line)),
            false => self.for_work(places, Command::shell(line)),
        }
    }

    fn diff_options(&self) -> DiffOptions {
        DiffOptions::default().max_file_size(self.task.max_file_size).artifacts(&self.task.artifacts)
    }

    /// Brings the remote workspace's changes to the agent's, and its artifacts to the host.
    async fn gather(&self, places: Places<'_>, host: &WorkspaceRecord, saved: &mut Saved) -> Result<()> {
        // `verify` may need a server that `prepare` started, which cannot be told from the agent's.
        if self.task.prepare.is_none() || self.task.verify.is_none() {
            places.commands.jobs().kill_all().await?;
        }
        saved.notices.extend(self.shared.workspaces.sync(host, places.agent, places.commands).await?);
        let options = self.diff_options().without_patch();
        let (mut diff, here) =
            tokio::try_join!(places.commands.fetch_diff_with(&options), places.agent.fetch_diff_with(&options))?;
        for left in diff.left_behind.iter_mut().filter(|left| here.left_behind.iter().any(|own| own.path == left.path))
        {
            saved.notices.push(format!("both sides have {0}, so the remote one is {0}.remote", left.path.display()));
            left.path.as_mut_os_string().push(".remote");
        }
        crate::save::rescue(places.commands, &diff, &self.shared.stored.artifacts(&self.task.id), saved).await
    }

    async fn save(&self, workspace: &AnyWorkspace, record: &mut WorkspaceRecord, from_remote: Saved) -> Result<()> {
        let (Work::Prompt { prompt: text, .. } | Work::Shell(text)) = &self.task.work;
        let text = self.earlier.messages.last().filter(|_| self.earlier.base.is_some()).unwrap_or(text);
        let subject = one_line(self.env.masker.text(text.trim().lines().next().unwrap_or_default()), 72);
        let message = format!("{subject}\n\nSandfan-Task: {}/{}", self.shared.stored.id(), self.task.id);
        let options = self.diff_options().message(message);
        let artifacts = self.shared.stored.artifacts(&self.task.id);
        let announce = |mut saved: Saved| {
            saved.artifacts = BTreeSet::from_iter(saved.artifacts.iter().chain(&from_remote.artifacts))
                .into_iter()
                .cloned()
                .collect();
            if saved.artifacts.is_empty() && !self.task.artifacts.is_empty() {
                self.notice(format!(
                    "no file of `{}` matches its `artifacts`, {:?}",
                    self.task.id, self.task.artifacts
                ));
            }
            saved.notices.drain(..).chain(from_remote.notices.clone()).for_each(|text| self.notice(text));
            self.shared.recorder.record(Event::Saved { task: self.task.id.clone(), saved });
        };
        let workspaces = &self.shared.workspaces;
        match workspaces.save_into(workspace, record, options.clone(), &artifacts, announce).await {
            // What still runs there may be the cause, as when it has used up the processes or the memory.
            Err(error) if error.kind() == ErrorKind::Other && workspace.jobs().kill_all().await.is_ok() => {
                workspaces.save_into(workspace, record, options, &artifacts, announce).await
            }
            result => result,
        }
    }
}
