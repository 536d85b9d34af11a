//! An attempt's open workspace, with what goes on beside its jobs for as long as it is open.

use std::ffi::OsString;
use std::sync::Arc;

use parking_lot::Mutex;
use sandfan_core::{Cancel, Command, Error, ErrorKind, Workspace};
use sandfan_process::reports::with_tools;
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::context::TaskContext;
use crate::host::{Host, Opened};
use crate::steps::lifetime;
use crate::steps::reports::{Position, Reports};
use crate::store::event::{Outcome, TaskStatus};
use crate::transitions::Input;

pub(super) struct Session {
    pub(super) host: Arc<dyn Host>,
    pub(super) task: Arc<TaskContext>,
    pub(super) opened: Opened,
    reports_read: Mutex<Position>,
    /// Raised when the workspace is about to expire.
    pub(super) expiring: Cancel,
    /// When the work was last fetched, or else when the workspace was opened.
    pub(super) last_save: Mutex<Instant>,
    /// Whether the latest job may have run before this session.
    pub(super) has_inherited_job: bool,
    /// Whether the work had been saved before this session.
    pub(super) was_collected: bool,
    /// Renews the workspace, until this is dropped.
    _background: JoinSet<()>,
}

impl Session {
    /// Creating one id twice gives one workspace. But once a job may have run, a new one would run it again.
    pub(super) async fn open(host: Arc<dyn Host>, task: Arc<TaskContext>) -> Result<Self, Box<Input>> {
        let attempt = task.attempt();
        let has_record = attempt.workspace.as_ref().is_some_and(|id| host.has_record(id).unwrap_or(true));
        let opened = match attempt.has_job() {
            false => host.create(&task).await,
            true if has_record => host.reopen(&task).await,
            true => {
                let removed = Error::other("its workspace was removed while it had no runner");
                return Err(Input::Vanished(task.failure(&removed)).into());
            }
        };
        let mut opened = opened.map_err(|error| Input::NotOpened(task.failure(&error)))?;

        let mut background = JoinSet::new();
        let expiring = Cancel::new();
        background.spawn(lifetime::renew(task.clone(), opened.for_commands().clone(), has_record, expiring.clone()));
        if attempt.has_job() {
            // Work that is there must be saved, also in a run that is being cancelled.
            let equipped = host.equip(&task, &mut opened).await;
            equipped.map_err(|error| Input::NotSaved(not_saved(Outcome::default(), &error)))?;
        } else {
            let equipped = task.cancel.unless(host.equip(&task, &mut opened)).await;
            equipped.map_err(|error| Input::Ended(task.failure(&error)))?;
        }
        Ok(Self {
            reports_read: Position::start(&task.state()),
            host,
            task,
            opened,
            expiring,
            last_save: Mutex::new(Instant::now()),
            has_inherited_job: attempt.has_job(),
            was_collected: attempt.is_collected(),
            _background: background,
        })
    }

    /// Ends what goes on in the background.
    pub(super) fn close(self) -> Opened {
        self.opened
    }

    pub(super) fn reports(&self) -> Reports<'_> {
        let Self { task, opened: Opened { workspace, .. }, reports_read: position, .. } = self;
        Reports { workspace, task: &task.spec().id, recorder: &task.run.recorder, secrets: task.secrets(), position }
    }

    /// Equips a command for the workspace in which the work is done.
    pub(super) fn for_work(&self, command: Command) -> Command {
        let path = self.task.env.get("PATH").unwrap_or(&self.opened.path);
        with_tools(self.opened.workspace.files(), path, self.equip(command, &self.opened.variables))
    }

    /// Equips a command for the workspace in which `prepare` and `verify` run.
    pub(super) fn for_commands(&self, command: Command) -> Command {
        match self.opened.remote {
            Some(_) => self.equip(command, &self.opened.remote_variables),
            None => self.for_work(command),
        }
    }

    /// Adds the task's folder, its variables and its timeout.
    fn equip(&self, command: Command, variables: &[(&str, OsString)]) -> Command {
        let spec = self.task.spec();
        // The runner may itself be a task's command, whose inputs are not this task's.
        let mut command = command.cwd(&spec.folders.dir).env_remove("SANDFAN_INPUTS");
        for (name, value) in variables {
            command = command.env(*name, value);
        }
        if let Some(limit) = spec.timeout {
            command = command.timeout(limit);
        }
        self.task.env.add_own(command)
    }

    /// Says where to install an agent's program that is missing.
    pub(super) fn failure_to_start(&self, error: &Error) -> Outcome {
        let place = match self.task.provider() {
            _ if error.kind() != ErrorKind::ProgramNotFound => return self.task.failure(error),
            Ok(named) if self.opened.remote.is_none() => format!("where `{}` runs tasks", named.name),
            _ => "on this machine".into(),
        };
        self.task.failure(&Error::new(error.kind(), format!("{}: install it {place}", error.message())))
    }
}

/// The outcome of work that ended like `outcome`, and that `error` kept from being saved.
pub(super) fn not_saved(mut outcome: Outcome, error: &Error) -> Outcome {
    if outcome.error_kind != Some(error.kind()) {
        outcome.explain(&format!("the work was not saved: {error:#}"));
    }
    Outcome { status: TaskStatus::Failed, error_kind: Some(error.kind()), hint: error.hint().cloned(), ..outcome }
}
