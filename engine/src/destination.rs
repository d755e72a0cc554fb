//! What a connector provides to be written to. A destination stages rows where no reader sees
//! them, then commits them with the watermark and the task's mark, all or nothing.

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::batch::{Batch, Encoding};
use crate::checks::Checks;
use crate::column::Column;
use crate::error::{Error, Result};
use crate::incremental::{Advance, Watermark};
use crate::outcome::Outcome;
use crate::plan::Plan;
use crate::rejects::{Reject, Rejects};

/// The table or file that a load writes, which may not exist yet.
#[derive(Clone, Debug, Default)]
pub struct Target {
    /// For people.
    pub name: String,
    /// Tells it from the destination's other targets, the same in every run.
    pub key: String,
    /// The schema, where the database has them.
    pub schema: Option<String>,
    pub table: String,
    pub exists: bool,
    /// A table's is equal to a source's if they are one. A file's is its path.
    pub identity: Option<String>,
    /// Changes when the table is made anew, and perhaps at other times.
    pub incarnation: String,
    /// None where it takes whatever comes.
    pub columns: Vec<Column>,
    /// As indexes into `columns`, like the following.
    pub primary_key: Vec<usize>,
    /// The column sets that an index keeps unique, the primary key among them.
    pub unique: Vec<Vec<usize>>,
    /// The columns of every index.
    pub indexed: Vec<Vec<usize>>,
    /// Columns that the database computes.
    pub generated: Vec<usize>,
    /// Columns that number their rows, each with its sequence if it has one.
    pub numbered: Vec<(usize, String)>,
}

impl Target {
    pub fn named(schema: Option<String>, table: String, name: String) -> Self {
        Self { key: name.clone(), name, schema, table, ..Self::default() }
    }

    /// The key of the memo that names the last run to refresh it.
    pub fn refresh_memo(&self) -> String {
        format!("refresh of {}", self.key)
    }

    pub fn has_columns(&self) -> bool {
        !self.columns.is_empty()
    }

    /// Notes an index on `columns`.
    pub fn add_index(&mut self, columns: Vec<usize>, is_unique: bool, is_primary: bool) {
        if is_primary {
            self.primary_key.clone_from(&columns);
        }
        self.unique.extend(is_unique.then(|| columns.clone()));
        self.indexed.push(columns);
    }
}

/// A foreign key. Its tables are each a schema, perhaps empty, and a name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ForeignKey {
    pub child: (String, String),
    pub columns: Vec<String>,
    pub parent: (String, String),
}

/// One table that has been staged, and what its commit records.
pub struct Load {
    pub plan: Plan,
    /// With `counts.read`; the destination accounts for those rows.
    pub outcome: Outcome,
    pub advance: Option<Advance>,
    /// What to `remember`, and under which key.
    pub memo: Option<(String, String)>,
    /// The run for whose `--full-refresh` this load replaces the target. Only one load of a run may.
    pub refresh: Option<String>,
    pub swap: Option<Swap>,
    pub checks: Checks,
    pub rejects: Option<Rejects>,
}

impl Load {
    pub fn replays_with(&self, other: &Self) -> bool {
        let [own, others] =
            [self, other].map(|load| Some(&load.rejects.as_ref()?.replayed.as_ref()?.rejects));
        own.zip(others).is_some_and(|(own, others)| std::sync::Arc::ptr_eq(own, others))
    }
}

/// Memos that a commit writes, if the one under `key` is still as the load found it.
#[derive(Serialize, Deserialize)]
pub struct Swap {
    pub key: String,
    pub expected: Option<String>,
    pub memos: Vec<(String, String)>,
}

impl Swap {
    pub fn check(&self, found: Option<&String>) -> Result<()> {
        if found == self.expected.as_ref() {
            Ok(())
        } else {
            Err(Error::unavailable("another run has loaded files meanwhile").help("run it again"))
        }
    }
}

