//! Gives out the slots of a run and of its providers, to the task that has waited longest.

use std::collections::{BTreeMap, HashMap, VecDeque};

use sandfan_plan::NamedProvider;

/// Tasks are known by their place in the plan.
pub(super) struct Queue {
    /// How many tasks may run at once.
    limit: usize,
    lines: BTreeMap<String, Line>,
    /// The provider of each task that holds a slot.
    running: HashMap<usize, String>,
    /// The provider of each task that is in a line.
    waiting: HashMap<usize, String>,
    /// How many tasks have ever joined a line.
    arrivals: u64,
}

/// The tasks of one provider.
#[derive(Default)]
struct Line {
    limit: Option<usize>,
    running: usize,
    /// Each task, after the number of its arrival.
    waiting: VecDeque<(u64, usize)>,
}

impl Queue {
    pub(super) fn new(limit: usize, providers: &[NamedProvider]) -> Self {
        let line = |named: &NamedProvider| (named.name.clone(), Line { limit: named.max_parallel, ..Line::default() });
        let lines = providers.iter().map(line).collect();
        Self { limit: limit.max(1), lines, running: HashMap::new(), waiting: HashMap::new(), arrivals: 0 }
    }

    pub(super) fn is_waiting(&self, task: usize) -> bool {
        self.waiting.contains_key(&task)
    }

    pub(super) fn join(&mut self, task: usize, provider: &str) {
        self.arrivals += 1;
        self.lines.entry(provider.into()).or_default().waiting.push_back((self.arrivals, task));
        self.waiting.insert(task, provider.into());
    }

    /// Gives a task a slot, whatever the limits.
    pub(super) fn occupy(&mut self, task: usize, provider: &str) {
        self.leave(task);
        self.lines.entry(provider.into()).or_default().running += 1;
        self.running.insert(task, provider.into());
    }

    /// Takes a task out of its line, or frees its slot.
    pub(super) fn leave(&mut self, task: usize) {
        if let Some(line) = self.running.remove(&task).and_then(|provider| self.lines.get_mut(&provider)) {
            line.running -= 1;
        }
        if let Some(line) = self.waiting.remove(&task).and_then(|provider| self.lines.get_mut(&provider))
            && let Some(position) = line.waiting.iter().position(|(_, other)| *other == task)
        {
            line.waiting.remove(position);
        }
    }

    /// Gives the next task a slot, if there is one for it.
    pub(super) fn admit(&mut self) -> Option<usize> {
        if self.running.len() >= self.limit {
            return None;
        }
        let with_room = self.lines.values().filter(|line| line.limit.is_none_or(|limit| line.running < limit.max(1)));
        let (_, task) = *with_room.filter_map(|line| line.waiting.front()).min()?;
        self.occupy(task, &self.waiting[&task].clone());
        Some(task)
    }
}
