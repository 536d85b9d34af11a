//! A live line for each task that runs: its state, its time and its latest activity.

use std::collections::HashMap;
use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use sandfan::runner::{Event, Phase};
use sandfan::text::one_line;
use tokio::task::JoinHandle;

const TICK: Duration = Duration::from_millis(200);

pub(super) struct Board {
    screen: MultiProgress,
    totals: ProgressBar,
    lines: HashMap<String, (ProgressBar, JoinHandle<()>)>,
    width: usize,
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_spinner())
}

impl Board {
    pub(super) fn new() -> Self {
        let screen = MultiProgress::new();
        let totals = screen.add(ProgressBar::no_length().with_style(style("{pos} of {len} tasks ended")));
        Self { screen, totals, lines: HashMap::new(), width: 0 }
    }

    /// Takes in an event, and lets `say` print above the lines.
    pub(super) fn update(&mut self, event: &Event, say: Option<impl FnOnce()>) {
        match event {
            Event::RunStarted { tasks, .. } => {
                self.totals.set_length(tasks.len() as u64);
                self.width = tasks.iter().map(|task| task.id.len()).max().unwrap_or(0);
            }
            Event::RunResumed { tasks, .. } => {
                self.totals.set_length(tasks.len() as u64);
                self.width = tasks.iter().map(String::len).max().unwrap_or(0);
            }
            Event::TaskResumed { task, .. } if !self.lines.contains_key(task) => self.add_line(task, Phase::Run),
            Event::TaskRetried { task, .. } => self.remove_line(task),
            Event::TaskReopened { .. } if self.totals.position() > 0 => self.totals.inc_length(1),
            Event::Waiting { task, until, .. } => {
                self.lines
                    .get(task)
                    .inspect(|(line, _)| line.set_message(format!("waits until {}", super::clock(*until))));
            }
            Event::TaskStarted { task, .. } => self.add_line(task, Phase::Create),
            Event::Phase { task, phase, .. } => self.set_phase(task, *phase),
            Event::Activity { task, text, .. } | Event::Progress { task, text, .. } if !text.trim().is_empty() => {
                self.lines.get(task).inspect(|(line, _)| line.set_message(one_line(text, 300)));
            }
            Event::TaskEnded { task, .. } => {
                self.remove_line(task);
                self.totals.inc(1);
            }
            _ => {}
        }
        if let Some(say) = say {
            self.screen.suspend(say);
        }
    }

    fn add_line(&mut self, task: &str, phase: Phase) {
        self.remove_line(task);
        let line = ProgressBar::new_spinner().with_style(style("{spinner} {prefix} {elapsed:>3} {wide_msg:.dim}"));
        let line = self.screen.insert_before(&self.totals, line);
        self.lines.insert(task.into(), (line.clone(), tokio::spawn(keep_ticking(line))));
        self.set_phase(task, phase);
    }

    fn remove_line(&mut self, task: &str) {
        if let Some((line, ticker)) = self.lines.remove(task) {
            ticker.abort();
            line.finish_and_clear();
            self.screen.remove(&line);
        }
    }

    fn set_phase(&self, task: &str, phase: Phase) {
        if let Some((line, _)) = self.lines.get(task) {
            line.set_prefix(format!("{task:<width$}  {phase:<7}", width = self.width));
            line.set_message("");
        }
    }
}

async fn keep_ticking(line: ProgressBar) {
    loop {
        tokio::time::sleep(TICK).await;
        line.tick();
    }
}

impl Drop for Board {
    fn drop(&mut self) {
        self.totals.finish_and_clear();
        self.screen.clear().ok();
    }
}
