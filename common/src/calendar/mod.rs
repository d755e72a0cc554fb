//! When a cron expression fires. The `cron` crate parses and iterates over wall-clock times; this
//! file adds crontab's meaning: its day numbers, "either day field", and daylight saving.

mod words;

use std::collections::BTreeSet;
use std::str::FromStr;

use chrono::{DateTime, MappedLocalTime, Offset, TimeDelta, TimeZone, Timelike, Utc};
use chrono_tz::Tz;

pub use words::in_words;

use crate::position::Position;

const DAYS: [&str; 7] = ["SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT"];
const SECOND: TimeDelta = TimeDelta::seconds(1);

/// A cron expression in a time zone, known to fire.
#[derive(Clone, Debug)]
pub struct Calendar {
    /// Fires when any of these does: two where both day fields are restricted.
    schedules: Vec<cron::Schedule>,
    /// Named hours fire once a day whatever the clocks do; `*` follows real time.
    fixed_hours: bool,
    zone: Tz,
}

/// With seconds first, if it is an expression at all.
fn fields(expression: &str) -> Vec<&str> {
    let expanded = match expression.trim().to_lowercase().as_str() {
        "@hourly" => "0 * * * *",
        "@daily" | "@midnight" => "0 0 * * *",
        "@weekly" => "0 0 * * 0",
        "@monthly" => "0 0 1 * *",
        "@yearly" | "@annually" => "0 0 1 1 *",
        _ => expression,
    };
    let mut fields: Vec<&str> = expanded.split_whitespace().collect();
    if fields.len() == 5 {
        fields.insert(0, "0");
    }
    fields
}

impl Calendar {
    pub fn new(expression: &str, zone: Tz) -> Result<Self, String> {
        let [second, minute, hour, day, month, weekday] = fields(expression)[..] else {
            return Err(format!(
                "{expression:?} is not a cron expression: it needs five fields, or six with seconds first"
            ));
        };
        let weekdays = weekday_names(weekday)
            .ok_or_else(|| format!("{weekday:?} is not a day of the week: write 0 to 7, or SUN to SAT"))?;
        let restricted = |field: &str| !field.starts_with(['*', '?']);
        let days = if restricted(day) && restricted(weekday) {
            vec![(day, "*"), ("*", weekdays.as_str())]
        } else {
            vec![(day, weekdays.as_str())]
        };
        let schedules = days
            .into_iter()
            .map(|(day, weekday)| {
                cron::Schedule::from_str(&format!("{second} {minute} {hour} {day} {month} {weekday}"))
            })
            .collect::<Result<_, _>>()
            .map_err(|error| {
                let error = error.to_string();
                let reason = error.lines().last().unwrap_or_default().trim_matches([' ', '^']);
                format!("{expression:?} is not a cron expression. {reason}")
                    .trim_end_matches([' ', '.'])
                    .to_owned()
            })?;
        let calendar = Self { schedules, fixed_hours: restricted(hour), zone };
        match calendar.next_on_wall(DateTime::UNIX_EPOCH) {
            Some(_) => Ok(calendar),
            None => Err(format!("{expression:?} never fires")),
        }
    }

