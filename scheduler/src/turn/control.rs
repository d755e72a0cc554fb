//! What users do to runs, jobs and watermarks that exist.

use std::time::Duration;

use async_trait::async_trait;
use tideload_common::definition::Mode;
use tideload_common::position::Position;
use tideload_common::suggest;
use tideload_common::task::WatermarkRequest;
use tideload_proto::{RunState, SetWatermarkRequest};
use tonic::Status;
use uuid::Uuid;

use super::{Needs, Turn};
use crate::job::JobState;
use crate::run::RunId;
use crate::sequencer::{Command, Fault};
use crate::watermark::WatermarkCopy;

pub struct Cancel(pub RunId);

#[async_trait]
impl Command for Cancel {
    type Reply = RunId;

    fn needs(&self, needs: &mut Needs) {
        needs.runs.push(self.0);
    }

    async fn apply(self, turn: &mut Turn<'_>) -> Result<RunId, Fault> {
        let now = turn.now;
        let run = turn.run(self.0)?;
        if run.state.has_ended() && run.state != RunState::Cancelled {
            return Err(Status::failed_precondition(format!(
                "run {} has already ended: {}",
                run.id,
                run.state.in_words()
            ))
            .into());
        }
        run.stop(RunState::Cancelled, "on request".to_owned(), now);
        let change = format!("cancelled run {} of {}", run.id, run.job);
        turn.audit(change)?;
        Ok(self.0)
    }
}

pub struct Retry(pub RunId);

#[async_trait]
impl Command for Retry {
    type Reply = RunId;

    fn needs(&self, needs: &mut Needs) {
        needs.runs.push(self.0);
    }

    async fn apply(self, turn: &mut Turn<'_>) -> Result<RunId, Fault> {
        let now = turn.now;
        let run = turn.run(self.0)?;
        let problem = match run.state {
            RunState::Waiting | RunState::Running => "has not ended",
            RunState::Succeeded => "succeeded, so there is nothing to repeat",
            _ if run.steps().next().is_none() => "never started; use `backfill` or `submit`",
            _ if !run.has_job() && !run.tasks.iter().any(|task| task.writes) => {
                "only looked at something; ask again"
            }
            _ => {
                run.retry(now);
                let change = format!("retried run {} of {}", run.id, run.job);
                turn.audit(change)?;
                return Ok(self.0);
            }
        };
        Err(Status::failed_precondition(format!("run {} {problem}", run.id)).into())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum JobChange {
    Pause,
    Resume,
    Delete,
}

pub struct ChangeJob(pub String, pub JobChange);

#[async_trait]
impl Command for ChangeJob {
    type Reply = JobState;

    fn needs(&self, needs: &mut Needs) {
        needs.jobs.push(self.0.clone());
    }

    async fn apply(self, turn: &mut Turn<'_>) -> Result<JobState, Fault> {
        let now = turn.now;
        let stored = turn.job(&self.0)?.clone();
        turn.permit(|caller| caller.reach_job(&stored))?;
        // It could be made again without its limit.
        if self.1 == JobChange::Delete
            && !turn.current_definition(&self.0).await?.job().connections.is_empty()
        {
            turn.permit(|caller| match caller.role() {
                tideload_proto::Role::Admin => Ok(()),
                _ => Err(caller.denied(format!("delete `{}`, which is limited to `connections`", self.0))),
            })?;
        }
        let verb = match self.1 {
            JobChange::Pause => "paused",
            JobChange::Resume => "resumed",
            JobChange::Delete => "deleted",
        };
        turn.audit(format!("{verb} the job {}", self.0))?;
        let job = turn.job(&self.0)?;
        if self.1 != JobChange::Resume || job.is_paused {
            (job.is_paused, job.is_deleted) = (self.1 == JobChange::Pause, self.1 == JobChange::Delete);
            job.restart_schedule(now);
        }
        Ok(job.clone())
    }
}

#[async_trait]
impl Command for SetWatermarkRequest {
    type Reply = WatermarkCopy;

    fn needs(&self, needs: &mut Needs) {
        needs.jobs.push(self.job.clone());
    }

    async fn apply(self, turn: &mut Turn<'_>) -> Result<WatermarkCopy, Fault> {
        let to = self.value.as_deref().map(Position::parse).transpose().map_err(Status::invalid_argument)?;
        // No wall clock is further ahead than this.
        if matches!(to, Some(Position::Time(time)) if time > (turn.now + Duration::from_secs(14 * 3600)).0) {
            return Err(Status::invalid_argument(
                "a watermark in the future would skip every row until then",
            )
            .into());
        }
        let definition = turn.current_definition(&self.job).await?;
        let params = definition.params(self.params).map_err(Status::invalid_argument)?;
        let steps = definition.job().steps.iter().map(|(name, step)| (name, definition.file.resolve(step)));
        let steps: Vec<_> = steps
            .filter(|(_, step)| {
                step.incremental().is_some()
                    || step.overrides.values().any(|changes| changes.incremental.is_some())
            })
            .collect();
        let Some((name, step)) =
            steps.iter().find(|(name, _)| **name == self.step || (self.step.is_empty() && steps.len() == 1))
        else {
            let help = suggest::nearest(&self.step, steps.iter().map(|(name, _)| name));
            return Err(Status::invalid_argument(format!(
                "name an incremental step of `{}`; {help}",
                self.job
            ))
            .into());
        };
        let table = Some(self.table.as_str()).filter(|table| !table.is_empty());
        if table.is_some() != step.has_tables() {
            return Err(Status::invalid_argument(
                "a step with `from.tables` needs --table, and no other takes it",
            )
            .into());
        }
        let watermark = turn
            .watermark(WatermarkCopy::new(&self.job, name, &step.watermark_scope(&params, table)))
            .await?;
        if table.is_some() && watermark.current.is_none() {
            return Err(Status::not_found(format!(
                "`{}` has no watermark yet; name it as `watermarks list` shows it",
                self.table
            ))
            .into());
        }
        // The worker checks both again, against the destination. This spares the user a failed run.
        if let Some((current, from)) = watermark
            .current
            .as_ref()
            .and_then(|current| Some((&current.value, Position::parse(&current.value).ok()?)))
        {
            if to.is_some_and(|to| !to.comparable(from)) {
                return Err(Status::invalid_argument(format!(
                    "the watermark is {current}, and the new value is of another type"
                ))
                .into());
            }
            if to < Some(from) && step.to.as_ref().is_some_and(|to| to.mode == Some(Mode::Append)) {
                return Err(Status::failed_precondition(format!(
                    "moving the watermark back from {current} would append rows a second time\n  help: `tideload submit {} --full-refresh` replaces the table and sets the watermark anew",
                    self.job
                ))
                .into());
            }
        }
        watermark.request = Some(WatermarkRequest {
            id: Uuid::new_v4(),
            value: self.value.map(|value| value.trim().to_owned()),
        });
        let watermark = watermark.clone();
        let how = watermark.request.iter().map(WatermarkRequest::in_words).collect::<String>();
        turn.audit(format!("had the watermark {} {how}", watermark.name().trim_end()))?;
        Ok(watermark)
    }
}
