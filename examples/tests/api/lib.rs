//! The API of the latest release still compiles. Nothing here runs.
//!
//! `release.rs` has the release's rustdoc of `sandfan`, its examples and the Rust in its manual.
//! Below are the names in other crates that the manual mentions only in its text.
#![allow(warnings, clippy::all, clippy::restriction)]

#[rustfmt::skip]
mod release;

use sandfan_cloud::{Machine, Vendor};
use sandfan_emulators::Emulator;

fn quirks(quirks: sandfan_process::Quirks) -> bool {
    quirks.slow_to_open
}
