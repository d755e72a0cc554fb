//! Decides each column's type and spelling from a count of what its values could be.

use serde::{Deserialize, Serialize};
use tideload_common::definition;

use super::parse::Style;
use super::spelling::{self, Spellings, TRAITS, Trait};
use crate::column::{Kind, MICROSECONDS};
use crate::error::{Error, Result};
use crate::value::Value;

const MIXED: &str =
    "these files differ in their delimiter; load them apart, or set `from.decimal` or `from.date_format`";

/// How many of a column's values have each trait.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    values: u64,
    /// The most digits after the decimal mark.
    pub scale: u8,
    counts: [u64; TRAITS],
    /// The first number with a mark, the first date whose reading is open, and the first number that
    /// reads both ways, each with its place.
    doubts: [Option<(i64, String)>; 3],
    /// The values with no digit, the first of them, and whether another differs from it.
    words: (u64, Option<String>, bool),
}

/// How to get a column's plain text.
#[derive(Clone, Debug, PartialEq)]
pub enum Reading {
    Plain,
    /// The rows counted had no value here, so any value is news.
    Empty,
    /// Whole numbers: nothing has said yet what a point or a comma would mean.
    Whole,
    Number {
        decimal: char,
        thousands: Option<char>,
    },
    /// With no order, only dates that read the same both ways.
    Date {
        day_first: Option<bool>,
    },
    Format(String),
}

impl Reading {
    /// Whether a value in the plain spelling means what it says.
    pub fn takes_plain(&self, kind: Kind) -> bool {
        match self {
            Self::Plain | Self::Date { .. } => true,
            Self::Number { decimal, .. } => *decimal == '.' || matches!(kind, Kind::Integer(_)),
            Self::Whole => matches!(kind, Kind::Integer(_)),
            Self::Empty | Self::Format(_) => false,
        }
    }

    /// The plain spelling of trimmed `text`, if it is written this way.
    pub fn plain(&self, text: &str) -> Option<String> {
        match self {
            Self::Plain => Some(text.to_owned()),
            Self::Empty => None,
            Self::Whole => (!text.contains(['.', ','])).then(|| text.to_owned()),
            Self::Number { decimal, thousands } => spelling::plain_number(text, *decimal, *thousands),
            Self::Date { day_first: Some(day_first) } => spelling::plain_date(text, *day_first),
            Self::Date { day_first: None } => spelling::plain_date(text, true)
                .filter(|date| spelling::plain_date(text, false).as_ref() == Some(date)),
            Self::Format(format) => spelling::formatted(text, format)
                .or_else(|| crate::value::time::parse_moment(text).map(|_| text.to_owned())),
        }
    }
}

impl Tally {
    /// `text` is trimmed and not empty.
    pub fn add(
        &mut self,
        text: &str,
        (style, is_quoted): (Style, bool),
        place: i64,
        from: &definition::Source,
    ) {
        let mut spellings = Spellings::of(text, from.date_format.as_deref());
        if from.date_format.is_some()
            && !spellings.has(Trait::Formatted)
            && crate::value::time::parse_moment(text).is_some()
        {
            spellings = Spellings::of(text, None);
        }
        let is_typed = style != Style::Delimited && !is_quoted;
        if is_typed {
            spellings = Spellings::of_typed(text);
        } else if style == Style::Json {
            spellings = spellings.only_times();
        }
        for (mark, decimals) in [('.', Trait::PointDecimals), (',', Trait::CommaDecimals)] {
            let has_exponent = spellings.has(Trait::Point) && text.contains(['e', 'E']);
            if spellings.has(decimals)
                || (mark == '.' && (has_exponent || is_typed && spellings.has(Trait::Point)))
            {
                let plain = has_exponent.then(|| crate::value::number::canonical(text)).flatten();
                let digits =
                    plain.as_deref().unwrap_or(text).rsplit_once(mark).map_or(0, |(_, digits)| digits.len());
                self.scale = self.scale.max(digits.min(38) as u8);
            }
        }
        self.values += 1;
        if !text.bytes().any(|byte| byte.is_ascii_digit()) {
            self.words.0 += 1;
            self.words.2 |= self.words.1.get_or_insert_with(|| text.to_owned()) != text;
        }
        for (bit, count) in self.counts.iter_mut().enumerate() {
            *count += u64::from(spellings.0 >> bit & 1);
        }
        let has_marks = spellings.has(Trait::PointDecimals) || spellings.has(Trait::CommaDecimals);
        for (doubt, is_open) in self.doubts.iter_mut().zip([
            has_marks,
            spellings.has(Trait::OrderMatters) || spellings.has(Trait::ShortYear),
            has_marks && spellings.has(Trait::Point) && spellings.has(Trait::Comma),
        ]) {
            if is_open && doubt.is_none() {
                *doubt = Some((place, text.to_owned()));
            }
        }
    }

