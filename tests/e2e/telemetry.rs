//! Traces, metrics and logs, as collectors get them.

use std::cell::RefCell;
use std::process::Command;

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message;

use crate::support::{
    Broker, Cluster, Ran, Request, Response, Server, Store, eventually, free_port, http_client, until,
};

/// Receives OTLP over HTTP.
pub struct Collector(Server, RefCell<Vec<Request>>);

impl Collector {
    pub fn start() -> Self {
        Self(Server::start(|_| Response::ok("")), RefCell::default())
    }

    pub fn exports(&self) -> Vec<Request> {
        self.1.borrow_mut().extend(self.0.requests());
        self.1.borrow().clone()
    }

    /// Not yet started.
    pub fn cluster(&self) -> Cluster {
        let mut cluster = Cluster::stopped(Store::Postgres, &Broker::shared_url(), 1);
        for (name, value) in [
            ("OTEL_EXPORTER_OTLP_ENDPOINT", self.0.url.as_str()),
            ("OTEL_BSP_SCHEDULE_DELAY", "100"),
            ("OTEL_METRIC_EXPORT_INTERVAL", "500"),
        ] {
            cluster.set(name, value);
        }
        cluster
    }

    pub fn spans(&self) -> Vec<Span> {
        let exports = self.exports().into_iter().filter(|request| request.path == "/v1/traces");
        let resources = exports
            .flat_map(|request| ExportTraceServiceRequest::decode(&request.body[..]).unwrap().resource_spans);
        resources.flat_map(|resource| resource.scope_spans).flat_map(|scope| scope.spans).collect()
    }
}

const JOB: &str = "jobs: { j: { steps: { s: { from: { connection: db, table: a, incremental: at }, types: { n: integer }, on_bad_row: reject, max_rejects: 1,
    to: { connection: db, table: b, mode: append } } } } }";

#[test]
fn one_trace_runs_from_the_command_to_the_commit_and_promtool_takes_the_metrics() {
    let (collector, port) = (Collector::start(), free_port());
    let mut cluster = collector.cluster();
    cluster.start_schedulers();
    cluster.db.run("create table a (at timestamptz, n text); insert into a values ('2020-01-01', '1'), ('2020-01-02', '2'), ('2020-01-01', 'x')");
    cluster.apply(JOB);
    let scrape = || cluster.http("GET", "/metrics").bearer_auth("test-token").send().unwrap().text().unwrap();
    let run = cluster.submit("j");
    until("the task is ready", || scrape().contains("tideload_tasks_ready{pool=\"default\"} 1\n"));
    let worker = cluster.worker_with(&[
        ("TIDELOAD_METRICS_LISTEN", &format!("127.0.0.1:{port}")),
        ("TIDELOAD_LOG_FORMAT", "json"),
    ]);
    cluster.ends(run, "succeeded");

    let ancestry = eventually("the whole trace has come", || {
        let spans = collector.spans();
        let parent = |child: &&Span| {
            spans.iter().find(|span| span.span_id == child.parent_span_id && span.trace_id == child.trace_id)
        };
        let line: Vec<_> =
            std::iter::successors(spans.iter().find(|span| span.name == "commit"), parent).collect();
        line.last()?
            .parent_span_id
            .is_empty()
            .then(|| line.iter().map(|span| span.name.clone()).collect::<Vec<_>>())
    });
    assert_eq!(ancestry, ["commit", "task", "queue", "run", "Scheduler/SubmitRun", "command"]);
    let has_rows =
        |request: &Request| request.path == "/v1/metrics" && request.whole().contains("tideload_rows");
    until("metrics are exported", || collector.exports().iter().any(has_rows));

    let workers =
        http_client().get(format!("http://127.0.0.1:{port}/metrics")).send().unwrap().text().unwrap();
    let schedulers = [
        "tideload_rows_total{job_name=\"j\",outcome=\"written\"} 2\n",
        "tideload_rejects_total{job_name=\"j\"} 1\n",
        "tideload_start_delay_seconds_count{pool=\"default\"} 1\n",
        "tideload_tasks_waiting 0\n",
        "tideload_watermark_age_seconds{job_name=\"j\"",
        "tideload_last_success_timestamp_seconds{job_name=\"j\"}",
    ];
    for (text, lines) in
        [(scrape(), &schedulers[..]), (workers, &["tideload_worker_slots", "tideload_worker_rows_total"])]
    {
        assert!(lines.iter().all(|line| text.contains(line)), "{text}");
        let file = std::fs::File::open(cluster.write("metrics.txt", text).path("metrics.txt")).unwrap();
        Ran::from(
            Command::new("promtool")
                .args(["check", "metrics"])
                .stdin(file)
                .output()
                .expect("scripts/install-tools installs promtool"),
        )
        .ok();
    }
    worker.await_log("2 written");
    let lines: Vec<serde_json::Value> =
        worker.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().any(|line| line["run"] == run && line["job"] == "j"));
}
