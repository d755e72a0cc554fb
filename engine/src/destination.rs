//! What a connector provides to be written to. A destination stages rows where no reader sees
//! them, then commits them with the watermark and the task's mark, all or nothing.

use async_trait::async_trait;

use crate::batch::{Batch, Encoding};
use crate::column::Column;
use crate::error::Result;
use crate::incremental::{Advance, Watermark};
use crate::outcome::Outcome;
use crate::plan::Plan;

/// The table that a load writes, which may not exist yet.
#[derive(Clone, Debug, Default)]
pub struct Target {
    /// For people, and for telling targets of one destination apart.
    pub name: String,
    /// The schema, where the database has them.
    pub schema: Option<String>,
    pub table: String,
    pub exists: bool,
    /// Equal to a source's `identity` if they are one table.
    pub identity: Option<String>,
    pub columns: Vec<Column>,
    /// As indexes into `columns`, like the following.
    pub primary_key: Vec<usize>,
    /// The column sets that an index keeps unique, the primary key among them.
    pub unique: Vec<Vec<usize>>,
    /// Columns that the database computes.
    pub generated: Vec<usize>,
    /// Columns that number their rows, each with its sequence.
    pub numbered: Vec<(usize, String)>,
}

/// What a commit records besides the staged rows.
pub struct Commit {
    /// With `counts.read`; the destination accounts for those rows.
    pub outcome: Outcome,
    pub advance: Option<Advance>,
}

#[async_trait]
pub trait Destination: Send + Sync {
    /// Makes sure that no attempt numbered below `fence` will commit, and gives the outcome of
    /// the one that did, if any.
    async fn fence(&mut self, fence: u32) -> Result<Option<Outcome>>;

    async fn target(&self, name: &str) -> Result<Target>;

    async fn is_empty(&self, target: &Target) -> Result<bool>;

    /// The stored watermark and its version.
    async fn watermark(&self, key: &str) -> Result<Option<(Watermark, i64)>>;

    /// The column that takes `source`: `existing`, or one to create. Its kind is the one in which
    /// values must arrive; `guessed` says whether that is just the source's.
    fn column_for(&self, source: &Column, existing: Option<&Column>) -> Result<Planned>;

    /// Whether rows in `encoding` can go from `source` to `target` as they are.
    fn takes(&self, encoding: Encoding, source: &Column, target: &Column) -> bool;

    /// Opens from one to `writers` ways into a new staging area.
    async fn stage(&mut self, plan: &Plan, writers: usize) -> Result<Vec<Box<dyn Writer>>>;

    /// Commits what was staged. Fails with nothing written if the attempt has been fenced or the
    /// watermark has moved. The attempt is in doubt from the moment that the commit is sent.
    async fn commit(&mut self, plan: &Plan, commit: Commit) -> Result<Outcome>;

    /// Removes what was staged and not committed, as far as it can.
    async fn discard(&mut self);
}

pub struct Planned {
    pub column: Column,
    pub guessed: bool,
}

#[async_trait]
pub trait Writer: Send {
    /// Takes rows with the columns of `Plan::staged`.
    async fn write(&mut self, batch: Batch) -> Result<()>;

    /// Ends the writing, and says how many rows the destination has received.
    async fn finish(self: Box<Self>) -> Result<u64>;
}
