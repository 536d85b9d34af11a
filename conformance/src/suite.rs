use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{FutureExt, StreamExt};
use sandfan_core::{AnyProvider, Cancel, Gpu, Provider};

use crate::checks::{self, Check, Stop};
use crate::context::{Cx, Run};
use crate::{CheckResult, CheckStatus, Report};

/// One run of the checks against one provider.
#[derive(Debug)]
#[must_use]
pub struct Suite {
    provider: AnyProvider,
    filter: String,
    parallel: usize,
    timeout: Duration,
    gpu: Option<Gpu>,
    reachable: Option<String>,
    cancel: Cancel,
}

impl Suite {
    /// Prepares to run every check, four at a time.
    pub fn new(provider: impl Provider) -> Self {
        let (provider, timeout) = (AnyProvider::new(provider), Duration::from_secs(180));
        Self {
            provider,
            filter: String::new(),
            parallel: 4,
            timeout,
            gpu: None,
            reachable: None,
            cancel: Cancel::new(),
        }
    }

    /// Runs only the checks whose names hold `text`.
    pub fn filter(mut self, text: impl Into<String>) -> Self {
        self.filter = text.into();
        self
    }

    /// Sets how many checks run at once. A check has up to eight workspaces.
    pub fn parallel(mut self, checks: usize) -> Self {
        self.parallel = checks.max(1);
        self
    }

    /// Sets how long one check may take before it fails. Three minutes by default.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.timeout = limit;
        self
    }

    /// Turns on the check that asks for this GPU, which may cost money.
    pub fn gpu(mut self, gpu: Gpu) -> Self {
        self.gpu = Some(gpu);
        self
    }

    /// Names an `http` or `https` URL that workspaces can reach, for the check that one with no
    /// network cannot. Without it the check uses another workspace, or is skipped.
    pub fn reach(mut self, url: impl Into<String>) -> Self {
        self.reachable = Some(url.into());
        self
    }

    /// Lets `cancel` skip the remaining checks. The suite still cleans up.
    pub fn cancel_with(mut self, cancel: Cancel) -> Self {
        self.cancel = cancel;
        self
    }

    /// The names of the checks that will run.
    pub fn names(&self) -> Vec<String> {
        self.chosen().map(|check| check.name).collect()
    }

    fn chosen(&self) -> impl Iterator<Item = Check> {
        checks::all().into_iter().filter(|check| check.name.contains(&self.filter))
    }

    /// Runs the checks, and calls `on_result` as each one ends. Dropping the future can leave
    /// workspaces behind: use [`cancel_with`](Self::cancel_with) instead.
    pub async fn run(self, mut on_result: impl FnMut(&CheckResult)) -> Report {
        let run = Arc::new(Run::new(self.provider.clone(), self.gpu.clone(), self.reachable.clone()));
        let running = self
            .chosen()
            .enumerate()
            .map(|(index, check)| self.run_one(&run, check).map(move |result| (index, result)));
        let running = futures::stream::iter(running.collect::<Vec<_>>()).buffer_unordered(self.parallel);
        let mut results: Vec<_> = running.inspect(|(_, result)| on_result(result)).collect().await;
        results.sort_by_key(|(index, _)| *index);
        let checks = results.into_iter().map(|(_, result)| result).collect();
        Report { provider: self.provider.kind().into(), checks, leftovers: run.finish().await }
    }

    async fn run_one(&self, run: &Arc<Run>, check: Check) -> CheckResult {
        let (cx, started) = (Cx::new(run.clone()), Instant::now());
        let outcome = tokio::select! {
            biased;
            () = self.cancel.cancelled() => Err(Stop::Skipped("the run was interrupted".into())),
            outcome = AssertUnwindSafe((check.run)(cx.clone())).catch_unwind() => {
                outcome.unwrap_or_else(|_| Err(Stop::Failed("the provider panicked".into())))
            }
            () = tokio::time::sleep(self.timeout) => Err(Stop::Failed(format!("no result in {:?}", self.timeout))),
        };
        let seconds = started.elapsed().as_millis() as f64 / 1000.0;
        cx.finish().await;
        let (status, reason) = match outcome {
            Ok(()) => (CheckStatus::Passed, None),
            Err(Stop::Failed(reason)) => (CheckStatus::Failed, Some(reason)),
            Err(Stop::Skipped(reason)) => (CheckStatus::Skipped, Some(reason)),
            Err(Stop::Unsupported) => (CheckStatus::Unsupported, None),
        };
        CheckResult { name: check.name, status, reason, seconds }
    }
}
