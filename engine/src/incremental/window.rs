//! Passes the rows that are in the window, whatever the source let through, and notes what it saw.

use std::fmt::Write;
use std::sync::Arc;

use arrow_array::ArrayRef;
use arrow_array::builder::{BinaryBuilder, BooleanBuilder, Int64Builder};
use serde::{Deserialize, Serialize};
use tideload_common::position::Position;
use xxhash_rust::xxh3::xxh3_128;

use super::present::Present;
use crate::batch::{Bad, ColumnReader, Rows};
use crate::column::{Column, Kind};
use crate::error::{Error, Result};
use crate::plan;
use crate::value::{Value, number, time};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Window {
    pub(super) column: usize,
    pub(super) name: String,
    pub(super) kinds: Vec<Kind>,
    pub(super) bound: Option<Position>,
    pub(super) present: Present,
    pub(super) stages_position: bool,
    /// Rows below the bound pass too.
    pub(super) keeps_all: bool,
    /// The sets of columns to stage a hash of.
    pub(super) hashes: Vec<Vec<usize>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Seen {
    pub(super) highest: Option<(Position, String)>,
    pub(super) nulls: u64,
    pub(super) future: u64,
}

impl Seen {
    pub fn merge(&mut self, other: Self) {
        self.highest = self.highest.take().max(other.highest);
        self.nulls += other.nulls;
        self.future += other.future;
    }
}

impl Window {
    pub fn keeping_all(self, keeps_all: bool) -> Self {
        Self { keeps_all, ..self }
    }

    /// The columns that it adds.
    pub(super) fn extras(&self) -> Vec<Column> {
        let hashes = [plan::HASH, plan::EARLIER_HASH]
            .into_iter()
            .take(self.hashes.len())
            .map(|name| Column::new(name, Kind::Bytes));
        self.stages_position
            .then(|| Column::new(plan::POSITION, Kind::INTEGER))
            .into_iter()
            .chain(hashes)
            .collect()
    }

    /// Drops the rows below the bound, and adds the plan's extra columns to the rest.
    pub fn pass(&self, mut rows: Rows, seen: &mut Seen) -> Result<Rows> {
        let count = rows.places.len();
        let values = ColumnReader::new(&rows.columns[self.column], self.kinds[self.column]);
        let (mut positions, mut keep) =
            (Int64Builder::with_capacity(count), BooleanBuilder::with_capacity(count));
        let mut line = self.bound.or(seen.highest.as_ref().map(|(position, _)| *position));
        let mut highest = None;
        for row in 0..count {
            let value = values.get(row);
            let position =
                position(value).filter(|position| line.get_or_insert(*position).comparable(*position));
            match position {
                None if value == Value::Null => seen.nulls += 1,
                None => rows.bad.push(Bad {
                    row,
                    column: Some(self.column),
                    error: unordered(value, line).in_column(&self.name),
                }),
                Some(position) if self.present.is_before(position) => seen.future += 1,
                Some(position) => highest = highest.max(Some((position, row))),
            }
            positions.append_option(position.map(Position::value));
            keep.append_value(self.keeps_all || position.is_none() || position >= self.bound);
        }
        let highest = highest.filter(|(position, _)| Some(*position) >= self.bound);
        seen.highest =
            seen.highest.take().max(highest.map(|(position, row)| (position, values.get(row).to_string())));
        if self.stages_position {
            rows.columns.push(Arc::new(positions.finish()));
        }
        let mut rows = rows.filter(&keep.finish())?;
        for columns in &self.hashes {
            rows.columns.push(self.hash(&rows, columns));
        }
        Ok(rows)
    }

    /// Hashes values by their text, with numbers and midnights in their shortest form, so that a
    /// wider column type leaves the hash as it was. Ledgers store this: it must never change.
    fn hash(&self, rows: &Rows, columns: &[usize]) -> ArrayRef {
        let readers: Vec<_> = columns
            .iter()
            .map(|&column| ColumnReader::new(&rows.columns[column], self.kinds[column]))
            .collect();
        let count = rows.places.len();
        let mut hashes = BinaryBuilder::with_capacity(count, count * 16);
        let mut text = String::new();
        for row in 0..count {
            text.clear();
            for reader in &readers {
                let start = text.len();
                let _ = match reader.get(row) {
                    Value::Null => {
                        text.push_str(":null;");
                        continue;
                    }
                    Value::Date(days) => write!(text, "{}", time::midnight(days)),
                    Value::Timestamp(micros) | Value::Instant(micros) => write!(text, "{micros}"),
                    Value::Decimal(digits) => text.write_str(number::shortest(digits)),
                    Value::Real(value) => write!(text, "{value}"),
                    Value::Double(value) => write!(text, "{value}"),
                    value => write!(text, "{value}"),
                };
                let length = text.len() - start;
                let _ = write!(text, ":{length};");
            }
            hashes.append_value(xxh3_128(text.as_bytes()).to_be_bytes());
        }
        Arc::new(hashes.finish())
    }
}

/// `None` for NULL, and for a value with no order.
pub fn position(value: Value<'_>) -> Option<Position> {
    let of_number = |text: &str| match text {
        "NaN" | "Infinity" => Some(Position::Number(i64::MAX)),
        "-Infinity" => Some(Position::Number(i64::MIN)),
        _ => Position::number(text),
    };
    match value {
        Value::Integer(number) => Some(Position::Number(number)),
        Value::Date(days) => Some(Position::Time(time::midnight(days))),
        Value::Timestamp(micros) | Value::Instant(micros) => Some(Position::Time(micros)),
        Value::Decimal(text) => of_number(text),
        Value::Real(_) | Value::Double(_) => position(Value::Text(&value.to_string())),
        Value::Text(text) => {
            let moment = time::parse_moment(text.trim()).map(|moment| Position::Time(moment.utc()));
            moment
                .or_else(|| of_number(&number::canonical(text.trim())?))
                .or_else(|| Position::parse(text).ok())
        }
        Value::Null | Value::Boolean(_) | Value::Bytes(_) | Value::Time(_) => None,
    }
}

fn unordered(value: Value<'_>, line: Option<Position>) -> Error {
    let expected = match line {
        Some(Position::Number(_)) => "a number, like the watermark",
        Some(Position::Time(_)) => "an ISO 8601 time, like the watermark",
        None => "a number or an ISO 8601 time, as a watermark must be",
    };
    Error::bad_row(format!("{} is not {expected}", value.shown()))
}
