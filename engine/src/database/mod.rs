//! Any SQL database as a destination. The commit, the merge and our own tables are written here
//! once; a connector supplies a `Session` and its `Dialect`.

mod blame;
mod checks;
mod commit;
mod define;
mod dialect;
mod division;
mod ledger;
mod merge;
mod name;
mod narrow;
mod records;
mod rehearsal;
mod rejects;
mod rights;
mod session;
mod standing;
mod state;
mod statement;
mod weed;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use async_trait::async_trait;
pub use dialect::{Dialect, JoinedUpdate, Narrowing, OwnTypes, index_name};
pub use division::shared_staging;
pub use name::{TableName, quote, quoted_list, respell};
pub use records::{Records, bindable, record};
pub use rehearsal::{Rehearsal, Rehearsed};
pub use rights::to_read;
pub use session::{Listed, Returned, Session, Staging, Texts, Wait, foreign_keys_of, listing_of, texts};
pub use state::{SpentMarks, check_age, oldest_task};
pub use statement::ways_to_declare;

use crate::attempt::Attempt;
use crate::batch::Encoding;
use crate::column::{self, Column};
use crate::destination::{Destination, ForeignKey, Load, Planned, Target, Writer};
use crate::error::{Error, ErrorKind, Result};
use crate::incremental::{Advance, Watermark};
use crate::outcome::Outcome;
use crate::plan::Plan;
use crate::rejects::Reject;

/// The standard's codes, which connectors give these errors whatever their database calls them.
pub const MISSING_TABLE: &str = "42P01";
pub const NO_PRIVILEGE: &str = "42501";
pub const FOREIGN_KEY: &str = "23503";
pub const INDEX_EXISTS: &str = "42S11";

pub const STAGING_PREFIX: &str = "_tideload_stage_";

/// The name of the table that `attempt` stages the plan's rows in.
pub fn staging_name(plan: &Plan, attempt: &Attempt) -> String {
    plan.shared_staging.clone().unwrap_or_else(|| format!("{STAGING_PREFIX}{}_{}", attempt.tag(), plan.slot))
}

/// The plan's own columns, as SQL.
const POSITION: &str = "\"_tideload_position\"";
const HASH: &str = "\"_tideload_hash\"";
const EARLIER_HASH: &str = "\"_tideload_earlier_hash\"";
const PLACE: &str = "\"_tideload_place\"";

pub struct Database {
    session: Box<dyn Session>,
    attempt: Arc<Attempt>,
    spent_marks: SpentMarks,
    /// By slot.
    staged: BTreeMap<usize, Staging>,
    /// Our own tables have been found in order.
    is_prepared: AtomicBool,
    /// They then held a division into parts.
    has_divisions: AtomicBool,
    /// A transaction has been begun early.
    has_begun: AtomicBool,
}

impl Database {
    pub fn new(session: Box<dyn Session>, attempt: Arc<Attempt>, spent_marks: SpentMarks) -> Self {
        Self {
            session,
            attempt,
            spent_marks,
            staged: BTreeMap::new(),
            is_prepared: false.into(),
            has_divisions: false.into(),
            has_begun: false.into(),
        }
    }

    fn dialect(&self) -> &'static dyn Dialect {
        self.session.dialect()
    }

    /// Ends the connections of this task's attempts below `fence`, where the database lets us.
    async fn end_attempts(&self, fence: u32) -> Result<()> {
        fail::fail_point!("unfenced", |_| Ok(()));
        self.session.end_attempts(fence).await
    }

    async fn transaction<T>(&self, wait: Wait, work: impl Future<Output = Result<T>>) -> Result<T> {
        if !self.has_begun.swap(false, Relaxed) {
            self.session.begin(wait).await?;
        }
        match work.await {
            Ok(value) => self.session.end("commit").await.map(|()| value),
            Err(error) => {
                // If this fails the connection is gone, and the transaction with it.
                let _ = self.session.end("rollback").await;
                Err(error)
            }
        }
    }

    /// In a transaction. The inner error is a row's fault, and has been rolled back.
    async fn tried<T>(&self, work: impl Future<Output = Result<T>>) -> Result<Result<T>> {
        let [save, undo] = self.dialect().savepoint();
        self.session.post(save).await?;
        let done = match work.await {
            Err(error) if error.kind == ErrorKind::BadRow => {
                self.execute(undo).await.map(|_| Err(error.clone())).map_err(|_| error)?
            }
            other => Ok(other?),
        };
        if let Some(release) = self.dialect().release() {
            self.session.post(release).await?;
        }
        Ok(done)
    }

    /// Begins the next `transaction` early, for rows that are written in it.
    async fn begin(&self, wait: Wait) -> Result<()> {
        self.session.begin(wait).await.map(|()| self.has_begun.store(true, Relaxed))
    }

    /// Undoes what was begun early, if it has not come to its commit.
    async fn abandon(&self) {
        if self.has_begun.swap(false, Relaxed) {
            // If this fails the connection is gone, and the transaction with it.
            let _ = self.session.end("rollback").await;
        }
    }

    async fn drop_staging(&self, staging: &Staging) {
        if !staging.is_direct {
            self.session.drop_staging(staging).await;
        }
    }

    async fn execute(&self, sql: &str) -> Result<u64> {
        self.session.execute(sql, &[]).await
    }

    /// Not every catalog lists indexes, and an earlier attempt may have made this one.
    async fn index(&self, create: &str) -> Result<()> {
        match self.execute(create).await {
            Err(error) if error.code.as_deref() != Some(INDEX_EXISTS) => Err(error),
            _ => Ok(()),
        }
    }

    /// The first value of a query's first row, as a number.
    async fn number(&self, sql: &str) -> Result<Option<i64>> {
        Ok(state::number(self.session.query(sql, &[]).await?.first()))
    }

    async fn has_rows(&self, from: &str) -> Result<bool> {
        Ok(self
            .number(&self.dialect().first(&format!("select 1 as found from {from} order by 1"), 1))
            .await?
            .is_some())
    }
}

