//! A step with `from.tables` stands for one step for each table that it matches.

use glob::{MatchOptions, Pattern};
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::forms::{self, is_default};
use super::schema::{Either, OneOrMany, OrShort};
use super::{ColumnSpec, Destination, Incremental, Mode, PortableType, Source, Step};

/// Whether `patterns` select a table. One with no dot is about the table's name alone.
pub fn selects(patterns: &[String], schema: &str, table: &str) -> Result<bool, String> {
    let options = MatchOptions { case_sensitive: false, ..MatchOptions::new() };
    let (mut is_included, mut is_excluded) = (false, false);
    for typed in patterns {
        let (found, pattern) = match typed.strip_prefix('!') {
            Some(pattern) => (&mut is_excluded, pattern),
            None => (&mut is_included, typed.as_str()),
        };
        let glob = Pattern::new(pattern)
            .map_err(|error| format!("{typed:?} is not a valid pattern: {}", error.msg))?;
        *found |= glob.matches_with(table, options)
            || (pattern.contains('.') && glob.matches_with(&format!("{schema}.{table}"), options));
    }
    Ok(is_included && !is_excluded)
}

/// One table of such a step, and where it goes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct TablePair {
    /// Empty where the database has none.
    pub schema: String,
    pub table: String,
    /// The `to.table` or `to.file`. It may still be a template, but not of the table.
    pub target: String,
}

impl TablePair {
    /// For people.
    pub fn name(&self) -> String {
        if self.schema.is_empty() { self.table.clone() } else { format!("{}.{}", self.schema, self.table) }
    }

    /// As a `from.table` that means exactly this one.
    pub fn exact_name(&self) -> String {
        let parts = [&self.schema, &self.table].into_iter().filter(|part| !part.is_empty());
        parts
            .map(|part| format!("\"{}\"", part.replace('"', "\"\"").replace("{{", "\\{{")))
            .collect::<Vec<_>>()
            .join(".")
    }
}

/// Each key that is given takes the place of the step's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Override {
    #[serde(rename = "where", skip_serializing_if = "is_default")]
    pub filter: Option<String>,
    /// `""` for none.
    #[serde(deserialize_with = "forms::optional_short", skip_serializing_if = "is_default")]
    #[schemars(with = "Option<OrShort<Incremental>>")]
    pub incremental: Option<Incremental>,
    /// The target's table or file.
    #[serde(skip_serializing_if = "is_default")]
    pub to: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub mode: Option<Mode>,
    #[serde(deserialize_with = "forms::one_or_many", skip_serializing_if = "is_default")]
    #[schemars(with = "OneOrMany<String>")]
    pub key: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub latest_by: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub delete_missing: Option<bool>,
    #[serde(skip_serializing_if = "is_default")]
    pub allow_empty: Option<bool>,
    #[serde(skip_serializing_if = "is_default")]
    pub assign_id: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub indexes: Vec<Vec<String>>,
    #[serde(deserialize_with = "forms::one_or_many", skip_serializing_if = "is_default")]
    #[schemars(with = "OneOrMany<String>")]
    pub distributed_by: Vec<String>,
    #[serde(deserialize_with = "super::structure::columns", skip_serializing_if = "is_default")]
    #[schemars(with = "Either<Vec<String>, IndexMap<String, OrShort<ColumnSpec>>>")]
    pub columns: IndexMap<String, ColumnSpec>,
    #[serde(deserialize_with = "forms::one_or_many", skip_serializing_if = "is_default")]
    #[schemars(with = "OneOrMany<String>")]
    pub exclude: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub rename: IndexMap<String, String>,
    #[serde(skip_serializing_if = "is_default")]
    pub types: IndexMap<String, PortableType>,
}

impl Override {
    /// Everything but `to`, which goes into the `TablePair`.
    pub(super) fn apply(&self, step: &mut Step, from: &mut Source, to: &mut Destination) {
        fn replace<T: Default + PartialEq + Clone>(place: &mut T, given: &T) {
            if !is_default(given) {
                place.clone_from(given);
            }
        }
        replace(&mut from.filter, &self.filter);
        replace(&mut from.incremental, &self.incremental);
        from.incremental.take_if(|incremental| incremental.column.is_empty());
        replace(&mut to.mode, &self.mode);
        replace(&mut to.key, &self.key);
        replace(&mut to.latest_by, &self.latest_by);
        to.delete_missing =
            self.delete_missing.unwrap_or(to.delete_missing && matches!(to.mode, None | Some(Mode::Upsert)));
        to.allow_empty = self.allow_empty.unwrap_or(to.allow_empty);
        replace(&mut to.assign_id, &self.assign_id);
        replace(&mut to.indexes, &self.indexes);
        replace(&mut to.distributed_by, &self.distributed_by);
        replace(&mut step.columns, &self.columns);
        // What the step excludes, such as a secret, stays excluded.
        step.exclude.extend(self.exclude.iter().cloned());
        replace(&mut step.rename, &self.rename);
        replace(&mut step.types, &self.types);
    }
}

impl Step {
    /// The overrides for a table, in the order in which they apply.
    pub fn overrides_for(&self, schema: &str, table: &str) -> impl Iterator<Item = &Override> {
        let applies =
            move |pattern: &String| selects(std::slice::from_ref(pattern), schema, table) == Ok(true);
        self.overrides.iter().filter(move |(pattern, _)| applies(pattern)).map(|(_, changes)| changes)
    }

    /// The step for one of its tables.
    pub fn for_table(&self, pair: &TablePair) -> Self {
        let mut step = Self { overrides: IndexMap::new(), ..self.clone() };
        let (mut from, mut to) = (step.from.take().unwrap_or_default(), step.to.take().unwrap_or_default());
        self.overrides_for(&pair.schema, &pair.table)
            .for_each(|changes| changes.apply(&mut step, &mut from, &mut to));
        (from.table, from.tables) = (Some(pair.exact_name()), Vec::new());
        *(if to.file.is_some() { &mut to.file } else { &mut to.table }) = Some(pair.target.clone());
        Self { from: Some(from), to: Some(to), ..step }
    }
}
