//! Stored records as the API shows them.

use tideload_common::definition::{Connection, TablePair};
use tideload_proto::{self as proto, RunState, TaskState};
use tonic::Status;

use crate::Shared;
use crate::job::JobState;
use crate::run::{Attempt, Gate, Run, Stage, Task};
use crate::time::Time;
use crate::watermark::WatermarkCopy;

pub fn job(job: JobState) -> proto::Job {
    proto::Job {
        name: job.name,
        version: job.version,
        description: job.description,
        timezone: job
            .schedule
            .as_ref()
            .map(|schedule| schedule.timezone().name().to_owned())
            .unwrap_or_default(),
        cron: job.schedule.map(|schedule| schedule.cron).unwrap_or_default(),
        paused: job.is_paused,
        next_run_at: job.next_at.and_then(Time::stamp),
        definition: String::new(),
        last_failed_run: job.summary.last_failed,
        last_succeeded_run: job.summary.last_succeeded,
        succeeded_at: job.summary.succeeded_at.stamp().filter(|_| job.summary.succeeded_at.0 > 0),
        unfinished_runs: job.summary.unfinished as u64,
    }
}

pub fn connection(name: &str, connection: &Connection) -> proto::Connection {
    proto::Connection {
        name: name.to_owned(),
        url: tideload_common::location::redact(&connection.url),
        active: connection.is_active(),
        read_only: connection.read_only,
        max_concurrency: connection.max_concurrency.unwrap_or(0),
    }
}

pub fn watermark(copy: WatermarkCopy) -> proto::Watermark {
    let pending = copy.request.map(|request| request.in_words()).unwrap_or_default();
    proto::Watermark {
        job: copy.job,
        step: copy.step,
        scope: copy.scope,
        current: copy.current,
        updated_at: copy.updated_at.and_then(Time::stamp),
        pending,
    }
}

pub fn run(run: &Run, with_tasks: bool) -> proto::Run {
    let concurrency_id = run.lock.as_ref().map(|(id, _)| id.clone()).unwrap_or_default();
    proto::Run {
        id: run.id,
        job: run.job.clone(),
        job_version: run.version,
        state: run.state.into(),
        trigger: run.trigger.into(),
        params: run.params.clone().into_iter().collect(),
        scheduled_at: run.scheduled_at.stamp(),
        created_at: run.created_at.stamp(),
        started_at: run.started_at.and_then(Time::stamp),
        finished_at: run.finished_at.and_then(Time::stamp),
        reason: match (run.state, run.stopping) {
            (RunState::Waiting, _) => format!("for the concurrency ID `{concurrency_id}`"),
            (_, Some(state)) => format!("being stopped: {} {}", state.in_words(), run.reason),
            _ => run.reason.clone(),
        },
        concurrency_id,
        counts: Some(run.counts),
        tasks: (0..)
            .zip(&run.tasks)
            .filter(|_| with_tasks)
            .map(|(number, each)| task(run, number, each))
            .collect(),
        full_refresh: run.full_refresh,
        by: run.by.clone(),
    }
}

fn task(run: &Run, number: u32, task: &Task) -> proto::Task {
    let (state, reason) = match task.stage {
        Stage::Pending if run.state == RunState::Waiting => {
            (TaskState::Waiting, "for its run to start".to_owned())
        }
        Stage::Pending => {
            let earlier =
                task.after.iter().chain(&task.after_failure).map(|&number| &run.tasks[number as usize]);
            let names: Vec<_> = earlier
                .filter(|earlier| run.step_state(&earlier.step).is_none())
                .map(|earlier| earlier.step.as_str())
                .collect();
            (TaskState::Waiting, format!("for `{}`", names.join("`, `")))
        }
        Stage::Blocked => (TaskState::Waiting, format!("for the connection `{}`", task.limits[task.taken].0)),
        Stage::Backoff => {
            (TaskState::Waiting, format!("to try again at {}", task.due_at.unwrap_or_default().in_words()))
        }
        Stage::Held | Stage::Outbox | Stage::Queued | Stage::Unserved => {
            (TaskState::Queued, format!("for a worker of the pool `{}`", task.pool))
        }
        Stage::Divided => (TaskState::Waiting, "for its parts".to_owned()),
        Stage::Running => (TaskState::Running, String::new()),
        Stage::Ended(state) => (state, task.reason.clone()),
    };
    let attempt = |(number, attempt): (u32, &Attempt)| proto::Attempt {
        number,
        worker: attempt.worker.clone(),
        started_at: attempt.started_at.stamp(),
        finished_at: attempt.finished_at.and_then(Time::stamp),
        result: result(task, attempt),
        settles: attempt.settles,
    };
    proto::Task {
        number,
        step: task.name(),
        state: state.into(),
        reason: if task.verdict.is_some() && !task.in_doubt {
            format!("{reason} to remove what its parts staged").trim_start().to_owned()
        } else if task.verdict.is_some() {
            format!("{reason} to find out whether it committed").trim_start().to_owned()
        } else {
            reason
        },
        attempts: (1..).zip(&task.attempts).map(attempt).collect(),
        progress: task.progress.clone(),
        outcome: task.outcome.clone(),
        error: task.error.clone(),
        notification: !task.is_step(),
        part: task.part.map(|part| part.to_string()).unwrap_or_default(),
        tables: task.tables.iter().map(TablePair::name).collect(),
    }
}

/// How an attempt ended, in words.
pub fn result(task: &Task, attempt: &Attempt) -> String {
    match &task.outcome {
        Some(outcome) if attempt.result.is_empty() => outcome.summary(),
        _ => attempt.result.clone(),
    }
}

/// A run with its tasks, and with who is in the way of those that wait.
pub async fn explained(shared: &Shared, stored: &Run) -> Result<proto::Run, Status> {
    const MOST_EXPLAINED: usize = 20;
    let mut view = run(stored, true);
    let seats = stored
        .seats()
        .into_iter()
        .filter(|(gate, seat)| seat.waits && matches!(gate, Gate::ConcurrencyId(_) | Gate::Connection(_)));
    for (gate, seat) in seats.take(MOST_EXPLAINED) {
        let (holders, ahead) = shared.store.connect().await?.ahead_of(&gate, &seat).await?;
        let holders: Vec<String> = holders.iter().map(|run| format!("run {run}")).collect();
        let reason = if let Gate::Connection(_) = gate {
            &mut view.tasks[seat.number as usize].reason
        } else {
            &mut view.reason
        };
        reason.push_str(&format!(", held by {}, with {ahead} more ahead", holders.join(", ")));
    }
    // One that has only just been published needs no explaining.
    if let Some(task) =
        stored.tasks.iter().find(|task| matches!(task.stage, Stage::Held | Stage::Queued | Stage::Unserved))
    {
        let workers = super::lists::live_workers(shared, "", i64::MAX).await?;
        let serving: Vec<_> = workers
            .iter()
            .filter(|worker| (worker.pool == task.pool || shared.queue.merges_pools()) && !worker.draining)
            .collect();
        let why = match serving.iter().map(|worker| worker.busy == worker.slots).min() {
            None => "none is running",
            Some(true) => "all are busy",
            Some(false) => "one has room, so it is on its way, or the queue is down",
        };
        view.tasks
            .iter_mut()
            .filter(|task| task.state() == TaskState::Queued)
            .for_each(|task| task.reason.push_str(&format!("; {why}")));
    }
    Ok(view)
}
