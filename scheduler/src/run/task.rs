//! A task's way from waiting to its end. It ends only when it is known whether it committed, or
//! when the destination has been asked in vain.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tideload_common::backoff;
use tideload_common::definition::TablePair;
use tideload_proto::{AttemptReport, Error, ErrorKind, LogLine, Outcome, Progress, TaskState};
use uuid::Uuid;

use super::{Part, is_default};
use crate::time::Time;

/// A task that takes down this many workers is not given to another.
const MAX_LOST: u32 = 5;
/// How often a destination is asked whether a task committed.
const MAX_SETTLES: u32 = 6;
const NOTIFICATION_RETRIES: u32 = 10;
const ID_LIFE: Duration = Duration::from_secs(28 * 86_400);
const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const LONGEST_BACKOFF: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// Earlier steps have not ended.
    #[default]
    Pending,
    /// Waits for its step's share of the queue.
    Held,
    /// Waits for a connection with a `max_concurrency`.
    Blocked,
    /// Its pool has no worker, so it has given its connections up until `due_at`.
    Unserved,
    /// To be published. It is again at `due_at`, unless the queue has confirmed it.
    Outbox,
    Queued,
    /// Under a lease, until `due_at`.
    Running,
    /// Waits for the tasks of its parts.
    Divided,
    /// Waits until `due_at` for its next attempt.
    Backoff,
    Ended(TaskState),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Task {
    /// The step's name, or a notification's connection.
    pub step: String,
    #[serde(skip_serializing_if = "is_default")]
    pub after: Vec<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub after_failure: Vec<u32>,
    pub pool: String,
    pub retries: u32,
    /// Its connections that have a `max_concurrency`, by name. All tasks take them in this order,
    /// so none waits for another in a circle.
    #[serde(skip_serializing_if = "is_default")]
    pub limits: Vec<(String, u32)>,
    /// It can commit something.
    #[serde(skip_serializing_if = "is_default")]
    pub writes: bool,
    /// Its share of a step with `from.tables`. The step's first task has none: it finds them.
    #[serde(skip_serializing_if = "is_default")]
    pub tables: Vec<TablePair>,
    /// For the task that finds a step's tables: where they go, and whether other rows there are removed.
    #[serde(skip_serializing_if = "is_default")]
    pub fills: Option<(String, bool)>,
    /// It stages a part of another task's source.
    #[serde(skip_serializing_if = "is_default")]
    pub part: Option<Part>,
    /// The attempt that has divided its source. What the parts stage must be committed or removed.
    #[serde(skip_serializing_if = "is_default")]
    pub division: Option<u32>,

    /// What it does, in a run that has no job: a `TaskSpec`.
    #[serde(skip_serializing_if = "is_default")]
    pub errand: Option<serde_json::Value>,
    /// What a notification posts.
    #[serde(skip_serializing_if = "is_default")]
    pub notification: Option<serde_json::Value>,

    pub stage: Stage,
    /// When it got in line.
    pub since: Time,
    #[serde(skip_serializing_if = "is_default")]
    pub due_at: Option<Time>,
    /// How many of `limits` it holds.
    #[serde(skip_serializing_if = "is_default")]
    pub taken: usize,
    /// Its name in the destination, from its first claim.
    #[serde(skip_serializing_if = "is_default")]
    pub id: Option<Uuid>,
    #[serde(skip_serializing_if = "is_default")]
    pub attempts: Vec<Attempt>,
    #[serde(skip_serializing_if = "is_default")]
    pub spent: Spent,
    /// An attempt may have committed, or still could.
    #[serde(skip_serializing_if = "is_default")]
    pub in_doubt: bool,
    /// How it ends if it turns out not to have committed. Further attempts only settle that.
    #[serde(skip_serializing_if = "is_default")]
    pub verdict: Option<TaskState>,
    #[serde(skip_serializing_if = "is_default")]
    pub reason: String,
    /// It was skipped because an earlier step failed.
    #[serde(skip_serializing_if = "is_default")]
    pub follows_failure: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub progress: Option<Progress>,
    #[serde(skip_serializing_if = "is_default")]
    pub outcome: Option<Outcome>,
    #[serde(skip_serializing_if = "is_default")]
    pub error: Option<Error>,
}

