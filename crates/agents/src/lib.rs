//! How to start each coding agent, and how to read what it prints.
//!
//! An [`Agent`] turns a prompt into a [`Command`](sandfan_core::Command). A [`Transcript`] turns
//! that command's stdout into [`AgentEvent`]s and a [`Verdict`], since an agent can fail and still
//! exit with 0.

mod acp;
mod adapter;
mod agent;
mod claude;
mod codex;
mod conversation;
mod definition;
mod event;
mod grok;
mod hermes;
mod install;
mod lines;
mod openclaw;
mod parser;
mod plain;
mod request;
mod transcript;

pub use agent::{Agent, is_on};
pub use conversation::{Conversation, Next, Turn};
pub use event::{AgentEvent, Failure, Verdict};
pub use lines::Lines;
pub use request::{Invocation, Limits, Place, Request};
pub use transcript::{Input, Transcript};
