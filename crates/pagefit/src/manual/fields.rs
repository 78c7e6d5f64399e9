//! Turns the schemas of JSON objects into tables. The meanings are the fields' doc comments.

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde::de::DeserializeOwned;
use serde_json::Value;

/// The types that occur in several places, and get a section each. Others are listed where they occur.
const SHARED: &str = "Alignment Allocation Check Code Contiguity Difference Estimate Frame Mapping Name Range Sample";

pub struct Fields {
    generator: SchemaGenerator,
    sections: Vec<(&'static str, Value)>,
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn alternatives(schema: &Value) -> Option<&[Value]> {
    schema.get("anyOf").or(schema.get("oneOf")).map(list)
}

impl Fields {
    pub fn new() -> Self {
        let generator = SchemaSettings::default().for_serialize().into_generator();
        Self { generator, sections: Vec::new() }
    }

    pub fn add<T: JsonSchema>(&mut self, title: &'static str) {
        self.sections.push((title, T::json_schema(&mut self.generator).to_value()));
    }

    /// Says what a value is, and adds a row for each field within it.
    fn describe(&self, schema: &Value, path: &str, rows: &mut String) -> String {
        if let Some(name) = schema["$ref"].as_str().and_then(|link| link.rsplit('/').next()) {
            return match name {
                "Bytes" | "Address" => name.to_lowercase(),
                _ if name.ends_with("Reason") || SHARED.split(' ').any(|shared| shared == name) => {
                    format!("[{name}](#{})", name.to_lowercase())
                }
                _ => self.describe(&self.generator.definitions()[name], path, rows),
            };
        } else if let Some(values) = schema.get("enum").or(schema.get("const")) {
            let words = list(values).iter().filter_map(Value::as_str);
            return Vec::from_iter(words.map(|word| format!("`{word}`"))).join(", ");
        } else if let Some(all) = alternatives(schema) {
            let mut kinds = Vec::from_iter(all.iter().map(|own| self.describe(own, path, rows)));
            kinds.dedup();
            return kinds.join(", ").replace(", null", " or null");
        }
        let kinds = list(&schema["type"]).iter().map(|kind| match kind.as_str() {
            Some("array") => match schema["prefixItems"].as_array() {
                Some(parts) => {
                    let parts = parts.iter().map(|part| self.describe(part, path, rows));
                    format!("({})", Vec::from_iter(parts).join(", "))
                }
                None => format!(
                    "list of {}",
                    self.describe(&schema["items"], &format!("{path}[]"), rows)
                ),
            },
            Some("object") => self.describe_object(schema, path, rows),
            kind => kind.unwrap_or("any").to_owned(),
        });
        Vec::from_iter(kinds).join(" or ")
    }

    fn describe_object(&self, schema: &Value, path: &str, rows: &mut String) -> String {
        let patterns = schema["patternProperties"].as_object().into_iter().flatten();
        let Some(fields) = schema["properties"]
            .as_object()
            .filter(|_| schema.get("additionalProperties").is_none())
        else {
            let known = schema["properties"].as_object().into_iter().flatten();
            let value = patterns
                .chain(known)
                .next()
                .map_or(&schema["additionalProperties"], |entry| entry.1);
            return format!("map to {}", self.describe(value, &format!("{path}.*"), rows));
        };
        for (name, field) in fields.iter().filter(|(name, _)| *name != "version") {
            let (path, mut within) = (format!("{path}.{name}"), String::new());
            let kind = self.describe(field, &path, &mut within);
            let is_optional = !list(&schema["required"]).iter().any(|own| own == name);
            // A tag has the meaning of its variant.
            let described = if field.get("const").is_some() { schema } else { field };
            let meaning = described["description"].as_str().unwrap_or_default().replace('\n', " ");
            let (mark, kind) =
                if is_optional { ("†", kind.trim_end_matches(" or null")) } else { ("", &*kind) };
            let name = &path[1..];
            *rows += &format!("| `{name}`{mark} | {kind} | {meaning} |\n{within}");
        }
        "object".to_owned()
    }

    pub fn tables(&self) -> String {
        let shared = SHARED.split(' ').map(|name| (name, &self.generator.definitions()[name]));
        let sections = self.sections.iter().map(|(title, schema)| (*title, schema)).chain(shared);
        let section = |(title, schema)| {
            let mut rows = String::new();
            self.describe(schema, "", &mut rows);
            format!("\n## {title}\n\n| field | type | meaning |\n| --- | --- | --- |\n{rows}")
        };
        sections.map(section).collect()
    }
}

/// A section with each value of a reason, in the words that a summary has for it.
pub fn reasons<T: JsonSchema + DeserializeOwned>(describe: fn(T) -> &'static str) -> String {
    let schema = T::json_schema(&mut SchemaGenerator::default()).to_value();
    let row = |value: &Value| {
        let meaning = describe(T::deserialize(value).unwrap());
        format!("| `{}` | {meaning} |\n", value.as_str().unwrap())
    };
    let rows = String::from_iter(list(&schema["enum"]).iter().map(row));
    format!(
        "\n## {}\n\n| value | why it stays in small pages |\n| --- | --- |\n{rows}",
        T::schema_name()
    )
}
