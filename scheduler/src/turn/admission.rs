//! Lets through whoever can now pass a gate. Only the head of each line is read, so a backlog costs
//! neither time nor memory.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::{Needs, Turn};
use crate::run::{Gate, Seat, next_to_pass};
use crate::store::Result;

/// How many of one step's tasks may be in the queue: a few, and as many more as workers have taken
/// lately. Another job then waits behind a moment's work, or behind a few long tasks.
#[derive(Default)]
pub struct Shares(Mutex<Claims>);

#[derive(Default)]
struct Claims {
    since: Option<Instant>,
    recent: HashMap<Gate, u32>,
    earlier: HashMap<Gate, u32>,
}

impl Shares {
    const LEAST: u32 = 4;
    const MOST: u32 = 128;
    const PERIOD: Duration = Duration::from_millis(250);

    fn claims<T>(&self, with: impl FnOnce(&mut Claims) -> T) -> T {
        let claims = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let age = claims.since.map_or(Duration::MAX, |since| since.elapsed());
        if age > Self::PERIOD {
            let earlier =
                if age < 2 * Self::PERIOD { std::mem::take(&mut claims.recent) } else { HashMap::new() };
            *claims = Claims { since: Some(Instant::now()), recent: HashMap::new(), earlier };
        }
        with(claims)
    }

    pub fn count_claim(&self, share: Gate) {
        self.claims(|claims| *claims.recent.entry(share).or_default() += 1);
    }

    fn room(&self, gate: &Gate) -> u32 {
        let Gate::Share(_) = gate else { return u32::MAX };
        let claimed: u32 = self.claims(|claims| {
            [&claims.recent, &claims.earlier].iter().filter_map(|counts| counts.get(gate)).sum()
        });
        (Self::LEAST + claimed).min(Self::MOST)
    }
}

/// The first seats at a gate as they are stored.
struct Head {
    seats: Vec<Seat>,
    /// More may follow.
    is_cut: bool,
}

/// The seats of the runs in memory, and how many of those runs' seats the store has.
#[derive(Default)]
struct InMemory {
    seats: Vec<Seat>,
    stored: Vec<Seat>,
}

impl Turn<'_> {
    fn seats_in_memory(&self) -> BTreeMap<Gate, InMemory> {
        let mut gates = BTreeMap::<Gate, InMemory>::new();
        for run in self.runs.values() {
            run.now
                .seats()
                .into_iter()
                .for_each(|(gate, seat)| gates.entry(gate).or_default().seats.push(seat));
            run.before
                .iter()
                .flat_map(|before| before.seats())
                .for_each(|(gate, seat)| gates.entry(gate).or_default().stored.push(seat));
        }
        gates
    }

    async fn heads(&mut self, gates: Vec<Gate>, depth: usize) -> Result<Vec<(Gate, Head)>> {
        let mut stored = self.db.seats(gates.iter().map(Gate::to_string).collect(), depth).await?;
        let head = |gate: Gate| {
            let seats = stored.remove(&gate.to_string()).unwrap_or_default();
            (gate, Head { is_cut: seats.len() == depth, seats })
        };
        Ok(gates.into_iter().map(head).collect())
    }

    /// The line as it is now, as far as `head` shows it.
    fn line(&self, head: &Head, in_memory: &[Seat]) -> Vec<Seat> {
        let is_known =
            |seat: &&Seat| !seat.waits || !head.is_cut || head.seats.last().is_some_and(|last| *seat <= last);
        let stored = head.seats.iter().filter(|seat| !self.runs.contains_key(&seat.run));
        let mut line: Vec<Seat> = stored.chain(in_memory.iter().filter(is_known)).copied().collect();
        line.sort_unstable();
        line
    }

    /// The first `depth` seats or so at each of `gates`.
    pub(super) async fn lines(&mut self, gates: Vec<Gate>, depth: usize) -> Result<HashMap<Gate, Vec<Seat>>> {
        let (heads, mut in_memory) = (self.heads(gates, depth).await?, self.seats_in_memory());
        Ok(heads
            .into_iter()
            .map(|(gate, head)| {
                (gate.clone(), self.line(&head, &in_memory.remove(&gate).unwrap_or_default().seats))
            })
            .collect())
    }

    pub(super) async fn admit(&mut self) -> Result<()> {
        let mut heads = HashMap::<Gate, Head>::new();
        let mut too_short = BTreeSet::new();
        loop {
            let mut gates = self.seats_in_memory();
            gates.retain(|gate, in_memory| {
                in_memory.seats != in_memory.stored && !matches!(gate, Gate::Cron(_))
            });
            // Shares have long lines of holders and the other gates short ones, so they are read apart.
            for shares in [false, true] {
                let is_wanted = |gate: &Gate| {
                    matches!(gate, Gate::Share(_)) == shares
                        && (!heads.contains_key(gate) || too_short.contains(gate))
                };
                let depth = |(gate, in_memory): (&Gate, &InMemory)| {
                    let least = if shares { self.shared.shares.room(gate) as usize } else { 2 };
                    (least + in_memory.stored.len())
                        .max(heads.get(gate).map_or(0, |head| 4 * head.seats.len()))
                };
                if let Some(depth) = gates.iter().filter(|(gate, _)| is_wanted(gate)).map(depth).max() {
                    let wanted = gates.keys().filter(|gate| is_wanted(gate)).cloned().collect();
                    heads.extend(self.heads(wanted, depth).await?);
                }
            }
            too_short.clear();
            let mut passing = Vec::new();
            for (gate, in_memory) in gates {
                let line = self.line(&heads[&gate], &in_memory.seats);
                let (seats, has_room) = next_to_pass(&line, self.shared.shares.room(&gate));
                passing.extend(seats.iter().map(|seat| (gate.clone(), *seat)));
                if has_room && heads[&gate].is_cut {
                    too_short.insert(gate);
                }
            }
            if passing.is_empty() && too_short.is_empty() {
                return Ok(());
            }
            self.load(Needs { runs: passing.iter().map(|(_, seat)| seat.run).collect(), ..Needs::default() })
                .await?;
            for (gate, seat) in passing {
                let Some(run) = self.runs.get_mut(&seat.run) else {
                    return Err(crate::store::StoreError::Unusable(format!(
                        "run {} waits at `{gate}`, and is missing",
                        seat.run
                    )));
                };
                run.now.pass(&gate, seat, self.now);
            }
        }
    }
}
