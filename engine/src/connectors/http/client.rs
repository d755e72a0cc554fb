//! Requests to one API: signed in, spaced out and tried again. Credentials go to its own origin alone.

use std::sync::Arc;
use std::time::Duration;

use reqwest::header::{self, HeaderMap};
use reqwest::{Method, StatusCode, redirect};
use serde_json::Value;
use tideload_common::definition::{self, Auth, HttpMethod};
use tideload_common::task::TaskSpec;
use tideload_common::{backoff, location, template};
use tokio::time::Instant;
use url::{Origin, Url};

use super::oauth::Tokens;
use crate::attempt::Attempt;
use crate::connectors::Endpoint;
use crate::error::{Error, ErrorKind, Result, root_cause};

const MAX_REPLY_BYTES: usize = 256 << 20;
const USUAL_TIMEOUT: Duration = Duration::from_secs(120);
const LONGEST_WAIT: Duration = Duration::from_secs(15 * 60);
const MAX_TRIES: u32 = 6;
const MAX_REDIRECTS: usize = 10;

#[derive(Clone)]
pub struct Request {
    method: Method,
    pub url: Url,
    headers: Vec<(String, String)>,
    pub body: Option<Value>,
}

pub struct Reply {
    pub url: Url,
    pub status: StatusCode,
    pub links: Vec<String>,
    pub body: String,
    headers: HeaderMap,
}

/// Without what may be secret.
fn shown(url: &Url) -> String {
    format!("{}{}", url.origin().ascii_serialization(), url.path())
}

/// `None` for a template that needs the watermark, where there is none yet.
fn render(text: &str, context: &Value) -> Result<Option<String>> {
    let lacks = context["watermark"].is_null()
        && !text.contains("#if")
        && template::references(text).contains(&"watermark");
    (!lacks).then(|| template::render(text, context).map_err(Error::definition)).transpose()
}

fn render_body(body: &Value, context: &Value) -> Result<Option<Value>> {
    Ok(match body {
        Value::String(text) => render(text, context)?.map(Into::into),
        Value::Array(items) => Some(
            items.iter().filter_map(|item| render_body(item, context).transpose()).collect::<Result<_>>()?,
        ),
        Value::Object(fields) => Some(
            fields
                .iter()
                .filter_map(|(name, field)| {
                    Some(render_body(field, context).transpose()?.map(|field| (name, field)))
                })
                .collect::<Result<_>>()?,
        ),
        other => Some(other.clone()),
    })
}

impl Request {
    pub fn first(base: &str, from: &definition::Source, context: &Value) -> Result<Self> {
        let (mut url, mut context) = (
            Url::parse(base)
                .map_err(|error| Error::definition(format!("the connection's URL is not one: {error}")))?,
            context.clone(),
        );
        // Null where it is missing, so that a template can test it.
        context["watermark"] = context["watermark"].take();
        let rendered = template::render_url(from.path.as_deref().unwrap_or_default(), &context)
            .map_err(Error::definition)?;
        let ((path, query), root) = (
            rendered.split_once('?').unwrap_or((&rendered, "")),
            url.path().trim_end_matches('/').to_owned(),
        );
        if !path.is_empty() {
            url.set_path(&format!("{root}/{}", path.trim_start_matches('/')));
        }
        if path.split('/').any(|part| part == "..")
            || path.contains("://")
            || !format!("{}/", url.path()).starts_with(&format!("{root}/"))
        {
            return Err(Error::definition(format!("the path {path:?} leads outside the connection's URL")));
        }
        let pairs = |templates: &indexmap::IndexMap<String, String>| {
            templates
                .iter()
                .filter_map(|(name, text)| {
                    Some(render(text, &context).transpose()?.map(|text| (name.clone(), text)))
                })
                .collect::<Result<Vec<_>>>()
        };
        let params: Vec<_> =
            url::form_urlencoded::parse(query.as_bytes()).into_owned().chain(pairs(&from.params)?).collect();
        if !params.is_empty() {
            url.query_pairs_mut().extend_pairs(params);
        }
        let (method, body) = (
            if from.method == HttpMethod::Post { Method::POST } else { Method::GET },
            from.body.as_ref().map(|body| render_body(body, &context)),
        );
        Ok(Self { method, url, headers: pairs(&from.headers)?, body: body.transpose()?.flatten() })
    }

    pub fn shown(&self) -> String {
        shown(&self.url)
    }

