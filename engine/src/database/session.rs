//! What a SQL database's connector supplies: a connection, and the few places where its SQL differs.

use async_trait::async_trait;
use tideload_common::template::BoundSql;

use crate::batch::Encoding;
use crate::column::Column;
use crate::destination::{Planned, Target, Writer};
use crate::error::Result;
use crate::plan::Plan;

/// A table that holds a load until its commit.
#[derive(Clone, Debug)]
pub struct Staging {
    pub sql: String,
    /// It has the new target's types and durability, and is renamed into place.
    pub becomes_target: bool,
    /// Other connections can write to it.
    pub is_shared: bool,
}

/// How long a transaction waits for another's locks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    AsConfigured,
    Briefly,
}

/// What a user's statement gave.
#[derive(Debug, Default)]
pub struct Returned {
    pub changed: u64,
    pub first_row: Option<serde_json::Map<String, serde_json::Value>>,
}

/// One connection, in the name of one attempt. Parameters are `$1`, `$2`, and bound as text.
#[async_trait]
pub trait Session: Send + Sync {
    fn dialect(&self) -> &'static dyn Dialect;

    /// The SQL name of one of our own tables.
    fn own_table(&self, name: &str) -> String;

    /// Gives the number of rows changed.
    async fn execute(&self, sql: &str, params: &[&str]) -> Result<u64>;

    /// Gives every value in its text form.
    async fn query(&self, sql: &str, params: &[&str]) -> Result<Vec<Vec<Option<String>>>>;

    /// Runs a user's statement.
    async fn run(&self, statement: &BoundSql) -> Result<Returned>;

    async fn begin(&self, wait: Wait) -> Result<()>;

    /// Ends the transaction with `commit` or `rollback`.
    async fn end(&self, how: &str) -> Result<()>;

    /// Takes turns with Tideload's other writers of `name`, until the transaction ends.
    async fn lock(&self, name: &str, shared: bool) -> Result<()>;

    /// Ends the connections of this task's attempts below `fence`, and drops what they staged.
    async fn end_attempts(&self, fence: u32) -> Result<()>;

    /// Makes the schema of our own tables if it is missing.
    async fn create_work_schema(&self) -> Result<()>;

    /// What an administrator must grant for us to use our own `tables`, if the database has grants.
    fn grants(&self, tables: &str) -> Option<String>;

    async fn target(&self, name: &str) -> Result<Target>;

    /// Makes an empty table with the columns of `Plan::staged`, for up to `writers` connections.
    async fn create_staging(&self, plan: &Plan, writers: usize) -> Result<Staging>;

    async fn writers(&self, plan: &Plan, staging: &Staging, writers: usize) -> Result<Vec<Box<dyn Writer>>>;

    /// Drops the table if it is still there. What it cannot drop, a later task does.
    async fn drop_staging(&self, staging: &Staging);

    /// Moves the target's sequences past the numbers that were loaded.
    async fn renumber(&self, plan: &Plan) -> Result<()>;
}

pub trait Dialect: Send + Sync {
    /// As in `Destination`.
    fn column_for(&self, source: &Column, existing: Option<&Column>) -> Result<Planned>;

    /// As in `Destination`.
    fn takes(&self, _encoding: Encoding, _source: &Column, _target: &Column) -> bool {
        false
    }

    /// The type of text that sorts by its bytes.
    fn name_type(&self) -> &'static str;

    fn bytes_type(&self) -> &'static str;

    /// The start of an insert that writes the values given and fails rather than skip a row.
    fn insert_into(&self, table: &str, columns: &str) -> String;

    /// The start of an update that fails rather than skip a row.
    fn update(&self) -> &'static str;

    /// The staged `value`, in the type of its target `column`.
    fn cast(&self, value: &str, column: &Column) -> String;

    /// A condition that holds if `cast` would round or cut `value`, where it can.
    fn cast_alters(&self, _value: &str, _column: &Column) -> Option<String> {
        None
    }

    /// A condition that holds if any pair of values differs at all, whatever the collation.
    fn differ(&self, pairs: &[(String, String)]) -> String;

    /// What makes joins on the staged `key` fast.
    fn prepare_join(&self, staging: &str, key: &str) -> String;
}
