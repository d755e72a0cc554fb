//! The connection that stages, commits and runs statements. It holds a named lock, by which a later
//! attempt finds it. Its transactions are XA, in which the server refuses what would commit by itself.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use async_trait::async_trait;
use futures::future::join_all;
use mysql_async::prelude::Queryable;
use mysql_async::{Params, Row, Value as Raw};
use tideload_common::template::{BoundSql, Form};
use xxhash_rust::xxh3::xxh3_128;

use super::catalog;
use super::dialect::{MARIADB, MYSQL, staged_columns};
use super::link::{self, Link};
use super::writer::Inserter;
use crate::attempt::Attempt;
use crate::database::{
    Dialect, Listed, Returned, STAGING_PREFIX, Session, Staging, Texts, Wait, foreign_keys_of, quote,
    respell, staging_name,
};
use crate::destination::{ForeignKey, Target, Writer};
use crate::error::{Error, Result};
use crate::plan::Plan;

/// The most connections of one attempt that a later one looks for.
const MOST_CONNECTIONS: usize = 64;

pub struct MySqlSession {
    link: Arc<Link>,
    attempt: Arc<Attempt>,
    /// Where our own tables are.
    home: String,
    /// This connection's lock, and the name of its transactions.
    tag: String,
    /// The locks that end with the transaction.
    locks: Mutex<Vec<String>>,
    is_in_utc: AtomicBool,
}

impl MySqlSession {
    pub async fn open(
        url: &str,
        work_schema: Option<&str>,
        attempt: Arc<Attempt>,
        number: usize,
    ) -> Result<Self> {
        let (link, tag) = (Arc::new(Link::open(url).await?), format!("tideload_{}_{number}", attempt.tag()));
        link.run("set session transaction isolation level read committed").await?;
        link.run(&format!("set default_storage_engine = InnoDB, @tideload = get_lock('{tag}', 0)")).await?;
        let home = work_schema.unwrap_or(&link.database).to_owned();
        Ok(Self { link, attempt, home, tag, locks: Mutex::default(), is_in_utc: false.into() })
    }

    async fn sibling(&self, number: usize) -> Result<Self> {
        Self::open(&self.link.url, Some(&self.home), self.attempt.clone(), number).await
    }

    /// Drops the staging tables whose attempts have no connection any more.
    async fn sweep(&self) -> Result<()> {
        let tag = format!("substring_index(substring(table_name, {}), '_', 2)", STAGING_PREFIX.len() + 1);
        let sql = format!(
            "select table_name from information_schema.tables where table_schema = $1 and table_name like '{STAGING_PREFIX}%' and is_free_lock(concat('tideload_', {tag}, '_0'))"
        );
        for name in self.link.query(&sql, &[&self.home]).await?.into_iter().flatten().flatten() {
            self.drop_staging(&Staging { sql: self.own_table(&name), ..Staging::default() }).await;
        }
        Ok(())
    }
}

