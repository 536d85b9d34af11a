//! The one set of secrets that a whole run keeps out of what it shows, stores and pushes.

mod files;
mod fingerprint;
mod mask;
mod names;
mod pieces;

use std::collections::BTreeSet;

use itertools::Itertools;
use sandfan_core::{Context, ObjectId, Result};
use sandfan_git::Repo;

pub use self::fingerprint::Fingerprint;
pub use self::mask::Masker;
use self::mask::forms;
pub use self::names::is_secret;
use self::names::{is_plainly_no_secret, password_in_url};

/// Masking shorter values would blot out ordinary output.
const MIN_SECRET: usize = 6;
/// A word of lower-case letters up to this long, such as `postgres`, is likely to be in code for other reasons.
const MAX_ORDINARY_WORD: usize = 10;

/// A secret, with the name of the variable or the setting that holds it.
#[derive(Clone, PartialEq, Eq, Hash, derive_more::Debug)]
#[debug("Secret({name:?})")]
pub struct Secret {
    name: String,
    value: String,
}

impl Secret {
    fn new(name: &str, value: &str) -> Self {
        Self { name: name.into(), value: value.into() }
    }

    /// The secrets in a variable that the user has set, going by its name and its value.
    pub fn in_variable(name: &str, value: &str) -> Vec<Self> {
        in_variable(name, value, false)
    }

    /// The secrets in one of this process's variables, which the user has named as a credential.
    pub fn in_environment(name: &str) -> Vec<Self> {
        in_variable(name, &std::env::var(name).unwrap_or_default(), true)
    }

    /// Whether finding it in a file or a name says that it has leaked.
    fn is_distinctive(&self) -> bool {
        self.value.len() > MAX_ORDINARY_WORD || !self.value.bytes().all(|byte| byte.is_ascii_lowercase())
    }
}

/// The secrets in one variable: its value, or else the password in its URL.
fn in_variable(name: &str, value: &str, is_named_as_secret: bool) -> Vec<Secret> {
    let mut found = Vec::new();
    if let Some(password) = password_in_url(value) {
        found.push(Secret::new(&format!("{name}_PASSWORD"), password));
    }
    if is_secret(name, value) || (is_named_as_secret && !is_plainly_no_secret(name, value)) {
        found.push(Secret::new(name, value.trim()));
        // A key of many lines may be printed a line at a time.
        if value.trim().contains('\n') {
            found.extend(files::in_text(name, value));
        }
    }
    found
}

/// All the secrets of a run.
#[derive(Default, derive_more::Debug)]
#[debug("Secrets")]
pub struct Secrets {
    /// The longest first.
    known: Vec<Secret>,
    /// Those that only an earlier process had.
    forgotten: Vec<Fingerprint>,
    masker: Masker,
}

impl Secrets {
    /// Adds to `known` those of this process's environment, and of the files that `include` or
    /// `.worktreeinclude` matches. `earlier` stands for those that the run's first runner knew.
    pub fn gather(mut known: Vec<Secret>, repo: &Repo, include: &[String], earlier: &[Fingerprint]) -> Result<Self> {
        for (name, value) in std::env::vars_os() {
            if let (Some(name), Some(value)) = (name.to_str(), value.to_str()) {
                known.extend(Secret::in_variable(name, value));
            }
        }
        known.extend(files::in_files(repo.root(), repo.included_files(include)?));
        let mut known = known.into_iter().filter(|secret| secret.value.len() >= MIN_SECRET).unique().collect_vec();
        known.sort_by_key(|secret| std::cmp::Reverse(secret.value.len()));

        let is_forgotten = |print: &&Fingerprint| !known.iter().any(|secret| print.matches(secret.value.as_bytes()));
        let forgotten = Vec::from_iter(earlier.iter().filter(is_forgotten).cloned());
        let masker = Masker::new(known.iter().map(|secret| secret.value.as_str()), forgotten.clone());
        Ok(Self { known, forgotten, masker })
    }

    /// What lets a later process mask them, although it does not have them.
    pub fn fingerprints(&self) -> Vec<Fingerprint> {
        let values = self.known.iter().map(|secret| &secret.value).filter(|value| !value.contains('\n'));
        values.unique().map(|value| Fingerprint::of(value.as_bytes())).collect()
    }

