//! Looks at a database without loading from it.

use std::sync::Arc;

use serde::Serialize;
use tideload_common::definition::{Connection, TablePair};
use tideload_common::location::Location;

use crate::attempt::Attempt;
use crate::column::{Column, Kind};
use crate::connectors::{Connectors, Endpoint};
use crate::database::{Listed, quote};
use crate::destination::Target;
use crate::error::{Error, Result};
use crate::outcome::{Outcome, count_of};
use crate::tables;

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Discovered {
    #[serde(flatten)]
    pub name: Name,
    pub columns: Vec<DiscoveredColumn>,
    pub key: Vec<String>,
    /// The columns that could serve `incremental`, the likeliest first.
    pub watermarks: Vec<String>,
    /// The first of them looks as if every change to a row moves it.
    pub tracks_changes: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct Name {
    pub schema: String,
    pub table: String,
}

#[derive(Clone, Debug, Serialize)]
pub struct DiscoveredColumn {
    pub name: String,
    #[serde(rename = "type")]
    pub declared: String,
    pub nullable: bool,
}

pub async fn tables(
    connectors: &Connectors,
    connection: &Connection,
    patterns: &[String],
) -> Result<Vec<Discovered>> {
    let session = connectors.session(&Endpoint::new("source", connection)?, false, &Arc::default()).await?;
    let mut found = Vec::new();
    for listed in tables::select(session.tables().await?, patterns)? {
        let pair = TablePair { schema: listed.schema, table: listed.table, target: String::new() };
        found.push(describe(
            &session.target(&pair.exact_name()).await?,
            Name { schema: pair.schema, table: pair.table },
        ));
    }
    Ok(found)
}

/// One table; or with none, the names of all, each as `from.table` takes it.
pub async fn for_form(
    connectors: &Connectors,
    at: &Endpoint<'_>,
    table: Option<&str>,
    attempt: &Arc<Attempt>,
) -> Result<Outcome> {
    let session = connectors.session(at, false, attempt).await?;
    let Some(name) = table else {
        let mut listed = session.tables().await?;
        listed.retain(|listed| !listed.table.starts_with("_tideload_"));
        listed.sort_by(|one, other| {
            (!one.is_at_home, &one.schema, &one.table).cmp(&(!other.is_at_home, &other.schema, &other.table))
        });
        let typed = |listed: &Listed| {
            let parts = [&listed.schema, &listed.table]
                .into_iter()
                .skip(usize::from(listed.is_at_home || listed.schema.is_empty()));
            let parts = parts.map(|part| if part.contains(['.', '"']) { quote(part) } else { part.clone() });
            parts.collect::<Vec<_>>().join(".").replace("{{", "\\{{")
        };
        return Outcome::answering("tables", &Vec::from_iter(listed.iter().map(typed)));
    };
    let found = session.target(&name.replace("\\{{", "{{")).await?;
    if !found.exists {
        return Err(found.is_missing(session.origin(), session.tables().await?));
    }
    Outcome::answering(
        "table",
        &describe(
            &found,
            Name { schema: found.schema.clone().unwrap_or_default(), table: found.table.clone() },
        ),
    )
}

fn describe(table: &Target, name: Name) -> Discovered {
    let rank = |(index, column): (usize, &Column)| {
        Some((likelihood(column, table.primary_key == [index])?, column.name.clone()))
    };
    let mut ranked: Vec<_> = table.columns.iter().enumerate().filter_map(rank).collect();
    ranked.sort_by_key(|(rank, _)| *rank);
    let describe = |column: &Column| DiscoveredColumn {
        name: column.name.clone(),
        declared: column.declared().to_owned(),
        nullable: column.nullable,
    };
    Discovered {
        name,
        columns: table.columns.iter().map(describe).collect(),
        key: table.primary_key.iter().map(|&column| table.columns[column].name.clone()).collect(),
        tracks_changes: ranked.first().is_some_and(|(rank, _)| *rank == 0),
        watermarks: ranked.into_iter().map(|(_, name)| name).collect(),
    }
}

/// From 0, the likeliest: a time of change, a time of creation, another timestamp, a numbered key.
fn likelihood(column: &Column, is_key: bool) -> Option<u8> {
    let name = column.name.to_lowercase();
    let has = |words: &[&str]| words.iter().any(|word| name.contains(word));
    match column.kind {
        kind if kind.has_date() && has(&["updated", "modified", "changed", "last_update", "lastupdate"]) => {
            Some(0)
        }
        kind if kind.has_date() && has(&["created", "inserted", "loaded"]) => Some(1),
        Kind::Timestamp(_) | Kind::Instant(_) if !has(&["birth", "expir", "due"]) => Some(2),
        Kind::Integer(_) if is_key => Some(3),
        _ => None,
    }
}

/// Opens a connection, and says what is there. A webhook is not called, since that would notify.
pub async fn test(connectors: &Connectors, at: &Endpoint<'_>, attempt: &Arc<Attempt>) -> Result<Outcome> {
    let note = match &at.location {
        Location::Folder(folder) => {
            let entries = std::fs::read_dir(folder)
                .map_err(|error| Error::definition(format!("cannot read {}: {error}", folder.display())))?;
            format!("{} holds {}", folder.display(), count_of(entries.count() as u64, "item"))
        }
        Location::Bucket(_) => {
            let shelf = at.shelf()?;
            format!(
                "{} holds {} at its top",
                shelf.origin(),
                count_of(tokio::task::block_in_place(|| shelf.list("", false))?.len() as u64, "file")
            )
        }
        Location::Http(_) => "the URL can be read; nothing was sent to it".to_owned(),
        _ => {
            let session = connectors.session(at, false, attempt).await?;
            format!("{} has {}", session.origin(), count_of(session.tables().await?.len() as u64, "table"))
        }
    };
    Ok(Outcome { notes: vec![note], ..Outcome::default() })
}
