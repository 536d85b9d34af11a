//! Emulators of cloud sandbox services, for testing clients where no cloud can be reached.
//!
//! An [`Emulator`] serves one vendor's wire protocol on loopback. Its sandboxes run real processes,
//! each in namespaces and on a disk of its own. It is written from the vendor's spec and source, and
//! shares no code with sandfan's providers. It needs Linux, bubblewrap and `/usr/bin/python3`.
//!
//! ```no_run
//! use sandfan_emulators::{Emulator, Fault, Options, Vendor};
//!
//! let emulator = Emulator::start(Options::new(Vendor::E2b))?;
//! emulator.inject("POST /v2/sandboxes", Fault::LostReply);
//! std::process::Command::new("my-client").envs(emulator.environment()).status()?;
//! assert_eq!(emulator.sandboxes().len(), 1);
//! # Ok::<(), std::io::Error>(())
//! ```
// The emulators run only on Linux, where starting a process leaks no pipe.
#![allow(clippy::disallowed_methods)]
// A refusal is a whole reply, as large as a success.
#![allow(clippy::result_large_err)]

mod api;
mod call;
mod control;
mod daytona;
mod e2b;
mod emulator;

mod faults;
mod machine;
mod modal;
mod options;
mod proxy;
mod server;
mod sprites;
mod tls;
mod world;

pub use api::Sandbox;
pub use emulator::Emulator;
pub use faults::Fault;
pub use options::{Options, Vendor};
pub use world::{Recorded, Traffic};
