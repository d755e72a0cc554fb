//! How far the bound may move: never past the source's clock, and never past a row that the source
//! has stamped but not yet committed.

use std::time::Duration;

use tideload_common::definition::LookBack;
use tideload_common::position::Position;

use super::Watermark;
use crate::column::Kind;
use crate::error::{Error, Result};
use crate::outcome::count_of;
use crate::source::{ANYONE, Source, Transactions};
use crate::value::time::{DAY, HOUR};

const DEFAULT_TIME: LookBack = LookBack::Time(Duration::from_secs(24 * 3600));
const DEFAULT_COUNT: LookBack = LookBack::Count(10_000);

/// The pauses in which open transactions may end before the bound is left for a later run.
const PAUSES_MILLIS: [u64; 6] = [2, 8, 20, 70, 150, 250];

/// The widest that a wall clock is from UTC.
const FURTHEST_WEST: i64 = 12 * HOUR;
const FURTHEST_EAST: i64 = 14 * HOUR;

pub struct Horizon {
    clock: i64,
    has_zone: bool,
    look_back: Option<LookBack>,
    rule: Rule,
}

enum Rule {
    /// Every row below `settled` has committed. `open` transactions keep it from being higher.
    Transactions {
        settled: Option<Position>,
        open: usize,
    },
    LookBack,
}

impl Horizon {
    pub async fn find(
        source: &dyn Source,
        column: usize,
        look_back: Option<LookBack>,
        watermark: &mut Watermark,
    ) -> Result<Self> {
        let kind = source.shape().columns[column].kind;
        let has_zone = matches!(kind, Kind::Instant(_));
        let mut horizon = Self { clock: source.clock().await?, has_zone, look_back, rule: Rule::LookBack };
        if let Some(transactions) = source.transactions(column) {
            let ceiling = if kind.is_number() {
                Position::Number(i64::MAX - 1)
            } else {
                Position::Time(horizon.ceiling())
            };
            if let Some(bound) = watermark.bound.filter(|bound| !bound.comparable(ceiling)) {
                return Err(Error::definition(format!(
                    "the watermark starts at {bound}, which is not {kind} like {:?}",
                    watermark.column
                )));
            }
            // In this order: whoever stamped a row below `highest` had begun before we looked.
            let highest = transactions.highest(column, watermark.bound, ceiling).await?;
            horizon.rule =
                settle(transactions, highest.map(|highest| horizon.capped(highest, 0)), watermark).await?;
        }
        Ok(horizon)
    }

    /// Times above this are in the future, whatever zone they were written in.
    pub fn ceiling(&self) -> i64 {
        self.clock + FURTHEST_EAST
    }

    /// `position`, or if that is lower the lowest stamp that the source could have given `ago`.
    /// A stamp with no zone may come from any wall clock, or be just the date on it.
    fn capped(&self, position: Position, ago: i64) -> Position {
        let anywhere = (self.clock - FURTHEST_WEST).div_euclid(DAY) * DAY;
        match position {
            Position::Number(_) => position,
            Position::Time(time) if self.has_zone => Position::Time(time.min(self.clock - ago)),
            Position::Time(time) => Position::Time(time.min(self.clock - ago).min(anywhere)),
        }
    }

    /// Moves the bound as far as is safe, and says by which rule.
    pub fn move_bound(&self, watermark: &mut Watermark) -> Result<String> {
        let highest = watermark.highest.as_ref().map(|(position, _)| *position);
        let default = if matches!(highest, Some(Position::Number(_))) { DEFAULT_COUNT } else { DEFAULT_TIME };
        let (from, look_back, mut rule) = match self.rule {
            Rule::Transactions { settled, open: 0 } => {
                (settled, self.look_back, "no earlier transaction is open".to_owned())
            }
            Rule::Transactions { settled, open } => (
                settled,
                self.look_back,
                format!("held back by {}", count_of(open as u64, "open transaction")),
            ),
            Rule::LookBack => (highest, self.look_back.or(Some(default)), String::new()),
        };
        if let Some(from) = from {
            let back = match (from, look_back) {
                (_, None | Some(LookBack::Count(0))) => 0,
                (Position::Time(_), Some(LookBack::Time(time))) => time.as_micros() as i64,
                (Position::Number(_), Some(LookBack::Count(count))) => count.try_into().unwrap_or(i64::MAX),
                _ => {
                    return Err(Error::definition(format!(
                        "`look_back` does not fit {:?}",
                        watermark.column
                    ))
                    .help("give a duration such as 2h for a time, and a plain number for a number"));
                }
            };
            let bound = self.capped(from.with(from.value().saturating_sub(back)), back);
            watermark.bound = watermark.bound.max(Some(bound));
        }
        if let Some(look_back) = look_back {
            rule = format!("{rule}, look_back {}", String::from(look_back));
        }
        Ok(rule.trim_start_matches(", ").to_owned())
    }
}

fn is_among(name: &str, open: &[String]) -> bool {
    open.iter().any(|open| open == name || open == ANYONE)
}

/// Waits briefly for the transactions that are open now. If they outlast that, `highest` is kept
/// as pending, unless an earlier position still is.
async fn settle(
    transactions: &dyn Transactions,
    highest: Option<Position>,
    watermark: &mut Watermark,
) -> Result<Rule> {
    let mut open = transactions.open().await?;
    let earlier = watermark.pending.take_if(|(_, awaited)| !awaited.iter().any(|name| is_among(name, &open)));
    // A transaction that has outlasted a whole interval will not end for our pauses.
    let pauses =
        if watermark.pending.is_some() || highest <= watermark.bound { &[][..] } else { &PAUSES_MILLIS };
    for &pause in pauses {
        if open.is_empty() {
            break;
        }
        tokio::time::sleep(Duration::from_millis(pause)).await;
        let still_open = transactions.open().await?;
        open.retain(|name| is_among(name, &still_open));
    }
    if open.is_empty() || highest <= watermark.bound {
        return Ok(Rule::Transactions { settled: highest, open: 0 });
    }
    let rule = Rule::Transactions { settled: earlier.map(|(position, _)| position), open: open.len() };
    watermark.pending = watermark.pending.take().or(highest.map(|highest| (highest, open)));
    Ok(rule)
}
