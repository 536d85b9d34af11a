//! Takes an object apart key by key, so that an error names its key and what is left can be reported.

use std::collections::BTreeMap;

use sandfan_core::text::one_line;
use sandfan_core::{Error, Result};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

pub(super) struct Keys {
    /// What goes before each key in a message, such as `build.`.
    prefix: String,
    values: Map<String, Value>,
}

impl Keys {
    pub(super) fn new(prefix: impl Into<String>, mut values: Map<String, Value>) -> Self {
        values.retain(|_, value| is_in_use(value));
        Self { prefix: prefix.into(), values }
    }

    pub(super) fn fault(&self, key: &str, problem: &str) -> Error {
        Error::invalid(format!("`{}{}` {}", self.prefix, one_line(key, 70), one_line(problem, 200)))
    }

    pub(super) fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.values.remove(key) else { return Ok(None) };
        serde_json::from_value(value).map_err(|error| self.fault(key, &format!("is wrong: {error}")))
    }

    pub(super) fn take_object(&mut self, key: &str) -> Result<Self> {
        Ok(Self::new(format!("{}{key}.", self.prefix), self.take(key)?.unwrap_or_default()))
    }

    /// Variables by name. A number or a boolean counts as text, and `null` as no value.
    pub(super) fn take_variables(&mut self, key: &str) -> Result<BTreeMap<String, Option<String>>> {
        let values: Map<String, Value> = self.take(key)?.unwrap_or_default();
        let as_text = |(name, value): (String, Value)| match value {
            Value::Null => Ok((name, None)),
            Value::String(text) => Ok((name, Some(text))),
            Value::Bool(_) | Value::Number(_) => Ok((name, Some(value.to_string()))),
            _ => Err(self.fault(&format!("{key}.{name}"), "must be text")),
        };
        values.into_iter().map(as_text).collect()
    }

    /// Takes `--platform` out of a list of Docker's options, and leaves the others.
    pub(super) fn take_platform_option(&mut self, key: &str) -> Result<Option<String>> {
        let mut words = self.take::<Vec<Value>>(key)?.unwrap_or_default().into_iter();
        let mut platform = None;
        let mut others = Vec::new();
        while let Some(word) = words.next() {
            match word.as_str().and_then(|word| word.strip_prefix("--platform")) {
                Some("") => platform = words.next().and_then(|next| next.as_str().map(Into::into)),
                Some(rest) => platform = Some(rest.trim_start_matches(['=', ' ']).into()),
                None => others.push(word),
            }
        }
        if !others.is_empty() {
            self.values.insert(key.into(), others.into());
        }
        Ok(platform)
    }

    /// Drops a key if it asks for what we do anyway.
    pub(super) fn drop_if(&mut self, key: &str, usual: impl Into<Value>) {
        if self.values.get(key) == Some(&usual.into()) {
            self.values.remove(key);
        }
    }

    /// Drops a key, and says whether it was there.
    pub(super) fn drop(&mut self, key: &str) -> bool {
        self.values.remove(key).is_some()
    }

    /// The keys that nobody has taken.
    pub(super) fn rest(self, harmless: &[&str]) -> Vec<String> {
        let keys = self.values.keys().filter(|key| !harmless.contains(&key.as_str()));
        keys.map(|key| format!("{}{key}", self.prefix)).collect()
    }
}

fn is_in_use(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::String(text) => !text.trim().is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(pairs) => !pairs.is_empty(),
        Value::Bool(_) | Value::Number(_) => true,
    }
}

/// Leaves out the variables that have no value.
pub(super) fn with_values(variables: BTreeMap<String, Option<String>>) -> BTreeMap<String, String> {
    variables.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}
