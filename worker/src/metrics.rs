//! The worker's metrics.

use std::sync::Arc;
use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry::metrics::{Counter, Histogram};
use tideload_common::telemetry::{SECONDS, meter};
use tideload_proto::AttemptReport;
use tokio::sync::Semaphore;

pub struct Metrics {
    attempts: Histogram<f64>,
    rows: Counter<u64>,
}

impl Metrics {
    pub fn new(free: &Arc<Semaphore>) -> Self {
        let (meter, slots, free) = (meter(), free.available_permits() as u64, free.clone());
        let gauge = |name, about| meter.u64_observable_gauge(name).with_description(about);
        gauge("tideload_worker_slots", "How many tasks it can run at once.")
            .with_callback(move |gauge| gauge.observe(slots, &[]))
            .build();
        let busy = gauge("tideload_worker_busy_slots", "How many tasks it is running.");
        busy.with_callback(move |gauge| gauge.observe(slots - free.available_permits() as u64, &[])).build();
        let attempts = meter
            .f64_histogram("tideload_worker_attempt_duration_seconds")
            .with_description("How long its attempts took.");
        Self {
            attempts: attempts.with_boundaries(SECONDS.to_vec()).build(),
            rows: meter
                .u64_counter("tideload_worker_rows")
                .with_description("The rows of its tasks, by what became of them.")
                .build(),
        }
    }

    pub fn count(&self, report: &AttemptReport, took: Duration) {
        self.attempts.record(
            took.as_secs_f64(),
            &[KeyValue::new("result", if report.error.is_some() { "failed" } else { "done" })],
        );
        let counts = report.outcome.as_ref().and_then(|outcome| outcome.counts).unwrap_or_default();
        for (name, count) in counts.named().into_iter().filter(|(_, count)| *count > 0) {
            self.rows.add(count, &[KeyValue::new("outcome", name)]);
        }
    }
}
