//! Reads and adds to `known_hosts` files. russh's own reader knows neither wildcards nor markers.

use std::io::Write;

use hmac::{Hmac, KeyInit, Mac};
use russh::keys::ssh_key::known_hosts::{HostPatterns, Marker};
use russh::keys::ssh_key::public::KeyData;
use russh::keys::{Certificate, PublicKey};
use sandfan_core::{Context, Result};
use wildmatch::WildMatch;

use crate::route::Hop;

/// One line that is about the host.
pub(crate) struct Entry {
    pub(crate) marker: Option<Marker>,
    pub(crate) key: KeyData,
    /// `file:line`.
    pub(crate) place: String,
    /// Whether it fits only the host's name with no port, though the port is not the usual one.
    pub(crate) lacks_port: bool,
}

/// The entries for this host. Like `ssh`, it passes over lines that it cannot read.
pub(crate) fn entries(hop: &Hop) -> Result<Vec<Entry>> {
    let mut found = Vec::new();
    for path in &hop.known_hosts {
        let bytes = match std::fs::read(path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => continue,
            read => read.context(|| format!("cannot read {}", path.display()))?,
        };
        for (index, line) in String::from_utf8_lossy(&bytes).lines().enumerate() {
            found.extend(entry(hop, line, format!("{}:{}", path.display(), index + 1)));
        }
    }
    Ok(found)
}

fn entry(hop: &Hop, line: &str, place: String) -> Option<Entry> {
    let mut words = words(line).peekable();
    let marker = words.next_if(|word| word.starts_with('@')).map(str::parse).transpose().ok()?;
    let patterns = words.next()?.parse().ok()?;
    let lacks_port = !matches(&patterns, &hop.key_name);
    if lacks_port && !matches(&patterns, &hop.principal) {
        return None;
    }
    Some(Entry { marker, key: key(words)?, place, lacks_port })
}

/// The keys in a file that has one on each line.
pub(crate) fn listed_keys(text: &str) -> impl Iterator<Item = KeyData> {
    text.lines().filter_map(|line| key(words(line)))
}

fn words(line: &str) -> impl Iterator<Item = &str> {
    line.trim_start_matches('\u{feff}').split_whitespace().take_while(|word| !word.starts_with('#'))
}

/// A certificate stands for the key in it.
fn key<'a>(mut words: impl Iterator<Item = &'a str>) -> Option<KeyData> {
    let text = format!("{} {}", words.next()?, words.next()?);
    match Certificate::from_openssh(&text) {
        Ok(certificate) => Some(certificate.public_key().clone()),
        Err(_) => Some(PublicKey::from_openssh(&text).ok()?.key_data().clone()),
    }
}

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

/// Adds the host's key to the first file.
pub(crate) fn learn(hop: &Hop, key: &KeyData) -> Result<()> {
    let Some(path) = hop.known_hosts.first() else { return Ok(()) };
    let append = || {
        std::fs::create_dir_all(path.parent().unwrap_or(path))?;
        let needs_newline = std::fs::read(path).is_ok_and(|text| text.last().is_some_and(|&last| last != b'\n'));
        let key = PublicKey::from(key.clone()).to_openssh().map_err(std::io::Error::other)?;
        let line = format!("{}{} {key}\n", if needs_newline { "\n" } else { "" }, hop.key_name);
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
