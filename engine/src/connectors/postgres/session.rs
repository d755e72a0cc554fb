//! The connection that stages, commits and runs statements.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use async_trait::async_trait;
use futures::future::poll_immediate;

use tideload_common::definition::Mode;
use tideload_common::template::BoundSql;
use xxhash_rust::xxh3::xxh3_64;

use super::dialect::{Postgres, is_uuid, staged_type, wire_type};
use super::link::{Link, Server, WRITING, tags_below};
use super::statement::Statements;
use super::{catalog, direct, writer};
use crate::attempt::Attempt;
use crate::batch::Encoding;
use crate::column::{Column, Kind};
use crate::database::{
    Dialect, Listed, NO_PRIVILEGE, Returned, STAGING_PREFIX, Session, Staging, TableName, Wait,
    foreign_keys_of, quote, staging_name,
};
use crate::destination::{ForeignKey, Target, Writer};
use crate::error::{Error, Result};
use crate::plan::Plan;

pub struct PostgresSession {
    link: Arc<Link>,
    attempt: Arc<Attempt>,
    work_schema: String,
    statements: Statements,
    in_transaction: AtomicBool,
}

impl PostgresSession {
    pub async fn open(server: Arc<Server>, work_schema: Option<&str>, attempt: Arc<Attempt>) -> Result<Self> {
        let link = server.link(WRITING, &attempt).await?;
        let work_schema = work_schema.map(str::to_owned).or(link.home().schema.clone()).ok_or_else(|| {
            Error::definition(format!(
                "{} has no current schema for Tideload's own tables",
                link.server.name()
            ))
            .help("set the connection's `work_schema`")
        })?;
        Ok(Self {
            link: Arc::new(link),
            attempt,
            work_schema,
            statements: Statements::default(),
            in_transaction: false.into(),
        })
    }

