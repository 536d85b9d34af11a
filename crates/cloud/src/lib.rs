//! What sandfan's cloud providers share: the life of a workspace that is a rented machine.
//!
//! A provider implements [`Vendor`], which rents, finds and returns machines, and [`Machine`], which
//! is a [`Transport`](sandfan_process::Transport) to one of them. A [`Fleet`] adds the rest of the
//! contract: one machine for each id, a queue for a full account, the code, and nothing left by a
//! create that failed. [`implement_traits!`] puts that behind the provider's own two types.

mod calls;
mod fleet;
mod flow;
mod pages;
mod queue;
mod renewed;
mod sandbox;
pub mod settings;
mod tags;
mod traits;
mod vendor;

pub use calls::{RemoteInput, channel_of_calls};
pub use fleet::Fleet;
pub use flow::{Relay, read_ahead};
pub use pages::all_pages;
pub use renewed::Renewed;
pub use sandbox::Sandbox;
#[doc(hidden)]
pub use sandfan_process::Once;
pub use tags::Tags;
pub use vendor::{Launched, Machine, Vendor, input_path, lost, may_yet_appear};

#[doc(hidden)]
pub use sandfan_core as __core;
