//! What is chosen for one table, and the step that it comes to.

use std::collections::{HashMap, HashSet};

use serde::Deserialize;
use serde_json::{Map, Value, json};
use tonic::Status;

use crate::access::tokens::hash;
use crate::web::session::Fields;

/// As a worker describes a table.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Found {
    table: String,
    columns: Vec<FoundColumn>,
    key: Vec<String>,
    watermarks: Vec<String>,
    tracks_changes: bool,
}

#[derive(Deserialize)]
struct FoundColumn {
    name: String,
    r#type: String,
}

pub struct Column {
    /// Starts the names of its fields.
    pub id: String,
    pub name: String,
    pub declared: String,
    pub is_loaded: bool,
    pub is_key: bool,
    pub is_indexed: bool,
    /// Each is empty where the source's stays.
    pub renamed: String,
    pub retyped: String,
}

pub struct Table {
    pub id: String,
    pub name: String,
    pub target: String,
    is_target_given: bool,
    pub columns: Vec<Column>,
    pub watermarks: Vec<String>,
    pub watermark: String,
    pub criteria: String,
    pub mode: String,
    pub method: String,
}

fn id(name: &str) -> String {
    hash(name)[..10].to_owned()
}

/// A name as a template that gives it.
fn literal(name: &str) -> String {
    name.replace("{{", "\\{{")
}

/// Numbers the targets that would otherwise have the same name, as `from.tables` does.
pub fn tell_apart(tables: &mut [Table]) {
    let mut taken: HashSet<_> = tables
        .iter()
        .filter(|table| table.is_target_given)
        .map(|table| table.target.to_lowercase())
        .collect();
    for table in tables.iter_mut().filter(|table| !table.is_target_given) {
        let mut names = [table.target.clone()]
            .into_iter()
            .chain((2..).map(|number| format!("{}_{number}", table.target)));
        table.target = names.find(|name| taken.insert(name.to_lowercase())).unwrap_or_default();
    }
}

impl Column {
    fn target(&self) -> &str {
        if self.renamed.is_empty() { &self.name } else { &self.renamed }
    }
}

impl Table {
    /// A table that the form has not shown yet gets the choices that suit it.
    pub fn new(name: &str, found: Found, form: &Fields) -> Self {
        let own = id(&format!("{} {name}", form.get("source")));
        let given: HashMap<_, _> = form.under(&format!("{own}.")).collect();
        let text =
            |field: &str, default: &str| given.get(field).map_or(default, |value| value.trim()).to_owned();
        let column = |FoundColumn { name, r#type }| {
            let column = id(&name);
            let tick = |field, default| {
                if given.is_empty() {
                    default
                } else {
                    given.contains_key(format!("{column}.{field}").as_str())
                }
            };
            Column {
                is_loaded: tick("load", true),
                is_key: tick("key", found.key.contains(&name)),
                is_indexed: tick("index", false),
                renamed: text(&format!("{column}.as"), ""),
                retyped: text(&format!("{column}.type"), ""),
                id: format!("{own}.{column}"),
                declared: r#type,
                name,
            }
        };
        let has_key = !found.key.is_empty();
        let watermark = found.watermarks.first().filter(|_| has_key && found.tracks_changes);
        Self {
            name: name.to_owned(),
            target: Some(text("target", ""))
                .filter(|target| !target.is_empty())
                .unwrap_or_else(|| found.table.replace(['.', '"', '/', '*', '{', '}'], "_")),
            is_target_given: !text("target", "").is_empty(),
            columns: found.columns.into_iter().map(column).collect(),
            watermark: text("watermark", watermark.map_or("", String::as_str)),
            watermarks: found.watermarks,
            criteria: text("where", ""),
            mode: text("mode", if has_key { "upsert" } else { "replace" }),
            method: text("method", "bulk"),
            id: own,
        }
    }

    pub fn step(
        &self,
        source: &str,
        (destination, takes_datasets): &(String, bool),
    ) -> Result<Value, Status> {
        let loaded = || self.columns.iter().filter(|column| column.is_loaded);
        let refuse = |why: String| Err(Status::invalid_argument(format!("{}: {why}", self.name)));
        if let Some(column) = self.columns.iter().find(|column| column.is_key && !column.is_loaded) {
            return refuse(format!("`{}` is in the key, so it must be loaded", column.name));
        }
        let mapped = |column: &Column| {
            let from = literal(&column.name);
            (
                column.target().to_owned(),
                if column.retyped.is_empty() {
                    from.into()
                } else {
                    json!({ "from": from, "type": column.retyped })
                },
            )
        };
        let columns: Map<_, _> = loaded().map(mapped).collect();
        if self.mode == "upsert" && !loaded().any(|column| column.is_key) {
            return refuse("`upsert` needs a key; tick the columns that identify a row".to_owned());
        }
        if self.mode == "replace" && !self.watermark.is_empty() {
            return refuse(
                "`replace` reads all rows; choose no watermark column, or another mode".to_owned(),
            );
        }
        let names: HashSet<_> = columns.keys().map(|name| name.to_lowercase()).collect();
        if columns.is_empty() || names.len() < loaded().count() {
            return refuse("tick at least one column, and give no two the same name".to_owned());
        }
        let mut step = json!({
            "from": { "connection": source, "table": self.name },
            "to": { "connection": destination, if *takes_datasets { "dataset" } else { "table" }: self.target, "mode": self.mode },
        });
        let key: Vec<_> = loaded().filter(|column| column.is_key).map(Column::target).collect();
        let indexes: Vec<_> =
            loaded().filter(|column| column.is_indexed).map(|column| [column.target()]).collect();
        let settings = [
            ("from", "where", json!(self.criteria), !self.criteria.is_empty()),
            ("from", "incremental", json!(self.watermark), !self.watermark.is_empty()),
            ("to", "key", json!(key), !key.is_empty() && (self.mode == "upsert" || !takes_datasets)),
            ("to", "indexes", json!(indexes), !indexes.is_empty()),
            ("to", "method", json!(self.method), self.method != "bulk"),
        ];
        settings
            .into_iter()
            .filter(|setting| setting.3)
            .for_each(|(side, name, value, _)| step[side][name] = value);
        // With every column ticked, the job also loads those that the source gains later.
        if columns.len() < self.columns.len() {
            step["columns"] = columns.into();
            return Ok(step);
        }
        for column in &self.columns {
            if column.target() != column.name {
                step["rename"][&column.name] = column.target().into();
            }
            if !column.retyped.is_empty() {
                step["types"][column.target()] = column.retyped.as_str().into();
            }
        }
        Ok(step)
    }
}
