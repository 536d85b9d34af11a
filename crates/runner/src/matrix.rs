//! One task for each combination of values.

use std::collections::{HashMap, HashSet};

use sandfan_core::Labels;

use crate::plan::Work;
use crate::{Plan, Task};

/// Replaces each task that has a matrix by its members, and its id in `after` and `collect` by theirs.
/// A matrix that is empty or too large stays as it is, for [`Runner::check`](crate::Runner::check) to refuse.
pub(crate) fn expand(tasks: impl IntoIterator<Item = Task>) -> Vec<Task> {
    let (mut all, mut groups) = (Vec::new(), HashMap::new());
    for (origin, task) in tasks.into_iter().enumerate() {
        let (task, room) = (Task { origin, ..task }, Plan::MAX_TASKS.saturating_sub(all.len()));
        if task.matrix.is_empty() || !(1..=room).contains(&task.combinations()) || !Labels::is_valid(&task.id) {
            all.push(task);
            continue;
        }
        let members = members(&task);
        groups.insert(task.id, Vec::from_iter(members.iter().map(|member| member.id.clone())));
        all.extend(members);
    }
    for names in all.iter_mut().flat_map(|task| [&mut task.after, &mut task.collect]) {
        *names = names.drain(..).flat_map(|name| groups.get(&name).cloned().unwrap_or(vec![name])).collect();
    }
    all
}

impl Task {
    pub(crate) fn combinations(&self) -> usize {
        self.matrix.iter().fold(1, |count: usize, (_, values)| count.saturating_mul(values.len()))
    }
}

/// The last name varies fastest.
fn members(task: &Task) -> Vec<Task> {
    let (bare, mut taken) = (Task { matrix: Vec::new(), group: Some(task.id.clone()), ..task.clone() }, HashSet::new());
    let member = |number: usize| {
        let mut rest = number;
        let pick = |(name, values): &'_ (String, Vec<String>)| {
            let value = values[rest % values.len()].clone();
            rest /= values.len();
            (name.clone(), value)
        };
        let mut chosen: Vec<_> = task.matrix.iter().rev().map(pick).collect();
        chosen.reverse();
        let mut member = bare.clone();
        member.id = chosen.iter().fold(task.id.clone(), |id, (_, value)| format!("{id}-{}", slug(value)));
        if !Labels::is_valid(&member.id) || !taken.insert(member.id.to_ascii_lowercase()) {
            member.id = format!("{:.56}-n{}", member.id.replace("..", "-"), number + 1);
        }
        if let Work::Prompt { prompt, .. } = &mut member.work {
            *prompt = fill(prompt, &chosen);
        }
        member.caching.axes.extend(chosen.iter().map(|(name, _)| name.clone()));
        member.env.extend(chosen);
        member
    };
    (0..task.combinations()).map(member).collect()
}

fn slug(value: &str) -> String {
    let safe = |char: char| if char.is_ascii_alphanumeric() || "-_.".contains(char) { char } else { '-' };
    value.chars().take(64).map(safe).collect()
}

/// Replaces each `{NAME}` once, so that a value stays text. Other braces are left alone.
fn fill(prompt: &str, values: &[(String, String)]) -> String {
    let mut parts = prompt.split('{');
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |filled, part| {
        let known = values.iter().find_map(|(name, value)| Some((value, part.strip_prefix(name)?.strip_prefix('}')?)));
        match known {
            Some((value, rest)) => filled + value + rest,
            None => filled + "{" + part,
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_safe_and_distinct_whatever_the_values() {
        let long = "x".repeat(100);
        let values = ["0.1", "org/model", "org model", "A", "a", "", "..", "x.lock", "é", &long];
        let ids: Vec<_> = expand([Task::shell("t", ":").matrix("V", values)]).into_iter().map(|task| task.id).collect();
        assert_eq!(ids[..5], ["t-0.1", "t-org-model", "t-org-model-n3", "t-A", "t-a-n5"]);
        assert!(
            ids.iter().all(|id| Labels::is_valid(id)) && HashSet::<&String>::from_iter(&ids).len() == 10,
            "{ids:?}"
        );
    }

    #[test]
    fn a_value_is_put_in_once_and_other_braces_stay() {
        let values = [("A".to_owned(), "{B}".to_owned()), ("B".to_owned(), "b".to_owned())];
        assert_eq!(fill("{A} {{B}} {C} {A", &values), "{B} {b} {C} {A");
    }
}