#[async_trait]
pub trait Destination: Send + Sync {
    /// Makes sure that no attempt numbered below `fence` will commit, and gives the outcome of
    /// the one that did, if any.
    async fn fence(&mut self, fence: u32) -> Result<Option<Outcome>>;

    /// What an earlier attempt has left to finish, finished. The source is then not read.
    async fn resume(&mut self) -> Result<Option<Outcome>> {
        Ok(None)
    }

    /// Gets ready what every load needs, while the source is being opened.
    async fn prepare(&self) -> Result<()> {
        Ok(())
    }

    async fn target(&self, name: &str) -> Result<Target>;

    async fn is_empty(&self, target: &Target) -> Result<bool>;

    /// Whether the target has a row with `value` in `column`.
    async fn holds(&self, _target: &Target, _column: &str, _value: &str) -> Result<bool> {
        Ok(true)
    }

    /// The stored watermark and its version.
    async fn watermark(&self, key: &str) -> Result<Option<(Watermark, i64)>>;

    async fn recall(&self, key: &str) -> Result<Option<String>>;

    async fn remember(&self, key: &str, body: &str) -> Result<()>;

    async fn foreign_keys(&self) -> Result<Vec<ForeignKey>> {
        Ok(Vec::new())
    }

    /// The keys of the open rejects that have the job, the step and the target of `like`.
    async fn rejected_keys(&self, _like: &Reject) -> Result<crate::rejects::OpenKeys> {
        Ok(Default::default())
    }

    /// Whether a lane is idle for a round trip with each write, so that more lanes than cores pay off.
    fn awaits_each_write(&self) -> bool {
        false
    }

    /// The most bytes in a target's name.
    fn longest_name(&self) -> usize;

    /// Whether columns whose names differ only in letter case are one.
    fn folds_names(&self) -> bool;

    /// The column that takes `source`: `existing`, or one to create. Its kind is the one in which
    /// values must arrive; `guessed` says whether that is just the source's. `indexed` is the
    /// number of columns in the widest index that it will be part of.
    fn column_for(&self, source: &Column, existing: Option<&Column>, indexed: usize) -> Result<Planned>;

    /// Changes the types of a new table's `columns`, apart from the `indexed` ones, if its rows would be too wide.
    fn fit_row(&self, _columns: &mut [Column], _indexed: &[usize]) {}

    /// Whether rows in `encoding` can go from `source` to `target` as they are.
    fn takes(&self, _encoding: Encoding, _source: &Column, _target: &Column) -> bool {
        false
    }

    /// Whether rows that need nothing of staging can be written as they come, in the commit's transaction.
    async fn takes_directly(&self, _plan: &Plan) -> Result<bool> {
        Ok(false)
    }

    /// Opens from one to `writers` ways into a new staging area, in place of the one that the
    /// plan's slot may have had.
    async fn stage(
        &mut self,
        plan: &Plan,
        advance: Option<&Advance>,
        writers: usize,
    ) -> Result<Vec<Box<dyn Writer>>>;

    /// Commits what was staged, slot by slot. Fails with nothing written if the attempt has been
    /// fenced or a watermark has moved. The attempt is in doubt from the moment that the commit is sent.
    async fn commit(&mut self, loads: Vec<Load>) -> Result<Outcome>;

    /// Removes what was staged and not committed, as far as it can.
    async fn discard(&mut self);
}

pub struct Planned {
    pub column: Column,
    pub guessed: bool,
}

#[async_trait]
pub trait Writer: Send {
    /// Takes rows with the columns of `Plan::staged`. Where the plan rejects, it takes none if it names a bad one.
    async fn write(&mut self, batch: Batch) -> Result<()>;

    /// How many rows it would like at once, where each write waits for the server.
    fn wanted_rows(&self) -> Option<usize> {
        None
    }

    /// Ends the writing, and says how many rows the destination has received.
    async fn finish(self: Box<Self>) -> Result<u64>;
}
