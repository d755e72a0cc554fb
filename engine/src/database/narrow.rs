//! Shortcuts for a large load by key, where the dialect has them. Any may fail or be
//! passed over, and the result is the same.

use super::merge::Merge;
use crate::column::Kind;
use crate::error::Result;

/// Below this many rows, the plain statements are as fast.
const MANY_ROWS: u64 = 50_000;
const SAMPLE_ROWS: u64 = 2000;

impl Merge<'_> {
    /// Whether an index proves that no key is staged twice, which costs less than ranking the rows.
    /// Outside the transaction.
    pub async fn proves_distinct(&self) -> bool {
        let is_worth_it =
            self.plan.deduplicates() && !self.becomes_target && self.load.outcome.counts.read >= MANY_ROWS;
        match self.dialect.unique_index(self.staging, &self.key().collect::<Vec<_>>()).filter(|_| is_worth_it)
        {
            Some(sql) => self.database.execute(&sql).await.is_ok(),
            None => false,
        }
    }

    /// Does `work`, which looks for `rows` rows in the target.
    pub async fn probing<T>(&self, rows: u64, work: impl Future<Output = Result<T>>) -> Result<T> {
        // An index on text may have a collation that a join cannot use.
        let is_sure = self.plan.key_is_indexed
            && self.key().all(|column| matches!(column.kind, Kind::Integer(_) | Kind::Date));
        let Some([start, end]) = self.dialect.probing(rows).filter(|_| is_sure && rows >= SAMPLE_ROWS) else {
            return work.await;
        };
        self.database.session.query(&start, &[&self.target]).await?;
        let done = work.await?;
        self.database.session.query(&end, &[]).await.map(|_| done)
    }

    /// If a sample says that few of the `staged` rows are new or changed, gives a table of just those,
    /// and their number.
    /// A server may spread a query over its cores, and an update never.
    pub async fn narrow(&self, staged: u64) -> Result<Option<(String, u64)>> {
        let share = 100.0 * SAMPLE_ROWS as f64 / staged as f64;
        let Some(narrowing) = self
            .dialect
            .narrowing(self.plan.slot, share)
            .filter(|_| staged >= MANY_ROWS && !self.plan.rejects)
        else {
            return Ok(None);
        };
        let (changing, first_key) = (
            self.changing(|_| true),
            self.key().take(1).map(|key| super::quote(&key.name)).collect::<String>(),
        );
        let differs =
            if changing.is_empty() { String::new() } else { format!(" or {}", self.differ(&changing)) };
        let rows = |sample: &str| {
            format!(
                "from {} s {sample} left join {} t on {} where t.{first_key} is null{differs}",
                self.staging,
                self.target,
                self.key_matches("t")
            )
        };
        let [save, undo] = self.dialect.savepoint();
        self.database.session.post(save).await?;
        let narrowed = async {
            if self.database.number(&format!("select count(*) {}", rows(&narrowing.sample))).await?
                > Some(SAMPLE_ROWS as i64 / 4)
            {
                return Ok(None);
            }
            let count =
                self.database.execute(&format!("{} select s.* {}", narrowing.create, rows(""))).await?;
            self.database.execute(&self.dialect.prepare_join(&narrowing.table, &self.key_names())).await?;
            Ok::<_, crate::Error>(Some((narrowing.table, count)))
        };
        match narrowed.await {
            Err(error) => self.database.execute(undo).await.map(|_| None).map_err(|_| error),
            table => table,
        }
    }
}