    /// The fire times later than `after`, in order.
    pub fn after(&self, after: DateTime<Utc>) -> impl Iterator<Item = DateTime<Utc>> + '_ {
        std::iter::successors(self.next(after), |&time| self.next(time))
    }

    /// The first fire time later than `after`.
    pub fn next(&self, after: DateTime<Utc>) -> Option<DateTime<Utc>> {
        let mut from = after.with_nanosecond(0)?;
        let mut offset = self.offset(from);
        loop {
            let wall = self.next_on_wall(from + offset)?;
            let time = wall - offset;
            match self.clock_change(from + SECOND, time, offset) {
                None if self.fixed_hours && self.is_repeat(time) => from = time,
                None => return Some(time),
                Some(change) => {
                    offset = self.offset(change);
                    if self.fixed_hours && wall < change + offset {
                        // The clocks jumped over it.
                        return Some(change);
                    }
                    from = change - SECOND;
                }
            }
        }
    }

    /// The last fire time in `from..=to`, found without visiting those before it.
    pub fn last_between(&self, from: DateTime<Utc>, to: DateTime<Utc>) -> Option<DateTime<Utc>> {
        let mut reach = SECOND;
        loop {
            let start = (to - reach).max(from - SECOND);
            let last = self.after(start).take_while(|&time| time <= to).last();
            if last.is_some() || start < from {
                return last;
            }
            reach = reach * 2;
        }
    }

    /// Wall-clock times travel as UTC here, so that the `cron` crate never meets a clock change.
    fn next_on_wall(&self, after: DateTime<Utc>) -> Option<DateTime<Utc>> {
        self.schedules.iter().filter_map(|schedule| schedule.after(&after).next()).min()
    }

    fn offset(&self, time: DateTime<Utc>) -> TimeDelta {
        TimeDelta::seconds(time.with_timezone(&self.zone).offset().fix().local_minus_utc().into())
    }

    /// Whether the wall clock has shown this time once already.
    fn is_repeat(&self, time: DateTime<Utc>) -> bool {
        let wall = time.with_timezone(&self.zone).naive_local();
        matches!(self.zone.from_local_datetime(&wall), MappedLocalTime::Ambiguous(_, second) if second == time)
    }

    /// The first instant in `from..=to` whose offset is not `offset`.
    fn clock_change(
        &self,
        from: DateTime<Utc>,
        to: DateTime<Utc>,
        offset: TimeDelta,
    ) -> Option<DateTime<Utc>> {
        let (mut same, mut other) = (from - SECOND, from);
        while self.offset(other) == offset {
            if other >= to {
                return None;
            }
            (same, other) = (other, to.min(other + TimeDelta::days(7)));
        }
        while other - same > SECOND {
            let middle = same + TimeDelta::seconds((other - same).num_seconds() / 2);
            *(if self.offset(middle) == offset { &mut same } else { &mut other }) = middle;
        }
        Some(other)
    }
}

/// Reads RFC 3339, or a date or a time on the wall clock of `zone`.
pub fn instant(text: &str, zone: Tz) -> Result<DateTime<Utc>, String> {
    let Ok(Position::Time(micros)) = Position::parse(text) else {
        return Err(format!("{text:?} is not a time such as 2026-01-31 or 2026-01-31T08:00:00Z"));
    };
    let time = DateTime::from_timestamp_micros(micros).unwrap_or_default();
    if text.trim().get(10..).is_some_and(|clock| clock.contains(['Z', 'z', '+', '-'])) {
        return Ok(time);
    }
    // A time that the clocks jumped over counts with the offset that they had before.
    let local = |hours: i64| {
        Some(
            zone.from_local_datetime(&(time.naive_utc() - TimeDelta::hours(hours))).earliest()?.to_utc()
                + TimeDelta::hours(hours),
        )
    };
    Ok((0..=24).find_map(local).unwrap_or(time))
}

