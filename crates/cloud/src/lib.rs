//! What sandfan's cloud providers share: the life of a workspace that is a rented machine.
//!
//! A provider implements [`Vendor`], which rents, finds and returns machines, and [`Machine`], which
//! is a [`Transport`](sandfan_process::Transport) to one of them. A [`Fleet`] makes a
//! [`Backend`](sandfan_kit::Backend) of the two, and adds a queue for a full account.

mod calls;
mod fleet;
mod flow;
mod pages;
mod queue;
mod renewed;
mod sandbox;
pub mod settings;
mod tags;

mod vendor;

pub use calls::{RemoteInput, channel_of_calls};
pub use fleet::Fleet;
pub use flow::{Relay, read_ahead};
pub use pages::all_pages;
pub use renewed::Renewed;
pub use sandbox::Sandbox;

pub use tags::Tags;
pub use vendor::{Launched, Machine, Vendor, input_path, lost, may_yet_appear};
