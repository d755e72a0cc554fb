//! `_tideload_window`: how many copies of each row in the window an `append` target already has.

use super::{Database, Staging};
use crate::error::Result;
use crate::incremental::Advance;
use crate::plan::{EARLIER_HASH, HASH, PLACE, POSITION};

impl Database {
    /// Removes from staging the rows that the ledger counts, and gives their number. Afterwards the
    /// ledger counts the next window.
    pub(super) async fn keep_surplus(&self, advance: &Advance, staging: &Staging) -> Result<u64> {
        let mut known = 0;
        if let Some(ledger) = advance.ledger {
            let continues = advance.earlier_ledger == Some(ledger);
            if !continues {
                self.clear_ledger(Some(ledger)).await?;
                self.count_staged(ledger, advance, staging).await?;
            }
            if let Some(earlier) = advance.earlier_ledger {
                known = self
                    .remove_counted(earlier, if continues { HASH } else { EARLIER_HASH }, staging)
                    .await?;
            }
            if continues {
                self.count_staged(ledger, advance, staging).await?;
                if let Some(bound) = advance.watermark.bound {
                    let sql = format!(
                        "delete from {} where ledger = {ledger} and position < {}",
                        self.window(),
                        bound.value()
                    );
                    self.session.execute(&sql, &[]).await?;
                }
            }
        }
        self.clear_ledger(advance.stored_ledger.filter(|&stored| Some(stored) != advance.ledger)).await?;
        Ok(known)
    }

    pub(super) async fn clear_ledger(&self, ledger: Option<i64>) -> Result<()> {
        if let Some(ledger) = ledger {
            self.session
                .execute(&format!("delete from {} where ledger = {ledger}", self.window()), &[])
                .await?;
        }
        Ok(())
    }

    async fn remove_counted(&self, ledger: i64, hash: &str, staging: &Staging) -> Result<u64> {
        let (window, staging) = (self.window(), &staging.sql);
        // A subquery, not a join: its plan does not depend on statistics that neither table has.
        let sql = format!(
            "delete from {staging} where {PLACE} in (
               select {PLACE} from (select {PLACE}, {hash}, row_number() over (partition by {hash} order by {PLACE}) as nth from {staging}) as s
               where nth <= (select copies from {window} as w where w.ledger = {ledger} and w.hash = s.{hash}))"
        );
        self.session.execute(&sql, &[]).await
    }

    async fn count_staged(&self, ledger: i64, advance: &Advance, staging: &Staging) -> Result<u64> {
        let bound = advance.watermark.bound.map_or(i64::MIN, |bound| bound.value());
        let sql = format!(
            "insert into {} as w (ledger, hash, position, copies)
             select {ledger}, {HASH}, min({POSITION}), count(*) from {} where {POSITION} >= {bound} or {POSITION} is null group by {HASH}
             on conflict (ledger, hash) do update set copies = w.copies + excluded.copies",
            self.window(),
            staging.sql
        );
        self.session.execute(&sql, &[]).await
    }
}
