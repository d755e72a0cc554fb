//! Posts a notification. A webhook's path is its secret, so errors name only the connection and host.

use std::time::Duration;

use reqwest::StatusCode;
use reqwest::redirect::Policy;
use tideload_common::location::Location;

use crate::connectors::Endpoint;
use crate::error::{Error, ErrorKind, Result, root_cause};
use crate::outcome::Outcome;

const PATIENCE: Duration = Duration::from_secs(10);

pub async fn post(endpoint: &Endpoint<'_>, body: &serde_json::Value) -> Result<Outcome> {
    let url = match &endpoint.location {
        Location::Http(url) => url::Url::parse(url).ok(),
        _ => None,
    };
    let url = url
        .ok_or_else(|| Error::definition(format!("`{}` is not an http:// or https:// URL", endpoint.name)))?;
    let name = format!("the webhook `{}` at {}", endpoint.name, url.origin().ascii_serialization());
    let client = reqwest::Client::builder()
        .timeout(PATIENCE)
        .redirect(Policy::none())
        .build()
        .map_err(Error::internal)?;
    let response = client.post(url).json(body).send().await;
    let status = response
        .map_err(|error| {
            Error::unavailable(format!("cannot reach {name}: {}", root_cause(&error.without_url())))
        })?
        .status();
    let passing = status.is_server_error()
        || matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::REQUEST_TIMEOUT);
    let kind = if passing { ErrorKind::Unavailable } else { ErrorKind::Refused };
    if status.is_success() {
        Ok(Outcome::default())
    } else {
        Err(Error::new(kind, format!("{name} answered {status}")))
    }
}
