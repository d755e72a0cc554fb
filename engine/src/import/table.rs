//! One source into one target's staging.

use std::sync::Arc;

use tideload_common::position::Position;

use super::{Import, MAX_LANES, lanes_for};
use tideload_common::definition::SchemaChanges;

use crate::attempt::Attempt;
use crate::checks::Checks;
use crate::database;
use crate::destination::{Destination, Load, Target};
use crate::error::{Error, ErrorKind, Result};
use crate::incremental::{Increment, Seen, shortened};
use crate::lanes::Lane;
use crate::outcome::{Counts, Outcome, count_of};
use crate::plan::{Brief, Plan, Remembered};
use crate::rejects::{Circumstances, Findings, Reject, Rejects, Replayed, context_for};
use crate::source::{Read, Source};
use crate::transform::Stage;

pub struct Table<'a> {
    pub import: &'a Import,
    pub source: Box<dyn Source>,
    pub target: Target,
    pub slot: usize,
    /// No other table commits with it.
    pub is_alone: bool,
    pub stage: Stage,
    pub replayed: Option<Replayed>,
    /// The bound from which an API was asked.
    pub asked_from: Option<Position>,
    pub attempt: &'a Attempt,
}

/// All that is decided before a row is read.
pub struct Prepared {
    pub plan: Plan,
    pub increment: Option<Increment>,
    pub checks: Checks,
    memo: Option<(String, String)>,
    refresh: Option<String>,
}

impl Prepared {
    /// Once the rows have been staged.
    pub fn into_load(self, counts: Counts, seen: Seen, more_notes: Vec<String>) -> Result<Load> {
        let Self { mut plan, increment, checks, memo, refresh } = self;
        let notes = [std::mem::take(&mut plan.notes), more_notes].concat();
        let mut outcome = Outcome { counts, target: plan.target.name.clone(), notes, ..Outcome::default() };
        let advance = increment.map(|increment| increment.finish(seen, &mut outcome)).transpose()?;
        Ok(Load { plan, outcome, advance, memo, refresh, swap: None, checks, rejects: None })
    }
}

