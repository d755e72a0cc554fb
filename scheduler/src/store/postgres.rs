//! What is particular to PostgreSQL as the store.

use std::time::Duration;

use sqlx::postgres::{PgConnectOptions, PgPoolOptions, PgRow};
use sqlx::{AssertSqlSafe, ConnectOptions, Connection, PgConnection, PgPool};

use super::tables::{Change, Writes};
use super::{Param, Result, with_lists};

pub const SCHEMA: &str = "tideload_scheduler";

/// The advisory lock that a scheduler holds for each turn. The number spells "tide".
const LOCK: i64 = 0x7469_6465;
const NOW: &str = "(extract(epoch from clock_timestamp()) * 1000000)::bigint";

pub const FIRST_SEATS: &str = "select s.* from unnest($1) as wanted(gate),
    lateral (select * from seats where gate = wanted.gate order by waits, since, run, number limit $2) as s";

pub fn pool(url: &str) -> sqlx::Result<PgPool> {
    // Every query here has an index. The tables go from empty to millions of rows faster than
    // their statistics do, so the planner is not asked.
    let settings = [
        ("search_path", SCHEMA),
        ("enable_seqscan", "off"),
        ("enable_bitmapscan", "off"),
        ("enable_hashjoin", "off"),
        ("enable_mergejoin", "off"),
        ("plan_cache_mode", "force_generic_plan"),
        ("jit", "off"),
    ];
    let options = url
        .parse::<PgConnectOptions>()?
        .application_name("tideload-scheduler")
        .options(settings)
        .disable_statement_logging();
    let pool = PgPoolOptions::new()
        .max_connections(6)
        .acquire_timeout(Duration::from_secs(3))
        .test_before_acquire(false);
    let pool = pool.before_acquire(|connection, about| {
        Box::pin(
            async move { Ok(about.idle_for < Duration::from_millis(500) || connection.ping().await.is_ok()) },
        )
    });
    Ok(pool.connect_lazy_with(options))
}

pub async fn query(connection: &mut PgConnection, sql: &str, params: Vec<Param>) -> Result<Vec<PgRow>> {
    let sql = with_lists(sql, |param| format!("= any({param})")).replace("now()", NOW);
    let query = params.into_iter().fold(sqlx::query(AssertSqlSafe(sql)), |query, param| match param {
        Param::Int(value) => query.bind(value),
        Param::Text(value) => query.bind(value),
        Param::Ints(values) => query.bind(values),
        Param::Texts(values) => query.bind(values),
    });
    Ok(query.fetch_all(connection).await?)
}

/// Takes the lock. A holder that has left the server waiting for two seconds is frozen or cut off,
/// and its connection is ended.
pub async fn begin(connection: &mut PgConnection, select: &str) -> Result<Option<PgRow>> {
    let begin = format!(
        "begin isolation level read committed; set local lock_timeout = '1s'; select pg_advisory_xact_lock({LOCK}); set local lock_timeout = 0; {}",
        select.replace("now()", NOW)
    );
    loop {
        match sqlx::raw_sql(AssertSqlSafe(begin.as_str())).fetch_all(&mut *connection).await {
            Err(sqlx::Error::Database(error)) if error.code().as_deref() == Some("55P03") => {}
            rows => return Ok(rows?.pop()),
        }
        let unblock = format!(
            "rollback; select pg_terminate_backend(pid) from pg_locks join pg_stat_activity using (pid)
             where locktype = 'advisory' and classid = 0 and objid = {LOCK} and granted and datname = current_database()
               and wait_event_type = 'Client' and state_change < clock_timestamp() - interval '2s'"
        );
        sqlx::raw_sql(AssertSqlSafe(unblock)).execute(&mut *connection).await?;
    }
}

/// Writes everything in one statement, with an array for each column.
pub async fn write(connection: &mut PgConnection, writes: Writes) -> Result<()> {
    let (mut parts, mut params) = (Vec::new(), Vec::new());
    for (table, change, rows) in writes.into_batches() {
        let first = params.len();
        for (column, value) in rows.into_iter().flat_map(|row| row.into_iter().enumerate()) {
            match (params.get_mut(first + column), value) {
                (Some(Param::Ints(values)), Param::Int(value)) => values.push(value),
                (Some(Param::Texts(values)), Param::Text(value)) => values.push(value),
                (_, Param::Int(value)) => params.push(Param::Ints(vec![value])),
                (_, Param::Text(value)) => params.push(Param::Texts(vec![value])),
                (_, list) => params.push(list),
            }
        }
        let arrays = (first + 1..=params.len()).map(|n| format!("${n}")).collect::<Vec<_>>().join(", ");
        let rows = format!("select * from unnest({arrays})");
        let statement = if change == Change::Put { table.put(&rows) } else { table.delete(&rows) };
        parts.push(format!("w{} as ({statement})", parts.len()));
    }
    if !parts.is_empty() {
        query(connection, &format!("with {} select", parts.join(", ")), params).await?;
    }
    Ok(())
}
