//! Finds one of a project's workspaces, and destroys it without losing work.

use crate::runner::{Saved, TaskState, WorkspaceRecord};
use crate::text::one_line;
use crate::{
    AnyProvider, AnyWorkspace, Config, Error, ErrorKind, Hint, Project, Provider, Result, Workspace, WorkspaceId,
};

/// A workspace with its provider, as [`Project::workspace`] found it.
#[derive(Clone, Debug)]
pub struct FoundWorkspace {
    /// Its id.
    pub id: WorkspaceId,
    /// The name of its provider.
    pub provider_name: String,
    /// Its provider.
    pub provider: AnyProvider,
    /// This repository's record of it.
    pub record: Option<WorkspaceRecord>,
    project: Project,
    is_forced: bool,
}

impl Project {
    /// Finds a workspace by its id, its name or its task. `provider` says where it is, in place of its record.
    /// With neither, each configured provider is asked.
    pub async fn workspace(&self, name: &str, provider: Option<&str>) -> Result<FoundWorkspace> {
        let message = format!("there is no workspace `{}`", one_line(name, 70));
        let unknown = || Error::new(ErrorKind::NotFound, &message).with_hint(Hint::ListWorkspaces);
        let config = self.config()?;
        let record = self.record_named(name)?;
        let id = match &record {
            Some(record) => record.id.clone(),
            None => name.parse().map_err(|_| unknown())?,
        };
        let provider_name = match (provider, &record) {
            (Some(name), _) => name.to_owned(),
            (None, Some(record)) => record.provider.clone(),
            (None, None) => provider_that_lists(&config, &id).await.ok_or_else(unknown)?,
        };
        let same_provider = record.as_ref().filter(|record| record.provider == provider_name);
        let table = same_provider.and_then(|record| record.provider_config.as_deref());
        let provider = self.provider(&config, &provider_name, table)?;
        Ok(FoundWorkspace { id, provider_name, provider, record, project: self.clone(), is_forced: false })
    }

    /// The record with this id, or else this name, or else that of this task.
    fn record_named(&self, name: &str) -> Result<Option<WorkspaceRecord>> {
        let Ok(records) = self.records() else { return Ok(None) };
        if let Ok(id) = name.parse()
            && let Some(record) = records.get(&id)?
        {
            return Ok(Some(record));
        }
        let (run, task) = name.split_once('/').map_or((None, name), |(run, task)| (Some(run), task));
        let mut named = records.list();
        named.retain(|record| record.name.as_deref() == Some(task) && (run.is_none() || record.run.as_deref() == run));
        if named.len() > 1 {
            let ids = Vec::from_iter(named.iter().map(|record| record.id.as_str())).join(", ");
            return Err(Error::invalid(format!("several workspaces are named `{task}`; choose one of {ids}")));
        }
        if named.is_empty() && self.runs()?.find_task(name).is_ok_and(|(_, task)| task.status.has_ended()) {
            return Err(Error::invalid(format!("the workspace of `{task}` is gone")).with_hint(Hint::KeepWorkspaces));
        }
        Ok(named.pop())
    }
}

async fn provider_that_lists(config: &Config, id: &WorkspaceId) -> Option<String> {
    for name in config.provider_names() {
        let Ok(provider) = config.provider(name) else { continue };
        if provider.list().await.is_ok_and(|listing| listing.iter().any(|info| info.id == *id)) {
            return Some(name.into());
        }
    }
    None
}

impl FoundWorkspace {
    /// Opens it.
    pub async fn attach(&self) -> Result<AnyWorkspace> {
        self.provider.attach(&self.id).await
    }

    /// The workspace that runs this one's commands, if its agent is [on the host](crate::runner::AgentOn::Host).
    pub async fn remote(&self) -> Result<Option<AnyWorkspace>> {
        let Some(pairing) = self.record.as_ref().and_then(|record| record.pairing.as_ref()) else { return Ok(None) };
        let remote = self.project.workspace(pairing.remote.as_str(), None).await?;
        match &remote.record {
            Some(record) => self.project.records()?.open_remote(&remote.provider, record).await.map(Some),
            None => remote.attach().await.map(Some),
        }
    }

