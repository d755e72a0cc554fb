//! A step's `from`.

use std::time::Duration;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::forms::{self, Short, is_default};
use super::schema::{OneOrMany, OrShort};
use super::{Format, HttpMethod, Paginate};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Source {
    #[serde(default, skip_serializing_if = "is_default")]
    pub connection: String,
    /// The records that were sent with the run.
    #[serde(default, skip_serializing_if = "is_default")]
    pub input: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub table: Option<String>,
    /// Patterns, and exclusions that start with `!`.
    #[serde(default, deserialize_with = "forms::one_or_many", skip_serializing_if = "is_default")]
    #[schemars(with = "OneOrMany<String>")]
    pub tables: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub query: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub files: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub dataset: Option<String>,
    #[serde(default, rename = "where", skip_serializing_if = "is_default")]
    pub filter: Option<String>,
    #[serde(default, deserialize_with = "forms::optional_short", skip_serializing_if = "is_default")]
    #[schemars(with = "Option<OrShort<Incremental>>")]
    pub incremental: Option<Incremental>,

    #[serde(default, skip_serializing_if = "is_default")]
    pub only_new: bool,
    /// How many tasks read it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub parts: Option<u32>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub format: Option<Format>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub sheet: Option<String>,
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
    #[schemars(with = "OneOrMany<String>")]
    pub null_values: Vec<String>,

    /// What follows an API's URL.
    #[serde(default, skip_serializing_if = "is_default")]
    pub path: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub method: HttpMethod,
    #[serde(default, skip_serializing_if = "is_default")]
    pub params: IndexMap<String, String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub headers: IndexMap<String, String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub body: Option<serde_json::Value>,
    /// A JSONPath.
    #[serde(default, skip_serializing_if = "is_default")]
    pub records: Option<String>,
    #[serde(default, deserialize_with = "forms::optional_short", skip_serializing_if = "is_default")]
    #[schemars(with = "Option<OrShort<Paginate>>")]
    pub paginate: Option<Paginate>,

    /// Each JSON record is wanted as it came.
    #[serde(skip)]
    pub keeps_records: bool,
}

impl Short for Source {
    const EXPECTED: &str = "`input`, or a mapping with `connection`";

    fn short(word: &str) -> Self {
        match word {
            "input" => Self { input: true, ..Self::default() },
            _ => Self { connection: word.to_owned(), ..Self::default() },
        }
    }
}

impl Source {
    /// Records that are sent in its place. A database's `query` and `where` are in its own SQL, and go with it.
    pub(super) fn as_input(&self) -> Self {
        let keeps_sql = self.input || self.files.is_some() || self.dataset.is_some() || self.is_request();
        let Self { query, filter, decimal, thousands, date_format, null_values, .. } = self.clone();
        let [query, filter] = [query, filter].map(|sql| sql.filter(|_| keeps_sql));
        Self { input: true, query, filter, decimal, thousands, date_format, null_values, ..Self::default() }
    }

    pub fn is_request(&self) -> bool {
        self.path.is_some()
            || self.records.is_some()
            || self.paginate.is_some()
            || self.body.is_some()
            || self.params.len() + self.headers.len() > 0
    }

    /// The templates of a request.
    pub fn request_texts(&self) -> impl Iterator<Item = &str> {
        self.path
            .iter()
            .chain(self.params.values())
            .chain(self.headers.values())
            .map(String::as_str)
            .chain(self.body.iter().flat_map(super::http::texts))
    }

    /// The keys that are set and only mean something for files.
    pub(super) fn file_options(&self) -> impl Iterator<Item = &'static str> {
        let options = [
            ("only_new", self.only_new),
            ("format", self.format.is_some()),
            ("sheet", self.sheet.is_some()),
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

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Incremental {
    pub column: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub start: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub look_back: Option<LookBack>,
    /// How `{{watermark}}` spells a time, as in strftime.
    #[serde(default, skip_serializing_if = "is_default")]
    pub format: Option<String>,
}

impl Short for Incremental {
    const EXPECTED: &str = "a column, or a mapping with `column`";

    fn short(column: &str) -> Self {
        Self { column: column.to_owned(), ..Self::default() }
    }
}

/// How far the bound trails the watermark: a duration behind a time, or a count behind a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(with = "String")]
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
