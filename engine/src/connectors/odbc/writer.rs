//! Fills staging with one prepared insert, whose parameters are bound as arrays.

use std::sync::Arc;

use async_trait::async_trait;
use odbc_api::Prepared;
use odbc_api::handles::StatementImpl;
use tideload_common::definition::Method;

use super::link::{Driver, Link};
use super::param::{Carrier, Param};
use super::vendor::Traits;
use crate::batch::{BATCH_BYTES, Batch, ColumnReader, Rows};
use crate::column::{Column, Kind};
use crate::database::Staging;
use crate::destination::Writer;
use crate::error::{Error, ErrorKind, Result};
use crate::plan::Plan;

/// An array gives each value the room of its longest.
const ARRAY_BYTES: usize = 16 * BATCH_BYTES;

pub struct Inserter {
    link: Arc<Link>,
    table: Arc<Table>,
    sent: u64,
}

struct Table {
    sql: String,
    columns: Vec<Column>,
    most_rows: usize,
    /// Other tasks fill it too, each in one transaction. Their commit counts the rows.
    is_shared: bool,
}

type Layout = Vec<Option<(Carrier, usize)>>;

impl Inserter {
    pub fn new(link: Arc<Link>, plan: &Plan, staging: &Staging) -> Self {
        let most_rows = if plan.to.method() == Method::Batch { plan.to.batch_size() } else { 4096 };
        let table = Arc::new(Table {
            sql: link.facts.spelt(&staging.sql),
            columns: plan.staged(),
            most_rows,
            is_shared: staging.is_shared,
        });
        Self { link, table, sent: 0 }
    }
}

impl Table {
    /// How many of `rows` go in one array, and in which.
    fn lay_out(&self, rows: &[Vec<Param>]) -> (usize, Layout) {
        let mut layout: Layout = vec![None; self.columns.len()];
        for (count, row) in rows.iter().take(self.most_rows).enumerate() {
            let widened =
                |(known, param): (&Option<(Carrier, usize)>, &Param)| match (*known, param.carrier()) {
                    (Some((one, size)), Some((other, more))) => {
                        (one == other).then_some(Some((one, size.max(more))))
                    }
                    (known, new) => Some(known.or(new)),
                };
            let fits = |next: &Layout| {
                count == 0
                    || (count + 1) * next.iter().flatten().map(|(_, size)| size).sum::<usize>() <= ARRAY_BYTES
            };
            match layout.iter().zip(row).map(widened).collect::<Option<Layout>>().filter(fits) {
                Some(next) => layout = next,
                None => return (count, layout),
            }
        }
        (rows.len().min(self.most_rows), layout)
    }

    fn insert(
        &self,
        statement: &mut Prepared<StatementImpl>,
        rows: &[Vec<Param>],
        layout: &Layout,
        traits: &Traits,
    ) -> Result<(), odbc_api::Error> {
        // A database may refuse text for binary data, even where it is NULL.
        let describe = |(carrier, column): (&Option<(Carrier, usize)>, &Column)| {
            let (carrier, size) = carrier
                .unwrap_or((if column.kind == Kind::Bytes { Carrier::Bytes } else { Carrier::Text }, 1));
            (carrier, carrier.describe(size, traits))
        };
        let (carriers, descriptions): (Vec<_>, Vec<_>) =
            layout.iter().zip(&self.columns).map(describe).unzip();
        let (mut arrays, mut wide) = (statement.column_inserter(rows.len(), descriptions)?, Vec::new());
        arrays.set_num_rows(rows.len());
        for (row, params) in rows.iter().enumerate() {
            for (index, (param, carrier)) in params.iter().zip(&carriers).enumerate() {
                let array = arrays.column_mut(index);
                let text = if let Param::Text(text) = param { Some(text) } else { None };
                match carrier {
                    Carrier::Integer => array.as_nullable_slice().map(|mut array| {
                        array.set_cell(
                            row,
                            if let Param::Integer(value) = param { Some(*value) } else { None },
                        )
                    }),
                    Carrier::Double => array.as_nullable_slice().map(|mut array| {
                        array
                            .set_cell(row, if let Param::Double(value) = param { Some(*value) } else { None })
                    }),
                    Carrier::Bytes => array.as_binary().map(|mut array| {
                        array.set_cell(
                            row,
                            if let Param::Bytes(bytes) = param { Some(&bytes[..]) } else { None },
                        )
                    }),
                    Carrier::Text if traits.is_wide => array.as_wide_text().map(|mut array| {
                        wide.clear();
                        wide.extend(text.iter().flat_map(|text| text.encode_utf16()));
                        array.set_cell(row, text.map(|_| &wide[..]));
                    }),
                    Carrier::Text => {
                        array.as_text().map(|mut array| array.set_cell(row, text.map(|text| text.as_bytes())))
                    }
                };
            }
        }
        arrays.execute().map(drop)
    }

    fn write(&self, driver: &Driver, rows: &Rows) -> Result<()> {
        let (vendor, places) = (driver.facts.vendor, rows.places.values());
        let readers: Vec<_> = rows
            .columns
            .iter()
            .zip(&self.columns)
            .map(|(array, column)| (ColumnReader::new(array, column.kind), column))
            .collect();
        let row = |row: usize| {
            let params = readers.iter().map(|(reader, column)| {
                vendor
                    .param(reader.get(row), column)
                    .map_err(|error| error.at(places[row]).in_column(&column.name))
            });
            params.collect()
        };
        let params: Vec<Vec<Param>> = (0..places.len()).map(row).collect::<Result<_>>()?;
        let sql = format!("insert into {} values (?{})", self.sql, ", ?".repeat(self.columns.len() - 1));
        let mut statement = driver.check(driver.connection.prepare(&sql))?;
        let mut insert = |rows: &[Vec<Param>]| {
            let (count, layout) = self.lay_out(rows);
            driver
                .check(self.insert(&mut statement, &rows[..count], &layout, &vendor.traits()))
                .map(|()| count)
        };
        let mut first = 0;
        driver.begin()?;
        while first < params.len() {
            match insert(&params[first..]) {
                Ok(count) => first += count,
                Err(error) => {
                    driver.end(false).map_err(|_| error.clone())?;
                    // A driver does not say which row of an array it was.
                    driver.begin()?;
                    let mut singly = (first..params.len()).filter(|_| error.kind == ErrorKind::BadRow);
                    let found =
                        singly.find_map(|row| Some(insert(&params[row..=row]).err()?.at(places[row])));
                    return driver.end(false).and(Err(found.unwrap_or(error)));
                }
            }
        }
        if self.is_shared { Ok(()) } else { driver.end(true) }
    }
}

#[async_trait]
impl Writer for Inserter {
    async fn write(&mut self, batch: Batch) -> Result<()> {
        let (rows, table) = (batch.into_rows()?, self.table.clone());
        self.sent += rows.places.len() as u64;
        self.link.with(move |driver| table.write(driver, &rows)).await
    }

    fn wanted_rows(&self) -> Option<usize> {
        Some(self.table.most_rows.max(1024))
    }

    /// The database is asked, since some drivers call it a success if most of an array has arrived.
    async fn finish(self: Box<Self>) -> Result<u64> {
        if self.table.is_shared {
            return Ok(self.sent);
        }
        let sql = format!("select count(*) from {}", self.table.sql);
        let (_, _, rows) = self.link.with(move |driver| driver.run(&sql, &[], 1)).await?;
        rows.concat()
            .pop()
            .flatten()
            .and_then(|count| count.parse().ok())
            .ok_or_else(|| Error::internal("staging has no count"))
    }
}
