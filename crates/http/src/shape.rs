//! Describes a request or an answer with none of its values.

use serde_json::Value;
use url::Url;

const MAX_DEPTH: usize = 4;
const MAX_FIELDS: usize = 60;
/// A longer body is not parsed.
const MAX_BODY: usize = 256 * 1024;
/// Under these, the user chooses the names.
const USERS_MAPS: [&str; 8] = ["env", "envs", "envvars", "env_vars", "headers", "labels", "metadata", "tags"];
/// These hold one of the vendor's own fixed words.
const CODES: [&str; 5] = ["code", "error_code", "errorcode", "state", "status"];

fn is_word(text: &str) -> bool {
    (1..=48).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'_')
}

fn is_version(text: &str) -> bool {
    text.len() <= 12 && text.split('.').count() <= 3 && text.split('.').all(|part| part.parse::<u16>().is_ok())
}

/// The path with `*` for each part that is not one of `words`, and the names in the query.
pub(crate) fn route(url: &Url, words: &[&str]) -> String {
    let parts = url.path().split('/').skip(1).map(|part| if words.contains(&part) { part } else { "*" });
    let mut route = format!("/{}", Vec::from_iter(parts).join("/"));
    let mut names = Vec::from_iter(url.query_pairs().map(|(name, _)| name).filter(|name| is_word(name)));
    names.dedup();
    if !names.is_empty() {
        route += &format!("?{}", names.join("&"));
    }
    route
}

/// A JSON body's names and types. Any other body is only said to be there.
pub(crate) fn body(bytes: &[u8]) -> String {
    if bytes.len() <= MAX_BODY
        && let Ok(value) = serde_json::from_slice(bytes)
    {
        return json_body(&value);
    }
    if bytes.is_empty() { "nothing".into() } else { "bytes".into() }
}

pub(crate) fn json_body(value: &Value) -> String {
    json("", value, 0)
}

/// `name` is that of the field which holds `value`, in lower case.
fn json(name: &str, value: &Value, depth: usize) -> String {
    match value {
        Value::Null => "null".into(),
        Value::Bool(value) => value.to_string(),
        Value::Number(_) => "number".into(),
        Value::String(text) if CODES.contains(&name) && is_word(text) => format!("'{text}'"),
        Value::String(text) if name.ends_with("version") && is_version(text) => format!("'{text}'"),
        Value::String(_) => "text".into(),
        Value::Array(items) => items.first().map_or("[]".into(), |first| format!("[{}]", json(name, first, depth))),
        Value::Object(_) if depth == MAX_DEPTH || USERS_MAPS.contains(&name) => "object".into(),
        Value::Object(fields) => {
            let field = |(name, value): (&String, &Value)| {
                if is_word(name) {
                    format!("{name}: {}", json(&name.to_lowercase(), value, depth + 1))
                } else {
                    "*".into()
                }
            };
            format!("{{{}}}", Vec::from_iter(fields.iter().take(MAX_FIELDS).map(field)).join(", "))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_value_of_the_users_is_in_a_shape() {
        let answer = br#"{"acme@example.com": 1, "code": "LIMIT_EXCEEDED", "envdVersion": "0.6.1", "items": [{"n": 7}],
            "labels": {"acme": "x"}, "message": "acme is full", "status": "owned by acme", "version": "10.0.0.7"}"#;
        let expected = "{*, code: 'LIMIT_EXCEEDED', envdVersion: '0.6.1', items: [{n: number}], \
                        labels: object, message: text, status: text, version: text}";
        assert_eq!(body(answer), expected);
        assert_eq!([body(b""), body(b"acme is down")], ["nothing", "bytes"]);
        let url = "https://acme.invalid/v1/teams/acme/exec?cmd=cat&cmd=secret&tty=1".parse().unwrap();
        assert_eq!(route(&url, &["v1", "teams", "exec"]), "/v1/teams/*/exec?cmd&tty");
    }
}
