//! The kind of machine that an image is made for.

use std::fmt;

use bollard::models::ImageInspect;
use sandfan_core::text::one_line;
use sandfan_core::{Error, Result};

/// Docker's own command reads this variable, but the daemon does not.
const VARIABLE: &str = "DOCKER_DEFAULT_PLATFORM";

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Platform {
    pub(crate) architecture: String,
    pub(crate) variant: Option<String>,
}

impl Platform {
    /// Reads `[linux/]ARCHITECTURE[/VARIANT]`. `origin` names its source in an error.
    pub(crate) fn parse(text: &str, origin: &str) -> Result<Self> {
        let lowercase = text.to_lowercase();
        let parts: Vec<_> = lowercase.split('/').collect();
        let is_word =
            |part: &&str| !part.is_empty() && part.chars().all(|char| char.is_ascii_alphanumeric() || char == '_');
        let (architecture, variant) = match parts[..] {
            [architecture] | ["linux", architecture] if architecture != "linux" && parts.iter().all(is_word) => {
                (architecture, None)
            }
            ["linux", architecture, variant] if parts.iter().all(is_word) => (architecture, Some(variant.into())),
            _ => {
                let text = one_line(text, 70);
                return Err(Error::invalid(format!("{origin} is {text:?}, not a platform such as \"linux/amd64\"")));
            }
        };
        let architecture = match architecture {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            "i386" => "386",
            other => other,
        };
        Ok(Self { architecture: architecture.into(), variant })
    }

    /// The one that the user's environment asks for.
    pub(crate) fn by_default() -> Result<Option<Self>> {
        let text = std::env::var(VARIABLE).ok().filter(|text| !text.is_empty());
        text.map(|text| Self::parse(&text, VARIABLE)).transpose()
    }

    /// The form that requests take, in which no text leaves the choice to the daemon.
    pub(crate) fn parameter(platform: Option<&Self>) -> String {
        platform.map(Self::to_string).unwrap_or_default()
    }

    pub(crate) fn fits(&self, image: &ImageInspect) -> bool {
        let variants = self.variant.as_ref().zip(image.variant.as_ref());
        image.architecture.as_ref() == Some(&self.architecture) && variants.is_none_or(|(ours, its)| ours == its)
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.variant {
            Some(variant) => write!(f, "linux/{}/{variant}", self.architecture),
            None => write!(f, "linux/{}", self.architecture),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_platform_is_read_as_docker_reads_it() {
        let read = |text| Platform::parse(text, "it").map(|platform| platform.to_string());
        assert_eq!(
            ["amd64", "Linux/x86_64", "linux/arm/v7"].map(|text| read(text).unwrap()),
            ["linux/amd64", "linux/amd64", "linux/arm/v7"]
        );
        for text in ["", "linux", "linux/", "windows/amd64", "linux/amd64,linux/arm64", "linux/a/b/c"] {
            assert!(read(text).is_err(), "{text}");
        }
    }
}
