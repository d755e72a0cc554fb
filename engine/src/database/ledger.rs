//! `_tideload_window`: how many copies of each row in the window an `append` target already has.
//! Each commit adds rows for what it appended, so a hash's count is a sum.

use super::{Database, EARLIER_HASH, HASH, PLACE, POSITION};
use crate::error::Result;
use crate::incremental::Advance;

impl Database {
    /// Removes from staging the rows that the ledger counts, and gives their number. Afterwards the
    /// ledger counts the next window.
    pub(super) async fn keep_surplus(&self, advance: &Advance, staging: &str) -> Result<u64> {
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
                    self.execute(&format!(
                        "delete from {} where ledger = {ledger} and position < {}",
                        self.window(),
                        bound.value()
                    ))
                    .await?;
                }
            }
        }
        self.clear_ledger(advance.stored_ledger.filter(|&stored| Some(stored) != advance.ledger)).await?;
        Ok(known)
    }

    pub(super) async fn clear_ledger(&self, ledger: Option<i64>) -> Result<()> {
        if let Some(ledger) = ledger {
            self.execute(&format!("delete from {} where ledger = {ledger}", self.window())).await?;
        }
        Ok(())
    }

    async fn remove_counted(&self, ledger: i64, hash: &str, staging: &str) -> Result<u64> {
        // A subquery, not a join: its plan does not depend on statistics that neither table has.
        let counted = format!(
            "select {PLACE} from (select {PLACE}, {hash}, row_number() over (partition by {hash} order by {PLACE}) as nth from {staging}) s
             where nth <= (select sum(copies) from {} w where w.ledger = {ledger} and w.hash = s.{hash})",
            self.window()
        );
        self.execute(&self.dialect().delete_chosen(staging, PLACE, &counted)).await
    }

    async fn count_staged(&self, ledger: i64, advance: &Advance, staging: &str) -> Result<u64> {
        let in_window = advance
            .watermark
            .bound
            .map(|bound| format!("where {POSITION} >= {} or {POSITION} is null", bound.value()));
        self.execute(&format!(
            "insert into {} (ledger, hash, turn, position, copies) select {ledger}, {HASH}, {}, min({POSITION}), count(*) from {staging} {} group by {HASH}",
            self.window(),
            advance.next_version,
            in_window.unwrap_or_default()
        ))
        .await
    }
}
