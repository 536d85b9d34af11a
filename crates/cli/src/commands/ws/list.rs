use std::collections::BTreeMap;
use std::path::Path;

use sandfan::runner::{SetUpSnapshot, WorkspaceRecord, Workspaces};
use sandfan::{Provider, WorkspaceId, WorkspaceInfo, WorkspaceStatus};
use serde::Serialize;

use crate::exit::{self, Exit, Failure};
use crate::output::{Tone, note, print, print_json, print_table};
use crate::project::{self, provider_for};

#[derive(Serialize)]
pub(super) struct Row {
    id: WorkspaceId,
    provider: String,
    agent: Option<String>,
    name: Option<String>,
    run: Option<String>,
    branch: Option<String>,
    path: String,
    status: WorkspaceStatus,
    /// Whether this repository has no record of it.
    foreign: bool,
}

impl Row {
    fn new(provider: &str, info: WorkspaceInfo, record: Option<&WorkspaceRecord>) -> Self {
        Self {
            id: info.id,
            provider: record.map_or(provider, |record| &record.provider).into(),
            agent: info.labels.agent.or(record.map(|record| record.agent.clone())),
            name: info.labels.name.or(record.and_then(|record| record.name.clone())),
            run: record.and_then(|record| record.run.clone()),
            branch: record.map(WorkspaceRecord::branch_name),
            path: info.path.to_string_lossy().into_owned(),
            status: info.status,
            foreign: record.is_none(),
        }
    }

    pub(super) fn ready(record: &WorkspaceRecord, path: &Path) -> Self {
        let labels = sandfan::Labels::new(Some(record.agent.clone()), record.name.clone());
        Self::new(
            &record.provider,
            WorkspaceInfo::new(record.id.clone(), labels, path.into(), WorkspaceStatus::Ready),
            Some(record),
        )
    }
}

pub(super) async fn list(only: Option<String>, json: bool) -> Exit {
    let repo = project::repo_if_any().await?;
    let config = project::config(repo.as_ref(), None)?;
    let records = repo.iter().flat_map(|repo| Workspaces::new(repo.clone()).list());
    let records: BTreeMap<_, _> = records.map(|record| (record.id.clone(), record)).collect();

    // A plan may have given a provider's name other settings than the config does.
    let workspaces = repo.clone().map(Workspaces::new);
    let makers = Vec::from_iter(workspaces.iter().flat_map(Workspaces::snapshot_makers));
    let recorded = makers
        .iter()
        .chain(records.values())
        .map(|record| ((record.provider.as_str(), record.provider_config.as_deref()), Some(record)));
    let configured = only.as_deref().into_iter().chain(config.provider_names()).map(|name| ((name, None), None));
    let mut wanted: BTreeMap<_, _> = configured.chain(recorded).collect();
    wanted.retain(|&(name, _), _| only.as_deref().is_none_or(|only| only == name));
    if wanted.len() > 1 {
        wanted.retain(|&(name, _), record| record.is_some() || config.provider(name).is_ok());
    } else if let Some(((name, _), None)) = wanted.first_key_value() {
        config.provider(name).map_err(Failure::usage)?;
    }

    let (mut rows, mut snapshots, mut code) = (BTreeMap::new(), BTreeMap::new(), exit::SUCCESS);
    let look = async |name, record| {
        let provider = provider_for(&config, repo.as_ref(), name, record)?;
        let listing = provider.list().await?;
        match &workspaces {
            Some(workspaces) => Ok::<_, sandfan::Error>((listing, workspaces.snapshots(name, &provider).await?)),
            None => Ok((listing, Vec::new())),
        }
    };
    let ask = async |name, record| (name, look(name, record).await);
    for (name, listing) in
        futures::future::join_all(wanted.into_iter().map(|((name, _), record)| ask(name, record))).await
    {
        match listing {
            Ok((listing, kept)) => {
                let row = |info: WorkspaceInfo| (info.id.clone(), Row::new(name, info.clone(), records.get(&info.id)));
                rows.extend(listing.into_iter().map(row));
                snapshots.extend(kept.into_iter().map(|snapshot| (snapshot.name.clone(), snapshot)));
            }
            Err(error) => {
                note(Tone::Bad, "error:", format!("cannot list the workspaces of `{name}`: {error:#}"));
                code = exit::FAILED;
            }
        }
    }
    let rows: Vec<_> = rows.into_values().collect();
    if json {
        print_json(&serde_json::json!({ "workspaces": rows, "snapshots": Vec::from_iter(snapshots.values()) }));
    } else {
        let text = |value: Option<String>| value.unwrap_or("-".into());
        let cells = |row: Row| {
            [
                row.id.to_string(),
                row.provider,
                text(row.agent),
                text(row.name),
                format!("{}{}", row.status, if row.foreign { " (foreign)" } else { "" }),
                row.path,
            ]
        };
        print_table(["ID", "PROVIDER", "AGENT", "NAME", "STATUS", "PATH"], rows.into_iter().map(cells));
        if !snapshots.is_empty() {
            let used = |at| jiff::Timestamp::from_millisecond(at).ok().map(|at| at.strftime("%F %R UTC").to_string());
            let cells = |kept: SetUpSnapshot| [kept.name, kept.provider, text(kept.used_at.and_then(used))];
            print("");
            print_table(["SNAPSHOT", "PROVIDER", "LAST USED"], snapshots.into_values().map(cells));
        }
    }
    Ok(code)
}
