//! What a connector provides to be read from.

use std::sync::Arc;

use async_trait::async_trait;
use futures::stream::BoxStream;
use tideload_common::position::Position;
use tideload_common::template::BoundSql;

use crate::batch::{Batch, Encoding};
use crate::column::Column;
use crate::error::Result;

/// Rows that can be read side by side with the source's other parts.
pub type Part = BoxStream<'static, Result<Batch>>;

/// What a database source selects, with its templates rendered.
#[derive(Clone, Debug)]
pub struct Selection {
    pub relation: Relation,
    pub filter: Option<BoundSql>,
}

#[derive(Clone, Debug)]
pub enum Relation {
    Table(String),
    Query(BoundSql),
}

impl Selection {
    /// The `from` item, given the table's SQL name, and the filter. `hole` spells the nth value.
    pub fn sql(&self, table: &str, hole: impl Fn(usize) -> String) -> (String, String) {
        let (from, before) = match &self.relation {
            Relation::Table(_) => (table.to_owned(), 0),
            // The line breaks end a trailing comment.
            Relation::Query(query) => (format!("({}\n) as source", query.with(&hole)), query.values.len()),
        };
        let filter = self.filter.as_ref().map(|filter| format!("({}\n)", filter.with(|n| hole(before + n))));
        (from, filter.unwrap_or_else(|| "1 = 1".to_owned()))
    }

    pub fn values(&self) -> Vec<Option<String>> {
        let query = match &self.relation {
            Relation::Table(_) => None,
            Relation::Query(query) => Some(query),
        };
        query.into_iter().chain(&self.filter).flat_map(|sql| sql.values.clone()).collect()
    }

    /// Says which rows are selected, apart from white space.
    pub fn identity(&self, table: &str) -> String {
        let (from, filter) = self.sql(table, |n| format!("${n}"));
        let words: Vec<&str> = from.split_whitespace().chain(filter.split_whitespace()).collect();
        format!("{} {}", words.join(" "), serde_json::Value::from(self.values()))
    }
}

/// What is known of a source before it is read.
#[derive(Clone, Debug, Default)]
pub struct Shape {
    /// For people: a table, a file or a pattern.
    pub name: String,
    /// The server, file or folder, without credentials.
    pub origin: String,
    /// The table or files there.
    pub relation: String,
    /// Changes when other rows are selected.
    pub selection: String,
    /// Equal to a target's `identity` if they are one table.
    pub identity: Option<String>,
    pub columns: Vec<Column>,
    /// The primary key, as indexes into `columns`.
    pub key: Vec<usize>,
    /// What it can yield besides Arrow.
    pub encoding: Option<Encoding>,
    /// How many parts are worth reading side by side.
    pub parts: usize,
}

#[derive(Clone, Debug)]
pub struct Read {
    /// Which of the source's columns, in order.
    pub indexes: Vec<usize>,
    /// Those columns, each with the kind that it must arrive in.
    pub columns: Arc<[Column]>,
    /// For each, whether that kind is just the source's own guess, and so must not change a value's spelling.
    pub guessed: Vec<bool>,
    pub encoding: Encoding,
    /// Whether rows in another encoding than Arrow end with their place.
    pub places: bool,
    /// Rows below this position in this column are not needed. A source may yield them anyway.
    pub since: Option<(usize, Position)>,
    /// At most this many parts.
    pub parts: usize,
}

#[async_trait]
pub trait Source: Send + Sync {
    fn shape(&self) -> &Shape;

    /// Starts reading. Together the parts hold each row once, as of one moment.
    async fn read(&mut self, read: Read) -> Result<Vec<Part>>;

    /// Called when a value did not fit. If the types were guessed, decides them from the whole
    /// input, and says whether reading again can now end differently.
    async fn reconsider(&mut self) -> Result<bool> {
        Ok(false)
    }

    /// A row's place, in words.
    fn describe(&self, place: i64) -> String {
        match crate::batch::split_place(place) {
            (0, number) => format!("{}, row {number}", self.shape().name),
            (part, number) => format!("{}, row {number} of part {}", self.shape().name, part + 1),
        }
    }

    /// What a person should know of the read that has just ended.
    fn notes(&self) -> Vec<String> {
        Vec::new()
    }

    /// The source's clock, in microseconds since 1970.
    async fn clock(&self) -> Result<i64> {
        Ok(chrono::Utc::now().timestamp_micros())
    }

    /// A view of the transactions that may still commit rows with a low value in `column`.
    fn transactions(&self, _column: usize) -> Option<&dyn Transactions> {
        None
    }
}

/// In a list of open transactions: one that may be any that was open before.
pub const ANYONE: &str = "*";

#[async_trait]
pub trait Transactions: Send + Sync {
    /// The highest committed position in `column` from `since` up to `ceiling`.
    async fn highest(
        &self,
        column: usize,
        since: Option<Position>,
        ceiling: Position,
    ) -> Result<Option<Position>>;

    /// Names for the transactions that are open now. A name that has gone does not come back.
    async fn open(&self) -> Result<Vec<String>>;
}
