//! A job as the store keeps it, and the versions of its definition.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use tideload_common::calendar::Calendar;
use tideload_common::definition::{Job, JobFile, Schedule};

use crate::summary::Summary;
use crate::time::Time;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobState {
    pub name: String,
    /// Goes on counting if the job is deleted and applied again.
    pub version: i64,
    pub description: String,
    /// How many it has.
    pub steps: usize,
    pub schedule: Option<Schedule>,
    /// The stored names of the connections and imports in its definition.
    pub uses: Vec<String>,
    pub is_paused: bool,
    pub is_deleted: bool,
    /// The first cron time that has not been dealt with.
    pub next_at: Option<Time>,
    /// Its last run to succeed or fail, failed. Kept only for a job with `notify`.
    pub is_failing: bool,
    /// As it was read. It is stored apart.
    #[serde(skip)]
    pub summary: Summary,
}

impl JobState {
    pub fn calendar(&self) -> Option<Calendar> {
        self.schedule.as_ref()?.calendar().ok()
    }

    /// Goes on from the next cron time, so that nothing is replayed.
    pub fn restart_schedule(&mut self, now: Time) {
        let calendar = self.calendar().filter(|_| !self.is_paused && !self.is_deleted);
        self.next_at = calendar.and_then(|calendar| calendar.next(now.utc())).map(Time::from);
    }
}

/// One version of a job, with all that it uses. It never changes.
#[derive(Debug)]
pub struct Definition {
    pub version: i64,
    /// Holds exactly one job.
    pub file: JobFile,
    pub params_used: BTreeSet<String>,
}

impl Definition {
    pub fn new(file: JobFile, version: i64) -> Option<Self> {
        Some(Self { version, params_used: file.params_used(file.jobs.first()?.1), file })
    }

    pub fn name(&self) -> &str {
        self.file.jobs.first().map_or("", |(name, _)| name)
    }

    pub fn job(&self) -> &Job {
        &self.file.jobs[0]
    }
}
