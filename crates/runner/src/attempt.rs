//! One task's life: create, prepare, run, save, verify, destroy.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::sync::Arc;

use sandfan_agents::Request;
use sandfan_core::text::one_line;
use sandfan_core::{
    AnyWorkspace, Cancel, Capability, Command, DiffOptions, Error, ErrorKind, ObjectId, Progress, Provider, Resources,
    Result, Spec, Workspace,
};

use crate::mask::{Masker, looks_secret};
use crate::pairing::helper;
use crate::plan::Work;
use crate::runner::Pool;
use crate::schedule::{Ending, Shared};
use crate::{AgentOn, Event, Outcome, Phase, Saved, Task, TaskStatus, WorkspaceRecord};

pub(crate) struct Attempt {
    pub(crate) shared: Arc<Shared>,
    pub(crate) task: Task,
    pool: Pool,
    env: Vec<(String, OsString)>,
    pub(crate) masker: Masker,
    /// Raised when the workspace is about to expire.
    pub(crate) expiring: Cancel,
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
struct Places<'a> {
    agent: &'a AnyWorkspace,
    commands: &'a AnyWorkspace,
}

impl Places<'_> {
    fn are_two(&self) -> bool {
        self.agent.id() != self.commands.id()
    }
}

fn failure(error: &Error) -> Outcome {
    match error.kind() {
        ErrorKind::Cancelled => Outcome::new(TaskStatus::Cancelled, "the run was cancelled"),
        kind => Outcome { error_kind: Some(kind), ..Outcome::new(TaskStatus::Failed, format!("{error:#}")) },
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
    pub(crate) fn new(shared: Arc<Shared>, task: Task, pool: Pool) -> Self {
        let from_host = |name: &str| Some((name.to_owned(), std::env::var_os(name)?));
        let for_agent = shared.runner.agent_of(&task).map_or(&[][..], |agent| agent.variables());
        let passed = for_agent.iter().copied().chain(task.pass_env.iter().map(String::as_str)).filter_map(from_host);
        let own = [("SANDFAN_RUN", shared.stored.id()), ("SANDFAN_TASK", &task.id)];
        let set = task.env.iter().map(|(name, value)| (name.as_str(), value.as_str())).chain(own);
        let env: Vec<_> = passed.chain(set.map(|(name, value)| (name.to_owned(), value.into()))).collect();
        let secrets = env.iter().filter(|(name, _)| looks_secret(name) || task.pass_env.contains(name));
        let masker = Masker::new(secrets.map(|(_, value)| value.as_encoded_bytes().to_vec()));
        Self { shared, task, pool, env, masker, expiring: Cancel::new() }
    }

    /// The names of the variables that the task itself sets or passes on, without its agent's.
    pub(crate) fn own_variables(&self) -> impl Iterator<Item = &str> {
        self.task.pass_env.iter().chain(self.task.env.keys()).map(String::as_str).chain(["SANDFAN_RUN", "SANDFAN_TASK"])
    }

    pub(crate) async fn run(self, ending: Ending) {
        let announce = |mut outcome: Outcome| {
            outcome.error = outcome.error.map(|error| self.masker.text(&error));
            ending.announce(outcome);
        };
        let mut sites = match self.plan_sites().await {
            Ok(sites) => sites,
            Err(error) => return announce(failure(&error)),
        };
        let workspaces = self.create_all(&sites).await;
        let is_kept = |site: &Site| workspaces.is_ok() && (site.is_unsaved || self.shared.runner.keep);
        match &workspaces {
            Ok(workspaces) => {
                let places = Places { agent: &workspaces[0], commands: &workspaces[workspaces.len() - 1] };
                let outcome = tokio::select! {
                    outcome = self.work(places, &mut sites) => outcome,
                    never = self.renew(places.commands) => match never {},
                };
                if sites.last().is_some_and(is_kept) {
                    self.hold(places.commands).await;
                }
                announce(outcome);
            }
            Err(error) => announce(failure(error)),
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
        self.shared.recorder.notice(&self.task.id, self.masker.text(text.as_ref()));
    }

    pub(crate) fn enter(&self, phase: Phase) {
        self.shared.recorder.record(Event::Phase { task: self.task.id.clone(), phase });
    }

    /// The first is the one whose work becomes the branch, and the last is the one on the task's provider.
    async fn plan_sites(&self) -> Result<Vec<Site>> {
        let base = self.merged_base().await?;
        let mut record =
            self.shared.workspaces.plan(&self.pool.name, self.task.agent_name(), Some(&self.task.id), base);
        record.provider_config = self.shared.runner.provider_configs.get(&self.pool.name).cloned();
        record.run = Some(self.shared.stored.id().into());
        record.pinned = self.shared.base_is_loose || self.task.after.len() > 1;
        let host = self.shared.runner.host_pool().filter(|_| self.task.agent_on == AgentOn::Host);
        let host = host.map(|pool| (pool, self.plan_host(&pool.name, &mut record)));
        let site = |(pool, record): (&Pool, _)| Site { pool: pool.clone(), record, is_unsaved: false };
        Ok(host.into_iter().chain([(&self.pool, record)]).map(site).collect())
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
        let spec = shared.workspaces.spec(record).resources(resources).cancel_with(shared.cancel.clone());
        let spec = self.task.lifetime().into_iter().fold(spec, Spec::lifetime).on_progress(move |news| match news {
            Progress::Warning(text) => shared.recorder.notice(&task, text),
            Progress::Step(text) => {
                _ = shared.recorder.mention(text.len(), Event::Progress { task: task.clone(), text })
            }
            _ => {}
        });
        self.shared.workspaces.create(&pool.provider, record, &spec).await
    }

    async fn work(&self, places: Places<'_>, sites: &mut [Site]) -> Outcome {
        let command = match self.set_up(places, &sites[0].pool).await {
            Ok(Ok(command)) => command,
            Ok(Err(outcome)) => return outcome,
            Err(error) => return failure(&error),
        };
        let (mut outcome, session) = match self.step(places.agent, Phase::Run, command).await {
            Ok(ended) => ended,
            Err(error) if error.kind() == ErrorKind::ProgramNotFound => {
                let message = format!("{}: install it where `{}` runs tasks", error.message(), sites[0].pool.name);
                return failure(&Error::new(error.kind(), message));
            }
            Err(error) => (failure(&error), None),
        };
        self.enter(Phase::Save);
        let mut from_remote = Saved::default();
        if let [host, remote] = sites
            && let Err(error) = self.gather(places, &host.record, &mut from_remote).await
        {
            outcome = remote.unsaved(outcome, &error);
        }
        if let Err(error) = self.save(places.agent, &mut sites[0].record, session, from_remote).await {
            return sites[0].unsaved(outcome, &error);
        }
        if let Some(line) = self.task.verify.as_ref().filter(|_| outcome.succeeded()) {
            let verified = self.step(places.commands, Phase::Verify, self.for_commands(places, line)).await;
            let verified = verified.map_or_else(|error| failure(&error), |(outcome, _)| outcome);
            (outcome.status, outcome.error, outcome.error_kind) =
                (verified.status, verified.error, verified.error_kind);
        }
        outcome
    }

    /// Does all that comes before the work, and returns its command, or the outcome of a failed `prepare`.
    async fn set_up(&self, places: Places<'_>, agents_pool: &Pool) -> Result<Result<Command, Outcome>> {
        let workspace = places.agent;
        self.shared.cancel.unless(self.provide_inputs(workspace)).await?;
        if places.are_two() {
            self.shared.cancel.unless(self.provide_inputs(places.commands)).await?;
            self.write_helper(workspace).await?;
        }
        if let Some(line) = &self.task.prepare {
            let (prepared, _) = self.step(places.commands, Phase::Prepare, self.for_commands(places, line)).await?;
            if !prepared.succeeded() {
                return Ok(Err(Outcome { exit_code: None, ..prepared }));
            }
            places.commands.fetch_diff_with(&self.diff_options().without_patch().set_aside()).await?;
        }
        let command = match (&self.task.work, self.shared.runner.agent_of(&self.task)) {
            (Work::Prompt { prompt, .. }, Some(agent)) => {
                let isolated = agents_pool.provider.capabilities().has(Capability::Isolation);
                let prompt =
                    &if places.are_two() { format!("{prompt}{}", self.briefing(workspace)) } else { prompt.clone() };
                let invocation =
                    agent.invocation(&Request::new(prompt, workspace.files().scratch()).isolated(isolated))?;
                for (path, content) in invocation.files {
                    workspace.files().write(path, content).await?;
                }
                invocation.command
            }
            (Work::Prompt { agent, .. }, None) => return Err(Error::invalid(format!("there is no agent `{agent}`"))),
            (Work::Shell(line), _) => Command::shell(line),
        };
        let command = self.equip(workspace, command);
        Ok(Ok(if places.are_two() { command.env("SANDFAN_REMOTE", helper(workspace)) } else { command }))
    }

    /// The command for `prepare` or `verify`. The credentials of an agent on the host stay there.
    fn for_commands(&self, places: Places<'_>, line: &str) -> Command {
        let stays = |name: &&String| places.are_two() && self.own_variables().all(|own| own != *name);
        let staying = self.env.iter().map(|(name, _)| name).filter(stays);
        staying.fold(self.equip(places.commands, Command::shell(line)), Command::env_remove)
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

    /// Adds the task's variables and its timeout.
    pub(crate) fn equip(&self, workspace: &AnyWorkspace, command: Command) -> Command {
        let command = self.env.iter().fold(command, |command, (name, value)| command.env(name, value));
        let command = match self.task.collect.is_empty() {
            true => command.env_remove("SANDFAN_INPUTS"),
            false => command.env("SANDFAN_INPUTS", crate::inputs::folder(workspace)),
        };
        self.task.timeout.into_iter().fold(command, Command::timeout)
    }

    async fn save(
        &self,
        workspace: &AnyWorkspace,
        record: &mut WorkspaceRecord,
        session: Option<String>,
        from_remote: Saved,
    ) -> Result<()> {
        let (Work::Prompt { prompt: text, .. } | Work::Shell(text)) = &self.task.work;
        let subject = one_line(self.masker.text(text.trim().lines().next().unwrap_or_default()), 72);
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
                workspaces.save_into(workspace, record, options, &artifacts, announce).await?;
            }
            result => result?,
        }
        if let Err(error) = self.keep_conversation(workspace, session).await {
            self.notice(format!("the agent's conversation was not kept: {error:#}"));
        }
        Ok(())
    }

    async fn keep_conversation(&self, workspace: &AnyWorkspace, session: Option<String>) -> Result<()> {
        let agent = self.shared.runner.agent_of(&self.task);
        let Some(print) = agent.zip(session).and_then(|(agent, session)| agent.conversation(&session)) else {
            return Ok(());
        };
        let output = workspace.exec(&self.equip(workspace, print).output_limit(256 * 1024 * 1024)).await?;
        if output.status.success() && !output.truncated() {
            let path = self.shared.stored.attempt(&self.task.id).join("conversation.jsonl");
            crate::save::store(&path, &self.masker.text(&output.stdout_text()).into()).await?;
        }
        Ok(())
    }
}
