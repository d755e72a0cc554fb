//! A target's columns, and their types in words that every database understands.

use std::fmt;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use super::forms::{self, Short, is_default};
use crate::suggest;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct ColumnSpec {
    /// The source's column, or a SQL expression. By default the column with the target's name.
    #[serde(skip_serializing_if = "is_default")]
    pub from: Option<String>,
    #[serde(rename = "type", skip_serializing_if = "is_default")]
    pub kind: Option<PortableType>,
}

impl Short for ColumnSpec {
    const EXPECTED: &str = "a column of the source, a SQL expression, or a mapping with `from` and `type`";

    fn short(from: &str) -> Self {
        Self { from: Some(from.to_owned()), kind: None }
    }
}

/// A mapping, or a list of names that stay as they are.
pub fn columns<'de, D: Deserializer<'de>>(deserializer: D) -> Result<IndexMap<String, ColumnSpec>, D::Error> {
    struct Columns;

    impl<'de> Visitor<'de> for Columns {
        type Value = IndexMap<String, ColumnSpec>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a list of columns, or a mapping from the target's columns to the source's")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
            let names = Vec::<String>::deserialize(SeqAccessDeserializer::new(list))?;
            Ok(names.into_iter().map(|name| (name, ColumnSpec::default())).collect())
        }

        fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
            forms::map_of_short(MapAccessDeserializer::new(map))
        }
    }

    deserializer.deserialize_any(Columns)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(with = "String")]
pub enum PortableType {
    Text(Option<u32>),
    Integer,
    Decimal(Option<(u16, u16)>),
    Float,
    Boolean,
    Date,
    Time,
    Timestamp,
    Timestamptz,
    Binary,
}

/// Where two words mean one type, it is written with the first.
const WORDS: [(&str, PortableType); 12] = [
    ("text", PortableType::Text(None)),
    ("memo", PortableType::Text(None)),
    ("integer", PortableType::Integer),
    ("decimal", PortableType::Decimal(None)),
    ("currency", PortableType::Decimal(Some((19, 4)))),
    ("float", PortableType::Float),
    ("boolean", PortableType::Boolean),
    ("date", PortableType::Date),
    ("time", PortableType::Time),
    ("timestamp", PortableType::Timestamp),
    ("timestamptz", PortableType::Timestamptz),
    ("binary", PortableType::Binary),
];

impl TryFrom<String> for PortableType {
    type Error = String;

    fn try_from(typed: String) -> Result<Self, String> {
        let plain = typed.to_lowercase().replace(' ', "");
        let (word, size) =
            plain.strip_suffix(')').and_then(|sized| sized.split_once('(')).unwrap_or((&plain, ""));
        let Some((_, kind)) = WORDS.iter().find(|(known, _)| *known == word) else {
            return Err(format!(
                "{typed:?} is not a type; {}",
                suggest::nearest(word, WORDS.map(|(word, _)| word))
            ));
        };
        let numbers: Option<Vec<u32>> =
            size.split_terminator(',').map(|number| number.parse().ok()).collect();
        match (kind, numbers.as_deref()) {
            (_, Some([])) => Ok(*kind),
            (Self::Text(_), Some(&[length @ 1..=10_000_000])) => Ok(Self::Text(Some(length))),
            (Self::Decimal(_), Some(&[precision @ 1..=1000])) => {
                Ok(Self::Decimal(Some((precision as u16, 0))))
            }
            (Self::Decimal(_), Some(&[precision @ 1..=1000, scale])) if scale <= precision => {
                Ok(Self::Decimal(Some((precision as u16, scale as u16))))
            }
            _ => Err(format!("{typed:?} has a wrong size; write text(LENGTH) or decimal(DIGITS,DECIMALS)")),
        }
    }
}

impl From<PortableType> for String {
    fn from(kind: PortableType) -> Self {
        match kind {
            PortableType::Text(Some(length)) => format!("text({length})"),
            PortableType::Decimal(Some((precision, scale))) => format!("decimal({precision},{scale})"),
            _ => WORDS.iter().find(|(_, known)| *known == kind).map_or("", |(word, _)| word).to_owned(),
        }
    }
}
