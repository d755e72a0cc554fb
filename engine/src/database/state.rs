//! `_tideload_state`, the truth about progress. Its rows, by `name`:
//!
//! - `format`: `version` is the format of this table and of `_tideload_window`.
//! - `task:UUID`: `version` is the fence, the lowest attempt that may commit. `body` is the mark.
//! - `watermark:KEY`: `version` counts the commits. `body` is the watermark.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use serde::Serialize;
use serde::de::DeserializeOwned;
use uuid::{Builder, Uuid};

use super::{Database, MISSING_TABLE, NO_PRIVILEGE, Wait};
use crate::error::{Error, ErrorKind, Result};
use crate::incremental::{Advance, Watermark};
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

impl Database {
    fn state(&self) -> String {
        self.session.own_table("_tideload_state")
    }

    pub(super) fn window(&self) -> String {
        self.session.own_table("_tideload_window")
    }

    fn task_row(&self) -> String {
        format!("task:{}", self.attempt.task)
    }

    /// Creates our tables where they are missing, and refuses those of a later release.
    pub(super) async fn prepare_state(&self) -> Result<()> {
        let format = self
            .session
            .query(&format!("select version from {} where name = 'format'", self.state()), &[])
            .await;
        let prepared = match format.map(|rows| number(rows.first())) {
            Ok(Some(FORMAT)) => Ok(()),
            Ok(Some(later)) => Err(Error::new(
                ErrorKind::Refused,
                format!("{} has format {later}, and this release reads format {FORMAT}", self.state()),
            )
            .help("upgrade Tideload")),
            Err(error) if error.code.as_deref() != Some(MISSING_TABLE) => Err(error),
            _ => self.transaction(Wait::Briefly, self.create_state()).await,
        };
        prepared.map_err(|error| match self.session.grants(&format!("{}, {}", self.state(), self.window())) {
            Some(grants) if error.code.as_deref() == Some(NO_PRIVILEGE) => error.help(format!(
                "set the connection's `work_schema` to a schema where this account may create tables, or have an administrator run:\n    {};\n    {grants};",
                self.state_ddl().join(";\n    ")
            )),
            _ => error,
        })
    }

    async fn create_state(&self) -> Result<()> {
        self.session.lock(&self.state(), false).await?;
        self.session.create_work_schema().await?;
        for statement in self.state_ddl() {
            self.session.execute(&statement, &[]).await?;
        }
        Ok(())
    }

    fn state_ddl(&self) -> [String; 3] {
        let (state, window, dialect) = (self.state(), self.window(), self.session.dialect());
        let (name, bytes) = (dialect.name_type(), dialect.bytes_type());
        [
            format!(
                "create table if not exists {state} (name {name} primary key, target text, version bigint not null, body text)"
            ),
            format!(
                "create table if not exists {window} (ledger bigint, hash {bytes}, position bigint, copies bigint not null, primary key (ledger, hash))"
            ),
            format!("insert into {state} (name, version) values ('format', {FORMAT}) on conflict do nothing"),
        ]
    }

    fn check_age(&self) -> Result<()> {
        let born = self.attempt.task.get_timestamp().map_or(0, |time| time.to_unix().0);
        if (SystemTime::UNIX_EPOCH + Duration::from_secs(born)).elapsed().is_ok_and(|age| age > TASK_LIFE) {
            return Err(Error::new(
                ErrorKind::Refused,
                "this task began over 29 days ago, and its mark may have been pruned",
            ));
        }
        Ok(())
    }

    pub(super) async fn raise_fence(&self, fence: u32) -> Result<Option<Outcome>> {
        self.check_age()?;
        let sql = format!(
            "insert into {} as state (name, version) values ($1, {fence}) on conflict (name) do update
             set version = case when state.version < {fence} then {fence} else state.version end returning body",
            self.state()
        );
        let rows = self.session.query(&sql, &[&self.task_row()]).await?;
        rows.into_iter().flatten().flatten().next().map(|mark| self.decode(&mark)).transpose()
    }

