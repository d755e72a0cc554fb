//! A watermark as a point on a line, so that values of any type and time zone compare alike.

use std::fmt;

use chrono::{DateTime, NaiveDate, NaiveDateTime, NaiveTime};
use serde::{Deserialize, Serialize};

/// Microseconds since 1970 (a time with no zone counts as UTC), or a number rounded down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Position {
    Number(i64),
    Time(i64),
}

impl Position {
    /// Reads what a user typed: a number, a date, or a date and time as in ISO 8601.
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim();
        Self::number(text).or_else(|| Self::time(text)).ok_or_else(|| {
            format!("{text:?} is neither a number nor a time such as 2026-01-31 or 2026-01-31T08:00:00Z")
        })
    }

    /// Reads a decimal number.
    pub fn number(text: &str) -> Option<Self> {
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        let below = whole.starts_with('-') && fraction.bytes().any(|digit| digit != b'0');
        let whole: i128 = whole.parse().ok()?;
        let floor = whole.saturating_sub(below.into()).clamp(i64::MIN.into(), i64::MAX.into());
        fraction.bytes().all(|digit| digit.is_ascii_digit()).then_some(Self::Number(floor as i64))
    }

    fn time(text: &str) -> Option<Self> {
        let text = text.replacen('T', " ", 1);
        let time = DateTime::parse_from_str(&text, "%F %T%.f%#z")
            .map(|time| time.naive_utc())
            .or_else(|_| NaiveDateTime::parse_from_str(&text, "%F %T%.f"))
            .or_else(|_| NaiveDateTime::parse_from_str(&text, "%F %R"))
            .or_else(|_| NaiveDate::parse_from_str(&text, "%F").map(|day| day.and_time(NaiveTime::MIN)));
        Some(Self::Time(time.ok()?.and_utc().timestamp_micros()))
    }

    pub fn value(self) -> i64 {
        let (Self::Number(value) | Self::Time(value)) = self;
        value
    }

    /// Another point on the same line.
    pub fn with(self, value: i64) -> Self {
        match self {
            Self::Number(_) => Self::Number(value),
            Self::Time(_) => Self::Time(value),
        }
    }

    /// Whether both are times, or both numbers.
    pub fn comparable(self, other: Self) -> bool {
        self.with(0) == other.with(0)
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Number(number) => write!(f, "{number}"),
            Self::Time(micros) => match DateTime::from_timestamp_micros(micros) {
                Some(time) => write!(f, "{}", time.naive_utc()),
                None if micros < 0 => f.write_str("-infinity"),
                None => f.write_str("infinity"),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_instant_has_one_position_however_it_is_written() {
        let noon = Position::Time(1_767_268_800_000_000);
        for text in [
            "2026-01-01 12:00",
            "2026-01-01T12:00:00Z",
            "2026-01-01 21:00:00+09",
            "2026-01-01T07:00:00.000-05:00",
        ] {
            assert_eq!(Position::parse(text), Ok(noon), "{text}");
        }
    }

    #[test]
    fn numbers_round_down() {
        assert_eq!(Position::parse("12.9"), Ok(Position::Number(12)));
        assert_eq!(Position::parse("-0.5"), Ok(Position::Number(-1)));
        assert!(Position::parse("31/01/2026").is_err());
    }
}
