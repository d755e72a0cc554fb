//! A table or a query as a source.

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use futures::{StreamExt, stream};
use rusqlite::types::Value as Param;
use rusqlite::{Connection, Row};
use tideload_common::position::Position;
use tideload_common::template::Form;

use tokio::sync::mpsc;

use super::catalog;
use super::dialect::declared_column;
use super::file::{self, File};
use super::survey::{Survey, natural};
use crate::attempt::Attempt;
use crate::batch::{BATCH_BYTES, Batch, BatchBuilder, check_row_size, place};
use crate::column::{Column, Kind};
use crate::database::{listing_of, quote, quoted_list};
use crate::error::Result;
use crate::source::{Part, Read, Relation, Selection, Shape, Source};
use crate::value::{Value, describe_key, time};

pub struct Reader {
    file: Arc<File>,
    attempt: Arc<Attempt>,
    shape: Shape,
    /// `from ... where ...`
    rows: String,
    values: Vec<Param>,
    is_surveyed: bool,
}

impl Reader {
    pub async fn open(path: &Path, selection: Selection, attempt: Arc<Attempt>) -> Result<Self> {
        let file = File::open(path, false).await?;
        let (origin, values) = (file.name.clone(), selection.parts().flat_map(file::params).collect());
        let (shape, rows) = file.call(move |connection| describe(connection, origin, &selection)).await?;
        let mut reader = Self { file, attempt, shape, rows, values, is_surveyed: false };
        if reader.shape.columns.iter().any(|column| column.kind == Kind::Any) {
            reader.reconsider().await?;
        }
        Ok(reader)
    }
}

fn describe(connection: &Connection, origin: String, selection: &Selection) -> Result<(Shape, String)> {
    let mut shape = Shape { is_typed: false, ..Shape::at(&origin) };
    if let Relation::Table(name) = &selection.relation {
        let table = catalog::table(connection, &origin, name)?;
        if !table.exists {
            return Err(table.is_missing(&origin, listing_of(file::query(connection, catalog::TABLES, &[])?)));
        }
        shape = shape.with_table(table);
    }
    shape.selection = selection.identity(&shape.relation);
    let (from, filter) = selection.sql(&shape.relation, |n| format!("${n}"));
    let rows = format!("from {from} where {filter}");
    let statement = connection.prepare(&format!("select * {rows}"))?;
    if shape.columns.is_empty() {
        shape.columns = statement
            .columns()
            .map(|column| declared_column(column.name(), column.decl_type().unwrap_or_default()))
            .collect();
    }
    Ok((shape, rows))
}

#[async_trait]
impl Source for Reader {
    fn shape(&self) -> &Shape {
        &self.shape
    }

    async fn read(&mut self, read: Read) -> Result<Vec<Part>> {
        let names = quoted_list(read.columns.iter().map(|column| &column.name));
        let window = read
            .since
            .map(|(column, bound)| format!(" and ({})", in_window(&self.shape.columns[column], bound)))
            .unwrap_or_default();
        let (columns, before) = (&self.shape.columns, self.values.len());
        let (among, sought) = read.conditions_among(
            |index| is_sought(&columns[index]).then(|| quote(&columns[index].name)),
            |nth| format!("${}", before + nth),
        );
        let sought = sought.into_iter().map(|(index, text)| {
            file::param(text, if columns[index].kind.is_number() { Form::Plain } else { Form::Quoted })
        });
        let sql = among.iter().fold(format!("select {names} {}{window}", self.rows), |sql, condition| {
            format!("{sql} and {condition}")
        });
        let values: Vec<Param> = self.values.iter().cloned().chain(sought).collect();
        let key: Vec<usize> = self.shape.key_in(&read);
        let (sender, mut batches) = mpsc::channel(1);
        let attempt = self.attempt.clone();
        attempt.start_reading(0);
        let scan = self.file.call(move |connection| {
            let mut statement = file::prepare(connection, &sql, &values)?;
            let (mut rows, mut number) = (statement.raw_query(), 0);
            loop {
                let (mut batch, mut bytes) = (BatchBuilder::new(&read.columns), 0);
                while bytes < BATCH_BYTES
                    && let Some(row) = rows.next()?
                {
                    number += 1;
                    batch.start_row(place(0, number));
                    bytes += append(&mut batch, row, &read, &attempt).map_err(|error| {
                        error.at(place(0, number)).with_key(key_of(row, &key, &read.columns))
                    })?;
                }
                attempt.advance(batch.len(), 0);
                if sender.blocking_send(Ok(Batch::Arrow(batch.finish()))).is_err() || bytes < BATCH_BYTES {
                    return Ok(());
                }
            }
        });
        let failure = stream::once(scan).filter_map(|ended| std::future::ready(ended.err().map(Err)));
        Ok(vec![stream::poll_fn(move |context| batches.poll_recv(context)).chain(failure).boxed()])
    }

