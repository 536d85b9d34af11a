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
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing_subscriber::EnvFilter;

/// Commands inherit the limit, and some close every descriptor up to it.
const MAX_FILES: u64 = 65_536;

/// A running task holds about ten descriptors, and the usual soft limit is 1,024.
fn raise_file_limit() {
    let files = getrlimit(Resource::Nofile);
    // macOS refuses more than 10,240, whatever the hard limit.
    let wanted = [MAX_FILES, 10_240].map(|count| files.maximum.map_or(count, |most| count.min(most)));
    let mut higher = wanted.into_iter().filter(|&count| files.current.is_some_and(|current| current < count));
    higher.any(|count| setrlimit(Resource::Nofile, Rlimit { current: Some(count), ..files }).is_ok());
}

fn start_tracing(verbosity: u8) {
    let ours = ["sandfan=warn", "sandfan=info", "sandfan=debug"][usize::from(verbosity.min(2))];
    let filter = std::env::var("RUST_LOG").ok().filter(|filter| !filter.is_empty()).unwrap_or(ours.into());
    // Its complaint about a closed pipe would go to the same pipe, and panic.
    let logger = tracing_subscriber::fmt().with_writer(std::io::stderr).log_internal_errors(false);
    logger.with_env_filter(EnvFilter::new(filter)).init();
}

fn main() -> ExitCode {
    let args = args::Args::parse();
    start_tracing(args.verbose);
    raise_file_limit();
    let runtime = match tokio::runtime::Runtime::new() {
        Ok(runtime) => runtime,
        Err(error) => {
            return exit::Failure::from(sandfan::Error::other("cannot start").with_source(error)).report().into();
        }
    };
    let code = runtime.block_on(commands::dispatch(args)).unwrap_or_else(exit::Failure::report);
    // A thread may be stuck reading stdin, and must not keep us from exiting.
    runtime.shutdown_background();
    code.into()
}
