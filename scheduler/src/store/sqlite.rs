//! What is particular to SQLite as the store. Its write lock is the lock of a turn.

use std::path::Path;
use std::time::Duration;

use sqlx::sqlite::{
    SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteRow, SqliteSynchronous,
};
use sqlx::{AssertSqlSafe, ConnectOptions, SqliteConnection, SqlitePool};

use super::tables::{Change, Writes};
use super::{Param, Result, with_lists};

const NOW: &str = "cast(unixepoch('subsec') * 1000000 as integer)";

pub const FIRST_SEATS: &str = "select seats.* from json_each($1) as wanted cross join seats
    where seats.rowid in (select rowid from seats where gate = wanted.value order by waits, since, run, number limit $2)";

/// With no path the database is in memory, and lives as long as its one connection.
pub fn pool(path: Option<&Path>) -> SqlitePool {
    let options =
        SqliteConnectOptions::new().busy_timeout(Duration::from_secs(10)).disable_statement_logging();
    let pool = SqlitePoolOptions::new().test_before_acquire(false).idle_timeout(None).max_lifetime(None);
    match path {
        Some(path) => pool.max_connections(4).connect_lazy_with(
            options
                .filename(path)
                .create_if_missing(true)
                .journal_mode(SqliteJournalMode::Wal)
                .synchronous(SqliteSynchronous::Full),
        ),
        None => pool.max_connections(1).connect_lazy_with(options.in_memory(true)),
    }
}

pub async fn query(
    connection: &mut SqliteConnection,
    sql: &str,
    params: Vec<Param>,
) -> Result<Vec<SqliteRow>> {
    let sql =
        with_lists(sql, |param| format!("in (select value from json_each({param}))")).replace("now()", NOW);
    let mut query = sqlx::query(AssertSqlSafe(sql));
    for param in params {
        query = match param {
            Param::Int(value) => query.bind(value),
            Param::Text(value) => query.bind(value),
            list => query.bind(serde_json::to_string(&list)?),
        };
    }
    Ok(query.fetch_all(connection).await?)
}

/// Writes each table's rows in one statement, as one JSON array.
pub async fn write(connection: &mut SqliteConnection, writes: Writes) -> Result<()> {
    for (table, change, rows) in writes.into_batches() {
        let values = (0..rows[0].len()).map(|n| format!("value ->> {n}")).collect::<Vec<_>>().join(", ");
        let select = format!("select {values} from json_each($1) where true");
        let statement = if change == Change::Put { table.put(&select) } else { table.delete(&select) };
        query(connection, &statement, vec![serde_json::to_string(&rows)?.into()]).await?;
    }
    Ok(())
}
