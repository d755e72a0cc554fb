//! `_tideload_state`, the truth about progress. Its rows, by `name`:
//!
//! - `format`: `version` is the format of our tables.
//! - `task:UUID`: `version` is the fence, the lowest attempt that may commit. `body` is the mark.
//! - `watermark:KEY`: `version` counts the commits. `body` is the watermark.
//! - `memo:KEY`: `body` is what a later load wants to know of an earlier one.
//! - `lock:TARGET`: locked by a commit, where the database has no named locks.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use serde::Serialize;
use serde::de::DeserializeOwned;
use uuid::{Builder, Uuid};

use super::division::DIVISIONS;
use super::{Database, MISSING_TABLE, NO_PRIVILEGE, OwnTypes, Wait, texts};
use crate::attempt::Attempt;
use crate::error::{Error, ErrorKind, Result};
use crate::incremental::{Advance, Watermark, shortened};
use crate::outcome::Outcome;

const FORMAT: i64 = 1;

/// Fences and marks older than this are removed, so a task a day short of it may no longer commit.
const MARKS_KEPT: Duration = Duration::from_secs(30 * 86_400);
const TASK_LIFE: Duration = Duration::from_secs(29 * 86_400);

/// The marks in one database that no retry can need. A later commit removes them in passing.
#[derive(Clone, Default)]
pub struct SpentMarks(Arc<Mutex<Option<Vec<Uuid>>>>);

impl SpentMarks {
    const BATCH: usize = 32;

    pub fn add(&self, task: Uuid) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert_default().push(task);
    }

    /// The marks to remove, if it is time to prune: at a process's first commit, and then in batches.
    fn due(&self) -> Option<Vec<Uuid>> {
        let mut marks = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let is_due = marks.as_ref().is_none_or(|marks| marks.len() >= Self::BATCH);
        is_due.then(|| marks.replace(Vec::new()).unwrap_or_default())
    }
}

/// The lowest id of a task whose rows in our tables are kept.
pub fn oldest_task() -> Uuid {
    let cutoff = (SystemTime::now() - MARKS_KEPT).duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    Builder::from_unix_timestamp_millis(cutoff.as_millis() as u64, &[0; 10]).into_uuid()
}

pub fn check_age(attempt: &Attempt) -> Result<()> {
    let born = attempt.task.get_timestamp().map_or(0, |time| time.to_unix().0);
    if (SystemTime::UNIX_EPOCH + Duration::from_secs(born)).elapsed().is_ok_and(|age| age > TASK_LIFE) {
        return Err(Error::new(
            ErrorKind::Refused,
            "this task began over 29 days ago, and its mark may have been pruned",
        ));
    }
    Ok(())
}

impl Database {
    pub(super) fn state(&self) -> String {
        self.session.own_table("_tideload_state")
    }

    pub(super) fn window(&self) -> String {
        self.session.own_table("_tideload_window")
    }

    pub(super) fn task_row(&self) -> String {
        format!("task:{}", self.attempt.task)
    }

    /// Creates our tables where they are missing, and refuses those of a later release.
    pub(super) async fn prepare_state(&self) -> Result<()> {
        if self.is_prepared.load(Relaxed) {
            return Ok(());
        }
        let OwnTypes { name, text, number, hash } = self.dialect().own_types();
        let tables = [
            (
                self.state(),
                format!(
                    "name {name} not null primary key, target {name}, version {number} not null, body {text}"
                ),
            ),
            (
                self.window(),
                format!(
                    "ledger {number} not null, hash {hash} not null, turn {number} not null, position {number}, copies {number} not null, primary key (ledger, hash, turn)"
                ),
            ),
        ];
        let format = format!("insert into {} (name, version) values ('format', {FORMAT})", self.state());
        let sql =
            format!("select version, name from {} where name = 'format' or ({DIVISIONS})", self.state());
        let found = self.session.query(&sql, &[]).await.map(|rows| {
            let (formats, divisions): (Vec<_>, Vec<_>) =
                rows.into_iter().partition(|row| row[1].as_deref() == Some("format"));
            self.has_divisions.store(!divisions.is_empty(), Relaxed);
            self::number(formats.first())
        });
        let prepared = match found {
            Ok(Some(FORMAT)) => Ok(()),
            Ok(Some(later)) => {
                let message =
                    format!("{} has format {later}, and this release reads format {FORMAT}", self.state());
                Err(Error::new(ErrorKind::Refused, message).help("upgrade Tideload"))
            }
            Err(error) if ![Some(MISSING_TABLE), Some(NO_PRIVILEGE)].contains(&error.code.as_deref()) => {
                Err(error)
            }
            _ => {
                async {
                    self.create_own(&tables).await?;
                    self.transaction(Wait::Briefly, self.insert_row("format", FORMAT)).await.map(drop)
                }
                .await
            }
        };
        self.is_prepared.store(prepared.is_ok(), Relaxed);
        prepared.map_err(|error| match self.session.grants(&tables.each_ref().map(|(table, _)| table.clone())) {
            Some(grants) if error.code.as_deref() == Some(NO_PRIVILEGE) => {
                let statements = tables.iter().map(|(table, columns)| format!("create table {table} ({columns})")).chain([format, grants]);
                let script = self.session.spelt(&statements.collect::<Vec<_>>().join(";\n    "));
                error.help(format!("set the connection's `work_schema` to a schema where this account may create tables, or have an administrator run:\n    {script};"))
            }
            _ => error,
        })
    }

