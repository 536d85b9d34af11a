//! Protobuf to JSON and back, by the tables in `schema.txt`. Bytes are base64, and an absent field is null.

use std::collections::HashMap;
use std::sync::LazyLock;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::{Buf, BufMut};
use prost::encoding::{decode_varint, encode_varint};
use serde_json::{Value, json};

struct Field {
    number: u64,
    name: &'static str,
    kind: &'static str,
    is_repeated: bool,
}

static SCHEMA: LazyLock<HashMap<&str, Vec<Field>>> = LazyLock::new(|| {
    let field = |text: &'static str| {
        let [number, name, kind] = text.split_whitespace().collect::<Vec<_>>().try_into().ok()?;
        let is_repeated = kind.starts_with("[]");
        Some(Field { number: number.parse().ok()?, name, kind: kind.trim_start_matches("[]"), is_repeated })
    };
    let lines = include_str!("schema.txt").lines().filter(|line| !line.starts_with('#'));
    let tables = lines.filter_map(|line| line.split_once(':'));
    tables.map(|(name, fields)| (name, fields.split(',').filter_map(field).collect())).collect()
});

fn fields(message: &str) -> &'static [Field] {
    SCHEMA.get(message).map_or(&[], Vec::as_slice)
}

/// Unknown fields are skipped, as a server would.
pub(super) fn decode(message: &str, mut bytes: &[u8]) -> Option<Value> {
    let mut object = json!({});
    while !bytes.is_empty() {
        let key = decode_varint(&mut bytes).ok()?;
        let (number, length) = match key & 7 {
            0 => (decode_varint(&mut bytes).ok()?, 0),
            1 => (0, 8),
            2 => (0, decode_varint(&mut bytes).ok()?.try_into().ok()?),
            5 => (0, 4),
            _ => return None,
        };
        let mut content = bytes.split_off(..length)?;
        let Some(field) = fields(message).iter().find(|field| field.number == key >> 3) else { continue };
        let value = match (field.kind, key & 7) {
            ("int", 0) => json!(number as i64),
            ("bool", 0) => json!(number != 0),
            ("double", 1) => json!(content.get_f64_le()),
            ("float", 5) => json!(content.get_f32_le()),
            ("string", 2) => json!(str::from_utf8(content).ok()?),
            ("bytes", 2) => json!(BASE64_STANDARD.encode(content)),
            (kind, 2) if SCHEMA.contains_key(kind) => decode(kind, content)?,
            _ => return None,
        };
        match &mut object[field.name] {
            Value::Array(items) => items.push(value),
            slot => *slot = if field.is_repeated { json!([value]) } else { value },
        }
    }
    Some(object)
}

pub(super) fn encode(message: &str, object: &Value) -> Vec<u8> {
    let mut out = Vec::new();
    for field in fields(message) {
        let values = object[field.name].as_array().map_or(std::slice::from_ref(&object[field.name]), Vec::as_slice);
        for value in values.iter().filter(|value| !value.is_null()) {
            let mut key = |wire| encode_varint(field.number << 3 | wire, &mut out);
            let text = value.as_str().unwrap_or_default();
            match field.kind {
                "int" | "bool" => {
                    key(0);
                    encode_varint(value.as_i64().unwrap_or((value == true).into()) as u64, &mut out);
                }
                "double" => {
                    key(1);
                    out.put_f64_le(value.as_f64().unwrap_or_default());
                }
                "float" => {
                    key(5);
                    out.put_f32_le(value.as_f64().unwrap_or_default() as f32);
                }
                "string" => delimited(field.number, text.as_bytes(), &mut out),
                "bytes" => delimited(field.number, &bytes(value), &mut out),
                kind => delimited(field.number, &encode(kind, value), &mut out),
            }
        }
    }
    out
}

/// Writes a field that has a length.
pub(super) fn delimited(number: u64, content: &[u8], out: &mut Vec<u8>) {
    encode_varint(number << 3 | 2, out);
    encode_varint(content.len() as u64, out);
    out.extend_from_slice(content);
}

pub(super) fn bytes(value: &Value) -> Vec<u8> {
    BASE64_STANDARD.decode(text(value)).unwrap_or_default()
}

pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(super) fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_default()
}

pub(super) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The pairs of a protobuf map.
pub(super) fn entries(map: &Value) -> impl Iterator<Item = (String, String)> {
    items(map).iter().map(|entry| (text(&entry["key"]).into(), text(&entry["value"]).into()))
}
