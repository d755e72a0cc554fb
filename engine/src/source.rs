//! What a connector provides to be read from.

use std::sync::Arc;

use async_trait::async_trait;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use serde_json::Value;
use tideload_common::definition::{self, Connection};
use tideload_common::position::Position;
use tideload_common::template::{self, BoundSql};

use crate::batch::{BATCH_BYTES, Batch, Encoding, Rows};
use crate::column::Column;
use crate::destination::Target;
use crate::error::Result;
use crate::transform::Stage;

/// Rows that can be read side by side with the source's other parts.
pub type Part = BoxStream<'static, Result<Batch>>;

/// Parts that each call `next`, on a thread where it may block, until that gives nothing.
pub fn blocking_parts(
    count: usize,
    next: impl Fn() -> Result<Option<Rows>> + Send + Sync + 'static,
) -> Vec<Part> {
    let next = Arc::new(next);
    let part = |_| {
        stream::try_unfold(next.clone(), async |next| {
            let call = next.clone();
            Ok(tokio::task::spawn_blocking(move || call()).await??.map(|rows| (Batch::Arrow(rows), next)))
        })
        .boxed()
    };
    (0..count).map(part).collect()
}

/// The same rows in batches of `count`, as far as those stay small.
pub fn gathered(part: Part, count: Option<usize>) -> Part {
    let Some(count) = count else { return part };
    stream::try_unfold((part.fuse(), None), move |(mut part, left): (_, Option<Rows>)| async move {
        let mut held = Vec::from_iter(left);
        let (mut rows, mut bytes) = (held.iter().map(|rows| rows.places.len()).sum::<usize>(), 0);
        while rows < count
            && bytes < 8 * BATCH_BYTES
            && let Some(batch) = part.next().await
        {
            let more = held.push_mut(batch?.into_rows()?);
            (rows, bytes) = (rows + more.places.len(), bytes + more.size());
        }
        let Some(mut all) = Rows::concat(held)? else { return Ok(None) };
        let left = (rows > count).then(|| all.split_off(count));
        Ok(Some((Batch::Arrow(all), (part, left))))
    })
    .boxed()
}

/// The rows of all parts, one part after another.
pub fn rows_of(parts: Vec<Part>) -> BoxStream<'static, Result<Rows>> {
    stream::iter(parts).flatten().map(|batch| batch?.into_rows()).boxed()
}

/// What a database source selects, with its templates rendered.
#[derive(Clone, Debug)]
pub struct Selection {
    pub relation: Relation,
    pub filter: Option<BoundSql>,
    /// None of its SQL is the user's.
    pub is_plain: bool,
}

#[derive(Clone, Debug)]
pub enum Relation {
    Table(String),
    Query(BoundSql),
}

impl Selection {
    /// `None` if `from` is of files. A table that is one of the connection's `views` is that query.
    pub fn of(
        from: &definition::Source,
        connection: &Connection,
        context: &Value,
    ) -> Result<Option<Self>, String> {
        let sql =
            |template: Option<&String>| template.map(|sql| template::render_sql(sql, context)).transpose();
        let table = from.table.as_ref().map(|table| template::render(table, context)).transpose()?;
        let view = table.as_ref().and_then(|table| connection.views.get(table.trim_matches('"')));
        let relation = sql(view.or(from.query.as_ref()))?.map(Relation::Query).or(table.map(Relation::Table));
        let filter = sql(from.filter.as_ref())?;
        let is_plain = filter.is_none() && matches!(relation, Some(Relation::Table(_)));
        Ok(relation.map(|relation| Self { relation, filter, is_plain }))
    }

    /// Only those of its rows that meet a `condition` of ours.
    pub fn within(self, condition: &BoundSql) -> Self {
        let filter =
            self.filter.map(|own| own.within("(", "\n) and ")).unwrap_or_default().followed_by(condition);
        Self { filter: Some(filter), ..self }
    }

