//! One attempt, from its assignment to its report.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use tideload_common::task::TaskSpec;
use tideload_common::telemetry;
use tideload_engine::{Attempt, Error, ErrorKind, Outcome};
use tideload_proto::{Assignment, RunId};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;
use tracing::field::Empty;

use crate::{Worker, report};

/// How long a destination may take to say whether a stopped attempt had committed.
const SETTLING_TIME: Duration = Duration::from_secs(45);

/// Takes a slot and the lease at once, and does the rest in a task of its own.
pub fn start(worker: &Arc<Worker>, assignment: Assignment) {
    let Some(lease) = assignment.lease.clone() else { return };
    let slot = worker.slots.clone().try_acquire_owned();
    let attempt =
        Arc::new(Attempt::new(lease.task_id.parse().unwrap_or_default(), lease.attempt, assignment.in_doubt));
    let stop = worker.shutdown.hand_back.child_token();
    worker.leases.hold(lease.clone(), attempt.clone(), stop.clone());
    let own = worker.clone();
    let (run, job, step) = (lease.task.unwrap_or_default().run, &assignment.job, &assignment.step);
    let span = tracing::info_span!(
        "task",
        run,
        job,
        step,
        attempt = lease.attempt,
        otel.kind = "consumer",
        otel.status_code = Empty
    );
    let (span, start) = (telemetry::continue_trace(span, &assignment.traceparent), Instant::now());
    worker.tasks.spawn(async move {
        let spec = spec(&own, &assignment, run).await;
        let result = match &spec {
            Ok(spec) => {
                execute(&own, spec, assignment.settle, &attempt, &stop).instrument(span.clone()).await
            }
            Err(error) => Err(error.clone()),
        };
        span.record("otel.status_code", if result.is_ok() { "ok" } else { "error" });
        drop((slot, span));
        let report = report::of(lease.clone(), result, &attempt);
        own.metrics.count(&report, start.elapsed());
        let (job, step) = (assignment.job, assignment.step);
        match (&report.outcome, &report.error) {
            (Some(outcome), _) => tracing::info!(run, job, step, "{}", outcome.summary()),
            (None, Some(error)) => {
                tracing::warn!(run, job, step, attempt = lease.attempt, "{}", error.message)
            }
            (None, None) => tracing::info!(run, job, step, "nothing had been committed"),
        }
        if own.reporter.report(report).await
            && let Ok(spec) = &spec
        {
            own.engine.release(spec, &attempt);
        }
        own.leases.let_go(&lease);
    });
}

async fn spec(worker: &Worker, assignment: &Assignment, id: i64) -> Result<TaskSpec, Error> {
    let mut spec: TaskSpec = serde_json::from_str(&assignment.spec_json).map_err(|error| {
        Error::definition(format!("this worker cannot read the task: {error}"))
            .help("upgrade the workers before the schedulers")
    })?;
    if assignment.has_input && !assignment.settle {
        let input =
            worker.client.dispatch(|mut client| async move { client.get_input(RunId { id }).await }).await;
        spec.input = Some(
            input
                .map_err(|status| {
                    Error::unavailable(format!("cannot get the run's input: {}", status.message()))
                })?
                .records
                .into_bytes()
                .into(),
        );
    }
    Ok(spec)
}

/// `None` if it was only to settle, and nothing had been committed.
async fn execute(
    worker: &Worker,
    spec: &TaskSpec,
    only_settle: bool,
    attempt: &Arc<Attempt>,
    stop: &CancellationToken,
) -> Result<Option<Outcome>, Error> {
    let mut interruption = None;
    if !only_settle {
        interruption = Some(
            match stop
                .run_until_cancelled(AssertUnwindSafe(worker.engine.execute(spec, attempt)).catch_unwind())
                .await
            {
                Some(Ok(result)) => return result.map(Some),
                Some(Err(_)) => Error::internal("a panic; the worker's log has it"),
                None if worker.shutdown.hand_back.is_cancelled() => {
                    Error::new(ErrorKind::Stopped, "its worker was shutting down")
                }
                None => Error::new(ErrorKind::Stopped, "it was told to stop"),
            },
        );
    }
    let settled = tokio::time::timeout(SETTLING_TIME, worker.engine.settle(spec, attempt)).await;
    match (
        settled.unwrap_or_else(|_| Err(Error::unavailable("the destination does not answer"))),
        interruption,
    ) {
        (Ok(Some(outcome)), _) => Ok(Some(outcome)),
        (_, Some(interruption)) => Err(interruption),
        (settled, None) => settled,
    }
}