/// The attempts that count towards each limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Spent {
    pub failed: u32,
    pub lost: u32,
    pub settles: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Attempt {
    pub worker: String,
    /// The worker's number for the claim, by which a repeated call is known.
    pub claim: u64,
    pub started_at: Time,
    pub finished_at: Option<Time>,
    /// How it ended, unless with the task's outcome.
    #[serde(skip_serializing_if = "is_default")]
    pub result: String,
    #[serde(skip_serializing_if = "is_default")]
    pub settles: bool,
    /// The requests to move a watermark that it was given.
    #[serde(skip_serializing_if = "is_default")]
    pub requests: Vec<Uuid>,
    #[serde(skip_serializing_if = "is_default")]
    pub log: Vec<LogLine>,
}

impl Task {
    pub(super) fn notification(connection: &str, body: serde_json::Value, pool: &str) -> Self {
        Self {
            step: connection.to_owned(),
            pool: pool.to_owned(),
            retries: NOTIFICATION_RETRIES,
            notification: Some(body),
            ..Self::default()
        }
    }

    /// A task that does some of its work.
    pub(super) fn offspring(&self) -> Self {
        let Self { step, pool, retries, limits, .. } = self;
        Self {
            step: step.clone(),
            pool: pool.clone(),
            retries: *retries,
            limits: limits.clone(),
            writes: true,
            ..Self::default()
        }
    }

    pub fn is_step(&self) -> bool {
        self.notification.is_none()
    }

    pub fn name(&self) -> String {
        if self.is_step() { self.step.clone() } else { format!("notify {}", self.step) }
    }

    /// With its table, if it has its own.
    pub fn full_name(&self) -> String {
        tideload_proto::task_name(
            &self.name(),
            &self.part.map(|part| part.to_string()).unwrap_or_default(),
            &self.tables.iter().map(TablePair::name).collect::<Vec<_>>(),
        )
    }

    pub fn ended(&self) -> Option<TaskState> {
        if let Stage::Ended(state) = self.stage { Some(state) } else { None }
    }

    pub fn waits_for_worker(&self) -> bool {
        matches!(self.stage, Stage::Outbox | Stage::Queued)
    }

    pub(super) fn get_in_line(&mut self, now: Time) {
        (self.stage, self.since, self.due_at, self.taken) = (Stage::Held, now, None, 0);
    }

    /// Passes the gate at which it waits.
    pub fn pass(&mut self, now: Time) {
        if self.stage == Stage::Blocked {
            self.taken += 1;
        } else {
            self.since = now;
        }
        self.stage = Stage::Blocked;
        if self.taken >= self.limits.len() {
            self.publish(now);
        }
    }

    /// The turn sets `due_at` when it hands the task to the outbox.
    pub fn publish(&mut self, now: Time) {
        (self.stage, self.since, self.due_at) = (Stage::Outbox, now, None);
    }

    /// Starts an attempt, if the task is waiting for one. Says whether this claim holds the task.
    pub fn claim(&mut self, worker: &str, claim: u64, now: Time, lease: Duration) -> bool {
        if self.waits_for_worker() {
            let started = uuid::Timestamp::from_unix(
                uuid::NoContext,
                now.utc().timestamp() as u64,
                now.utc().timestamp_subsec_nanos(),
            );
            self.id.get_or_insert_with(|| Uuid::new_v7(started));
            self.attempts.push(Attempt {
                worker: worker.to_owned(),
                claim,
                started_at: now,
                settles: self.verdict.is_some(),
                ..Attempt::default()
            });
            (self.stage, self.due_at) = (Stage::Running, Some(now + lease));
        }
        self.stage == Stage::Running
            && self.attempts.last().is_some_and(|attempt| attempt.worker == worker && attempt.claim == claim)
    }

