//! `conformance`.

use std::fs::File;
use std::path::Path;

use sandfan::text::counted;
use sandfan::{ConfigBuilder, Context, Error, Project, Provider};
use sandfan_conformance::{CheckResult, CheckStatus, Report, Suite};
use serde_json::json;

use crate::args::Format;
use crate::exit::{self, Exit, Failure};
use crate::output::{Tone, next, note, print, print_json, print_result};
use crate::signals::cancel_on_interrupt;
use crate::{args, project};

pub(super) async fn conformance(project: &Project, args: args::Conformance, json: bool) -> Exit {
    let sources = project::on_provider(project.sources(), args.provider.as_deref());
    let config = sources.and_then(ConfigBuilder::build).map_err(Failure::usage)?;
    let provider = config.default_provider()?;
    let filter = args.filter.unwrap_or_default();
    let mut suite = Suite::new(provider.clone()).parallel(args.jobs.get()).filter(&filter).timeout(args.timeout);
    if suite.names().is_empty() {
        let names = Suite::new(provider).names();
        let mut groups: Vec<_> = names.iter().filter_map(|name| name.split('/').next()).collect();
        groups.dedup();
        let groups = groups.join(", ");
        return Err(Error::invalid(format!("no check's name holds {filter:?}; the groups are {groups}")).into());
    }
    if args.dry_run && !args.cleanup {
        return preview(&suite, provider.kind(), json);
    }
    // A path that cannot be written must not cost a whole run.
    if let Some(path) = &args.report {
        check_writable(path).map_err(Failure::usage)?;
    }
    if let Err(error) = provider.check().await {
        // The very first call may be the one that is worth a report. This check makes it again.
        if let Some(path) = &args.report {
            write_report(path, &suite.filter("lifecycle/provider_accepts").run(|_| {}).await)?;
        }
        return Err(Failure::usage(error));
    }
    if args.cleanup {
        return clean_up(&suite, args.dry_run, json).await;
    }

    let cancel = cancel_on_interrupt()?;
    if let Some(url) = args.reach {
        suite = suite.reach(url);
    }
    if let Some(gpu) = args.gpu {
        suite = suite.gpu(gpu);
    }
    let report = suite.cancel_with(cancel.clone()).run(show).await;
    match if json { Format::Json } else { args.format } {
        Format::Text => print(report.to_string()),
        Format::Json => print_json(&report),
        Format::Junit => print(report.to_junit()),
        Format::Markdown => print(report.to_markdown()),
    }
    if let Some(path) = &args.report {
        write_report(path, &report)?;
    }
    if !report.leftovers.is_empty() {
        next(format!("sandfan conformance --provider {} --cleanup", config.default_provider_name()));
    }
    if cancel.is_cancelled() { Ok(exit::INTERRUPTED) } else { exit::success_if(report.passed()) }
}

fn write_report(path: &Path, report: &Report) -> sandfan::Result<()> {
    std::fs::write(path, report.to_bug_report()).context(|| cannot_write(path))?;
    note(Tone::Plain, "report:", path.display().to_string());
    Ok(())
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write the report to {}", path.display())
}

/// It leaves an earlier report as it is, and makes no new file.
fn check_writable(path: &Path) -> sandfan::Result<()> {
    let is_new = path.symlink_metadata().is_err();
    File::options().append(true).create(true).open(path).context(|| cannot_write(path))?;
    if is_new {
        std::fs::remove_file(path).context(|| cannot_write(path))?;
    }
    Ok(())
}

fn preview(suite: &Suite, kind: &str, json: bool) -> Exit {
    let planned = |name| json!({ "name": name, "status": CheckStatus::Skipped, "reason": "this is a dry run" });
    let checks = Vec::from_iter(suite.names().into_iter().map(planned));
    let count = counted(checks.len(), "check");
    let text =
        format!("{kind}: {count} would start up to {}, a few at a time", counted(suite.workspaces(), "workspace"));
    print_result(json, &json!({ "provider": kind, "checks": checks, "workspaces": suite.workspaces() }), text);
    Ok(exit::SUCCESS)
}

async fn clean_up(suite: &Suite, is_dry_run: bool, json: bool) -> Exit {
    let remains = if is_dry_run { suite.remains().await? } else { suite.clean_up().await? };
    let verb = if is_dry_run { "would remove" } else { "removed" };
    if json {
        print_json(&remains);
    } else if remains.is_empty() {
        print("no run of the suite has left anything");
    } else {
        remains.workspaces.iter().for_each(|id| print(format!("{verb} the workspace {id}")));
        remains.snapshots.iter().for_each(|name| print(format!("{verb} the snapshot {name}")));
    }
    Ok(exit::SUCCESS)
}

fn show(check: &CheckResult) {
    let tone = match check.status {
        CheckStatus::Passed => Tone::Good,
        CheckStatus::Failed => Tone::Bad,
        _ => Tone::Plain,
    };
    note(tone, &format!("{:<11}", check.status), format!("{} ({:.1}s)", check.name, check.seconds));
    if check.status == CheckStatus::Skipped && check.name.ends_with("network_policy") {
        next("`--reach URL` names a URL that workspaces can reach, for that check");
    }
}
