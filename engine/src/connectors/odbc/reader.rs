//! A table or a query as a source, read by one statement.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use async_trait::async_trait;
use futures::{StreamExt, stream};
use tideload_common::position::Position;
use tideload_common::template;
use tokio::sync::mpsc;

use super::catalog;
use super::error::is_unsupported;
use super::fetch::{self, Cell, Form};
use super::link::{Driver, Facts, Link};
use super::param::Param;
use crate::attempt::Attempt;
use crate::batch::{BATCH_BYTES, Batch, BatchBuilder, ColumnReader, check_row_size, place};
use crate::column::{Column, Kind};
use crate::connectors::mysql::zero_dates_note;
use crate::connectors::sqlite::{Survey, natural};
use crate::error::{Error, ErrorKind, Result};
use crate::source::{Part, Read, Relation, Selection, Shape, Source};
use crate::transform::Stage;
use crate::value::{Value, describe_key};

/// The room in an array for a value of no stated size, and the most for any.
const OPEN_ROOM: usize = 2048;
const MOST_ROOM: usize = 32 << 10;

pub struct Reader {
    link: Link,
    attempt: Arc<Attempt>,
    shape: Shape,
    selection: Selection,
    /// The query cannot stand in a `from`, so it is run as it is written.
    is_bare: bool,
    is_surveyed: bool,
    /// A value has had no room in an array.
    has_long_values: Arc<AtomicBool>,
    zero_dates: Arc<AtomicU64>,
}

fn params(facts: &Facts, selection: &Selection) -> Vec<Param<'static>> {
    selection.parts().flat_map(|sql| super::statement::params(facts.vendor, sql)).collect()
}

/// `from … where …`, with no more SQL than it needs: some drivers have very little.
fn rows(facts: &Facts, selection: &Selection, relation: &str, window: Option<String>) -> String {
    let (from, filter) = selection.sql(&facts.spelt(relation), |_| "?".to_owned());
    let filter = selection.filter.as_ref().map(|sql| match window {
        Some(_) => filter,
        None => sql.with(|_| "?".to_owned()),
    });
    let conditions: Vec<String> =
        filter.into_iter().chain(window.map(|window| format!("({window})"))).collect();
    if conditions.is_empty() {
        format!("from {from}")
    } else {
        format!("from {from} where {}", conditions.join(" and "))
    }
}

fn describe(driver: &Driver, selection: &Selection) -> Result<(Shape, bool)> {
    let (facts, mut is_bare) = (&*driver.facts, false);
    let mut shape = Shape { is_typed: facts.vendor.traits().is_typed, ..Shape::at(&facts.name) };
    match &selection.relation {
        Relation::Table(name) => {
            let table = catalog::table(driver, name)?;
            if !table.exists {
                return Err(table.is_missing(&shape.origin, catalog::tables(driver, None)?));
            }
            shape = shape.with_table(table);
        }
        Relation::Query(query) => {
            let params: Vec<_> =
                params(facts, selection).iter().map(|param| param.alone(&facts.vendor.traits())).collect();
            let columns = |sql: &str| {
                let mut statement = driver.statement(sql)?;
                let cursor = driver.check(statement.inner.execute(sql, &params[..]))?;
                let mut cursor = cursor.ok_or_else(|| Error::definition("this query returns no rows"))?;
                driver.check(catalog::described(driver, &mut cursor))
            };
            let may_be_bare = selection.filter.is_none();
            let wrapped = format!("select * {}", rows(facts, selection, "", Some("1 = 0".to_owned())));
            let described = (facts.vendor.traits().has_subqueries || !may_be_bare).then(|| columns(&wrapped));
            let described = described.filter(|found| {
                !(may_be_bare && found.as_ref().is_err_and(|error| error.kind == ErrorKind::Refused))
            });
            is_bare = described.is_none();
            shape.columns = described.unwrap_or_else(|| columns(&query.with(|_| "?".to_owned())))?;
        }
    }
    Ok((shape, is_bare))
}

