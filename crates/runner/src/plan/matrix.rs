//! One task for each combination of values.

use std::collections::{HashMap, HashSet};

use sandfan_core::Labels;

use crate::plan::Work;
use crate::{Plan, Task};

/// About the bytes that one entry of `after` or `collect` takes.
const LINK: usize = 64;

/// Replaces each task that has a matrix by its members, and its id in `after` and `collect` by theirs.
/// A matrix that is empty or too large stays as it is, for [`Runner::check`](crate::Runner::check) to refuse.
///
/// Fails with the place of the task that takes the plan past [`Plan::MAX_BYTES`], before that memory is taken.
pub(crate) fn expand(tasks: impl IntoIterator<Item = Task>) -> Result<Vec<Task>, usize> {
    let (mut all, mut groups, mut room) = (Vec::new(), HashMap::new(), Plan::MAX_BYTES);
    let mut spend = |bytes: usize, origin| room.checked_sub(bytes).map(|left| room = left).ok_or(origin);
    for (origin, task) in tasks.into_iter().enumerate() {
        let (task, places) = (Task { origin, ..task }, Plan::MAX_TASKS.saturating_sub(all.len()));
        if task.matrix.is_empty() || !(1..=places).contains(&task.combinations()) || !Labels::is_valid(&task.id) {
            spend(task.bytes(), origin)?;
            all.push(task);
            continue;
        }
        spend(task.bytes().saturating_mul(task.combinations()), origin)?;
        let members = members(&task);
        groups.insert(task.id, Vec::from_iter(members.iter().map(|member| member.id.clone())));
        all.extend(members);
    }
    for task in &all {
        spend(task.dependencies().filter_map(|name| groups.get(name)).map(|ids| ids.len() * LINK).sum(), task.origin)?;
    }
    for names in all.iter_mut().flat_map(|task| [&mut task.after, &mut task.collect]) {
        *names = names.drain(..).flat_map(|name| groups.get(&name).cloned().unwrap_or(vec![name])).collect();
    }
    Ok(all)
}

impl Task {
    /// About the bytes that it takes, or that the largest member of its matrix does.
    fn bytes(&self) -> usize {
        let (Work::Prompt { prompt: work, .. } | Work::Shell(work)) = &self.work;
        let texts = [work].into_iter().chain(&self.prepare).chain(&self.verify).chain(self.env.values());
        let filled = |(name, values): &(String, Vec<String>)| {
            (1 + work.matches(&format!("{{{name}}}")).count()) * values.iter().map(String::len).max().unwrap_or(0)
        };
        texts.map(String::len).chain(self.matrix.iter().map(filled)).sum::<usize>() + self.dependencies().count() * LINK
    }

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
        let ids: Vec<_> =
            expand([Task::shell("t", ":").matrix("V", values)]).unwrap().into_iter().map(|task| task.id).collect();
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
