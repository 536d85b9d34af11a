//! Asks, before any workspace is made, whether the agents have credentials and the providers answer.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use sandfan_core::{Error, ErrorKind, Provider, Result};

use crate::environment::Environment;
use crate::settings::{NamedProvider, Settings};
use crate::spec::TaskSpec;

/// Agents mostly wait for a model, so this has nothing to do with the number of cores.
const DEFAULT_PARALLEL: usize = 8;
/// How long a provider whose tasks have a fallback gets to answer.
const PATIENCE: Duration = Duration::from_secs(30);

/// A task, with the providers that may yet have it, in order.
pub type Routed<'a> = (&'a TaskSpec, Vec<&'a NamedProvider>);

impl Settings {
    /// How many of these tasks run at once.
    pub fn parallel_for(&self, routed: &[Routed<'_>]) -> usize {
        let limits = routed.iter().filter_map(|(_, providers)| providers.first()?.max_parallel);
        self.parallel.unwrap_or(limits.fold(DEFAULT_PARALLEL, usize::max))
    }

    /// Fails if an agent will have neither the user's login nor a credential.
    pub fn check_credentials(&self, routed: &[Routed<'_>]) -> Result<()> {
        for (task, providers) in routed {
            let Some(agent) = self.agent_of(task) else { continue };
            let mut places = providers.iter().filter_map(|named| self.agents_provider(task, named));
            let Some(sandbox) = places.find(|named| named.isolates() && !named.provider.has_secrets()) else {
                continue;
            };
            let env = Environment::new(task, Some(agent), "");
            let is_set = |name: &str| env.get(name).is_some_and(sandfan_agents::is_on);
            if let Err(error) = agent.check_for_sandbox(self.repo.root(), is_set) {
                let (agent, provider) = (task.agent_name(), &sandbox.name);
                let problem =
                    format!("`{agent}` has no credential for `{provider}`, where your login files are not copied");
                return Err(Error::new(error.kind(), format!("task `{}`: {problem}: {}", task.id, error.message())));
            }
        }
        Ok(())
    }

    /// Fails unless each task has a provider that answers. Returns those that do not, by name.
    pub async fn check_providers(routed: &[Routed<'_>]) -> Result<HashMap<String, Error>> {
        let mut down = HashMap::<String, Error>::new();
        let mut asked = BTreeSet::new();
        loop {
            // Each provider that is next for some task, and whether it is the last for any of them.
            let mut next = BTreeMap::new();
            for (_, providers) in routed.iter().filter(|(_, providers)| !providers.is_empty()) {
                let Some(index) = providers.iter().position(|named| !down.contains_key(&named.name)) else {
                    return Err(down[&providers[0].name].clone());
                };
                let named = providers[index];
                if !asked.contains(&named.name) {
                    let (_, is_last) = next.entry(&named.name).or_insert((named, false));
                    *is_last |= index + 1 == providers.len();
                }
            }
            if next.is_empty() {
                return Ok(down);
            }
            asked.extend(next.keys().copied());
            let checks = Vec::from_iter(next.into_values().map(|(named, is_last)| check(named, is_last)));
            down.extend(futures::future::try_join_all(checks).await?.into_iter().flatten());
        }
    }

    /// The same, for a run that is resumed. Work that waits on one provider may expire, so another that cannot be
    /// used does not hold it up. `has_work` says whether a task's workspace may hold any.
    pub async fn check_providers_again(
        routed: &[Routed<'_>],
        has_work: impl Fn(&str) -> bool,
    ) -> Result<HashMap<String, Error>> {
        let error = match Self::check_providers(routed).await {
            Ok(down) => return Ok(down),
            Err(error) => error,
        };
        let by_provider = routed.iter().filter_map(|route| Some((&route.1.first()?.name, route)));
        if BTreeMap::from_iter(by_provider.clone()).len() > 1 {
            let with_work = BTreeMap::from_iter(by_provider.filter(|(_, (task, _))| has_work(&task.id)));
            for route in with_work.into_values() {
                if Self::check_providers(std::slice::from_ref(route)).await.is_ok() {
                    return Ok(HashMap::new());
                }
            }
        }
        Err(error)
    }

    /// What the user should know about these tasks' agents and fallbacks.
    pub fn notices(&self, tasks: &[TaskSpec]) -> BTreeSet<String> {
        let mut notices = BTreeSet::new();
        for task in tasks {
            let route = self.route(task).unwrap_or_default();
            notices.extend(route.passed_over);
            let named = route.providers.first().and_then(|named| self.agents_provider(task, named));
            let Some((agent, named)) = self.agent_of(task).zip(named) else { continue };
            let name = task.agent_name();
            if !agent.unapplied().is_empty() {
                notices.insert(format!("these fields of `{name}` are not applied: {}", agent.unapplied().join(", ")));
            }
            if !named.isolates() && self.is_first_use(name, named) {
                let warning = format!("`{}` is not a sandbox: `{name}` runs as you there", named.name);
                notices.insert(format!("{warning}, and {}", agent.permissions()));
            }
        }
        notices
    }

    /// Says yes only once in a repository, for each agent and kind of provider.
    fn is_first_use(&self, agent: &str, named: &NamedProvider) -> bool {
        let folder = self.repo.state_dir().join("told");
        let mark = folder.join(format!("{}-{agent}", named.provider.kind()));
        if mark.exists() {
            return false;
        }
        std::fs::create_dir_all(folder).and_then(|()| std::fs::write(mark, "")).ok();
        true
    }
}

/// Returns why the provider is down, if it is. Bad settings or credentials are an error, whatever the fallback.
async fn check(named: &NamedProvider, is_last: bool) -> Result<Option<(String, Error)>> {
    let patience = if is_last { Duration::MAX } else { PATIENCE };
    let cause = match tokio::time::timeout(patience, named.provider.check()).await {
        Ok(Ok(())) => return Ok(None),
        Ok(Err(error)) => error,
        Err(_) => Error::new(ErrorKind::Timeout, "it does not answer"),
    };
    let error = Error::new(cause.kind(), format!("the provider `{}` cannot be used", named.name)).with_source(cause);
    if is_last || matches!(error.kind(), ErrorKind::Auth | ErrorKind::InvalidInput) {
        return Err(error);
    }
    Ok(Some((named.name.clone(), error)))
}
