//! The one transaction in which a task's rows, its watermarks and its mark become real.

use tideload_common::definition::Mode;

use super::merge::Merge;
use super::{Database, PLACE, Wait};
use crate::destination::{ForeignKey, Load, Swap};
use crate::error::{Error, ErrorKind, Result};
use crate::order::{self, Edge};
use crate::outcome::{Counts, Outcome};
use crate::rejects::{Findings, Refused};

impl Database {
    /// Does `work` behind the task's fence, and commits it with its outcome as the mark.
    pub(super) async fn commit_with_mark(
        &self,
        work: impl Future<Output = Result<Outcome>>,
    ) -> Result<Outcome> {
        let mut was_sent = false;
        let result = self.transaction(Wait::AsConfigured, async {
            self.pass_fence().await?;
            let outcome = work.await?;
            self.write_mark(&outcome).await?;
            fail::fail_point!("before_commit");
            self.attempt.set_in_doubt(true);
            was_sent = true;
            Ok(outcome)
        });
        let result = result.await;
        if was_sent {
            fail::fail_point!("after_commit");
            // Only a lost connection leaves it open; any other error is the database's own no.
            self.attempt
                .set_in_doubt(result.as_ref().is_err_and(|error| error.kind == ErrorKind::Unavailable));
        }
        result
    }

    pub(super) async fn commit_loads(&self, loads: Vec<Load>) -> Result<Outcome> {
        let mut merges = loads.iter().map(|load| Merge::new(self, load)).collect::<Result<Vec<_>>>()?;
        let defines_first = !self.dialect().has_transactional_ddl();
        for merge in &mut merges {
            merge.prepare_join().await?;
            if defines_first {
                if merge.plan.rejects {
                    merge.index_places().await?;
                }
                merge.named(merge.check_values()).await?;
                merge.named(merge.define()).await?;
                merge.named(merge.index()).await?;
                merge.named(merge.renumber(merge.staging)).await?;
            }
        }
        let order = self.order(&mut merges).await?;
        self.commit_with_mark(async {
            let mut by_name: Vec<&Merge> = merges.iter().collect();
            by_name.sort_by_key(|merge| &merge.plan.target.key);
            // A direct load has taken its lock already.
            by_name.retain(|merge| !(merge.plan.is_direct && merge.only_adds()));
            for merge in by_name {
                self.lock(&merge.plan.target.key, merge.only_adds()).await?;
            }
            if let Some(defer) = self.dialect().defer_constraints().filter(|_| merges.len() > 1) {
                self.execute(defer).await?;
            }
            let (mut outcomes, mut older) = (Vec::new(), Vec::new());
            for merge in &merges {
                if !defines_first {
                    merge.named(merge.define()).await?;
                }
                let (outcome, overtaken) = merge.named(self.sift(merge)).await?;
                outcomes.push(outcome);
                older.extend(overtaken.into_iter().map(|place| (merge.load, place)));
            }
            write(&merges, &order, &mut outcomes).await?;
            for merge in merges.iter().filter(|_| !defines_first) {
                merge.named(merge.index()).await?;
            }
            for merge in &merges {
                merge.named(merge.check_unique()).await?;
                let mut own: Vec<i64> = older
                    .iter()
                    .filter(|(load, _)| load.replays_with(merge.load))
                    .map(|(_, place)| *place)
                    .collect();
                own.sort_unstable();
                self.close_rejects(merge.load, &own).await?;
            }
            let total = Outcome::of_tables(outcomes.clone()).counts;
            for (merge, outcome) in merges.iter().zip(&mut outcomes) {
                // The tables that one source's rows are routed to are one load.
                let counts = if merge.plan.is_routed { total } else { outcome.counts };
                if let Some(advance) = merge.load.advance.as_ref().filter(|advance| {
                    advance.is_first
                        && merge.plan.rejects
                        && outcome.counts.kept() == outcome.counts.unchanged
                }) {
                    self.note_nothing_loaded(advance).await?;
                }
                merge
                    .named(async { self.account(merge.load, merge.refused().await?, &counts, outcome).await })
                    .await?;
            }
            Ok(Outcome::of_tables(outcomes))
        })
        .await
    }

    /// The last of a load's commit, once its `counts` are known.
    pub(super) async fn account(
        &self,
        load: &Load,
        refused: Vec<Refused>,
        counts: &Counts,
        outcome: &mut Outcome,
    ) -> Result<()> {
        load.rejects
            .iter()
            .zip(refused.first())
            .try_for_each(|(rejects, first)| rejects.check_limit(counts, first.place))?;
        load.checks.count(counts)?;
        self.keep_rejects(load, refused, outcome).await
    }

    pub(super) async fn swap(&self, swap: Option<&Swap>) -> Result<()> {
        let Some(swap) = swap else { return Ok(()) };
        self.lock(&swap.key, false).await?;
        swap.check(self.read_memo(&swap.key).await?.as_ref())?;
        for (key, body) in &swap.memos {
            self.write_memo(key, body).await?;
        }
        Ok(())
    }

