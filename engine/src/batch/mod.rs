//! Rows on their way from a source to a destination.

mod builder;
mod reader;

use std::sync::Arc;

use arrow_array::{ArrayRef, BooleanArray, Int64Array};
pub use builder::{BatchBuilder, ColumnBuilder};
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
}

impl Rows {
    pub fn filter(self, keep: &BooleanArray) -> Result<Self> {
        if !keep.has_false() {
            return Ok(self);
        }
        let columns = self.columns.iter().map(|column| arrow_select::filter::filter(column, keep));
        let places =
            self.places.values().iter().zip(keep.values()).filter(|(_, keep)| *keep).map(|(place, _)| *place);
        Ok(Self { columns: columns.collect::<Result<_, _>>()?, places: Int64Array::from_iter_values(places) })
    }

    /// Adds the places as the last column.
    pub fn with_places(mut self) -> Self {
        self.columns.push(Arc::new(self.places.clone()));
        self
    }
}
