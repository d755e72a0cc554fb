//! A run and its tasks, and every change of state that they can make. No I/O: a turn loads runs,
//! calls these methods, and stores what changed.

mod gate;
mod parts;
mod start;
mod task;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::time::Duration;

pub use gate::{Gate, Seat, next_to_pass};
pub use parts::Part;
use serde::{Deserialize, Serialize};
pub use start::Start;
pub use task::{Attempt, Stage, Task};
use tideload_common::definition::{DEFAULT_POOL, Event, Notify, Params, TablePair};
use tideload_proto::{Counts, Error, ErrorKind, RunState, TableGroup, TaskState, Trigger};

use crate::time::Time;

pub type RunId = i64;

pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Run {
    pub id: RunId,
    pub job: String,
    pub version: i64,
    pub state: RunState,
    pub trigger: Trigger,
    #[serde(skip_serializing_if = "is_default")]
    pub params: Params,
    #[serde(skip_serializing_if = "is_default")]
    pub full_refresh: bool,
    /// A digest of the records that were sent with it.
    #[serde(skip_serializing_if = "is_default")]
    pub input: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub input_bytes: i64,
    /// The name of the token that started it.
    #[serde(skip_serializing_if = "is_default")]
    pub by: String,
    /// As a `traceparent`.
    #[serde(skip_serializing_if = "is_default")]
    pub trace: String,
    /// A cron run that was missed, or came while such runs were being worked off.
    #[serde(skip_serializing_if = "is_default")]
    pub catches_up: bool,
    /// No other run has the same: the job with a cron time or an idempotency key.
    #[serde(skip_serializing_if = "is_default")]
    pub once: Option<String>,
    /// The concurrency ID and its limit.
    #[serde(skip_serializing_if = "is_default")]
    pub lock: Option<(String, u32)>,
    #[serde(skip_serializing_if = "is_default")]
    pub timeout: Option<Duration>,
    #[serde(skip_serializing_if = "is_default")]
    pub notify: Vec<Notify>,
    pub scheduled_at: Time,
    pub created_at: Time,
    /// Its place in line: when it was created, or last retried.
    pub queued_at: Time,
    pub started_at: Option<Time>,
    pub finished_at: Option<Time>,
    /// When it ended, once its notifications have ended too. Retention counts from here.
    pub idle_since: Option<Time>,
    /// The state that it is being stopped towards.
    #[serde(skip_serializing_if = "is_default")]
    pub stopping: Option<RunState>,
    #[serde(skip_serializing_if = "is_default")]
    pub reason: String,
    #[serde(skip_serializing_if = "is_default")]
    pub counts: Counts,
    /// A task for each step in the job's order, then those added since. Stored apart.
    #[serde(skip)]
    pub tasks: Vec<Task>,
}

impl Run {
    /// Otherwise it is a worker's errand, with a title in brackets.
    pub fn has_job(&self) -> bool {
        tideload_proto::names_job(&self.job)
    }

    pub fn has_ended_since(&self, before: Option<&Self>) -> bool {
        self.finished_at.is_some() && before.is_none_or(|before| before.finished_at != self.finished_at)
    }

    /// When it times out.
    pub fn due_at(&self) -> Option<Time> {
        let is_timed = self.state == RunState::Running && self.stopping.is_none();
        self.started_at.zip(self.timeout).filter(|_| is_timed).map(|(started, timeout)| started + timeout)
    }

    /// The tasks that decide how it ends.
    pub fn steps(&self) -> impl Iterator<Item = &Task> {
        self.tasks.iter().filter(|task| task.is_step() && task.part.is_none())
    }

    /// Starts the run, which holds its concurrency ID from now until it ends.
    pub fn admit(&mut self, now: Time) {
        (self.state, self.started_at) = (RunState::Running, Some(now));
        self.advance(now);
    }

    /// Starts or skips the tasks whose predecessors have ended, and ends the run after its last task.
    pub fn advance(&mut self, now: Time) {
        if self.state != RunState::Running {
            return;
        }
        self.gather_parts(now);
        let mut has_skipped = true;
        while std::mem::take(&mut has_skipped) {
            for number in 0..self.tasks.len() {
                match self.readiness(&self.tasks[number]) {
                    Some(Ok(())) => self.tasks[number].get_in_line(now),
                    Some(Err((reason, follows_failure))) => {
                        self.tasks[number].follows_failure = follows_failure;
                        self.tasks[number].skip(reason, now);
                        has_skipped = true;
                    }
                    None => {}
                }
            }
        }
        self.counts = self.steps().filter_map(|task| task.outcome.as_ref()?.counts).sum();
        if self.steps().all(|task| task.ended().is_some()) {
            let any = |state| self.steps().any(|task| task.ended() == Some(state));
            self.state = match self.stopping {
                _ if any(TaskState::Unknown) => RunState::Unknown,
                Some(state) if any(TaskState::Cancelled) => state,
                _ if any(TaskState::Failed) => RunState::Failed,
                _ => RunState::Succeeded,
            };
            self.finished_at = Some(now);
            if self.stopping.take().is_some_and(|state| state != self.state) {
                self.reason.clear();
            }
        }
    }

    pub fn tasks_of<'a>(&'a self, step: &'a str) -> impl Iterator<Item = &'a Task> {
        self.steps().filter(move |task| task.step == step)
    }

