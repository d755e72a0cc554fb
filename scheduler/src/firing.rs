//! Which of a job's cron times that have come now fire, by its `catch_up`. No I/O.

use std::time::Duration;

use tideload_common::calendar::Calendar;
use tideload_common::definition::CatchUp;

use crate::time::Time;

/// The most runs that one turn makes for one job. The rest are still due in the next.
const MOST_AT_ONCE: usize = 20;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Firing {
    /// The first and the last of the times that do not fire.
    pub gap: Option<(Time, Time)>,
    /// Missed times that fire whatever `overlap` says.
    pub caught_up: Vec<Time>,
    pub times: Vec<Time>,
    pub next: Option<Time>,
}

/// `first` is the earliest time that has not been dealt with. One up to `grace` ago is just late.
pub fn decide(calendar: &Calendar, catch_up: CatchUp, first: Time, now: Time, grace: Duration) -> Firing {
    let from = |time: Time| calendar.after(time.utc()).map(Time::from);
    let last_between =
        |first: Time, last: Time| calendar.last_between(first.utc(), last.utc()).map(Time::from);
    let mut firing = Firing::default();
    let missed = (first < now - grace).then(|| last_between(first, now - grace)).flatten();
    let start = match (missed, catch_up) {
        (None, _) | (_, CatchUp::All) => Some(first),
        (Some(last), CatchUp::None) => from(last).next(),
        (Some(_), CatchUp::Latest) => last_between(first, now),
    };
    if start != Some(first) {
        let before_start = start.map_or(now, |start| start - Duration::from_secs(1));
        firing.gap = last_between(first, before_start).map(|last| (first, last));
    }
    let mut times = start.into_iter().flat_map(|start| std::iter::once(start).chain(from(start))).peekable();
    let due = std::iter::from_fn(|| times.next_if(|&time| time <= now)).take(MOST_AT_ONCE);
    (firing.caught_up, firing.times) = due.partition(|&time| catch_up == CatchUp::All && time < now);
    if missed.is_none() && firing.caught_up.len() + firing.times.len() == 1 {
        firing.times.append(&mut firing.caught_up);
    }
    firing.next = times.next();
    firing
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: i64 = 60_000_000;

    fn minutes(minutes: impl IntoIterator<Item = i64>) -> Vec<Time> {
        minutes.into_iter().map(|minute| Time(minute * MINUTE)).collect()
    }

    /// An hourly job, due at minute 60.
    fn at(minute: i64, catch_up: CatchUp) -> Firing {
        let calendar = Calendar::new("@hourly", chrono_tz::UTC).unwrap();
        decide(&calendar, catch_up, Time(60 * MINUTE), Time(minute * MINUTE + 5), Duration::from_secs(15))
    }

    #[test]
    fn a_time_that_has_just_come_fires_under_every_rule() {
        for catch_up in [CatchUp::Latest, CatchUp::All, CatchUp::None] {
            assert_eq!(
                at(60, catch_up),
                Firing { times: minutes([60]), next: Some(Time(120 * MINUTE)), ..Firing::default() }
            );
        }
    }

    #[test]
    fn catch_up_decides_after_three_hours_down() {
        let (next, gap) = (Some(Time(240 * MINUTE)), |last| Some((Time(60 * MINUTE), Time(last * MINUTE))));
        assert_eq!(
            at(200, CatchUp::Latest),
            Firing { gap: gap(120), times: minutes([180]), next, ..Firing::default() }
        );
        assert_eq!(
            at(200, CatchUp::All),
            Firing { caught_up: minutes([60, 120, 180]), next, ..Firing::default() }
        );
        assert_eq!(at(200, CatchUp::None), Firing { gap: gap(180), next, ..Firing::default() });
    }
}
