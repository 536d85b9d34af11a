//! Reads Compose files into one document, as Compose does on a host with no variables.

use std::path::{Path, PathBuf};

use sandfan_core::text::one_line;
use sandfan_core::{Error, Result};
use serde_json::{Map, Value, json};
use yaml_rust2::scanner::{Scanner, TokenType};
use yaml_rust2::{Yaml, YamlLoader};

use crate::devcontainer::file::{inside, read_text};

/// Aliases of aliases can make a few lines fill the memory.
const MAX_ALIASES: usize = 20;

/// Later files win, key by key.
pub(super) fn read(project: &Path, files: &[PathBuf]) -> Result<Map<String, Value>> {
    let mut document = Map::new();
    for path in files {
        let text = read_text(&inside(project, path)?)?;
        let placed = |error: Error| Error::invalid(format!("{}: {}", path.display(), error.message()));
        merge(&mut document, parse(&text).map_err(placed)?);
    }
    Ok(document)
}

fn parse(text: &str) -> Result<Map<String, Value>> {
    if Scanner::new(text.chars()).filter(|token| matches!(token.1, TokenType::Alias(_))).count() > MAX_ALIASES {
        return Err(Error::invalid(format!(
            "it has more than {MAX_ALIASES} aliases: give the service a file of its own"
        )));
    }
    let documents =
        YamlLoader::load_from_str(text).map_err(|error| Error::invalid(one_line(error.to_string(), 300)))?;
    let Value::Object(mut document) = documents.first().map_or(json!({}), to_json) else {
        return Err(Error::invalid("it is not a Compose file: it needs `services`"));
    };
    let services = document.get_mut("services").and_then(Value::as_object_mut);
    services.into_iter().flat_map(Map::values_mut).for_each(expand_short_forms);
    Ok(document)
}

fn to_json(yaml: &Yaml) -> Value {
    match yaml {
        // A decimal stays text, so that version 3.10 does not become 3.1.
        Yaml::String(text) | Yaml::Real(text) => text.as_str().into(),
        Yaml::Integer(number) => (*number).into(),
        Yaml::Boolean(truth) => (*truth).into(),
        Yaml::Array(items) => items.iter().map(to_json).collect(),
        Yaml::Hash(pairs) => {
            let pairs = pairs.iter().filter_map(|(key, value)| Some((key.as_str()?.to_owned(), to_json(value))));
            inherit(pairs.collect()).into()
        }
        Yaml::Alias(_) | Yaml::Null | Yaml::BadValue => Value::Null,
    }
}

/// Applies YAML's `<<`, whose keys count where the object has none of its own.
fn inherit(mut object: Map<String, Value>) -> Map<String, Value> {
    let parents = match object.remove("<<") {
        Some(Value::Array(parents)) => parents,
        parent => Vec::from_iter(parent),
    };
    for (key, value) in parents.iter().filter_map(Value::as_object).flatten() {
        object.entry(key).or_insert(value.clone());
    }
    object
}

/// Turns a service's short forms into objects, so that files merge key by key.
fn expand_short_forms(service: &mut Value) {
    if let Some(build) = service.get_mut("build").filter(|build| build.is_string()) {
        *build = json!({ "context": build.take() });
    }
    for place in ["/environment", "/build/args", "/depends_on"] {
        let Some(value) = service.pointer_mut(place) else { continue };
        let Some(items) = value.as_array() else { continue };
        let pair = |item: &str| match item.split_once('=') {
            Some((name, value)) => (name.to_owned(), Value::from(value)),
            None => (item.to_owned(), Value::Null),
        };
        *value = Value::Object(items.iter().filter_map(Value::as_str).map(pair).collect());
    }
}

fn merge(lower: &mut Map<String, Value>, upper: Map<String, Value>) {
    for (key, value) in upper {
        match (lower.entry(key).or_insert(Value::Null), value) {
            (Value::Object(lower), Value::Object(upper)) => merge(lower, upper),
            (lower, upper) => *lower = upper,
        }
    }
}

/// Fills in the variables in all the text of `value`.
pub(super) fn fill(value: &mut Value) {
    match value {
        Value::String(text) => *text = interpolate(text),
        Value::Array(items) => items.iter_mut().for_each(fill),
        Value::Object(pairs) => pairs.values_mut().for_each(fill),
        _ => {}
    }
}

/// Fills in `$NAME` and `${NAME:-DEFAULT}`. Every variable is unset, so that a repository cannot ask for secrets.
fn interpolate(text: &str) -> String {
    let is_name = |char: char| char.is_ascii_alphanumeric() || char == '_';
    let mut filled = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once('$') {
        filled += before;
        rest = if let Some((expression, after)) = in_braces(after) {
            let operation = expression.trim_start_matches(is_name);
            filled += &interpolate(operation.trim_start_matches(':').strip_prefix('-').unwrap_or_default());
            after
        } else if after.starts_with(|first: char| is_name(first) && !first.is_ascii_digit()) {
            after.trim_start_matches(is_name)
        } else {
            filled.push('$');
            after.strip_prefix('$').unwrap_or(after)
        };
    }
    filled + rest
}

/// Splits `{INSIDE}AFTER`, where `INSIDE` may have a few more pairs of braces.
fn in_braces(text: &str) -> Option<(&str, &str)> {
    const MAX_DEPTH: usize = 8;
    let text = text.strip_prefix('{')?;
    let mut depth = 1;
    for (index, char) in text.char_indices() {
        match char {
            '{' if depth == MAX_DEPTH => break,
            '{' => depth += 1,
            '}' if depth == 1 => return Some((&text[..index], &text[index + 1..])),
            '}' => depth -= 1,
            _ => {}
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_variables_are_unset() {
        assert_eq!(
            interpolate("$PATH|${PATH}|${PATH:-a}|${PATH-${HOME:-b}}|${PATH:+c}|$$PATH|$1|${"),
            "||a|b||$PATH|$1|${"
        );
    }

    #[test]
    fn files_merge_whichever_form_they_use() {
        let first =
            "x-base: &base {build: ., user: one}\nservices: {app: {<<: *base, user: two, environment: [A=1, B=1]}}";
        let mut document = parse(first).unwrap();
        merge(&mut document, parse("services: {app: {environment: {B: 3.10}, build: {target: dev}}}").unwrap());
        assert_eq!(
            document["services"]["app"],
            json!({"build": {"context": ".", "target": "dev"}, "user": "two", "environment": {"A": "1", "B": "3.10"}})
        );
        assert!(parse(&format!("a: &a 1\nb: [{}]", "*a, ".repeat(MAX_ALIASES + 1))).is_err());
    }
}
