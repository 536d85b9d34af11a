//! The list of a run's tasks.

use std::collections::{HashMap, HashSet};

use crate::matrix;
use crate::spec::{TaskSpec, words};
use crate::task::Task;

/// The tasks of a run. Tasks that are ready start in this order.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub(crate) tasks: Vec<TaskSpec>,
    /// The place of the task that took it past [`MAX_BYTES`](Self::MAX_BYTES), where building it stopped.
    pub(crate) overflow: Option<usize>,
}

impl Plan {
    /// The most tasks that one plan may have.
    pub const MAX_TASKS: usize = matrix::MAX_TASKS;
    /// The most that its tasks may hold together, once each matrix is expanded: prompts, lines, variables and links.
    pub const MAX_BYTES: usize = matrix::MAX_BYTES;

    /// Makes a task id out of each text: its first words, and a number if that id is taken.
    pub fn ids_for(texts: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<String> {
        let mut taken = HashSet::new();
        let mut id_for = |text: &str| {
            let stem = first_words(text);
            let numbered = (2..).map(|number| format!("{stem}-{number}"));
            std::iter::once(stem.clone()).chain(numbered).find(|id| taken.insert(id.clone())).unwrap_or_default()
        };
        texts.into_iter().map(|text| id_for(text.as_ref())).collect()
    }
}

/// The start of a text, as an id.
pub(crate) fn first_words(text: &str) -> String {
    let mut id = String::new();
    for word in words(text).take(6) {
        if !id.is_empty() && id.len() + word.len() >= 40 {
            break;
        }
        id += &format!("-{:.40}", word.to_ascii_lowercase());
    }
    id.strip_prefix('-').unwrap_or("task").into()
}

/// For each task, one more than the greatest depth among those that it waits for. It is 0 if they lead to a cycle.
pub fn depths(tasks: &[TaskSpec]) -> Vec<usize> {
    let positions: HashMap<_, _> = tasks.iter().enumerate().map(|(index, task)| (&task.id, index)).collect();
    let mut waiters = vec![Vec::new(); tasks.len()];
    let mut unmet = vec![0; tasks.len()];
    for (index, task) in tasks.iter().enumerate() {
        for &earlier in task.dependencies().filter_map(|name| positions.get(name)) {
            waiters[earlier].push(index);
            unmet[index] += 1;
        }
    }
    let mut depths = vec![0; tasks.len()];
    let mut ready = Vec::from_iter((0..tasks.len()).filter(|&index| unmet[index] == 0));
    while let Some(next) = ready.pop() {
        let earlier = tasks[next].dependencies().filter_map(|name| positions.get(name));
        depths[next] = 1 + earlier.map(|&index| depths[index]).max().unwrap_or(0);
        for &index in &waiters[next] {
            unmet[index] -= 1;
            if unmet[index] == 0 {
                ready.push(index);
            }
        }
    }
    depths
}

/// Each task with its entry in `states`, after all the tasks that it waits for.
pub fn in_order<'a, State>(tasks: &'a [TaskSpec], states: &'a [State]) -> Vec<(&'a TaskSpec, &'a State)> {
    let mut order = Vec::from_iter(depths(tasks).into_iter().zip(tasks.iter().zip(states)));
    order.sort_by_key(|(depth, _)| *depth);
    order.into_iter().map(|(_, task)| task).collect()
}

impl FromIterator<Task> for Plan {
    fn from_iter<I: IntoIterator<Item = Task>>(tasks: I) -> Self {
        match matrix::expand(tasks.into_iter().map(TaskSpec::from)) {
            Ok(tasks) => Self { tasks, overflow: None },
            Err(origin) => Self { tasks: Vec::new(), overflow: Some(origin) },
        }
    }
}

impl From<Plan> for Vec<TaskSpec> {
    fn from(plan: Plan) -> Self {
        plan.tasks
    }
}

impl AsRef<[TaskSpec]> for Plan {
    fn as_ref(&self) -> &[TaskSpec] {
        &self.tasks
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_short_safe_and_distinct() {
        let long = "x".repeat(100);
        let texts = ["Fix the login bug!", "add /users", "add users", "add users 2", "日本語", "", &long];
        let ids = ["fix-the-login-bug", "add-users", "add-users-2", "add-users-2-2", "task", "task-2", &long[..40]];
        assert_eq!(Plan::ids_for(texts), ids);
    }

    #[test]
    fn a_task_that_leads_to_a_cycle_has_no_depth() {
        let links = [("first", None), ("second", Some("first")), ("outside", Some("loop")), ("loop", Some("loop"))];
        let task = |(id, after): (&str, Option<&str>)| TaskSpec {
            id: id.into(),
            after: after.into_iter().map(Into::into).collect(),
            ..TaskSpec::default()
        };
        assert_eq!(depths(&links.map(task)), [1, 2, 0, 0]);
    }
}
