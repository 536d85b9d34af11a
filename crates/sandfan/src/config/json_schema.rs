//! The JSON Schema of a config file, derived from the types that read one.

use std::borrow::Cow;

use schemars::generate::SchemaSettings;
use schemars::transform::{RecursiveTransform, Transform};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Map, Value, json};

use super::document::{Document, TaskTable};
use super::values::{FromText, Names, Parsed};
use crate::{Kind, Registry};

impl Registry {
    /// A JSON Schema (draft 7) of config and plan files with these kinds, for editors. A kind that is
    /// not built in may have any keys.
    pub fn json_schema(&self) -> String {
        let mut generator =
            SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true).into_generator();
        let tables =
            Map::from_iter(self.kinds.iter().map(|(name, kind)| (name.to_string(), table(kind, &mut generator))));
        let table_of = |kind: &String| json!({ "$ref": format!("#/definitions/{kind}") });
        let if_named = |kind| json!({ "if": { "properties": { "kind": { "const": kind } }, "required": ["kind"] }, "then": table_of(kind) });
        let by_kind = json!({
            "type": "object",
            "properties": { "kind": { "enum": Vec::from_iter(tables.keys()) } },
            "allOf": Vec::from_iter(tables.keys().map(if_named)),
        });
        let any = json!({ "$ref": "#/definitions/a-provider" });
        let by_name = |kind: &String| {
            (kind.clone(), json!({ "if": { "required": ["kind"] }, "then": any, "else": table_of(kind) }))
        };
        let providers = json!({
            "description": "Providers, by name. `kind` defaults to the name.",
            "type": "object",
            "properties": Map::from_iter(tables.keys().map(by_name)),
            "additionalProperties": any,
        });
        let mut root = generator.into_root_schema_for::<Document>();
        root.insert("title".into(), "sandfan".into());
        root.insert("definitions".into(), tables.into_iter().chain([("a-provider".into(), by_kind)]).collect());
        if let Some(place) = root.pointer_mut("/properties/providers") {
            *place = providers;
        }
        RecursiveTransform(for_toml).transform(&mut root);
        format!("{:#}", root.as_value())
    }
}

fn table(kind: &Kind, generator: &mut SchemaGenerator) -> Value {
    let mut table = kind.schema.map_or(json!({ "type": "object" }), |describe| describe(generator).into());
    table["properties"]["kind"] = json!({ "description": "The backend.", "type": "string" });
    table["properties"]["max_parallel"] = generator.subschema_for::<Parsed<usize>>().into();
    table["properties"]["max_parallel"]["description"] = "How many of its tasks run at once.".into();
    // Another source may give what this file leaves out.
    if let Some(table) = table.as_object_mut() {
        table.remove("required");
    }
    table
}

/// TOML has no null, and an editor cannot follow rustdoc's links.
fn for_toml(schema: &mut Schema) {
    if schema.get("default") == Some(&Value::Null) {
        schema.remove("default");
    }
    if let Some(Value::String(text)) = schema.get_mut("description") {
        // Turns `[words](target)` into `words`.
        while let Some((before, after)) = text.split_once("](")
            && let Some((start, words)) = before.rsplit_once('[')
            && let Some((_, rest)) = after.split_once(')')
        {
            *text = [start, words, rest].concat();
        }
        *text = text.trim().replace('\n', " ");
    }
}

impl JsonSchema for TaskTable {
    fn schema_name() -> Cow<'static, str> {
        "Task".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let describe = |(key, doc, mut schema): (&str, &str, Schema)| {
            schema.insert("description".into(), doc.into());
            (key.to_owned(), schema.into())
        };
        let properties = Map::from_iter(Self::keys(generator).into_iter().map(describe));
        json_schema!({ "type": "object", "properties": properties, "additionalProperties": false })
    }
}

impl<T: FromText> JsonSchema for Parsed<T> {
    fn schema_name() -> Cow<'static, str> {
        T::EXPECTED.into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": T::TYPES })
    }
}

impl<T: JsonSchema> JsonSchema for Names<T> {
    fn schema_name() -> Cow<'static, str> {
        format!("Names of {}", T::schema_name()).into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({ "anyOf": [generator.subschema_for::<Vec<T>>(), generator.subschema_for::<T>()] })
    }
}