    pub fn is_latest(&self, id: &str, attempt: u32) -> bool {
        self.attempts.len() == attempt as usize && self.id.is_some_and(|own| Uuid::try_parse(id) == Ok(own))
    }

    /// Takes the latest attempt's report. Says whether the task has succeeded by it.
    pub fn report(&mut self, report: AttemptReport, is_stopping: bool, now: Time) -> bool {
        // A success counts even after its lease, as long as no other attempt has begun.
        if self.ended().is_some() || (self.stage != Stage::Running && report.outcome.is_none()) {
            return self.outcome.is_some();
        }
        let result = match (&report.outcome, &report.error) {
            (Some(_), _) => "",
            (None, Some(error)) => &error.message,
            (None, None) => "nothing had been committed",
        };
        self.close_attempt(result.to_owned(), Some(report.log), now);
        self.in_doubt = report.in_doubt && report.outcome.is_none();
        let kind = report.error.as_ref().map(Error::kind);
        match (report.outcome, kind) {
            (Some(outcome), _) => {
                (self.outcome, self.error) = (Some(outcome), None);
                self.end(TaskState::Succeeded, now);
            }
            (None, _) if self.verdict.is_some() => self.settled(report.error, now),
            (None, _) if is_stopping => self.conclude(TaskState::Cancelled, now),
            (None, Some(ErrorKind::Stopped)) => self.publish(now),
            (None, Some(ErrorKind::Unavailable)) if self.spent.failed < self.retries => {
                self.error = report.error;
                self.back_off(self.spent.failed, now);
                self.spent.failed += 1;
            }
            (None, _) => {
                self.error = report.error;
                self.conclude(TaskState::Failed, now);
            }
        }
        self.outcome.is_some()
    }

    /// Takes the report of an attempt that has divided the source. Says whether it is news.
    pub(super) fn divide(&mut self, parts: u32, log: Vec<LogLine>, now: Time) -> bool {
        let division = Some(self.attempts.len() as u32);
        if self.ended().is_some() || self.verdict.is_some() || self.division == division {
            return false;
        }
        self.close_attempt(format!("divided into {parts} parts"), Some(log), now);
        (self.stage, self.due_at, self.taken) = (Stage::Divided, None, 0);
        (self.division, self.in_doubt, self.error) = (division, false, None);
        true
    }

    /// The lease has run out.
    pub fn lose(&mut self, is_stopping: bool, now: Time) {
        const LOST: &str = "its worker stopped answering";
        self.close_attempt(LOST.to_owned(), None, now);
        self.in_doubt = self.writes;
        self.spent.lost += 1;
        if self.verdict.is_some() {
            self.settled(Some(Error::new(ErrorKind::Unavailable, LOST)), now);
        } else if is_stopping {
            self.conclude(TaskState::Cancelled, now);
        } else if self.spent.lost >= MAX_LOST {
            let error = Error::new(
                ErrorKind::Internal,
                format!("{MAX_LOST} workers stopped answering while they ran this task"),
            );
            self.error = Some(Error {
                help: "look in their logs for a crash, or for a lack of memory".to_owned(),
                ..error
            });
            self.conclude(TaskState::Failed, now);
        } else {
            self.publish(now);
        }
    }

    /// Whether it matters to others that its pool has a worker: it holds connections, or has news for people.
    pub fn needs_worker(&self) -> bool {
        (self.taken > 0 && !self.in_doubt) || !self.is_step() || self.stage == Stage::Unserved
    }

    /// Looks, while it waits for a worker, at the `pools` that have one. It looks again at `next`.
    pub fn look_for_worker(&mut self, pools: &BTreeSet<String>, now: Time, next: Time) {
        self.due_at = Some(next);
        match (pools.contains(&self.pool), pools.first()) {
            (true, _) if self.stage == Stage::Unserved => {
                (self.stage, self.since, self.due_at) = (Stage::Blocked, now, None)
            }
            (false, _) if self.is_step() => (self.stage, self.taken) = (Stage::Unserved, 0),
            (false, Some(other)) => {
                self.pool.clone_from(other);
                self.publish(now);
            }
            _ => {}
        }
    }

