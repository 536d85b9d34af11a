//! Finds a project's runs, and acts on them whether or not they have a runner.

use std::time::Duration;

use crate::runner::{
    GcReport, Merge, MergeReport, Plan, PullRequest, PullRequests, Run, RunState, Runner, Runs, StoredPlan, StoredRun,
    TaskDiff, TaskState,
};
use crate::{Error, Project, Result};

/// How long to wait before trying again, when two processes want one run.
const BACK_OFF: Duration = Duration::from_millis(50);

/// How [`Project::resume`] goes on with a run.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct ResumeOptions {
    /// Whether each task that has not succeeded starts over.
    pub failed: bool,
    /// How many tasks run at once, if not as many as before.
    pub parallel: Option<usize>,
}

/// What [`Project::cancel`] did.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Cancellation {
    /// Whether there was nothing to stop or to save.
    pub had_ended: bool,
    /// Whether there is nothing more to stop or to save.
    pub is_complete: bool,
    /// What became of the workspaces, if the run had no runner.
    pub cleanup: GcReport,
    /// The run afterwards.
    pub state: RunState,
}

impl Project {
    /// Starts a plan, with the config's providers and agents. [`runner`](Self::runner) offers more settings.
    pub async fn run(&self, plan: Plan) -> Result<Run> {
        self.runner(&self.config()?)?.start(plan).await
    }

    /// The repository's runs.
    pub fn runs(&self) -> Result<Runs> {
        self.repo().map(Runs::new)
    }

    /// The task `RUN/ID`. A bare `ID` means the live run that has it, or else the latest that does.
    pub fn find_task(&self, name: &str) -> Result<(StoredRun, TaskState)> {
        let runs = self.runs()?;
        let mut live = runs.live()?;
        live.retain(|run| run.state().is_ok_and(|state| state.task(name).is_some()));
        match at_most_one(live, &format!("RUN/{name}"))? {
            Some(run) => runs.find_task(&format!("{}/{name}", run.id())),
            None => runs.find_task(name),
        }
    }

    /// The run with this id, or [a task](Self::find_task) and its run. No name means the live run, or else the latest.
    pub fn find_run_or_task(&self, name: Option<&str>) -> Result<(StoredRun, Option<String>)> {
        let runs = self.runs()?;
        match (name, runs.find(name)) {
            (None, latest) => Ok((at_most_one(runs.live()?, "RUN")?.map_or(latest, Ok)?, None)),
            (Some(_), Ok(run)) => Ok((run, None)),
            (Some(name), Err(_)) => self.find_task(name).map(|(run, task)| (run, Some(task.id))),
        }
    }

    /// The one run that `names` are in, and the ids of tasks among them. Each is `ID`, `RUN/ID` or `RUN`.
    pub fn select(&self, names: &[String]) -> Result<(StoredRun, Vec<String>)> {
        let runs = self.runs()?;
        let (mut named_runs, mut ids) = (Vec::new(), Vec::new());
        for name in names {
            if let Ok(run) = runs.find(Some(name)) {
                named_runs.push(run);
            } else if let Some((run, id)) = name.split_once('/') {
                named_runs.push(runs.find(Some(run))?);
                ids.push(id.to_owned());
            } else {
                ids.push(name.clone());
            }
        }
        named_runs.dedup_by(|one, other| one.id() == other.id());
        let run = match &named_runs[..] {
            [one, other, ..] => {
                let both = format!("{} and {}", one.id(), other.id());
                return Err(Error::invalid(format!("take one run at a time, not both {both}")));
            }
            [run] => run.clone(),
            // The name of a matrix is not that of a task, so it may not be found.
            [] => match ids.first().map(|id| runs.find_task(id)) {
                Some(Ok((run, _))) => run,
                _ => runs.find(None)?,
            },
        };
        Ok((run, ids))
    }

