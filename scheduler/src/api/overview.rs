//! What has failed, what is late, what runs and what waits. It reads sums and the heads of indexes, so
//! neither history nor backlog slows it.

use std::time::Duration;

use tideload_proto::{self as proto, Overview, RunState};
use tonic::Status;

use super::{reach, view};
use crate::Shared;
use crate::access::Caller;
use crate::job::JobState;
use crate::run::{Run, Stage};
use crate::store::Result;
use crate::summary::HOUR;
use crate::time::Time;

const SHOWN: usize = 20;
const LONG_WAIT: Duration = Duration::from_secs(300);
const FAILING: &str =
    "from summaries join jobs on name = job where last_failed > last_succeeded and uses is not null";

fn is_worked_on(run: &Run) -> bool {
    run.tasks.iter().any(|task| task.stage == Stage::Running)
}

fn is_late(run: &Run, job: Option<&JobState>, now: Time) -> bool {
    let calendar = job.and_then(JobState::calendar).filter(|_| run.trigger == proto::Trigger::Cron);
    let next = calendar.and_then(|calendar| calendar.next(run.scheduled_at.utc()));
    let last_move =
        run.tasks.iter().flat_map(|task| &task.attempts).filter_map(|attempt| attempt.finished_at).max();
    let has_stalled =
        !is_worked_on(run) && last_move.max(Some(run.queued_at)).is_some_and(|since| since + LONG_WAIT < now);
    has_stalled || next.is_some_and(|next| Time::from(next) < now)
}

pub async fn overview(shared: &Shared, caller: &Caller) -> Result<Overview, Status> {
    let mut db = shared.store.connect().await?;
    let in_state =
        |state: RunState| format!("from runs where state = '{}' and state <> 'succeeded'", state.in_words());
    let [running, waiting] = [RunState::Running, RunState::Waiting].map(in_state);
    let sql = format!(
        "select * from (select last_failed {FAILING} order by 1 desc limit {SHOWN}) f
         union all select * from (select id {running} order by id limit {}) r
         union all select * from (select id {waiting} order by id limit {SHOWN}) w",
        2 * SHOWN
    );
    let ids = db.query(&sql, []).await?.iter().map(|row| row.int(0)).collect::<Result<_>>()?;
    let mut runs: Vec<Run> = db.runs(ids).await?.into_values().filter(Run::has_job).collect();
    let jobs = db.jobs(runs.iter().map(|run| run.job.clone()).collect()).await?;
    let sql = format!(
        "select now(), (select count(*) {FAILING}), (select count(*) {running} and job not like '(%'),
            (select cast(sum(unfinished) as bigint) from summaries)"
    );
    let totals = db.query(&sql, []).await?.swap_remove(0);
    let (now, mut overview) = (Time(totals.int(0)?), Overview::default());
    if !caller.is_limited() {
        (overview.failing_jobs, overview.running_runs) = (totals.int(1)? as u64, totals.int(2)? as u64);
        overview.waiting_runs = (totals.int(3)? as u64).saturating_sub(overview.running_runs);
        let sql =
            "select hour, succeeded, failed, written, rejected from hours where hour >= $1 order by hour";
        for row in db.query(sql, [(now.0 / HOUR - 7 * 24).into()]).await? {
            let [succeeded, failed, written, rejected] =
                [1, 2, 3, 4].map(|column| row.int(column).unwrap_or(0) as u64);
            overview.hours.push(proto::Hour {
                start: Time(row.int(0)? * HOUR).stamp(),
                succeeded,
                failed,
                written,
                rejected,
            });
        }
    }
    drop(db);
    reach::retain_runs(shared, caller, &mut runs).await?;
    for run in &runs {
        let list = match run.state {
            state if state.has_ended() => &mut overview.failed,
            _ if is_late(run, jobs.iter().find(|job| job.name == run.job), now) => &mut overview.late,
            _ if is_worked_on(run) => &mut overview.running,
            _ => &mut overview.waiting,
        };
        if list.len() < SHOWN {
            list.push(view::explained(shared, run).await?);
        }
    }
    overview.failed.reverse();
    Ok(overview)
}
