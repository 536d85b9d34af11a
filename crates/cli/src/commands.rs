//! One module for each command, or for a few that belong together.

mod conformance;
mod gc;
mod integrate;
mod logs;
mod look;
mod reports;
mod run;
mod set_up;
mod steer;
mod wait;
mod ws;

use crate::args::{Args, Command};
use crate::exit::{Exit, Failure};

pub(crate) async fn dispatch(Args { command, json, as_background, .. }: Args) -> Exit {
    let project = async || crate::project::open().await.map_err(Failure::usage);
    match command {
        Command::Run(args) if args.detach && !as_background => crate::background::start(),
        Command::Send(args) if args.detach && !as_background => crate::background::start(),
        Command::Resume(args) if args.detach && !as_background => crate::background::start(),
        Command::Resume(args) => steer::resume(&project().await?, args, json).await,
        Command::Merge(args) => integrate::merge(&project().await?, args, json).await,
        Command::Pr(args) => integrate::pr(&project().await?, args, json).await,
        Command::Gc(args) => gc::gc(&project().await?, args, json).await,
        Command::Run(args) => run::run(&project().await?, *args, json).await,
        Command::Send(args) => steer::send(&project().await?, args, json).await,
        Command::Cancel { task } => steer::cancel(&project().await?, task.as_deref(), json).await,
        Command::Wait(args) => wait::wait(&project().await?, args, json).await,
        Command::Reports { task } => reports::reports(&project().await?, task.as_deref(), json),
        Command::Summary { run } => reports::summary(&project().await?, run.as_deref(), json),
        Command::Status { run } => look::status(&project().await?, run.as_deref(), json),
        Command::Logs(args) => logs::logs(&project().await?, args, json).await,
        Command::Diff { task } => look::diff(&project().await?, &task, json).await,
        Command::Ws(command) => ws::dispatch(command, json).await,
        Command::Init { dry_run } => set_up::init(&project().await?, dry_run, json).await,
        Command::Doctor { provider } => set_up::doctor(provider.as_deref(), json).await,
        Command::Completions { shell } => set_up::completions(shell),
        Command::Schema => set_up::schema(),
        Command::Conformance(args) => conformance::conformance(&project().await?, args, json).await,
    }
}
