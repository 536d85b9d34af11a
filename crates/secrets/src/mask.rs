//! Replaces each secret in a stream by as many `*`, so that offsets into the stream still hold.

use std::ops::Range;
use std::sync::Arc;

use aho_corasick::AhoCorasick;
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use itertools::Itertools;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::MIN_SECRET;
use crate::fingerprint::Fingerprint;
use crate::pieces::Joiner;

/// A line that ends in less of a secret's start than this is shown at once.
const MIN_WRAPPED: usize = 4;
/// The most that waits for the rest of a secret.
const MAX_HELD: usize = 1024 * 1024;
const ESCAPED_IN_URLS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// The forms in which programs print a secret: as it is, without its spaces, in JSON, in a URL, in Base64,
/// and as a list of its bytes, which is how Grok reports a command's output.
pub(crate) fn forms(secret: &str) -> impl Iterator<Item = String> {
    let json = serde_json::to_string(secret).unwrap_or_default();
    let in_json = json.get(1..json.len() - 1).unwrap_or_default().to_owned();
    // It may start at any of three places in a group. The letters at its ends also depend on its neighbours.
    let in_base64 = (0..3).map(move |before: usize| {
        let encoded = STANDARD_NO_PAD.encode([&[0; 2][..before], secret.as_bytes()].concat());
        encoded[(before * 8).div_ceil(6)..(before + secret.len()) * 8 / 6].to_owned()
    });
    let in_url = utf8_percent_encode(secret, ESCAPED_IN_URLS).to_string();
    let as_bytes = secret.bytes().join(",");
    [secret.to_owned(), secret.split_whitespace().collect(), in_json, in_url, as_bytes].into_iter().chain(in_base64)
}

#[derive(Default)]
struct Patterns {
    forms: Vec<String>,
    finder: Option<AhoCorasick>,
    /// The secrets that only an earlier process had.
    fingerprints: Vec<Fingerprint>,
}

impl Patterns {
    fn find_in(&self, bytes: &[u8]) -> Vec<Range<usize>> {
        let matches = self.finder.iter().flat_map(|finder| finder.find_overlapping_iter(bytes));
        let known = matches.map(|found| found.range());
        known.chain(self.fingerprints.iter().flat_map(|print| print.find_in(bytes))).collect()
    }

    /// How many of the last bytes are the start of a known secret.
    fn begun_in(&self, bytes: &[u8]) -> usize {
        let begun = |form: &[u8]| (1..form.len()).rev().find(|&length| bytes.ends_with(&form[..length]));
        self.forms.iter().map(String::as_bytes).filter_map(begun).max().unwrap_or(0)
    }

    /// How many of the last bytes may be the start of a secret that has only a fingerprint. None spans lines.
    fn may_be_begun_in(&self, bytes: &[u8]) -> usize {
        let longest = self.fingerprints.iter().map(|print| print.length.saturating_sub(1)).max().unwrap_or(0);
        bytes.iter().rev().take(longest).take_while(|&&byte| byte != b'\n').count()
    }
}

/// The last bytes of the stream, or of a selection from it, which may begin a secret.
#[derive(Clone, Default)]
struct Reading {
    bytes: Vec<u8>,
    /// Where each is in the stream.
    places: Vec<u64>,
}

impl Reading {
    fn keep_last(&mut self, count: usize) {
        self.bytes.drain(..self.bytes.len() - count);
        self.places.drain(..self.places.len() - count);
    }
}

/// Masks the secrets in one stream, also where one is split between chunks. The default masks nothing.
#[derive(Clone, Default, derive_more::Debug)]
#[debug("Masker")]
pub struct Masker {
    patterns: Arc<Patterns>,
    /// The end of the stream so far, masked, which may begin a secret.
    held: Vec<u8>,
    /// How much came before that.
    released: u64,
    /// The stream as it is.
    exact: Reading,
    /// The stream without the line breaks, colours and JSON that may split a secret.
    joined: Reading,
    joiner: Joiner,
}

