//! Decides whether a host is who it claims to be. russh's own check knows neither wildcards nor
//! `@revoked`, and takes a known host that shows another type of key for a new one.

use std::io::Write;
use std::sync::{Mutex, PoisonError};

use hmac::{Hmac, KeyInit, Mac};
use russh::keys::ssh_key::known_hosts::{Entry, HostPatterns, Marker};
use russh::keys::{Algorithm, HashAlg, PublicKey};
use sandfan_core::{Context, Error, ErrorKind, Result};
use wildmatch::WildMatch;

use crate::HostKeys;
use crate::route::Hop;

/// Several connections may meet one new host at the same moment.
static LEARNING: Mutex<()> = Mutex::new(());

fn matches(patterns: &HostPatterns, name: &str) -> bool {
    match patterns {
        HostPatterns::HashedName { salt, hash } => {
            Hmac::<sha1::Sha1>::new_from_slice(salt).is_ok_and(|mac| mac.chain_update(name).verify_slice(hash).is_ok())
        }
        HostPatterns::Patterns(patterns) => {
            let fits = |pattern: &str| WildMatch::new_case_insensitive(pattern).matches(name);
            !patterns.iter().filter_map(|pattern| pattern.strip_prefix('!')).any(fits)
                && patterns.iter().any(|pattern| fits(pattern))
        }
    }
}

/// The entries for this host, each with its `file:line`.
fn entries(hop: &Hop) -> Result<Vec<(Entry, String)>> {
    let mut found = Vec::new();
    for path in &hop.known_hosts {
        let bytes = match std::fs::read(path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => continue,
            read => read.context(|| format!("cannot read {}", path.display()))?,
        };
        for (index, line) in
            String::from_utf8_lossy(&bytes).lines().enumerate().filter(|(_, line)| !line.trim_start().starts_with('#'))
        {
            let entry = line.parse::<Entry>().ok().filter(|entry| matches(entry.host_patterns(), &hop.key_name));
            found.extend(entry.map(|entry| (entry, format!("{}:{}", path.display(), index + 1))));
        }
    }
    Ok(found)
}

/// Puts first the types of key that we know for this host, so that it shows one of those.
pub(crate) fn prefer_known(hop: &Hop, algorithms: &mut [Algorithm]) -> Result<()> {
    let known: Vec<_> = entries(hop)?
        .iter()
        .filter(|(entry, _)| entry.marker().is_none())
        .map(|(entry, _)| entry.public_key().algorithm())
        .collect();
    algorithms.sort_by_key(|offered| {
        !known.iter().any(|known| known == offered || (known.clone().is_rsa() && offered.clone().is_rsa()))
    });
    Ok(())
}

pub(crate) fn verify(hop: &Hop, key: &PublicKey) -> Result<()> {
    let _alone = LEARNING.lock().unwrap_or_else(PoisonError::into_inner);
    let (name, shown) = (&hop.key_name, format!("{} {}", key.algorithm(), key.fingerprint(HashAlg::Sha256)));
    let refuse = |message| Err(Error::new(ErrorKind::Auth, message));
    let entries = entries(hop)?;
    let is_key = |entry: &Entry| entry.public_key().key_data() == key.key_data();
    if let Some((_, place)) =
        entries.iter().find(|(entry, _)| entry.marker() == Some(&Marker::Revoked) && is_key(entry))
    {
        return refuse(format!("the host key of {name} ({shown}) is revoked at {place}"));
    }
    for path in &hop.revoked_keys {
        let list = std::fs::read(path).context(|| format!("cannot read RevokedHostKeys {}", path.display()))?;
        if list.starts_with(b"SSHKRL") {
            return refuse(format!(
                "{} is a binary revocation list, which sandfan cannot check: list the keys as text",
                path.display()
            ));
        }
        let is_revoked =
            |line: &str| PublicKey::from_openssh(line.trim()).is_ok_and(|listed| listed.key_data() == key.key_data());
        if String::from_utf8_lossy(&list).lines().any(is_revoked) {
            return refuse(format!("the host key of {name} ({shown}) is revoked in {}", path.display()));
        }
    }
    let known: Vec<_> = entries.iter().filter(|(entry, _)| entry.marker().is_none()).collect();
    match (known.first(), hop.host_keys) {
        _ if known.iter().any(|(entry, _)| is_key(entry)) => Ok(()),
        (Some((_, place)), _) => refuse(format!(
            "the host key of {name} has changed to {shown}, and someone may be listening in; if the change is expected, \
             remove the old key at {place} (`ssh-keygen -R '{name}'`)"
        )),
        (None, HostKeys::AcceptNew) => learn(hop, key),
        (None, _) => refuse(format!(
            "the host key of {name} is unknown ({shown}): check it by connecting once with `ssh {}`, or set \
             host_keys = \"accept-new\" in your own config",
            hop.alias
        )),
    }
}

fn learn(hop: &Hop, key: &PublicKey) -> Result<()> {
    let Some(path) = hop.known_hosts.first() else { return Ok(()) };
    let append = || {
        std::fs::create_dir_all(path.parent().unwrap_or(path))?;
        let needs_newline = std::fs::read(path).is_ok_and(|text| text.last().is_some_and(|&last| last != b'\n'));
        let line = format!(
            "{}{} {}\n",
            if needs_newline { "\n" } else { "" },
            hop.key_name,
            key.to_openssh().map_err(std::io::Error::other)?
        );
        std::fs::File::options().create(true).append(true).open(path)?.write_all(line.as_bytes())
    };
    append().context(|| format!("cannot add the host's key to {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_have_wildcards_and_negation() {
        let patterns = "*.lab,!bad.lab,[box?]:2222".parse().unwrap();
        assert_eq!(
            ["GPU.lab", "bad.lab", "[box1]:2222", "box1"].map(|name| matches(&patterns, name)),
            [true, false, true, false]
        );
    }
}
