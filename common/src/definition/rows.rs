//! What a step does to its rows on the way: lookups, checks, and the fate of a bad one.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use super::forms::{self, Short, is_default};
use super::schema::{OneOrMany, OrShort};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Lookup {
    /// By default the destination's.
    #[serde(skip_serializing_if = "is_default")]
    pub connection: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub table: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub query: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub values: Option<IndexMap<String, Option<String>>>,
    #[serde(rename = "match", deserialize_with = "forms::short")]
    #[schemars(with = "OrShort<Matches>")]
    pub matches: Matches,
    #[serde(skip_serializing_if = "is_default")]
    pub value: Option<String>,
    /// For a key that is not found. It may be NULL.
    #[serde(deserialize_with = "given", skip_serializing_if = "is_default")]
    pub default: Option<Option<String>>,
}

fn given<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Option<String>>, D::Error> {
    Option::deserialize(deserializer).map(Some)
}

/// From each column of the lookup to the row's column or expression that must equal it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Matches(pub IndexMap<String, String>);

impl Short for Matches {
    const EXPECTED: &str = "a column, or a mapping from the lookup's columns to the source's";

    fn short(column: &str) -> Self {
        Self([(column.to_owned(), column.to_owned())].into())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnBadRow {
    #[default]
    Fail,
    Reject,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(with = "String")]
pub enum MaxRejects {
    Count(u64),
    Percent(f64),
}

impl MaxRejects {
    pub fn allows(self, rejected: u64, read: u64) -> bool {
        match self {
            Self::Count(most) => rejected <= most,
            Self::Percent(most) => 100.0 * rejected as f64 <= most * read as f64,
        }
    }
}

impl TryFrom<String> for MaxRejects {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let limit = match text.strip_suffix('%') {
            Some(share) => {
                share.trim().parse().ok().filter(|share| (0.0..=100.0).contains(share)).map(Self::Percent)
            }
            None => text.parse().ok().map(Self::Count),
        };
        limit.ok_or_else(|| format!("{text:?} is neither a number of rows nor a share such as 0.5%"))
    }
}

impl From<MaxRejects> for String {
    fn from(limit: MaxRejects) -> Self {
        match limit {
            MaxRejects::Count(count) => count.to_string(),
            MaxRejects::Percent(share) => format!("{share}%"),
        }
    }
}

/// What must hold for a load to commit. Columns have their names in the target.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Check {
    #[serde(deserialize_with = "forms::one_or_many", skip_serializing_if = "is_default")]
    #[schemars(with = "OneOrMany<String>")]
    pub not_null: Vec<String>,
    /// Together, in the whole target.
    #[serde(deserialize_with = "forms::one_or_many", skip_serializing_if = "is_default")]
    #[schemars(with = "OneOrMany<String>")]
    pub unique: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub accepted_values: IndexMap<String, Vec<String>>,
    #[serde(skip_serializing_if = "is_default")]
    pub min_rows: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub max_rows: Option<u64>,
    /// A condition on each row, in the destination's SQL.
    #[serde(skip_serializing_if = "is_default")]
    pub sql: Option<String>,
}

/// What `preview` takes in place of live systems.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Mock {
    /// The source's records.
    #[serde(skip_serializing_if = "is_default")]
    pub input: Option<Vec<Value>>,
    /// What each lookup gives.
    #[serde(skip_serializing_if = "is_default")]
    pub lookups: IndexMap<String, Option<String>>,
    /// What later steps see as `steps.NAME`.
    #[serde(skip_serializing_if = "is_default")]
    pub response: Map<String, Value>,
}
