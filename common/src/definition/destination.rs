//! A step's `to`.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::forms::{self, is_default};
use super::schema::OneOrMany;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Destination {
    pub connection: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub table: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub file: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub dataset: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub run_folder: Option<String>,
    /// The statement that `per_record` and `per_page` run.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sql: Option<String>,

    #[serde(default, skip_serializing_if = "is_default")]
    pub mode: Option<Mode>,
    #[serde(default, deserialize_with = "forms::one_or_many", skip_serializing_if = "is_default")]
    #[schemars(with = "OneOrMany<String>")]
    pub key: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub latest_by: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub delete_missing: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub allow_empty: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub assign_id: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub indexes: Vec<Vec<String>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub schema_changes: SchemaChanges,
    #[serde(default, deserialize_with = "forms::one_or_many", skip_serializing_if = "is_default")]
    #[schemars(with = "OneOrMany<String>")]
    pub distributed_by: Vec<String>,

    #[serde(default, skip_serializing_if = "is_default")]
    pub method: Option<Method>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub batch_size: Option<u32>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub parallel: Option<u32>,
    /// Records for which this is the same keep their order.
    #[serde(default, skip_serializing_if = "is_default")]
    pub concurrency_id: Option<String>,

    #[serde(default, skip_serializing_if = "is_default")]
    pub format: Option<Format>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub compression: Option<Compression>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub delimiter: Option<char>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub quote: Option<char>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub header: Option<bool>,
}

impl Destination {
    pub fn method(&self) -> Method {
        self.method.unwrap_or(if self.sql.is_some() { Method::PerRecord } else { Method::Bulk })
    }

    /// Its table, file or dataset, as a template.
    pub fn name(&self) -> &str {
        self.table.as_deref().or(self.file.as_deref()).or(self.dataset.as_deref()).unwrap_or_default()
    }

    pub fn is_in_folder(&self) -> bool {
        self.file.is_some() || self.dataset.is_some()
    }

    pub fn batch_size(&self) -> usize {
        self.batch_size.unwrap_or(100) as usize
    }

    /// The keys that are set and mean nothing here, each with what it is for.
    pub(super) fn misplaced_keys(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        let (is_file, is_sql) = (self.file.is_some(), self.sql.is_some());
        let table = ("a `table`", !is_file && !is_sql && self.dataset.is_none());
        let keyed = ("a `table` or a `dataset`", !is_file && !is_sql);
        let file = ("a `file`", is_file);
        let keys = [
            ("mode", self.mode.is_some(), ("a `table` or a `file`", !is_sql)),
            ("key", !self.key.is_empty(), keyed),
            ("latest_by", self.latest_by.is_some(), keyed),
            ("run_folder", self.run_folder.is_some(), ("a `dataset`", self.dataset.is_some())),
            ("delete_missing", self.delete_missing, table),
            ("assign_id", self.assign_id.is_some(), table),
            ("indexes", !self.indexes.is_empty(), table),
            ("distributed_by", !self.distributed_by.is_empty(), table),
            ("method", self.method.is_some(), ("a database", !self.is_in_folder())),
            (
                "batch_size",
                self.batch_size.is_some(),
                ("the methods other than `bulk`", self.method() != Method::Bulk),
            ),
            ("parallel", self.parallel.is_some(), ("`sql`", is_sql)),
            ("concurrency_id", self.concurrency_id.is_some(), ("`sql`", is_sql)),
            ("format", self.format.is_some(), file),
            ("compression", self.compression.is_some(), file),
            ("delimiter", self.delimiter.is_some(), file),
            ("quote", self.quote.is_some(), file),
            ("header", self.header.is_some(), file),
        ];
        keys.into_iter().filter_map(|(key, is_set, (needs, has))| (is_set && !has).then_some((key, needs)))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    #[default]
    Append,
    Upsert,
    Update,
    Delete,
    Replace,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Method {
    Bulk,
    Batch,
    PerRecord,
    PerPage,
}

/// What a load does when the source's columns are not the target's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum SchemaChanges {
    #[default]
    Evolve,
    Fail,
    Ignore,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    Csv,
    Json,
    Jsonl,
    Parquet,
    Xlsx,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Compression {
    None,
    Gzip,
    Zstd,
    /// Only inside Parquet.
    Snappy,
}
