//! Brings a task's work to the host: at intervals while it runs, and at its end.

use std::collections::BTreeSet;
use std::pin::pin;

use sandfan_core::{AnyWorkspace, Cancel, Capability, DiffOptions, ErrorKind, Provider, Result, Unfinished, Workspace};

use crate::attempt::sites::Site;
use crate::attempt::{Attempt, Places};
use crate::plan::subject;
use crate::store::progress::Mark;
use crate::workspaces::of_run::Opened;
use crate::workspaces::save::SaveRules;
use crate::{Event, Outcome, Phase, Saved, Task, TaskStatus, WorkspaceRecord};

impl Task {
    /// `verify` may need a server that `prepare` started, which cannot be told from the processes of an agent that is no job.
    pub(crate) fn may_verify_with_a_server(&self) -> bool {
        self.prepare.is_some() && self.verify.is_some()
    }

    pub(crate) fn diff_options(&self) -> DiffOptions {
        DiffOptions::default().max_file_size(self.max_file_size).artifacts(&self.artifacts)
    }
}

impl Attempt {
    fn save_options(&self) -> DiffOptions {
        let subject = match self.earlier.messages.last().filter(|_| self.earlier.is_follow_up) {
            Some(message) => subject(message),
            None => self.shared.runner.public_subject(&self.task),
        };
        let message = format!("{subject}\n\nSandfan-Task: {}/{}", self.shared.stored.id(), self.task.id);
        self.task.diff_options().message(message)
    }

    pub(crate) fn save_rules(&self) -> SaveRules {
        let (options, artifacts) =
            (self.save_options().keep_ignored(), Some(self.shared.stored.artifacts(&self.earlier)));
        SaveRules { options, artifacts, secrets: self.shared.runner.secrets.clone(), adds_to_branch: true }
    }

    /// Runs `work`, and meanwhile keeps what it has done so far, unless that is in a folder on this machine.
    pub(crate) async fn saving<T>(
        &self,
        workspace: &AnyWorkspace,
        site: &mut Site,
        work: impl Future<Output = T>,
    ) -> T {
        let (done, mut work) = (Cancel::new(), pin!(work));
        if site.pool.provider.is_local() && !site.pool.isolates() {
            return work.await;
        }
        let fetch = async || {
            tokio::time::sleep(self.task.resilience.save_every).await;
            workspace.fetch_diff_with(&self.save_options().without_patch()).await
        };
        let keep = async {
            while !done.is_cancelled() {
                let saved = async {
                    let diff = done.unless(fetch()).await?;
                    Box::pin(self.shared.workspaces.save_interim(workspace, diff, &mut site.record, self.secrets()))
                        .await
                };
                saved.await.unwrap_or_else(|error| tracing::debug!(%error, "no interim save"));
            }
        };
        let work = async {
            let _then_stop = done.on_drop();
            work.as_mut().await
        };
        tokio::join!(work, keep).0
    }

    /// Returns the outcome of the work, in the light of what was saved. Fails with that of a task whose work could not be.
    pub(crate) async fn collect(
        &self,
        places: Places<'_>,
        sites: &mut [Site],
        mut outcome: Outcome,
    ) -> Result<Outcome, Box<Outcome>> {
        self.enter(Phase::Save);
        let (mut from_remote, mut failure) = (Saved::default(), None);
        if let [host, remote] = sites
            && let Err(error) = Box::pin(self.gather(places, &host.record, &mut from_remote)).await
        {
            failure = Some(remote.unsaved(outcome.clone(), &error));
        }
        let unfinished = match self.save(places.agent, &mut sites[0].record, from_remote).await {
            Ok(unfinished) => unfinished,
            Err(error) => return Err(sites[0].unsaved(failure.unwrap_or(outcome), &error).into()),
        };
        match unfinished {
            Some(Unfinished::FilesDeleted) => {
                (outcome.status, outcome.error_kind) = (TaskStatus::Failed, Some(ErrorKind::WorkspaceLost));
                outcome.error = Some(Unfinished::FilesDeleted.to_string());
            }
            Some(why) if outcome.succeeded() => {
                (outcome.status, outcome.error) = (TaskStatus::Failed, Some(why.to_string()))
            }
            _ => {}
        }
        if let Err(error) = self.keep_conversation(places, outcome.session.as_deref()).await {
            self.notice(format!("the agent's conversation was not kept: {error:#}"));
        }
        failure.map_or(Ok(()), |failure| Err(Box::new(failure)))?;
        let (task, given) = (self.task.id.clone(), self.desk.given());
        self.shared.recorder.mark(Mark::Collected { task, outcome: self.masked(outcome.clone()), given });
        Ok(outcome)
    }

