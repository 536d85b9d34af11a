use sandfan_core::text::one_line;
use sandfan_core::{Error, Result};

/// Debian with git, curl and CA certificates, from Docker's official images.
pub const DEFAULT_IMAGE: &str = "buildpack-deps:bookworm-scm";

/// Refuses what could not be a container image's name. One that passes is safe in a URL's path.
pub fn check_image(image: &str) -> Result<()> {
    let is_name = image.len() <= 512
        && image.starts_with(|first: char| first.is_ascii_alphanumeric())
        && image.chars().all(|char| char.is_ascii_alphanumeric() || "._-/:@".contains(char))
        && !image.contains("..");
    if !is_name {
        return Err(Error::invalid(format!("{:?} is not an image's name, such as \"node:22\"", one_line(image, 200))));
    }
    Ok(())
}
