//! The shape of a config file, less its providers, whose keys depend on their kind.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use sandfan_core::{Capability, Gpu, Network};
use sandfan_runner::{AgentOn, Plan};
use serde::Deserialize;
use serde::de::IgnoredAny;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::agents::AgentTable;
use super::sources::NOWHERE;
use super::values::{Names, Parsed};

pub(super) fn as_value(table: Spanned<DeTable<'_>>) -> Spanned<DeValue<'_>> {
    Spanned::new(table.span(), DeValue::Table(table.into_inner()))
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Document {
    // These three are read beforehand. They are here to be suggested.
    #[serde(rename = "version")]
    _version: IgnoredAny,
    #[serde(rename = "providers")]
    _providers: IgnoredAny,
    #[serde(rename = "local_only")]
    _local_only: IgnoredAny,
    pub(super) max_parallel: Option<Parsed<usize>>,
    pub(super) max_cost: Option<Parsed<f64>>,
    pub(super) defaults: TaskTable,
    pub(super) agents: BTreeMap<Spanned<String>, AgentTable>,
    pub(super) task: Vec<Spanned<TaskTable>>,
}

macro_rules! task_table {
    ($($key:ident: $type:ty,)*) => {
        /// A `[[task]]`, or `[defaults]`.
        #[derive(Clone, Default, Deserialize)]
        #[serde(default, deny_unknown_fields, expecting = "a table of task keys")]
        pub(super) struct TaskTable {
            $(pub(super) $key: Option<Spanned<$type>>,)*
        }

        impl TaskTable {
            pub(super) fn span_of(&self, key: &str) -> Option<Range<usize>> {
                [$((stringify!($key), self.$key.as_ref().map(Spanned::span))),*].into_iter().find(|(name, _)| *name == key)?.1
            }

            /// Takes each key that is not set from `defaults`.
            pub(super) fn or(self, defaults: &Self) -> Self {
                Self { $($key: self.$key.or_else(|| defaults.$key.clone()),)* }
            }
        }
    };
}

task_table! {
    id: String,
    prompt: String,
    prompt_file: String,
    run: String,
    agent: String,
    provider: String,
    requires: Names<Capability>,
    fallback: Names,
    retries: u32,
    save_every: Parsed<Duration>,
    collect_within: Parsed<Duration>,
    after: Names,
    collect: Names,
    prepare: String,
    prepare_files: Names,
    cache: bool,
    verify: String,
    timeout: Parsed<Duration>,
    idle_timeout: Parsed<Duration>,
    model: String,
    tools: Names,
    max_turns: Parsed<usize>,
    max_cost: Parsed<f64>,
    install: bool,
    env: BTreeMap<String, Parsed<String>>,
    pass_env: Names,
    max_file_size: Parsed<u64>,
    cpus: f64,
    memory: Parsed<u64>,
    gpu: Parsed<Gpu>,
    network: Network,
    ports: Vec<u16>,
    artifacts: Names,
    agent_on: AgentOn,
    matrix: BTreeMap<Spanned<String>, Vec<Parsed<String>>>,
}

impl TaskTable {
    /// A table for each text from a command line: a prompt for `agent`, or else a shell line.
    pub(super) fn ad_hoc(agent: Option<&str>, texts: &[String]) -> Vec<Spanned<Self>> {
        let given = |text: &str| Some(Spanned::new(NOWHERE, text.to_owned()));
        let table = |(id, text): (String, &String)| match agent {
            Some(agent) => Self { id: given(&id), agent: given(agent), prompt: given(text), ..Self::default() },
            None => Self { id: given(&id), run: given(text), ..Self::default() },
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
