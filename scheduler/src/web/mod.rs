//! The console and the invoke URL. Neither reads the store: both call the gRPC service, as their caller.

mod editor;
mod errand;
mod fleet;
mod graph;
mod invoke;
mod jobs;
mod new_load;
mod overview;
mod plot;
mod rejects;
mod runs;
mod session;
mod words;

use std::sync::Arc;

use askama::Template;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::header::{self, HeaderName};
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri};
use axum::middleware::map_response;
use axum::response::{Html, IntoResponse, Redirect, Response};
use axum::routing::{get, post};
use axum::{Extension, Router};
pub use invoke::Refusal;
use tideload_common::definition::MAX_FILE_BYTES;
use tideload_common::telemetry;
use tideload_proto::scheduler_client::SchedulerClient;
use tideload_proto::{Authorized, MAX_INPUT_BYTES};
use tonic::transport::Channel;
use tonic::{Code, Status};

use crate::access::Caller;
use crate::{Shared, metrics, server};

type Api = SchedulerClient<Authorized>;
type Page<T = Response> = Result<T, Problem>;

const POLICY: &str = "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'";

#[derive(Clone)]
pub struct Web {
    shared: Arc<Shared>,
    channel: Channel,
}

impl Web {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { channel: server::in_process(&shared), shared }
    }

    fn as_caller(&self, secret: &str) -> Result<Api, Status> {
        tideload_proto::scheduler_at(self.channel.clone(), secret)
            .map_err(|error| Status::unauthenticated(error.to_string()))
    }

    /// For programs. These go behind the check of bearer tokens.
    pub fn api(&self) -> Router {
        Router::new()
            .route("/metrics", get(scrape))
            .route("/v1/jobs/{job}/invoke", post(invoke::job))
            .route("/v1/imports/{name}/invoke", post(invoke::import))
            .route("/v1/runs/{id}", get(invoke::run))
            .layer(DefaultBodyLimit::max(MAX_INPUT_BYTES))
            .with_state(self.clone())
    }

    /// For people. A page gets at the service only through a `Visitor`, who has a session.
    pub fn console(&self) -> Router {
        let file = |kind: &'static str, text: &'static str| get(([(header::CONTENT_TYPE, kind)], text));
        Router::new()
            .route("/", get(overview::show))
            .route("/jobs", get(jobs::list))
            .route("/jobs/{job}", get(jobs::show).post(jobs::act))
            .route("/jobs/{job}/definition", get(jobs::download))
            .route("/jobs/{job}/rejects", get(rejects::list).post(rejects::act))
            .route("/jobs/{job}/rejects.csv", get(rejects::download))
            .route("/runs", get(runs::list))
            .route("/runs/{id}", get(runs::show).post(runs::act))
            .route("/workers", get(fleet::workers))
            .route("/connections", get(fleet::connections).post(fleet::test))
            .route("/imports", get(fleet::imports))
            .route("/audit", get(fleet::audit))
            .route("/new", get(new_load::show).post(new_load::act))
            .route("/editor", get(editor::show).post(editor::act))
            .route("/signin", get(session::welcome).post(session::sign_in))
            .route("/signout", post(session::sign_out))
            .route("/openapi.json", file("application/json", include_str!("../../assets/openapi.json")))
            .route("/console.css", file("text/css", include_str!("../../assets/console.css")))
            .route("/console.js", file("text/javascript", include_str!("../../assets/console.js")))
            .route("/icon.svg", file("image/svg+xml", include_str!("../../assets/icon.svg")))
            // A form spells some bytes with three.
            .layer(DefaultBodyLimit::max(4 * MAX_FILE_BYTES))
            .layer(map_response(harden))
            .with_state(self.clone())
    }
}

async fn scrape(State(web): State<Web>, Extension(caller): Extension<Caller>) -> Result<Response, Refusal> {
    if caller.is_limited() {
        return Err(caller.denied("read the metrics, which are of all connections").into());
    }
    metrics::read_gauges(&web.shared).await.map_err(Status::from)?;
    Ok(([(header::CONTENT_TYPE, telemetry::METRICS_TYPE)], telemetry::metrics()).into_response())
}

async fn harden(mut response: Response) -> Response {
    let headers: [(HeaderName, _); 4] = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

pub async fn not_found(uri: Uri) -> Response {
    let status = Status::not_found(format!("there is nothing at {}", uri.path()));
    match uri.path() {
        path if path.starts_with("/tideload.") => Status::unimplemented(status.message()).into_http(),
        path if path.starts_with("/v1/") => Refusal::from(status).into_response(),
        _ => harden(Problem(status).into_response()).await,
    }
}

/// Where a caller reaches this scheduler.
fn origin(web: &Web, uri: &Uri, headers: &HeaderMap) -> String {
    let given = |name: &str| headers.get(name)?.to_str().ok();
    let is_secure = web.shared.settings.tls.is_some() || given("x-forwarded-proto") == Some("https");
    let host = given("host").or(uri.authority().map(|authority| authority.as_str()));
    format!("{}://{}", if is_secure { "https" } else { "http" }, host.unwrap_or("localhost"))
}

fn http_code(status: &Status) -> StatusCode {
    match status.code() {
        Code::InvalidArgument | Code::OutOfRange => StatusCode::BAD_REQUEST,
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::AlreadyExists | Code::FailedPrecondition => StatusCode::CONFLICT,
        Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
        Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        Code::DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

fn page(template: impl Template) -> Page {
    Ok(Html(template.render().map_err(|error| Status::internal(error.to_string()))?).into_response())
}

fn go_to(path: impl AsRef<str>) -> Page {
    Ok(Redirect::to(path.as_ref()).into_response())
}

/// `name` is a job's, with an ending, and so needs no escaping.
fn attachment(name: String, kind: &str, body: Vec<u8>) -> Page {
    let disposition = format!("attachment; filename=\"{}\"", name.replace(':', "-"));
    Ok(([(header::CONTENT_TYPE, kind), (header::CONTENT_DISPOSITION, &disposition)], body).into_response())
}

/// What a page shows in place of itself.
#[derive(Template)]
#[template(path = "problem.html")]
struct Problem(Status);

impl<T: Into<Status>> From<T> for Problem {
    fn from(status: T) -> Self {
        Self(status.into())
    }
}

impl Problem {
    fn title(&self) -> &str {
        http_code(&self.0).canonical_reason().unwrap_or_default()
    }

    fn message(&self) -> &str {
        self.0.message()
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        (http_code(&self.0), Html(self.render().unwrap_or_default())).into_response()
    }
}
