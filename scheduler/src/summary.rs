//! Sums over the runs, for each job and each hour. A turn adds what it has changed, so that nobody
//! has to count a backlog or read a history.

use std::collections::BTreeMap;

use tideload_proto::RunState;

use crate::run::{Run, RunId};
use crate::time::Time;

pub const HOUR: i64 = 3_600_000_000;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Summary {
    pub unfinished: i64,
    /// Of those.
    pub input_bytes: i64,
    pub last_failed: RunId,
    pub last_succeeded: RunId,
    pub succeeded_at: Time,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Hour {
    pub succeeded: i64,
    pub failed: i64,
    pub written: i64,
    pub rejected: i64,
}

/// What one turn adds.
#[derive(Default)]
pub struct Sums {
    pub jobs: BTreeMap<String, Summary>,
    pub hour: Hour,
}

impl Sums {
    pub fn add(&mut self, before: Option<&Run>, run: &Run, now: Time) {
        let is_open = |run: &Run| i64::from(!run.state.has_ended());
        let (opened, has_ended) = (is_open(run) - before.map_or(0, is_open), run.has_ended_since(before));
        let earlier = before.map(|before| before.counts).unwrap_or_default();
        if !run.has_job() || (opened == 0 && !has_ended && run.counts == earlier) {
            return;
        }
        let job = self.jobs.entry(run.job.clone()).or_default();
        job.unfinished += opened;
        job.input_bytes += opened * run.input_bytes;
        self.hour.written += run.counts.written.saturating_sub(earlier.written) as i64;
        self.hour.rejected += run.counts.rejected.saturating_sub(earlier.rejected) as i64;
        if has_ended && run.state == RunState::Succeeded {
            (job.last_succeeded, job.succeeded_at) = (job.last_succeeded.max(run.id), now);
            self.hour.succeeded += 1;
        } else if has_ended && run.has_failed() {
            job.last_failed = job.last_failed.max(run.id);
            self.hour.failed += 1;
        }
    }
}