    /// Locks the task's row for this transaction, unless a later attempt has raised the fence.
    pub(super) async fn pass_fence(&self) -> Result<()> {
        fail::fail_point!("unfenced", |_| Ok(()));
        self.check_age()?;
        let attempt = self.attempt.number;
        let sql = format!(
            "insert into {} as state (name, version) values ($1, {attempt}) on conflict (name) do update
             set version = {attempt} where state.version <= {attempt} and state.body is null",
            self.state()
        );
        match self.session.execute(&sql, &[&self.task_row()]).await? {
            1 => Ok(()),
            _ => {
                self.attempt.set_in_doubt(true);
                Err(Error::new(ErrorKind::Stopped, "a later attempt has taken this task over"))
            }
        }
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
            let cutoff =
                (SystemTime::now() - MARKS_KEPT).duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
            let oldest = Builder::from_unix_timestamp_millis(cutoff.as_millis() as u64, &[0; 10]).into_uuid();
            let spent: String = spent.iter().map(|task| format!(", 'task:{task}'")).collect();
            let sql = format!(
                "delete from {state} where name in (''{spent}) or (name > 'task:' and name < 'task:{oldest}')"
            );
            self.session.execute(&sql, &[]).await?;
        }
        Ok(())
    }

    pub(super) async fn read_watermark(&self, key: &str) -> Result<Option<(Watermark, i64)>> {
        let sql = format!("select version, body from {} where name = $1", self.state());
        let rows = self.session.query(&sql, &[&format!("watermark:{key}")]).await?;
        let stored = number(rows.first()).zip(rows.first().and_then(|row| row[1].as_deref()));
        stored.map(|(version, body)| Ok((self.decode(body)?, version))).transpose()
    }

    /// Stores the new watermark, if the stored one is still the one that the run started from.
    pub(super) async fn swap_watermark(&self, advance: &Advance, target: &str) -> Result<()> {
        let state = self.state();
        let sql = match advance.version {
            Some(version) => format!(
                "update {state} set target = $2, body = $3, version = version + 1 where name = $1 and version = {version}"
            ),
            // Versions start from the clock, so that a watermark made anew repeats none.
            None => format!(
                "insert into {state} (name, target, body, version) values ($1, $2, $3, {}) on conflict do nothing",
                chrono::Utc::now().timestamp_micros()
            ),
        };
        match self
            .session
            .execute(&sql, &[&format!("watermark:{}", advance.key), target, &encode(&advance.watermark)?])
            .await?
        {
            1 => Ok(()),
            _ => Err(Error::unavailable(format!("another run moved the watermark of {target} meanwhile"))
                .help("run it again")),
        }
    }

    /// Removes the watermarks of `target`, apart from `kept`: the rows that they stood for are gone.
    pub(super) async fn forget_watermarks(&self, target: &str, kept: Option<&str>) -> Result<()> {
        let sql = format!(
            "delete from {} where name > 'watermark:' and target = $1 and name <> $2 returning name, body",
            self.state()
        );
        for row in
            self.session.query(&sql, &[target, &format!("watermark:{}", kept.unwrap_or_default())]).await?
        {
            if let [Some(name), Some(body)] = &row[..] {
                self.clear_ledger(self.decode::<Watermark>(body)?.ledger(&name["watermark:".len()..]))
                    .await?;
            }
        }
        Ok(())
    }

    fn decode<T: DeserializeOwned>(&self, body: &str) -> Result<T> {
        serde_json::from_str(body).map_err(|error| {
            Error::new(ErrorKind::Refused, format!("a row of {} is damaged: {error}", self.state()))
        })
    }
}

fn encode(body: &impl Serialize) -> Result<String> {
    serde_json::to_string(body).map_err(Error::internal)
}

/// The first value of a row, as a number.
pub(super) fn number(row: Option<&Vec<Option<String>>>) -> Option<i64> {
    row?.first()?.as_deref()?.parse().ok()
}