impl Masker {
    pub(crate) fn new<'a>(secrets: impl Iterator<Item = &'a str>, fingerprints: Vec<Fingerprint>) -> Self {
        let forms = secrets.flat_map(forms).filter(|form| form.len() >= MIN_SECRET).unique().collect_vec();
        let finder = if forms.is_empty() { None } else { AhoCorasick::new(&forms).ok() };
        Self { patterns: Arc::new(Patterns { forms, finder, fingerprints }), ..Self::default() }
    }

    /// Takes more of the stream, and returns what is safe to show.
    pub fn push(&mut self, bytes: &[u8]) -> Vec<u8> {
        if self.patterns.forms.is_empty() && self.patterns.fingerprints.is_empty() {
            return bytes.to_vec();
        }
        let start = self.released + self.held.len() as u64;
        self.held.extend_from_slice(bytes);
        self.exact.bytes.extend_from_slice(bytes);
        self.exact.places.extend(start..start + bytes.len() as u64);
        for (place, &byte) in (start..).zip(bytes) {
            if self.joiner.reads(byte) {
                self.joined.bytes.push(byte);
                self.joined.places.push(place);
            }
        }
        for reading in [&self.exact, &self.joined] {
            let places = self.patterns.find_in(&reading.bytes).into_iter().flat_map(|found| &reading.places[found]);
            for index in places.filter_map(|place| place.checked_sub(self.released)) {
                self.held[index as usize] = b'*';
            }
        }
        self.release()
    }

    /// Returns what is held, up to where a secret may have begun.
    fn release(&mut self) -> Vec<u8> {
        let Self { patterns, held, released, exact, joined, joiner } = self;
        exact.keep_last(patterns.begun_in(&exact.bytes).max(patterns.may_be_begun_in(&exact.bytes)));
        let begun = patterns.begun_in(&joined.bytes);
        joined.keep_last(begun.max(patterns.may_be_begun_in(&joined.bytes)));
        let waits_for_more = (begun >= MIN_WRAPPED || joiner.expects_a_piece()) && held.len() <= MAX_HELD;
        let joined_start = if waits_for_more { joined.places.first() } else { None };
        let start = [exact.places.first(), joined_start].into_iter().flatten().min();
        let count = start.map_or(held.len(), |start| start.saturating_sub(*released) as usize);
        *released += count as u64;
        held.drain(..count).collect()
    }

    /// Ends the stream, and returns what was held back.
    pub fn finish(&mut self) -> Vec<u8> {
        std::mem::replace(self, Self { patterns: self.patterns.clone(), ..Self::default() }).held
    }

    /// Masks a whole text.
    pub fn text(&self, text: &str) -> String {
        let mut masker = Self { patterns: self.patterns.clone(), ..Self::default() };
        let mut masked = Vec::from_iter(text.as_bytes().chunks(64 * 1024).flat_map(|piece| masker.push(piece)));
        masked.extend(masker.finish());
        String::from_utf8_lossy(&masked).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn masker(secret: &str) -> Masker {
        Masker::new([secret].into_iter(), Vec::new())
    }

    fn in_pieces(mut masker: Masker, stream: &[u8], size: usize) -> String {
        let shown: Vec<u8> = stream.chunks(size).flat_map(|piece| masker.push(piece)).collect();
        String::from_utf8([shown, masker.finish()].concat()).unwrap()
    }

    #[test]
    fn overlapping_secrets_are_masked_however_the_stream_is_cut() {
        let secrets = ["ababab", "bbaabba"];
        let mut random = fastrand::Rng::with_seed(2);
        for round in 0..2000 {
            let stream: Vec<u8> = (0..40).map(|_| random.choice(*b"ab").unwrap()).collect();
            let mut expected = stream.clone();
            for (secret, start) in secrets.iter().flat_map(|secret| (0..40).map(move |start| (secret, start))) {
                if stream[start..].starts_with(secret.as_bytes()) {
                    expected[start..][..secret.len()].fill(b'*');
                }
            }
            let masker = match round % 2 {
                0 => Masker::new(secrets.into_iter(), Vec::new()),
                _ => Masker::new([].into_iter(), secrets.map(|secret| Fingerprint::of(secret.as_bytes())).into()),
            };
            assert_eq!(in_pieces(masker, &stream, random.usize(1..9)).as_bytes(), expected);
        }
    }

    #[test]
    fn the_usual_encodings_are_masked() {
        let masker = masker("pa\"ss/word");
        assert_eq!(masker.text(r#"{"a":"pa\"ss/word"} ?p=pa%22ss%2Fword"#), r#"{"a":"***********"} ?p=**************"#);
        assert_eq!(masker.text("[61,112,97,34,115,115,47,119,111,114,100,10]"), format!("[61,{},10]", "*".repeat(36)));
        for user in ["", "a", "ab"] {
            let header = STANDARD_NO_PAD.encode(format!("{user}:pa\"ss/word\n"));
            assert!(masker.text(&header).contains("************"), "{header}");
        }
    }

    #[test]
    fn a_secret_that_is_wrapped_coloured_or_sent_in_events_is_masked() {
        let streams = [
            ("key: dummy-\r\n  4f9c2e\n", "key: ******\r\n  ******\n"),
            ("\x1b[31mdummy\x1b[0m-4f9c2e\n", "\x1b[31m*****\x1b[0m*******\n"),
            (
                "{\"text\": \"is d\"}\n{\"type\":\"text\",\"data\":\"ummy-4f\"}\n{\"text\":\"9c2e.\"}\n",
                "{\"text\": \"is *\"}\n{\"type\":\"text\",\"data\":\"*******\"}\n{\"text\":\"****.\"}\n",
            ),
        ];
        for ((stream, expected), size) in streams.iter().flat_map(|pair| (1..30).map(move |size| (pair, size))) {
            assert_eq!(in_pieces(masker("dummy-4f9c2e"), stream.as_bytes(), size), *expected);
        }
    }

    #[test]
    fn a_whole_line_is_not_held_back_for_a_letter() {
        assert_eq!(masker("dummy-4f9c2e").push(b"started\n"), b"started\n");
    }
}
