//! What happens before a new run's first task.

use std::sync::Arc;

use sandfan_core::{Context, Result};
use sandfan_plan::{Plan, RunPlan, Settings, preview};

use crate::context::RunContext;
use crate::dispatch::Dispatcher;
use crate::host::Host;
use crate::run::Run;
use crate::store::event::Event;
use crate::store::recorder::Recorder;
use crate::store::runs::Runs;

/// Checks the plan, the base, the agents' credentials and each provider in use, and starts the run in the background.
pub async fn start(settings: &Settings, plan: Plan, host: Arc<dyn Host>) -> Result<Run> {
    settings.check(&plan)?;
    let (settings, plan) = settings.hide_secrets(plan)?;
    let tasks = Vec::from(plan);
    let repo = settings.repo.clone();
    let (refs, (base, left_out)) = tokio::try_join!(repo.refs(), settings.resolve_base())?;
    let against = settings.resolve_against(&tasks, &base).await?;
    let routed = Vec::from_iter(tasks.iter().map(|task| (task, settings.route(task).unwrap_or_default().providers)));
    settings.check_credentials(&routed)?;
    let down = Settings::check_providers(&routed).await?;
    let parallel = settings.parallel_for(&routed);

    let plan = RunPlan {
        against,
        max_cost: settings.max_cost,
        refs: Some(refs),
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
