use std::io;
use std::sync::Arc;
use std::time::Duration;

use clap::{Parser, ValueEnum};

use crate::api::Api;
use crate::world::World;
use crate::{daytona, e2b, modal, sprites};

/// Whose service is emulated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[non_exhaustive]
pub enum Vendor {
    /// E2B.
    E2b,
    /// Daytona, with its v2 API.
    Daytona,
    /// Fly.io Sprites.
    Sprites,
    /// Modal, with its V1 sandboxes.
    Modal,
}

/// A flag's default for each vendor: the limit of E2B's Hobby plan, Daytona's and Modal's Starter plans, and
/// Sprites' pay as you go.
fn by_vendor(e2b: &'static str, daytona: &'static str, sprites: &'static str, modal: &'static str) -> [Preset; 4] {
    [("vendor", "e2b", e2b), ("vendor", "daytona", daytona), ("vendor", "sprites", sprites), ("vendor", "modal", modal)]
}

/// Another argument, a value of it, and the default that goes with that value.
type Preset = (&'static str, &'static str, &'static str);

impl Vendor {
    /// The name and meaning of each awkward behaviour that can be switched on.
    pub fn quirks(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::E2b => e2b::QUIRKS,
            Self::Daytona => daytona::QUIRKS,
            Self::Sprites => sprites::QUIRKS,
            Self::Modal => modal::QUIRKS,
        }
    }

    pub(crate) fn api(self, world: Arc<World>) -> Arc<dyn Api> {
        match self {
            Self::E2b => Arc::new(e2b::E2b::new(world)),
            Self::Daytona => Arc::new(daytona::Daytona::new(world)),
            Self::Sprites => Arc::new(sprites::Sprites::new(world)),
            Self::Modal => Arc::new(modal::Modal::new(world)),
        }
    }
}

/// Serves a vendor's API on loopback, prints one line of JSON with the variables that point a client
/// at it, and runs until it is terminated. The limits default to those of the vendor's entry plan.
#[derive(Clone, Debug, Parser)]
#[command(name = "sandfan-emulator", version)]
#[non_exhaustive]
pub struct Options {
    /// Whose service to emulate.
    pub vendor: Vendor,
    /// The port to listen on, or 0 for any.
    #[arg(long, default_value_t = 0)]
    pub port: u16,
    /// How long each request is held up, as in 50ms.
    #[arg(long, default_value = "0s", value_parser = duration)]
    pub latency: Duration,
    /// The share of requests, from 0 to 1, that get a 429, a 5xx, a cut stream or no reply.
    #[arg(long, default_value_t = 0.0)]
    pub fault_rate: f64,
    /// Seeds the choice of faults.
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
    /// The most sandboxes that may run at once.
    #[arg(long, required = false, default_value_ifs = by_vendor("20", "100", "3", "100"))]
    pub max_sandboxes: usize,
    /// The most creates in a second, or 0 for no limit.
    #[arg(long, required = false, default_value_ifs = by_vendor("1", "0", "10", "5"))]
    pub creates_per_second: usize,
    /// The longest that a sandbox may be given to live.
    #[arg(long, required = false, default_value_ifs = by_vendor("1h", "24h", "24h", "24h"), value_parser = duration)]
    pub max_lifetime: Duration,
    /// How long a deleted sandbox goes on counting against the account.
    #[arg(long, default_value = "0s", value_parser = duration)]
    pub delete_time: Duration,
    /// The most entries on a page of a listing, if the vendor's own limit is not lower.
    #[arg(long, default_value_t = 1000)]
    pub page_size: usize,
    /// An awkward behaviour to switch on, or `all`. An unknown name lists them. May be repeated.
    #[arg(long = "quirk", value_name = "NAME")]
    pub quirks: Vec<String>,
    /// A port on this machine's loopback that sandboxes can reach on their own, as they can the
    /// emulator's. They have no other network. May be repeated.
    #[arg(long, value_name = "PORT")]
    pub reach: Vec<u16>,
    /// Keep every request and its reply, with their bodies, for `GET /_emulator/requests`.
    #[arg(long)]
    pub record: bool,
    /// Serve HTTPS, with a certificate of its own that the variable SSL_CERT_FILE names.
    #[arg(long)]
    pub tls: bool,
}

pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    let parsed = text.parse::<jiff::SignedDuration>().ok().and_then(|signed| signed.try_into().ok());
    let century = Duration::from_secs(100 * 365 * 24 * 3600);
    parsed.filter(|duration| *duration <= century).ok_or("write a number with a unit, as in 50ms or 2h".into())
}

impl Options {
    /// An account on the vendor's entry plan, with no faults and no quirks.
    pub fn new(vendor: Vendor) -> Self {
        let name = vendor.to_possible_value().unwrap_or_default();
        Self::parse_from(["", name.get_name()])
    }

    /// Lifts the plan's limits on the number, rate and lifetime of sandboxes.
    pub fn lift_limits(&mut self) {
        self.max_sandboxes = 1000;
        self.creates_per_second = 0;
        self.max_lifetime = Duration::from_secs(24 * 3600);
    }

    pub(crate) fn check(&self) -> io::Result<()> {
        let invalid = |message| Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        let known = self.vendor.quirks();
        let is_unknown = |name: &&String| *name != "all" && known.iter().all(|(known, _)| known != *name);
        if let Some(name) = self.quirks.iter().find(is_unknown) {
            let list: String = known.iter().map(|(name, meaning)| format!("\n  {name}: {meaning}")).collect();
            return invalid(format!("there is no quirk {name:?}; there are `all`, and:{list}"));
        }
        if !(0.0..=1.0).contains(&self.fault_rate) || self.page_size == 0 {
            return invalid("the fault rate must be from 0 to 1, and the page size 1 or more".into());
        }
        Ok(())
    }
}
