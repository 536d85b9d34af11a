//! Emulated clouds.

use sandfan_emulators::{Emulator, Options, Vendor};

/// Starts an emulator, with the options that `adjust` leaves.
pub fn emulate(vendor: Vendor, adjust: impl FnOnce(&mut Options)) -> Emulator {
    let mut options = Options::new(vendor);
    adjust(&mut options);
    Emulator::start(options).unwrap()
}

/// The keys of a provider's table that point it at `emulator`, whatever the environment says.
pub fn cloud_table(emulator: &Emulator) -> String {
    let key = |(variable, value): (&str, String)| {
        let key = variable.split_once('_').unwrap().1.trim_start_matches("V2_").to_lowercase();
        format!("{key} = {value:?}\n")
    };
    let is_for_sdk = |variable: &str| {
        ["DAYTONA_SANDBOX_EVENTS", "MODAL_SANDBOX_V2", "SPRITES_CLIENT_SIGNALS", "SSL_CERT_FILE"].contains(&variable)
    };
    emulator.environment().into_iter().filter(|(variable, _)| !is_for_sdk(variable)).map(key).collect::<String>()
        + "creates_per_second = 100\n"
}