    /// Parents first. Also tells each merge which of its columns must wait for a later table's rows.
    async fn order(&self, merges: &mut [Merge<'_>]) -> Result<Vec<usize>> {
        let checks_each_row = self.dialect().checks_each_row();
        let matters = |merge: &Merge| {
            merge.plan.target.exists
                && (merges.len() > 1
                    || checks_each_row
                    || (merge.removes_missing() && merge.is_by_key())
                    || merge.plan.rejects)
        };
        let keys = if merges.iter().any(matters) { self.session.foreign_keys().await? } else { Vec::new() };
        let edge = |key: &ForeignKey| {
            let [child, parent] =
                [&key.child, &key.parent].map(|name| merges.iter().position(|merge| merge.is(name)));
            Some(Edge {
                child: child?,
                parent: parent?,
                can_wait: merges[child?].can_wait(&key.columns).is_some(),
            })
        };
        let (keys, edges): (Vec<_>, Vec<_>) = keys.iter().filter_map(|key| Some((key, edge(key)?))).unzip();
        let order = order::parents_first(merges.len(), &edges);
        let turn = |table| order.iter().position(|&other| other == table);
        for (key, edge) in keys.into_iter().zip(edges) {
            merges[edge.parent].is_referred_to = true;
            if turn(edge.parent) > turn(edge.child) || (edge.child == edge.parent && checks_each_row) {
                let columns = merges[edge.child].can_wait(&key.columns);
                merges[edge.child].waiting.extend(columns.into_iter().flatten());
            }
        }
        Ok(order)
    }

    /// Leaves in staging the rows that are to be written, and records the load's progress. Gives with the
    /// outcome the places of the rejects that a newer row has overtaken.
    async fn sift(&self, merge: &Merge<'_>) -> Result<(Outcome, Vec<i64>)> {
        let (Load { plan, advance, memo, refresh, outcome, swap, .. }, target) =
            (merge.load, &merge.plan.target);
        let mut outcome = outcome.clone();
        let counts = &mut outcome.counts;
        if let Some(run) = refresh {
            if self.read_memo(&target.refresh_memo()).await?.as_ref() == Some(run) {
                return Err(Error::unavailable(format!(
                    "another step of this run has refreshed {} meanwhile",
                    target.name
                )));
            }
            self.write_memo(&target.refresh_memo(), run).await?;
        }
        let deletes = plan.mode == Mode::Replace || plan.to.delete_missing;
        let has_rows = self.staged[&plan.slot].removed > 0
            || (target.exists && (deletes || advance.is_some()) && self.has_rows(&target.sql()).await?);
        if !target.exists || deletes || (advance.is_some() && !has_rows && counts.read > 0) {
            self.forget_watermarks(&target.key, advance.as_ref().map(|advance| advance.key.as_str())).await?;
        }
        if self.dialect().has_transactional_ddl() {
            merge.check_values().await?;
        }
        if let Some(advance) = advance {
            self.swap_watermark(advance, &target.key).await?;
            if advance.is_first && plan.mode == Mode::Append && has_rows {
                merge.refuse_overlap().await?;
            }
            counts.unchanged = self.keep_surplus(advance, merge.staging).await?;
        }
        if merge.findings().is_some_and(Findings::has_any) {
            merge.set_aside(&format!("{PLACE} < 0")).await?;
        }
        let older = merge.spare_newer().await?;
        (counts.superseded, counts.rejected) =
            (older.len() as u64 + merge.deduplicate().await?, merge.rejected());
        if deletes && counts.kept() == 0 && has_rows && !plan.to.allow_empty {
            return Err(Error::would_empty(&target.name));
        }
        merge.check_conditions().await?;
        self.swap(swap.as_ref()).await?;
        if let Some((key, body)) = memo {
            self.write_memo(key, body).await?;
        }
        if !target.exists {
            outcome.notes.insert(0, format!("created {}", target.name));
        }
        Ok((outcome, older))
    }
}

/// Writes parents first and deletes children first. Rows that nothing here refers to are deleted
/// before the writing, so that the unique values that they held are free.
async fn write(merges: &[Merge<'_>], order: &[usize], outcomes: &mut [Outcome]) -> Result<()> {
    let in_order = || order.iter().map(|&table| (table, &merges[table]));
    for (table, merge) in in_order().rev().filter(|(_, merge)| merge.deletes_first()) {
        merge.named(merge.delete(&mut outcomes[table].counts)).await?;
    }
    for (table, merge) in in_order() {
        merge.named(merge.put(&mut outcomes[table].counts)).await?;
    }
    for (_, merge) in in_order().filter(|(_, merge)| !merge.waiting.is_empty()) {
        merge.named(merge.link()).await?;
    }
    for (table, merge) in in_order().rev().filter(|(_, merge)| !merge.deletes_first()) {
        merge.named(merge.delete(&mut outcomes[table].counts)).await?;
    }
    Ok(())
}