    /// A masker for one stream.
    pub fn masker(&self) -> Masker {
        self.masker.clone()
    }

    /// The text with each secret masked.
    pub fn mask(&self, text: &str) -> String {
        self.masker.text(text)
    }

    /// Whether the text holds any of them.
    pub fn are_in(&self, text: &str) -> bool {
        self.mask(text) != text
    }

    /// The name of a secret that is in an id, in any case and with any punctuation.
    pub fn in_id(&self, id: &str) -> Option<&str> {
        let letters = |text: &str| text.to_ascii_lowercase().replace(|char: char| !char.is_ascii_alphanumeric(), "");
        let id = letters(id);
        let is_in = |secret: &&Secret| {
            let text = letters(&secret.value);
            text.len() >= MIN_SECRET && id.contains(&text)
        };
        self.known.iter().filter(|secret| secret.is_distinctive()).find(is_in).map(|secret| secret.name.as_str())
    }

    /// Where the commits that `tip` has and `since` lacks hold a secret: files, or `a commit's message`.
    pub async fn in_history(&self, repo: &Repo, since: &ObjectId, tip: &ObjectId) -> Result<BTreeSet<String>> {
        let recovered = self.forgotten_in_history(repo, since, tip).await?;
        let mut texts = BTreeSet::new();
        for secret in self.known.iter().chain(&recovered).filter(|secret| secret.is_distinctive()) {
            texts.extend(forms(&secret.value).filter(|form| *form == secret.value || form.len() > MAX_ORDINARY_WORD));
        }
        let values = Vec::from_iter(texts.iter().map(String::as_bytes));
        Ok(repo.search_history(since, tip, &values).await?.into_iter().map(|(_, place)| self.mask(&place)).collect())
    }

    async fn forgotten_in_history(&self, repo: &Repo, since: &ObjectId, tip: &ObjectId) -> Result<Vec<Secret>> {
        if self.forgotten.is_empty() || since == tip {
            return Ok(Vec::new());
        }
        let (objects, prints) = (repo.new_objects(since, tip).await?, self.forgotten.clone());
        let search = tokio::task::spawn_blocking(move || fingerprint::recover(objects, &prints));
        let values = async { search.await? }.await.context(|| "cannot read a temporary file")?;
        Ok(values.iter().map(|value| Secret::new("", value)).collect())
    }

    /// Makes a text fit to store: each secret gives way to its name, between zero bytes.
    pub fn withhold(&self, text: &str) -> String {
        match self.known.iter().find(|secret| text.contains(&secret.value)) {
            Some(Secret { name, value }) => text.split(value).map(|rest| self.withhold(rest)).join(&placeholder(name)),
            // Its other forms, such as Base64, cannot be put back.
            None => self.mask(text),
        }
    }

    /// Undoes [`withhold`](Self::withhold). Where two secrets have one name, the one in `own` is meant.
    pub fn restore(&self, text: &str, own: &[Secret]) -> String {
        let mut text = text.to_owned();
        if text.contains('\0') {
            for Secret { name, value } in own.iter().chain(&self.known) {
                text = text.replace(&placeholder(name), value);
            }
        }
        text
    }
}

fn placeholder(name: &str) -> String {
    format!("\0{name}\0")
}

/// The name of a secret that [`Secrets::restore`] could not put back.
pub fn still_withheld(text: &str) -> Option<&str> {
    let (_, rest) = text.split_once('\0')?;
    let (name, _) = rest.split_once('\0')?;
    let is_name = !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    is_name.then_some(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_inside_another_is_withheld_and_put_back() {
        let known = vec![Secret::new("LONG", "dummy-1234-more"), Secret::new("SHORT", "dummy-1234")];
        let secrets = Secrets { known, ..Secrets::default() };
        let text = "dummy-1234 and dummy-1234-more, dummy-1234";
        let stored = secrets.withhold(text);
        assert_eq!(stored, "\0SHORT\0 and \0LONG\0, \0SHORT\0");
        assert_eq!(still_withheld(&stored), Some("SHORT"));
        assert_eq!(secrets.restore(&stored, &[]), text);
    }
}