    /// The back-off is over.
    pub fn wake(&mut self, now: Time) {
        if self.in_doubt { self.publish(now) } else { self.get_in_line(now) }
    }

    /// A running attempt hears of it when it renews its lease.
    pub(super) fn stop(&mut self, now: Time) {
        // One that was retried and has not started again is as it was.
        if self.stage == Stage::Pending && self.in_doubt {
            self.end(TaskState::Unknown, now);
        }
        if self.ended().is_none()
            && !matches!(self.stage, Stage::Running | Stage::Divided)
            && self.verdict.is_none()
        {
            self.conclude(TaskState::Cancelled, now);
        }
    }

    pub(super) fn skip(&mut self, reason: String, now: Time) {
        self.reason = reason;
        self.end(TaskState::Skipped, now);
    }

    pub(super) fn refuse(&mut self, error: Error, now: Time) {
        self.error = Some(error);
        self.end(TaskState::Failed, now);
    }

    pub(super) fn was_refused(&self) -> bool {
        self.attempts.is_empty() && self.error.is_some()
    }

    pub(super) fn reopen(&mut self, now: Time) {
        if self.outcome.is_none() {
            // Under its id the next attempt finds the mark, and the pages that were committed. A
            // destination refuses an old id, so that one is kept only while the outcome is unknown.
            let born = self.id.and_then(|id| id.get_timestamp()).map_or(0, |time| time.to_unix().0 as i64);
            (self.follows_failure, self.division) = (false, None);
            self.id = self.id.filter(|_| self.in_doubt || Time(born * 1_000_000) > now - ID_LIFE);
            (self.stage, self.spent, self.error, self.reason) =
                (Stage::Pending, Spent::default(), None, String::new());
        }
    }

    fn close_attempt(&mut self, result: String, log: Option<Vec<LogLine>>, now: Time) {
        self.progress = None;
        if let Some(attempt) = self.attempts.last_mut() {
            (attempt.finished_at, attempt.result) = (Some(now), result);
            attempt.log = log.unwrap_or_else(|| std::mem::take(&mut attempt.log));
        }
    }

    /// No more work will be tried. The task ends as `verdict`, once it is sure not to have committed,
    /// and a worker has removed what its parts staged.
    pub(super) fn conclude(&mut self, verdict: TaskState, now: Time) {
        if !self.in_doubt && self.division.is_none() {
            return self.end(verdict, now);
        }
        self.verdict = Some(verdict);
        if !self.waits_for_worker() {
            self.publish(now);
        }
    }

    fn settled(&mut self, error: Option<Error>, now: Time) {
        let is_passing = error
            .as_ref()
            .is_some_and(|error| matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Stopped));
        self.spent.settles += 1;
        match self.verdict {
            _ if is_passing
                && self.spent.settles < MAX_SETTLES
                && (self.in_doubt || self.division.is_some()) =>
            {
                self.back_off(self.spent.settles - 1, now)
            }
            Some(verdict) if !self.in_doubt => self.end(verdict, now),
            _ => {
                self.error = error;
                self.end(TaskState::Unknown, now);
            }
        }
    }

    /// While it is in doubt an earlier attempt may be using its connections, so it keeps them.
    fn back_off(&mut self, earlier: u32, now: Time) {
        (self.stage, self.due_at) =
            (Stage::Backoff, Some(now + backoff::delay(FIRST_BACKOFF, LONGEST_BACKOFF, earlier)));
        if !self.in_doubt {
            self.taken = 0;
        }
    }

    fn end(&mut self, state: TaskState, now: Time) {
        (self.stage, self.since, self.due_at, self.taken, self.verdict) =
            (Stage::Ended(state), now, None, 0, None);
    }
}