impl Reader {
    pub async fn open(settings: &str, mut selection: Selection, attempt: Arc<Attempt>) -> Result<Self> {
        let (link, whole) = (Link::open(settings, false).await?, selection.clone());
        let ours = selection.filter.take_if(|_| !link.facts.vendor.traits().has_conditions);
        if !link.facts.vendor.traits().has_conditions
            && selection.parts().any(|sql| {
                sql.with(|_| String::new())
                    .to_lowercase()
                    .split(|c: char| !c.is_alphanumeric())
                    .any(|word| word == "where")
            })
        {
            return Err(Error::definition("this driver passes over a condition that it does not understand")
                .help("take the `where` out of the query, and give it as `from.where` (--where)"));
        }
        let asked = selection.clone();
        let (mut shape, is_bare) = link.with(move |driver| describe(driver, &asked)).await?;
        shape.selection = whole.identity(&shape.relation);
        if ours.is_some() {
            shape.stage = Stage::Queried;
        }
        let has_long_values = Arc::new(AtomicBool::new(!link.facts.vendor.traits().has_arrays));
        let is_surveyed = shape.is_typed || is_bare;
        let mut reader = Self {
            link,
            attempt,
            shape,
            selection,
            is_bare,
            is_surveyed,
            has_long_values,
            zero_dates: Arc::default(),
        };
        if reader.shape.columns.iter().any(|column| column.kind == Kind::Any) {
            reader.reconsider().await?;
        }
        Ok(reader)
    }

    /// Decides the types from all values, and says whether any has changed.
    async fn survey(&mut self) -> Result<bool> {
        self.has_long_values.store(true, Relaxed);
        let any = |column: &Column| Column { kind: Kind::Any, ..column.clone() };
        let read = Read::of((0..).zip(self.shape.columns.iter().map(any)));
        let (mut survey, mut batches) =
            (Survey::new(&self.shape.columns), stream::iter(self.read(read).await?).flatten());
        while let Some(batch) = batches.next().await {
            for (index, array) in batch?.into_rows()?.columns.iter().enumerate() {
                let values = ColumnReader::new(array, Kind::Any);
                (0..array.len()).for_each(|row| survey.add(index, values.get(row)));
            }
        }
        Ok(survey.settle(&mut self.shape.columns))
    }

    /// The statement, and the source's columns that it returns, each with whether the vendor has put it in an expression.
    fn statement(&self, read: &Read, among: Vec<String>) -> (String, Vec<(usize, bool)>) {
        let (facts, columns) = (&*self.link.facts, &self.shape.columns);
        let window = read.since.and_then(|(column, bound)| self.window(column, bound));
        let window = window
            .map(|window| format!("({window})"))
            .into_iter()
            .chain(among)
            .reduce(|one, other| format!("{one} and {other}"));
        let mut wanted = read.indexes.clone();
        wanted.sort_unstable();
        wanted.dedup();
        let selected =
            |&index: &usize| facts.vendor.selected(&columns[index], &facts.quoted(&columns[index].name));
        let expressions: Vec<Option<String>> = wanted.iter().map(selected).collect();
        let needs_nothing =
            window.is_none() && self.selection.filter.is_none() && expressions.iter().all(Option::is_none);
        if let (Relation::Query(query), true) = (&self.selection.relation, self.is_bare || needs_nothing) {
            return (
                query.with(|_| "?".to_owned()),
                (0..columns.len()).map(|index| (index, false)).collect(),
            );
        }
        let returned = wanted
            .iter()
            .zip(&expressions)
            .map(|(&index, expression)| (index, expression.is_some()))
            .collect();
        let list = wanted
            .iter()
            .zip(expressions)
            .map(|(&index, expression)| expression.unwrap_or_else(|| facts.quoted(&columns[index].name)));
        let list = list.collect::<Vec<_>>().join(", ");
        (format!("select {list} {}", rows(facts, &self.selection, &self.shape.relation, window)), returned)
    }
}

