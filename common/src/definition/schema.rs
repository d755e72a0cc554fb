//! The job file's JSON Schema, for editors. It follows from the types; these stand for their shorter forms.

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde_json::json;

use super::JobFile;

#[derive(JsonSchema)]
#[schemars(untagged, inline)]
#[expect(dead_code, reason = "only its schema is used")]
pub enum Either<A, B> {
    One(A),
    Other(B),
}

pub type OrShort<T> = Either<String, T>;
pub type OneOrMany<T> = Either<T, Vec<T>>;

pub fn schema() -> Schema {
    // Where text is wanted, `5` and `true` need no quotes.
    let loosen = |schema: &mut Schema| {
        let is_free = schema.get("enum").is_none() && schema.get("const").is_none();
        match schema.get_mut("type").filter(|_| is_free) {
            Some(kind) if *kind == "string" => *kind = json!(["string", "number", "boolean"]),
            Some(kind) if *kind == json!(["string", "null"]) => {
                *kind = json!(["string", "number", "boolean", "null"])
            }
            _ => {}
        }
    };
    SchemaSettings::draft07()
        .with_transform(RecursiveTransform(loosen))
        .into_generator()
        .into_root_schema_for::<JobFile>()
}
