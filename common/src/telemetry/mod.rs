//! The log, on standard error; metrics, for Prometheus; and where `OTEL_*` asks for it, traces and
//! metrics over OTLP. Libraries are never heard: they would print addresses and headers that are secret.

mod trace;

use std::io::{IsTerminal, stderr};
use std::sync::LazyLock;

use opentelemetry::metrics::Meter;
use opentelemetry::trace::TracerProvider;
use opentelemetry::{KeyValue, global};
use opentelemetry_otlp::{MetricExporter, SpanExporter};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::metrics::SdkMeterProvider;
use opentelemetry_sdk::trace::SdkTracerProvider;
pub use trace::{continue_trace, current_trace, past_span};
use tracing_subscriber::filter::{FilterExt, filter_fn};
use tracing_subscriber::prelude::*;
use tracing_subscriber::{EnvFilter, fmt};

pub const METRICS_TYPE: &str = prometheus::TEXT_FORMAT;
/// For histograms of seconds.
pub const SECONDS: [f64; 12] = [0.005, 0.025, 0.1, 0.5, 2.0, 10.0, 30.0, 60.0, 300.0, 900.0, 3600.0, 14400.0];

static REGISTRY: LazyLock<prometheus::Registry> = LazyLock::new(prometheus::Registry::new);

pub struct Telemetry {
    traces: Option<SdkTracerProvider>,
    metrics: SdkMeterProvider,
}

fn setting(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Whether `TRACES` or `METRICS` are sent.
pub fn exports(signal: &str) -> bool {
    let exporter = setting(&format!("OTEL_{signal}_EXPORTER"));
    let endpoint =
        setting(&format!("OTEL_EXPORTER_OTLP_{signal}_ENDPOINT")).or(setting("OTEL_EXPORTER_OTLP_ENDPOINT"));
    !setting("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"))
        && exporter.map_or(endpoint.is_some(), |exporter| exporter == "otlp")
}

impl Telemetry {
    /// Within a runtime. Without `RUST_LOG`, it logs at `level`.
    pub fn start(role: &str, level: &str, is_json: bool) -> Result<Self, Box<dyn std::error::Error>> {
        let mut resource =
            Resource::builder().with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")));
        if setting("OTEL_SERVICE_NAME").is_none() {
            resource = resource.with_service_name(format!("tideload-{role}"));
        }
        let resource = resource.build();
        let scraped = opentelemetry_prometheus::exporter()
            .with_registry(REGISTRY.clone())
            .scope_info_enabled(false)
            .without_target_info();
        let mut metrics =
            SdkMeterProvider::builder().with_resource(resource.clone()).with_reader(scraped.build()?);
        if exports("METRICS") {
            metrics = metrics.with_periodic_exporter(MetricExporter::builder().build()?);
        }
        let metrics = metrics.build();
        global::set_meter_provider(metrics.clone());
        let exporter = exports("TRACES").then(|| SpanExporter::builder().build()).transpose()?;
        let traces = exporter.map(|exporter| {
            SdkTracerProvider::builder().with_resource(resource).with_batch_exporter(exporter).build()
        });

        let is_ours = |wants_spans| {
            filter_fn(move |said| said.target().starts_with("tideload") && said.is_span() == wants_spans)
        };
        let log = fmt::layer().with_writer(stderr).with_target(false);
        let log = if is_json {
            log.json().flatten_event(true).boxed()
        } else {
            log.with_ansi(stderr().is_terminal()).boxed()
        };
        let levels = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new(level));
        let spans = traces.as_ref().map(|traces| {
            let tracer = trace::TRACER.get_or_init(|| traces.tracer("tideload")).clone();
            tracing_opentelemetry::layer()
                .with_tracer(tracer)
                .with_location(false)
                .with_threads(false)
                .with_filter(is_ours(true))
        });
        tracing_subscriber::registry()
            .with(log.with_filter(is_ours(false).and(levels)))
            .with(spans)
            .try_init()?;
        Ok(Self { traces, metrics })
    }

    /// Sends what is left. It blocks, and a collector that is away is no fault of the command's.
    pub fn finish(self) {
        let _ = (self.traces.map(|traces| traces.shutdown()), self.metrics.shutdown());
    }
}

pub fn meter() -> Meter {
    global::meter("tideload")
}

/// This process's metrics, in Prometheus's text.
pub fn metrics() -> String {
    prometheus::TextEncoder::new().encode_to_string(&REGISTRY.gather()).unwrap_or_default()
}
