//! A connection to a SQL database, as its connector supplies it.

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tideload_common::template::BoundSql;

use super::Dialect;
use crate::batch::Encoding;
use crate::column::Column;
use crate::destination::{ForeignKey, Target, Writer};
use crate::error::{Error, Result};
use crate::plan::Plan;

/// A table that holds a load until its commit.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Staging {
    pub sql: String,
    /// It has the new target's types and durability, and is renamed into place.
    pub becomes_target: bool,
    /// Other connections can write to it.
    pub is_shared: bool,
    /// It is the target itself, or ends with the transaction.
    pub is_direct: bool,
    /// In a direct load: the rows that have been deleted from the target.
    pub removed: u64,
}

/// How long a transaction waits for another's locks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    AsConfigured,
    Briefly,
    /// As configured. It holds no lock that another task needs, so it may itself be idle for long.
    Idly,
}

/// What a user's statement gave.
#[derive(Debug, Default)]
pub struct Returned {
    pub changed: u64,
    pub first_row: Option<serde_json::Map<String, serde_json::Value>>,
}

#[derive(Clone, Debug, Default)]
pub struct Listed {
    /// Empty where the database has none.
    pub schema: String,
    pub table: String,
    /// A view or a partition: loaded only when it is named.
    pub is_view: bool,
    /// In the current schema.
    pub is_at_home: bool,
}

/// Rows with every value in its text form.
pub type Texts = Vec<Vec<Option<String>>>;

/// One connection, in the name of one attempt. Our own SQL has names in double quotes and
/// parameters as `$1`, bound as text; a session whose database wants them otherwise rewrites them.
#[async_trait]
pub trait Session: Send + Sync {
    fn dialect(&self) -> &'static dyn Dialect;

    /// The server or the file, without credentials.
    fn origin(&self) -> &str;

    /// The SQL name of one of our own tables.
    fn own_table(&self, name: &str) -> String;

    /// Gives the number of rows that it matched.
    async fn execute(&self, sql: &str, params: &[&str]) -> Result<u64>;

    async fn query(&self, sql: &str, params: &[&str]) -> Result<Texts>;

    /// In a transaction, a statement whose failure would show in the next, and so need not be waited for.
    async fn post(&self, sql: &str) -> Result<()> {
        self.execute(sql, &[]).await.map(drop)
    }

    /// Runs a user's statement.
    async fn run(&self, statement: &BoundSql) -> Result<Returned>;

    /// Runs several in their order, until one fails. Then gives its index too.
    async fn run_all(&self, statements: &[BoundSql]) -> Result<(), (usize, Error)> {
        for (index, statement) in statements.iter().enumerate() {
            self.run(statement).await.map_err(|error| (index, error))?;
        }
        Ok(())
    }

    async fn begin(&self, wait: Wait) -> Result<()>;

    /// Ends the transaction with `commit` or `rollback`.
    async fn end(&self, how: &str) -> Result<()>;

    /// Takes turns with Tideload's other writers of `name`, until the transaction ends. Says
    /// whether it could; otherwise a row of our state serves as the lock.
    async fn lock(&self, _name: &str, _shared: bool) -> Result<bool> {
        Ok(false)
    }

    /// Ends the connections of this task's attempts below `fence`, and drops what they staged, as
    /// far as the database lets us.
    async fn end_attempts(&self, fence: u32) -> Result<()>;

    /// Another connection of the same attempt, numbered from 1, if writing over several helps.
    async fn another(&self, _number: usize) -> Result<Option<Box<dyn Session>>> {
        Ok(None)
    }

    /// Makes the schema of our own tables if it is missing.
    async fn create_work_schema(&self) -> Result<()> {
        Ok(())
    }

    /// What an administrator must grant for us to use our own `tables`, if we can tell.
    fn grants(&self, _tables: &[String]) -> Option<String> {
        None
    }

    /// Our own SQL, as a person would have to type it.
    fn spelt(&self, sql: &str) -> String {
        sql.to_owned()
    }

    async fn tables(&self) -> Result<Vec<Listed>>;

    async fn foreign_keys(&self) -> Result<Vec<ForeignKey>>;

    async fn target(&self, name: &str) -> Result<Target>;

    /// As in `Destination`, like the next.
    fn awaits_each_write(&self) -> bool {
        false
    }

    fn takes(&self, _encoding: Encoding, _source: &Column, _target: &Column) -> bool {
        false
    }

    /// As in `Destination`. Then `create_staging` is called in the transaction, and may give the target itself.
    async fn takes_directly(&self, _plan: &Plan) -> Result<bool> {
        Ok(false)
    }

    /// Ends a direct `replace`, and gives the number of rows that it has removed.
    async fn replace_directly(&self, _plan: &Plan, staging: &Staging) -> Result<u64> {
        Ok(staging.removed)
    }

    /// Makes an empty table with the columns of `Plan::staged`, for up to `writers` connections.
    async fn create_staging(&self, plan: &Plan, writers: usize) -> Result<Staging>;

    async fn writers(&self, plan: &Plan, staging: &Staging, writers: usize) -> Result<Vec<Box<dyn Writer>>>;

    /// Drops the table if it is still there. What it cannot drop, a later task does.
    async fn drop_staging(&self, staging: &Staging);
}

/// Gathers rows of child schema, child table, parent schema, parent table, key's name and column,
/// in which each key's rows follow one another.
pub fn foreign_keys_of(rows: Texts) -> Vec<ForeignKey> {
    let key = |rows: &[Vec<Option<String>>]| {
        let text = |column: usize| rows[0][column].clone().unwrap_or_default();
        ForeignKey {
            child: (text(0), text(1)),
            parent: (text(2), text(3)),
            columns: rows.iter().filter_map(|row| row[5].clone()).collect(),
        }
    };
    rows.chunk_by(|one, other| one[..5] == other[..5]).map(key).collect()
}

/// Reads rows of schema, table, whether it is a view and whether it is at home, the last two as 1 or 0.
pub fn listing_of(rows: Texts) -> Vec<Listed> {
    let listed = |row: Vec<Option<String>>| {
        let [schema, table, is_view, is_at_home] = texts(&row).map(str::to_owned);
        Listed { schema, table, is_view: is_view == "1", is_at_home: is_at_home == "1" }
    };
    rows.into_iter().map(listed).collect()
}

/// A row's first values, with NULL as empty text.
pub fn texts<const N: usize>(row: &[Option<String>]) -> [&str; N] {
    std::array::from_fn(|column| row.get(column).and_then(Option::as_deref).unwrap_or_default())
}
