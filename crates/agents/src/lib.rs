//! How to start each coding agent, and how to read what it prints.
//!
//! An [`Agent`] turns a prompt into a [`Command`](sandfan_core::Command). A [`Transcript`] turns
//! that command's stdout into [`AgentEvent`]s and a [`Verdict`], since an agent can fail and still
//! exit with 0.

mod agent;
mod claude;
mod event;
mod lines;
mod plain;
mod transcript;

pub use agent::{Agent, Invocation, Request};
pub use event::{AgentEvent, Verdict};
pub use lines::Lines;
pub use transcript::Transcript;