#[async_trait]
impl Session for MySqlSession {
    fn dialect(&self) -> &'static dyn Dialect {
        if self.link.is_mariadb { &MARIADB } else { &MYSQL }
    }

    fn origin(&self) -> &str {
        &self.link.name
    }

    fn own_table(&self, name: &str) -> String {
        format!("{}.{}", quote(&self.home), quote(name))
    }

    async fn execute(&self, sql: &str, params: &[&str]) -> Result<u64> {
        Ok(self.link.call(sql, params).await?.1)
    }

    async fn query(&self, sql: &str, params: &[&str]) -> Result<Texts> {
        self.link.query(sql, params).await
    }

    async fn run(&self, statement: &BoundSql) -> Result<Returned> {
        let (sql, params) = (statement.with(|_| "?".to_owned()), link::bound(statement.bound()));
        if statement.forms.contains(&Form::Instant) && !self.is_in_utc.swap(true, Relaxed) {
            self.link.run("set time_zone = '+00:00'").await?;
        }
        let mut lent = self.link.lend().await;
        let work = async {
            let prepared = lent.conn.prep(sql).await?;
            let mut result = lent
                .conn
                .exec_iter(prepared, if statement.values.is_empty() { Params::Empty } else { params })
                .await?;
            let first: Option<Row> = result.next().await?;
            result.drop_result().await.map(|()| first)
        };
        let (first, changed) = (work.await, lent.conn.affected_rows());
        let field = |(column, value): (&mysql_async::Column, Raw)| {
            (
                column.name_str().into_owned(),
                match value {
                    Raw::Int(number) => number.into(),
                    other => link::text(&other).into(),
                },
            )
        };
        Ok(Returned {
            changed,
            first_row: lent
                .end(first)?
                .map(|row| row.columns().iter().zip(row.unwrap()).map(field).collect()),
        })
    }

    async fn begin(&self, wait: Wait) -> Result<()> {
        self.link
            .run(&format!(
                "set innodb_lock_wait_timeout = {}",
                if wait == Wait::Briefly { "5" } else { "default" }
            ))
            .await?;
        self.link.run(&format!("xa start '{}'", self.tag)).await
    }

    async fn end(&self, how: &str) -> Result<()> {
        let (tag, ended) = (&self.tag, self.link.run(&format!("xa end '{}'", self.tag)).await);
        let ended = match ended {
            Ok(()) if how == "commit" => self.link.run(&format!("xa commit '{tag}' one phase")).await,
            ended => ended.and(self.link.run(&format!("xa rollback '{tag}'")).await),
        };
        let locks = std::mem::take(&mut *self.locks.lock().unwrap_or_else(PoisonError::into_inner));
        for lock in locks {
            // If this fails the connection is gone, and its locks with it.
            let _ = self.link.run(&format!("do release_lock('{lock}')")).await;
        }
        ended
    }

    async fn lock(&self, name: &str, _shared: bool) -> Result<bool> {
        let lock = format!("tideload_{:032x}", xxh3_128(name.as_bytes()));
        if self.link.value(&format!("select get_lock('{lock}', 86400)"), &[]).await?.as_deref() != Some("1") {
            return Err(Error::unavailable(format!("another load is still writing {name}")));
        }
        self.locks.lock().unwrap_or_else(PoisonError::into_inner).push(lock);
        Ok(true)
    }

    async fn end_attempts(&self, fence: u32) -> Result<()> {
        for tag in (1..fence).map(|number| self.attempt.tag_of(number)) {
            let holders: Vec<String> = (0..MOST_CONNECTIONS)
                .map(|number| format!("nullif(is_used_lock('tideload_{tag}_{number}'), connection_id())"))
                .collect();
            for id in self
                .link
                .query(&format!("select {}", holders.join(", ")), &[])
                .await?
                .into_iter()
                .flatten()
                .flatten()
            {
                // It may have ended meanwhile. If it lives on, the fence stops it.
                let _ = self.link.run(&format!("kill {id}")).await;
            }
            self.link
                .run(&format!("do if(get_lock('tideload_{tag}_0', 5), release_lock('tideload_{tag}_0'), 0)"))
                .await?;
        }
        self.sweep().await
    }

    async fn another(&self, number: usize) -> Result<Option<Box<dyn Session>>> {
        Ok(Some(Box::new(self.sibling(number).await?)))
    }

    fn awaits_each_write(&self) -> bool {
        true
    }

    async fn create_work_schema(&self) -> Result<()> {
        if self
            .link
            .value("select 1 from information_schema.schemata where schema_name = $1", &[&self.home])
            .await?
            .is_none()
        {
            self.link.run(&format!("create database if not exists {}", quote(&self.home))).await?;
        }
        Ok(())
    }

    fn spelt(&self, sql: &str) -> String {
        respell(sql, '`', &[]).0
    }

    async fn tables(&self) -> Result<Vec<Listed>> {
        catalog::tables(&self.link).await
    }

    async fn foreign_keys(&self) -> Result<Vec<ForeignKey>> {
        self.query(catalog::FOREIGN_KEYS, &[]).await.map(foreign_keys_of)
    }

    async fn target(&self, name: &str) -> Result<Target> {
        let catalog::Table { target, engine, .. } = catalog::table(&self.link, name).await?;
        match engine.filter(|engine| !["InnoDB", "ROCKSDB"].contains(&engine.as_str())) {
            None => Ok(target),
            Some(engine) => Err(Error::definition(format!(
                "{} is a {engine} table, in which a failed load cannot be undone",
                target.name
            ))
            .help(format!("alter table {} engine = InnoDB", target.name))),
        }
    }

    async fn create_staging(&self, plan: &Plan, _writers: usize) -> Result<Staging> {
        self.sweep().await?;
        let sql = self.own_table(&staging_name(plan, &self.attempt));
        self.link.run(&format!("create table {sql} ({})", staged_columns(plan))).await?;
        Ok(Staging { sql, is_shared: true, ..Staging::default() })
    }

    async fn writers(&self, plan: &Plan, staging: &Staging, writers: usize) -> Result<Vec<Box<dyn Writer>>> {
        let mut all: Vec<Box<dyn Writer>> =
            vec![Box::new(Inserter::start(self.link.clone(), plan, staging).await?)];
        let start = async |number| Inserter::start(self.sibling(number).await?.link, plan, staging).await;
        // A server that has no connection to spare is written to over fewer.
        all.extend(
            join_all((1..writers).map(start))
                .await
                .into_iter()
                .flatten()
                .map(|inserter| Box::new(inserter) as _),
        );
        Ok(all)
    }

    async fn drop_staging(&self, staging: &Staging) {
        let _ = self.link.run(&format!("drop table if exists {}", staging.sql)).await;
    }
}
