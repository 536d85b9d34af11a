//! Shows a run: live on a terminal, as labelled lines in a pipe, and as a table at the end.

mod board;
mod steps;
mod summary;

use std::collections::HashSet;
use std::io::IsTerminal;

use futures::{FutureExt, StreamExt};
use sandfan::runner::{Event, Phase, Run, RunState, TaskStatus};
use sandfan::text::{counted, one_line};

use self::board::Board;
pub(crate) use self::steps::Steps;
pub(crate) use self::summary::{Document, changes, cost, dollars, print_state, summarise, tail, time};
use crate::output::{Tone, note};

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
    let zoned = |time: jiff::Timestamp| time.to_zoned_datetime(jiff::tz::TimeZone::system());
    let (then, now) =
        (zoned(jiff::Timestamp::from_millisecond(millis).unwrap_or_default()), zoned(jiff::Timestamp::now()));
    then.strftime(if then.date() == now.date() { "%H:%M:%S" } else { "%b %-d %H:%M" }).to_string()
}

/// Returns whether the runner has died. `is_live` must have been asked before the state was read.
pub(crate) fn warn_if_dead(is_live: bool, state: &RunState) -> bool {
    let is_dead = !is_live && !state.ended;
    if is_dead {
        let by = state.tasks.iter().filter_map(|task| task.collect_by).min();
        let by = by.map(|by| format!(" (do so by {}, when a workspace may expire)", clock(by))).unwrap_or_default();
        let fix = format!(
            "`sandfan resume {0}` goes on with it{by}, and `sandfan cancel {0}` saves its work and ends it",
            state.run
        );
        note(Tone::Warning, "warning:", format!("the runner of this run has died; {fix}"));
    }
    is_dead
}

/// Shows the notices that came with the run's start.
pub(crate) fn first_notices(run: &mut Run) {
    while let Some(Some(event)) = run.next().now_or_never() {
        match event {
            Event::Notice { text, .. } => note(Tone::Warning, "note:", text),
            Event::RunStarted { .. } | Event::RunResumed { .. } => {}
            _ => break,
        }
    }
}

/// Shows the run's events on stderr until it ends.
pub(crate) async fn watch(run: Run) -> RunState {
    let steps = Steps::default();
    tokio::select! {
        state = show_events(run, &steps) => state,
        never = steps.show() => match never {},
    }
}

async fn show_events(mut run: Run, steps: &Steps) -> RunState {
    let is_capable = std::env::var_os("TERM").is_some_and(|term| term != "dumb");
    let mut board = (std::io::stderr().is_terminal() && is_capable).then(Board::new);
    // Every task of a run gets the same warnings about the code.
    let mut said = HashSet::new();
    while let Some(event) = run.next().await {
        if let Event::Phase { task, .. } | Event::TaskEnded { task, .. } | Event::TaskRetried { task, .. } = &event {
            steps.end(&format!("[{task}]"));
        }
        let line = match &event {
            Event::RunStarted { tasks, base, .. } => {
                let count = counted(tasks.len(), "task");
                Some((Tone::Plain, "run".into(), format!("{}: {count} from {:.7}", run.stored().id(), base)))
            }
            Event::RunResumed { tasks, .. } => {
                let left = match tasks.len() {
                    0 => "nothing is left to do".into(),
                    count => format!("{count} of its tasks to go on with"),
                };
                Some((Tone::Plain, "run".into(), format!("{}: {left}", run.stored().id())))
            }
            Event::Expires { task, by, .. } if said.insert("expires".into()) => {
                let risk = "its workspace cannot wait to be collected, so if this runner dies";
                let fix = format!("run `sandfan resume` by {}", clock(*by));
                Some((Tone::Warning, format!("[{task}] note:"), format!("{risk}, {fix}")))
            }
            Event::TaskRetried { task, provider, outcome, .. } => {
                let reason = outcome.error.as_deref().unwrap_or_default();
                Some((Tone::Warning, format!("[{task}]"), format!("{reason}; trying `{provider}` next")))
            }
            Event::Notice { task, text, .. } if said.insert(text.clone()) => Some((
                Tone::Warning,
                task.as_ref().map_or("note:".into(), |task| format!("[{task}] note:")),
                text.clone(),
            )),
            Event::TaskEnded { task, outcome, .. } => {
                let reason = outcome.error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
                Some((tone(outcome.status), format!("[{task}]"), format!("{}{reason}", outcome.status)))
            }
            Event::Report(report) => {
                Some((Tone::Good, format!("[{}] report:", report.task), one_line(&report.title, 200)))
            }
            Event::Waiting { task, until, .. } => {
                Some((Tone::Warning, format!("[{task}]"), format!("rate limited, and waits until {}", clock(*until))))
            }
            _ if board.is_some() => None,
            Event::TaskStarted { task, .. } => Some((Tone::Plain, format!("[{task}]"), "started".into())),
            Event::TaskResumed { task, .. } => Some((Tone::Plain, format!("[{task}]"), "resumed".into())),
            Event::Phase { task, phase: phase @ (Phase::Prepare | Phase::Verify), .. } => {
                Some((Tone::Plain, format!("[{task}]"), phase.to_string()))
            }
            Event::Progress { task, text, .. } => {
                steps.begin(format!("[{task}]"), text.clone());
                None
            }
            Event::Activity { task, text, .. } => Some((Tone::Plain, format!("[{task}]"), text.clone())),
            _ => None,
        };
        let say = line.map(|(tone, label, text)| move || note(tone, &label, text));
        match &mut board {
            Some(board) => board.update(&event, say),
            None => say.into_iter().for_each(|say| say()),
        }
    }
    drop(board);
    run.wait().await
}
