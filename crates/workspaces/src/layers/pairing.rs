//! An agent on the host, with a remote workspace to run commands in.
//!
//! The agent works in a worktree, whose history becomes the task's branch. Around each remote
//! command, the files of the two workspaces are made alike.

use std::fs::File;
use std::path::PathBuf;

use itertools::Itertools;
use sandfan_core::{
    AnyProvider, AnyWorkspace, Command, Context, DiffOptions, Error, ErrorKind, Provider, Result, Workspace,
    async_trait,
};
use sandfan_git::{Synced, quote};
use sandfan_plan::RunPlan;
use sandfan_runner::{Opened, Saved, TaskContext};

use crate::layers::Layer;
use crate::layers::recorded::{Recorded, reopen_remote};
use crate::records::save::Saver;
use crate::records::{Pairing, WorkspaceRecord, Workspaces, record_of};

/// Opens two workspaces as one. The journal knows them by the id of the one on the host.
pub(crate) struct Paired<'a> {
    pub(crate) host: Recorded<'a>,
    pub(crate) remote: Recorded<'a>,
}

#[async_trait]
impl Layer for Paired<'_> {
    async fn create(&self, mut record: WorkspaceRecord) -> Result<Opened> {
        let Recorded { workspaces, task, .. } = self.host;
        let spec = task.spec();
        let pairing = record.pairing.take().unwrap_or_else(|| Pairing {
            remote: workspaces.new_id(),
            max_file_size: spec.max_file_size,
            artifacts: spec.artifacts.clone(),
        });
        let on = |layer: Recorded<'_>| WorkspaceRecord {
            provider: layer.named.name.clone(),
            provider_config: task.settings().provider_configs.get(&layer.named.name).cloned(),
            ..record.clone()
        };
        let remote = match workspaces.get(&pairing.remote)? {
            Some(remote) => remote,
            None => WorkspaceRecord {
                id: pairing.remote.clone(),
                name: Some(spec.remote_name()),
                first_port: None,
                ..on(self.remote)
            },
        };
        let host = WorkspaceRecord { pairing: Some(pairing), ..on(self.host) };
        // The remote workspace is found through this record, so that must be there first.
        workspaces.write(&host)?;
        // Each is seen through, so that a failure of one leaves the other removable.
        let (host, remote) = tokio::join!(self.host.create(host), self.remote.create(remote));
        Ok(Opened { remote: Some(remote?.workspace), ..host? })
    }

    async fn reopen(&self, record: &WorkspaceRecord) -> Result<Opened> {
        let removed =
            || Error::new(ErrorKind::WorkspaceLost, "its remote workspace was removed while it had no runner");
        let remote = self.host.workspaces.remote_of(record)?.ok_or_else(removed)?;
        let (host, remote) = tokio::join!(self.host.reopen(record), self.remote.reopen(&remote));
        let host = host?;
        Ok(Opened { remote: Some(remote?.workspace), ..host })
    }
}

/// Brings the remote workspace's changes to the agent's, and its artifacts to the host.
pub(crate) async fn gather(task: &TaskContext, host: &AnyWorkspace, saver: &Saver, saved: &mut Saved) -> Result<()> {
    let Saver { workspaces, workspace: remote, .. } = saver;
    if !task.spec().may_verify_with_a_server() {
        remote.jobs().kill_all().await?;
    }
    saved.notices.extend(workspaces.sync(&record_of(task)?, host, remote).await?);
    let options = task.spec().diff_options().keep_ignored();
    let (mut diff, here) = tokio::try_join!(remote.fetch_diff_with(&options), host.fetch_diff_with(&options))?;
    for left in diff.left_behind.iter_mut().filter(|left| here.left_behind.iter().any(|own| own.path == left.path)) {
        saved.notices.push(format!("both sides have {0}, so the remote one is {0}.remote", left.path.display()));
        left.path.as_mut_os_string().push(".remote");
    }
    saver.fetch_artifacts(&diff.left_behind, saved).await
}

impl Workspaces {
    /// Opens the remote workspace of an agent on the host, which `record` describes. If it has given its
    /// machine back while the run had no runner, it gets another with all that its task asked for.
    pub async fn open_remote(&self, provider: &AnyProvider, record: &WorkspaceRecord) -> Result<AnyWorkspace> {
        let plan = self.run_of(record)?.map(|run| run.plan()).transpose()?;
        let tasks = plan.as_ref().map(RunPlan::tasks_of).unwrap_or_default();
        let Some(task) = tasks.iter().find(|task| Some(task.remote_name()) == record.name) else {
            return provider.attach(&record.id).await;
        };
        let mut spec = self.spec(record).resources(task.resources.clone());
        if let Some(lifetime) = task.lifetime() {
            spec = spec.lifetime(lifetime);
        }
        reopen_remote(provider, &spec).await
    }

    /// Gives each of two paired workspaces the other's changes. `record` is that of `host`. Calls
    /// take turns, across processes too. Returns what the user should know.
    pub async fn sync(
        &self,
        record: &WorkspaceRecord,
        host: &AnyWorkspace,
        remote: &AnyWorkspace,
    ) -> Result<Option<String>> {
        let Pairing { max_file_size, artifacts, .. } =
            record.pairing.clone().ok_or_else(|| Error::invalid("the workspace is not paired"))?;
        let path = host.files().scratch().join("sync.lock");
        let lock = tokio::task::spawn_blocking(move || File::create(path).and_then(|file| file.lock().map(|()| file)));
        let _turn = async { lock.await? }.await.context(|| "cannot lock the workspace")?;
        let name = record.sync_pin();
        let since = self.repo.pinned(&name).await?.unwrap_or(record.base.clone());
        let options = DiffOptions::default().max_file_size(max_file_size).artifacts(artifacts);
        let Synced { tree, overwritten, follower_before, .. } = self.repo.sync(&since, host, remote, &options).await?;
        self.repo.pin(&name, &tree).await?;
        let files = overwritten.iter().map(|path| path.display()).join(", ");
        let notice = format!("the host's version stands, and `git show {follower_before}:FILE` has the other");
        Ok((!overwritten.is_empty()).then(|| format!("both sides changed {files}; {notice}")))
    }
}

/// The program that runs a command in the remote workspace.
pub(crate) fn helper(host: &AnyWorkspace) -> PathBuf {
    host.files().scratch().join("sandfan-remote")
}

/// Writes the [`helper`], which runs its command from the same folder and with the task's variables.
pub(crate) async fn write_helper(task: &TaskContext, host: &AnyWorkspace) -> Result<()> {
    let settings = task.settings();
    let word = |word: &dyn AsRef<std::ffi::OsStr>| quote(word.as_ref().as_encoded_bytes());
    let variables: Vec<u8> = task.env.own_names().flat_map(|name| [&b" --env "[..], &word(&name)].concat()).collect();
    let call = format!(r#" ws exec {} --cwd "$folder""#, host.id());
    let script = [
        &b"#!/bin/sh\nfolder=./$(git rev-parse --show-prefix 2>/dev/null)\ncd "[..],
        &word(&settings.repo.root()),
        b" && exec ",
        &word(&settings.sandfan_program),
        call.as_bytes(),
        &variables,
        b" -- \"$@\"\n",
    ];
    host.files().write(helper(host), script.concat()).await?;
    host.exec(&Command::new("chmod").arg("+x").arg(helper(host))).await.map(drop)
}
