//! Fixtures and services for sandfan's own tests. Everything here panics if it cannot do its job.
#![allow(clippy::unwrap_used)]

mod project;
mod tools;

pub use project::{Project, Ran, wait_until};
pub use tools::{MODEL_SERVER, ModelServer, claude, claude_environment, left_out, tools_dir};
