//! Who may do what. Every request that is not open to all passes `check`, which goes by its path; a
//! path that `roles` does not name is an admin's alone. What a token is limited to is in `scope`.

mod scope;
pub mod tokens;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::HeaderMap;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
pub use scope::Caller;
use tideload_common::telemetry;
use tideload_proto::Role::{self, Admin, Invoker, Operator, Viewer, Worker};
use tonic::Status;
use tracing::Instrument;

use crate::Shared;
use crate::web::Refusal;

/// Beside an admin. The console and the invoke URL go on to call the API, which checks again.
fn roles(path: &str) -> &'static [Role] {
    match path.strip_prefix("/tideload.v1.Scheduler/") {
        Some("GetRun" | "WatchRun" | "GetLog" | "WatchLogs") => &[Viewer, Operator, Invoker],
        Some("SubmitRun") => &[Operator, Invoker],
        Some(
            "ListJobs" | "GetJob" | "ListRuns" | "ListWatermarks" | "SeeToRejects" | "ListConnections"
            | "ListImports" | "ListWorkers" | "ListLocks" | "GetOverview",
        ) => &[Viewer, Operator],
        Some(
            "Apply" | "PauseJob" | "ResumeJob" | "DeleteJob" | "Backfill" | "CancelRun" | "RetryRun"
            | "SetWatermark" | "TestConnection" | "Discover" | "Preview",
        ) => &[Operator],
        Some(_) => &[],
        None if path.starts_with("/tideload.v1.Dispatch/") => &[Worker],
        None if path.starts_with("/v1/runs/") => &[Viewer, Operator, Invoker],
        None if path.starts_with("/v1/") => &[Operator, Invoker],
        None if path == "/metrics" || path == CONSOLE => &[Viewer, Operator],
        None => &[],
    }
}

/// Stands for the path of any page.
pub const CONSOLE: &str = "the console";

pub async fn check(shared: &Shared, secret: Option<&str>, path: &str) -> Result<Caller, Status> {
    let secret = secret.ok_or_else(|| Status::unauthenticated("this call needs a bearer token"))?;
    let caller = Caller(shared.tokens.find(shared, secret).await?);
    if caller.role() == Admin || roles(path).contains(&caller.role()) {
        return Ok(caller);
    }
    Err(caller.denied(format!("use {}", path.rsplit_once(".v1.").map_or(path, |(_, method)| method))))
}

pub fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, secret) = headers.get("authorization")?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(secret)
}

/// Lets a request through with its `Caller`, before its body is read.
pub async fn guard(State(shared): State<Arc<Shared>>, mut request: Request, next: Next) -> Response {
    let path = request.uri().path().to_owned();
    let method = path.strip_prefix("/tideload.v1.");
    match check(&shared, bearer(request.headers()), &path).await {
        Ok(caller) => drop(request.extensions_mut().insert(caller)),
        Err(status) if method.is_some() => return status.into_http(),
        Err(status) => return Refusal::from(status).into_response(),
    }
    let parent = request.headers().get("traceparent").and_then(|parent| parent.to_str().ok());
    let span = match parent {
        // A worker's calls are for many runs at once, and nobody wants a trace of each scrape.
        None if !path.ends_with("/invoke") => tracing::Span::none(),
        _ => telemetry::continue_trace(
            tracing::info_span!("call", otel.name = method.unwrap_or(&path), otel.kind = "server"),
            parent.unwrap_or_default(),
        ),
    };
    next.run(request).instrument(span).await
}
