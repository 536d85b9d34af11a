//! Shows a run: live on a terminal, as labelled lines in a pipe, and as a table at the end.

mod board;
mod steps;
mod summary;

use std::collections::HashSet;
use std::io::IsTerminal;
use std::time::Duration;

use futures::{FutureExt, StreamExt};
use sandfan::runner::{Event, Phase, Run, RunState, StoredRun, TaskStatus};
use sandfan::text::{counted, one_line};

use self::board::Board;
pub(crate) use self::steps::Steps;
pub(crate) use self::summary::{Document, changes, cost, dollars, print_state, summarise, tail, time, transcript};
use crate::hints::{self, hinted};
use crate::output::{Tone, note, warn};

const TICK: Duration = Duration::from_millis(200);

fn tone(status: TaskStatus) -> Tone {
    match status {
        TaskStatus::Succeeded => Tone::Good,
        TaskStatus::Failed | TaskStatus::TimedOut => Tone::Bad,
        TaskStatus::Cancelled | TaskStatus::Skipped => Tone::Warning,
        _ => Tone::Plain,
    }
}

/// A time in milliseconds since 1970, as the user's clock shows it.
fn clock(millis: i64) -> String {
    let local = |time: jiff::Timestamp| time.to_zoned_datetime(jiff::tz::TimeZone::system());
    let then = local(jiff::Timestamp::from_millisecond(millis).unwrap_or_default());
    let is_today = then.date() == local(jiff::Timestamp::now()).date();
    then.strftime(if is_today { "%H:%M:%S" } else { "%b %-d %H:%M" }).to_string()
}

/// Reads a run's state, and warns if its runner has died.
pub(crate) fn read_state(run: &StoredRun) -> sandfan::Result<RunState> {
    let is_live = run.is_live();
    let state = hints::in_state(run.state()?);
    warn_if_dead(is_live, &state);
    Ok(state)
}

/// Returns whether the runner has died. `is_live` must have been asked before the state was read, or else a run
/// that ends in between seems dead.
pub(crate) fn warn_if_dead(is_live: bool, state: &RunState) -> bool {
    let is_dead = !is_live && !state.ended;
    if is_dead {
        let by = state.tasks.iter().filter_map(|task| task.collect_by).min();
        let by = by.map(|by| format!(" (do so by {}, when a workspace may expire)", clock(by))).unwrap_or_default();
        let resume = format!("`sandfan resume {}` goes on with it{by}", state.run);
        let cancel = format!("`sandfan cancel {}` saves its work and ends it", state.run);
        warn(format!("the runner of this run has died; {resume}, and {cancel}"));
    }
    is_dead
}

/// Shows the notices that came with the run's start.
pub(crate) fn first_notices(run: &mut Run) {
    while let Some(Some(event)) = run.next().now_or_never() {
        match event {
            Event::Notice { text, hint, .. } => note(Tone::Warning, "note:", hinted(&text, hint.as_ref())),
            Event::RunStarted { .. } | Event::RunResumed { .. } => {}
            _ => break,
        }
    }
}

/// Shows the run's events on stderr until it ends.
pub(crate) async fn watch(run: Run) -> RunState {
    let is_capable = std::io::stderr().is_terminal() && std::env::var_os("TERM").is_some_and(|term| term != "dumb");
    let steps = Steps::default();
    let screen = Screen { board: is_capable.then(Board::new), steps: steps.clone(), warnings: HashSet::new() };
    steps.show_during(screen.follow(run)).await
}

struct Screen {
    board: Option<Board>,
    steps: Steps,
    /// Those that have been shown. Every task of a run gets the same ones about the code.
    warnings: HashSet<String>,
}

impl Screen {
    async fn follow(mut self, mut run: Run) -> RunState {
        let mut ticks = tokio::time::interval(TICK);
        loop {
            let event = tokio::select! {
                event = run.next() => event,
                _ = ticks.tick() => {
                    if let Some(board) = &self.board {
                        board.tick();
                    }
                    continue;
                }
            };
            let Some(event) = event else { break };
            if let Some(board) = &mut self.board {
                board.update(&event);
            }
            self.show(run.stored().id(), event);
        }
        drop(self);
        run.wait().await
    }

    fn say(&self, tone: Tone, label: &str, text: impl AsRef<str>) {
        match &self.board {
            Some(board) => board.above(|| note(tone, label, text)),
            None => note(tone, label, text),
        }
    }

    fn show(&mut self, run: &str, mut event: Event) {
        if let Event::TaskEnded { outcome, .. } | Event::TaskRetried { outcome, .. } = &mut event {
            hints::append(&mut outcome.error, &mut outcome.hint);
        }
        if let Event::Phase { task, .. } | Event::TaskEnded { task, .. } | Event::TaskRetried { task, .. } = &event {
            self.steps.end(&format!("[{task}]"));
        }
        match event {
            Event::RunStarted { tasks, base, .. } => {
                self.say(Tone::Plain, "run", format!("{run}: {} from {base:.7}", counted(tasks.len(), "task")));
            }
            Event::RunResumed { tasks, .. } => match tasks.len() {
                0 => self.say(Tone::Plain, "run", format!("{run}: nothing is left to do")),
                count => self.say(Tone::Plain, "run", format!("{run}: {count} of its tasks to go on with")),
            },
            Event::Expires { task, by, .. } if self.warnings.insert("expires".into()) => {
                let risk = "its workspace cannot wait to be collected, so if this runner dies";
                let text = format!("{risk}, run `sandfan resume` by {}", clock(by));
                self.say(Tone::Warning, &format!("[{task}] note:"), text);
            }
            Event::TaskRetried { task, provider, outcome, .. } => {
                let reason = outcome.error.unwrap_or_default();
                self.say(Tone::Warning, &format!("[{task}]"), format!("{reason}; trying `{provider}` next"));
            }
            Event::Notice { task, text, hint, .. } if self.warnings.insert(text.clone()) => {
                let label = task.map_or("note:".into(), |task| format!("[{task}] note:"));
                self.say(Tone::Warning, &label, hinted(&text, hint.as_ref()));
            }
            Event::TaskEnded { task, outcome, .. } => {
                let reason = outcome.error.map(|error| format!(": {error}")).unwrap_or_default();
                self.say(tone(outcome.status), &format!("[{task}]"), format!("{}{reason}", outcome.status));
            }
            Event::Report(report) => {
                self.say(Tone::Good, &format!("[{}] report:", report.task), one_line(&report.title, 200));
            }
            Event::Waiting { task, until, .. } => {
                let text = format!("rate limited, and waits until {}", clock(until));
                self.say(Tone::Warning, &format!("[{task}]"), text);
            }
            // The board shows the rest.
            _ if self.board.is_some() => {}
            Event::TaskStarted { task, .. } => self.say(Tone::Plain, &format!("[{task}]"), "started"),
            Event::TaskResumed { task, .. } => self.say(Tone::Plain, &format!("[{task}]"), "resumed"),
            Event::Phase { task, phase: phase @ (Phase::Prepare | Phase::Verify), .. } => {
                self.say(Tone::Plain, &format!("[{task}]"), phase.to_string());
            }
            Event::Progress { task, text, .. } => self.steps.begin(format!("[{task}]"), text),
            Event::Activity { task, text, .. } => self.say(Tone::Plain, &format!("[{task}]"), text),
            _ => {}
        }
    }
}
