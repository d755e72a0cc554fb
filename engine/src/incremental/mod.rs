//! Incremental loads. Each run reads one window, `column >= bound or column is null`, and the bound
//! stays behind everything that may still arrive. Keyed modes write the window again, which
//! changes nothing; `append` writes only what the destination's ledger does not already count.

mod horizon;
mod present;
mod watermark;
mod window;

use serde::{Deserialize, Serialize};
use tideload_common::definition::{Incremental, Mode};
use tideload_common::position::Position;
use tideload_common::task::ProgressSpec;
pub use watermark::Watermark;
pub use window::{Seen, Window, position};

use self::horizon::Horizon;
use self::watermark::Facts;
use crate::column::{self, Column, Kind};
use crate::destination::{Destination, Target};
use crate::error::{Error, Result};
use crate::outcome::{Outcome, WatermarkReport, count_of};
use crate::plan::Plan;
use crate::source::{Shape, Source};

/// The change of a watermark that a commit makes.
#[derive(Clone, Serialize, Deserialize)]
pub struct Advance {
    pub key: String,
    /// The version that was read, which must still be the stored one.
    pub version: Option<i64>,
    pub next_version: i64,
    pub watermark: Watermark,
    /// The ledger of the stored watermark, which ends here unless the new one has the same.
    pub stored_ledger: Option<i64>,
    /// The ledger that counts what the target already has of this window.
    pub earlier_ledger: Option<i64>,
    pub ledger: Option<i64>,
    /// No row has been loaded under this watermark before.
    pub is_first: bool,
}

impl Advance {
    pub fn lost_race() -> Error {
        Error::unavailable("another run moved the watermark meanwhile").help("run it again")
    }
}

/// A key of any length as one that fits an index.
pub fn shortened(key: &str) -> String {
    const LONGEST: usize = 300;
    if key.len() <= LONGEST {
        key.to_owned()
    } else {
        format!(
            "{} {:032x}",
            &key[..key.floor_char_boundary(LONGEST - 33)],
            xxhash_rust::xxh3::xxh3_128(key.as_bytes())
        )
    }
}

fn key_for(spec: &ProgressSpec, shape: &Shape, target: &Target) -> String {
    let owner = spec.owner.clone().unwrap_or_else(|| format!("{} {}", shape.origin, shape.relation));
    shortened(&format!("{} from {owner}", target.key))
}

fn start_of(incremental: &Incremental) -> Result<Option<Position>> {
    incremental.start.as_deref().map(Position::parse).transpose().map_err(Error::definition)
}

/// The bound that a load will have, for a source whose columns show only once it has been asked from there.
pub async fn foresee(
    incremental: &Incremental,
    spec: &ProgressSpec,
    shape: &Shape,
    target: &Target,
    destination: &dyn Destination,
) -> Result<Option<Position>> {
    let stored = destination.watermark(&key_for(spec, shape, target)).await?.map(|(stored, _)| stored);
    let hashed = stored.as_ref().and_then(|stored| stored.hashed.clone());
    let facts = Facts {
        column: incremental.column.clone(),
        source: format!("{} {}", shape.origin, shape.selection),
        start: start_of(incremental)?,
        loaded_columns: hashed.clone().unwrap_or_default(),
        hashed,
        target: &target.name,
        target_is_empty: destination.is_empty(target).await?,
        remade: None,
        spec,
    };
    Ok(watermark::resume(stored, &facts)?.watermark.bound)
}

/// As `{{watermark}}` has it: never later than it is.
pub fn spelt(bound: Position, incremental: &Incremental) -> String {
    match (bound, chrono::DateTime::from_timestamp_micros(bound.value())) {
        (Position::Time(_), Some(time)) => {
            time.format(incremental.format.as_deref().unwrap_or("%Y-%m-%dT%H:%M:%SZ")).to_string()
        }
        _ => bound.to_string(),
    }
}

/// One run's step along a watermark.
#[derive(Clone, Serialize, Deserialize)]
pub struct Increment {
    pub advance: Advance,
    horizon: Horizon,
    /// The newest row may never reach the target, so it is not looked for there.
    may_reject: bool,
    pub window: Window,
    /// Among the source's.
    pub column: usize,
    /// That column, and the bound.
    pub since: Option<(usize, Position)>,
}

