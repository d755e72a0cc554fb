//! The invoke URL: a submission, spelled in HTTP and JSON.

use std::collections::HashMap;
use std::time::Duration;

use axum::Json;
use axum::body::Bytes;
use axum::extract::rejection::BytesRejection;
use axum::extract::{Path, RawQuery, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tideload_common::definition::INVOKED;
use tideload_proto::{ErrorKind, MAX_INPUT_BYTES, Reject, Run, RunId, RunState, SubmitRunRequest};
use tonic::Status;

use super::words::RunWords;
use super::{Web, errand, http_code};
use crate::access;

const LONGEST_WAIT: Duration = Duration::from_secs(600);

pub struct Refusal(StatusCode, Value);

impl From<Status> for Refusal {
    fn from(status: Status) -> Self {
        Self(http_code(&status), json!({ "message": status.message() }))
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let advice = match self.0 {
            StatusCode::UNAUTHORIZED => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                Some([(header::RETRY_AFTER, "5")])
            }
            _ => None,
        };
        (self.0, advice, Json(json!({ "error": self.1 }))).into_response()
    }
}

fn bad(message: impl Into<String>) -> Refusal {
    Status::invalid_argument(message).into()
}

/// The body, if there is one. Only its syntax is checked here; the worker reads its records.
fn records(body: Result<Bytes, BytesRejection>) -> Result<Option<String>, Refusal> {
    let body = body.map_err(|rejection| match rejection.status() {
        code @ StatusCode::PAYLOAD_TOO_LARGE => {
            let message =
                format!("a body may hold at most {} MiB; send it in several requests", MAX_INPUT_BYTES >> 20);
            Refusal(code, json!({ "message": message }))
        }
        _ => bad(rejection.body_text()),
    })?;
    let text = str::from_utf8(&body)
        .map_err(|error| bad(format!("the body is not UTF-8: {error}")))?
        .trim_start_matches('\u{feff}');
    let checked = match text.trim_start().chars().next() {
        None => return Ok(None),
        Some('{') => serde_json::Deserializer::from_str(text)
            .into_iter::<IgnoredAny>()
            .try_for_each(|record| record.map(drop)),
        Some(_) => serde_json::from_str::<Vec<IgnoredAny>>(text).map(drop),
    };
    checked.map(|()| Some(text.to_owned())).map_err(|error| {
        let message = format!("the body is not a JSON array of records: {error}");
        Refusal(
            StatusCode::BAD_REQUEST,
            json!({ "message": message, "line": error.line(), "column": error.column() }),
        )
    })
}

pub async fn import(
    web: State<Web>,
    Path(name): Path<String>,
    query: RawQuery,
    headers: HeaderMap,
    body: Result<Bytes, BytesRejection>,
) -> Result<Response, Refusal> {
    job(web, Path(format!("{INVOKED}{name}")), query, headers, body).await
}

pub async fn job(
    State(web): State<Web>,
    Path(job): Path<String>,
    RawQuery(query): RawQuery,
    headers: HeaderMap,
    body: Result<Bytes, BytesRejection>,
) -> Result<Response, Refusal> {
    let mut params = HashMap::new();
    for (name, value) in url::form_urlencoded::parse(query.unwrap_or_default().as_bytes()) {
        if params.insert(name.to_string(), value.into_owned()).is_some() {
            return Err(bad(format!("the query has `{name}` twice")));
        }
    }
    let waits = match params.remove("wait").map(|wait| wait.to_lowercase()).as_deref() {
        Some("true" | "1") => true,
        Some("false" | "0") | None => false,
        Some(other) => return Err(bad(format!("`wait` is true or false, not {other:?}"))),
    };
    let key = headers.get("idempotency-key").map_or(Ok(""), |key| str::from_utf8(key.as_bytes()));
    let idempotency_key = key.map_err(|_| bad("the Idempotency-Key is not UTF-8"))?.to_owned();
    let request =
        SubmitRunRequest { job, params, idempotency_key, full_refresh: false, input: records(body)? };
    let mut api = web.as_caller(access::bearer(&headers).unwrap_or_default())?;
    let mut run = api.submit_run(request).await?.into_inner();
    if waits {
        // The run is accepted whatever becomes of the wait, and the caller must learn its address.
        run = errand::follow(&mut api, run.id, LONGEST_WAIT).await.unwrap_or(run);
    }
    let code = match run.state() {
        RunState::Succeeded if waits => StatusCode::OK,
        RunState::Waiting | RunState::Running if waits => StatusCode::GATEWAY_TIMEOUT,
        RunState::Succeeded | RunState::Waiting | RunState::Running => StatusCode::ACCEPTED,
        _ if run
            .error()
            .is_some_and(|error| matches!(error.kind(), ErrorKind::BadRow | ErrorKind::Definition)) =>
        {
            StatusCode::UNPROCESSABLE_ENTITY
        }
        _ => StatusCode::BAD_GATEWAY,
    };
    Ok((code, [(header::LOCATION, address(&run))], Json(report(&run))).into_response())
}

pub async fn run(
    State(web): State<Web>,
    Path(id): Path<String>,
    headers: HeaderMap,
) -> Result<Json<Value>, Refusal> {
    let id = id.parse().map_err(|_| bad("a run's id is a number"))?;
    let mut api = web.as_caller(access::bearer(&headers).unwrap_or_default())?;
    Ok(Json(report(api.get_run(RunId { id }).await?.get_ref())))
}

fn address(run: &Run) -> String {
    format!("/v1/runs/{}", run.id)
}

fn report(run: &Run) -> Value {
    let mut report =
        json!({ "run": run.id, "job": run.job, "state": run.state().in_words(), "url": address(run) });
    if !run.reason.is_empty() {
        report["reason"] = run.reason.as_str().into();
    }
    if run.state().has_ended() {
        let outcomes = || run.tasks.iter().filter_map(|task| Some((&task.step, task.outcome.as_ref()?)));
        let reject = |step, Reject { id, place, column, reason, record, record_url, .. }: &Reject| json!({ "id": id, "step": step, "place": place, "column": column, "reason": reason, "record": record, "record_url": record_url });
        report["counts"] = run.counts.unwrap_or_default().named().into_iter().collect();
        report["rejects"] = outcomes()
            .flat_map(|(step, outcome)| outcome.rejects.iter().map(move |each| reject(step, each)))
            .collect();
        report["has_more_rejects"] = outcomes().any(|(_, outcome)| outcome.has_more_rejects).into();
        if let Some(error) = run.error() {
            report["error"] = json!({ "message": error.message, "help": error.help });
        }
    }
    report
}
