//! Dates and times in ISO 8601, read and written to the microsecond.

use std::fmt;

use chrono::{Datelike, NaiveDate};

pub const SECOND: i64 = 1_000_000;
pub const HOUR: i64 = 3600 * SECOND;
pub const DAY: i64 = 24 * HOUR;

/// A date with perhaps a time and a zone, as it was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Moment {
    /// Microseconds since 1970 on the wall clock.
    pub wall: i64,
    pub has_time: bool,
    /// Microseconds east of UTC.
    pub offset: Option<i64>,
}

impl Moment {
    /// The instant, taking a time with no zone as UTC.
    pub fn utc(self) -> i64 {
        self.wall - self.offset.unwrap_or(0)
    }

    /// The day, if the moment is nothing more than one.
    pub fn day(self) -> Option<i32> {
        match self.wall {
            i64::MAX => Some(i32::MAX),
            i64::MIN => Some(i32::MIN),
            wall => (wall % DAY == 0 && self.offset.unwrap_or(0) == 0).then_some((wall / DAY) as i32),
        }
    }
}

#[inline]
fn digits(text: &[u8]) -> Option<u32> {
    text.iter()
        .try_fold(0, |value, digit| digit.is_ascii_digit().then(|| value * 10 + u32::from(digit - b'0')))
}

#[inline]
pub fn days(year: u32, month: u32, day: u32) -> Option<i32> {
    Some(NaiveDate::from_ymd_opt(year as i32, month, day).filter(|_| year > 0)?.to_epoch_days())
}

/// Reads exactly `2026-01-31`.
#[inline]
pub fn parse_date(text: &[u8]) -> Option<i32> {
    let [y1, y2, y3, y4, b'-', m1, m2, b'-', d1, d2] = *text else { return None };
    days(digits(&[y1, y2, y3, y4])?, digits(&[m1, m2])?, digits(&[d1, d2])?)
}

/// Reads `8:30` or `08:30:15.25`, and gives the rest too. Fails on a digit below the microsecond.
#[inline]
pub fn parse_clock(text: &[u8]) -> Option<(i64, &[u8])> {
    let (hour, minute, rest) = match text {
        [h, b':', m1, m2, rest @ ..] => (digits(&[*h])?, digits(&[*m1, *m2])?, rest),
        [h1, h2, b':', m1, m2, rest @ ..] => (digits(&[*h1, *h2])?, digits(&[*m1, *m2])?, rest),
        _ => return None,
    };
    let (second, micros, rest) = match rest {
        [b':', s1, s2, b'.' | b',', rest @ ..] => {
            let (fraction, rest) =
                rest.split_at(rest.iter().take_while(|digit| digit.is_ascii_digit()).count());
            let (kept, finer) = fraction.split_at(fraction.len().min(6));
            if kept.is_empty() || finer.iter().any(|&digit| digit != b'0') {
                return None;
            }
            (digits(&[*s1, *s2])?, digits(kept)? * 10u32.pow(6 - kept.len() as u32), rest)
        }
        [b':', s1, s2, rest @ ..] => (digits(&[*s1, *s2])?, 0, rest),
        _ => (0, 0, rest),
    };
    let time = i64::from((hour * 60 + minute) * 60 + second) * SECOND + i64::from(micros);
    (minute < 60 && second < 60 && time <= DAY).then_some((time, rest))
}

pub fn parse_time(text: &str) -> Option<i64> {
    parse_clock(text.as_bytes()).filter(|(_, rest)| rest.is_empty()).map(|(time, _)| time)
}

/// Reads nothing, `Z`, `UTC`, `+02`, `+0200` or `+02:00`.
#[inline]
pub fn parse_offset(text: &[u8]) -> Option<Option<i64>> {
    let (sign, hours, minutes) = match text.trim_ascii_start() {
        [] => return Some(None),
        b"Z" | b"z" | b"UTC" | b"GMT" => return Some(Some(0)),
        [sign, h1, h2] => (sign, digits(&[*h1, *h2])?, 0),
        [sign, h1, h2, m1, m2] | [sign, h1, h2, b':', m1, m2] => {
            (sign, digits(&[*h1, *h2])?, digits(&[*m1, *m2])?)
        }
        _ => return None,
    };
    let east = i64::from(hours * 60 + minutes) * 60 * SECOND;
    (b"+-".contains(sign) && hours < 16 && minutes < 60).then_some(Some(if *sign == b'-' {
        -east
    } else {
        east
    }))
}

#[inline]
pub fn parse_moment(text: &str) -> Option<Moment> {
    let Some((date, rest)) = text.as_bytes().split_at_checked(10) else {
        let wall =
            [("infinity", i64::MAX), ("-infinity", i64::MIN)].into_iter().find(|(name, _)| text == *name)?.1;
        return Some(Moment { wall, has_time: false, offset: None });
    };
    let wall = midnight(parse_date(date)?);
    match rest {
        [] => Some(Moment { wall, has_time: false, offset: None }),
        [b' ' | b'T' | b't', rest @ ..] => {
            let (time, rest) = parse_clock(rest)?;
            Some(Moment { wall: wall + time, has_time: true, offset: parse_offset(rest)? })
        }
        _ => None,
    }
}

/// The start of a day. The infinities stay infinite.
pub fn midnight(days: i32) -> i64 {
    i64::from(days).saturating_mul(DAY)
}

/// Whether a time needs no more than `digits` after the second.
#[inline]
pub fn keeps(micros: i64, digits: u8) -> bool {
    digits >= 6 || micros == i64::MAX || micros == i64::MIN || micros % 10i64.pow(6 - u32::from(digits)) == 0
}

pub fn write_date(f: &mut fmt::Formatter<'_>, days: i32) -> fmt::Result {
    // The calendar repeats every 400 years, which carries it past the years that chrono has.
    const CYCLE: i32 = 146_097;
    match days {
        i32::MAX => f.write_str("infinity"),
        i32::MIN => f.write_str("-infinity"),
        _ => {
            let date = NaiveDate::from_epoch_days(days.rem_euclid(CYCLE)).ok_or(fmt::Error)?;
            let year = date.year() + 400 * days.div_euclid(CYCLE);
            let sign = if year < 0 { "-" } else { "" };
            write!(f, "{sign}{:04}-{:02}-{:02}", year.abs(), date.month(), date.day())
        }
    }
}

pub fn write_time(f: &mut fmt::Formatter<'_>, micros: i64) -> fmt::Result {
    let seconds = micros / SECOND;
    write!(f, "{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)?;
    match micros % SECOND {
        0 => Ok(()),
        fraction if fraction % 1000 == 0 => write!(f, ".{:03}", fraction / 1000),
        fraction => write!(f, ".{fraction:06}"),
    }
}

pub fn write_moment(f: &mut fmt::Formatter<'_>, micros: i64, zone: &str) -> fmt::Result {
    match micros {
        i64::MAX => write_date(f, i32::MAX),
        i64::MIN => write_date(f, i32::MIN),
        _ => {
            write_date(f, micros.div_euclid(DAY) as i32)?;
            f.write_str(" ")?;
            write_time(f, micros.rem_euclid(DAY))?;
            f.write_str(zone)
        }
    }
}