#[async_trait]
impl Destination for Database {
    async fn fence(&mut self, fence: u32) -> Result<Option<Outcome>> {
        self.end_attempts(fence).await?;
        self.prepare_state().await?;
        self.transaction(Wait::Briefly, self.raise_fence(fence)).await
    }

    async fn prepare(&self) -> Result<()> {
        self.prepare_state().await?;
        if self.has_divisions.load(Relaxed) { self.end_divisions(|_| false).await } else { Ok(()) }
    }

    async fn target(&self, name: &str) -> Result<Target> {
        self.prepare_state().await?;
        self.session.target(name).await
    }

    async fn is_empty(&self, target: &Target) -> Result<bool> {
        Ok(!target.exists || !self.has_rows(&target.sql()).await?)
    }

    async fn holds(&self, target: &Target, column: &str, value: &str) -> Result<bool> {
        let (column, dialect) =
            (&target.columns[column::require(&target.columns, column, &target.name)?], self.dialect());
        let sql =
            format!("select 1 as found from {} where {} order by 1", target.sql(), dialect.is_spelt(column));
        Ok(!self.session.query(&dialect.first(&sql, 1), &[value, value]).await?.is_empty())
    }

    async fn watermark(&self, key: &str) -> Result<Option<(Watermark, i64)>> {
        self.read_watermark(key).await
    }

    async fn recall(&self, key: &str) -> Result<Option<String>> {
        self.prepare_state().await?;
        self.read_memo(key).await
    }

    async fn remember(&self, key: &str, body: &str) -> Result<()> {
        self.transaction(Wait::Briefly, self.write_memo(key, body)).await
    }

    async fn foreign_keys(&self) -> Result<Vec<ForeignKey>> {
        self.session.foreign_keys().await
    }

    async fn rejected_keys(&self, like: &Reject) -> Result<crate::rejects::OpenKeys> {
        self.open_keys(like).await
    }

    fn awaits_each_write(&self) -> bool {
        self.session.awaits_each_write()
    }

    fn longest_name(&self) -> usize {
        self.dialect().longest_name()
    }

    fn folds_names(&self) -> bool {
        self.dialect().folds_names()
    }

    fn column_for(&self, source: &Column, existing: Option<&Column>, indexed: usize) -> Result<Planned> {
        self.dialect().column_for(source, existing, indexed)
    }

    fn fit_row(&self, columns: &mut [Column], indexed: &[usize]) {
        self.dialect().fit_row(columns, indexed);
    }

    fn takes(&self, encoding: Encoding, source: &Column, target: &Column) -> bool {
        self.session.takes(encoding, source, target)
    }

    async fn takes_directly(&self, plan: &Plan) -> Result<bool> {
        self.session.takes_directly(plan).await
    }

    async fn stage(
        &mut self,
        plan: &Plan,
        _: Option<&Advance>,
        writers: usize,
    ) -> Result<Vec<Box<dyn Writer>>> {
        self.abandon().await;
        for earlier in
            [plan.slot, weed::ASIDE + plan.slot].map(|slot| self.staged.remove(&slot)).into_iter().flatten()
        {
            self.drop_staging(&earlier).await;
        }
        self.check_rights(plan).await?;
        if plan.is_direct {
            self.begin(Wait::AsConfigured).await?;
            self.lock(&plan.target.key, plan.appends).await?;
            let target = Staging { is_direct: true, ..self.session.create_staging(plan, 1).await? };
            return self.session.writers(plan, self.staged.entry(plan.slot).or_insert(target), 1).await;
        }
        if plan.rejects {
            self.create_rejects().await.map_err(rights::to_stage)?;
        }
        if plan.rejects && plan.to.sql.is_none() {
            let mut aside = plan.clone();
            (aside.slot, aside.target.exists, aside.added) = (weed::ASIDE + plan.slot, true, Vec::new());
            self.staged
                .insert(aside.slot, self.session.create_staging(&aside, 1).await.map_err(rights::to_stage)?);
        }
        let staging = self.session.create_staging(plan, writers).await.map_err(rights::to_stage)?;
        self.session.writers(plan, self.staged.entry(plan.slot).or_insert(staging), writers).await
    }

    async fn commit(&mut self, loads: Vec<Load>) -> Result<Outcome> {
        self.commit_loads(loads).await
    }

    async fn discard(&mut self) {
        self.abandon().await;
        for staging in std::mem::take(&mut self.staged).into_values() {
            self.drop_staging(&staging).await;
        }
    }
}

impl Target {
    /// The error for a source's table that is not among the `tables` at `origin`.
    pub fn is_missing(&self, origin: &str, tables: Vec<Listed>) -> Error {
        let is_near = |table: &Listed| {
            !table.table.starts_with("_tideload_")
                && (table.is_at_home || Some(&table.schema) == self.schema.as_ref())
        };
        let help = tideload_common::suggest::nearest(
            &self.table,
            tables.into_iter().filter(is_near).map(|table| table.table),
        );
        Error::definition(format!("{origin} has no table {}, or none that this account may see", self.name))
            .help(help)
    }

    /// The table's name in SQL.
    pub fn sql(&self) -> String {
        self.schema.iter().chain([&self.table]).map(|part| quote(part)).collect::<Vec<_>>().join(".")
    }
}