    /// The `from` item, given the table's SQL name, and the filter. `hole` spells the nth value.
    pub fn sql(&self, table: &str, hole: impl Fn(usize) -> String) -> (String, String) {
        let (from, before) = match &self.relation {
            Relation::Table(_) => (table.to_owned(), 0),
            // The line breaks end a trailing comment.
            Relation::Query(query) => (format!("({}\n) source", query.with(&hole)), query.values.len()),
        };
        let filter = self.filter.as_ref().map(|filter| format!("({}\n)", filter.with(|n| hole(before + n))));
        (from, filter.unwrap_or_else(|| "1 = 1".to_owned()))
    }

    pub fn values(&self) -> Vec<Option<String>> {
        self.parts().flat_map(|sql| sql.values.clone()).collect()
    }

    /// The SQL that the user wrote.
    pub fn parts(&self) -> impl Iterator<Item = &BoundSql> {
        let query = match &self.relation {
            Relation::Table(_) => None,
            Relation::Query(query) => Some(query),
        };
        query.into_iter().chain(&self.filter)
    }

    /// Says which rows are selected, apart from white space.
    pub fn identity(&self, table: &str) -> String {
        let (from, filter) = self.sql(table, |n| format!("${n}"));
        let words: Vec<&str> = from.split_whitespace().chain(filter.split_whitespace()).collect();
        format!("{} {}", words.join(" "), Value::from(self.values()))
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
    /// The files that it reads, or would read if they were there.
    pub files: Option<glob::Pattern>,
    /// As in `Target`.
    pub incarnation: String,
    pub columns: Vec<Column>,
    /// Their kinds are the source's word, not our guess.
    pub is_typed: bool,
    /// The primary key, as indexes into `columns`.
    pub key: Vec<usize>,
    /// What it can yield besides Arrow.
    pub encoding: Option<Encoding>,
    /// How much of the step's `from` it has seen to itself.
    pub stage: Stage,
    /// The values that one read may have in `among`, if more than the thousand that every database takes.
    pub most_sought: usize,
    /// How many parts are worth reading side by side.
    pub parts: usize,
}

impl Shape {
    /// A query's, until more is known.
    pub fn at(origin: &str) -> Self {
        Self {
            name: "the query".to_owned(),
            origin: origin.to_owned(),
            is_typed: true,
            stage: Stage::Selected,
            parts: 1,
            ..Self::default()
        }
    }

    pub fn with_table(self, table: Target) -> Self {
        let Target { name, identity, incarnation, columns, primary_key, .. } = table.clone();
        Self { relation: table.sql(), name, identity, incarnation, columns, key: primary_key, ..self }
    }

    pub fn visible(&self) -> impl Iterator<Item = (usize, &Column)> {
        self.columns.iter().enumerate().filter(|(_, column)| !column.is_hidden)
    }

    /// All columns, each in its own kind.
    pub fn whole(&self) -> Read {
        Read {
            guessed: vec![!self.is_typed; self.columns.len()],
            ..Read::of(self.columns.iter().cloned().enumerate())
        }
    }

    /// Where the key's columns are among those of `read`.
    pub fn key_in(&self, read: &Read) -> Vec<usize> {
        self.key.iter().filter_map(|key| read.indexes.iter().position(|index| index == key)).collect()
    }

