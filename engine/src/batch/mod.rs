//! Rows on their way from a source to a destination.

mod arrow;
mod builder;
mod reader;

use std::sync::Arc;

pub use arrow::{column_of, from_arrow, to_decimals};
use arrow_array::{ArrayRef, BooleanArray, Int64Array};
use arrow_select::concat::concat;
pub use builder::{BatchBuilder, ColumnBuilder, convert};
use bytes::Bytes;
pub use reader::ColumnReader;

use crate::error::{Error, Result};

/// About how many bytes of rows a batch holds. Small enough to stay in a core's cache.
pub const BATCH_BYTES: usize = 256 << 10;

/// The largest row that a source hands on.
const MAX_ROW_BYTES: usize = 256 << 20;

#[inline]
pub fn check_row_size(bytes: usize) -> Result<()> {
    match bytes {
        ..=MAX_ROW_BYTES => Ok(()),
        _ => Err(Error::bad_row(format!("this row is larger than the limit of {} MiB", MAX_ROW_BYTES >> 20))),
    }
}

/// A row's place is its part (a file, or a range of a table) and its number within the part.
/// Places order the rows as the source does.
pub fn place(part: usize, number: u64) -> i64 {
    (part as i64) << 40 | number as i64
}

pub fn split_place(place: i64) -> (usize, u64) {
    ((place >> 40) as usize, (place & ((1 << 40) - 1)) as u64)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Encoding {
    #[default]
    Arrow,
    /// Rows of PostgreSQL's binary COPY, never decoded.
    Postgres,
}

pub enum Batch {
    Arrow(Rows),
    /// If the read asked for places, each row ends with its own.
    Postgres {
        data: Bytes,
        rows: usize,
    },
}

impl Batch {
    /// For a writer that takes no other encoding.
    pub fn into_rows(self) -> Result<Rows> {
        match self {
            Self::Arrow(rows) => Ok(rows),
            Self::Postgres { .. } => {
                Err(Error::internal("undecoded rows reached a writer that takes only Arrow"))
            }
        }
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Arrow(rows) => rows.places.len(),
            Self::Postgres { rows, .. } => *rows,
        }
    }
}

/// Arrow arrays of one length, in the order of the columns that were asked for.
#[derive(Clone)]
pub struct Rows {
    pub columns: Vec<ArrayRef>,
    pub places: Int64Array,
    /// A row's first entry is its reason.
    pub bad: Vec<Bad>,
    /// How many rows a `where` has taken out.
    pub filtered: u64,
}

/// A value that could not be had, and in whose place there is a NULL.
#[derive(Clone)]
pub struct Bad {
    pub row: usize,
    /// `None` for all of the row.
    pub column: Option<usize>,
    pub error: Error,
}

/// Rows by their index, each with what is wrong with it.
pub type Faults = Vec<(usize, Error)>;

impl Rows {
    pub fn new(columns: Vec<ArrayRef>, places: Int64Array) -> Self {
        Self { columns, places, bad: Vec::new(), filtered: 0 }
    }

    /// Adds a column, of which `name` says what it is made from.
    pub fn push(&mut self, (array, faults): (ArrayRef, Faults), name: &str) {
        let column = Some(self.columns.len());
        self.bad.extend(faults.into_iter().map(|(row, error)| Bad {
            row,
            column,
            error: error.in_column(name),
        }));
        self.columns.push(array);
    }

    /// Fails if a row is bad.
    pub fn sound(self) -> Result<Self> {
        match self.bad.iter().min_by_key(|bad| bad.row) {
            Some(bad) => Err(bad.error.clone().at(self.places.value(bad.row))),
            None => Ok(self),
        }
    }

    pub fn filter(mut self, keep: &BooleanArray) -> Result<Self> {
        if !keep.has_false() {
            return Ok(self);
        }
        let kept: Vec<usize> = keep.values().set_indices().collect();
        self.bad.retain_mut(|bad| kept.binary_search(&bad.row).map(|row| bad.row = row).is_ok());
        let predicate = arrow_select::filter::FilterBuilder::new(keep).optimize().build();
        let columns = self.columns.iter().map(|column| predicate.filter(column)).collect::<Result<_, _>>()?;
        Ok(Self { columns, places: kept.iter().map(|&row| self.places.value(row)).collect(), ..self })
    }

    /// About how many bytes they have.
    pub fn size(&self) -> usize {
        self.columns.iter().filter_map(|column| column.to_data().get_slice_memory_size().ok()).sum()
    }

    pub fn concat(mut all: Vec<Self>) -> Result<Option<Self>> {
        if all.len() < 2 {
            return Ok(all.pop());
        }
        let column = |index: usize| concat(&Vec::from_iter(all.iter().map(|rows| &*rows.columns[index])));
        let places =
            Int64Array::from_iter_values(all.iter().flat_map(|rows| rows.places.values().iter().copied()));
        let mut whole = Self::new((0..all[0].columns.len()).map(column).collect::<Result<_, _>>()?, places);
        let mut before = 0;
        for rows in all {
            whole.bad.extend(rows.bad.into_iter().map(|bad| Bad { row: before + bad.row, ..bad }));
            (before, whole.filtered) = (before + rows.places.len(), whole.filtered + rows.filtered);
        }
        Ok(Some(whole))
    }

    /// Keeps the first `count`, and gives the others.
    pub fn split_off(&mut self, count: usize) -> Self {
        let later =
            self.bad.extract_if(.., |bad| bad.row >= count).map(|bad| Bad { row: bad.row - count, ..bad });
        let rest = Self { bad: later.collect(), ..self.slice(count, self.places.len() - count) };
        Self { columns: self.columns, places: self.places, .. } = self.slice(0, count);
        rest
    }

    /// Without what is noted of them.
    pub fn slice(&self, first: usize, count: usize) -> Self {
        Self::new(
            self.columns.iter().map(|column| column.slice(first, count)).collect(),
            self.places.slice(first, count),
        )
    }

    /// Adds the places as the last column.
    pub fn with_places(mut self) -> Self {
        self.columns.push(Arc::new(self.places.clone()));
        self
    }
}
