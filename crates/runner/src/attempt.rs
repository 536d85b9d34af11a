//! One task's life: create, prepare, run, save, verify, destroy.

use std::ffi::OsString;
use std::sync::Arc;

use sandfan_agents::Request;
use sandfan_core::text::one_line;
use sandfan_core::{
    AnyWorkspace, Capability, Command, DiffOptions, Error, ErrorKind, ObjectId, Progress, Provider, Result, Spec,
    Workspace,
};

use crate::mask::{Masker, looks_secret};
use crate::plan::Work;
use crate::runner::Pool;
use crate::schedule::{Ending, Shared};
use crate::{Event, Outcome, Phase, Saved, Task, TaskStatus, WorkspaceRecord};

pub(crate) struct Attempt {
    pub(crate) shared: Arc<Shared>,
    pub(crate) task: Task,
    pool: Pool,
    env: Vec<(String, OsString)>,
    pub(crate) masker: Masker,
}

fn failure(error: &Error) -> Outcome {
    match error.kind() {
        ErrorKind::Cancelled => Outcome::new(TaskStatus::Cancelled, "the run was cancelled"),
        kind => Outcome { error_kind: Some(kind), ..Outcome::new(TaskStatus::Failed, format!("{error:#}")) },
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
        Self { shared, task, pool, env, masker }
    }

    pub(crate) async fn run(self, ending: Ending) {
        let announce = |mut outcome: Outcome| {
            outcome.error = outcome.error.map(|error| self.masker.text(&error));
            ending.announce(outcome);
        };
        let mut record = match self.plan_workspace().await {
            Ok(record) => record,
            Err(error) => return announce(failure(&error)),
        };
        let keep = match self.create(&record).await {
            Ok(workspace) => {
                let (outcome, unsaved) = tokio::select! {
                    ended = self.work(&workspace, &mut record) => ended,
                    never = self.renew(&workspace) => match never {},
                };
                let keep = unsaved || self.shared.runner.keep;
                if keep {
                    self.hold(&workspace).await;
                }
                announce(outcome);
                keep
            }
            Err(error) => {
                announce(failure(&error));
                false
            }
        };
        if !keep {
            match self.shared.workspaces.destroy(&self.pool.provider, &record.id).await {
                Ok(()) => self.shared.recorder.record(Event::Destroyed { task: self.task.id.clone() }),
                Err(error) => self.notice(format!("the workspace {} could not be removed: {error:#}", record.id)),
            }
        }
    }

    pub(crate) fn notice(&self, text: impl AsRef<str>) {
        self.shared.recorder.notice(&self.task.id, self.masker.text(text.as_ref()));
    }

    pub(crate) fn enter(&self, phase: Phase) {
        self.shared.recorder.record(Event::Phase { task: self.task.id.clone(), phase });
    }

    async fn plan_workspace(&self) -> Result<WorkspaceRecord> {
        let base = self.merged_base().await?;
        let mut record =
            self.shared.workspaces.plan(&self.pool.name, self.task.agent_name(), Some(&self.task.id), base);
        record.provider_config = self.shared.runner.provider_configs.get(&self.pool.name).cloned();
        record.run = Some(self.shared.stored.id().into());
        record.pinned = self.shared.base_is_loose || self.task.after.len() > 1;
        Ok(record)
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

    async fn create(&self, record: &WorkspaceRecord) -> Result<AnyWorkspace> {
        let (shared, task) = (self.shared.clone(), self.task.id.clone());
        let started =
            Event::TaskStarted { task: task.clone(), workspace: record.id.clone(), base: record.base.clone() };
        shared.recorder.intend(started).await?;
        let spec =
            shared.workspaces.spec(record).resources(self.task.resources.clone()).cancel_with(shared.cancel.clone());
        let spec = self.task.lifetime().into_iter().fold(spec, Spec::lifetime).on_progress(move |news| match news {
            Progress::Warning(text) => shared.recorder.notice(&task, text),
            Progress::Step(text) => {
                _ = shared.recorder.mention(text.len(), Event::Progress { task: task.clone(), text })
            }
            _ => {}
        });
        self.shared.workspaces.create(&self.pool.provider, record, &spec).await
    }

    /// Returns the outcome, and whether the workspace holds work that is not on the host.
    async fn work(&self, workspace: &AnyWorkspace, record: &mut WorkspaceRecord) -> (Outcome, bool) {
        let command = match self.set_up(workspace).await {
            Ok(Ok(command)) => command,
            Ok(Err(outcome)) => return (outcome, false),
            Err(error) => return (failure(&error), false),
        };
        let (mut outcome, session) = match self.step(workspace, Phase::Run, command).await {
            Ok(ended) => ended,
            Err(error) if error.kind() == ErrorKind::ProgramNotFound => {
                let message = format!("{}: install it where `{}` runs tasks", error.message(), self.pool.name);
                return (failure(&Error::new(error.kind(), message)), false);
            }
            Err(error) => (failure(&error), None),
        };
        if let Err(error) = self.save(workspace, record, session).await {
            let is_there = error.kind() != ErrorKind::WorkspaceLost;
            let id = &record.id;
            let way_out = format!(
                "; the workspace is kept: `sandfan ws exec {id} -- ...` reaches it, and `sandfan ws destroy {id}` saves again"
            );
            let unsaved = format!("the work was not saved: {error:#}{}", if is_there { &way_out } else { "" });
            let error_kind = Some(error.kind());
            let error = Some(match outcome.error {
                Some(first) if !is_there && outcome.error_kind == error_kind => format!("{first}; its work is lost"),
                Some(first) => format!("{first}; {unsaved}"),
                None => unsaved,
            });
            return (Outcome { status: TaskStatus::Failed, error, error_kind, ..outcome }, is_there);
        }
        if let Some(line) = self.task.verify.as_ref().filter(|_| outcome.succeeded()) {
            let verified = self.step(workspace, Phase::Verify, self.equip(workspace, Command::shell(line))).await;
            let verified = verified.map_or_else(|error| failure(&error), |(outcome, _)| outcome);
            (outcome.status, outcome.error, outcome.error_kind) =
                (verified.status, verified.error, verified.error_kind);
        }
        (outcome, false)
    }

    /// Does all that comes before the work, and returns its command, or the outcome of a failed `prepare`.
    async fn set_up(&self, workspace: &AnyWorkspace) -> Result<Result<Command, Outcome>> {
        self.shared.cancel.unless(self.provide_inputs(workspace)).await?;
        if let Some(line) = &self.task.prepare {
            let (prepared, _) =
                self.step(workspace, Phase::Prepare, self.equip(workspace, Command::shell(line))).await?;
            if !prepared.succeeded() {
                return Ok(Err(Outcome { exit_code: None, ..prepared }));
            }
            let options = DiffOptions::default().without_patch().max_file_size(self.task.max_file_size);
            workspace.fetch_diff_with(&options.set_aside()).await?;
        }
        let command = match (&self.task.work, self.shared.runner.agent_of(&self.task)) {
            (Work::Prompt { prompt, .. }, Some(agent)) => {
                let isolated = self.pool.provider.capabilities().has(Capability::Isolation);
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
        Ok(Ok(self.equip(workspace, command)))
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
    ) -> Result<()> {
        self.enter(Phase::Save);
        let (Work::Prompt { prompt: text, .. } | Work::Shell(text)) = &self.task.work;
        let subject = one_line(self.masker.text(text.trim().lines().next().unwrap_or_default()), 72);
        let message = format!("{subject}\n\nSandfan-Task: {}/{}", self.shared.stored.id(), self.task.id);
        let options = DiffOptions::default().message(message).max_file_size(self.task.max_file_size);
        let artifacts = self.shared.stored.artifacts(&self.task.id);
        let announce = |mut saved: Saved| {
            saved.notices.drain(..).for_each(|text| self.notice(text));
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
