//! The connection that stages, commits and runs statements.

use std::pin::pin;
use std::sync::Arc;

use async_trait::async_trait;
use futures::TryStreamExt;
use tideload_common::template::BoundSql;
use xxhash_rust::xxh3::xxh3_64;

use super::dialect::{Postgres, wire_type};
use super::link::{Link, Pool, Text, WRITING, tag, tags_below};
use super::writer::CopyWriter;
use super::{binary, catalog};
use crate::attempt::Attempt;
use crate::batch::Encoding;
use crate::column::{Column, Kind};
use crate::database::{Dialect, NO_PRIVILEGE, Returned, Session, Staging, Wait, quote};
use crate::destination::{Target, Writer};
use crate::error::{Error, Result};
use crate::plan::Plan;

const STAGING_PREFIX: &str = "_tideload_stage_";

/// A worker that freezes inside its commit holds locks that other tasks wait for, perhaps in the
/// very slots that its own task's next attempt needs. The server ends it after this long.
const BEGIN: &str =
    "begin isolation level read committed; set local idle_in_transaction_session_timeout = '60s'";

pub struct PostgresSession {
    link: Arc<Link>,
    attempt: Arc<Attempt>,
    work_schema: String,
}

impl PostgresSession {
    pub async fn open(
        pool: &Pool,
        url: &str,
        work_schema: Option<&str>,
        attempt: Arc<Attempt>,
    ) -> Result<Self> {
        let link = pool.server(url)?.link(WRITING, &attempt).await?;
        let work_schema = work_schema.map(str::to_owned).or(link.home().schema.clone()).ok_or_else(|| {
            Error::definition(format!(
                "{} has no current schema for Tideload's own tables",
                link.server.name()
            ))
            .help("set the connection's `work_schema`")
        })?;
        Ok(Self { link: Arc::new(link), attempt, work_schema })
    }

    /// `create schema if not exists` needs the right to create one even where it exists.
    async fn create_schema(&self, schema: &str) -> Result<()> {
        if self.link.query("select 1 from pg_namespace where nspname = $1", &[schema]).await?.is_empty() {
            // Two tasks may find it missing at once; the lock lasts for the two statements.
            self.link
                .script(&format!(
                    "select pg_advisory_xact_lock({}); create schema if not exists {}",
                    lock_id(schema),
                    quote(schema)
                ))
                .await?;
        }
        Ok(())
    }

    /// Drops the staging of this task's attempts below `fence`, and any whose owner has no connection left.
    async fn sweep(&self, fence: u32) -> Result<()> {
        let sql = format!(
            "select c.oid::regclass::text from pg_class c, substr(c.relname, {}) as tag
             where c.relname like '{}%' and c.relkind = 'r' and c.relpersistence <> 't' and pg_has_role(c.relowner, 'usage')
               and (tag = any(string_to_array($1, ',')) or not exists (select from pg_stat_activity where application_name = '{WRITING}' || tag))",
            STAGING_PREFIX.len() + 1,
            STAGING_PREFIX.replace('_', "\\_"),
        );
        let own = tags_below(fence, "", &self.attempt);
        for table in self.link.query(&sql, &[&own]).await?.into_iter().flatten().flatten() {
            self.drop_table(&table).await;
        }
        Ok(())
    }

    /// A failure leaves it for a later sweep.
    async fn drop_table(&self, table: &str) -> bool {
        self.link
            .script(&format!("set local lock_timeout = '5s'; drop table if exists {table}"))
            .await
            .is_ok()
    }

    async fn create(&self, plan: &Plan, kind: &str, schema: &str, becomes_target: bool) -> Result<Staging> {
        let definition = |column: &Column| match &column.native {
            Some(native) if becomes_target => format!("{} {}", quote(&column.name), native.declared),
            _ => format!("{} {}", quote(&column.name), wire_type(column, plan.encoding)),
        };
        let columns = plan.staged().iter().map(definition).collect::<Vec<_>>().join(", ");
        let sql = format!("{}.{STAGING_PREFIX}{}", quote(schema), tag(&self.attempt));
        self.link.script(&format!("create {kind} table {sql} ({columns})")).await?;
        self.link.hold();
        Ok(Staging { sql, becomes_target, is_shared: schema != "pg_temp" })
    }
}

fn lock_id(name: &str) -> i64 {
    (xxh3_64(format!("tideload {name}").as_bytes()) >> 1) as i64
}

