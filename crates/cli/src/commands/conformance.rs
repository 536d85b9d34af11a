use sandfan::{Error, Provider};
use sandfan_conformance::{CheckResult, CheckStatus, Suite};

use crate::exit::{self, Exit, Failure};
use crate::output::{Tone, note, print, print_json};
use crate::signals::cancel_on_interrupt;
use crate::{args, project};

pub(super) async fn conformance(args: args::Conformance, json: bool) -> Exit {
    let config = project::config(project::repo_if_any().await?.as_ref(), args.provider)?;
    let (provider, filter) = (config.default_provider()?, args.filter.unwrap_or_default());
    let suite = Suite::new(provider.clone()).parallel(args.jobs.get()).filter(&filter);
    if suite.names().is_empty() {
        let names = Suite::new(provider).names();
        let mut groups: Vec<_> = names.iter().filter_map(|name| name.split('/').next()).collect();
        groups.dedup();
        return Err(
            Error::invalid(format!("no check's name holds {filter:?}; the groups are {}", groups.join(", "))).into()
        );
    }
    provider.check().await.map_err(Failure::usage)?;

    let cancel = cancel_on_interrupt()?;
    let suite = args.reach.into_iter().fold(suite, Suite::reach);
    let report = args.gpu.into_iter().fold(suite, Suite::gpu).cancel_with(cancel.clone()).run(show).await;
    if json {
        print_json(&report)
    } else {
        print(report.to_string())
    }
    Ok(match (cancel.is_cancelled(), report.passed()) {
        (true, _) => exit::INTERRUPTED,
        (false, true) => exit::SUCCESS,
        (false, false) => exit::FAILED,
    })
}

fn show(check: &CheckResult) {
    let tone = match check.status {
        CheckStatus::Passed => Tone::Good,
        CheckStatus::Failed => Tone::Bad,
        _ => Tone::Plain,
    };
    note(tone, &format!("{:<11}", check.status), format!("{} ({:.1}s)", check.name, check.seconds));
}
