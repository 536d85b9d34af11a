//! The contract between a program and the places where it runs commands.
//!
//! A [`Workspace`] is a copy of some code plus the means to run commands in it. It has five verbs:
//! [`create`](Workspace::create), [`exec`](Workspace::exec), [`stream`](Workspace::stream),
//! [`fetch_diff`](Workspace::fetch_diff) and [`destroy`](Workspace::destroy). A [`Provider`] holds
//! what the workspaces of one backend share. [`AnyWorkspace`] and [`AnyProvider`] give the same
//! verbs for a backend chosen at run time.
//!
//! The documentation in this crate is the specification. What it promises holds on every backend,
//! and `sandfan-conformance` checks it. Everything here needs a tokio runtime.
//!
//! # Dropping things
//!
//! | dropped | effect |
//! |---|---|
//! | a workspace, a provider or a [`Job`] | nothing there ends: attach again by id. The last handle closes its [tunnels](Endpoint::tunnelled) |
//! | a [`Process`], or the last of its parts | its process tree is killed, best effort |
//! | an `exec` future | the same |
//! | a `create` future | a workspace may remain: [`Provider::remove`] its id, which waits for what was under way, or use [`Spec::cancel_with`] |
//! | any other future | the operation may or may not have happened, and is safe to repeat |

mod cancel;
mod capability;
mod command;
mod diff;
mod dirs;
mod duration;
mod error;
pub mod exchange;
mod features;
mod files;
mod git_ref;
mod hint;
mod id;
mod job;
mod output;
mod payload;
mod process;
mod provider;
mod secret;
mod spec;
pub mod text;
mod workspace;

pub use async_trait::async_trait;
pub use bytes::Bytes;

pub use cancel::Cancel;
pub use capability::{Capabilities, Capability};
pub use command::{Command, EnvValue, Stdin};
pub use diff::{Ancestry, ChangeKind, Diff, DiffOptions, FileChange, LeftBehind, LeftBehindReason, Unfinished};
pub use dirs::{expand_home, user_config_dir, user_state_dir};
pub use duration::{format_duration, parse_duration};
pub use error::{Context, Error, ErrorKind, Result};
pub use features::{Checkpoints, Endpoint, Pause, Ports, Pty, Snapshot, SnapshotTag, Snapshots, TerminalSize};
pub use files::Files;
pub use git_ref::GitRef;
pub use hint::Hint;
pub use id::{ObjectId, WorkspaceId, digest, random_token};
pub use job::{Job, JobControl, JobEnd, JobEvent, JobEvents, JobId, Jobs, Offsets};
pub use output::{Chunk, ExitCause, ExitStatus, Output};
pub use payload::{Payload, PayloadWriter};
pub use process::{Process, ProcessControl, ProcessHandle, ProcessInput, ProcessOutput, Signal};
pub use provider::{AnyProvider, Provider, WorkspaceInfo, WorkspaceStatus};
pub use secret::Secret;
pub use spec::{Gpu, Labels, Network, Progress, Resources, Source, Spec};
pub use workspace::{AnyWorkspace, Workspace};