    /// Whether what is written to `target` would be read.
    pub fn includes(&self, target: &Target) -> bool {
        let options = glob::MatchOptions {
            require_literal_separator: true,
            case_sensitive: false,
            ..glob::MatchOptions::new()
        };
        let is_read =
            |path: &String| self.files.as_ref().is_some_and(|files| files.matches_with(path, options));
        target
            .identity
            .as_ref()
            .is_some_and(|identity| self.identity.as_ref() == Some(identity) || is_read(identity))
    }
}

#[derive(Clone, Debug, Default)]
pub struct Read {
    /// Which of the source's columns, in order.
    pub indexes: Vec<usize>,
    /// Those columns, each with the kind that it must arrive in.
    pub columns: Arc<[Column]>,
    /// For each, whether that kind is just the source's own guess, and so must not change a value's spelling.
    pub guessed: Vec<bool>,
    pub encoding: Encoding,
    /// Rows in another encoding than Arrow end with their place, to which this is added.
    pub places: Option<i64>,
    /// Rows below this position in this column are not needed. A source may yield them anyway.
    pub since: Option<(usize, Position)>,
    /// Only rows with one of these values, in their text form, in each of these columns are needed.
    pub among: Vec<(usize, Vec<String>)>,
    /// At most this many parts.
    pub parts: usize,
}

impl Read {
    /// The conditions of `among`, for the columns that `name` spells, and the values for their holes.
    /// `hole` spells the nth of those, from 1.
    pub fn conditions_among(
        &self,
        name: impl Fn(usize) -> Option<String>,
        hole: impl Fn(usize) -> String,
    ) -> (Vec<String>, Vec<(usize, &str)>) {
        let (mut conditions, mut values) = (Vec::new(), Vec::new());
        for (name, index, texts) in
            self.among.iter().filter_map(|(index, texts)| Some((name(*index)?, *index, texts)))
        {
            let holes: Vec<String> = (1..=texts.len()).map(|nth| hole(values.len() + nth)).collect();
            conditions.push(format!("{name} in ({})", holes.join(", ")));
            values.extend(texts.iter().map(|text| (index, text.as_str())));
        }
        (conditions, values)
    }

    /// All rows of these columns, each by its index, in one part.
    pub fn of(columns: impl IntoIterator<Item = (usize, Column)>) -> Self {
        let (indexes, columns): (Vec<_>, Vec<_>) = columns.into_iter().unzip();
        Self {
            guessed: vec![false; indexes.len()],
            indexes,
            columns: columns.into(),
            parts: 1,
            ..Self::default()
        }
    }
}

#[async_trait]
pub trait Source: Send + Sync {
    fn shape(&self) -> &Shape;

    /// Is told early of the `parts` that it will be read in.
    fn expect_read(&self, _parts: usize) {}

    /// Starts reading. Together the parts hold each row once, as of one moment.
    async fn read(&mut self, read: Read) -> Result<Vec<Part>>;

    /// Called when a value did not fit. If the types were guessed, decides them from the whole
    /// input, and says whether reading again can now end differently.
    async fn reconsider(&mut self) -> Result<bool> {
        Ok(false)
    }

    /// What puts a row's place into words, also after the source has been closed.
    fn places(&self) -> Places {
        let name = self.shape().name.clone();
        Arc::new(move |place| match crate::batch::split_place(place) {
            (0, number) => format!("{name}, row {number}"),
            (part, number) => format!("{name}, row {number} of lane {}", part + 1),
        })
    }

    /// The records of the last read, if the source can find them again.
    fn originals(&self) -> Option<Box<dyn Originals>> {
        None
    }

    /// The most digits after the point that a column of decimals is thought to have.
    fn scale(&self, _column: usize) -> u8 {
        0
    }

    /// What a person should know of the read that has just ended.
    fn notes(&self) -> Vec<String> {
        Vec::new()
    }

    /// In the source's own SQL, a condition that keeps at least the rows from `bound` on, if it has one.
    fn window(&self, _column: usize, _bound: Position) -> Option<String> {
        None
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

pub type Places = Arc<dyn Fn(i64) -> String + Send + Sync>;

/// A record as its source has it, in JSON.
#[derive(Default)]
pub struct Original {
    /// An object, unless it could not be told into columns.
    pub record: String,
    /// An object with what only the whole source knows: hidden columns, and what its spellings mean.
    pub meaning: Option<String>,
    /// Its text may stand for numbers.
    pub is_spelt: bool,
    /// A string in it is one of JSON, and not text that may spell JSON.
    pub is_json: bool,
}

pub trait Originals: Send {
    /// Is asked for rising places, and may block.
    fn at(&mut self, place: i64) -> Result<Original>;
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
