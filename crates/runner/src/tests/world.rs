//! All that outlives a runner: the provider, the journal, the records and the branches.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use sandfan_core::{AnyProvider, Command, Error, ErrorKind, ObjectId, WorkspaceId};
use sandfan_plan::{NamedProvider, RunPlan, preview};
use sandfan_testing::{Call, FakeProvider, Fault, Operation, Reply};
use tokio::sync::Notify;

use super::host::{FakeHost, Record};
use super::scenario::{Action, Scenario};
use crate::dispatch::Dispatcher;
use crate::resume::take_over;
use crate::store::attempt::Entry;
use crate::store::journal::Journal;
use crate::{Abandon, Event, Purpose, Recorder, RunContext, RunState, StoredRun, is_kept};

const FOREVER: Duration = Duration::from_secs(1 << 25);

#[derive(Clone)]
pub(super) struct World {
    pub(super) provider: FakeProvider,
    pub(super) plan: RunPlan,
    seed: u64,
    parallel: usize,
    shared: Arc<Mutex<Shared>>,
    killed: Arc<Notify>,
}

#[derive(Default)]
pub(super) struct Shared {
    pub(super) journal: Vec<Entry>,
    /// How many of those lines would survive a loss of power.
    flushed: usize,
    open_journals: usize,
    pub(super) records: BTreeMap<WorkspaceId, Record>,
    /// The tree on each task's branch.
    pub(super) branches: BTreeMap<String, ObjectId>,
    /// The files that were last saved from each workspace.
    pub(super) saved: BTreeMap<WorkspaceId, BTreeSet<std::path::PathBuf>>,
    /// The workspaces that the provider has taken away, or in which it has lost a job.
    pub(super) lost: BTreeSet<WorkspaceId>,
    pub(super) workspaces_chosen: usize,
    /// Whether tasks may have been ended early, so that only `resume --failed` brings the undisturbed result.
    needs_rerun: bool,
    has_faults: bool,
    random: fastrand::Rng,
    /// How many steps the present runner has taken, and at which it dies.
    steps: usize,
    kill_at: Option<usize>,
    kills: usize,
}

impl World {
    pub(super) fn new(scenario: &Scenario, variant: u64) -> Self {
        let provider = FakeProvider::new();
        let mut plan = scenario.plan.clone();
        plan.settings.providers = vec![NamedProvider {
            name: "fake".into(),
            provider: AnyProvider::new(provider.clone()),
            max_parallel: None,
        }];
        let first =
            Event::RunStarted { base: "0".repeat(40).parse().unwrap(), tasks: preview(&plan.settings, &plan.tasks) };
        let shared = Shared {
            journal: vec![first.into()],
            flushed: 1,
            has_faults: scenario.has_faults,
            random: fastrand::Rng::with_seed(scenario.seed.wrapping_mul(100_003) + variant),
            ..Shared::default()
        };
        let (shared, killed) = (Arc::new(Mutex::new(shared)), Arc::new(Notify::new()));
        // The provider's scripts must not hold the provider, or none would ever be freed.
        let (for_calls, for_commands, notify) = (shared.clone(), shared.clone(), killed.clone());
        provider.on_call(move |call| for_calls.lock().unwrap().faults(call, &notify));
        provider.on_command(move |workspace, command| {
            for_commands.lock().unwrap().reply(sandfan_core::Workspace::id(workspace), command)
        });
        Self { provider, plan, seed: scenario.seed, parallel: scenario.parallel, shared, killed }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Shared> {
        self.shared.lock().unwrap()
    }

    /// Counts a step of the runner's. A runner that is dead gets no further.
    pub(super) async fn step(&self) {
        if !self.lock().step(&self.killed) {
            std::future::pending().await
        }
    }

    pub(super) fn kills(&self) -> usize {
        self.lock().kills
    }

    pub(super) fn open_journals(&self) -> usize {
        self.lock().open_journals
    }

    pub(super) fn journal(&self) -> String {
        self.lock().journal.iter().map(|entry| serde_json::to_string(entry).unwrap() + "\n").collect()
    }

    pub(super) fn state(&self) -> RunState {
        let mut state = RunState::new("run");
        for entry in self.lock().journal.clone() {
            state.apply(0, entry);
        }
        state
    }

    /// What a new process would have.
    pub(super) fn new_runner(&self, kill_at: Option<usize>) -> (Arc<RunContext>, FakeHost) {
        let mut shared = self.lock();
        shared.steps = 0;
        shared.kill_at = kill_at;
        shared.open_journals += 1;
        drop(shared);
        // No job prints anything, so nothing is written to that folder.
        let stored = StoredRun { id: "run".into(), folder: "/nonexistent/run".into() };
        let recorder = Recorder::new(FakeJournal(self.clone()), self.state());
        let context = RunContext::new(self.plan.clone(), stored, recorder, self.parallel).unwrap();
        (context, FakeHost { world: self.clone(), panics: false })
    }

    /// Runs one command until it ends or is killed. Returns how many steps it took.
    pub(super) async fn act(&self, action: Action, kill_at: Option<usize>) -> usize {
        let (context, host) = self.new_runner(kill_at);
        let host = Arc::new(host);
        self.lock().needs_rerun |= matches!(action, Action::ResumeAndCancel | Action::Cancel | Action::Gc);
        let resume = |purpose| take_over(context.clone(), host.clone(), Default::default(), purpose).run_all();
        let dispatcher = || Dispatcher::new(context.clone(), host.clone(), Default::default());
        let command = async {
            match action {
                Action::Start => dispatcher().run_all().await,
                Action::Resume => resume(Purpose::Finish).await,
                Action::ResumeFailed => resume(Purpose::Rerun).await,
                Action::ResumeAndCancel => {
                    let cancel = async {
                        self.pause().await;
                        context.cancel.cancel();
                    };
                    tokio::join!(resume(Purpose::Finish), cancel);
                }
                Action::Cancel | Action::Gc => dispatcher().abandon(self.to_abandon(action == Action::Cancel)).await,
            }
        };
        let killed = self.killed.notified();
        tokio::select! {
            biased;
            () = killed => {}
            () = command => {}
            () = tokio::time::sleep(FOREVER / 1000) => panic!("SANDFAN_SEED={} fails: {action:?} does not end", self.seed),
        }
        let steps = self.lock().end_runner();
        // Jobs go on with no runner.
        self.pause().await;
        steps
    }

    async fn pause(&self) {
        let pause = Duration::from_millis(self.lock().random.u64(1..60));
        tokio::time::sleep(pause).await;
    }

    fn to_abandon(&self, is_cancel: bool) -> Abandon {
        let state = self.state();
        let is_unsaved = |id| crate::attempt_in(&state, id).is_some_and(|attempt| attempt.stage.is_under_way());
        let is_spared = |id| is_kept(&state, id, self.plan.settings.keep) && !(is_cancel && is_unsaved(id));
        let recorded = Vec::from_iter(self.lock().records.keys().cloned());
        let workspaces = recorded.iter().filter(|id| !is_spared(id)).cloned().collect();
        let tasks = if is_cancel { state.tasks.iter().map(|task| task.id.clone()).collect() } else { Vec::new() };
        Abandon { workspaces, tasks }
    }

    /// Ends the faults, and brings the run to its end.
    pub(super) async fn settle(&self) {
        self.lock().has_faults = false;
        self.act(Action::Resume, None).await;
        if self.lock().needs_rerun {
            self.act(Action::ResumeFailed, None).await;
        }
    }
}

impl Shared {
    fn is_dead(&self) -> bool {
        self.kill_at.is_some_and(|step| self.steps >= step)
    }

