//! What each task of a plan would run with.

use serde::{Deserialize, Serialize};

use crate::plan::depths;
use crate::settings::Settings;
use crate::spec::TaskSpec;

/// What the journal keeps about a task from the start. It holds no prompt and no variable.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PlannedTask {
    /// Its id.
    pub id: String,
    /// The name of its provider.
    pub provider: String,
    /// The name of its agent, or `shell`.
    pub agent: String,
    /// The [kind](sandfan_agents::Agent::kind) of its agent, which says how to read its output.
    pub agent_kind: Option<String>,
    /// The tasks that it waits for.
    pub waits_for: Vec<String>,
    /// 1 if it waits for none, and otherwise one more than the highest among them.
    #[serde(default)]
    pub stage: usize,
    /// Why it has that provider.
    #[serde(default)]
    pub why: String,
    /// The providers that it goes to if that one fails it, in order.
    #[serde(default)]
    pub fallback: Vec<String>,
}

/// Describes each task of a checked plan.
pub fn preview(settings: &Settings, tasks: &[TaskSpec]) -> Vec<PlannedTask> {
    let describe = |(task, depth): (&TaskSpec, usize)| {
        let route = settings.route(task).unwrap_or_default();
        let mut names = route.providers.iter().map(|named| named.name.clone());
        PlannedTask {
            id: task.id.clone(),
            provider: names.next().unwrap_or_default(),
            agent: task.agent_name().into(),
            agent_kind: settings.agent_of(task).map(|agent| agent.kind().into()),
            waits_for: task.dependencies().cloned().collect(),
            stage: depth,
            why: [vec![route.why], route.passed_over].concat().join("; "),
            fallback: names.collect(),
        }
    };
    tasks.iter().zip(depths(tasks)).map(describe).collect()
}