    /// Makes the files of this workspace, `host`, and of its [`remote`](Self::remote) one alike. May return a warning.
    pub async fn sync(&self, host: &AnyWorkspace, remote: &AnyWorkspace) -> Result<Option<String>> {
        let Some(record) = &self.record else { return Ok(None) };
        self.project.records()?.sync(record, host, remote).await
    }

    /// Puts the work so far on a new branch, `BRANCH-suffix`. Returns `None` if there is no work, or no record.
    pub async fn save_copy(&self, suffix: &str) -> Result<Option<String>> {
        let Some(record) = &self.record else { return Ok(None) };
        let diff = self.attach().await?.fetch_diff().await?;
        if diff.is_empty() {
            return Ok(None);
        }
        let repo = self.project.repo()?;
        repo.import(&diff).await?;
        repo.create_branch(&format!("{}-{suffix}", record.branch_name()), &diff.commit).await.map(Some)
    }

    /// Sets whether it may be removed although it was not made for this repository.
    #[must_use]
    pub fn force(self, on: bool) -> Self {
        Self { is_forced: on, ..self }
    }

    /// Saves its work on a branch, and only then [removes](Self::discard) it.
    pub async fn destroy(&self) -> Result<Saved> {
        self.check_unused()?;
        let saved = self.save().await.map_err(|error| {
            let error = Error::other("the work could not be saved, so nothing was removed").with_source(error);
            error.with_hint(Hint::Discard { workspace: self.id.clone() })
        })?;
        self.discard().await?;
        Ok(saved)
    }

    /// Removes it with its work. It refuses one in which a live run is at work, or that is another repository's.
    pub async fn discard(&self) -> Result<()> {
        self.check_unused()?;
        match self.project.records() {
            Ok(records) => records.destroy(&self.provider, &self.id).await,
            Err(_) => self.provider.remove(&self.id).await,
        }
    }

    fn check_unused(&self) -> Result<()> {
        let id = &self.id;
        if !self.is_forced && !self.project.records().is_ok_and(|records| records.owns(id)) {
            let why = "was not made for this repository, and may be in use: destroy it from its own";
            return Err(Error::invalid(format!("{id} {why}")).with_hint(Hint::Force));
        }
        let Some(name) = self.record.as_ref().and_then(|record| record.run.as_deref()) else { return Ok(()) };
        let Ok(run) = self.project.runs()?.find(Some(name)) else { return Ok(()) };
        let records = self.project.records()?;
        let remote_of = |own: &WorkspaceId| Some(records.get(own).ok()??.pairing?.remote);
        let is_or_leads_here = |own: &WorkspaceId| own == id || remote_of(own).as_ref() == Some(id);
        let is_at_work =
            |task: &TaskState| !task.status.has_ended() && task.workspace.as_ref().is_some_and(is_or_leads_here);
        if run.is_live() && run.state().is_ok_and(|state| state.tasks.iter().any(is_at_work)) {
            return Err(Error::invalid(format!("a task of the run {name} is at work in {id}: stop that run first")));
        }
        Ok(())
    }

    async fn save(&self) -> Result<Saved> {
        let name = &self.provider_name;
        let records = self.project.records().map_err(|_| Error::other("there is no repository here to save in"))?;
        let mut record = match self.record.clone() {
            Some(record) => record,
            None => match self.attach().await {
                // Its base is unknown. Any will do, since there is no work to compare with it.
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    let mut record = records.plan(name, "shell", None, self.project.repo()?.resolve("HEAD").await?);
                    record.id = self.id.clone();
                    record
                }
                attached => records.adopt(name, &attached?).await?,
            },
        };
        let absent = format!("`{name}` does not have it: did it expire, or has its daemon, host or account changed?");
        records.rescue(&self.provider, &mut record).await?.ok_or_else(|| Error::other(absent))
    }
}
