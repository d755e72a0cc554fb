//! A trace passes from process to process as a W3C `traceparent`, which is empty where there is none.

use std::collections::HashMap;
use std::sync::OnceLock;
use std::time::SystemTime;

use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span as _, TraceContextExt, Tracer};
use opentelemetry::{Context, KeyValue};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracer;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

const HEADER: &str = "traceparent";

/// Set if traces are exported.
pub(super) static TRACER: OnceLock<SdkTracer> = OnceLock::new();

fn context(parent: &str) -> Context {
    let headers = HashMap::from([(HEADER.to_owned(), parent.to_owned())]);
    TraceContextPropagator::new().extract_with_context(&Context::new(), &headers)
}

fn spelt(context: &Context) -> String {
    let mut headers = HashMap::new();
    TraceContextPropagator::new().inject_context(context, &mut headers);
    headers.remove(HEADER).unwrap_or_default()
}

pub fn current_trace() -> String {
    TRACER.get().map(|_| spelt(&Span::current().context())).unwrap_or_default()
}

/// `span`, as a child of `parent`.
pub fn continue_trace(span: Span, parent: &str) -> Span {
    if TRACER.get().is_some() {
        // It fails for a span that nothing records.
        let _ = span.set_parent(context(parent));
    }
    span
}

/// Records a span that ends now, and gives what its children continue.
pub fn past_span(name: &'static str, parent: &str, start: SystemTime, job: &str, run: i64) -> String {
    let Some(tracer) = TRACER.get() else {
        return if parent.is_empty() { String::new() } else { spelt(&context(parent)) };
    };
    let attributes = [KeyValue::new("job", job.to_owned()), KeyValue::new("run", run)];
    let span = tracer
        .span_builder(name)
        .with_start_time(start)
        .with_attributes(attributes)
        .start_with_context(tracer, &context(parent));
    spelt(&Context::new().with_remote_span_context(span.span_context().clone()))
}
