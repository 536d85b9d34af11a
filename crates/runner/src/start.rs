//! What happens before a new run's first task.

use std::sync::Arc;

use sandfan_core::{Context, Error, Hint, ObjectId, Result};
use sandfan_plan::{Plan, RunPlan, Settings, TaskSpec, depths};

use crate::context::RunContext;
use crate::dispatch::Dispatcher;
use crate::host::Host;
use crate::run::Run;
use crate::store::event::{Event, PlannedTask};
use crate::store::recorder::Recorder;
use crate::store::runs::Runs;

/// Checks the plan, the base, the agents' credentials and each provider in use, and starts the run in the background.
pub async fn start(settings: &Settings, plan: Plan, host: Arc<dyn Host>) -> Result<Run> {
    settings.check(&plan)?;
    let (settings, plan) = settings.hide_secrets(plan)?;
    let tasks = Vec::from(plan);
    let repo = settings.repo.clone();
    let (refs, (base, left_out)) = tokio::try_join!(repo.refs(), resolve_base(&settings))?;
    let against = resolve_against(&settings, &tasks, &base).await?;
    let routed = Vec::from_iter(tasks.iter().map(|task| (task, settings.route(task).unwrap_or_default().providers)));
    settings.check_credentials(&routed)?;
    let down = Settings::check_providers(&routed).await?;
    let parallel = settings.parallel_for(&routed);

    let plan = RunPlan {
        against,
        max_cost: settings.max_cost,
        refs: Some(refs.into()),
        base_is_loose: settings.base.is_none() || settings.is_for_merge,
        functions: settings.functions.keys().cloned().collect(),
        settings,
        tasks,
    };
    let cannot_write = || format!("cannot write to {}", repo.state_dir().display());
    let stored = Runs::new(&repo).create(&plan).context(cannot_write)?;
    let first = Event::RunStarted { base, tasks: preview(&plan.settings, &plan.tasks) };
    let (recorder, events) = Recorder::create(&stored, first).context(cannot_write)?;
    if let Some((text, hint)) = left_out {
        recorder.notice(None, text, hint);
    }
    for text in plan.settings.notices(&plan.tasks) {
        recorder.notice(None, text, None);
    }
    let run = RunContext::new(plan, stored, recorder, parallel)?;
    Ok(Run::spawn(run.clone(), Dispatcher::new(run, host, down), events))
}

/// What each task of a checked plan would run with.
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

/// The base, and a notice of the changes that the user may expect in it.
async fn resolve_base(settings: &Settings) -> Result<(ObjectId, Option<(String, Option<Hint>)>)> {
    let repo = &settings.repo;
    match settings.base.as_deref() {
        Some("HEAD") => {
            let (head, is_dirty) = tokio::join!(repo.resolve("HEAD"), repo.is_dirty());
            let text = "the checkout has uncommitted changes, which tasks do not see";
            Ok((head?, is_dirty.unwrap_or(false).then(|| (text.into(), Some(Hint::IncludeUncommitted)))))
        }
        Some(rev) => Ok((repo.resolve(rev).await?, None)),
        None => {
            repo.resolve("HEAD").await?;
            Ok((repo.commit_checkout().await?, repo.uncaptured_changes().await?.map(|text| (text, None))))
        }
    }
}

async fn resolve_against(settings: &Settings, tasks: &[TaskSpec], base: &ObjectId) -> Result<Option<ObjectId>> {
    let Some(rev) = &settings.against else { return Ok(None) };
    let against = settings.repo.resolve(rev).await?;
    if tasks.iter().all(|task| task.after.is_empty()) && settings.repo.is_ancestor(base, &against).await? {
        return Err(Error::invalid(format!("the base adds nothing to {rev} to review")).with_hint(Hint::ChooseBase));
    }
    Ok(Some(against))
}
