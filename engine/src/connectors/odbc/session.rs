//! The connection that stages, commits and runs statements.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use async_trait::async_trait;
use tideload_common::template::BoundSql;
use uuid::Uuid;

use super::catalog;
use super::link::{Driver, Link};
use super::statement::Statements;
use super::vendor::Vendor;
use super::writer::Inserter;
use crate::attempt::Attempt;
use crate::database::{
    Dialect, Listed, Returned, STAGING_PREFIX, Session, Staging, Texts, Wait, oldest_task, quote,
    staging_name,
};
use crate::destination::{ForeignKey, Target, Writer};
use crate::error::{Error, Result};
use crate::plan::Plan;

pub struct OdbcSession {
    link: Arc<Link>,
    attempt: Arc<Attempt>,
    /// Where our own tables are.
    home: Option<String>,
    in_transaction: AtomicBool,
    statements: Arc<Mutex<Statements>>,
}

impl OdbcSession {
    pub async fn open(
        settings: &str,
        work_schema: Option<&str>,
        writable: bool,
        attempt: Arc<Attempt>,
        number: usize,
    ) -> Result<Self> {
        let link = Arc::new(Link::open(settings, writable).await?);
        let vendor = link.facts.vendor;
        if writable && !vendor.traits().is_writable {
            return Err(Error::definition(format!(
                "{} is {}, which can only be a source",
                link.facts.name,
                vendor.title()
            )));
        }
        if let Some(sql) =
            vendor.introduce(&format!("tideload_{}", attempt.tag()), number).filter(|_| writable)
        {
            link.call(&sql, &[]).await?;
        }
        let home = match work_schema {
            Some(schema) => Some(schema.to_owned()),
            None => link.with(|driver| Ok(catalog::home(driver))).await?,
        };
        Ok(Self { link, attempt, home, in_transaction: false.into(), statements: Arc::default() })
    }

