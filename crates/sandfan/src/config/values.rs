//! Values that people write in more than one way.

use std::time::Duration;

use sandfan_core::text::one_line;
use sandfan_core::{Error, Gpu, Result, parse_duration};
use serde::de::{self, Deserialize, Deserializer, IntoDeserializer};
use toml::Value;

/// A value that is parsed from text, and may be written bare if it is a number or a boolean.
pub(super) trait FromText: Sized {
    const EXPECTED: &str;
    /// The JSON types that it may be written as.
    #[cfg(feature = "schema")]
    const TYPES: &[&str] = &["string", "integer"];

    fn from_text(text: &str) -> Result<Self>;

    /// A bare `0.10` would reach us as `0.1`.
    fn from_float(_number: f64) -> Result<Self> {
        Err(Error::invalid(format!("expected {}; put the number in quotes", Self::EXPECTED)))
    }
}

#[derive(Clone, Debug)]
pub(super) struct Parsed<T>(pub(super) T);

impl<'de, T: FromText> Deserialize<'de> for Parsed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let parsed = match Value::deserialize(deserializer)? {
            Value::String(text) => T::from_text(&text),
            Value::Float(number) => T::from_float(number),
            bare @ (Value::Integer(_) | Value::Boolean(_)) => T::from_text(&bare.to_string()),
            _ => Err(Error::invalid(format!("expected {}", T::EXPECTED))),
        };
        parsed.map(Self).map_err(de::Error::custom)
    }
}

impl FromText for Duration {
    const EXPECTED: &str = "a duration, such as \"30m\"";
    #[cfg(feature = "schema")]
    const TYPES: &[&str] = &["string"];

    fn from_text(text: &str) -> Result<Self> {
        parse_duration(text)
    }
}

impl FromText for Gpu {
    const EXPECTED: &str = "a GPU, such as \"A100\", \"H100:2\" or a count";

    fn from_text(text: &str) -> Result<Self> {
        text.parse()
    }
}

impl FromText for String {
    const EXPECTED: &str = "text";
    #[cfg(feature = "schema")]
    const TYPES: &[&str] = &["string", "integer", "boolean"];

    fn from_text(text: &str) -> Result<Self> {
        Ok(text.into())
    }
}

/// A size in bytes.
impl FromText for u64 {
    const EXPECTED: &str = "a size, such as \"50MB\" or \"2GiB\"";

    fn from_text(text: &str) -> Result<Self> {
        let size = text.trim().parse::<bytesize::ByteSize>().ok().map(|size| size.as_u64()).filter(|&bytes| bytes > 0);
        size.ok_or_else(|| Error::invalid(format!("{:?} is not {}", one_line(text, 70), Self::EXPECTED)))
    }
}

/// US dollars.
impl FromText for f64 {
    const EXPECTED: &str = "a number of dollars above zero";
    #[cfg(feature = "schema")]
    const TYPES: &[&str] = &["string", "number"];

    fn from_text(text: &str) -> Result<Self> {
        let number = text.trim().trim_start_matches('$').parse::<f64>().ok();
        let dollars = number.filter(|dollars| dollars.is_finite() && *dollars > 0.0);
        dollars.ok_or_else(|| Error::invalid(format!("{} is not {}", one_line(text, 70), Self::EXPECTED)))
    }

    fn from_float(number: f64) -> Result<Self> {
        Self::from_text(&number.to_string())
    }
}

/// A count.
impl FromText for usize {
    const EXPECTED: &str = "a whole number from 1 up";

    fn from_text(text: &str) -> Result<Self> {
        let count = text.trim().parse().ok().filter(|&count| count > 0);
        count.ok_or_else(|| Error::invalid(format!("{} is not {}", one_line(text, 70), Self::EXPECTED)))
    }
}

/// A list of names, where one name needs no brackets.
#[derive(Clone, Debug)]
pub(super) struct Names<T = String>(pub(super) Vec<T>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Names<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let names = match Value::deserialize(deserializer)? {
            Value::Array(names) => names,
            one => vec![one],
        };
        let read = |name| match name {
            Value::String(name) => T::deserialize(name.into_deserializer()),
            _ => Err(de::Error::custom("expected a list of names, such as [\"one\", \"two\"]")),
        };
        names.into_iter().map(read).collect::<Result<_, _>>().map(Self)
    }
}
