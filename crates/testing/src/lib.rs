//! A fake provider, for unit tests of code that uses workspaces.
//!
//! [`FakeProvider`] keeps its workspaces in memory. It runs nothing: your closure answers each
//! command with a [`Reply`]. You can make any [`Operation`] meet a [`Fault`], and afterwards look at
//! the [calls](FakeProvider::calls), the [commands that started](FakeProvider::executions) and the
//! [files](FakeWorkspace::tree).
//!
//! ```
//! # use sandfan_core as sandfan;
//! # use sandfan_testing::{FakeProvider, Fault, Operation, Reply};
//! use std::time::Duration;
//! use sandfan::{Command, Error, ErrorKind, Provider, Source, Spec, Workspace};
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> sandfan::Result<()> {
//! let provider = FakeProvider::new().with_file("README", "hello\n");
//! provider.on_command(|_workspace, _command| {
//!     Reply::new().stdout("working\n").sleep(Duration::from_secs(600)).write("README", "goodbye\n")
//! });
//! let workspace = provider.create(&Spec::new(Source::head("."))).await?;
//!
//! // The job starts, but the reply is lost. Trying again does not start it twice.
//! let (id, command) = ("edit".parse()?, Command::new("agent"));
//! provider.inject(Operation::StartJob, Fault::FailAfter(Error::new(ErrorKind::Transport, "no answer")));
//! assert!(workspace.jobs().start(&id, &command).await.is_err());
//! workspace.jobs().start(&id, &command).await?.wait().await?;
//!
//! assert_eq!(provider.executions().len(), 1);
//! assert_eq!(workspace.fetch_diff().await?.files.len(), 1);
//! # Ok(())
//! # }
//! ```
//!
//! # Time and order
//!
//! The fake reads only tokio's clock, so under `#[tokio::test(start_paused = true)]` a command of ten
//! minutes takes no time. It spawns no task and draws no random number: on one thread, the same calls
//! give the same results. Keep one provider in one runtime, since each paused runtime has its own clock.
//!
//! # What differs from a real provider
//!
//! - There is no git. A [`Diff`](sandfan_core::Diff) lists the changed files, and its ids are digests of
//!   their content. It has no patch and no pack, so it cannot be imported into a repository.
//! - No file is ignored or taken for an artifact.
//! - There are no folders, modes or symlinks, and every working directory exists.
//! - A command dies of the first signal that it gets, and leaves nothing in the background.

mod call;
mod diff;
mod execution;
mod features;
mod job;
mod process;
mod provider;
mod reply;
mod state;
mod workspace;

pub use call::{Call, Fault, Operation};
pub use execution::Execution;
pub use provider::FakeProvider;
pub use reply::Reply;
pub use state::Tree;
pub use workspace::FakeWorkspace;