    fn vendor(&self) -> &'static dyn Vendor {
        self.link.facts.vendor
    }

    /// Drops the staging of this task's attempts below `fence`, and of tasks that can no longer commit.
    async fn sweep(&self, fence: u32) -> Result<()> {
        if self.vendor().temporary("").is_some() {
            return Ok(());
        }
        let is_left = |name: &str| {
            let task = Uuid::try_parse(name.get(..32)?).ok()?;
            Some(
                task < oldest_task()
                    || (1..fence)
                        .any(|number| name.starts_with(&format!("{}_", self.attempt.tag_of(number)))),
            )
        };
        let listed = self.link.with(catalog::staging).await?;
        for table in listed.iter().filter(|table| self.home.as_ref().is_none_or(|home| *home == table.schema))
        {
            if table.table.strip_prefix(STAGING_PREFIX).and_then(is_left) == Some(true) {
                self.drop_staging(&Staging { sql: self.own_table(&table.table), ..Staging::default() }).await;
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Session for OdbcSession {
    fn dialect(&self) -> &'static dyn Dialect {
        self.vendor().dialect()
    }

    fn origin(&self) -> &str {
        &self.link.facts.name
    }

    fn own_table(&self, name: &str) -> String {
        self.home.iter().map(String::as_str).chain([name]).map(quote).collect::<Vec<_>>().join(".")
    }

    async fn execute(&self, sql: &str, params: &[&str]) -> Result<u64> {
        Ok(self.link.call(sql, params).await?.0)
    }

    async fn query(&self, sql: &str, params: &[&str]) -> Result<Texts> {
        Ok(self.link.call(sql, params).await?.1)
    }

    async fn run(&self, statement: &BoundSql) -> Result<Returned> {
        let (statements, statement, in_transaction) =
            (self.statements.clone(), statement.clone(), self.in_transaction.load(Relaxed));
        self.link
            .with(move |driver| {
                statements.lock().unwrap_or_else(PoisonError::into_inner).run(
                    driver,
                    &statement,
                    in_transaction,
                )
            })
            .await
    }

    async fn begin(&self, wait: Wait) -> Result<()> {
        if let Some(sql) = self.vendor().patience(wait) {
            self.execute(sql, &[]).await?;
        }
        self.in_transaction.store(true, Relaxed);
        self.link.with(Driver::begin).await
    }

    async fn end(&self, how: &str) -> Result<()> {
        let commits = how == "commit";
        self.in_transaction.store(false, Relaxed);
        self.link.with(move |driver| driver.end(commits)).await
    }

    async fn end_attempts(&self, fence: u32) -> Result<()> {
        for sql in (1..fence)
            .filter_map(|number| self.vendor().dismiss(&format!("tideload_{}", self.attempt.tag_of(number))))
        {
            // The account may not be allowed to. If a connection lives on, the fence stops it.
            for kill in self.query(&sql, &[]).await.unwrap_or_default().into_iter().flatten().flatten() {
                let _ = self.execute(&kill, &[]).await;
            }
        }
        self.sweep(fence).await
    }

    async fn another(&self, number: usize) -> Result<Option<Box<dyn Session>>> {
        if !self.vendor().traits().has_writers {
            return Ok(None);
        }
        Ok(Some(Box::new(
            Self::open(&self.link.facts.settings, self.home.as_deref(), true, self.attempt.clone(), number)
                .await?,
        )))
    }

    fn grants(&self, tables: &[String]) -> Option<String> {
        let grant = |table| format!("grant select, insert, update, delete on {table} to THIS_ACCOUNT");
        Some(tables.iter().map(grant).collect::<Vec<_>>().join(";\n    "))
    }

    fn spelt(&self, sql: &str) -> String {
        self.link.facts.spelt(sql)
    }

    async fn tables(&self) -> Result<Vec<Listed>> {
        self.link.with(|driver| catalog::tables(driver, None)).await
    }

    async fn foreign_keys(&self) -> Result<Vec<ForeignKey>> {
        self.link.with(catalog::foreign_keys).await
    }

    async fn target(&self, name: &str) -> Result<Target> {
        let name = name.to_owned();
        self.link.with(move |driver| catalog::table(driver, &name)).await
    }

    async fn create_staging(&self, plan: &Plan, _writers: usize) -> Result<Staging> {
        if let Some(sql) = self.vendor().catalog().obstacle.filter(|_| plan.target.has_columns()) {
            let found = self
                .query(sql, &[plan.target.schema.as_deref().unwrap_or_default(), &plan.target.table])
                .await?;
            if let Some(Some(obstacle)) = found.concat().pop() {
                return Err(Error::definition(format!("{} {obstacle}", plan.target.name)));
            }
        }
        if let Some((column, _)) = plan.numbered().find(|(_, generation)| *generation == "ALWAYS") {
            return Err(Error::definition(format!(
                "{} always generates its own {:?}",
                plan.target.name, column.name
            ))
            .help("`exclude` the column, or make it `generated by default`"));
        }
        if plan.slot == 0 {
            self.sweep(0).await?;
        }
        let name = staging_name(plan, &self.attempt);
        let is_shared = plan.shared_staging.is_some() && self.vendor().traits().has_writers;
        let sql =
            self.vendor().temporary(&name).filter(|_| !is_shared).unwrap_or_else(|| self.own_table(&name));
        self.execute(&format!("create table {sql} ({})", self.vendor().staged_columns(plan)), &[]).await?;
        Ok(Staging { sql, is_shared, ..Staging::default() })
    }

    async fn writers(&self, plan: &Plan, staging: &Staging, _writers: usize) -> Result<Vec<Box<dyn Writer>>> {
        Ok(vec![Box::new(Inserter::new(self.link.clone(), plan, staging))])
    }

    async fn drop_staging(&self, staging: &Staging) {
        let _ = self.execute(&self.vendor().drop_table(&staging.sql), &[]).await;
    }
}
