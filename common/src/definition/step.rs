//! A step of a job: an import, a SQL statement or a sleep.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::forms::{self, Short, is_default};
use super::{Params, params_in};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Step {
    #[serde(skip_serializing_if = "is_default")]
    pub description: Option<String>,
    #[serde(deserialize_with = "forms::one_or_many", skip_serializing_if = "is_default")]
    pub after: Vec<String>,
    #[serde(deserialize_with = "forms::one_or_many", skip_serializing_if = "is_default")]
    pub after_failure: Vec<String>,
    #[serde(rename = "use", skip_serializing_if = "is_default")]
    pub uses: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub from: Option<Source>,
    #[serde(skip_serializing_if = "is_default")]
    pub to: Option<Destination>,
    #[serde(skip_serializing_if = "is_default")]
    pub connection: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub sql: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub transaction: Option<bool>,
    #[serde(with = "forms::duration", skip_serializing_if = "is_default")]
    pub sleep: Option<Duration>,
}

/// What a valid step does.
#[derive(Clone, Copy, Debug)]
pub enum Action<'a> {
    Import { from: &'a Source, to: &'a Destination },
    Sql { connection: &'a str, sql: &'a str, transaction: bool },
    Sleep(Duration),
}

/// A template, the keys that lead to it within its step, and whether it is SQL.
pub(super) struct TemplateAt<'a> {
    pub keys: &'static [&'static str],
    pub text: &'a str,
    pub is_sql: bool,
}

impl Step {
    /// `None` unless the step is exactly one of the three kinds.
    pub fn action(&self) -> Option<Action<'_>> {
        match (&self.from, &self.to, &self.connection, &self.sql, self.sleep) {
            (Some(from), Some(to), None, None, None) => Some(Action::Import { from, to }),
            (None, None, Some(connection), Some(sql), None) => {
                Some(Action::Sql { connection, sql, transaction: self.transaction != Some(false) })
            }
            (None, None, None, None, Some(duration)) => Some(Action::Sleep(duration)),
            _ => None,
        }
    }

    pub fn connections(&self) -> impl Iterator<Item = &str> {
        let from = self.from.as_ref().map(|from| from.connection.as_str());
        let to = self.to.as_ref().map(|to| to.connection.as_str());
        [from, to, self.connection.as_deref()].into_iter().flatten()
    }

    /// The steps that must end before this one starts.
    pub fn predecessors(&self) -> impl Iterator<Item = &String> {
        self.after.iter().chain(&self.after_failure)
    }

    pub fn incremental(&self) -> Option<&Incremental> {
        self.from.as_ref()?.incremental.as_ref()
    }

    /// What tells this step's watermarks apart: the parameters that it uses, as `k=v, k=v`.
    pub fn watermark_scope(&self, params: &Params) -> String {
        let pair = |name: String| {
            let value = params.get(&name).map_or("", String::as_str);
            let plain = value.chars().all(|c| c.is_alphanumeric() || "-_.:".contains(c));
            if plain {
                format!("{name}={value}")
            } else {
                format!("{name}={}", serde_json::Value::from(value))
            }
        };
        self.params_used().into_iter().map(pair).collect::<Vec<_>>().join(", ")
    }

    pub fn params_used(&self) -> BTreeSet<String> {
        params_in(self.templates().map(|template| template.text))
    }

    /// The steps whose results its templates read.
    pub fn steps_used(&self) -> impl Iterator<Item = &str> {
        let paths = self.templates().flat_map(|template| crate::template::references(template.text));
        paths.filter_map(|path| path.strip_prefix("steps.")?.split('.').next())
    }

    pub(super) fn templates(&self) -> impl Iterator<Item = TemplateAt<'_>> {
        let (from, to) = (self.from.as_ref(), self.to.as_ref());
        let places: [(&'static [&'static str], Option<&str>, bool); 6] = [
            (&["from", "table"], from.and_then(|from| from.table.as_deref()), false),
            (&["from", "files"], from.and_then(|from| from.files.as_deref()), false),
            (&["from", "query"], from.and_then(|from| from.query.as_deref()), true),
            (&["from", "where"], from.and_then(|from| from.filter.as_deref()), true),
            (&["to", "table"], to.map(|to| to.table.as_str()), false),
            (&["sql"], self.sql.as_deref(), true),
        ];
        places.into_iter().filter_map(|(keys, text, is_sql)| Some(TemplateAt { keys, text: text?, is_sql }))
    }
}

/// A step's `from`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Source {
    pub connection: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub table: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub query: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub files: Option<String>,
    #[serde(default, rename = "where", skip_serializing_if = "is_default")]
    pub filter: Option<String>,
    #[serde(default, deserialize_with = "forms::optional_short", skip_serializing_if = "is_default")]
    pub incremental: Option<Incremental>,

    #[serde(default, skip_serializing_if = "is_default")]
    pub encoding: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub delimiter: Option<char>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub quote: Option<char>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub header: Option<bool>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub skip_rows: Option<u32>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub skip_footer: Option<u32>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub decimal: Option<char>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub thousands: Option<char>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub date_format: Option<String>,
    #[serde(default, deserialize_with = "forms::one_or_many", skip_serializing_if = "is_default")]
    pub null_values: Vec<String>,
}

impl Source {
    /// The keys that are set and only mean something for files.
    pub(super) fn file_options(&self) -> impl Iterator<Item = &'static str> {
        let options = [
            ("encoding", self.encoding.is_some()),
            ("delimiter", self.delimiter.is_some()),
            ("quote", self.quote.is_some()),
            ("header", self.header.is_some()),
            ("skip_rows", self.skip_rows.is_some()),
            ("skip_footer", self.skip_footer.is_some()),
            ("decimal", self.decimal.is_some()),
            ("thousands", self.thousands.is_some()),
            ("date_format", self.date_format.is_some()),
            ("null_values", !self.null_values.is_empty()),
        ];
        options.into_iter().filter_map(|(key, set)| set.then_some(key))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Incremental {
    pub column: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub start: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub look_back: Option<LookBack>,
}

impl Short for Incremental {
    const EXPECTED: &str = "a column, or a mapping with `column`";

    fn short(column: &str) -> Self {
        Self { column: column.to_owned(), ..Self::default() }
    }
}

/// How far the bound trails the watermark: a duration behind a time, or a count behind a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum LookBack {
    Time(Duration),
    Count(u64),
}

impl TryFrom<String> for LookBack {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse().map(Self::Count).or_else(|_| forms::duration::parse(&text).map(Self::Time))
    }
}

impl From<LookBack> for String {
    fn from(look_back: LookBack) -> Self {
        match look_back {
            LookBack::Time(duration) => humantime::format_duration(duration).to_string(),
            LookBack::Count(count) => count.to_string(),
        }
    }
}

/// A step's `to`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Destination {
    pub connection: String,
    pub table: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub mode: Option<Mode>,
    #[serde(default, deserialize_with = "forms::one_or_many", skip_serializing_if = "is_default")]
    pub key: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub allow_empty: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Append,
    Upsert,
    Replace,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
