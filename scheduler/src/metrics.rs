//! The scheduler's metrics. Counters count what this scheduler has committed. Gauges are read from the
//! store, and so are the same at every scheduler.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry::metrics::{Counter, Histogram};
use tideload_common::position::Position;
use tideload_common::telemetry::{self, SECONDS, meter};

use crate::Shared;
use crate::run::Run;
use crate::store::Result;
use crate::time::Time;
use crate::watermark::WatermarkCopy;

/// The most that a metric keeps apart.
const MOST_SERIES: i64 = 2000;
const EXPORT_PAUSE: Duration = Duration::from_secs(5);

/// Each gauge's name and meaning; its labels; and a query for those, and then its value in millionths.
const GAUGES: [(&str, &str, &[&str], &str); 7] = [
    (
        "tideload_runs_unfinished",
        "Runs that wait or run.",
        &["job_name"],
        "select job, unfinished * 1000000 from summaries where unfinished > 0",
    ),
    (
        "tideload_runs_waiting",
        "Runs that wait for a concurrency ID.",
        &[],
        "select count(*) * 1000000 from runs where state = 'waiting' and state <> 'succeeded'",
    ),
    (
        "tideload_tasks_waiting",
        "Tasks that wait for a limited connection, or for room in the queue.",
        &[],
        "select count(*) * 1000000 from seats where waits = 1 and gate >= 'lock on ' and gate < 'share!'",
    ),
    (
        "tideload_tasks_ready",
        "Tasks in the queue, that a worker could take.",
        &["pool"],
        "select pool, count(*) * 1000000 from tasks where pool is not null group by pool",
    ),
    (
        "tideload_last_success_timestamp_seconds",
        "When a run of the job last succeeded.",
        &["job_name"],
        "select job, succeeded_at from summaries join jobs on name = job where succeeded_at > 0 and uses is not null",
    ),
    (
        "tideload_job_failing",
        "1 if a run has failed, and no later one has succeeded.",
        &["job_name"],
        "select job, cast(1000000 as bigint) from summaries join jobs on name = job where last_failed > last_succeeded and uses is not null",
    ),
    (
        "tideload_workers",
        "Workers heard from in the last minute.",
        &[],
        "select count(*) * 1000000 from workers where seen_at > now() - 60000000",
    ),
];
const WATERMARK_AGE: (&str, &str) = (
    "tideload_watermark_age_seconds",
    "How old the newest row is that a step has loaded. For a number, how long ago the step last ran.",
);

type Readings = HashMap<&'static str, Vec<(f64, Vec<KeyValue>)>>;

pub struct Metrics {
    runs: Counter<u64>,
    rows: Counter<u64>,
    rejects: Counter<u64>,
    start_delay: Histogram<f64>,
    readings: Arc<Mutex<Readings>>,
}

impl Default for Metrics {
    fn default() -> Self {
        let (meter, readings) = (meter(), Arc::<Mutex<Readings>>::default());
        for (name, about) in GAUGES.iter().map(|gauge| (gauge.0, gauge.1)).chain([WATERMARK_AGE]) {
            let readings = readings.clone();
            let gauge =
                meter.f64_observable_gauge(name).with_description(about).with_callback(move |gauge| {
                    let readings = readings.lock().unwrap_or_else(PoisonError::into_inner);
                    readings
                        .get(name)
                        .into_iter()
                        .flatten()
                        .for_each(|(value, labels)| gauge.observe(*value, labels));
                });
            gauge.build();
        }
        let counter = |name, about| meter.u64_counter(name).with_description(about).build();
        let delay = meter
            .f64_histogram("tideload_start_delay_seconds")
            .with_description("From a task being ready to a worker taking it.");
        Self {
            runs: counter("tideload_runs", "Runs that have ended."),
            rows: counter("tideload_rows", "Rows, by what became of them."),
            rejects: counter("tideload_rejects", "Rows that were kept as rejects."),
            start_delay: delay.with_boundaries(SECONDS.to_vec()).build(),
            readings,
        }
    }
}

impl Metrics {
    /// Once the change of a run is committed.
    pub fn count(&self, before: Option<&Run>, run: &Run) {
        let job = || KeyValue::new("job_name", run.job.clone());
        if run.has_job() && run.has_ended_since(before) {
            self.runs.add(1, &[job(), KeyValue::new("state", run.state.in_words())]);
        }
        let earlier = before.map(|before| before.counts).unwrap_or_default();
        for ((name, count), (_, earlier)) in run.counts.named().into_iter().zip(earlier.named()) {
            match name {
                _ if count <= earlier || !run.has_job() => {}
                "rejected" => self.rejects.add(count - earlier, &[job()]),
                _ => self.rows.add(count - earlier, &[job(), KeyValue::new("outcome", name)]),
            }
        }
    }

    pub fn note_start(&self, pool: &str, delay: Duration) {
        self.start_delay.record(delay.as_secs_f64(), &[KeyValue::new("pool", pool.to_owned())]);
    }
}

pub async fn read_gauges(shared: &Shared) -> Result<()> {
    let (mut db, mut readings) = (shared.store.connect().await?, Readings::new());
    for (name, _, labels, sql) in GAUGES {
        for row in db.query(&format!("{sql} limit {MOST_SERIES}"), []).await? {
            let label = |(column, &label)| Ok(KeyValue::new(label, row.text(column)?.to_owned()));
            let own = labels.iter().enumerate().map(label).collect::<Result<_>>()?;
            readings.entry(name).or_default().push((row.int(labels.len())? as f64 / 1e6, own));
        }
    }
    // A watermark's name is its job's and a space, so that job is the last before it.
    let sql = "select w.body, now() from watermarks w
        where exists (select 1 from jobs where name = (select max(name) from jobs where name < w.name) and uses is not null) limit $1";
    for row in db.query(sql, [MOST_SERIES.into()]).await? {
        let WatermarkCopy { job, step, scope, current, updated_at, .. } = row.body(0)?;
        let newest = match current.map(|current| Position::parse(&current.value)) {
            Some(Ok(Position::Time(time))) => Some(Time(time)),
            _ => updated_at,
        };
        let (now, labels) = (Time(row.int(1)?), [("job_name", job), ("step", step), ("scope", scope)]);
        let reading = newest.map(|newest| {
            (newest.until(now).as_secs_f64(), labels.map(|(name, value)| KeyValue::new(name, value)).into())
        });
        readings.entry(WATERMARK_AGE.0).or_default().extend(reading);
    }
    *shared.metrics.readings.lock().unwrap_or_else(PoisonError::into_inner) = readings;
    Ok(())
}

/// Keeps the gauges fresh for an exporter. A scrape reads them itself.
pub async fn keep_fresh(shared: &Shared) {
    while telemetry::exports("METRICS") {
        if let Err(error) = read_gauges(shared).await {
            tracing::debug!("cannot read the gauges: {error}");
        }
        tokio::time::sleep(EXPORT_PAUSE).await;
    }
}
