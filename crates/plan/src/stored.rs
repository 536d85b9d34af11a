//! What a run works from, and the form in which that is kept so that another process can continue it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sandfan_agents::Agent;
use sandfan_core::{GitRef, ObjectId, Result};
use sandfan_secrets::Fingerprint;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::settings::Settings;
use crate::spec::TaskSpec;

/// A checked plan, with its secrets and all else that its run was started with.
#[derive(Clone, Debug)]
pub struct RunPlan {
    /// The providers, agents and secrets.
    pub settings: Settings,
    /// The tasks.
    pub tasks: Vec<TaskSpec>,
    /// The commit that the tasks' base is to be judged against.
    pub against: Option<ObjectId>,
    /// What all agents may cost together.
    pub max_cost: Option<f64>,
    /// The branches and tags when the run began.
    pub refs: Option<Arc<[GitRef]>>,
    /// Whether no branch of the user's leads to the base, as when it holds uncommitted changes.
    pub base_is_loose: bool,
    /// The names of the agents that are functions of the program that started the run.
    pub functions: Vec<String>,
}

/// The tasks, agents and settings of a run, less its secrets.
#[derive(Clone, derive_more::Debug, Serialize, Deserialize)]
#[debug("StoredPlan({source:?})")]
pub struct StoredPlan {
    version: u32,
    source: Option<PathBuf>,
    provider_configs: BTreeMap<String, String>,
    agents: BTreeMap<String, Agent>,
    #[serde(default)]
    functions: Vec<String>,
    against: Option<ObjectId>,
    max_cost: Option<f64>,
    keep: bool,
    base_is_loose: bool,
    #[serde(default)]
    parallel: Option<usize>,
    #[serde(default)]
    fail_fast: bool,
    #[serde(default)]
    local_only: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    refs: Option<Vec<GitRef>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    fingerprints: Vec<Fingerprint>,
    tasks: Vec<StoredTask>,
}

#[derive(Clone, Serialize, Deserialize)]
struct StoredTask {
    #[serde(flatten)]
    spec: TaskSpec,
    /// The names of the variables that were taken out of `env`.
    withheld: Vec<String>,
}

/// Changes each text in an agent's settings.
fn map_texts_of(agent: &Agent, change: &dyn Fn(&str) -> String) -> Agent {
    fn walk(value: &mut Value, change: &dyn Fn(&str) -> String) {
        match value {
            Value::String(text) => *text = change(text),
            Value::Array(values) => values.iter_mut().for_each(|value| walk(value, change)),
            Value::Object(values) => values.values_mut().for_each(|value| walk(value, change)),
            _ => {}
        }
    }
    let mut value = serde_json::to_value(agent).unwrap_or_default();
    walk(&mut value, change);
    serde_json::from_value(value).unwrap_or_else(|_| agent.clone())
}

impl StoredTask {
    fn new(settings: &Settings, task: &TaskSpec) -> Self {
        let withheld = Vec::from_iter(task.env.keys().filter(|name| task.holds_secret_in(name)).cloned());
        let mut spec = task.clone().map_texts(|text| settings.secrets.withhold(text));
        spec.env.retain(|name, _| !withheld.contains(name));
        spec.provider = settings.first_choice(task).ok().map(|(named, _)| named.name.clone());
        Self { spec, withheld }
    }

    /// What is still withheld must come from the environment.
    fn to_spec(&self) -> TaskSpec {
        let mut spec = self.spec.clone();
        spec.pass_env.extend(self.withheld.iter().cloned());
        spec
    }
}

impl RunPlan {
    /// The version of the stored form.
    pub const FORMAT: u32 = 1;

