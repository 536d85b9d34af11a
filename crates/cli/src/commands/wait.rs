//! `wait`.

use std::time::Duration;

use sandfan::Project;
use sandfan::runner::{Cursor, News, Report, TaskStatus};
use serde::Serialize;

use crate::exit::{self, Exit, Failure};
use crate::output::{Tone, note, print, print_json};
use crate::{args, display, hints};

#[derive(Serialize)]
struct Document<'a> {
    #[serde(flatten)]
    state: display::Document<'a>,
    finished: &'a [String],
    reports: &'a [Report],
    cursor: String,
}

pub(super) async fn wait(project: &Project, args: args::Wait, json: bool) -> Exit {
    let id = args.run.as_deref().or(args.since.as_ref().map(Cursor::run));
    let run = project.runs()?.find(id).map_err(Failure::usage)?;
    let mut watch = run.watch(args.since.as_ref())?;
    let is_enough = |news: &News| (args.any && !news.finished.is_empty()) || (args.reports && !news.reports.is_empty());
    let waiting = watch.until(|news, _| is_enough(news));
    let waited = tokio::time::timeout(args.timeout.unwrap_or(Duration::MAX), waiting).await;
    let is_in_time = waited.ok().transpose()?.is_some();

    let state = &hints::in_state(watch.state().clone());
    let news = watch.news();
    let cursor = watch.cursor().to_string();
    let is_dead = display::warn_if_dead(!news.is_over, state);
    let finished = || news.finished.iter().filter_map(|id| state.task(id));
    if json {
        let state = display::Document::new(!news.is_over, state);
        print_json(&Document { state, finished: &news.finished, reports: &news.reports, cursor });
    } else if args.any || args.reports || args.since.is_some() {
        news.reports.iter().for_each(|report| print(super::reports::in_full(report)));
        finished().for_each(|task| print(super::reports::in_brief(task, state, 2000)));
        print(format!("cursor: {cursor}{}", if news.is_over { " (the run is over)" } else { "" }));
    } else {
        display::summarise(&run, state, false);
        note(Tone::Plain, "cursor:", cursor);
    }
    if !is_in_time {
        return Ok(exit::TIMED_OUT);
    }
    let is_news_good = finished().all(|task| task.status == TaskStatus::Succeeded || !task.status.has_ended());
    let is_good = if is_enough(news) { is_news_good } else { state.succeeded() };
    exit::success_if(is_good && !is_dead)
}
