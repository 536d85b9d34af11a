//! The shape of a config file, less its providers, whose keys depend on their kind.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use sandfan_core::{Capability, Gpu, Network};
use serde::Deserialize;
use serde::de::IgnoredAny;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::agents::AgentTable;
use super::sources::{NOWHERE, given};
use super::values::{Names, Parsed};
use crate::runner::{AgentOn, Plan};

pub(super) fn as_value(table: Spanned<DeTable<'_>>) -> Spanned<DeValue<'_>> {
    Spanned::new(table.span(), DeValue::Table(table.into_inner()))
}

/// A config or plan file for sandfan.
#[derive(Default, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub(super) struct Document {
    // These three are read beforehand. They are here to be suggested and described.
    /// The version of this format, 1.
    #[serde(rename = "version")]
    #[cfg_attr(feature = "schema", schemars(with = "u8", range(min = 1, max = 1)))]
    _version: IgnoredAny,
    #[serde(rename = "providers")]
    #[cfg_attr(feature = "schema", schemars(with = "()"))]
    _providers: IgnoredAny,
    /// Forbids every provider that takes code off this machine. No later source can lift it.
    #[serde(rename = "local_only")]
    #[cfg_attr(feature = "schema", schemars(with = "bool"))]
    _local_only: IgnoredAny,
    /// How many tasks run at once.
    pub(super) max_parallel: Option<Parsed<usize>>,
    /// What all of a run's agents may cost together, in US dollars.
    pub(super) max_cost: Option<Parsed<f64>>,
    /// Values for the keys that a task leaves out.
    pub(super) defaults: TaskTable,
    /// Agents, by name: any program, or settings for a built-in one.
    #[cfg_attr(feature = "schema", schemars(with = "BTreeMap<String, AgentTable>"))]
    pub(super) agents: BTreeMap<Spanned<String>, AgentTable>,
    /// The tasks.
    #[cfg_attr(feature = "schema", schemars(with = "Vec<TaskTable>"))]
    pub(super) task: Vec<Spanned<TaskTable>>,
}

macro_rules! task_table {
    (@first $first:ty, $($rest:ty,)*) => { $first };
    ($(#[doc = $doc:literal] $key:ident: $type:ty $(as $shown:ty)?,)*) => {
        /// A `[[task]]`, or `[defaults]`.
        #[derive(Clone, Default, Deserialize)]
        #[serde(default, deny_unknown_fields, expecting = "a table of task keys")]
        pub(super) struct TaskTable {
            $(pub(super) $key: Option<Spanned<$type>>,)*
        }

        #[cfg(feature = "schema")]
        impl TaskTable {
            /// Each key, with its description and its schema.
            pub(super) fn keys(generator: &mut schemars::SchemaGenerator) -> Vec<(&'static str, &'static str, schemars::Schema)> {
                vec![$((stringify!($key), $doc, generator.subschema_for::<task_table!(@first $($shown,)? $type,)>())),*]
            }
        }

        impl TaskTable {
            pub(super) fn span_of(&self, key: &str) -> Option<Range<usize>> {
                match key {
                    $(stringify!($key) => self.$key.as_ref().map(Spanned::span),)*
                    _ => None,
                }
            }

            /// Takes each key that is not set from `defaults`.
            pub(super) fn or(self, defaults: &Self) -> Self {
                Self { $($key: self.$key.or_else(|| defaults.$key.clone()),)* }
            }
        }
    };
}

task_table! {
    /// A name that is unique in the plan, and safe in a branch's name.
    id: String,
    /// What to ask the agent.
    prompt: String,
    /// A file that holds the prompt, relative to this one.
    prompt_file: String,
    /// A line for `sh -c`, in place of a prompt.
    run: String,
    /// The folder of the repository in which it works. The root by default.
    dir: String,
    /// Who gets the prompt.
    agent: String,
    /// Where it runs. `worktree` by default.
    provider: String,
    /// The capabilities that its provider must have.
    requires: Names<Capability>,
    /// The providers to go to if the first fails it.
    fallback: Names,
    /// How many more tries it gets on each provider that fails it.
    retries: u32,
    /// How often remote work is fetched. Five minutes by default.
    save_every: Parsed<Duration>,
    /// How long a cloud workspace waits for a runner. A day by default.
    collect_within: Parsed<Duration>,
    /// The tasks whose merged work it starts from.
    after: Names,
    /// The tasks whose results it gets under `$SANDFAN_INPUTS`, whatever their outcome.
    collect: Names,
    /// A shell line that runs first. What it changes stays off the branch.
    prepare: String,
    /// Globs of the only files that `prepare` depends on.
    prepare_files: Names,
    /// Whether it may start from a snapshot of its set-up. On by default.
    cache: bool,
    /// A shell line that must pass once the work is saved.
    verify: String,
    /// The limit for each step, such as "30m".
    timeout: Parsed<Duration>,
    /// How long the work may print nothing.
    idle_timeout: Parsed<Duration>,
    /// The agent's model.
    model: String,
    /// The only tools that the agent has.
    tools: Names,
    /// The most turns that the agent takes for one message.
    max_turns: Parsed<usize>,
    /// The most that the agent may cost, in US dollars.
    max_cost: Parsed<f64>,
    /// Whether a missing agent is installed in a sandbox. On by default.
    install: bool,
    /// Variables to set.
    env: BTreeMap<String, Parsed<String>>,
    /// The names of your own variables to pass on.
    pass_env: Names,
    /// A new file above this size comes back as an artifact. "50MB" by default.
    max_file_size: Parsed<u64>,
    /// The most CPU time, in cores.
    cpus: f64,
    /// The most memory, such as "4GB".
    memory: Parsed<u64>,
    /// A GPU: "A100", "H100:2", or a count.
    gpu: Parsed<Gpu>,
    /// What commands may connect to.
    network: Network,
    /// The ports that must be reachable.
    ports: Vec<u16>,
    /// Globs of files that come back beside the branch.
    artifacts: Names,
    /// Where the agent runs.
    agent_on: AgentOn,
    /// Lists of values by name. It makes one task for each combination.
    matrix: BTreeMap<Spanned<String>, Vec<Parsed<String>>> as BTreeMap<String, Vec<Parsed<String>>>,
}

impl TaskTable {
    /// A table for each text from a command line, typed in `dir`: a prompt for `agent`, or else a shell line.
    pub(super) fn ad_hoc(agent: Option<&str>, texts: &[String], dir: Option<&str>) -> Vec<Spanned<Self>> {
        let table = |(id, text): (String, &String)| {
            let common = Self { id: given(id), dir: dir.map(String::from).and_then(given), ..Self::default() };
            match agent {
                Some(agent) => Self { agent: given(agent.into()), prompt: given(text.clone()), ..common },
                None => Self { run: given(text.clone()), ..common },
            }
        };
        Plan::ids_for(texts).into_iter().zip(texts).map(|pair| Spanned::new(NOWHERE, table(pair))).collect()
    }
}

// `env` may hold secrets.
impl std::fmt::Debug for TaskTable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("TaskTable").field("id", &self.id).finish_non_exhaustive()
    }
}
