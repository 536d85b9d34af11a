//! The `sandfan` command. It parses, calls the libraries, and prints.

mod args;
mod background;
mod commands;
mod display;
mod exit;
mod hints;
mod output;
mod project;
mod signals;

use std::process::ExitCode;

use clap::Parser;
use sandfan::Context;
use tracing_subscriber::EnvFilter;

/// A running task holds about ten descriptors, and the usual soft limit is 1,024. It goes no higher than this,
/// because commands inherit it, and some close every descriptor up to it.
const MAX_FILES: u64 = 65_536;

fn start_tracing(verbosity: u8) {
    let ours = ["sandfan=warn", "sandfan=info", "sandfan=debug"][usize::from(verbosity.min(2))];
    let filter = std::env::var("RUST_LOG").ok().filter(|filter| !filter.is_empty()).unwrap_or(ours.into());
    // Its complaint about a closed pipe would go to the same pipe, and panic.
    let logger = tracing_subscriber::fmt().with_writer(std::io::stderr).log_internal_errors(false);
    logger.with_env_filter(EnvFilter::new(filter)).init();
}

fn run(args: args::Args) -> exit::Exit {
    let runtime = tokio::runtime::Runtime::new().context(|| "cannot start")?;
    let exit = runtime.block_on(commands::dispatch(args));
    // A thread may be stuck reading stdin, and must not keep us from exiting.
    runtime.shutdown_background();
    exit
}

fn main() -> ExitCode {
    let args = args::Args::parse();
    start_tracing(args.verbose);
    rlimit::increase_nofile_limit(MAX_FILES).ok();
    run(args).unwrap_or_else(exit::Failure::report).into()
}
