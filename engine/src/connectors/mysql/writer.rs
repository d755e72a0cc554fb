//! Fills staging with prepared inserts of many rows, which need no setting or privilege of their own.

use std::sync::Arc;

use async_trait::async_trait;
use mysql_async::Value as Raw;
use mysql_async::prelude::Queryable;
use tideload_common::definition::Method;

use super::link::Link;
use crate::batch::{Batch, ColumnReader, Rows};
use crate::column::{Column, Native};
use crate::database::{Staging, respell};
use crate::destination::Writer;
use crate::error::{Error, ErrorKind, Result};
use crate::plan::Plan;
use crate::value::Value;

/// Whatever the server's own mode: cut no value, and keep an id of 0.
pub const STRICT: &str = "set sql_mode = 'STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO,NO_ENGINE_SUBSTITUTION', explicit_defaults_for_timestamp = 1";
const MOST_PARAMETERS: usize = 65_535;

pub struct Inserter {
    link: Arc<Link>,
    table: String,
    columns: Vec<Column>,
    most_rows: usize,
    /// The statement that will run for the records is the user's, and so has the server's mode.
    restores_mode: bool,
    is_atomic: bool,
    rows: u64,
}

impl Inserter {
    pub async fn start(link: Arc<Link>, plan: &Plan, staging: &Staging) -> Result<Self> {
        let columns = plan.staged();
        // The server's zone stays for defaults and triggers, unless an instant has to pass through it.
        let has_instants = columns.iter().any(|column| column.declared().starts_with("timestamp"));
        let zone = if has_instants { ", time_zone = '+00:00'" } else { "" };
        // Without hash joins, a target with no index on the key is read once for each buffer of rows.
        let joins = if link.is_mariadb { ", join_cache_level = 4" } else { "" };
        link.run(&format!("{STRICT}{zone}{joins}")).await?;
        let wanted = if plan.to.method() == Method::Batch { plan.to.batch_size() } else { 8192 };
        let (table, most_rows) =
            (respell(&staging.sql, '`', &[]).0, wanted.min(MOST_PARAMETERS / columns.len()));
        Ok(Self {
            link,
            table,
            columns,
            most_rows,
            restores_mode: plan.to.sql.is_some(),
            is_atomic: plan.rejects,
            rows: 0,
        })
    }
}

/// Whether the server would store another value, as it does in these types even in strict mode.
fn is_altered(value: Value<'_>, native: &Native) -> bool {
    let size = || native.declared.trim_matches(|c: char| !c.is_ascii_digit()).parse().unwrap_or(0);
    let is_member = |text: &str| {
        native.declared.contains(&format!("'{}'", text.replace('\\', "\\\\").replace('\'', "''")))
    };
    match (native.base.as_str(), value) {
        ("time", Value::Text(text)) => {
            text.split_once('.').is_some_and(|(_, fraction)| fraction.trim_end_matches('0').len() > size())
        }
        ("year", Value::Integer(year)) => (1..100).contains(&year),
        ("enum", Value::Text(text)) => !is_member(text),
        ("set", Value::Text(text)) => !text.split_terminator(',').all(is_member),
        ("binary", Value::Bytes(bytes)) => bytes.len() != size(),
        _ => false,
    }
}

/// Refuses a value that `column` would not keep as it is.
pub fn check(value: Value<'_>, column: &Column) -> Result<()> {
    if column.native.as_ref().is_some_and(|native| is_altered(value, native)) {
        return Err(Error::does_not_fit(value, column));
    }
    if !value.is_finite() {
        return Err(Error::bad_row(format!("MySQL cannot store {}", value.shown())));
    }
    Ok(())
}

fn raw(value: Value<'_>, column: &Column) -> Result<Raw> {
    check(value, column)?;
    Ok(match value {
        Value::Null => Raw::NULL,
        Value::Boolean(value) => Raw::Int(value.into()),
        Value::Integer(value) => Raw::Int(value),
        Value::Real(number) => Raw::Float(number),
        Value::Double(number) => Raw::Double(number),
        Value::Text(text) | Value::Decimal(text) => text.into(),
        Value::Bytes(bytes) => bytes.into(),
        Value::Instant(micros) => Value::Timestamp(micros).to_string().into(),
        Value::Date(_) | Value::Time(_) | Value::Timestamp(_) => value.to_string().into(),
    })
}

/// Turns the server's "at row 3" of a statement into that row's place.
fn placed(mut error: Error, places: &[i64]) -> Error {
    let found = error.message.rsplit_once(" at row ").and_then(|(message, row)| {
        Some((message.len(), *places.get(row.parse::<usize>().ok()?.checked_sub(1)?)?))
    });
    let Some((length, place)) = found.filter(|_| error.kind == ErrorKind::BadRow) else { return error };
    error.message.truncate(length);
    error.at(place)
}

impl Inserter {
    async fn insert(&mut self, rows: Rows) -> Result<()> {
        let readers = ColumnReader::all(&rows.columns, &self.columns);
        let (places, row_marks, mut first) =
            (rows.places.values(), format!("(?{})", ",?".repeat(self.columns.len() - 1)), 0);
        while first < places.len() {
            let count = (places.len() - first).min(self.most_rows);
            let mut values = Vec::with_capacity(count * readers.len());
            for row in first..first + count {
                for (reader, column) in readers.iter().zip(&self.columns) {
                    values.push(
                        raw(reader.get(row), column)
                            .map_err(|error| error.at(places[row]).in_column(&column.name))?,
                    );
                }
            }
            let sql =
                format!("insert into {} values {}", self.table, vec![row_marks.as_str(); count].join(","));
            let mut lent = self.link.lend().await;
            let insert = async {
                let statement = lent.conn.prep(sql).await?;
                let inserted =
                    lent.conn.exec_drop(&statement, values).await.map(|()| lent.conn.affected_rows());
                // Each takes much of the server's memory, and only the full one comes again.
                if count < self.most_rows {
                    lent.conn.close(statement).await?;
                }
                inserted
            };
            let inserted = insert.await;
            self.rows += lent.end(inserted).map_err(|error| placed(error, &places[first..]))?;
            first += count;
        }
        Ok(())
    }
}

#[async_trait]
impl Writer for Inserter {
    async fn write(&mut self, batch: Batch) -> Result<()> {
        let (rows, before) = (batch.into_rows()?, self.rows);
        if !self.is_atomic {
            return self.insert(rows).await;
        }
        self.link.run("begin").await?;
        let inserted = self.insert(rows).await.inspect_err(|_| self.rows = before);
        self.link.run(if inserted.is_ok() { "commit" } else { "rollback" }).await.and(inserted)
    }

    fn wanted_rows(&self) -> Option<usize> {
        Some(self.most_rows)
    }

    async fn finish(self: Box<Self>) -> Result<u64> {
        if self.restores_mode {
            self.link.run("set sql_mode = default").await?;
        }
        Ok(self.rows)
    }
}
