//! What runs of the suite have on a provider, by its own listing.

use std::time::Duration;

use futures::StreamExt;
use sandfan_core::{AnyProvider, Provider, Result, WorkspaceId};
use serde::Serialize;

use crate::owner;

const AT_ONCE: usize = 8;
/// A listing may lag behind a removal. The pauses between looks grow, and add up to about half a minute.
const LOOKS: u32 = 25;

/// Workspaces and snapshots that the suite made.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Remains {
    /// The workspaces.
    pub workspaces: Vec<WorkspaceId>,
    /// The names of the snapshots.
    pub snapshots: Vec<String>,
}

impl Remains {
    /// Whether there is nothing.
    pub fn is_empty(&self) -> bool {
        self.workspaces.is_empty() && self.snapshots.is_empty()
    }

    /// What is listed of the runs whose tokens are `chosen`.
    pub(crate) async fn find(provider: &AnyProvider, chosen: impl Fn(&str) -> bool) -> Result<Self> {
        let ids = provider.list().await?.into_iter().map(|info| info.id);
        let workspaces = ids.filter(|id| owner::of_workspace(id).is_some_and(&chosen)).collect();
        let mut snapshots = match provider.snapshots() {
            Some(store) => store.list().await?,
            None => Vec::new(),
        };
        snapshots.retain(|name| owner::of_snapshot(name).is_some_and(&chosen));
        Ok(Self { workspaces, snapshots })
    }

    /// Tries everything, and returns the first failure. A workspace goes before the snapshot that it may need.
    pub(crate) async fn remove(&self, provider: &AnyProvider) -> Result<()> {
        let removals = Vec::from_iter(self.workspaces.iter().map(|id| provider.remove(id)));
        let mut results: Vec<_> = futures::stream::iter(removals).buffer_unordered(AT_ONCE).collect().await;
        for name in &self.snapshots {
            let Some(store) = provider.snapshots() else { break };
            results.push(store.remove(name).await);
        }
        results.into_iter().collect()
    }

    /// Describes what the provider still lists of one run, once it has had time to catch up.
    pub(crate) async fn of_ended_run(provider: &AnyProvider, token: &str) -> Result<Vec<String>> {
        let mut left = Self::default();
        for look in 0..LOOKS {
            tokio::time::sleep(Duration::from_millis(100) * look).await;
            left = Self::find(provider, |found| found == token).await?;
            // A check that was interrupted may not have learnt its snapshot's name.
            Self { workspaces: Vec::new(), ..left.clone() }.remove(provider).await.ok();
            if left.is_empty() {
                break;
            }
        }
        let workspaces = left.workspaces.iter().map(|id| format!("workspace {id}: it is still listed"));
        Ok(workspaces.chain(left.snapshots.iter().map(|name| format!("snapshot {name}: it is still listed"))).collect())
    }
}