    /// As in `Column`.
    pub fn nearly(&self) -> Option<Kind> {
        let (words, _, are_various) = self.words;
        let others = self.values - words;
        let all = |traits: [Trait; 2]| {
            words > 0
                && others > 0
                && (others >= words || !are_various)
                && traits.into_iter().any(|one| self.count(one) == others)
        };
        let date = if self.count(Trait::HasTime) > 0 { Kind::Timestamp(MICROSECONDS) } else { Kind::Date };
        all([Trait::Point, Trait::Comma]).then_some(Kind::DECIMAL).or(all([
            Trait::DayFirst,
            Trait::MonthFirst,
        ])
        .then_some(date))
    }

    fn count(&self, one: Trait) -> u64 {
        self.counts[one as usize]
    }

    fn all(&self, one: Trait) -> bool {
        self.values > 0 && self.count(one) == self.values
    }

    /// `Some(true)` if every value has `one` and some lack `other`, and the other way round.
    fn proves(&self, one: Trait, other: Trait) -> Option<bool> {
        (self.all(one) != self.all(other)).then(|| self.all(one))
    }

    fn proves_point(&self) -> Option<bool> {
        let decimals = |point| self.count(if point { Trait::PointDecimals } else { Trait::CommaDecimals });
        self.proves(Trait::Point, Trait::Comma).filter(|&point| decimals(point) > 0)
    }

    fn doubt(&self, which: usize, problem: &str, help: &str) -> Error {
        let (place, text) = self.doubts[which].clone().unwrap_or_default();
        Error::bad_row(format!("{} {problem}", Value::Text(&text).shown())).at(place).help(help).misfit()
    }
}

/// What holds for all columns: the user's options, or else what the columns that decide agree on.
pub struct Conventions<'a> {
    from: &'a definition::Source,
    point: Option<bool>,
    day_first: Option<bool>,
    /// The delimiter is `;`, as where the comma is the decimal mark.
    semicolons: bool,
    /// Some files have it and some do not, so that one is no evidence for another.
    is_mixed: bool,
    /// The tallies count every row.
    is_complete: bool,
}

impl<'a> Conventions<'a> {
    pub fn new(
        tallies: &[Tally],
        from: &'a definition::Source,
        delimiters: &[u8],
        is_complete: bool,
    ) -> Self {
        let semicolons = delimiters.contains(&b';');
        let agreed = |proof: &dyn Fn(&Tally) -> Option<bool>| {
            let mut proofs = tallies.iter().filter_map(proof);
            proofs.next().filter(|first| proofs.all(|other| other == *first))
        };
        let point = agreed(&Tally::proves_point);
        Self {
            from,
            point,
            day_first: agreed(&|tally| tally.proves(Trait::DayFirst, Trait::MonthFirst)),
            semicolons,
            is_mixed: semicolons && delimiters.iter().any(|&delimiter| delimiter != b';'),
            is_complete,
        }
    }

    fn stated_point(&self) -> Option<bool> {
        let by_thousands = self.from.thousands.filter(|mark| ".,".contains(*mark)).map(|mark| mark == ',');
        self.from.decimal.map(|mark| mark == '.').or(by_thousands)
    }

