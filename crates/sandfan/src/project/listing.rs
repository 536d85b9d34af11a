//! Lists the workspaces of all of a project's providers.

use std::collections::{BTreeMap, BTreeSet};

use crate::runner::{SetUpSnapshot, WorkspaceRecord};
use crate::{Error, Project, Provider, Result, WorkspaceId, WorkspaceInfo};

/// What [`Project::workspaces`] found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Listing {
    /// The workspaces, by id.
    pub workspaces: BTreeMap<WorkspaceId, ListedWorkspace>,
    /// The repository's snapshots of set-up, by name.
    pub snapshots: BTreeMap<String, SetUpSnapshot>,
    /// An error for each provider that could not be asked.
    pub errors: Vec<Error>,
}

/// One workspace in a [`Listing`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ListedWorkspace {
    /// The name of its provider.
    pub provider: String,
    /// What the provider says, with the record's labels where it has none.
    pub info: WorkspaceInfo,
    /// This repository's record of it.
    pub record: Option<WorkspaceRecord>,
}

impl Project {
    /// Asks each provider that is configured or recorded, or `only` one, for its workspaces and snapshots.
    pub async fn workspaces(&self, only: Option<&str>) -> Result<Listing> {
        let config = self.config()?;
        let records = self.records().map(|records| records.list()).unwrap_or_default();
        let snapshot_makers = self.records().map(|records| records.snapshot_makers()).unwrap_or_default();

        // A plan may have given a provider's name other settings than the config does.
        let recorded = records.iter().chain(&snapshot_makers);
        let mut providers = BTreeSet::from_iter(recorded.map(|it| (&*it.provider, it.provider_config.as_deref())));
        let configured = only.into_iter().chain(config.provider_names());
        providers.extend(configured.filter(|name| config.provider(name).is_ok()).map(|name| (name, None)));
        if let Some(only) = only {
            providers.retain(|&(name, _)| name == only);
            if providers.is_empty() {
                config.provider(only)?;
            }
        }

        let ask = async |name: &str, table: Option<&str>| {
            let provider = self.provider(&config, name, table)?;
            let infos = provider.list().await?;
            match self.records() {
                Ok(records) => Ok::<_, Error>((infos, records.snapshots(name, &provider).await?)),
                Err(_) => Ok((infos, Vec::new())),
            }
        };
        let answers = futures::future::join_all(providers.iter().map(|&(name, table)| ask(name, table))).await;

        let mut listing = Listing::default();
        for ((name, _), answer) in providers.into_iter().zip(answers) {
            let (infos, snapshots) = answer.unwrap_or_else(|error| {
                let message = format!("cannot list the workspaces of `{name}`");
                listing.errors.push(Error::new(error.kind(), message).with_source(error));
                Default::default()
            });
            listing.snapshots.extend(snapshots.into_iter().map(|snapshot| (snapshot.name.clone(), snapshot)));
            for mut info in infos {
                let record = records.iter().find(|record| record.id == info.id).cloned();
                if let Some(record) = &record {
                    info.labels.agent = info.labels.agent.or(Some(record.agent.clone()));
                    info.labels.name = info.labels.name.or(record.name.clone());
                }
                let provider = record.as_ref().map_or(name, |record| &record.provider).into();
                listing.workspaces.insert(info.id.clone(), ListedWorkspace { provider, info, record });
            }
        }
        Ok(listing)
    }
}
