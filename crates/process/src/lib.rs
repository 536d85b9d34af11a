//! Commands, process trees, files and jobs over any channel to a POSIX shell.
//!
//! A provider implements one method, [`Transport::open`], which starts `sh` and returns its byte
//! streams. A [`Launcher`] builds the rest of the contract on that: literal arguments, variables
//! that reach no command line, tree kill, files and jobs. The far side needs only `sh` and the
//! usual utilities, GNU, BSD or BusyBox.
//!
//! Every channel runs the same fixed command line, [`BOOT`]. All that varies travels on stdin.

mod blocking;
mod breaker;
mod call;
mod command;
mod files;
mod folders;
mod frames;
mod gpus;
mod image;
mod job;
mod launcher;
mod local;
mod locks;
mod once;
pub mod reports;
mod resident;
mod running;
mod script;
mod shell;
mod spawn;
mod transport;
mod tunnels;

pub use blocking::blocking;
pub use breaker::Breaker;
pub use files::unpack_command;
pub use folders::Folders;
pub use gpus::{GpuLoan, GpuSlots};
pub use image::{DEFAULT_IMAGE, check_image};
pub use launcher::{Launcher, Layout};
pub use local::{Local, REPOSITORY_VARIABLES};
pub use locks::IdLocks;
pub use once::Once;
pub use script::{Script, quote};
pub use shell::Shell;
pub use spawn::{output, spawn, spawn_blocking};
pub use transport::{BOOT, Channel, Frame, Quirks, Reader, Resize, Transport, signal_exit_code};
pub use tunnels::Tunnels;