struct Scan {
    read: Read,
    /// For each column that is read: its place in a row, the source's column, and whether it is in an expression.
    sources: Vec<(usize, Column, bool)>,
    key: Vec<usize>,
    facts: Arc<Facts>,
    zero_dates: Arc<AtomicU64>,
}

impl Scan {
    fn value<'a>(&self, index: usize, cells: &'a [Cell], scratch: &'a mut Vec<u8>) -> Result<Value<'a>> {
        let (cell, column, is_selected) = &self.sources[index];
        Ok(match cells[*cell].value()? {
            Value::Text(text) => {
                self.facts.vendor.value(text, column, *is_selected, scratch)?.unwrap_or_else(|| {
                    self.zero_dates.fetch_add(1, Relaxed);
                    Value::Null
                })
            }
            other => other,
        })
    }

    /// Gives about how many bytes the row has.
    fn append(&self, batch: &mut BatchBuilder, cells: &[Cell], scratch: &mut Vec<u8>) -> Result<usize> {
        let bytes = cells.iter().map(Cell::size).sum();
        check_row_size(bytes)?;
        let is_loose = !self.facts.vendor.traits().is_typed;
        for (index, column) in self.read.columns.iter().enumerate() {
            let is_guess = is_loose && self.read.guessed[index] && self.sources[index].2;
            let value = self.value(index, cells, scratch);
            batch.append(
                index,
                value.and_then(|value| if is_guess { natural(value, column.kind) } else { Ok(value) }),
            )?;
        }
        Ok(bytes)
    }

    fn key_of(&self, cells: &[Cell]) -> Option<String> {
        let mut scratch = vec![Vec::new(); self.key.len()];
        describe_key(self.key.iter().zip(&mut scratch).map(|(&index, scratch)| {
            let value = match self.value(index, cells, scratch) {
                Ok(Value::Text(digits)) if self.sources[index].1.kind.is_number() => Value::Decimal(digits),
                value => value.unwrap_or(Value::Null),
            };
            (self.read.columns[index].name.as_str(), value)
        }))
    }
}

fn cell(driver: &Driver, index: usize, column: &Column, is_selected: bool) -> Cell {
    let text = driver.text_form();
    let (form, room) = match column.kind {
        Kind::Text(Some(length)) if text == Form::Text || is_selected => (text, 4 * length as usize + 4),
        Kind::Text(Some(length)) => (text, 2 * length as usize),
        Kind::Text(None) | Kind::Other | Kind::Any => (text, OPEN_ROOM),
        Kind::Bytes => (if is_selected { Form::Text } else { Form::Bytes }, OPEN_ROOM),
        Kind::Real if !is_selected => (Form::Real, 0),
        Kind::Double if !is_selected => (Form::Double, 0),
        _ => (Form::Text, 100),
    };
    Cell::new(index, form, room.clamp(1, MOST_ROOM))
}

#[async_trait]
impl Source for Reader {
    fn shape(&self) -> &Shape {
        &self.shape
    }

