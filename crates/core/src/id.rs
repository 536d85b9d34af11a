use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{Error, Result};

/// Returns `bytes` random bytes as lower-case hex.
///
/// # Panics
///
/// If the operating system has no random numbers to give.
pub fn random_token(bytes: usize) -> String {
    let mut random = vec![0; bytes];
    getrandom::fill(&mut random).expect("the operating system provides random numbers");
    hex::encode(random)
}

/// Returns the first `bytes` bytes (32 at most) of the SHA-256 of `data`, as lower-case hex.
pub fn digest(data: impl AsRef<[u8]>, bytes: usize) -> String {
    hex::encode(&Sha256::digest(data)[..bytes.min(32)])
}

/// Gives a validated string newtype its conversions.
macro_rules! checked_string {
    ($name:ident, $is_valid:expr, $expected:literal) => {
        impl $name {
            /// The id as text.
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl std::str::FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                let is_valid: fn(&str) -> bool = $is_valid;
                if is_valid(text) {
                    Ok(Self(text.to_owned()))
                } else {
                    let shown = $crate::text::shorten(text, 80);
                    Err(Error::invalid(format!("{shown:?} is not {}", $expected)))
                }
            }
        }

        impl TryFrom<String> for $name {
            type Error = Error;

            fn try_from(text: String) -> Result<Self> {
                text.parse()
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}
pub(crate) use checked_string;

pub(crate) fn is_slug(text: &str) -> bool {
    (1..=48).contains(&text.len()) && text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
}

/// The name of a workspace: `ws-`, then `a-z`, `0-9` and `-`, at most 48 characters in all.
///
/// The caller makes the id and records it before creating the workspace, so that whatever a crash
/// leaves behind can be found again.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct WorkspaceId(String);

checked_string!(
    WorkspaceId,
    |text| is_slug(text) && text.strip_prefix("ws-").is_some_and(|rest| !rest.is_empty()),
    "a workspace id (`ws-`, then a-z, 0-9 and `-`, at most 48 characters)"
);

impl WorkspaceId {
    /// Makes a new id that holds a hash of `owner`, any text that names who answers for it.
    pub fn generate(owner: &str) -> Self {
        Self(format!("{}{}", Self::prefix(owner), random_token(6)))
    }

    /// Whether this id was generated for `owner`.
    pub fn is_owned_by(&self, owner: &str) -> bool {
        self.0.starts_with(&Self::prefix(owner))
    }

    fn prefix(owner: &str) -> String {
        format!("ws-{}-", digest(owner, 4))
    }
}

/// The full id of a git commit or tree, SHA-1 or SHA-256.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct ObjectId(String);

checked_string!(
    ObjectId,
    |text| matches!(text.len(), 40 | 64) && text.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f')),
    "a full git object id"
);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn generated_ids_are_valid_and_know_their_owner() {
        let id = WorkspaceId::generate("me");
        assert_eq!(id.as_str().parse::<WorkspaceId>().unwrap(), id);
        assert!(id.is_owned_by("me") && !id.is_owned_by("you"));
        assert_ne!(id, WorkspaceId::generate("me"));
    }

    #[test]
    fn unsafe_ids_are_refused() {
        for text in ["", "ws-", "a", "ws-A", "ws-../x", "ws-a b", &format!("ws-{}", "a".repeat(46))] {
            assert!(text.parse::<WorkspaceId>().is_err(), "{text}");
        }
        assert!("--upload-pack=x".parse::<ObjectId>().is_err());
    }
}