impl Increment {
    /// Finds where to start, and adds to the plan what the window needs staged. Must come before
    /// the source is read.
    pub async fn begin(
        incremental: &Incremental,
        spec: &ProgressSpec,
        plan: &mut Plan,
        source: &dyn Source,
        destination: &dyn Destination,
    ) -> Result<Self> {
        let shape = source.shape();
        let index = column::require(&shape.columns, &incremental.column, &shape.name)?;
        let Column { name, kind, .. } = &shape.columns[index];
        let has_order = kind.is_number() || kind.has_date() || matches!(kind, Kind::Text(_) | Kind::Any);
        if !has_order {
            return Err(Error::definition(format!(
                "{name:?} cannot be a watermark: it must be a number, a date or a timestamp"
            )));
        }
        let column = plan.carry(index, shape, destination)?;
        plan.watermark = Some(column);

        let key = key_for(spec, shape, &plan.target);
        let (stored, version) = destination.watermark(&key).await?.unzip();
        let stored_ledger = stored.as_ref().and_then(|stored| stored.ledger(&key));

        let hashed =
            plan.appends.then(|| identifying_columns(plan, column, shape, destination)).transpose()?;
        let names = |columns: &[usize]| {
            columns.iter().map(|&column| column::folded(&plan.columns[column].name)).collect()
        };
        let facts = Facts {
            column: name.clone(),
            source: format!("{} {}", shape.origin, shape.selection),
            start: start_of(incremental)?,
            hashed: hashed.as_deref().map(names),
            loaded_columns: names(&Vec::from_iter(0..plan.columns.len())),
            target: &plan.target.name,
            target_is_empty: destination.is_empty(&plan.target).await?,
            remade: remade(stored.as_ref(), plan, column, source, destination).await?,
            spec,
        };
        let resumed = watermark::resume(stored, &facts)?;
        let mut watermark = Watermark {
            incarnations: [shape.incarnation.clone(), plan.target.incarnation.clone()],
            ..resumed.watermark
        };
        let earlier_ledger = watermark.ledger(&key).filter(|_| hashed.is_some());
        let earlier_hashed = std::mem::replace(&mut watermark.hashed, facts.hashed.clone());
        let ledger = watermark.ledger(&key);

        let mut hashes = Vec::from_iter(hashed);
        if earlier_ledger.is_some() && earlier_ledger != ledger {
            let index_of = |name: &String| facts.loaded_columns.iter().position(|loaded| loaded == name);
            hashes.push(earlier_hashed.iter().flatten().filter_map(index_of).collect());
        }
        let stages_position = !hashes.is_empty() || plan.deduplicates();

        plan.notes.extend(resumed.note);

        let horizon = Horizon::find(source, index, incremental.look_back, &mut watermark).await?;
        let window = Window {
            column,
            name: name.clone(),
            kinds: plan.columns.iter().map(|column| column.kind).collect(),
            bound: watermark.bound,
            present: horizon.present,
            stages_position,
            keeps_all: false,
            hashes,
        };
        plan.extras = window.extras();
        let since = watermark.bound.map(|bound| (index, bound));
        let is_first = !watermark.loaded;
        // Versions start from the clock, so that a watermark made anew repeats none.
        let next_version =
            version.map_or_else(|| chrono::Utc::now().timestamp_micros(), |version| version + 1);
        Ok(Self {
            advance: Advance {
                key,
                version,
                next_version,
                is_first,
                watermark,
                stored_ledger,
                earlier_ledger,
                ledger,
            },
            horizon,
            may_reject: plan.rejects,
            window,
            column: index,
            since,
        })
    }

    /// In another task than the one that began it, adds the same to that task's plan.
    pub fn join(
        self,
        incremental: &Incremental,
        plan: &mut Plan,
        shape: &Shape,
        destination: &dyn Destination,
    ) -> Result<Self> {
        let column = plan.carry(
            column::require(&shape.columns, &incremental.column, &shape.name)?,
            shape,
            destination,
        )?;
        plan.appends.then(|| identifying_columns(plan, column, shape, destination)).transpose()?;
        (plan.watermark, plan.extras) = (Some(column), self.window.extras());
        Ok(self)
    }

