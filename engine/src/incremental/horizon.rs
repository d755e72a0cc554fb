//! How far the bound may move: never past the source's clock, and never past a row that the source
//! has stamped but not yet committed.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tideload_common::definition::LookBack;
use tideload_common::position::Position;

use super::Watermark;
use super::present::Present;

use crate::error::{Error, Result};
use crate::outcome::count_of;
use crate::source::{ANYONE, Source, Transactions};

const DEFAULT_TIME: LookBack = LookBack::Time(Duration::from_secs(24 * 3600));
const DEFAULT_COUNT: LookBack = LookBack::Count(10_000);

/// The pauses in which open transactions may end before the bound is left for a later run.
const PAUSES_MILLIS: [u64; 6] = [2, 8, 20, 70, 150, 250];

#[derive(Clone, Serialize, Deserialize)]
pub struct Horizon {
    pub present: Present,
    look_back: Option<LookBack>,
    rule: Rule,
    /// No higher number counts towards the bound.
    pub ceiling: Option<Position>,
}

#[derive(Clone, Serialize, Deserialize)]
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
        let present = Present::new(source.clock().await?, source.shape(), column);
        let mut horizon = Self { present, look_back, rule: Rule::LookBack, ceiling: None };
        if let Some(transactions) = source.transactions(column) {
            let ceiling = if kind.is_number() {
                Position::Number(i64::MAX - 1)
            } else {
                Position::Time(present.latest())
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
                settle(transactions, highest.map(|highest| present.capped(highest, 0)), watermark).await?;
        }
        Ok(horizon)
    }

    pub fn looks_back(&self) -> bool {
        matches!(self.rule, Rule::LookBack)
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
        // What the source gave as its highest may be a number in the future.
        let ceiling = self.ceiling.filter(|_| matches!(highest, Some(Position::Number(_))));
        if let Some(from) = from.min(highest).min(ceiling.or(highest)).filter(|from| from.value() > i64::MIN)
        {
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
            let bound = self.present.capped(from.with(from.value().saturating_sub(back)), back);
            watermark.bound = watermark.bound.max(Some(bound));
        }
        if let Some(look_back) = look_back {
            rule = format!("{rule}, look_back {}", String::from(look_back));
        }
        Ok(rule.trim_start_matches(", ").to_owned())
    }
}

/// Leaves of `awaited` those that may be among the transactions that are `open` now.
fn narrow(awaited: &mut Vec<String>, open: &[String]) {
    let has_anyone = |names: &[String]| names.iter().any(|name| name == ANYONE);
    match (has_anyone(awaited), has_anyone(open)) {
        (_, true) => {}
        (true, false) => *awaited = open.to_vec(),
        (false, false) => awaited.retain(|name| open.contains(name)),
    }
}

/// Waits briefly for the transactions that are open now. If they outlast that, `highest` is kept
/// as pending, unless an earlier position still is.
async fn settle(
    transactions: &dyn Transactions,
    highest: Option<Position>,
    watermark: &mut Watermark,
) -> Result<Rule> {
    let mut open = transactions.open().await?;
    watermark.pending.iter_mut().for_each(|(_, awaited)| narrow(awaited, &open));
    let earlier = watermark.pending.take_if(|(_, awaited)| awaited.is_empty());
    // A transaction that has outlasted a whole interval will not end for our pauses.
    let pauses =
        if watermark.pending.is_some() || highest <= watermark.bound { &[][..] } else { &PAUSES_MILLIS };
    for &pause in pauses {
        if open.is_empty() {
            break;
        }
        tokio::time::sleep(Duration::from_millis(pause)).await;
        narrow(&mut open, &transactions.open().await?);
    }
    if open.is_empty() || highest <= watermark.bound {
        return Ok(Rule::Transactions { settled: highest, open: 0 });
    }
    let rule = Rule::Transactions { settled: earlier.map(|(position, _)| position), open: open.len() };
    watermark.pending = watermark.pending.take().or(highest.map(|highest| (highest, open)));
    Ok(rule)
}
