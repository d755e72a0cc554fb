//! Brings the store to this release's format, in one transaction under the lock of a turn, so that
//! schedulers may start at once.

use std::sync::atomic::Ordering::Relaxed;

use tideload_common::backoff::Reconnect;

use super::{Db, Result, Store, StoreError, postgres};

/// The format of a store is the number of these that it has had. Released ones never change.
pub const MIGRATIONS: [&str; 3] = [
    include_str!("../../migrations/0001_start.sql"),
    include_str!("../../migrations/0002_inputs.sql"),
    include_str!("../../migrations/0003_access.sql"),
];

impl Store {
    /// Waits until the database answers. Fails only where waiting cannot help.
    pub(crate) async fn migrate(&self) -> Result<()> {
        let mut reconnect = Reconnect::default();
        loop {
            match self.try_migrate().await {
                Ok(()) => break,
                Err(error) if is_lasting(&error) => {
                    return Err(StoreError::Unusable(format!("cannot use {}: {error}", self.name)));
                }
                Err(error) => reconnect.wait(format!("cannot reach {}: {error}", self.name)).await,
            }
        }
        self.is_migrated.store(true, Relaxed);
        Ok(())
    }

    async fn try_migrate(&self) -> Result<()> {
        let mut db = self.acquire().await?;
        let migrated = migrate(&mut db).await;
        if migrated.is_err() {
            db.abandon().await;
        }
        migrated
    }
}

async fn migrate(db: &mut Db) -> Result<()> {
    db.begin("select 1").await?;
    // `if not exists` needs the right to create one even where it exists.
    if matches!(db, Db::Postgres(_))
        && db
            .query("select 1 from pg_namespace where nspname = $1", [postgres::SCHEMA.into()])
            .await?
            .is_empty()
    {
        db.script(&format!("create schema {}", postgres::SCHEMA)).await?;
    }
    db.script("create table if not exists format (version bigint primary key)").await?;
    let format = db.query("select max(version) from format", []).await?[0].int(0)? as usize;
    let missing = MIGRATIONS.get(format..).ok_or(StoreError::Newer(format))?;
    for (version, migration) in (format + 1..).zip(missing) {
        db.script(&format!("{migration}; insert into format values ({version})")).await?;
    }
    db.script("commit").await
}

/// A wrong password, a missing database or privilege, a file that is no database.
fn is_lasting(error: &StoreError) -> bool {
    match error {
        StoreError::Database(sqlx::Error::Database(error)) => {
            let code = error.code().unwrap_or_default();
            let is_postgres = error.try_downcast_ref::<sqlx::postgres::PgDatabaseError>().is_some();
            // SQLite's 5 and 6, in the low byte, are "busy" and "locked".
            if is_postgres {
                ["28", "3D", "42"].iter().any(|class| code.starts_with(class))
            } else {
                !matches!(code.parse::<u32>().map(|code| code & 0xff), Ok(5 | 6))
            }
        }
        StoreError::Database(sqlx::Error::Configuration(_) | sqlx::Error::Tls(_))
        | StoreError::Unusable(_)
        | StoreError::Newer(_) => true,
        _ => false,
    }
}
