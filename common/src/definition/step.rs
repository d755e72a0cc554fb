//! A step of a job: an import, a SQL statement or a sleep.

use std::collections::BTreeSet;
use std::time::Duration;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::forms::{self, is_default};
use super::schema::{Either, OneOrMany, OrShort};
use super::{
    Check, ColumnSpec, Destination, Incremental, Lookup, MaxRejects, Mock, OnBadRow, Override, Params,
    PortableType, Source, params_in,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Step {
    #[serde(skip_serializing_if = "is_default")]
    pub description: Option<String>,
    #[serde(deserialize_with = "forms::one_or_many", skip_serializing_if = "is_default")]
    #[schemars(with = "OneOrMany<String>")]
    pub after: Vec<String>,
    #[serde(deserialize_with = "forms::one_or_many", skip_serializing_if = "is_default")]
    #[schemars(with = "OneOrMany<String>")]
    pub after_failure: Vec<String>,
    #[serde(rename = "use", skip_serializing_if = "is_default")]
    pub uses: Option<String>,
    #[serde(deserialize_with = "forms::optional_short", skip_serializing_if = "is_default")]
    #[schemars(with = "Option<OrShort<Source>>")]
    pub from: Option<Source>,
    #[serde(skip_serializing_if = "is_default")]
    pub to: Option<Destination>,
    /// The column whose elements are the rows.
    #[serde(skip_serializing_if = "is_default")]
    pub one_to_many: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub lookups: IndexMap<String, Lookup>,
    /// The target's columns, by name. Empty: all of the source's.
    #[serde(deserialize_with = "super::structure::columns", skip_serializing_if = "is_default")]
    #[schemars(with = "Either<Vec<String>, IndexMap<String, OrShort<ColumnSpec>>>")]
    pub columns: IndexMap<String, ColumnSpec>,
    #[serde(deserialize_with = "forms::one_or_many", skip_serializing_if = "is_default")]
    #[schemars(with = "OneOrMany<String>")]
    pub exclude: Vec<String>,
    /// From the source's name to the target's.
    #[serde(skip_serializing_if = "is_default")]
    pub rename: IndexMap<String, String>,
    /// By the target's name.
    #[serde(skip_serializing_if = "is_default")]
    pub types: IndexMap<String, PortableType>,
    #[serde(skip_serializing_if = "is_default")]
    pub on_bad_row: OnBadRow,
    #[serde(skip_serializing_if = "is_default")]
    pub max_rejects: Option<MaxRejects>,
    #[serde(skip_serializing_if = "is_default")]
    pub record_url: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub checks: Vec<Check>,
    #[serde(skip_serializing_if = "is_default")]
    pub mock: Option<Mock>,
    /// With `from.tables`: what differs for the tables that match each pattern.
    #[serde(skip_serializing_if = "is_default")]
    pub overrides: IndexMap<String, Override>,
    #[serde(skip_serializing_if = "is_default")]
    pub connection: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub sql: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub transaction: Option<bool>,
    #[serde(with = "forms::duration", skip_serializing_if = "is_default")]
    #[schemars(with = "Option<String>")]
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

    /// The one that is written to comes last.
    pub fn connections(&self) -> impl Iterator<Item = &str> {
        let from = self.from.as_ref().filter(|from| !from.input).map(|from| from.connection.as_str());
        let to = self.to.as_ref().map(|to| to.connection.as_str());
        let looked_up = self.lookups.values().map(|lookup| lookup.connection.as_deref());
        looked_up.chain([from, to, self.connection.as_deref()]).flatten()
    }

    /// The steps that must end before this one starts.
    pub fn predecessors(&self) -> impl Iterator<Item = &String> {
        self.after.iter().chain(&self.after_failure)
    }

    pub fn incremental(&self) -> Option<&Incremental> {
        self.from.as_ref()?.incremental.as_ref()
    }

    pub fn has_tables(&self) -> bool {
        self.from.as_ref().is_some_and(|from| !from.tables.is_empty())
    }

    pub fn has_parts(&self) -> bool {
        self.from.as_ref().is_some_and(|from| from.parts > Some(1))
    }

    pub fn takes_input(&self) -> bool {
        self.from.as_ref().is_some_and(|from| from.input)
    }

    pub fn only_new(&self) -> bool {
        self.from.as_ref().is_some_and(|from| from.only_new)
    }

    pub fn rejects(&self) -> bool {
        self.on_bad_row == OnBadRow::Reject
    }

    /// The lookups that choose each row's table.
    pub fn routes(&self) -> Vec<&str> {
        let table = self.to.as_ref().and_then(|to| to.table.as_deref()).unwrap_or_default();
        crate::template::references(table)
            .into_iter()
            .filter_map(|path| path.strip_prefix("lookup."))
            .collect()
    }

    /// The dotted paths that its templates read.
    pub fn references(&self) -> impl Iterator<Item = &str> {
        self.templates().flat_map(|template| crate::template::references(template.text))
    }

    /// Whether what is written is anything but the source's records as they are.
    pub fn changes_records(&self) -> bool {
        self.shapes_columns() || self.from.as_ref().is_some_and(|from| from.query.is_some())
    }

    pub(super) fn shapes_columns(&self) -> bool {
        !(self.columns.is_empty()
            && self.exclude.is_empty()
            && self.rename.is_empty()
            && self.types.is_empty()
            && self.lookups.is_empty()
            && self.checks.is_empty()
            && self.one_to_many.is_none()
            && !self.rejects()
            && self.max_rejects.is_none()
            && self.record_url.is_none())
    }

    /// What tells this step's watermarks apart, as `k=v, k=v`: the table, where it has many, and
    /// the parameters that it uses.
    pub fn watermark_scope(&self, params: &Params, table: Option<&str>) -> String {
        let pair = |(name, value): (&str, &str)| {
            let plain = value.chars().all(|c| c.is_alphanumeric() || "-_.:".contains(c));
            if plain {
                format!("{name}={value}")
            } else {
                format!("{name}={}", serde_json::Value::from(value))
            }
        };
        let used = self.params_used();
        let values = used.iter().map(|name| (name.as_str(), params.get(name).map_or("", String::as_str)));
        table.map(|table| ("table", table)).into_iter().chain(values).map(pair).collect::<Vec<_>>().join(", ")
    }

    pub fn params_used(&self) -> BTreeSet<String> {
        params_in(self.templates().map(|template| template.text))
    }

    /// The steps whose results its templates read.
    pub fn steps_used(&self) -> impl Iterator<Item = &str> {
        self.references().filter_map(|path| path.strip_prefix("steps.")?.split('.').next())
    }

    pub(super) fn templates(&self) -> impl Iterator<Item = TemplateAt<'_>> {
        let (from, to) = (self.from.as_ref(), self.to.as_ref());
        let places: [(&'static [&'static str], Option<&str>, bool); 13] = [
            (&["from", "table"], from.and_then(|from| from.table.as_deref()), false),
            (&["from", "files"], from.and_then(|from| from.files.as_deref()), false),
            (&["from", "query"], from.and_then(|from| from.query.as_deref()), true),
            (&["from", "where"], from.and_then(|from| from.filter.as_deref()), true),
            (&["to", "table"], to.and_then(|to| to.table.as_deref()), false),
            (&["to", "file"], to.and_then(|to| to.file.as_deref()), false),
            (&["to", "sql"], to.and_then(|to| to.sql.as_deref()), true),
            (&["to", "concurrency_id"], to.and_then(|to| to.concurrency_id.as_deref()), false),
            (&["from", "dataset"], from.and_then(|from| from.dataset.as_deref()), false),
            (&["to", "dataset"], to.and_then(|to| to.dataset.as_deref()), false),
            (&["to", "run_folder"], to.and_then(|to| to.run_folder.as_deref()), false),
            (&["sql"], self.sql.as_deref(), true),
            (&["record_url"], self.record_url.as_deref(), false),
        ];
        let overridden = self.overrides.values().flat_map(|changes| {
            [
                (&["overrides"][..], changes.filter.as_deref(), true),
                (&["overrides"][..], changes.to.as_deref(), false),
            ]
        });
        let columns =
            self.columns.values().chain(self.overrides.values().flat_map(|changes| changes.columns.values()));
        let looked_up = self.lookups.values().flat_map(|lookup| {
            let keys = lookup.matches.0.values().map(|ours| (Some(ours.as_str()), true));
            keys.chain([(lookup.table.as_deref(), false), (lookup.query.as_deref(), true)])
        });
        places
            .into_iter()
            .chain(overridden)
            .chain(
                from.into_iter()
                    .flat_map(Source::request_texts)
                    .map(|text| (&["from"][..], Some(text), false)),
            )
            .chain(columns.map(|column| (&["columns"][..], column.from.as_deref(), true)))
            .chain(looked_up.map(|(text, is_sql)| (&["lookups"][..], text, is_sql)))
            .chain(self.checks.iter().map(|check| (&["checks"][..], check.sql.as_deref(), true)))
            .filter_map(|(keys, text, is_sql)| Some(TemplateAt { keys, text: text?, is_sql }))
    }
}
