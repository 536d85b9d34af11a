//! Reading and checking the settings that cloud providers have in common.

use std::net::IpAddr;
use std::path::{Component, Path};
use std::time::{Duration, SystemTime};

use sandfan_core::{Error, ErrorKind, Result, Secret, Spec, parse_duration};
pub use sandfan_process::{DEFAULT_IMAGE, check_image};
use serde::{Deserialize, Deserializer};

/// What the names of our snapshots start with.
pub const SNAPSHOT_PREFIX: &str = "sandfan-snapshot-";

/// What to do about a lifetime that is too long.
pub const SHORTEN: &str = "shorten the `lifetime`, or the task's `timeout`, which counts once for each of its steps";

/// The error for what the account's plan, wallet or features rule out, in the vendor's `words`. Unlike
/// that of a full account it is not retryable, so no create waits for it to pass.
pub fn account_limit(words: &str, advice: &str) -> Error {
    Error::new(ErrorKind::Quota, format!("{words}; {advice}")).with_retryable(false)
}

/// The entries of the key `allow`, by kind.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct AllowList {
    /// CIDR blocks. An address is a block of one.
    pub blocks: Vec<String>,
    /// Domains.
    pub domains: Vec<String>,
}

impl AllowList {
    /// Sorts the entries.
    pub fn new(entries: &[String]) -> Self {
        let as_block =
            |entry: &String| entry.parse().map_or(entry.clone(), |address| format!("{address}/{}", width(address)));
        let (blocks, domains) = entries.iter().map(as_block).partition(|entry| entry.contains('/'));
        Self { blocks, domains }
    }
}

fn width(address: IpAddr) -> u8 {
    if address.is_ipv4() { 32 } else { 128 }
}

/// What becomes of a sandbox whose time is up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub enum OnExpiry {
    /// It is paused, which ends the bill for its compute and keeps its work.
    Pause,
    /// It is deleted, with its work.
    Delete,
}

/// The value of a setting, and words for where it came from.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Found {
    /// The value, trimmed. It may be a credential.
    pub value: Secret,
    /// Its key, variable or file.
    pub origin: String,
}

impl Found {
    /// `value` from `origin`, unless it is blank.
    pub fn new(value: &str, origin: impl Into<String>) -> Option<Self> {
        (!value.trim().is_empty()).then(|| Self { value: value.trim().into(), origin: origin.into() })
    }
}

/// Takes the config's value for `key`, or else the first of `variables` that is set. Blank counts as unset.
pub fn find(key: &str, configured: Option<&str>, variables: &[&str]) -> Option<Found> {
    let in_variable = |name: &&str| Found::new(&std::env::var_os(name)?.to_string_lossy(), *name);
    let in_config = configured.and_then(|value| Found::new(value, format!("`{key}` in the provider's config")));
    in_config.or_else(|| variables.iter().find_map(in_variable))
}

/// Reads a duration such as `"30m"`, for `#[serde(deserialize_with)]`.
pub fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    parse_duration(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
}

/// Whole seconds, rounded up, from 1 to what fits in 31 bits. Vendors give zero other meanings.
pub fn seconds(duration: Duration) -> u32 {
    duration.as_millis().div_ceil(1000).clamp(1, i32::MAX as u128) as u32
}

/// How long it is from now until `time`.
pub fn time_until(time: SystemTime) -> Duration {
    time.duration_since(SystemTime::now()).unwrap_or_default()
}

/// Checks the key `folder`, which also has to fit in a label.
pub fn check_folder(folder: &Path) -> Result<()> {
    let is_plain = folder.to_str().is_some_and(|text| text.len() <= 200 && !text.contains(char::is_control));
    let climbs = folder.components().any(|part| part == Component::ParentDir);
    if !is_plain || !folder.is_absolute() || climbs {
        return Err(Error::invalid("`folder` must be an absolute path in the sandbox, of at most 200 bytes"));
    }
    Ok(())
}

/// Checks the key `allow`.
pub fn check_allow(entries: &[String]) -> Result<()> {
    let is_valid = |entry: &&String| match entry.split_once('/') {
        Some((address, bits)) => {
            address.parse().is_ok_and(|address| bits.parse().is_ok_and(|bits: u8| bits <= width(address)))
        }
        None => {
            let is_domain = entry.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_*".contains(&byte));
            !entry.is_empty() && (is_domain || entry.parse::<IpAddr>().is_ok())
        }
    };
    match entries.iter().find(|entry| !is_valid(entry)) {
        Some(entry) => Err(Error::invalid(format!(
            "{entry:?} in `allow` is not a domain, an address or a CIDR block: write \"github.com\""
        ))),
        None => Ok(()),
    }
}

/// Checks the key `creates_per_second`.
pub fn check_rate(creates_per_second: f64) -> Result<()> {
    if !creates_per_second.is_finite() || creates_per_second <= 0.0 {
        return Err(Error::invalid("`creates_per_second` must be a number above zero"));
    }
    Ok(())
}

/// Refuses a part of a CPU, which `vendor` does not sell.
pub fn check_whole_cpus(vendor: &str, spec: &Spec) -> Result<()> {
    if spec.get_resources().cpus.is_some_and(|cpus| cpus.fract() != 0.0) {
        return Err(Error::new(ErrorKind::Unsupported, format!("{vendor} gives whole CPUs: round `cpus` up")));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_of_either_family_is_a_block() {
        let list = AllowList::new(&["10.0.0.1", "2001:db8::1", "example.com"].map(Into::into));
        assert_eq!(
            (list.blocks.join(" "), list.domains.join(" ")),
            ("10.0.0.1/32 2001:db8::1/128".into(), "example.com".into())
        );
        assert!(check_allow(&["10.0.0.0/33".into()]).is_err() && check_allow(&["2001:db8::/33".into()]).is_ok());
    }
}