impl Table<'_> {
    pub async fn stage(&mut self, destination: &mut dyn Destination) -> Result<Load> {
        let (mut may_be_direct, mut may_reconsider) = (self.is_alone, true);
        loop {
            let mut prepared = self.prepare(destination, None).await?;
            // Both are read without waiting for a query. A task that waits for the target's lock must not hold the turn for large rows.
            let is_worth_it = (self.source.shape().parts > 1 || self.import.step.takes_input())
                && !self.attempt.large_rows.are_met();
            let is_direct = may_be_direct
                && is_worth_it
                && prepared.plan.only_moves_rows()
                && destination.takes_directly(&prepared.plan).await?;
            prepared.plan.is_direct = is_direct;
            let staged = self.pass(prepared, destination).await;
            if is_direct && staged.is_err() {
                destination.discard().await;
            }
            match staged {
                Err(error) if error.is_misfit && may_reconsider && self.source.reconsider().await? => {
                    self.attempt.say("the first rows did not show the types; reading again".to_owned());
                    may_reconsider = false;
                }
                Err(error) if is_direct && error.kind == ErrorKind::BadRow && error.place.is_none() => {
                    self.attempt.say("the target refuses a row; reading again to find it".to_owned());
                    may_be_direct = false;
                }
                staged => return staged,
            }
        }
    }

    async fn pass(&mut self, prepared: Prepared, destination: &mut dyn Destination) -> Result<Load> {
        let (Import { spec, step, progress, .. }, Prepared { plan, increment, checks, .. }) =
            (self.import, &prepared);
        let [job, name] = progress.names.clone();
        let target = shortened(&if step.routes().is_empty() {
            self.target.key.clone()
        } else {
            self.import.target_name()?
        });
        let blank = Reject { job, step: name, target, ..Reject::default() };
        let findings = match step.rejects() {
            // A routed reject may be meant for any of the tables, so no row of one overtakes it.
            true if plan.appends || plan.is_routed || self.replayed.is_some() => Some(Arc::default()),
            true => Some(Arc::new(Findings::new(destination.rejected_keys(&blank).await?))),
            false => None,
        };
        let since = increment.as_ref().and_then(|increment| increment.since);
        if since.map(|(_, bound)| bound) < self.asked_from {
            return Err(Error::definition(format!(
                "{} needs earlier records than the API was asked for",
                self.target.name
            ))
            .help("run it once with --full-refresh"));
        }
        // A window is usually small, and found through an index.
        let lanes = match self.source.shape().parts {
            _ if since.is_some() || plan.is_direct => 1,
            parts if destination.awaits_each_write() => parts.clamp(1, MAX_LANES),
            parts => lanes_for(parts),
        };
        self.source.expect_read(lanes);
        let writers =
            destination.stage(plan, increment.as_ref().map(|increment| &increment.advance), lanes).await?;
        let parts = self.source.read(Read { since, ..plan.read(writers.len()) }).await?;
        self.attempt.say(format!(
            "reading {} over {}",
            self.source.shape().name,
            count_of(parts.len() as u64, "lane")
        ));
        // An API that was asked from the bound has chosen the rows itself.
        let keeps_all = self.asked_from.is_some() && !plan.appends;
        let window = increment.as_ref().map(|increment| increment.window.clone().keeping_all(keeps_all));
        let lane = Lane::new(plan, window, checks.clone(), findings.clone(), self.attempt.large_rows.clone());
        let (counts, seen) = lane.run_all(parts, writers).await.map_err(database::to_read)?;
        let load = prepared.into_load(counts, seen, self.source.notes())?;
        let rejects = findings.map(|findings| {
            let circumstances = Circumstances {
                context: context_for(step, &spec.context),
                table: progress.table.clone(),
                stage: self.stage,
                ..Circumstances::default()
            };
            Rejects::new(blank, step, circumstances, findings, &*self.source, self.replayed.clone())
        });
        Ok(Load { rejects: rejects.transpose()?, ..load })
    }

    /// `begun` is the increment, if another task has found where to start.
    pub async fn prepare(&self, destination: &dyn Destination, begun: Option<Increment>) -> Result<Prepared> {
        let Import { spec, step, progress, .. } = self.import;
        // Where several steps of a run feed one table, the first replaces it and the others add to that.
        let mut refresh =
            progress.refresh.clone().filter(|_| step.incremental().is_some() || step.only_new());
        if refresh.is_some() && destination.recall(&self.target.refresh_memo()).await? == refresh {
            refresh = None;
        }
        let (mut plan, memo) = self.plan(destination, refresh.is_some()).await?;
        let checks =
            Checks::new(step, plan.written(), &self.target.name, progress.table.is_some(), &spec.context)?;
        let increment = match (step.incremental(), begun) {
            (Some(incremental), Some(begun)) => {
                Some(begun.join(incremental, &mut plan, self.source.shape(), destination)?)
            }
            (Some(incremental), None) => {
                Some(Increment::begin(incremental, progress, &mut plan, &*self.source, destination).await?)
            }
            (None, _) => None,
        };
        if let Some(encoding) =
            self.source.shape().encoding.filter(|_| increment.is_none() && !checks.looks_at_values())
        {
            plan.try_encoding(encoding, destination);
        }
        Ok(Prepared { plan, increment, checks, memo, refresh })
    }

    /// With the memo of the source's columns, if they have changed.
    async fn plan(
        &self,
        destination: &dyn Destination,
        refreshes: bool,
    ) -> Result<(Plan, Option<(String, String)>)> {
        let (Import { step, progress, .. }, target) = (self.import, &self.target);
        let (shape, to) = (self.source.shape(), step.to.clone().unwrap_or_default());
        let may_append = to.mode.is_some()
            || to.sql.is_some()
            || step.incremental().is_some()
            || step.only_new()
            || self.replayed.is_some();
        // A query has no name to be known by, so its text serves.
        let relation = if shape.relation.is_empty() {
            step.from.as_ref().and_then(|from| from.query.as_ref()).unwrap_or(&shape.relation)
        } else {
            &shape.relation
        };
        let key = format!("columns of {} from {} {relation}", target.key, shape.origin);
        // What one input has says nothing of the next.
        let is_passing = step.takes_input() && to.schema_changes != SchemaChanges::Fail;
        let is_own =
            self.replayed.is_none() && !is_passing && (shape.is_typed || shape.columns != target.columns);
        let (may_append, stored) = futures::try_join!(
            async { if may_append { Ok(true) } else { destination.is_empty(target).await } },
            async { if target.has_columns() && is_own { destination.recall(&key).await } else { Ok(None) } },
        )?;
        let remembered: Option<Remembered> = stored.and_then(|stored| serde_json::from_str(&stored).ok());
        let found = Some(Remembered::of(shape))
            .filter(|found| is_own && to.table.is_some() && Some(found) != remembered.as_ref());
        let memo = found
            .map(|found| serde_json::to_string(&found).map(|body| (key, body)))
            .transpose()
            .map_err(Error::internal)?;
        let brief = Brief {
            step,
            shape,
            target,
            slot: self.slot,
            is_one_of_many: progress.table.is_some(),
            may_append,
            refreshes,
            remembered: remembered.as_ref(),
        };
        Ok((Plan::new(&brief, destination)?, memo))
    }
}
