//! A task whose source is divided waits for a task for each part, and then makes another attempt, which
//! commits. The parts count only through it: it ends as they make it end.

use std::fmt;

use serde::{Deserialize, Serialize};
use tideload_common::task::Division;
use tideload_proto::{LogLine, TaskState};

use super::{Run, Stage, Task};
use crate::time::Time;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Part {
    /// The task that it is of, and that task's attempt that made it.
    pub of: (usize, u32),
    number: u32,
    count: u32,
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "part {} of {}", self.number + 1, self.count)
    }
}

impl Run {
    /// Takes the report that the latest attempt at the task `number` has made `count` parts.
    pub fn divide(&mut self, number: usize, count: u32, log: Vec<LogLine>, now: Time) {
        let task = &mut self.tasks[number];
        if task.divide(count, log, now) {
            let (of, blank) = ((number, task.attempts.len() as u32), task.offspring());
            self.tasks.extend(
                (0..count).map(|number| Task { part: Some(Part { of, number, count }), ..blank.clone() }),
            );
        }
    }

    /// What the worker of `task` is told. One that only settles is told of none, and so removes them all.
    pub fn division_for(&self, task: &Task) -> Option<Division> {
        let (owner, attempt) = match task.part {
            Some(Part { of: (number, attempt), .. }) => (&self.tasks[number], attempt),
            None => (task, task.division.filter(|_| task.verdict.is_none())?),
        };
        Some(Division {
            name: format!("{}_{attempt}", owner.id?.simple()),
            part: task.part.map(|part| part.number as usize),
        })
    }

    /// Stops the parts that are of no use any more, and moves on each task whose parts have ended.
    pub(super) fn gather_parts(&mut self, now: Time) {
        for number in 0..self.tasks.len() {
            let Task { stage: Stage::Divided, division: Some(attempt), .. } = self.tasks[number] else {
                continue;
            };
            let is_own = |task: &Task| task.part.is_some_and(|part| part.of == (number, attempt));
            let has_failed =
                |task: &&Task| matches!(task.ended(), Some(TaskState::Failed | TaskState::Unknown));
            if let Some(failed) = self.tasks.iter().filter(|task| is_own(task)).find(has_failed) {
                let error = failed.error.clone().unwrap_or_default();
                self.tasks[number].error.get_or_insert(error);
            }
            let verdict = match &self.tasks[number].error {
                Some(_) => Some(TaskState::Failed),
                None => self.stopping.map(|_| TaskState::Cancelled),
            };
            if verdict.is_some() {
                self.tasks.iter_mut().filter(|task| is_own(task)).for_each(|task| task.stop(now));
            }
            match verdict {
                _ if self.tasks.iter().any(|task| is_own(task) && task.ended().is_none()) => {}
                Some(verdict) => self.tasks[number].conclude(verdict, now),
                None => self.tasks[number].get_in_line(now),
            }
        }
    }
}