    /// Returns whether the runner lives to take the step.
    fn step(&mut self, killed: &Notify) -> bool {
        self.steps += 1;
        if self.is_dead() {
            killed.notify_waiters();
        }
        !self.is_dead()
    }

    /// Half of the kills are a loss of power, which costs some of the lines that were not flushed.
    fn end_runner(&mut self) -> usize {
        if self.is_dead() {
            self.kills += 1;
            if self.random.bool() {
                let survivors = self.random.usize(self.flushed..=self.journal.len());
                self.journal.truncate(survivors);
            }
        }
        self.steps
    }

    fn is_unlucky(&mut self) -> bool {
        self.has_faults && self.random.u8(..20) == 0
    }

    /// A call is two steps, so that the runner can die before its effect and after it.
    fn faults(&mut self, call: &Call, killed: &Notify) -> Vec<Fault> {
        if !self.step(killed) {
            return vec![Fault::DelayBefore(FOREVER)];
        } else if !self.step(killed) {
            return vec![Fault::DelayAfter(FOREVER)];
        } else if !self.is_unlucky() {
            return vec![Fault::DelayAfter(Duration::from_millis(self.random.u64(..3)))];
        }
        let error = Error::new(ErrorKind::Transport, "no answer");
        match (self.random.u8(..5), &call.workspace) {
            (0, Some(workspace)) if call.operation != Operation::Create => {
                self.lost.insert(workspace.clone());
                vec![Fault::Vanish]
            }
            (1 | 2, _) => vec![Fault::FailAfter(error)],
            _ => vec![Fault::FailBefore(error)],
        }
    }

    fn reply(&mut self, workspace: &WorkspaceId, command: &Command) -> Reply {
        let task = command.get_env().find(|(name, _)| *name == "SANDFAN_TASK").and_then(|(_, value)| value.expose());
        let Some(task) = task.map(String::from_utf8_lossy) else {
            // It is one of the runner's own, which looks for reports.
            return Reply::new();
        };
        let line = command.get_argv().iter().map(|word| word.to_string_lossy()).collect::<String>();
        let mut pause = || Duration::from_millis(self.random.u64(1..30));
        let reply = Reply::new().sleep(pause());
        let reply = if line.contains("work") {
            reply.write(format!("{task}-begun.work"), "a").sleep(pause()).write(format!("{task}-ended.work"), "b")
        } else {
            reply.write(if line.contains("prepare") { "installed" } else { "tested" }, "c")
        };
        if self.is_unlucky() {
            self.lost.insert(workspace.clone());
            return reply.lost();
        }
        reply.exit(line.contains("fails").into())
    }
}

struct FakeJournal(World);

impl Journal for FakeJournal {
    fn append(&mut self, _at: i64, entry: Entry) -> io::Result<()> {
        let mut shared = self.0.lock();
        if shared.step(&self.0.killed) {
            shared.journal.push(entry);
        }
        Ok(())
    }

    fn flush(&mut self) -> BoxFuture<'static, io::Result<()>> {
        let world = self.0.clone();
        let length = world.lock().journal.len();
        let flush = async move {
            world.step().await;
            let mut shared = world.lock();
            shared.flushed = shared.flushed.max(length);
            Ok(())
        };
        flush.boxed()
    }
}

impl Drop for FakeJournal {
    fn drop(&mut self) {
        if let Ok(mut shared) = self.0.shared.lock() {
            shared.open_journals -= 1;
        }
    }
}