    /// Once all of a step's tasks have ended, the worst of their states.
    pub fn step_state(&self, step: &str) -> Option<TaskState> {
        let rank = |state: &TaskState| {
            [TaskState::Unknown, TaskState::Failed, TaskState::Cancelled]
                .iter()
                .position(|bad| bad == state)
                .unwrap_or(usize::MAX)
        };
        self.tasks_of(step).map(Task::ended).collect::<Option<Vec<_>>>()?.into_iter().min_by_key(rank)
    }

    /// Adds a task for each group of tables that the task `number` has found.
    pub fn add_tables(&mut self, number: usize, groups: Vec<TableGroup>, now: Time) {
        let blank = self.tasks[number].offspring();
        let taken = self.taken_by_others(number);
        for group in groups {
            let tables = group
                .tables
                .into_iter()
                .map(|pair| TablePair { schema: pair.schema, table: pair.table, target: pair.target })
                .collect();
            let task = self.tasks.push_mut(Task { tables, ..blank.clone() });
            if let Some((pair, other)) =
                task.tables.iter().find_map(|pair| Some((pair, taken.get(&pair.target.to_lowercase())?)))
            {
                let error = Error::new(
                    ErrorKind::Definition,
                    format!(
                        "the step `{other}` loads {} too, and one would remove the other's rows",
                        pair.target
                    ),
                );
                task.refuse(
                    Error {
                        help: "give each step targets of its own, as in `table: \"erp_{{table}}\"`"
                            .to_owned(),
                        ..error
                    },
                    now,
                );
            } else if self.stopping.is_some() {
                task.stop(now);
            }
        }
    }

    /// The targets, each with its step, that the step of the task `number` cannot share.
    fn taken_by_others(&self, number: usize) -> HashMap<String, String> {
        let own = &self.tasks[number];
        let clashes = |other: &&Task| {
            other.step != own.step
                && own
                    .fills
                    .as_ref()
                    .zip(other.fills.as_ref())
                    .is_some_and(|(one, other)| one.0 == other.0 && (one.1 || other.1))
        };
        let tasks = self.tasks.iter().filter(clashes).flat_map(|other| self.tasks_of(&other.step));
        tasks
            .flat_map(|task| task.tables.iter().map(|pair| (pair.target.to_lowercase(), task.step.clone())))
            .collect()
    }

    /// For a pending task whose predecessors have all ended: whether it runs, or why not, and whether that is
    /// because something failed.
    fn readiness(&self, task: &Task) -> Option<Result<(), (String, bool)>> {
        let ended = |&number: &u32| self.step_state(&self.tasks[number as usize].step);
        if task.stage != Stage::Pending
            || !task.after.iter().chain(&task.after_failure).all(|number| ended(number).is_some())
        {
            return None;
        }
        // A step that was skipped because of a failure passes it on.
        let has_failed = |&number: &u32| {
            self.tasks[number as usize].follows_failure
                || matches!(ended(&number), Some(TaskState::Failed | TaskState::Unknown))
        };
        Some(match task.after.iter().find(|number| ended(number) != Some(TaskState::Succeeded)) {
            Some(&number) => Err((
                format!("`{}` did not succeed", self.tasks[number as usize].step),
                task.after.iter().any(has_failed),
            )),
            None if task.after_failure.is_empty() || task.after_failure.iter().any(has_failed) => Ok(()),
            None => Err(("nothing that it handles has failed".to_owned(), false)),
        })
    }

    /// Asks the run to end as `state`. It does so once it is known what each task committed.
    pub fn stop(&mut self, state: RunState, reason: String, now: Time) {
        if self.state.has_ended() || self.stopping.is_some() {
            return;
        }
        (self.state, self.stopping, self.reason) = (RunState::Running, Some(state), reason);
        self.tasks.iter_mut().filter(|task| task.is_step()).for_each(|task| task.stop(now));
        self.advance(now);
    }

    /// Whether the task's attempt has been asked to stop.
    pub fn is_stopping(&self, task: &Task) -> bool {
        (self.stopping.is_some() && task.is_step())
            || task.part.is_some_and(|part| self.tasks[part.of.0].error.is_some())
    }

    /// Puts an ended run back in line, to repeat the tasks that did not succeed.
    pub fn retry(&mut self, now: Time) {
        self.tasks
            .iter_mut()
            .filter(|task| task.is_step() && task.part.is_none() && !task.was_refused())
            .for_each(|task| task.reopen(now));
        (self.state, self.queued_at, self.started_at, self.finished_at) =
            (RunState::Waiting, now, None, None);
        self.reason.clear();
        if self.lock.is_none() {
            self.admit(now);
        }
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.state, RunState::Failed | RunState::TimedOut | RunState::Unknown)
    }

    /// Adds a task for each webhook that wants to hear how the run ended.
    pub fn add_notifications(&mut self, follows_failure: bool, now: Time) {
        let events: &[Event] = match self.state {
            _ if self.has_failed() => &[Event::Failed],
            RunState::Succeeded if follows_failure => &[Event::Recovered, Event::Succeeded],
            RunState::Succeeded => &[Event::Succeeded],
            RunState::Cancelled if self.steps().any(|task| task.ended() == Some(TaskState::Failed)) => {
                &[Event::Failed, Event::Cancelled]
            }
            RunState::Cancelled => &[Event::Cancelled],
            _ => &[],
        };
        for notify in &self.notify {
            if let Some(&event) = events.iter().find(|event| notify.when.contains(event)) {
                let body = crate::notification::body(self, event);
                let mut task = Task::notification(
                    &notify.connection,
                    body,
                    self.tasks.first().map_or(DEFAULT_POOL, |task| &task.pool),
                );
                task.get_in_line(now);
                self.tasks.push(task);
            }
        }
    }
}