    /// Creates those of `tables`, each a name and its columns, that are missing. Several may try at once.
    pub(super) async fn create_own(&self, tables: &[(String, String)]) -> Result<()> {
        let make = async |(table, columns): &(String, String)| {
            let exists = async || match self
                .session
                .query(&format!("select 1 as found from {table} where 1 = 0"), &[])
                .await
            {
                Ok(_) => Ok(true),
                Err(error) if error.code.as_deref() == Some(MISSING_TABLE) => Ok(false),
                Err(_) => Ok::<_, Error>(self.session.target(table).await?.exists),
            };
            let create = async {
                self.session.create_work_schema().await?;
                self.execute(&format!("create table {table} ({columns})")).await
            };
            if !exists().await?
                && let Err(error) = create.await
                && !exists().await?
            {
                return Err(error);
            }
            Ok(())
        };
        futures::future::try_join_all(tables.iter().map(make)).await.map(drop)
    }

    /// Says whether the row was new.
    async fn insert_row(&self, name: &str, version: i64) -> Result<bool> {
        let sql = self.dialect().insert_if_absent(&self.state(), "name, version", &format!("$1, {version}"));
        let inserted = self.session.execute(&sql, &[name]).await;
        // Where that statement cannot wait for a rival, one of the two fails on the key.
        let lost_race = |error: Error| {
            if error.kind == ErrorKind::BadRow { Error::unavailable(error.message.clone()) } else { error }
        };
        Ok(inserted.map_err(lost_race)? == 1)
    }

    /// Takes turns with Tideload's other writers of `target`, until the transaction ends.
    pub(super) async fn lock(&self, target: &str, shared: bool) -> Result<()> {
        let name = format!("lock:{}", shortened(target));
        if !self.session.lock(target, shared).await? && !self.insert_row(&name, 0).await? {
            self.session
                .execute(
                    &format!("update {} set version = version + 1 where name = $1", self.state()),
                    &[&name],
                )
                .await?;
        }
        Ok(())
    }

    pub(super) async fn raise_fence(&self, fence: u32) -> Result<Option<Outcome>> {
        check_age(&self.attempt)?;
        let (state, row) = (self.state(), self.task_row());
        if self.insert_row(&row, fence.into()).await? {
            return Ok(None);
        }
        let sql = format!(
            "update {state} set version = case when version < {fence} then {fence} else version end where name = $1"
        );
        self.session.execute(&sql, &[&row]).await?;
        self.read_row(&row).await?.map(|(_, mark)| self.decode(&mark)).transpose()
    }

    /// Locks the task's row for this transaction, unless a later attempt has raised the fence.
    pub(super) async fn pass_fence(&self) -> Result<()> {
        fail::fail_point!("unfenced", |_| Ok(()));
        check_age(&self.attempt)?;
        let (attempt, row) = (self.attempt.number, self.task_row());
        let sql = format!(
            "update {} set version = {attempt} where name = $1 and version <= {attempt} and body is null",
            self.state()
        );
        if self.insert_row(&row, attempt.into()).await? || self.session.execute(&sql, &[&row]).await? == 1 {
            return Ok(());
        }
        Err(self.attempt.overtaken())
    }