    /// Takes the secrets out.
    pub fn to_stored(&self) -> StoredPlan {
        let settings = &self.settings;
        let agents_in_use: BTreeMap<_, _> =
            self.tasks.iter().filter_map(|task| Some((task.agent_name(), settings.agent_of(task)?))).collect();
        let withhold = |agent| map_texts_of(agent, &|text| settings.secrets.withhold(text));
        StoredPlan {
            version: Self::FORMAT,
            source: settings.source.clone().filter(|path| path.to_str().is_some()),
            provider_configs: settings.provider_configs.clone(),
            agents: agents_in_use.into_iter().map(|(name, agent)| (name.into(), withhold(agent))).collect(),
            functions: self.functions.clone(),
            against: self.against.clone(),
            max_cost: self.max_cost,
            keep: settings.keep,
            base_is_loose: self.base_is_loose,
            parallel: settings.parallel,
            fail_fast: settings.fail_fast,
            local_only: settings.local_only,
            refs: self.refs.as_deref().map(Into::into),
            fingerprints: settings.secrets.fingerprints(),
            tasks: self.tasks.iter().map(|task| StoredTask::new(settings, task)).collect(),
        }
    }

    /// The tasks of an earlier run, with their secrets still withheld. Unlike [`load`](Self::load), it reads no file.
    pub fn tasks_of(stored: &StoredPlan) -> Vec<TaskSpec> {
        stored.tasks.iter().map(StoredTask::to_spec).collect()
    }

    /// Joins an earlier run's plan to the providers of `settings`, and puts back the secrets that can be found.
    pub fn load(settings: &Settings, stored: &StoredPlan) -> Result<Self> {
        let mut settings = settings.clone();
        settings.keep = stored.keep;
        settings.parallel = stored.parallel;
        settings.fail_fast = stored.fail_fast;
        settings.local_only |= stored.local_only;
        settings.agents.retain(|name, _| !stored.functions.contains(name));
        settings.agents.extend(stored.agents.clone());

        let tasks = Self::tasks_of(stored);
        let mut settings = settings.with_secrets_of(&tasks, &stored.fingerprints)?;
        let secrets = settings.secrets.clone();
        for (name, agent) in &stored.agents {
            settings.agents.insert(name.clone(), map_texts_of(agent, &|text| secrets.restore(text, &[])));
        }
        let restore = |task: TaskSpec| {
            let own = task.secrets();
            task.map_texts(|text| secrets.restore(text, &own))
        };
        Ok(Self {
            settings,
            tasks: tasks.into_iter().map(restore).collect(),
            against: stored.against.clone(),
            max_cost: stored.max_cost,
            refs: stored.refs.as_deref().map(Into::into),
            base_is_loose: stored.base_is_loose,
            functions: stored.functions.clone(),
        })
    }
}

impl StoredPlan {
    /// The file that the plan came from. See `Runner::source`.
    pub fn source(&self) -> Option<&Path> {
        self.source.as_deref()
    }

    /// What was given to `Runner::keep`.
    pub fn keeps(&self) -> bool {
        self.keep
    }

    /// Sets how many tasks run at once from here on.
    pub fn set_parallel(&mut self, tasks: usize) {
        self.parallel = Some(tasks);
    }

    /// What was given to `Runner::provider_config`.
    pub fn provider_configs(&self) -> impl Iterator<Item = &str> {
        self.provider_configs.values().map(String::as_str)
    }

    /// Puts back the variables that were not stored. `find` gets a task's id, before any matrix was
    /// expanded, and a variable's name. What it does not find must be in this process's environment.
    pub fn supply(&mut self, find: impl Fn(&str, &str) -> Option<String>) {
        for StoredTask { spec, withheld } in &mut self.tasks {
            let id = spec.group.as_ref().unwrap_or(&spec.id);
            for name in withheld.iter() {
                // A value from `env` must not stand in for one that came from a matrix.
                if let Some(value) = find(id, name)
                    && !spec.caching.axes.contains(name)
                {
                    spec.env.insert(name.clone(), value);
                }
            }
            withheld.retain(|name| !spec.env.contains_key(name));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Format 1, which every later release must read.
    const STORED: &str = include_str!("../tests/plan-1.json");

    #[test]
    fn format_1_is_read_whole() {
        let mut plan: StoredPlan = serde_json::from_str(STORED).unwrap();
        assert_eq!(serde_json::to_value(&plan).unwrap(), serde_json::from_str::<serde_json::Value>(STORED).unwrap());
        plan.supply(|task, name| (name == "ONE_KEY").then(|| task.into()));
        let task = plan.tasks[0].to_spec();
        assert_eq!((task.env["ONE_KEY"].as_str(), &task.pass_env[..]), ("sweep", &["OTHER_KEY".to_owned()][..]));
    }
}