    /// In a workspace that is kept, only what is done to it from now on is more work.
    pub(crate) async fn set_aside_what_is_no_work(&self, workspace: &AnyWorkspace, record: &WorkspaceRecord) {
        let saved = record.last_save.as_ref().map_or(&record.base, |last| &last.returned);
        if let Err(error) = workspace.set_aside(&self.task.diff_options(), Some(saved)).await {
            self.notice(format!("what `verify` wrote in the kept workspace will count as work: {error:#}"));
        }
    }

    /// Saves a workspace whose commands no longer run. It may have lost only its files, or be out of sight.
    pub(crate) async fn save_what_is_left(&self, site: &mut Site) -> Result<Option<Saved>> {
        let (workspaces, provider) = (&self.shared.workspaces, &site.pool.provider);
        if provider.capabilities().has(Capability::Persistent)
            && self.shared.recorder.task(&self.task.id).progress.has_work()
            && let Opened::Ready(workspace) = workspaces.open_stopped(provider, &site.record).await?
        {
            match workspaces.save_by(&workspace, &mut site.record, &self.save_rules()).await {
                Err(error) if error.kind().is_gone() => {}
                saved => return saved.map(Some),
            }
        }
        workspaces.salvage(&mut site.record).await
    }

    /// Saves what was last fetched from a workspace that has gone, and says in the outcome how much that is.
    pub(crate) async fn salvage(&self, site: &mut Site, outcome: &mut Outcome) {
        if self.shared.recorder.task(&self.task.id).progress.collected.is_some() {
            return;
        }
        let fate = match self.save_what_is_left(site).await {
            Ok(Some(saved)) if saved.branch.is_some() => {
                let fate =
                    format!("its work up to the last save is on {}", saved.branch.as_deref().unwrap_or_default());
                self.announce_saved(saved);
                fate
            }
            Ok(_) => "its work is lost".into(),
            Err(error) => {
                site.is_unsaved = true;
                format!("what is left of its work could not be saved: {error:#}")
            }
        };
        outcome.error = outcome.error.take().map(|error| format!("{error}; {fate}"));
    }

    fn announce_saved(&self, mut saved: Saved) {
        saved.notices.drain(..).for_each(|text| self.notice(text));
        self.shared.recorder.record(Event::Saved { task: self.task.id.clone(), saved });
    }

    /// Brings the remote workspace's changes to the agent's, and its artifacts to the host.
    async fn gather(&self, places: Places<'_>, host: &WorkspaceRecord, saved: &mut Saved) -> Result<()> {
        if !self.task.may_verify_with_a_server() {
            places.commands.jobs().kill_all().await?;
        }
        saved.notices.extend(self.shared.workspaces.sync(host, places.agent, places.commands).await?);
        let options = self.task.diff_options().without_patch().keep_ignored();
        let (mut diff, here) =
            tokio::try_join!(places.commands.fetch_diff_with(&options), places.agent.fetch_diff_with(&options))?;
        for left in diff.left_behind.iter_mut().filter(|left| here.left_behind.iter().any(|own| own.path == left.path))
        {
            saved.notices.push(format!("both sides have {0}, so the remote one is {0}.remote", left.path.display()));
            left.path.as_mut_os_string().push(".remote");
        }
        self.shared.workspaces.fetch_artifacts(places.commands, &diff.left_behind, &self.save_rules(), saved).await
    }

    /// Returns why the work is not in a finished state, if it is not.
    async fn save(
        &self,
        workspace: &AnyWorkspace,
        record: &mut WorkspaceRecord,
        from_remote: Saved,
    ) -> Result<Option<Unfinished>> {
        let (rules, mut unfinished) = (self.save_rules(), None);
        let mut announce = |mut saved: Saved| {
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
            saved.notices.extend(from_remote.notices.clone());
            unfinished = saved.unfinished;
            self.announce_saved(saved);
        };
        let workspaces = &self.shared.workspaces;
        match workspaces.save_into(workspace, record, &rules, &mut announce).await {
            // What still runs there may be the cause, as when it has used up the processes or the memory.
            Err(error) if error.kind() == ErrorKind::Other && workspace.jobs().kill_all().await.is_ok() => {
                workspaces.save_into(workspace, record, &rules, &mut announce).await?;
            }
            result => result?,
        }
        Ok(unfinished)
    }
}
