use sandfan::runner::{Cursor, News, Report, Runs, TaskStatus};
use serde::Serialize;

use crate::exit::{self, Exit, Failure};
use crate::output::{Tone, note, print, print_json};
use crate::{args, display, project};

#[derive(Serialize)]
struct Document<'a> {
    #[serde(flatten)]
    state: display::Document<'a>,
    finished: &'a [String],
    reports: &'a [Report],
    cursor: String,
}

pub(super) async fn wait(args: args::Wait, json: bool) -> Exit {
    let id = args.run.as_deref().or(args.since.as_ref().map(Cursor::run));
    let run = Runs::new(&project::repo().await?).find(id).map_err(Failure::usage)?;
    let mut watch = run.watch(args.since.as_ref())?;
    let is_enough = |news: &News| (args.any && !news.finished.is_empty()) || (args.reports && !news.reports.is_empty());
    let waited =
        tokio::time::timeout(args.timeout.unwrap_or(std::time::Duration::MAX), watch.until(|news, _| is_enough(news)));
    let is_in_time = waited.await.ok().transpose()?.is_some();

    let (state, news, cursor) = (watch.state(), watch.news(), watch.cursor().to_string());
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
    let is_good = match is_enough(news) {
        true => finished().all(|task| task.status == TaskStatus::Succeeded || !task.status.has_ended()),
        false => state.succeeded(),
    };
    Ok(match is_good && !is_dead {
        _ if !is_in_time => exit::TIMED_OUT,
        true => exit::SUCCESS,
        false => exit::FAILED,
    })
}
