//! What a seed chooses: a plan, and what the user and the provider do to it.

use std::time::Duration;

use sandfan_agents::Agent;
use sandfan_git::Repo;
use sandfan_plan::{RunPlan, Settings, Task};

/// What the user types.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Action {
    Start,
    Resume,
    ResumeFailed,
    /// Resumes the run, and cancels it a moment later.
    ResumeAndCancel,
    /// Cancels a run that has no runner.
    Cancel,
    Gc,
}

#[derive(Clone)]
pub(super) struct Scenario {
    pub(super) seed: u64,
    /// It has no providers yet.
    pub(super) plan: RunPlan,
    pub(super) parallel: usize,
    pub(super) has_faults: bool,
}

impl Scenario {
    pub(super) fn new(seed: u64, repo: &Repo) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut settings = Settings::new(repo.clone());
        settings.agents = [("agent".into(), Agent::command(["agent", "{prompt}"]).unwrap())].into();
        settings.keep = random.u8(..6) == 0;
        let tasks = (0..random.usize(1..=3)).map(|index| random_task(index, &mut random).into()).collect();
        let plan = RunPlan {
            settings,
            tasks,
            against: None,
            max_cost: None,
            refs: None,
            base_is_loose: false,
            functions: vec![],
        };
        Self { seed, plan, parallel: random.usize(1..=3), has_faults: seed.is_multiple_of(2) }
    }

    pub(super) fn undisturbed(&self) -> Self {
        Self { has_faults: false, ..self.clone() }
    }

    pub(super) fn next_action(&self, random: &mut fastrand::Rng) -> Action {
        match random.u8(..10) {
            0 => Action::ResumeAndCancel,
            1 => Action::Cancel,
            2 => Action::Gc,
            _ => Action::Resume,
        }
    }
}

/// Each line names its phase, and says whether it fails. The world knows what they do.
fn random_task(index: usize, random: &mut fastrand::Rng) -> Task {
    let id = format!("t{index}");
    let work = if random.u8(..8) == 0 { "work fails" } else { "work" };
    let mut task = if random.bool() { Task::shell(id, work) } else { Task::prompt(id, "agent", work) };
    if random.bool() {
        task = task.prepare("prepare");
    }
    if random.bool() {
        task = task.verify(if random.u8(..6) == 0 { "verify fails" } else { "verify" });
    }
    if index > 0 && random.bool() {
        task = task.after(format!("t{}", random.usize(..index)));
    }
    // With these tries, no run of faults can keep it from the undisturbed result.
    task.retries(100).save_every(Duration::from_millis(random.u64(15..100)))
}
