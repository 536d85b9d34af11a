//! The part of a [`Gc`] that is not about workspaces: old logs and snapshots, merged branches, and temporary folders.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sandfan_core::{Context, Result};
use sandfan_runner::{RunState, Runs, StoredRun};
use sandfan_workspaces::{entries, files_under, forget_refusals, is_older, remove_unused_snapshots, unpin_run};

use crate::gc::Gc;
use crate::gc::report::{Fate, GcReport, Spared};
use crate::integration::{Integration, usual_branch};

/// No process that is at work has a temporary folder as old as this.
const TEMPORARY_AGE: Duration = Duration::from_secs(24 * 3600);

/// How long a snapshot of set-up is kept with no run using it.
const SNAPSHOT_AGE: Duration = Duration::from_secs(7 * 24 * 3600);

fn bytes(files: &[PathBuf]) -> u64 {
    files.iter().filter_map(|path| path.symlink_metadata().ok()).map(|file| file.len()).sum()
}

impl Gc {
    pub(crate) async fn tidy_runs(&self, report: &mut GcReport) -> Result<()> {
        if !self.drops_merged && self.logs_older_than.is_none() {
            return Ok(());
        }
        // A dry run has left the records of the workspaces that it would remove.
        let cleared: HashSet<_> =
            report.workspaces.iter().filter(|left| left.status == Fate::Removable).map(|left| &left.id).collect();
        let records = self.workspaces.list().into_iter().filter(|record| !cleared.contains(&record.id));
        let in_use: HashSet<_> = records.filter_map(|record| record.run).collect();
        for run in Runs::new(&self.repo).list()?.iter().filter(|run| !run.is_live() && !in_use.contains(run.id())) {
            let state = match run.state() {
                Ok(state) => state,
                Err(error) => {
                    report.errors.push(format!("{error:#}"));
                    continue;
                }
            };
            if self.drops_merged && state.ended {
                self.drop_merged(&state, report).await?;
            }
            if self.logs_older_than.is_some_and(|age| is_older(&run.journal(), age)) {
                self.drop_logs(run, report).await?;
            }
        }
        Ok(())
    }

    pub(crate) fn drop_temporary_folders(&self, report: &mut GcReport) {
        let places =
            [(self.repo.common_dir().join("objects"), "tmp_objdir-sandfan-"), (self.repo.state_dir(), "trash-")];
        for (parent, prefix) in places {
            let is_ours = |path: &Path| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(prefix));
            for folder in entries(&parent).filter(|path| is_ours(path) && is_older(path, TEMPORARY_AGE)) {
                report.bytes += bytes(&files_under(&folder));
                if !self.is_dry_run {
                    fs::remove_dir_all(folder).ok();
                }
            }
        }
    }

    pub(crate) async fn drop_snapshots(&self, report: &mut GcReport) {
        let workspaces = &self.workspaces;
        let age = if self.included.contains(&Spared::Snapshots) { Duration::ZERO } else { SNAPSHOT_AGE };
        let age = self.logs_older_than.map_or(age, |limit| limit.min(age));
        // A plan may have given a provider other settings than the config does.
        let recorded = workspaces.snapshot_makers().into_iter();
        let recorded = recorded.filter_map(|record| Some((record.provider.clone(), (self.reach)(&record).ok()?)));
        for (name, provider) in Vec::from_iter(self.providers.clone().into_iter().chain(recorded)) {
            let removed =
                remove_unused_snapshots(workspaces, &name, &provider, age, self.is_dry_run, &mut report.snapshots);
            if let Err(error) = removed.await {
                report.errors.push(format!("cannot clear the snapshots of `{name}`: {error:#}"));
            }
        }
        if !self.is_dry_run {
            forget_refusals(workspaces, age);
        }
    }

    async fn drop_merged(&self, state: &RunState, report: &mut GcReport) -> Result<()> {
        let head = self.repo.resolve("HEAD").await?;
        let Some(base) = &state.base else { return Ok(()) };
        // A base that has been pruned is in no history of the user's.
        let Ok(head) = Integration::at(&self.repo, base, head).await else { return Ok(()) };
        let own = state.tasks.iter().filter_map(|task| Some((task.branch.clone()?, task.commit.as_ref())));
        for (branch, saved) in own.chain([(usual_branch(&state.run), None)]) {
            let Some(tip) = self.repo.branch_tip(&branch).await? else { continue };
            // The name may be another's by now.
            let is_ours = match saved {
                Some(saved) => self.repo.is_ancestor(saved, &tip).await.unwrap_or(false),
                None => true,
            };
            let is_due = is_ours && head.holds(&tip).await? && !self.repo.is_checked_out(&branch).await?;
            if is_due && (self.is_dry_run || self.repo.delete_branch(&branch, &tip).await?) {
                report.branches.push(branch);
            }
        }
        Ok(())
    }

    /// Artifacts are work, so they stay, and with them the journal that lists them.
    async fn drop_logs(&self, run: &StoredRun, report: &mut GcReport) -> Result<()> {
        let tasks = run.folder().join("tasks");
        let is_artifact = |file: &Path| file.strip_prefix(&tasks).is_ok_and(|inside| inside.components().count() > 3);
        let mut files = files_under(run.folder());
        let has_artifacts = files.iter().any(|file| is_artifact(file));
        files.retain(|file| !has_artifacts || (file.starts_with(&tasks) && !is_artifact(file)));
        report.bytes += bytes(&files);
        if !files.is_empty() {
            report.runs.push(run.id().into());
        }
        if self.is_dry_run {
            return Ok(());
        }
        let removed = if has_artifacts {
            files.iter().try_for_each(fs::remove_file)
        } else {
            unpin_run(&self.repo, run).await?;
            fs::remove_dir_all(run.folder())
        };
        removed.context(|| format!("cannot remove {}", run.folder().display()))
    }
}