#[async_trait]
impl Session for PostgresSession {
    fn dialect(&self) -> &'static dyn Dialect {
        &Postgres
    }

    fn own_table(&self, name: &str) -> String {
        format!("{}.{name}", quote(&self.work_schema))
    }

    async fn execute(&self, sql: &str, params: &[&str]) -> Result<u64> {
        self.link.execute(sql, params).await
    }

    async fn query(&self, sql: &str, params: &[&str]) -> Result<Vec<Vec<Option<String>>>> {
        self.link.query(sql, params).await
    }

    async fn run(&self, statement: &BoundSql) -> Result<Returned> {
        self.link.lend_to_user(&self.attempt);
        let sql = statement.with(|n| format!("${n}"));
        let params = statement
            .values
            .iter()
            .map(|value| (Text(value.as_deref()), tokio_postgres::types::Type::UNKNOWN));
        let params: Vec<_> = params.collect();
        self.link
            .call(async {
                let mut rows = pin!(self.link.client().query_typed_raw(&sql, params).await?);
                let first = rows.try_next().await?;
                if first.is_some() {
                    while rows.try_next().await?.is_some() {}
                }
                let first_row = first.map(|row| {
                    let field = |(index, column): (usize, &tokio_postgres::Column)| {
                        Some((column.name().to_owned(), binary::read(&row, index, |value| value.to_json())?))
                    };
                    row.columns().iter().enumerate().filter_map(field).collect()
                });
                // The count of a query is of the rows that it returned.
                let is_query = ["select", "with", "values", "table", "show"]
                    .iter()
                    .any(|word| sql.trim_start().to_lowercase().starts_with(word));
                let changed = rows.rows_affected().filter(|_| !is_query || first_row.is_none()).unwrap_or(0);
                Ok(Returned { changed, first_row })
            })
            .await
    }

    async fn begin(&self, wait: Wait) -> Result<()> {
        self.link.hold();
        match wait {
            Wait::AsConfigured => self.link.script(BEGIN).await,
            Wait::Briefly => self.link.script(&format!("{BEGIN}; set local lock_timeout = '30s'")).await,
        }
    }

    async fn end(&self, how: &str) -> Result<()> {
        let ended = self.link.script(how).await;
        self.link.release();
        ended
    }

    async fn lock(&self, name: &str, shared: bool) -> Result<()> {
        let shared = if shared { "_shared" } else { "" };
        // What follows are our own statements: compiling them costs more than it saves, and their
        // sorts and hashes should not spill at the default 4 MB.
        let work_mem = "set_config('work_mem', greatest(pg_size_bytes(current_setting('work_mem')) / 1024, 65536)::text, true)";
        self.link
            .script(&format!(
                "set local jit = off; select {work_mem}, pg_advisory_xact_lock{shared}({})",
                lock_id(name)
            ))
            .await
    }

    async fn end_attempts(&self, fence: u32) -> Result<()> {
        self.link.end_attempts(WRITING, &self.attempt, fence).await?;
        self.sweep(fence).await
    }

    async fn create_work_schema(&self) -> Result<()> {
        self.create_schema(&self.work_schema).await
    }

    fn grants(&self, tables: &str) -> Option<String> {
        let (schema, user) = (quote(&self.work_schema), quote(&self.link.home().user));
        Some(format!(
            "grant usage on schema {schema} to {user};\n    grant select, insert, update, delete on {tables} to {user}"
        ))
    }

    async fn target(&self, name: &str) -> Result<Target> {
        Ok(catalog::table(&self.link, name).await?.target)
    }

    async fn create_staging(&self, plan: &Plan, writers: usize) -> Result<Staging> {
        self.sweep(0).await?;
        if let Some(schema) = plan.target.schema.as_ref().filter(|_| !plan.target.exists) {
            self.create_schema(schema).await?;
            let needs_cast = plan.encoding == Encoding::Arrow
                && plan.columns.iter().any(|column| column.kind == Kind::Other);
            if plan.extras.is_empty() && !needs_cast {
                return self.create(plan, "", schema, true).await;
            }
        }
        if writers > 1 {
            match self.create(plan, "unlogged", &self.work_schema, false).await {
                Err(error) if error.code.as_deref() == Some(NO_PRIVILEGE) => {}
                shared => return shared,
            }
        }
        match self.create(plan, "", "pg_temp", false).await {
            Err(error) if error.code.as_deref() == Some(NO_PRIVILEGE) => {
                self.create(plan, "unlogged", &self.work_schema, false).await
            }
            private => private,
        }
    }

    async fn writers(&self, plan: &Plan, staging: &Staging, writers: usize) -> Result<Vec<Box<dyn Writer>>> {
        let more = (1..if staging.is_shared { writers } else { 1 })
            .map(|_| self.link.server.link(WRITING, &self.attempt));
        // A server that has no connection to spare gets fewer lanes.
        let more = futures::future::join_all(more).await.into_iter().flatten().map(Arc::new);
        let writers = [self.link.clone()]
            .into_iter()
            .chain(more)
            .map(|link| CopyWriter::open(link, &staging.sql, plan.staged()));
        Ok(futures::future::try_join_all(writers)
            .await?
            .into_iter()
            .map(|writer| Box::new(writer) as _)
            .collect())
    }

    async fn drop_staging(&self, staging: &Staging) {
        if self.drop_table(&staging.sql).await {
            self.link.release();
        }
    }

    async fn renumber(&self, plan: &Plan) -> Result<()> {
        for (column, sequence) in &plan.target.numbered {
            let name = &plan.target.columns[*column].name;
            if plan
                .columns
                .iter()
                .any(|column| column.name == *name && matches!(column.kind, Kind::Integer(_)))
            {
                let sql = format!(
                    "select setval(seqrelid, highest) from pg_sequence, (select max({}) as highest from {}) as t
                     where seqrelid = $1::text::regclass and seqincrement > 0 and highest between seqmin and seqmax
                       and case when has_sequence_privilege(seqrelid, 'update') and has_sequence_privilege(seqrelid, 'select, usage')
                           then highest > coalesce(pg_sequence_last_value(seqrelid), seqstart - 1) end",
                    quote(name),
                    plan.target.sql()
                );
                self.link.execute(&sql, &[sequence]).await?;
            }
        }
        Ok(())
    }
}
