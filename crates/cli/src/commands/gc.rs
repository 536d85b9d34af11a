//! `gc`.

use sandfan::Project;
use sandfan::runner::{Fate, GcReport, Leftover, Spared};

use crate::exit::{self, Exit, Failure};
use crate::output::{Tone, complain, note, print, print_json, print_table};
use crate::{args, hints};

pub(super) async fn gc(project: &Project, args: args::Gc, json: bool) -> Exit {
    let mut gc = project.gc().map_err(Failure::usage)?.dry_run(args.dry_run).merged_branches(args.merged);
    for kind in args.include {
        gc = gc.include(match kind {
            args::Spared::Kept => Spared::Kept,
            args::Spared::Manual => Spared::Manual,
            args::Spared::Library => Spared::Library,
            args::Spared::Snapshots => Spared::Snapshots,
        });
    }
    if let Some(age) = args.older_than {
        gc = gc.logs_older_than(age);
    }
    let report = hints::in_gc_report(gc.run().await?);

    report.errors.iter().for_each(complain);
    if json {
        print_json(&report);
    } else {
        show(&report, args.dry_run);
    }
    exit::success_if(report.succeeded())
}

fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().si().to_string()
}

fn row(left: &Leftover) -> [String; 6] {
    let task = Vec::from_iter([&left.run, &left.name].into_iter().flatten().cloned()).join("/");
    let branch = left.branch.as_ref().map(|branch| format!("saved on {branch}"));
    let about = Vec::from_iter([branch, left.reason.clone()].into_iter().flatten()).join("; ");
    let size = left.bytes.map_or("-".into(), size);
    [left.id.to_string(), left.provider.clone(), task, left.status.to_string(), size, about]
}

fn show(report: &GcReport, is_dry_run: bool) {
    if !report.workspaces.is_empty() {
        print_table(["WORKSPACE", "PROVIDER", "TASK", "STATUS", "SIZE", ""], report.workspaces.iter().map(row));
    }
    let snapshots = report.snapshots.iter().map(|it| format!("the snapshot {} on {}", it.name, it.provider));
    let logs = report.runs.iter().map(|run| format!("the logs of {run}"));
    for what in snapshots.chain(logs).chain(report.branches.clone()) {
        print(format!("{} {what}", if is_dry_run { "would drop" } else { "dropped" }));
    }
    print(format!("{} {}", if is_dry_run { "would free" } else { "freed" }, size(report.bytes)));
    if report.workspaces.iter().any(|left| left.status == Fate::Spared) {
        let ways = "`sandfan ws destroy ID` saves and removes one that is spared, and --include all of a kind";
        note(Tone::Plain, "note:", ways);
    }
    if report.workspaces.iter().any(|left| left.status == Fate::Removable && left.run.is_some()) {
        note(Tone::Plain, "note:", "`sandfan resume RUN` would let a dead run's tasks finish instead");
    }
}
