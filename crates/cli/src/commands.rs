//! One module for each command.

mod conformance;
mod gc;
mod integrate;
mod logs;
mod look;
mod reports;
mod resume;
mod run;
mod set_up;
mod steer;
mod wait;
mod ws;

use crate::args::{Args, Command};
use crate::exit::Exit;

pub(crate) async fn dispatch(Args { command, json, as_background, .. }: Args) -> Exit {
    match command {
        Command::Run(args) if args.detach && !as_background => crate::background::start(),
        Command::Send(args) if args.detach && !as_background => crate::background::start(),
        Command::Resume(args) if args.detach && !as_background => crate::background::start(),
        Command::Resume(args) => resume::resume(args, json).await,
        Command::Merge(args) => integrate::merge(args, json).await,
        Command::Pr(args) => integrate::pr(args, json).await,
        Command::Gc(args) => gc::gc(args, json).await,
        Command::Run(args) => run::run(*args, json).await,
        Command::Send(args) => steer::send(args, json).await,
        Command::Cancel { task } => steer::cancel(task.as_deref(), json).await,
        Command::Wait(args) => wait::wait(args, json).await,
        Command::Reports { task } => reports::reports(task.as_deref(), json).await,
        Command::Summary { run } => reports::summary(run.as_deref(), json).await,
        Command::Status { run } => look::status(run.as_deref(), json).await,
        Command::Logs(args) => logs::logs(args, json).await,
        Command::Diff { task } => look::diff(&task, json).await,
        Command::Ws(command) => ws::dispatch(command, json).await,
        Command::Init { dry_run } => set_up::init(dry_run, json).await,
        Command::Doctor { provider } => set_up::doctor(provider, json).await,
        Command::Completions { shell } => set_up::completions(shell),
        Command::Schema => set_up::schema(),
        Command::Conformance(args) => conformance::conformance(args, json).await,
    }
}
