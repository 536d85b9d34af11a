//! Keeps secrets out of task ids, which become the names of branches and folders.

use std::collections::{HashMap, HashSet};

use sandfan_core::{Error, Result};
use sandfan_secrets::Secrets;

use crate::plan::{Plan, first_words};
use crate::settings::Settings;
use crate::spec::TaskSpec;

/// A start for a new id, if the present one was made from a secret: one in its text, or a value of its matrix.
fn safe_stem(task: &TaskSpec, secrets: &Secrets) -> Option<String> {
    let plain = first_words(task.work.text());
    let masked = first_words(&secrets.mask(task.work.text()));
    let is_from_text = task.id.strip_prefix(&plain).is_some_and(|rest| rest.is_empty() || rest.starts_with('-'));
    if is_from_text && plain != masked {
        return Some(masked);
    }
    let mut values = task.caching.axes.iter().filter_map(|name| task.env.get(name));
    if values.any(|value| secrets.are_in(value)) { task.group.clone() } else { None }
}

impl Settings {
    /// Gathers the secrets of `plan`, and renames the tasks whose ids were made from one. Returns these settings
    /// with the secrets, and the plan. An id that was written with a secret in it is an error.
    pub fn hide_secrets(&self, mut plan: Plan) -> Result<(Self, Plan)> {
        // A merge has the secrets of the run that it merges.
        let settings = if self.is_for_merge { self.clone() } else { self.with_secrets_of(&plan.tasks, &[])? };
        let secrets = &settings.secrets;
        let mut taken = HashSet::<String>::from_iter(plan.tasks.iter().map(|task| task.id.to_ascii_lowercase()));
        let mut renamed = HashMap::new();
        for task in &mut plan.tasks {
            if let Some(stem) = safe_stem(task, secrets) {
                let numbered = (1..).map(|number| format!("{stem:.56}-n{number}"));
                let bare = task.group.is_none().then(|| stem.clone());
                let id = bare.into_iter().chain(numbered).find(|id| taken.insert(id.to_ascii_lowercase()));
                let id = id.unwrap_or_default();
                renamed.insert(std::mem::replace(&mut task.id, id.clone()), id);
                if task.group.is_some() {
                    task.group = Some(stem);
                }
                // It has been renamed for good.
                task.caching.axes.retain(|name| !task.env.get(name).is_some_and(|value| secrets.are_in(value)));
            }
            if let Some(name) = secrets.in_id(&task.id) {
                let place = task.origin + 1;
                let message = format!("the id of task number {place} holds the secret {name}: rename it");
                return Err(Error::invalid(message));
            }
        }
        for name in plan.tasks.iter_mut().flat_map(|task| task.after.iter_mut().chain(&mut task.collect)) {
            *name = renamed.get(name).unwrap_or(name).clone();
        }
        Ok((settings, plan))
    }
}
