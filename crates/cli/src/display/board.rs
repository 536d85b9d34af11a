//! A live line for each task that runs: its state, its time and its latest activity.

use std::collections::HashMap;

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use sandfan::runner::{Event, Phase};
use sandfan::text::one_line;

pub(super) struct Board {
    screen: MultiProgress,
    totals: ProgressBar,
    lines: HashMap<String, ProgressBar>,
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

    pub(super) fn update(&mut self, event: &Event) {
        match event {
            Event::RunStarted { tasks, .. } => self.expect(tasks.iter().map(|task| &task.id)),
            Event::RunResumed { tasks, .. } => self.expect(tasks.iter()),
            Event::TaskStarted { task, .. } => self.add_line(task, Phase::Create),
            Event::TaskResumed { task, .. } if !self.lines.contains_key(task) => self.add_line(task, Phase::Run),
            Event::TaskRetried { task, .. } => self.remove_line(task),
            Event::TaskReopened { .. } if self.totals.position() > 0 => self.totals.inc_length(1),
            Event::Waiting { task, until, .. } => self.set_text(task, &format!("waits until {}", super::clock(*until))),
            Event::Phase { task, phase, .. } => self.set_phase(task, *phase),
            Event::Activity { task, text, .. } | Event::Progress { task, text, .. } => self.set_text(task, text),
            Event::TaskEnded { task, .. } => {
                self.remove_line(task);
                self.totals.inc(1);
            }
            _ => {}
        }
    }

    /// Turns the spinners, and moves the times on.
    pub(super) fn tick(&self) {
        self.lines.values().for_each(ProgressBar::tick);
    }

    /// Lets `print` write above the lines.
    pub(super) fn above(&self, print: impl FnOnce()) {
        self.screen.suspend(print);
    }

    fn expect<'a>(&mut self, tasks: impl ExactSizeIterator<Item = &'a String>) {
        self.totals.set_length(tasks.len() as u64);
        self.width = tasks.map(String::len).max().unwrap_or(0);
    }

    fn add_line(&mut self, task: &str, phase: Phase) {
        self.remove_line(task);
        let line = ProgressBar::new_spinner().with_style(style("{spinner} {prefix} {elapsed:>3} {wide_msg:.dim}"));
        self.lines.insert(task.into(), self.screen.insert_before(&self.totals, line));
        self.set_phase(task, phase);
    }

    fn remove_line(&mut self, task: &str) {
        if let Some(line) = self.lines.remove(task) {
            line.finish_and_clear();
            self.screen.remove(&line);
        }
    }

    fn set_phase(&self, task: &str, phase: Phase) {
        if let Some(line) = self.lines.get(task) {
            line.set_prefix(format!("{task:<width$}  {phase:<7}", width = self.width));
            line.set_message("");
        }
    }

    fn set_text(&self, task: &str, text: &str) {
        let Some(line) = self.lines.get(task) else { return };
        if !text.trim().is_empty() {
            line.set_message(one_line(text, 300));
        }
    }
}

impl Drop for Board {
    fn drop(&mut self) {
        self.totals.finish_and_clear();
        self.screen.clear().ok();
    }
}
