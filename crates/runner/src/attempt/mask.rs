//! Replaces each secret in a stream by as many `*`, so that offsets into the stream still hold.

use std::sync::Arc;

use memchr::memmem;

/// Masking shorter values would blot out ordinary output.
pub(crate) const MIN_SECRET: usize = 6;

/// Whether a variable's name suggests that its value is a secret.
pub(crate) fn looks_secret(name: &str) -> bool {
    ["KEY", "TOKEN", "SECRET", "PASSWORD", "PASSWD", "CREDENTIAL"].iter().any(|word| name.to_uppercase().contains(word))
}

#[derive(Clone, Default)]
pub(crate) struct Masker {
    secrets: Arc<[Vec<u8>]>,
    /// The end of the stream so far, which may begin a secret: as it came, and as it will be shown.
    held: (Vec<u8>, Vec<u8>),
}

impl Masker {
    pub(crate) fn new(secrets: impl IntoIterator<Item = Vec<u8>>) -> Self {
        // Agents print JSON, in which a secret may be escaped.
        let escaped = |secret: &[u8]| serde_json::to_vec(str::from_utf8(secret).ok()?).ok();
        let forms = |secret: Vec<u8>| {
            let inside_quotes =
                escaped(&secret).map(|json| json[1..json.len() - 1].to_vec()).filter(|form| *form != secret);
            inside_quotes.into_iter().chain([secret])
        };
        let secrets = secrets.into_iter().filter(|secret| secret.len() >= MIN_SECRET);
        Self { secrets: secrets.flat_map(forms).collect(), held: Default::default() }
    }

    /// Takes more of the stream, and returns what is safe to show.
    pub(crate) fn push(&mut self, bytes: &[u8]) -> Vec<u8> {
        if self.secrets.is_empty() {
            return bytes.to_vec();
        }
        let (raw, shown) = &mut self.held;
        raw.extend_from_slice(bytes);
        shown.extend_from_slice(bytes);
        let mut hold = 0;
        for secret in self.secrets.iter() {
            let mut from = 0;
            while let Some(found) = memmem::find(&raw[from..], secret) {
                shown[from + found..][..secret.len()].fill(b'*');
                from += found + 1;
            }
            hold = (hold..secret.len()).rev().find(|&length| raw.ends_with(&secret[..length])).unwrap_or(hold);
        }
        raw.drain(..raw.len() - hold);
        let held = shown.split_off(shown.len() - hold);
        std::mem::replace(shown, held)
    }

    /// Ends the stream, and returns what was held back.
    pub(crate) fn finish(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.held).1
    }

    /// Masks a whole text.
    pub(crate) fn text(&self, text: &str) -> String {
        let mut masker = Self { secrets: self.secrets.clone(), held: Default::default() };
        String::from_utf8_lossy(&[masker.push(text.as_bytes()), masker.finish()].concat()).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_secrets_are_masked_however_the_stream_is_cut() {
        let secrets = [&b"ababab"[..], b"bbaabba"];
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..2000 {
            let stream: Vec<u8> = (0..40).map(|_| random.choice(*b"ab").unwrap()).collect();
            let mut expected = stream.clone();
            for (secret, start) in secrets.iter().flat_map(|secret| (0..40).map(move |start| (secret, start))) {
                if stream[start..].starts_with(secret) {
                    expected[start..][..secret.len()].fill(b'*');
                }
            }
            let mut masker = Masker::new(secrets.map(Vec::from));
            let shown: Vec<u8> = stream.chunks(random.usize(1..9)).flat_map(|piece| masker.push(piece)).collect();
            assert_eq!([shown, masker.finish()].concat(), expected);
        }
    }

    #[test]
    fn the_json_form_is_masked_and_short_values_are_not() {
        let masker = Masker::new([b"pa\"ss\\word".to_vec(), b"1".to_vec()]);
        assert_eq!(masker.text(r#"1 {"a":"pa\"ss\\word"}"#), r#"1 {"a":"************"}"#);
    }
}
