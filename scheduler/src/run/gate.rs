//! Gates: the places where runs and tasks wait their turn. A run's seats at them follow from its
//! state, so a seat cannot outlive its owner. Gates are passed in the order of `Gate`'s variants,
//! and connections by name, which rules out a deadlock.

use std::fmt;

use tideload_proto::{RunState, Trigger};

use super::{Run, RunId, Stage};
use crate::time::Time;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Gate {
    /// A job's unfinished cron runs. Nothing waits here; `overlap` reads it. A seat's `room` is 1
    /// for a run that catches up.
    Cron(String),
    ConcurrencyId(String),
    /// One step's share of the queue, so that its backlog waits here and not in front of others.
    Share(String),
    Connection(String),
}

impl fmt::Display for Gate {
    /// As stored. The kinds that `locks` shows sort together.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cron(job) => write!(f, "cron {job}"),
            Self::ConcurrencyId(id) => write!(f, "lock id {id}"),
            Self::Share(step) => write!(f, "share {step}"),
            Self::Connection(name) => write!(f, "lock on {name}"),
        }
    }
}

impl Gate {
    pub const LOCKS: [&str; 2] = ["lock ", "lock!"];

    /// The kind and the name of a stored gate between `LOCKS`.
    pub fn lock_in_words(stored: &str) -> (&'static str, &str) {
        match stored.strip_prefix("lock id ") {
            Some(id) => ("concurrency ID", id),
            None => ("connection", stored.strip_prefix("lock on ").unwrap_or(stored)),
        }
    }
}

/// A place at a gate. Seats sort holders first, then waiters in the order of their turns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Seat {
    pub waits: bool,
    pub since: Time,
    pub run: RunId,
    /// The task, or 0 where the run itself sits.
    pub number: u32,
    /// How many holders this seat's owner allows, itself among them.
    pub room: u32,
}

impl Run {
    pub fn seats(&self) -> Vec<(Gate, Seat)> {
        let mut seats = Vec::new();
        if !self.state.has_ended() {
            let seat = |room| Seat {
                waits: self.state == RunState::Waiting,
                since: self.queued_at,
                run: self.id,
                number: 0,
                room,
            };
            seats.extend(self.lock.clone().map(|(id, limit)| (Gate::ConcurrencyId(id), seat(limit))));
            seats.extend(
                (self.trigger == Trigger::Cron)
                    .then(|| (Gate::Cron(self.job.clone()), seat(self.catches_up.into()))),
            );
        }
        for (number, task) in (0..).zip(&self.tasks) {
            // A holder's time is of no account, and leaving it out spares a write when it changes.
            let seat = |waits, room| Seat {
                waits,
                since: if waits { task.since } else { self.queued_at },
                run: self.id,
                number,
                room,
            };
            if matches!(task.stage, Stage::Held | Stage::Blocked | Stage::Unserved) || task.waits_for_worker()
            {
                seats.push((self.share(number), seat(task.stage == Stage::Held, u32::MAX)));
            }
            let sat =
                task.limits.iter().enumerate().take(task.taken + usize::from(task.stage == Stage::Blocked));
            seats.extend(
                sat.map(|(n, (name, limit))| (Gate::Connection(name.clone()), seat(n == task.taken, *limit))),
            );
        }
        seats
    }

    pub fn share(&self, number: u32) -> Gate {
        let task = &self.tasks[number as usize];
        Gate::Share(format!("{} {} {}", self.job, task.name(), task.pool))
    }

    /// Lets the owner of a waiting `seat` through `gate`.
    pub fn pass(&mut self, gate: &Gate, seat: Seat, now: Time) {
        match gate {
            Gate::Cron(_) => {}
            Gate::ConcurrencyId(_) => self.admit(now),
            Gate::Share(_) | Gate::Connection(_) => self.tasks[seat.number as usize].pass(now),
        }
    }
}

/// Of the first `seats` at a gate, in order, those that may pass now, and whether there would be
/// room for one more. No holder's limit is exceeded, nor `room`, and nobody overtakes.
pub fn next_to_pass(seats: &[Seat], mut room: u32) -> (&[Seat], bool) {
    let holders = seats.partition_point(|seat| !seat.waits);
    for (count, seat) in seats.iter().enumerate() {
        room = room.min(seat.room);
        if seat.waits && count >= room as usize {
            return (&seats[holders..count], false);
        }
    }
    (&seats[holders..], seats.len() < room as usize)
}
