//! Follows a run from any process.

use std::fmt;
use std::str::FromStr;

use sandfan_core::text::one_line;
use sandfan_core::{Error, Result};

use crate::store::event::{Event, Report};
use crate::store::inbox::POLL;
use crate::store::journal::Reader;
use crate::store::runs::StoredRun;
use crate::store::state::RunState;

/// A point in a run's history. It can be printed, and parsed by another process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cursor {
    run: String,
    events: u64,
}

impl Cursor {
    /// The id of its run.
    pub fn run(&self) -> &str {
        &self.run
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.run, self.events)
    }
}

impl FromStr for Cursor {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parsed = text.split_once(':').and_then(|(run, events)| Some((run.into(), events.parse().ok()?)));
        let invalid =
            || Error::invalid(format!("{:?} is not a cursor: use one from an earlier wait", one_line(text, 70)));
        parsed.map(|(run, events)| Self { run, events }).ok_or_else(invalid)
    }
}

/// What has happened in a run since a [`Cursor`].
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct News {
    /// The tasks that have ended, in order.
    pub finished: Vec<String>,
    /// The reports that have come, in order.
    pub reports: Vec<Report>,
    /// Whether no runner is at work on the run any more, so that nothing else will happen.
    pub is_over: bool,
}

/// Gathers the [`News`] of a run.
#[derive(Debug)]
pub struct Watch {
    run: StoredRun,
    reader: Reader,
    since: u64,
    news: News,
}

impl StoredRun {
    /// Starts to gather what happens after `since`, or else from the run's start.
    pub fn watch(&self, since: Option<&Cursor>) -> Result<Watch> {
        let reader = Reader::open(&self.folder, self.id())?;
        let mut watch =
            Watch { run: self.clone(), reader, since: since.map_or(0, |since| since.events), news: News::default() };
        watch.catch_up()?;
        match since.filter(|since| since.run != self.id() || since.events > watch.reader.count) {
            Some(since) => Err(Error::invalid(format!("the cursor {since} is not from the run {}", self.id()))),
            None => Ok(watch),
        }
    }
}

impl Watch {
    fn catch_up(&mut self) -> Result<()> {
        let Self { run, reader, since, news } = self;
        // Asked first, so that the journal is whole if the answer is yes.
        news.is_over = !run.is_live();
        reader.catch_up(|number, event| match event {
            _ if number <= *since => {}
            Event::TaskEnded { task, .. } => news.finished.push(task.clone()),
            Event::Report(report) => news.reports.push(report.clone()),
            _ => {}
        })?;
        // A follow-up may have taken the run over in between.
        news.is_over &= reader.state.ended || !run.is_live();
        Ok(())
    }

    /// Waits until `is_enough` holds, or the run is over. Dropping the future loses nothing.
    pub async fn until(&mut self, is_enough: impl Fn(&News, &RunState) -> bool) -> Result<()> {
        while !self.news.is_over && !is_enough(&self.news, &self.reader.state) {
            tokio::time::sleep(POLL).await;
            self.catch_up()?;
        }
        Ok(())
    }

    /// What has been gathered.
    pub fn news(&self) -> &News {
        &self.news
    }

    /// The run's state, with all of that in it.
    pub fn state(&self) -> &RunState {
        &self.reader.state
    }

    /// The point after all of that. A watch from there misses nothing and repeats nothing.
    pub fn cursor(&self) -> Cursor {
        Cursor { run: self.run.id().into(), events: self.reader.count }
    }
}
