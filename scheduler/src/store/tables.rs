//! The rows that a turn writes, gathered so that they reach the database as batches.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{Param, Result};
use crate::job::JobState;
use crate::run::{Gate, Run, Seat, Task};
use crate::summary::{HOUR, Hour, Summary, Sums};
use crate::time::Time;
use crate::watermark::WatermarkCopy;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Table {
    Definitions,
    Jobs,
    JobVersions,
    Runs,
    Tasks,
    Seats,
    Watermarks,
    Workers,
    Tokens,
    Audit,
    Summaries,
    Hours,
}

impl Table {
    /// Its name, its key, and its other columns.
    fn schema(self) -> (&'static str, &'static str, &'static str) {
        match self {
            Self::Definitions => ("definitions", "name", "body"),
            Self::Jobs => ("jobs", "name", "uses, due_at, body"),
            Self::JobVersions => ("job_versions", "job, version", "body"),
            Self::Runs => ("runs", "id", "job, state, once, due_at, idle_since, body"),
            Self::Tasks => ("tasks", "run, number", "due_at, pool, since, body"),
            Self::Seats => ("seats", "gate, waits, since, run, number", "room"),
            Self::Watermarks => ("watermarks", "name", "body"),
            Self::Workers => ("workers", "name", "seen_at, body"),
            Self::Tokens => ("tokens", "name", "hash, body"),
            Self::Audit => ("audit", "name", "body"),
            Self::Summaries => {
                ("summaries", "job", "unfinished, input_bytes, last_failed, last_succeeded, succeeded_at")
            }
            Self::Hours => ("hours", "hour", "succeeded, failed, written, rejected"),
        }
    }

    pub(super) fn put(self, rows: &str) -> String {
        let (name, key, others) = self.schema();
        let update = |column: &str| match (self, column) {
            (Self::Hours, _) | (Self::Summaries, "unfinished" | "input_bytes") => {
                format!("{column} = {name}.{column} + excluded.{column}")
            }
            (Self::Summaries, _) => format!(
                "{column} = case when excluded.{column} > {name}.{column} then excluded.{column} else {name}.{column} end"
            ),
            _ => format!("{column} = excluded.{column}"),
        };
        let updates = others.split(", ").map(update).collect::<Vec<_>>().join(", ");
        format!("insert into {name} ({key}, {others}) {rows} on conflict ({key}) do update set {updates}")
    }

    pub(super) fn delete(self, keys: &str) -> String {
        let (name, key, _) = self.schema();
        format!("delete from {name} where ({key}) in ({keys})")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Change {
    Delete,
    Put,
}

/// Each key may be written once.
#[derive(Default)]
pub struct Writes(BTreeMap<(Table, Change), Vec<Vec<Param>>>);

impl Writes {
    pub(super) fn into_batches(self) -> impl Iterator<Item = (Table, Change, Vec<Vec<Param>>)> {
        self.0.into_iter().map(|((table, change), rows)| (table, change, rows))
    }

    /// `columns` are all of the table's but its last, `body`.
    fn put(&mut self, table: Table, mut columns: Vec<Param>, body: &impl Serialize) -> Result<()> {
        columns.push(serde_json::to_string(body)?.into());
        self.0.entry((table, Change::Put)).or_default().push(columns);
        Ok(())
    }

    /// For the tables whose key is a name.
    pub fn delete(&mut self, table: Table, name: &str) {
        self.0.entry((table, Change::Delete)).or_default().push(vec![name.into()]);
    }

    pub fn definition(&mut self, name: &str, body: &impl Serialize) -> Result<()> {
        self.put(Table::Definitions, vec![name.into()], body)
    }

    pub fn job(&mut self, job: &JobState) -> Result<()> {
        let uses = (!job.is_deleted).then(|| format!(",{},", job.uses.join(",")));
        self.put(Table::Jobs, vec![job.name.as_str().into(), uses.into(), job.next_at.into()], job)
    }

    pub fn job_version(&mut self, job: &JobState, file: &impl Serialize) -> Result<()> {
        self.put(Table::JobVersions, vec![job.name.as_str().into(), job.version.into()], file)
    }

    pub fn run(&mut self, run: &Run) -> Result<()> {
        let columns = vec![
            run.id.into(),
            run.job.as_str().into(),
            run.state.in_words().into(),
            run.once.clone().into(),
            run.due_at().into(),
            run.idle_since.into(),
        ];
        self.put(Table::Runs, columns, run)
    }

    pub fn task(&mut self, run: &Run, number: u32, task: &Task) -> Result<()> {
        let pool = task.waits_for_worker().then(|| task.pool.clone());
        self.put(
            Table::Tasks,
            vec![run.id.into(), number.into(), task.due_at.into(), pool.into(), task.since.into()],
            task,
        )
    }

    pub fn seat(&mut self, gate: &Gate, seat: &Seat, is_taken: bool) {
        let mut row = vec![
            gate.to_string().into(),
            seat.waits.into(),
            seat.since.into(),
            seat.run.into(),
            seat.number.into(),
        ];
        row.extend(is_taken.then(|| seat.room.into()));
        self.0
            .entry((Table::Seats, if is_taken { Change::Put } else { Change::Delete }))
            .or_default()
            .push(row);
    }

    pub fn watermark(&mut self, watermark: &WatermarkCopy) -> Result<()> {
        self.put(Table::Watermarks, vec![watermark.name().into()], watermark)
    }

    /// Adds to what is stored.
    pub fn sums(&mut self, sums: Sums, now: Time) {
        for (job, Summary { unfinished, input_bytes, last_failed, last_succeeded, succeeded_at }) in sums.jobs
        {
            let numbers =
                [unfinished, input_bytes, last_failed, last_succeeded, succeeded_at.0].map(Param::from);
            self.0
                .entry((Table::Summaries, Change::Put))
                .or_default()
                .push([job.into()].into_iter().chain(numbers).collect());
        }
        if sums.hour != Hour::default() {
            let Hour { succeeded, failed, written, rejected } = sums.hour;
            self.0.insert(
                (Table::Hours, Change::Put),
                vec![[now.0 / HOUR, succeeded, failed, written, rejected].map(Param::from).into()],
            );
        }
    }

    pub fn token(&mut self, hash: &str, token: &tideload_proto::Token) -> Result<()> {
        self.put(Table::Tokens, vec![token.name.as_str().into(), hash.into()], token)
    }

    pub fn audit(&mut self, now: Time, entry: &tideload_proto::AuditEntry) -> Result<()> {
        self.put(Table::Audit, vec![format!("{:020} {}", now.0, uuid::Uuid::now_v7().simple()).into()], entry)
    }

    pub fn worker(&mut self, worker: &tideload_proto::Worker, now: Time) -> Result<()> {
        self.put(Table::Workers, vec![worker.id.as_str().into(), now.into()], worker)
    }
}
