//! Any SQL database as a destination. The commit, the merge and our own tables are written here
//! once; a connector supplies a `Session` and its `Dialect`.

mod blame;
mod commit;
mod ledger;
mod merge;
mod name;
mod session;
mod state;
mod statement;

use std::sync::Arc;

use async_trait::async_trait;
pub use name::{TableName, quote, quoted_list};
pub use session::{Dialect, Returned, Session, Staging, Wait};
pub use state::SpentMarks;

use crate::attempt::Attempt;
use crate::batch::Encoding;
use crate::column::Column;
use crate::destination::{Commit, Destination, Planned, Target, Writer};
use crate::error::{Error, Result};
use crate::incremental::Watermark;
use crate::outcome::Outcome;
use crate::plan::Plan;

/// The standard's codes, which connectors give these errors whatever their database calls them.
pub const MISSING_TABLE: &str = "42P01";
pub const NO_PRIVILEGE: &str = "42501";
pub const FOREIGN_KEY: &str = "23503";

pub struct Database {
    session: Box<dyn Session>,
    attempt: Arc<Attempt>,
    spent_marks: SpentMarks,
    staging: Option<Staging>,
}

impl Database {
    pub fn new(session: Box<dyn Session>, attempt: Arc<Attempt>, spent_marks: SpentMarks) -> Self {
        Self { session, attempt, spent_marks, staging: None }
    }

    /// Ends the connections of this task's attempts below `fence`, where the database lets us.
    pub async fn end_attempts(&self, fence: u32) -> Result<()> {
        fail::fail_point!("unfenced", |_| Ok(()));
        self.session.end_attempts(fence).await
    }

    async fn transaction<T>(&self, wait: Wait, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.session.begin(wait).await?;
        match work.await {
            Ok(value) => self.session.end("commit").await.map(|()| value),
            Err(error) => {
                // If this fails the connection is gone, and the transaction with it.
                let _ = self.session.end("rollback").await;
                Err(error)
            }
        }
    }

    async fn has_rows(&self, table: &str) -> Result<bool> {
        Ok(!self.session.query(&format!("select 1 from {table} limit 1"), &[]).await?.is_empty())
    }
}

#[async_trait]
impl Destination for Database {
    async fn fence(&mut self, fence: u32) -> Result<Option<Outcome>> {
        self.end_attempts(fence).await?;
        self.prepare_state().await?;
        self.transaction(Wait::Briefly, self.raise_fence(fence)).await
    }

    async fn target(&self, name: &str) -> Result<Target> {
        self.prepare_state().await?;
        self.session.target(name).await
    }

    async fn is_empty(&self, target: &Target) -> Result<bool> {
        Ok(!target.exists || !self.has_rows(&target.sql()).await?)
    }

    async fn watermark(&self, key: &str) -> Result<Option<(Watermark, i64)>> {
        self.read_watermark(key).await
    }

    fn column_for(&self, source: &Column, existing: Option<&Column>) -> Result<Planned> {
        self.session.dialect().column_for(source, existing)
    }

    fn takes(&self, encoding: Encoding, source: &Column, target: &Column) -> bool {
        self.session.dialect().takes(encoding, source, target)
    }

    async fn stage(&mut self, plan: &Plan, writers: usize) -> Result<Vec<Box<dyn Writer>>> {
        let staging = self.staging.insert(self.session.create_staging(plan, writers).await?);
        self.session.writers(plan, staging, writers).await
    }

    async fn commit(&mut self, plan: &Plan, commit: Commit) -> Result<Outcome> {
        let staging = self.staging.as_ref().ok_or_else(|| Error::internal("nothing was staged"))?;
        self.commit_with_mark(self.write_import(plan, staging, commit)).await
    }

    async fn discard(&mut self) {
        if let Some(staging) = self.staging.take() {
            self.session.drop_staging(&staging).await;
        }
    }
}

impl Target {
    /// The table's name in SQL.
    pub fn sql(&self) -> String {
        self.schema.iter().chain([&self.table]).map(|part| quote(part)).collect::<Vec<_>>().join(".")
    }
}