    pub(super) async fn write_mark(&self, outcome: &Outcome) -> Result<()> {
        let state = self.state();
        self.session
            .execute(
                &format!("update {state} set body = $1 where name = $2"),
                &[&encode(outcome)?, &self.task_row()],
            )
            .await?;
        if let Some(spent) = self.spent_marks.due() {
            let spent: String = spent.iter().map(|task| format!(", 'task:{task}'")).collect();
            self.execute(&format!(
                "delete from {state} where name in ('task:'{spent}) or (name > 'task:' and name < 'task:{}')",
                oldest_task()
            ))
            .await?;
        }
        Ok(())
    }

    /// Its version and its body, if it has one.
    async fn read_row(&self, name: &str) -> Result<Option<(i64, String)>> {
        let rows = self
            .session
            .query(&format!("select version, body from {} where name = $1", self.state()), &[name])
            .await?;
        Ok(number(rows.first()).zip(rows.into_iter().next().and_then(|mut row| row.pop()?)))
    }

    pub(super) async fn read_memo(&self, key: &str) -> Result<Option<String>> {
        Ok(self.read_row(&format!("memo:{}", shortened(key))).await?.map(|(_, body)| body))
    }

    pub(super) async fn write_memo(&self, key: &str, body: &str) -> Result<()> {
        let name = format!("memo:{}", shortened(key));
        self.insert_row(&name, 0).await?;
        self.session
            .execute(&format!("update {} set body = $1 where name = $2", self.state()), &[body, &name])
            .await
            .map(drop)
    }

    pub(super) async fn forget_memo(&self, key: &str) -> Result<()> {
        self.session
            .execute(
                &format!("delete from {} where name = $1", self.state()),
                &[&format!("memo:{}", shortened(key))],
            )
            .await
            .map(drop)
    }

    pub(super) async fn read_watermark(&self, key: &str) -> Result<Option<(Watermark, i64)>> {
        self.read_row(&format!("watermark:{key}"))
            .await?
            .map(|(version, body)| Ok((self.decode(&body)?, version)))
            .transpose()
    }

    /// Stores the new watermark, if the stored one is still the one that the run started from.
    pub(super) async fn swap_watermark(&self, advance: &Advance, target: &str) -> Result<()> {
        let (name, next) = (format!("watermark:{}", advance.key), advance.next_version);
        let is_ours = advance.version.is_some() || self.insert_row(&name, next).await?;
        let sql = format!(
            "update {} set target = $1, body = $2, version = {next} where name = $3 and version = {}",
            self.state(),
            advance.version.unwrap_or(next)
        );
        if is_ours
            && self.session.execute(&sql, &[&shortened(target), &encode(&advance.watermark)?, &name]).await?
                == 1
        {
            return Ok(());
        }
        Err(Advance::lost_race())
    }

    /// After `swap_watermark`, where every row so far has been rejected: an empty target is then no news.
    pub(super) async fn note_nothing_loaded(&self, advance: &Advance) -> Result<()> {
        let body = encode(&Watermark { loaded: false, ..advance.watermark.clone() })?;
        let sql = format!("update {} set body = $1 where name = $2", self.state());
        self.session.execute(&sql, &[&body, &format!("watermark:{}", advance.key)]).await.map(drop)
    }

    /// Removes the watermarks of `target`, apart from `kept`: the rows that they stood for are gone.
    pub(super) async fn forget_watermarks(&self, target: &str, kept: Option<&str>) -> Result<()> {
        let state = self.state();
        for row in self
            .session
            .query(
                &format!("select name, body from {state} where name > 'watermark:' and target = $1"),
                &[&shortened(target)],
            )
            .await?
        {
            let [name, body] = texts(&row);
            let key = &name["watermark:".len()..];
            if Some(key) != kept {
                self.clear_ledger(self.decode::<Watermark>(body)?.ledger(key)).await?;
                self.session.execute(&format!("delete from {state} where name = $1"), &[name]).await?;
            }
        }
        Ok(())
    }

    pub(super) fn decode<T: DeserializeOwned>(&self, body: &str) -> Result<T> {
        serde_json::from_str(body).map_err(|error| {
            Error::new(ErrorKind::Refused, format!("a row of {} is damaged: {error}", self.state()))
        })
    }
}

pub(super) fn encode(body: &impl Serialize) -> Result<String> {
    serde_json::to_string(body).map_err(Error::internal)
}

/// The first value of a row, as a number.
pub(super) fn number(row: Option<&Vec<Option<String>>>) -> Option<i64> {
    crate::value::number::whole_number(row?.first()?.as_deref()?)
}