    /// Goes on with a run whose runner has died, as [`Runner::resume`] does. Returns `None` if it has a runner.
    pub async fn resume(&self, run: &StoredRun, options: ResumeOptions) -> Result<Option<Run>> {
        let (runner, mut plan) = self.reload(run)?;
        if let Some(tasks) = options.parallel {
            plan.set_parallel(tasks);
        }
        if options.failed { runner.resume_failed(run, plan).await } else { runner.resume(run, plan).await }
    }

    /// Gives a task's agent a message. Returns `None` if a live runner took it. Otherwise this process takes the
    /// run over, and must wait for the [`Run`].
    pub async fn send(&self, run: &StoredRun, task: &str, message: &str) -> Result<Option<Run>> {
        while !run.send(task, message).await? {
            let (runner, plan) = self.reload(run)?;
            if let Some(reopened) = runner.follow_up(run, plan, task, message).await? {
                return Ok(Some(reopened));
            }
            tokio::time::sleep(BACK_OFF).await;
        }
        Ok(None)
    }

    /// Stops one task or a whole run, live or dead, and waits until the work is saved.
    pub async fn cancel(&self, run: &StoredRun, task: Option<&str>) -> Result<Cancellation> {
        let was_live = run.is_live();
        let is_open = |known: &TaskState| !known.status.has_ended() || (known.has_unsaved_work() && !was_live);
        let is_chosen = |known: &&TaskState| task.is_none_or(|id| id == known.id);
        let is_over = |state: &RunState| !state.tasks.iter().filter(is_chosen).any(is_open);

        let had_ended = is_over(&run.state()?);
        if !had_ended && run.cancel(task).await? {
            // A whole run is waited for until its workspaces are gone.
            run.watch(None)?.until(|_, state| task.is_some() && is_over(state)).await?;
        }
        let mut cleanup = GcReport::default();
        if !run.is_live() && !is_over(&run.state()?) {
            cleanup = self.gc()?.only(run, task).run().await?;
        }
        let state = run.state()?;
        Ok(Cancellation { had_ended, is_complete: is_over(&state), cleanup, state })
    }

    /// Merges a run's branches onto an integration branch, as [`Runner::merge`] does.
    pub async fn merge(&self, run: &StoredRun, merge: &Merge) -> Result<MergeReport> {
        let (runner, plan) = self.reload(run)?;
        runner.merge(run, plan, merge).await
    }

    /// What merging one task would bring, as [`Runner::diff`] finds it.
    pub async fn diff(&self, run: &StoredRun, task: &str) -> Result<TaskDiff> {
        let (runner, plan) = self.reload(run)?;
        runner.diff(run, plan, task).await
    }

    /// Pushes a run's branches and opens a pull request for each, as [`Runner::open_pull_requests`] does.
    pub async fn open_pull_requests(&self, run: &StoredRun, wanted: &PullRequests) -> Result<Vec<PullRequest>> {
        let (runner, plan) = self.reload(run)?;
        runner.open_pull_requests(run, plan, wanted).await
    }

    /// A runner with the providers that the run had, and its plan with the secrets that the files still hold.
    fn reload(&self, run: &StoredRun) -> Result<(Runner, StoredPlan)> {
        let unusable = |error: Error| Error::invalid(format!("{error:#}"));
        let mut plan = run.plan().map_err(unusable)?;
        let mut sources = self.sources().map_err(unusable)?;
        for table in plan.provider_configs() {
            sources = sources.reader("the run's stored plan", table.as_bytes())?;
        }
        let config = sources.build()?;
        let with_plan_file = plan.source().and_then(|path| self.sources().ok()?.file(path).ok()?.build().ok());
        plan.supply(|task, name| with_plan_file.as_ref().unwrap_or(&config).variable(task, name));
        Ok((self.runner(&config)?, plan))
    }
}

fn at_most_one(mut live: Vec<StoredRun>, form: &str) -> Result<Option<StoredRun>> {
    if live.len() > 1 {
        let ids = Vec::from_iter(live.iter().map(StoredRun::id)).join(", ");
        return Err(Error::invalid(format!("several runs are live, so say which as {form}: {ids}")));
    }
    Ok(live.pop())
}