    async fn read(&mut self, read: Read) -> Result<Vec<Part>> {
        let (columns, facts) = (self.shape.columns.clone(), &self.link.facts);
        let can_seek = !self.is_bare && facts.vendor.traits().has_conditions;
        let is_sought =
            |column: &Column| can_seek && column.kind.is_found_by_text() && column.kind != Kind::Other;
        let (among, sought) = read.conditions_among(
            |index| is_sought(&columns[index]).then(|| facts.quoted(&columns[index].name)),
            |_| "?".to_owned(),
        );
        let form = |index: usize| {
            if columns[index].kind.is_number() { template::Form::Plain } else { template::Form::Quoted }
        };
        let params: Vec<_> = params(facts, &self.selection)
            .into_iter()
            .chain(sought.into_iter().map(|(index, text)| facts.vendor.user_param(text, form(index))))
            .collect();
        let (sql, returned) = self.statement(&read, among);
        let source = |index: &usize| {
            let cell = returned.iter().position(|(returned, _)| returned == index).unwrap_or_default();
            (cell, columns[*index].clone(), returned[cell].1)
        };
        let (sources, key) = (read.indexes.iter().map(source).collect(), self.shape.key_in(&read));
        let scan =
            Scan { read, sources, key, facts: self.link.facts.clone(), zero_dates: self.zero_dates.clone() };
        let (attempt, has_long_values) = (self.attempt.clone(), self.has_long_values.clone());
        let (sender, mut batches) = mpsc::channel(1);
        attempt.start_reading(0);
        scan.zero_dates.store(0, Relaxed);
        let scanned = self.link.with(move |driver| {
            let cell = |(place, &(index, is_selected)): (usize, &(usize, bool))| {
                cell(driver, place, &columns[index], is_selected)
            };
            let mut cells: Vec<Cell> = returned.iter().enumerate().map(cell).collect();
            let params: Vec<_> =
                params.iter().map(|param| param.alone(&scan.facts.vendor.traits())).collect();
            let mut statement = driver.statement(&sql)?;
            let cursor = driver.check(statement.inner.execute(&sql, &params[..]))?;
            let mut cursor = cursor.ok_or_else(|| Error::definition("this query returns no rows"))?;

            // Some drivers crash if they are cancelled while they fetch. The scan ends with its next batch.
            driver.running.forget();
            let send = |batch: BatchBuilder| {
                attempt.advance(batch.len(), 0);
                sender.blocking_send(Ok(Batch::Arrow(batch.finish()))).is_ok()
            };
            let fresh = || BatchBuilder::new(&scan.read.columns);
            let (mut batch, mut bytes, mut number, mut scratch, mut bad) = (fresh(), 0, 0, Vec::new(), None);
            let each = |cells: &[Cell]| {
                number += 1;
                attempt.large_rows.admit(cells.iter().map(Cell::size).sum());
                batch.start_row(place(0, number));
                match scan.append(&mut batch, cells, &mut scratch) {
                    Ok(size) => bytes += size,
                    Err(error) => bad = Some(error.at(place(0, number)).with_key(scan.key_of(cells))),
                }
                bad.is_none()
                    && (bytes < BATCH_BYTES || {
                        bytes = 0;
                        send(std::mem::replace(&mut batch, fresh()))
                    })
            };
            let in_arrays = !has_long_values.load(Relaxed);
            let fetched = if in_arrays {
                fetch::in_arrays(cursor, &mut cells, each)
            } else {
                fetch::one_by_one(&mut cursor, &mut cells, each)
            };
            if let Err(error) = &fetched
                && in_arrays
                && (matches!(
                    error,
                    odbc_api::Error::TooLargeValueForBuffer { .. }
                        | odbc_api::Error::InvalidRowArraySize { .. }
                ) || is_unsupported(error))
            {
                has_long_values.store(true, Relaxed);
                return Err(Error::bad_row("a value is too long to be fetched in an array").misfit());
            }
            driver.check(fetched)?;
            bad.map_or_else(|| Ok(_ = send(batch)), Err)
        });
        let failure = stream::once(scanned).filter_map(|ended| std::future::ready(ended.err().map(Err)));
        Ok(vec![stream::poll_fn(move |context| batches.poll_recv(context)).chain(failure).boxed()])
    }

    async fn reconsider(&mut self) -> Result<bool> {
        let was_cut = self.has_long_values.load(Relaxed) && self.link.facts.vendor.traits().has_arrays;
        let has_changed = !std::mem::replace(&mut self.is_surveyed, true) && self.survey().await?;
        Ok(was_cut || has_changed)
    }

    fn window(&self, column: usize, bound: Position) -> Option<String> {
        let (facts, column) = (&self.link.facts, &self.shape.columns[column]);
        facts.vendor.in_window(column, &facts.quoted(&column.name), bound)
    }

    fn notes(&self) -> Vec<String> {
        Vec::from_iter(zero_dates_note(self.zero_dates.load(Relaxed)))
    }
}