    /// Whether rows that are read later than others could take the bound past some that those missed.
    /// The clock keeps a time from that.
    pub fn needs_ceiling(&self) -> bool {
        self.horizon.looks_back() && !self.window.kinds[self.window.column].has_date()
    }

    /// `highest` is the source's before any row is read.
    pub fn set_ceiling(&mut self, highest: Option<Position>) {
        self.horizon.ceiling = Some(highest.unwrap_or(Position::Number(i64::MIN)));
    }

    /// The watermark after the rows that were `seen`.
    pub fn finish(mut self, seen: Seen, outcome: &mut Outcome) -> Result<Advance> {
        let watermark = &mut self.advance.watermark;
        watermark.loaded |= outcome.counts.kept() > 0;
        watermark.newest = watermark.newest.take().max(seen.highest.clone()).filter(|_| !self.may_reject);
        watermark.highest = watermark.highest.take().max(seen.highest);
        let rule = self.horizon.move_bound(watermark)?;
        let column = &watermark.column;
        for (count, which) in [(seen.nulls, "no value"), (seen.future, "a value in the future")] {
            if count > 0 {
                outcome.notes.push(format!(
                    "{} with {which} in {column:?}, which every run reads again",
                    count_of(count, "row")
                ));
            }
        }
        outcome.watermark = Some(WatermarkReport {
            column: column.clone(),
            value: watermark.highest.clone().map(|(_, text)| text).unwrap_or_default(),
            bound: watermark.bound.map(|bound| bound.to_string()).unwrap_or_default(),
            rule,
            request: watermark.request,
        });
        Ok(self.advance)
    }
}

/// Which side, if either, is no longer the table that the watermark was made for. That is looked
/// into only where its incarnation has changed, which a restore or a rewrite does too.
async fn remade(
    stored: Option<&Watermark>,
    plan: &Plan,
    column: usize,
    source: &dyn Source,
    destination: &dyn Destination,
) -> Result<Option<String>> {
    let Some((stored, (position, newest))) =
        stored.and_then(|stored| Some((stored, stored.newest.as_ref()?)))
    else {
        return Ok(None);
    };
    let (target, index, name) = (&plan.target, plan.sources[column].0, &plan.columns[column].name);
    let keeps_rows = column < plan.written
        && matches!(plan.mode, Mode::Append | Mode::Upsert)
        && !plan.added.contains(&plan.columns[column]);
    let is_same_column = column::folded(&stored.column) == column::folded(&plan.sources[column].1.name);
    if is_same_column
        && keeps_rows
        && target.exists
        && target.incarnation != stored.incarnations[1]
        && !destination.holds(target, name, newest).await?
    {
        return Ok(Some(target.name.clone()));
    }
    let asked = source
        .transactions(index)
        .filter(|_| is_same_column && source.shape().incarnation != stored.incarnations[0]);
    Ok(match (asked, position) {
        (Some(transactions), Position::Number(_)) => transactions
            .highest(index, Some(*position), Position::Number(i64::MAX))
            .await?
            .is_none()
            .then(|| source.shape().name.clone()),
        _ => None,
    })
}

/// The columns that say whether an appended row has been seen: the source's key with the
/// watermark, or else all. Sorted by name, so that their order in the source does not matter.
fn identifying_columns(
    plan: &mut Plan,
    watermark: usize,
    shape: &Shape,
    destination: &dyn Destination,
) -> Result<Vec<usize>> {
    let mut first = 0;
    if plan.is_derived && plan.source_key.is_empty() {
        first = plan.columns.len();
        let is_own = |(index, column): &(usize, &Column)| match shape.key.is_empty() {
            true => !column.is_hidden || column.name.starts_with("parent."),
            false => shape.key.contains(index) || *index == plan.sources[watermark].0,
        };
        for (index, _) in shape.columns.iter().enumerate().filter(is_own).collect::<Vec<_>>() {
            plan.carry_text(index, shape, destination)?;
        }
    }
    let identifies = |column: &usize| {
        plan.source_key.is_empty() || plan.source_key.contains(column) || *column == watermark
    };
    let mut columns: Vec<usize> = (first..plan.columns.len()).filter(identifies).collect();
    columns.sort_by_key(|&column| column::folded(&plan.columns[column].name));
    Ok(columns)
}
