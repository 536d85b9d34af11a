//! One module for each command.

mod conformance;
mod logs;
mod look;
mod run;
mod ws;

use crate::args::{Args, Command};
use crate::exit::Exit;

pub(crate) async fn dispatch(Args { command, json }: Args) -> Exit {
    match command {
        Command::Run(args) => run::run(args, json).await,
        Command::Status { run } => look::status(run.as_deref(), json).await,
        Command::Logs(args) => logs::logs(args, json).await,
        Command::Diff { task } => look::diff(&task, json).await,
        Command::Ws(command) => ws::dispatch(command, json).await,
        Command::Conformance(args) => conformance::conformance(args, json).await,
    }
}