    /// The kind that holds every value counted.
    pub fn kind(&self, tally: &Tally) -> Kind {
        let is_number = |point: bool| {
            let (spelling, decimals) = if point {
                (Trait::Point, Trait::PointDecimals)
            } else {
                (Trait::Comma, Trait::CommaDecimals)
            };
            // Groups of three with no decimals anywhere may as well be addresses or phone numbers.
            let is_sure = tally.count(decimals) > 0
                || (point && tally.count(Trait::PointGroups) == 0)
                || self.from.thousands.is_some();
            let is_usual = self.stated_point().or(self.point) == Some(point) || tally.doubts[0].is_some();
            tally.all(spelling) && self.stated_point() != Some(!point) && (is_sure || is_usual)
        };
        let is_date = [Trait::Formatted, Trait::DayFirst, Trait::MonthFirst, Trait::ShortYear]
            .into_iter()
            .any(|one| tally.all(one));
        match () {
            _ if is_date && tally.all(Trait::HasZone) => Kind::Instant(MICROSECONDS),
            _ if is_date && tally.count(Trait::HasZone) > 0 => Kind::TEXT,
            _ if is_date && tally.count(Trait::HasTime) > 0 => Kind::Timestamp(MICROSECONDS),
            _ if is_date => Kind::Date,
            _ if tally.all(Trait::Nested) => Kind::Other,
            _ if tally.all(Trait::Boolean) => Kind::Boolean,
            _ if tally.all(Trait::Integer) => Kind::INTEGER,
            _ if is_number(true) || is_number(false) => Kind::DECIMAL,
            _ if tally.all(Trait::Time) => Kind::Time(MICROSECONDS),
            _ => Kind::TEXT,
        }
    }

    /// How to read the column as `wanted`: the way that fits most values, so that the others are
    /// the bad ones. `guessed` says that `wanted` came from `kind`.
    pub fn reading(&self, tally: &Tally, wanted: Kind, guessed: bool) -> Result<Reading> {
        match wanted {
            _ if guessed && tally.values == 0 && !self.is_complete => Ok(Reading::Empty),
            _ if wanted.is_number() => self.number_reading(tally),
            _ if wanted.has_date() => self.date_reading(tally),
            _ => Ok(Reading::Plain),
        }
    }

    fn number_reading(&self, tally: &Tally) -> Result<Reading> {
        let (points, commas) = (tally.count(Trait::Point), tally.count(Trait::Comma));
        let is_open = tally.doubts[2].is_some() || !self.is_complete;
        if self.is_mixed && self.stated_point().is_none() && is_open {
            return Err(tally.doubt(2, "could have decimals or thousands", MIXED));
        }
        let by_column = (points != commas).then_some(points > commas);
        let point = match self.stated_point().or(by_column).or(self.point) {
            Some(point) => point,
            None if tally.doubts[0].is_none() => {
                return Ok(if self.semicolons { Reading::Whole } else { Reading::Plain });
            }
            None if tally.count(Trait::CommaDecimals) == 0 && !self.semicolons => true,
            None => {
                return Err(tally.doubt(
                    0,
                    "could have decimals or thousands",
                    "set `from.decimal` to \".\" or \",\"",
                ));
            }
        };
        // A comma is taken for thousands only where the values counted, or the user, say so.
        if point
            && tally.count(Trait::PointGroups) == 0
            && self.from.thousands.is_none()
            && self.stated_point().is_none()
        {
            return Ok(Reading::Plain);
        }
        Ok(Reading::Number { decimal: if point { '.' } else { ',' }, thousands: self.from.thousands })
    }

    fn date_reading(&self, tally: &Tally) -> Result<Reading> {
        const HELP: &str = "set `from.date_format`, such as \"%d/%m/%Y\" or \"%m/%d/%y\"";
        let (days, months) = (tally.count(Trait::DayFirst), tally.count(Trait::MonthFirst));
        match &self.from.date_format {
            Some(format) => Ok(Reading::Format(format.clone())),
            None if tally.all(Trait::ShortYear) => Err(tally.doubt(1, "has a year of two digits", HELP)),
            None if self.is_mixed && (tally.count(Trait::OrderMatters) > 0 || !self.is_complete) => {
                Err(tally.doubt(1, "could have the day or the month first", MIXED))
            }
            None if days != months => Ok(Reading::Date { day_first: Some(days > months) }),
            None if tally.count(Trait::OrderMatters) == 0 || self.day_first.is_some() => {
                Ok(Reading::Date { day_first: self.day_first })
            }
            None => Err(tally.doubt(1, "could have the day or the month first", HELP)),
        }
    }
}
