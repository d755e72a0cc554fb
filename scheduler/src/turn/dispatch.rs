//! What workers say: claims, renewals and reports. Each names its attempt, and counts only if that
//! is still the task's latest.

use async_trait::async_trait;
use tideload_proto::{
    ClaimRequest, ClaimResponse, ErrorKind, Lease, RenewRequest, RenewResponse, ReportRequest, ReportResponse,
};
use tonic::Status;

use super::assignment::imports;
use super::{Needs, Turn};
use crate::run::{Run, RunId, Stage};
use crate::sequencer::{Command, Fault};

fn run_of(lease: &Option<Lease>) -> Option<RunId> {
    Some(lease.as_ref()?.task?.run)
}

impl Turn<'_> {
    /// Notes where a task has moved its watermarks, and drops the requests that it applied or refused.
    async fn copy_watermarks(&mut self, id: RunId, number: usize) -> Result<(), Fault> {
        let (now, run) = (self.now, self.run(id)?);
        let (job, version) = (run.job.clone(), run.version);
        let definition = self.definition(&job, version).await?;
        let run = self.run(id)?;
        let task = &run.tasks[number];
        let given = task.attempts.last().map(|attempt| attempt.requests.clone()).unwrap_or_default();
        let outcomes = task.outcome.iter().flat_map(|outcome| {
            if outcome.tables.is_empty() { std::slice::from_ref(outcome) } else { &outcome.tables }
        });
        let moves: Vec<_> = outcomes.map(|outcome| outcome.watermark.clone()).collect();
        for (n, (.., blank)) in imports(&definition, run, task).into_iter().enumerate() {
            let Some(blank) = blank else { continue };
            let copy = self.watermark(blank).await?;
            match moves.get(n).cloned().flatten() {
                Some(moved) => {
                    copy.request.take_if(|request| moved.request_id.parse() == Ok(request.id));
                    (copy.current, copy.updated_at) = (Some(moved), Some(now));
                }
                None => drop(copy.request.take_if(|request| given.contains(&request.id))),
            }
        }
        Ok(())
    }

    /// The run and the number of the task whose latest attempt `lease` is.
    fn leased(&mut self, lease: &Lease) -> Option<(&mut Run, usize)> {
        let at = lease.task?;
        let run = self.run(at.run).ok()?;
        run.tasks
            .get(at.number as usize)?
            .is_latest(&lease.task_id, lease.attempt)
            .then_some((run, at.number as usize))
    }
}

#[async_trait]
impl Command for ClaimRequest {
    type Reply = ClaimResponse;

    fn needs(&self, needs: &mut Needs) {
        needs.runs.extend(self.tasks.iter().map(|task| task.run));
    }

    async fn apply(mut self, turn: &mut Turn<'_>) -> Result<ClaimResponse, Fault> {
        let (now, shared) = (turn.now, turn.shared);
        self.tasks.sort_by_key(|at| (at.run, at.number));
        self.tasks.dedup();
        let mut assignments = Vec::new();
        for at in self.tasks {
            let Ok(run) = turn.run(at.run) else { continue };
            if run
                .tasks
                .get_mut(at.number as usize)
                .is_some_and(|task| task.claim(&self.worker, self.sequence, now, shared.settings.lease))
            {
                shared.shares.count_claim(run.share(at.number));
                assignments.push(turn.assignment(at).await?);
            }
        }
        Ok(ClaimResponse { assignments })
    }
}

#[async_trait]
impl Command for RenewRequest {
    type Reply = RenewResponse;

    fn needs(&self, needs: &mut Needs) {
        needs.runs.extend(self.renewals.iter().filter_map(|renewal| run_of(&renewal.lease)));
    }

    async fn apply(self, turn: &mut Turn<'_>) -> Result<RenewResponse, Fault> {
        let (now, term) = (turn.now, turn.shared.settings.lease);
        let worker =
            self.worker.filter(|worker| (1..=256).contains(&worker.id.len()) && !worker.id.contains('\0'));
        let worker =
            worker.ok_or_else(|| Status::invalid_argument("a worker needs an id of at most 256 bytes"))?;
        turn.workers.insert(worker.id.clone(), (!self.leaving).then_some(worker));
        let mut stop = Vec::new();
        for renewal in self.renewals {
            let Some(lease) = renewal.lease else { continue };
            let Some((run, number)) =
                turn.leased(&lease).filter(|(run, number)| run.tasks[*number].stage == Stage::Running)
            else {
                stop.push(lease);
                continue;
            };
            if run.is_stopping(&run.tasks[number]) && run.tasks[number].verdict.is_none() {
                stop.push(lease);
            }
            let task = &mut run.tasks[number];
            task.progress = renewal.progress;
            if let Some(attempt) = task.attempts.last_mut() {
                attempt.log = renewal.log;
            }
            // Workers call often, to hear of cancellations. Not each call need be a write.
            task.due_at = task.due_at.filter(|&due| due > now + term.mul_f32(0.8)).or(Some(now + term));
        }
        Ok(RenewResponse { stop, lease_millis: term.as_millis() as u64 })
    }
}

#[async_trait]
impl Command for ReportRequest {
    type Reply = ReportResponse;

    fn needs(&self, needs: &mut Needs) {
        needs.runs.extend(self.reports.iter().filter_map(|report| run_of(&report.lease)));
    }

    async fn apply(self, turn: &mut Turn<'_>) -> Result<ReportResponse, Fault> {
        let now = turn.now;
        let mut succeeded = Vec::new();
        for mut report in self.reports {
            let Some(lease) = report.lease.take() else { continue };
            let Some((run, number)) = turn.leased(&lease) else { continue };
            if let Some(parts @ 1..) = report.outcome.as_ref().map(|outcome| outcome.parts) {
                run.divide(number, parts, report.log, now);
                run.advance(now);
                continue;
            }
            let is_stopping = run.is_stopping(&run.tasks[number]);
            let is_refused =
                report.error.as_ref().is_some_and(|error| error.kind() == ErrorKind::WatermarkRefused);
            let is_news = run.tasks[number].ended().is_none();
            let groups = report
                .outcome
                .as_mut()
                .map(|outcome| std::mem::take(&mut outcome.groups))
                .unwrap_or_default();
            let has_succeeded = run.tasks[number].report(report, is_stopping, now);
            if is_news && has_succeeded {
                run.add_tables(number, groups, now);
            }
            run.advance(now);
            let (id, is_import) = (
                run.id,
                run.tasks[number].errand.is_none()
                    && run.tasks[number].outcome.as_ref().is_some_and(|outcome| !outcome.target.is_empty()),
            );
            if is_news && (is_import || is_refused) {
                turn.copy_watermarks(id, number).await?;
            }
            succeeded.extend(has_succeeded.then_some(lease));
        }
        Ok(ReportResponse { succeeded })
    }
}