    /// Gives a parameter of the query, or a field of the body, this value.
    pub fn set(&mut self, name: &str, value: Value, in_body: bool) {
        if in_body {
            let field = name.split('.').fold(self.body.get_or_insert_default(), |place, part| {
                if !place.is_object() {
                    *place = serde_json::json!({});
                }
                &mut place[part]
            });
            *field = value;
            return;
        }
        let others: Vec<_> = self.url.query_pairs().into_owned().filter(|(own, _)| own != name).collect();
        self.url
            .query_pairs_mut()
            .clear()
            .extend_pairs(others)
            .append_pair(name, &value.as_str().map_or_else(|| value.to_string(), str::to_owned));
    }
}

pub struct Client {
    http: reqwest::Client,
    origin: Origin,
    /// With its placeholders read.
    auth: Auth,
    tokens: Option<Tokens>,
    secrets: Vec<String>,
    spacing: Duration,
    next_start: Instant,
    attempt: Arc<Attempt>,
}

fn expanded(auth: Value, at: &Endpoint) -> Result<Value> {
    Ok(match auth {
        Value::String(text) => location::expand(&text, at.connection.base())
            .map_err(|problem| Error::definition(format!("connection `{}`: {problem}", at.name)))?
            .into(),
        Value::Object(fields) => {
            fields.into_iter().map(|(name, field)| Ok((name, expanded(field, at)?))).collect::<Result<_>>()?
        }
        other => other,
    })
}

/// The wait that a `Retry-After` asks for.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(header::RETRY_AFTER)?.to_str().ok()?.trim();
    let until = || {
        Some(
            (chrono::DateTime::parse_from_rfc2822(text).ok()?.to_utc() - chrono::Utc::now())
                .to_std()
                .unwrap_or_default(),
        )
    };
    text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).or_else(until)
}