/// Spells crontab's days (0 and 7 are Sunday) as names, since the `cron` crate counts from 1.
fn weekday_names(field: &str) -> Option<String> {
    let number = |day: &str| {
        let named = || day.parse::<chrono::Weekday>().ok().map(|day| day.num_days_from_sunday() as usize);
        day.parse().ok().filter(|&day| day <= 7).or_else(named)
    };
    let mut days = BTreeSet::new();
    for part in field.split(',') {
        let (range, step) = match part.split_once('/') {
            Some((range, step)) => (range, Some(step.parse().ok().filter(|&step| step > 0)?)),
            None => (part, None),
        };
        let (first, last) = match range.split_once('-') {
            _ if range == "*" || range == "?" => (0, 7),
            Some((first, last)) => (number(first)?, number(last)?),
            None if step.is_some() => (number(range)?, 7),
            None => (number(range)?, number(range)?),
        };
        let last = if last < first { last + 7 } else { last };
        days.extend((first..=last).step_by(step.unwrap_or(1)).map(|day| DAYS[day % 7]));
    }
    Some(Vec::from_iter(days).join(","))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn check(expression: &str, zone: &str, after: &str, expected: &[&str]) {
        let zone: Tz = zone.parse().unwrap();
        let times: Vec<String> = Calendar::new(expression, zone)
            .unwrap()
            .after(after.parse().unwrap())
            .take(expected.len())
            .map(|time| time.with_timezone(&zone).format("%a %m-%d %R%:::z").to_string())
            .collect();
        assert_eq!(times, expected, "{expression}");
    }

    #[test]
    fn days_are_numbered_as_in_crontab() {
        let thursday = "2027-01-07T12:00:00Z";
        for weekdays in ["15 6 * * 1-5", "0 15 6 * * 1-5", "15 6 * * mon-fri"] {
            check(weekdays, "UTC", thursday, &["Fri 01-08 06:15+00", "Mon 01-11 06:15+00"]);
        }
        for sunday in ["15 6 * * 0", "15 6 * * 7", "0 15 6 * * 0", "0 15 6 * * 7"] {
            check(sunday, "UTC", thursday, &["Sun 01-10 06:15+00", "Sun 01-17 06:15+00"]);
        }
        check("0 0 * * 6-7", "UTC", thursday, &["Sat 01-09 00:00+00", "Sun 01-10 00:00+00"]);
        check("@daily", "UTC", thursday, &["Fri 01-08 00:00+00", "Sat 01-09 00:00+00"]);
        check("@weekly", "UTC", thursday, &["Sun 01-10 00:00+00"]);
    }

    #[test]
    fn either_day_field_fires() {
        let expected = ["Mon 01-04 04:00+00", "Sun 01-10 04:00+00", "Mon 01-11 04:00+00"];
        check("0 4 10 * MON", "UTC", "2027-01-01T00:00:00Z", &expected);
    }

    #[test]
    fn a_fixed_time_fires_once_on_the_days_the_clocks_change() {
        let berlin = |after, expected| check("30 2 * * *", "Europe/Berlin", after, expected);
        berlin("2027-03-27T12:00:00Z", &["Sun 03-28 03:00+02", "Mon 03-29 02:30+02"]);
        berlin("2027-10-30T12:00:00Z", &["Sun 10-31 02:30+02", "Mon 11-01 02:30+01"]);
        berlin("2027-10-31T01:10:00Z", &["Mon 11-01 02:30+01"]);
    }

    #[test]
    fn an_interval_follows_real_time_on_the_days_the_clocks_change() {
        let calendar = Calendar::new("*/20 * * * *", chrono_tz::Europe::Berlin).unwrap();
        for day in ["2027-03-27T20:00:00Z", "2027-10-30T20:00:00Z"] {
            let start: DateTime<Utc> = day.parse().unwrap();
            let expected = (1..=60).map(|n| start + TimeDelta::minutes(20 * n));
            assert!(calendar.after(start).take(60).eq(expected));
        }
    }

    #[test]
    fn what_cannot_fire_is_refused() {
        assert_eq!(Calendar::new("0 0 30 2 *", Tz::UTC).unwrap_err(), "\"0 0 30 2 *\" never fires");
        for wrong in ["* * * *", "61 * * * *", "0 0 * * 8", "0 0 * * */0", "*/0 * * * *", "@often"] {
            assert!(Calendar::new(wrong, Tz::UTC).is_err(), "{wrong}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_daily_time_fires_on_every_day_of_a_year(hour in 0..23u32, minute in 0..60u32, zone in 0..4usize) {
            let zone: Tz = ["Europe/Berlin", "America/Santiago", "Australia/Lord_Howe", "America/New_York"][zone].parse().unwrap();
            let calendar = Calendar::new(&format!("{minute} {hour} * * *"), zone).unwrap();
            let times: Vec<_> = calendar.after("2027-01-01T00:00:00Z".parse().unwrap()).take(366).collect();
            for pair in times.windows(2) {
                let [day, next] = [pair[0], pair[1]].map(|time| time.with_timezone(&zone).date_naive());
                prop_assert_eq!(day.succ_opt(), Some(next));
            }
            prop_assert_eq!(calendar.last_between(times[0], times[200] - SECOND), Some(times[199]));
        }
    }
}
