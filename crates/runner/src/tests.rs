//! A deterministic simulation of the real dispatcher and its steps, on a fake provider and a paused clock.
//!
//! A seed chooses a plan, the faults that it meets and the order in which things end. The runner is killed at each of
//! its steps in turn, and the run goes on with `resume`, `cancel` or `gc`, which may be killed in their turn.
//! `SANDFAN_SEED` replays the seed that a failure names.

mod checks;
mod host;
mod scenario;
mod world;

use std::time::Duration;

use futures::StreamExt;
use sandfan_git::Repo;
use sandfan_plan::Task;
use sandfan_testing::Reply;
use sandfan_testkit::Project;

use self::scenario::{Action, Scenario};
use self::world::World;
use crate::dispatch::Dispatcher;
use crate::{Event, Run};

const KILLS: usize = 10_000;

/// Each simulation has a clock of its own, which moves on whenever all tasks wait.
fn on_a_paused_clock<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap().block_on(work)
}

/// A plan names a repository, although nothing here touches it.
fn any_repo() -> Repo {
    let project = Project::new();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(Repo::discover(project.root())).unwrap()
}

/// Runs the scenario with its first runner killed at `step`, and returns the world that is left.
async fn disturb(scenario: &Scenario, step: usize) -> World {
    let world = World::new(scenario, step as u64);
    let mut random = fastrand::Rng::with_seed(scenario.seed ^ ((step as u64) << 32));
    world.act(Action::Start, Some(step)).await;
    for _ in 0..random.usize(1..=3) {
        world.act(scenario.next_action(&mut random), Some(random.usize(1..40))).await;
    }
    world.settle().await;
    world
}

/// Returns how many times a runner was killed.
fn simulate(seed: u64, repo: &Repo) -> usize {
    let scenario = &Scenario::new(seed, repo);
    let (steps, ref expected) = on_a_paused_clock(async {
        let world = World::new(&scenario.undisturbed(), 0);
        (world.act(Action::Start, None).await, checks::results(&world))
    });
    let kill_at = |step| async move {
        let world = disturb(scenario, step).await;
        if let Err(problem) = checks::check_all(&world, expected) {
            panic!("SANDFAN_SEED={seed} fails at step {step}: {problem}\n{}", world.journal());
        }
        world.kills()
    };
    (1..=steps).map(|step| on_a_paused_clock(kill_at(step))).sum()
}

#[test]

fn no_kill_starts_a_job_twice_or_loses_work_or_a_workspace() {
    let repo = any_repo();
    let first = std::env::var("SANDFAN_SEED").map_or(1, |text| text.parse().unwrap());
    let mut kills = 0;
    for seed in first.. {
        kills += simulate(seed, &repo);
        if kills >= KILLS {
            return println!("{kills} kills, with the seeds {first} to {seed}");
        }
    }
}

#[test]
fn a_seed_always_gives_the_same_journal() {
    let repo = any_repo();
    for seed in 1..=20 {
        let scenario = Scenario::new(seed, &repo);
        let journal = || on_a_paused_clock(async { disturb(&scenario, 25).await.journal() });
        assert_eq!(journal(), journal(), "with the seed {seed}");
    }
}

#[test]
fn reports_come_during_the_work_also_where_a_provider_cannot_stream_them() {
    let mut scenario = Scenario::new(1, &any_repo()).undisturbed();
    scenario.plan.tasks = vec![Task::shell("t0", "work").into()];
    let journal = on_a_paused_clock(async {
        let world = World::new(&scenario, 0);
        let mut unread = "+report 6869  \n";
        world.provider.on_command(move |_, command| {
            if command.get_env().any(|(name, _)| name == "SANDFAN_TASK") {
                return Reply::new().sleep(Duration::from_secs(60));
            }
            Reply::new().stdout(std::mem::take(&mut unread))
        });
        world.act(Action::Start, None).await;
        world.journal()
    });
    assert!(journal.find(r#""title":"hi""#).unwrap() < journal.find(r#""returned""#).unwrap(), "{journal}");
}

#[test]
fn a_panic_in_the_dispatcher_ends_the_events_and_is_reported() {
    let scenario = Scenario::new(1, &any_repo());
    on_a_paused_clock(async {
        let world = World::new(&scenario.undisturbed(), 0);
        let (context, mut host) = world.new_runner(None);
        host.panics = true;
        let events = context.recorder.listen();
        let dispatcher = Dispatcher::new(context.clone(), std::sync::Arc::new(host), Default::default());
        let mut run = Run::spawn(context, dispatcher, events);
        let control = run.control();

        let events: Vec<_> = (&mut run).collect().await;
        assert!(matches!(events.last(), Some(Event::Notice { text, .. }) if text.contains("panicked")), "{events:?}");
        let state = run.wait().await;
        assert!(state.error.is_some() && !state.ended && !state.succeeded(), "{state:?}");
        assert_eq!(world.open_journals(), 0, "{control:?} still holds the journal");
    });
}
