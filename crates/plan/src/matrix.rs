//! One task for each combination of values.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;
use sandfan_core::Labels;

use crate::spec::{TaskSpec, Work};

pub(crate) const MAX_TASKS: usize = 10_000;
pub(crate) const MAX_BYTES: usize = 256 * 1024 * 1024;
/// About the bytes that one entry of `after` or `collect` takes.
const LINK: usize = 64;

/// Replaces each task that has a matrix by its members, and its id in `after` and `collect` by theirs.
/// A matrix that is empty or too large stays as it is, for the plan's check to refuse.
///
/// Fails with the place of the task that takes the plan past [`MAX_BYTES`], before that memory is taken.
pub(crate) fn expand(tasks: impl IntoIterator<Item = TaskSpec>) -> Result<Vec<TaskSpec>, usize> {
    let mut all = Vec::new();
    let mut groups = HashMap::new();
    let mut room = MAX_BYTES;
    let mut spend = |bytes: usize, origin| {
        room = room.checked_sub(bytes).ok_or(origin)?;
        Ok::<_, usize>(())
    };
    for (origin, task) in tasks.into_iter().enumerate() {
        let task = TaskSpec { origin, ..task };
        let places = MAX_TASKS.saturating_sub(all.len());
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

impl TaskSpec {
    /// About the bytes that it takes, or that the largest member of its matrix does.
    fn bytes(&self) -> usize {
        let filled = |(name, values): &(String, Vec<String>)| {
            let uses: usize = self.texts().map(|text| text.matches(&format!("{{{name}}}")).count()).sum();
            (1 + uses) * values.iter().map(String::len).max().unwrap_or(0)
        };
        self.texts().map(str::len).chain(self.matrix.iter().map(filled)).sum::<usize>()
            + self.dependencies().count() * LINK
    }

    /// Puts a member's values in its texts and names.
    fn fill(&mut self, values: &[(String, String)]) {
        let mut texts = Vec::new();
        let mut lines = Vec::from_iter(self.prepare.iter_mut().chain(&mut self.verify));
        match &mut self.work {
            Work::Prompt { agent, prompt } => texts.extend([agent, prompt]),
            Work::Shell(line) => lines.push(line),
        }
        texts.extend(self.limits.model.iter_mut().chain(self.limits.tools.iter_mut().flatten()));
        texts.extend(self.provider.iter_mut().chain(&mut self.resilience.fallback));
        texts.extend(self.env.values_mut().chain([&mut self.folders.dir]));
        texts.extend(self.artifacts.iter_mut().chain(&mut self.caching.files));
        for text in texts {
            *text = fill(text, values, |_| true);
        }
        // A value that the shell would read stays out of a line, and the plan's check then refuses it.
        let for_the_shell = Vec::from_iter(values.iter().filter(|(_, value)| is_plain_word(value)).cloned());
        for line in lines {
            *line = fill(line, &for_the_shell, |before| !before.ends_with('$'));
        }
        let slugs = Vec::from_iter(values.iter().map(|(name, value)| (name.clone(), slug(value))));
        for id in self.after.iter_mut().chain(&mut self.collect) {
            *id = fill(id, &slugs, |_| true);
        }
    }

    /// The name of a matrix value that one of its shell lines asks for, and that could not be put there.
    pub(crate) fn unfilled(&self) -> Option<(&'static str, &String)> {
        let is_in = |line: &str, name: &String| {
            let is_unfit = self.env.get(name).is_some_and(|value| !is_plain_word(value));
            is_unfit && line.match_indices(&format!("{{{name}}}")).any(|(at, _)| !line[..at].ends_with('$'))
        };
        self.shell_lines().find_map(|(key, line)| Some((key, self.caching.axes.iter().find(|name| is_in(line, name))?)))
    }

    fn combinations(&self) -> usize {
        self.matrix.iter().fold(1, |count: usize, (_, values)| count.saturating_mul(values.len()))
    }
}

/// The last name varies fastest.
fn members(task: &TaskSpec) -> Vec<TaskSpec> {
    let bare = TaskSpec { matrix: Vec::new(), group: Some(task.id.clone()), ..task.clone() };
    let mut taken = HashSet::new();
    let member = |(number, chosen): (usize, Vec<(String, String)>)| {
        let mut member = bare.clone();
        member.id = chosen.iter().fold(task.id.clone(), |id, (_, value)| format!("{id}-{}", slug(value)));
        if !Labels::is_valid(&member.id) || !taken.insert(member.id.to_ascii_lowercase()) {
            member.id = format!("{:.56}-n{}", member.id.replace("..", "-"), number + 1);
        }
        member.fill(&chosen);
        member.caching.axes.extend(chosen.iter().map(|(name, _)| name.clone()));
        member.env.extend(chosen);
        member
    };
    let axes = task.matrix.iter().map(|(name, values)| values.iter().map(|value| (name.clone(), value.clone())));
    axes.multi_cartesian_product().enumerate().map(member).collect()
}

fn slug(value: &str) -> String {
    let safe = |char: char| if char.is_ascii_alphanumeric() || "-_.".contains(char) { char } else { '-' };
    value.chars().take(64).map(safe).collect()
}

/// Whether a shell takes it as the same one word, in quotes or not.
fn is_plain_word(value: &str) -> bool {
    !value.is_empty() && value.chars().all(|char| char.is_alphanumeric() || "-_./:=+,@%".contains(char))
}

/// Replaces each `{NAME}` once, so that a value stays text. Other braces are left alone, and so are those that
/// `may_follow` refuses, given the text before them.
fn fill(text: &str, values: &[(String, String)], may_follow: fn(&str) -> bool) -> String {
    let mut parts = text.split('{');
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |filled, part| {
        let known = values.iter().find_map(|(name, value)| Some((value, part.strip_prefix(name)?.strip_prefix('}')?)));
        match known {
            Some((value, rest)) if may_follow(&filled) => filled + value + rest,
            _ => filled + "{" + part,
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
        let ids: Vec<_> = expand([crate::Task::shell("t", ":").matrix("V", values).into()])
            .unwrap()
            .into_iter()
            .map(|task| task.id)
            .collect();
        assert_eq!(ids[..5], ["t-0.1", "t-org-model", "t-org-model-n3", "t-A", "t-a-n5"]);
        assert!(
            ids.iter().all(|id| Labels::is_valid(id)) && HashSet::<&String>::from_iter(&ids).len() == 10,
            "{ids:?}"
        );
    }

    #[test]
    fn a_value_is_put_in_once_and_other_braces_stay() {
        let values = [("A".to_owned(), "{B}".to_owned()), ("B".to_owned(), "b".to_owned())];
        assert_eq!(fill("{A} {{B}} {C} {A", &values, |_| true), "{B} {b} {C} {A");
    }
}
