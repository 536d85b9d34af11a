use sandfan::Repo;
use sandfan::runner::{Fate, Gc, GcReport, Leftover, Spared};

use crate::exit::{self, Exit, Failure};
use crate::output::{Tone, note, print, print_json, print_table};
use crate::{args, project};

/// A pass that reaches each recorded workspace's provider.
pub(super) fn sweeper(repo: &Repo) -> Result<Gc, Failure> {
    let (config, own) = (project::config(Some(repo), None)?, repo.clone());
    Ok(Gc::new(repo.clone(), move |record| project::provider_for(&config, Some(&own), &record.provider, Some(record))))
}

pub(super) async fn gc(args: args::Gc, json: bool) -> Exit {
    let repo = project::repo().await?;
    let (config, mut gc) = (project::config(Some(&repo), None)?, sweeper(&repo)?);
    for name in config.provider_names() {
        gc = config.provider(name).into_iter().fold(gc, |gc, provider| gc.provider(name, provider));
    }
    let included = args.include.into_iter().map(|kind| match kind {
        args::Spared::Kept => Spared::Kept,
        args::Spared::Manual => Spared::Manual,
        args::Spared::Library => Spared::Library,
        args::Spared::Snapshots => Spared::Snapshots,
    });
    gc = args.older_than.into_iter().fold(included.fold(gc, Gc::include), Gc::logs_older_than);
    let report = gc.dry_run(args.dry_run).merged_branches(args.merged).run().await?;

    report.errors.iter().for_each(|error| note(Tone::Bad, "error:", error));
    if json {
        print_json(&report)
    } else {
        show(&report, args.dry_run)
    }
    Ok(if report.succeeded() { exit::SUCCESS } else { exit::FAILED })
}

fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().si().to_string()
}

fn show(report: &GcReport, is_dry_run: bool) {
    let row = |left: &Leftover| {
        let name = Vec::from_iter([left.run.as_deref(), left.name.as_deref()].into_iter().flatten()).join("/");
        let branch = left.branch.as_ref().map(|branch| format!("saved on {branch}"));
        let about = Vec::from_iter(branch.into_iter().chain(left.reason.clone())).join("; ");
        [
            left.id.to_string(),
            left.provider.clone(),
            name,
            left.status.to_string(),
            left.bytes.map_or("-".into(), size),
            about,
        ]
    };
    if !report.workspaces.is_empty() {
        print_table(["WORKSPACE", "PROVIDER", "TASK", "STATUS", "SIZE", ""], report.workspaces.iter().map(row));
    }
    let [dropped, freed] = if is_dry_run { ["would drop", "would free"] } else { ["dropped", "freed"] };
    let snapshots = report.snapshots.iter();
    snapshots.for_each(|snapshot| print(format!("{dropped} the snapshot {} on {}", snapshot.name, snapshot.provider)));
    report.runs.iter().for_each(|run| print(format!("{dropped} the logs of {run}")));
    report.branches.iter().for_each(|branch| print(format!("{dropped} {branch}")));
    print(format!("{freed} {}", size(report.bytes)));
    if report.workspaces.iter().any(|left| left.status == Fate::Spared) {
        note(
            Tone::Plain,
            "note:",
            "`sandfan ws destroy ID` saves and removes one that is spared, and --include all of a kind",
        );
    }
    if report.workspaces.iter().any(|left| left.status == Fate::Removable && left.run.is_some()) {
        note(Tone::Plain, "note:", "`sandfan resume RUN` would let a dead run's tasks finish instead");
    }
}
