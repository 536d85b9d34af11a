//! Hands parsed TOML to serde.
//!
//! The `toml` crate's own deserializer turns each error into text, which quotes the value, and that may be a
//! secret. This one keeps what serde knows, such as the keys that it expected.

use std::fmt;
use std::ops::Range;

use sandfan_core::text::{one_line, suggest};
use serde::de::value::{MapAccessDeserializer, SeqDeserializer};
use serde::de::{self, DeserializeSeed, Error as _, Expected, IntoDeserializer, Unexpected, Visitor};
use toml::Spanned;
use toml::de::{DeString, DeValue};

/// Keys that mean the same in other tools, and what they are here.
const SYNONYMS: &[(&[&str], &str)] = &[
    (&["needs", "depends_on", "depends", "deps"], "after"),
    (&["name"], "id"),
    (&["command", "cmd", "script"], "run"),
    (&["environment"], "env"),
    (&["cwd", "workdir", "working_directory"], "dir"),
    (&["setup"], "prepare"),
    (&["test"], "verify"),
    (&["backend"], "provider"),
    (&["jobs"], "task"),
    (&["allowed_tools"], "tools"),
    (&["budget"], "max_cost"),
    (&["retry"], "retries"),
];

/// What is wrong in a file, and where.
#[derive(Debug)]
pub(crate) struct Mistake {
    pub(super) span: Option<Range<usize>>,
    message: String,
    /// A key that its table cannot have, and those that it can.
    pub(super) unknown_key: Option<(String, Vec<&'static str>)>,
}

impl Mistake {
    /// The innermost place wins.
    fn at(self, span: Range<usize>) -> Self {
        Self { span: self.span.or(Some(span)), ..self }
    }
}

impl fmt::Display for Mistake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((key, known)) = &self.unknown_key else { return f.write_str(&self.message) };
        let synonym = SYNONYMS.iter().find(|(theirs, ours)| theirs.contains(&key.as_str()) && known.contains(ours));
        let meant = synonym.map_or(key.as_str(), |(_, ours)| ours);
        write!(f, "{}; {}", self.message, suggest(meant, known.iter().copied()))
    }
}

impl std::error::Error for Mistake {}

impl de::Error for Mistake {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self { span: None, message: one_line(message.to_string(), 800), unknown_key: None }
    }

    fn invalid_type(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        let expected = expected.to_string();
        let in_plain_words = match expected.as_str() {
            "a sequence" if found == Unexpected::Map => "a list here; a task's header is [[task]], with two brackets",
            "a sequence" => "a list",
            "a map" => "a table",
            "i64" => "a whole number",
            "u32" => "a whole number from 0 up",
            "u16" => "a number up to 65535",
            "f64" => "a number",
            other => other,
        };
        Self::custom(format!("expected {in_plain_words}"))
    }

    fn invalid_value(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        Self::invalid_type(found, expected)
    }

    fn missing_field(key: &'static str) -> Self {
        Self::custom(format!("missing key `{key}`"))
    }

    fn unknown_field(key: &str, known: &'static [&'static str]) -> Self {
        let unknown_key = Some((key.into(), known.into()));
        Self { unknown_key, ..Self::custom(format!("unknown key `{}`", one_line(key, 70))) }
    }

    fn unknown_variant(name: &str, known: &'static [&'static str]) -> Self {
        Self::custom(format!("unknown value `{}`; {}", one_line(name, 70), suggest(name, known.iter().copied())))
    }
}

/// A TOML value, as a deserializer.
pub(crate) struct Value<'a>(pub(crate) Spanned<DeValue<'a>>);

impl<'de> de::Deserializer<'de> for Value<'de> {
    type Error = Mistake;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mistake> {
        let span = self.0.span();
        let visited = match self.0.into_inner() {
            DeValue::String(text) => visitor.visit_str(&text),
            DeValue::Boolean(value) => visitor.visit_bool(value),
            DeValue::Integer(number) => {
                visitor.visit_i64(i64::from_str_radix(number.as_str(), number.radix()).map_err(Mistake::custom)?)
            }
            DeValue::Float(number) => visitor.visit_f64(number.as_str().parse().map_err(Mistake::custom)?),
            DeValue::Datetime(_) => Err(Mistake::custom("put the date or time in quotes")),
            DeValue::Array(items) => SeqDeserializer::new(items.into_iter().map(Self)).deserialize_any(visitor),
            DeValue::Table(table) => visitor.visit_map(Entries { rest: table.into_iter(), value: None }),
        };
        visited.map_err(|mistake| mistake.at(span))
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mistake> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Mistake> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_struct<V>(self, name: &'static str, _: &[&str], visitor: V) -> Result<V::Value, Mistake>
    where
        V: Visitor<'de>,
    {
        if serde_spanned::de::is_spanned(name) {
            let span = self.0.span();
            return visitor.visit_map(serde_spanned::de::SpannedDeserializer::new(self, span));
        }
        self.deserialize_any(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value, Mistake> {
        match self.0.into_inner() {
            DeValue::String(name) => visitor.visit_enum(name.into_deserializer()),
            DeValue::Table(table) => {
                visitor.visit_enum(MapAccessDeserializer::new(Entries { rest: table.into_iter(), value: None }))
            }
            _ => Err(Mistake::custom("expected a name in quotes")),
        }
    }

    serde::forward_to_deserialize_any! {
        bool u8 u16 u32 u64 u128 i8 i16 i32 i64 i128 f32 f64 char str string bytes byte_buf
        seq map unit unit_struct tuple tuple_struct identifier ignored_any
    }
}

impl<'de> IntoDeserializer<'de, Mistake> for Value<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

/// A table. A mistake that serde finds after it has read a value is still given that value's place.
struct Entries<'a> {
    rest: toml::map::IntoIter<Spanned<DeString<'a>>, Spanned<DeValue<'a>>>,
    value: Option<Spanned<DeValue<'a>>>,
}

impl<'de> de::MapAccess<'de> for Entries<'de> {
    type Error = Mistake;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Mistake> {
        let Some((key, value)) = self.rest.next() else { return Ok(None) };
        self.value = Some(value);
        seed.deserialize(Value(Spanned::new(key.span(), DeValue::String(key.into_inner())))).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Mistake> {
        let value = self.value.take().ok_or_else(|| Mistake::custom("a value was read before its key"))?;
        let span = value.span();
        seed.deserialize(Value(value)).map_err(|mistake| mistake.at(span))
    }
}
