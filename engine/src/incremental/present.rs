//! The source's clock, as the watermark's column would show it.

use serde::{Deserialize, Serialize};
use tideload_common::position::Position;

use crate::column::Kind;
use crate::source::Shape;
use crate::value::time::{DAY, HOUR, SECOND};

/// The widest that a wall clock is from UTC.
const FURTHEST_WEST: i64 = 12 * HOUR;
const FURTHEST_EAST: i64 = 14 * HOUR;
const YEAR_10000: i64 = 253_402_300_800 * SECOND + DAY;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Present {
    clock: i64,
    has_zone: bool,
    /// The column's numbers may count from 1970. If they do not, it only costs reading more.
    counts_time: bool,
}

impl Present {
    pub fn new(clock: i64, shape: &Shape, column: usize) -> Self {
        let (name, kind) = (shape.columns[column].name.to_lowercase(), shape.columns[column].kind);
        let has_word = name.split('_').any(|word| ["at", "on", "ts"].contains(&word));
        let has_part = ["time", "date", "stamp", "epoch", "modified", "created", "changed"]
            .iter()
            .any(|part| name.contains(part));
        Self { clock, has_zone: matches!(kind, Kind::Instant(_)), counts_time: has_word || has_part }
    }

    /// Times above this are in the future, whatever zone they were written in.
    pub fn latest(self) -> i64 {
        self.clock + FURTHEST_EAST
    }

    /// The microseconds in one of a number's units, if it is a time.
    fn unit(self, number: i64) -> Option<i64> {
        // 20260131 and 20260131080000 are times too, but spelt out, and far from any count's present.
        let is_spelt = (19_000_000_000_000..21_000_000_000_000).contains(&number)
            || (190_000_000_000..210_000_000_000).contains(&number);
        [SECOND, 1000, 1]
            .into_iter()
            .find(|unit| number <= YEAR_10000 / unit)
            .filter(|_| self.counts_time && !is_spelt)
    }

    pub fn is_before(self, position: Position) -> bool {
        match position {
            Position::Time(time) => time > self.latest(),
            Position::Number(number) => {
                number == i64::MAX || self.unit(number).is_some_and(|unit| number > self.latest() / unit)
            }
        }
    }

    /// `position`, or if that is lower the lowest stamp that the source could have given `ago`. A
    /// stamp may be cut to the second. One with no zone may come from any wall clock, or be just the date on it.
    pub fn capped(self, position: Position, ago: i64) -> Position {
        let then = self.clock.saturating_sub(ago).div_euclid(SECOND).saturating_mul(SECOND);
        let anywhere = (self.clock - FURTHEST_WEST).div_euclid(DAY) * DAY;
        match position {
            Position::Number(number) => {
                Position::Number(self.unit(number).map_or(number, |unit| number.min(self.clock / unit)))
            }
            Position::Time(time) if self.has_zone => Position::Time(time.min(then)),
            Position::Time(time) => Position::Time(time.min(then).min(anywhere)),
        }
    }
}
