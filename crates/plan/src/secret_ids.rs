//! Keeps secrets out of task ids, which become the names of branches and folders.

use std::collections::{HashMap, HashSet};

use sandfan_core::{Error, Result};
use sandfan_secrets::Secrets;

use crate::plan::Plan;
use crate::settings::Settings;
use crate::spec::TaskSpec;

/// A start for a new id, if the present one was made from a secret.
fn safe_stem(task: &TaskSpec, secrets: &Secrets) -> Option<String> {
    let text = task.work.text();
    let made_from = |text: &str| Plan::ids_for([text]).remove(0);
    let (plain, masked) = (made_from(text), made_from(&secrets.mask(text)));
    let has_secret_value =
        task.caching.axes.iter().any(|name| task.env.get(name).is_some_and(|value| secrets.are_in(value)));
    let suffix = task.id.strip_prefix(&plain).filter(|suffix| suffix.is_empty() || suffix.starts_with('-'));
    match &task.group {
        _ if suffix.is_some() && plain != masked => Some(masked),
        Some(group) if has_secret_value => Some(group.clone()),
        _ => None,
    }
}

impl Settings {
    /// Gathers the secrets of `plan`, and renames the tasks whose ids were made from one. Returns these settings
    /// with the secrets, and the plan. An id that was written with a secret in it is an error.
    pub fn hide_secrets(&self, plan: Plan) -> Result<(Self, Plan)> {
        // A merge has the secrets of the run that it merges.
        let settings = if self.is_for_merge { self.clone() } else { self.with_secrets_of(&plan.tasks, &[])? };
        let plan = plan.without_secrets_in_ids(&settings.secrets)?;
        Ok((settings, plan))
    }
}

impl Plan {
    fn without_secrets_in_ids(mut self, secrets: &Secrets) -> Result<Self> {
        let mut taken = HashSet::<String>::from_iter(self.tasks.iter().map(|task| task.id.to_ascii_lowercase()));
        let mut renamed = HashMap::new();
        for task in &mut self.tasks {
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
                return Err(Error::invalid(format!(
                    "the id of task number {place} holds the secret {name}: rename it"
                )));
            }
        }
        for name in self.tasks.iter_mut().flat_map(|task| task.after.iter_mut().chain(&mut task.collect)) {
            *name = renamed.get(name).unwrap_or(name).clone();
        }
        Ok(self)
    }
}