impl Client {
    pub fn new(url: &str, at: &Endpoint, spec: &TaskSpec, attempt: Arc<Attempt>) -> Result<Self> {
        let url = Url::parse(url).map_err(Error::internal)?;
        let auth =
            serde_json::to_value(at.connection.auth.clone().unwrap_or_default()).map_err(Error::internal)?;
        let auth: Auth = serde_json::from_value(expanded(auth, at)?).map_err(Error::internal)?;
        let builder = reqwest::Client::builder()
            .user_agent(concat!("tideload/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none());
        let http = builder
            .timeout(at.connection.timeout.unwrap_or(USUAL_TIMEOUT))
            .build()
            .map_err(Error::internal)?;
        let tokens = auth.oauth2.clone().map(|oauth| Tokens::new(oauth, http.clone(), spec)).transpose()?;
        let in_url = url
            .query_pairs()
            .map(|(_, value)| value.into_owned())
            .filter(|value| value.len() >= 8)
            .chain(url.password().map(str::to_owned));
        let (secrets, spacing) = (
            auth.secrets().cloned().chain(in_url).collect(),
            at.connection.rate_limit.map_or(Duration::ZERO, |rate| Duration::from_secs_f64(1.0 / rate)),
        );
        Ok(Self {
            http,
            origin: url.origin(),
            auth,
            tokens,
            secrets,
            spacing,
            next_start: Instant::now(),
            attempt,
        })
    }

    pub fn unusable(&self, reply: &Reply, problem: &str) -> Error {
        self.failure(ErrorKind::Refused, reply, &format!(", but {problem}"))
    }

    fn failure(&self, kind: ErrorKind, reply: &Reply, problem: &str) -> Error {
        let start = self.secrets.iter().fold(
            reply.body[..reply.body.floor_char_boundary(8192)].to_owned(),
            |body, secret| {
                let encoded: String = url::form_urlencoded::byte_serialize(secret.as_bytes()).collect();
                [secret.clone(), encoded.replace('+', "%20"), encoded, secret.replace('/', "\\/")]
                    .iter()
                    .fold(body, |body, form| body.replace(form, "***"))
            },
        );
        Error::new(
            kind,
            format!(
                "{} answered {}{problem}: {:?}",
                shown(&reply.url),
                reply.status,
                &start[..start.floor_char_boundary(200)]
            ),
        )
    }

    async fn once(&mut self, mut request: Request) -> Result<Reply> {
        tokio::time::sleep_until(self.next_start).await;
        self.next_start = Instant::now() + self.spacing;
        let (is_own, url, Auth { basic, bearer, api_key, .. }) =
            (request.url.origin() == self.origin, request.url.clone(), self.auth.clone());
        let token = match &mut self.tokens {
            Some(tokens) if is_own => Some(tokens.current().await?),
            _ => bearer.filter(|_| is_own),
        };

        if !is_own
            && (request.body.is_some()
                || request
                    .url
                    .query_pairs()
                    .any(|(_, value)| self.auth.secrets().any(|secret| *secret == value)))
        {
            return Err(Error::new(
                ErrorKind::Refused,
                format!("the API leads on to {}, and a body or a key goes to no other host", shown(&url)),
            ));
        }
        if let Some(key) = api_key.filter(|_| is_own) {
            key.param.iter().for_each(|name| request.set(name, key.value.clone().into(), false));
            request.headers.extend(key.header.map(|name| (name, key.value)));
        }
        let mut sent = self.http.request(request.method, request.url);
        if !request.headers.iter().any(|(name, _)| name.eq_ignore_ascii_case("accept")) {
            sent = sent.header(header::ACCEPT, "application/json");
        }
        sent = request
            .headers
            .into_iter()
            .filter(|_| is_own)
            .fold(sent, |sent, (name, value)| sent.header(name, value));
        sent = token.into_iter().fold(sent, |sent, token| sent.bearer_auth(token));
        sent = basic
            .into_iter()
            .filter(|_| is_own)
            .fold(sent, |sent, basic| sent.basic_auth(basic.user, Some(basic.password)));
        sent = request.body.iter().fold(sent, |sent, body| sent.json(body));
        let lost = |error: reqwest::Error| {
            let kind = if error.is_builder() { ErrorKind::Definition } else { ErrorKind::Unavailable };
            Error::new(kind, format!("cannot get {}: {}", shown(&url), root_cause(&error.without_url())))
        };
        let sent = sent.build().map_err(lost)?;
        let signature = sent
            .headers()
            .get(header::AUTHORIZATION)
            .and_then(|value| Some(value.to_str().ok()?.rsplit(' ').next()?.to_owned()));
        self.secrets
            .extend(signature.filter(|signature| !signature.is_empty() && !self.secrets.contains(signature)));
        let (mut response, mut body) = (self.http.execute(sent).await.map_err(lost)?, Vec::new());
        while let Some(piece) = response.chunk().await.map_err(lost)? {
            body.extend_from_slice(&piece);
            if body.len() > MAX_REPLY_BYTES {
                return Err(Error::definition(format!(
                    "a reply of {} is larger than the limit of {} MiB",
                    shown(&url),
                    MAX_REPLY_BYTES >> 20
                ))
                .help("ask for it in pages"));
            }
        }
        let (status, headers) = (response.status(), response.headers().clone());
        let body = match String::from_utf8(body) {
            Ok(text) => text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text),
            Err(_) if status.is_success() => {
                return Err(Error::new(
                    ErrorKind::Refused,
                    format!("{} answered {status}, but not in UTF-8", shown(&url)),
                ));
            }
            Err(error) => String::from_utf8_lossy(error.as_bytes()).into_owned(),
        };
        let links = headers
            .get_all(header::LINK)
            .iter()
            .map(|link| String::from_utf8_lossy(link.as_bytes()).into_owned())
            .collect();
        Ok(Reply { url, status, links, body, headers })
    }

    /// Gives a reply that is a success.
    pub async fn send(&mut self, mut request: Request) -> Result<Reply> {
        let (mut tries, mut redirects, mut has_renewed) = (0, 0, false);
        loop {
            let (error, wait) = match self.once(request.clone()).await {
                Ok(reply) if reply.status.is_success() => return Ok(reply),
                Ok(reply) if reply.status.is_redirection() && redirects < MAX_REDIRECTS => {
                    let target = reply
                        .headers
                        .get(header::LOCATION)
                        .and_then(|target| reply.url.join(&String::from_utf8_lossy(target.as_bytes())).ok());
                    request.url = target.ok_or_else(|| self.unusable(&reply, "it names no other URL"))?;
                    if reply.status == StatusCode::SEE_OTHER {
                        (request.method, request.body) = (Method::GET, None);
                    }
                    redirects += 1;
                    continue;
                }
                Ok(reply)
                    if reply.status == StatusCode::UNAUTHORIZED
                        && !has_renewed
                        && let Some(tokens) = &mut self.tokens =>
                {
                    tokens.expire();
                    has_renewed = true;
                    continue;
                }
                Ok(reply) if matches!(reply.status.as_u16(), 408 | 429 | 500 | 502..=504) => {
                    (self.failure(ErrorKind::Unavailable, &reply, ""), retry_after(&reply.headers))
                }
                Ok(reply) => return Err(self.failure(ErrorKind::Refused, &reply, "")),
                Err(error) if error.kind == ErrorKind::Unavailable => (error, None),
                Err(error) => return Err(error),
            };
            let wait = wait.unwrap_or_else(|| {
                backoff::delay(Duration::from_millis(250), Duration::from_secs(30), tries)
            });
            (tries, has_renewed) = (tries + 1, false);
            if tries == MAX_TRIES || wait > LONGEST_WAIT {
                return Err(error);
            }
            self.attempt.say(format!("{error}; asking again in {:.1}s", wait.as_secs_f64()));
            tokio::time::sleep(wait).await;
        }
    }
}
