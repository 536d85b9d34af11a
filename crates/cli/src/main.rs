//! The `sandfan` command. It parses, calls the libraries, and prints.

mod args;
mod background;
mod commands;
mod display;
mod exit;
mod output;
mod project;
mod signals;

use std::process::ExitCode;

use clap::Parser;
use tracing_subscriber::EnvFilter;

fn main() -> ExitCode {
    let args = args::Args::parse();
    tracing_subscriber::fmt().with_env_filter(EnvFilter::from_default_env()).with_writer(std::io::stderr).init();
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