    /// `create schema if not exists` needs the right to create one even where it exists.
    async fn create_schema(&self, schema: &str) -> Result<()> {
        if self.link.home().schema.as_deref() != Some(schema)
            && self.link.query("select 1 from pg_namespace where nspname = $1", &[schema]).await?.is_empty()
        {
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

    /// Defines an enum or a domain of the source's, unless a type has its name.
    async fn create_type(&self, name: &str, definition: &str) -> Result<()> {
        let name = name.trim_end_matches("[]");
        self.create_schema(&TableName::parse(name)?.schema.unwrap_or_default()).await?;
        let exists = async || {
            Ok::<_, Error>(
                self.link.query_row("select to_regtype($1) is not null", &[name]).await? == ["true"],
            )
        };
        match if exists().await? { Ok(()) } else { self.link.script(definition).await } {
            Err(error) if !exists().await? => {
                Err(error.help("create the type in the destination, or give the column another with `types`"))
            }
            _ => Ok(()),
        }
    }

    /// Drops the staging of this task's attempts below `fence`, and any whose owner has no connection left.
    async fn sweep(&self, fence: u32) -> Result<()> {
        let sql = format!(
            "select c.oid::regclass::text from pg_class c, substring(c.relname::text from '^{STAGING_PREFIX}(.*)_[0-9]+$') as tag
             where c.relname like '{}%' and c.relkind = 'r' and c.relpersistence <> 't' and pg_has_role(c.relowner, 'usage')
               and (tag = any(string_to_array($1, ',')) or not exists (select from pg_stat_activity where application_name = '{WRITING}' || tag))",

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
            _ => format!("{} {}", quote(&column.name), staged_type(column, plan.encoding)),
        };
        let columns = plan.staged().iter().map(definition).collect::<Vec<_>>().join(", ");
        let sql = format!("{}.{}", quote(schema), staging_name(plan, &self.attempt));
        let spread = if self.link.home().is_greenplum { " distributed randomly" } else { "" };
        self.link.script(&format!("create {kind} table {sql} ({columns}){spread}")).await?;
        if plan.shared_staging.is_none() {
            self.link.hold();
        }
        Ok(Staging { sql, becomes_target, is_shared: schema != "pg_temp", ..Staging::default() })
    }
}

fn lock_id(name: &str) -> i64 {
    (xxh3_64(format!("tideload {name}").as_bytes()) >> 1) as i64
}

#[async_trait]
impl Session for PostgresSession {
    fn dialect(&self) -> &'static dyn Dialect {
        if self.link.home().is_greenplum {
            &Postgres { is_greenplum: true }
        } else {
            &Postgres { is_greenplum: false }
        }
    }

    fn origin(&self) -> &str {
        self.link.server.name()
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

    async fn post(&self, sql: &str) -> Result<()> {
        // It is sent when it is first polled.
        poll_immediate(self.link.client().batch_execute(sql)).await;
        Ok(())
    }

    async fn run(&self, statement: &BoundSql) -> Result<Returned> {
        let repeats = self.link.lend_to_user(&self.attempt);
        self.statements.run(&self.link, statement, repeats, self.in_transaction.load(Relaxed)).await
    }

    async fn run_all(&self, statements: &[BoundSql]) -> Result<(), (usize, Error)> {
        self.link.lend_to_user(&self.attempt);
        self.statements.run_all(&self.link, statements).await
    }

    async fn begin(&self, wait: Wait) -> Result<()> {
        // A worker that freezes inside its commit holds locks that other tasks wait for, perhaps in
        // the very slots that its own task's next attempt needs. The server ends it after a minute.
        let limit = if self.link.home().is_greenplum || wait == Wait::Idly {
            ""
        } else {
            "; set local idle_in_transaction_session_timeout = '60s'"
        };
        let patience = if wait == Wait::Briefly { "; set local lock_timeout = '30s'" } else { "" };
        self.link.hold();
        self.in_transaction.store(true, Relaxed);
        self.link.script(&format!("begin isolation level read committed{limit}{patience}")).await
    }

    async fn end(&self, how: &str) -> Result<()> {
        let ended = self.link.script(how).await;
        self.in_transaction.store(false, Relaxed);
        self.link.release();
        ended
    }

    async fn lock(&self, name: &str, shared: bool) -> Result<bool> {
        let shared = if shared { "_shared" } else { "" };
        // What follows are our own statements: compiling them costs more than it saves, and their
        // sorts and hashes should not spill at the default 4 MB.
        let tuning = "set local jit = off; select set_config('work_mem', greatest(pg_size_bytes(current_setting('work_mem')) / 1024, 65536)::text, true);";
        let tuning = if self.link.home().is_greenplum { "" } else { tuning };
        self.link
            .script(&format!("{tuning} select pg_advisory_xact_lock{shared}({})", lock_id(name)))
            .await
            .map(|()| true)
    }

    async fn another(&self, _number: usize) -> Result<Option<Box<dyn Session>>> {
        Ok(Some(Box::new(
            Self::open(self.link.server.clone(), Some(&self.work_schema), self.attempt.clone()).await?,
        )))
    }

    async fn tables(&self) -> Result<Vec<Listed>> {
        catalog::tables(&self.link).await
    }

    async fn foreign_keys(&self) -> Result<Vec<ForeignKey>> {
        self.query(catalog::FOREIGN_KEYS, &[]).await.map(foreign_keys_of)
    }

    async fn end_attempts(&self, fence: u32) -> Result<()> {
        self.link.end_attempts(WRITING, &self.attempt, fence).await?;
        self.sweep(fence).await
    }

    async fn create_work_schema(&self) -> Result<()> {
        self.create_schema(&self.work_schema).await
    }

    fn grants(&self, tables: &[String]) -> Option<String> {
        let tables = tables.join(", ");
        let (schema, user) = (quote(&self.work_schema), quote(&self.link.home().user));
        Some(format!(
            "grant usage on schema {schema} to {user};\n    grant select, insert, update, delete on {tables} to {user}"
        ))
    }

    async fn target(&self, name: &str) -> Result<Target> {
        Ok(catalog::table(&self.link, name).await?.target)
    }

    fn takes(&self, encoding: Encoding, source: &Column, target: &Column) -> bool {
        let holds_all = match (source.kind, target.kind) {
            (_, Kind::Text(None) | Kind::Decimal(None)) => true,
            (Kind::Text(Some(from)), Kind::Text(Some(to))) => from <= to,
            (
                Kind::Time(from) | Kind::Timestamp(from) | Kind::Instant(from),
                Kind::Time(to) | Kind::Timestamp(to) | Kind::Instant(to),
            ) => from <= to,
            (from, to) => from == to,
        };
        encoding == Encoding::Postgres
            && holds_all
            && wire_type(source, encoding) == wire_type(target, encoding)
    }

    async fn takes_directly(&self, plan: &Plan) -> Result<bool> {
        direct::is_possible(&self.link, plan).await
    }

    async fn replace_directly(&self, plan: &Plan, staging: &Staging) -> Result<u64> {
        if staging.becomes_target {
            direct::swap(&self.link, plan, &staging.sql).await
        } else {
            Ok(staging.removed)
        }
    }

    async fn create_staging(&self, plan: &Plan, writers: usize) -> Result<Staging> {
        if plan.is_direct {
            let twin = Target { table: staging_name(plan, &self.attempt), ..plan.target.clone() };
            return direct::open(&self.link, plan, (plan.mode == Mode::Replace).then(|| twin.sql())).await;
        }
        if plan.shared_staging.is_none() {
            self.link.server.connect_ahead(writers - 1);
        }
        if plan.slot == 0 {
            self.sweep(0).await?;
        }
        let new_columns = if plan.target.exists { &plan.added } else { &plan.columns };
        let custom: Vec<_> =
            new_columns.iter().filter_map(|column| column.native.as_ref()?.custom.as_ref()).collect();
        for (name, definition) in &custom {
            self.create_type(name, definition).await?;
        }
        if let Some(schema) = plan.target.schema.as_ref().filter(|_| !plan.target.exists) {
            self.create_schema(schema).await?;
            let needs_cast = plan.encoding == Encoding::Arrow
                && plan.columns.iter().any(|column| column.kind == Kind::Other && !is_uuid(column));
            if !plan.differs_from_staging()
                && !needs_cast
                && custom.is_empty()
                && !self.link.home().is_greenplum
            {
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
        futures::future::try_join_all(
            [self.link.clone()].into_iter().chain(more).map(|link| writer::open(link, staging, plan)),
        )
        .await
    }

    async fn drop_staging(&self, staging: &Staging) {
        if self.drop_table(&staging.sql).await && staging.sql.contains(STAGING_PREFIX) {
            self.link.release();
        }
    }
}