    fn window(&self, column: usize, bound: Position) -> Option<String> {
        Some(in_window(&self.shape.columns[column], bound))
    }

    async fn reconsider(&mut self) -> Result<bool> {
        if std::mem::replace(&mut self.is_surveyed, true) {
            return Ok(false);
        }
        let (sql, values) = (format!("select * {}", self.rows), self.values.clone());
        let mut survey = Survey::new(&self.shape.columns);
        let scan = move |connection: &Connection| {
            let mut statement = file::prepare(connection, &sql, &values)?;
            let (width, mut rows) = (statement.column_count(), statement.raw_query());
            while let Some(row) = rows.next()? {
                for index in 0..width {
                    // Text that is not UTF-8 is reported, with its row, when it is read.
                    survey.add(index, file::value(row.get_ref(index)?).unwrap_or(Value::Null));
                }
            }
            Ok(survey)
        };
        Ok(self.file.call(scan).await?.settle(&mut self.shape.columns))
    }
}

/// Whether the column's values are stored in the one way in which they are asked for.
fn is_sought(column: &Column) -> bool {
    let affinity = column.native.as_ref().map_or("", |native| &native.base);
    column.kind == Kind::INTEGER || (affinity, column.kind) == ("TEXT", Kind::TEXT)
}

/// A condition that keeps at least the window. Text compares by its date alone, with a day to
/// spare for its zone; what is not written that way is left for the engine to judge.
pub fn in_window(column: &Column, bound: Position) -> String {
    let name = quote(&column.name);
    match bound {
        Position::Number(number) => {
            format!("{name} >= {number} or typeof({name}) not in ('integer', 'real')")
        }
        Position::Time(micros) => {
            let day = Value::Date((micros.div_euclid(time::DAY) - 1) as i32);
            format!(
                "{name} >= '{day}' or {name} is null or {name} not glob '[0-9][0-9][0-9][0-9]-[01][0-9]-*'"
            )
        }
    }
}

/// Gives about how many bytes the row has.
fn append(batch: &mut BatchBuilder, row: &Row, read: &Read, attempt: &Attempt) -> Result<usize> {
    let mut bytes = 0;
    for (index, (column, &guessed)) in read.columns.iter().zip(&read.guessed).enumerate() {
        let raw = row.get_ref(index)?;
        bytes += 8 + raw.as_bytes().map_or(0, <[u8]>::len);
        let value =
            file::value(raw).and_then(|value| if guessed { natural(value, column.kind) } else { Ok(value) });
        check_row_size(bytes)?;
        attempt.large_rows.admit(bytes);
        batch.append(index, value)?;
    }
    Ok(bytes)
}

fn key_of(row: &Row, key: &[usize], columns: &[Column]) -> Option<String> {
    let value =
        |index: usize| row.get_ref(index).ok().and_then(|raw| file::value(raw).ok()).unwrap_or(Value::Null);
    describe_key(key.iter().map(|&index| (columns[index].name.as_str(), value(index))))
}
