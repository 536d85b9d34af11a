use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Deserializer};

/// A credential. It has no `Display` or `Serialize`, `Debug` hides it, and it is wiped when dropped.
#[derive(Clone, derive_more::Debug)]
pub struct Secret(#[debug(skip)] SecretString);

impl Secret {
    /// The text, for the one place that sends it.
    pub fn expose(&self) -> &str {
        self.0.expose_secret()
    }
}

impl<T: Into<String>> From<T> for Secret {
    fn from(text: T) -> Self {
        Self(text.into().into())
    }
}

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // The deserializer's own message would quote the value.
        String::deserialize(deserializer).map(Self::from).map_err(|_| serde::de::Error::custom("expected a string"))
    }
}
