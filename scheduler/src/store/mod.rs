//! The scheduler's database, SQLite or PostgreSQL, under the same SQL. Only the lock, the clock and
//! the binding of lists differ, and those are in `postgres` and `sqlite`.

mod migrate;
mod postgres;
mod queries;
mod sqlite;
mod tables;

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde::de::DeserializeOwned;
use sqlx::pool::PoolConnection;
use sqlx::postgres::PgRow;
use sqlx::sqlite::SqliteRow;
use sqlx::{AssertSqlSafe, PgPool, Postgres, Row as _, Sqlite, SqlitePool};
pub use tables::{Table, Writes};

use crate::time::Time;

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("{0}")]
    Database(#[from] sqlx::Error),
    #[error("a stored record is damaged: {0}")]
    Damaged(#[from] serde_json::Error),
    #[error("{0}")]
    Unavailable(&'static str),
    #[error("the store has format {0}, and this release reads up to format {known}; upgrade Tideload", known = migrate::MIGRATIONS.len())]
    Newer(usize),
    /// Waiting will not help.
    #[error("{0}")]
    Unusable(String),
}

pub type Result<T, E = StoreError> = std::result::Result<T, E>;

pub struct Store {
    pool: Pool,
    /// Without credentials.
    pub name: String,
    is_migrated: AtomicBool,
}

enum Pool {
    Postgres(PgPool),
    Sqlite(SqlitePool),
}

impl Store {
    /// A store that ends with the process.
    pub fn in_memory() -> Self {
        Self::of(Pool::Sqlite(sqlite::pool(None)), "memory".to_owned())
    }

    pub fn in_file(path: &Path) -> Self {
        Self::of(Pool::Sqlite(sqlite::pool(Some(path))), path.display().to_string())
    }

    /// Connects on first use.
    pub fn at(url: &str) -> Result<Self> {
        use tideload_common::location::{Location, redact};
        let wrong = || StoreError::Unusable(format!("{} is not a postgres:// or sqlite:// URL", redact(url)));
        match Location::parse(url, Path::new("")) {
            Ok(Location::Postgres(url)) => {
                Ok(Self::of(Pool::Postgres(postgres::pool(&url).map_err(|_| wrong())?), redact(&url)))
            }
            Ok(Location::Sqlite(path)) => Ok(Self::in_file(&path)),
            _ => Err(wrong()),
        }
    }

    fn of(pool: Pool, name: String) -> Self {
        Self { pool, name, is_migrated: false.into() }
    }

    pub(crate) async fn connect(&self) -> Result<Db> {
        if !self.is_migrated.load(Relaxed) {
            return Err(StoreError::Unavailable("it has not been reached yet"));
        }
        self.acquire().await
    }

    pub(crate) fn has_one_connection(&self) -> bool {
        matches!(&self.pool, Pool::Sqlite(pool) if pool.options().get_max_connections() == 1)
    }

    async fn acquire(&self) -> Result<Db> {
        Ok(match &self.pool {
            Pool::Postgres(pool) => Db::Postgres(pool.acquire().await?),
            Pool::Sqlite(pool) => Db::Sqlite(pool.acquire().await?),
        })
    }
}

/// A value for `$N`. A list goes where the SQL says `in list($N)`.
#[derive(Clone, Debug, serde::Serialize)]
#[serde(untagged)]
pub enum Param {
    Int(Option<i64>),
    Text(Option<String>),
    Ints(Vec<Option<i64>>),
    Texts(Vec<Option<String>>),
}

macro_rules! params {
    ($($type:ty => |$value:ident| $param:expr),* $(,)?) => {$(
        impl From<$type> for Param {
            fn from($value: $type) -> Self {
                $param
            }
        }
    )*};
}

params! {
    i64 => |value| Self::Int(Some(value)),
    u32 => |value| Self::Int(Some(value.into())),
    bool => |value| Self::Int(Some(value.into())),
    Time => |time| Self::Int(Some(time.0)),
    Option<Time> => |time| Self::Int(time.map(|time| time.0)),
    &str => |text| Self::Text(Some(text.to_owned())),
    String => |text| Self::Text(Some(text)),
    Option<String> => |text| Self::Text(text),
    Vec<i64> => |values| Self::Ints(values.into_iter().map(Some).collect()),
    Vec<String> => |texts| Self::Texts(texts.into_iter().map(Some).collect()),
}

pub enum Row {
    Postgres(PgRow),
    Sqlite(SqliteRow),
}

impl Row {
    pub fn optional(&self, column: usize) -> Result<Option<i64>> {
        Ok(match self {
            Self::Postgres(row) => row.try_get(column)?,
            Self::Sqlite(row) => row.try_get(column)?,
        })
    }

    pub fn int(&self, column: usize) -> Result<i64> {
        Ok(self.optional(column)?.unwrap_or(0))
    }

    pub fn text(&self, column: usize) -> Result<&str> {
        Ok(match self {
            Self::Postgres(row) => row.try_get(column)?,
            Self::Sqlite(row) => row.try_get(column)?,
        })
    }

    pub fn body<T: DeserializeOwned>(&self, column: usize) -> Result<T> {
        Ok(serde_json::from_str(self.text(column)?)?)
    }
}

/// One connection.
pub enum Db {
    Postgres(PoolConnection<Postgres>),
    Sqlite(PoolConnection<Sqlite>),
}

impl Db {
    /// In `sql`, `now()` is the store's clock as a `Time`.
    pub async fn query(&mut self, sql: &str, params: impl Into<Vec<Param>>) -> Result<Vec<Row>> {
        Ok(match self {
            Self::Postgres(connection) => postgres::query(connection, sql, params.into())
                .await?
                .into_iter()
                .map(Row::Postgres)
                .collect(),
            Self::Sqlite(connection) => {
                sqlite::query(connection, sql, params.into()).await?.into_iter().map(Row::Sqlite).collect()
            }
        })
    }

    /// The first column of each row, which is a `body`.
    pub async fn bodies<T: DeserializeOwned>(
        &mut self,
        sql: &str,
        params: impl Into<Vec<Param>>,
    ) -> Result<Vec<T>> {
        self.query(sql, params).await?.iter().map(|row| row.body(0)).collect()
    }

    pub async fn script(&mut self, sql: &str) -> Result<()> {
        match self {
            Self::Postgres(connection) => {
                sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut **connection).await.map(drop)?
            }
            Self::Sqlite(connection) => sqlx::raw_sql(AssertSqlSafe(sql.replace(" collate \"C\"", "")))
                .execute(&mut **connection)
                .await
                .map(drop)?,
        }
        Ok(())
    }

    /// Starts a transaction once no other scheduler has one, and gives the row of `select`.
    async fn begin(&mut self, select: &str) -> Result<Row> {
        let row = match self {
            Self::Postgres(connection) => postgres::begin(connection, select).await?.map(Row::Postgres),
            Self::Sqlite(connection) => {
                sqlite::query(connection, &format!("begin immediate; {select}"), Vec::new())
                    .await?
                    .pop()
                    .map(Row::Sqlite)
            }
        };
        row.ok_or(sqlx::Error::RowNotFound.into())
    }

    /// Starts a turn's transaction. Gives the time, and the highest run id.
    pub async fn begin_turn(&mut self) -> Result<(Time, i64)> {
        let row =
            self.begin("select now(), (select max(id) from runs), (select max(version) from format)").await?;
        if row.int(2)? as usize > migrate::MIGRATIONS.len() {
            return Err(StoreError::Newer(row.int(2)? as usize));
        }
        Ok((Time(row.int(0)?), row.int(1)?))
    }

    pub async fn commit(&mut self, writes: Writes) -> Result<()> {
        match self {
            Self::Postgres(connection) => postgres::write(connection, writes).await?,
            Self::Sqlite(connection) => sqlite::write(connection, writes).await?,
        }
        self.script("commit").await
    }

    /// Gives up the transaction, and a connection that may be broken.
    pub async fn abandon(mut self) {
        match self {
            Self::Postgres(connection) => drop(connection.detach()),
            // It fails only if there is none.
            Self::Sqlite(_) => drop(self.script("rollback").await),
        }
    }

    /// For each gate in the list `$1`, its first `$2` seats.
    fn first_seats(&self) -> &'static str {
        if let Self::Postgres(_) = self { postgres::FIRST_SEATS } else { sqlite::FIRST_SEATS }
    }

    /// Clears out the seats that were left. Each gate's line is read from its head, where they
    /// pile up faster than PostgreSQL's autovacuum comes round.
    pub async fn tidy_seats(&mut self) -> Result<()> {
        if let Self::Postgres(_) = self {
            self.script("vacuum (truncate false, skip_locked, index_cleanup on) seats").await
        } else {
            Ok(())
        }
    }
}

/// Rewrites each `in list($N)` with `list("$N")`.
fn with_lists(sql: &str, list: impl Fn(&str) -> String) -> String {
    let mut pieces = sql.split("in list(");
    let first = pieces.next().unwrap_or_default().to_owned();
    pieces
        .filter_map(|piece| piece.split_once(')'))
        .fold(first, |sql, (param, rest)| sql + &list(param) + rest)
}
