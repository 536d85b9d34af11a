//! Lets a later process recognise a secret that it does not have, as when `resume` is typed in another shell.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::Range;

use sandfan_core::{digest, random_token};
use serde::{Deserialize, Serialize};

/// A salted hash of a secret, with enough beside it to search a stream quickly.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fingerprint {
    pub(crate) length: usize,
    /// The sum of its bytes, wrapped. Only windows with this sum are hashed.
    sum: u8,
    salt: String,
    hash: String,
}

fn sum(bytes: &[u8]) -> u8 {
    bytes.iter().fold(0, |sum, byte| sum.wrapping_add(*byte))
}

fn hash(salt: &str, bytes: &[u8]) -> String {
    digest([salt.as_bytes(), bytes].concat(), 16)
}

/// The secrets of `prints` that are in `file`.
pub(crate) fn recover(mut file: File, prints: &[Fingerprint]) -> io::Result<BTreeSet<String>> {
    let overlap = prints.iter().map(|print| print.length).max().unwrap_or(0);
    let mut found = BTreeSet::new();
    let mut window = Vec::new();
    file.rewind()?;
    while (&file).take(1024 * 1024).read_to_end(&mut window)? > 0 {
        for place in prints.iter().flat_map(|print| print.find_in(&window)) {
            found.insert(String::from_utf8_lossy(&window[place]).into_owned());
        }
        window.drain(..window.len().saturating_sub(overlap));
    }
    Ok(found)
}

impl Fingerprint {
    pub(crate) fn of(secret: &[u8]) -> Self {
        let salt = random_token(8);
        Self { length: secret.len(), sum: sum(secret), hash: hash(&salt, secret), salt }
    }

    pub(crate) fn matches(&self, bytes: &[u8]) -> bool {
        bytes.len() == self.length && hash(&self.salt, bytes) == self.hash
    }

    /// Each place where its secret is in `bytes`.
    pub(crate) fn find_in(&self, bytes: &[u8]) -> Vec<Range<usize>> {
        let mut found = Vec::new();
        let mut running = 0_u8;
        for (index, byte) in bytes.iter().enumerate() {
            running = running.wrapping_add(*byte);
            let Some(start) = (index + 1).checked_sub(self.length.max(1)) else { continue };
            if running == self.sum && self.matches(&bytes[start..=index]) {
                found.push(start..index + 1);
            }
            running = running.wrapping_sub(bytes[start]);
        }
        found
    }
}
