//! Fixtures and services for sandfan's own tests. Everything here panics if it cannot do its job,
//! so a test never passes for want of a service.
#![allow(clippy::disallowed_methods, clippy::unwrap_used)]

mod cloud;
mod docker;
mod follow_up;
mod kills;
mod login;
mod project;
mod sdk;
mod server;
mod set_up;
mod sshd;
mod suite;
mod tools;

pub use cloud::{cloud_table, emulate};
pub use docker::{BUSYBOX_IMAGE, GNU_IMAGE, Registry, docker, require_docker, with_podman};
pub use follow_up::{check_report_and_follow_up, reporting_task};
pub use kills::{Backend, FEW_KILLS, MANY_KILLS, check_kills};
pub use login::check_ssh_login;
pub use project::{Project, Ran, wait_until};
pub use sdk::Sdk;
pub use set_up::check_shared_set_up;
pub use sshd::{Relay, Sshd};
pub use suite::{Row, conform};
pub use tools::{
    MODEL_SERVER, ModelServer, agent_program, bind_host_files, claude_environment, claude_wheel, require, tools_dir,
};
