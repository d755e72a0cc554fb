//! Who is at the console. The cookie holds a session's secret, never the token. A form must carry a value
//! that is derived from that secret, which no other site can read.

use std::sync::PoisonError;

use askama::Template;
use axum::Form;
use axum::extract::{FromRequest, FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::response::{IntoResponse, Redirect, Response};
use tideload_proto::Role;
use tonic::{Code, Status};

use super::{Api, Page, Problem, Web, origin, page};
use crate::access::tokens::{SESSION_LIFE, hash};
use crate::access::{self, CONSOLE, Caller};

const COOKIE: &str = "tideload_session";

/// A query's fields, or a form's.
#[derive(Clone, Default)]
pub struct Fields(Vec<(String, String)>);

impl Fields {
    fn of_query(uri: &Uri) -> Self {
        Self(url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).into_owned().collect())
    }

    pub fn all<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a str> {
        self.0.iter().filter(move |(own, _)| own == name).map(|(_, value)| value.as_str())
    }

    /// Empty if there is none.
    pub fn get(&self, name: &str) -> &str {
        self.all(name).next().unwrap_or_default()
    }

    /// With the line ends that were typed, which a browser sends as CR LF.
    pub fn text(&self, name: &str) -> String {
        self.get(name).replace("\r\n", "\n")
    }

    /// Those whose names start with `prefix`, without it.
    pub fn under<'a>(&'a self, prefix: &str) -> impl Iterator<Item = (&'a str, &'a str)> {
        self.0.iter().filter_map(move |(name, value)| Some((name.strip_prefix(prefix)?, value.as_str())))
    }
}

#[derive(Clone)]
pub struct Visitor {
    api: Api,
    secret: String,
    path: String,
    pub caller: Caller,
    pub origin: String,
    pub query: Fields,
}

impl Visitor {
    pub fn api(&self) -> Api {
        self.api.clone()
    }

    pub fn form_key(&self) -> String {
        hash(&format!("form {}", self.secret))
    }

    pub fn is_admin(&self) -> bool {
        self.caller.role() == Role::Admin
    }

    pub fn is_at(&self, section: &str) -> bool {
        self.path == section || section != "/" && self.path.starts_with(section)
    }

    /// This page's query with another page token.
    pub fn page_after(&self, token: &str) -> String {
        let kept = self.query.0.iter().filter(|(name, _)| name != "after");
        url::form_urlencoded::Serializer::new(String::new())
            .extend_pairs(kept)
            .append_pair("after", token)
            .finish()
    }
}

impl FromRequestParts<Web> for Visitor {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, web: &Web) -> Result<Self, Response> {
        let (uri, lines) = (&parts.uri, parts.headers.get_all(header::COOKIE));
        let mut cookies = lines
            .iter()
            .filter_map(|line| str::from_utf8(line.as_bytes()).ok())
            .flat_map(|line| line.split(';'));
        let secret = cookies.find_map(|cookie| cookie.trim().strip_prefix(COOKIE)?.strip_prefix('='));
        let refuse = |status: Status| match status.code() {
            Code::Unauthenticated => {
                let here = uri.path_and_query().map_or("/", |path| path.as_str());
                let next: String = url::form_urlencoded::byte_serialize(here.as_bytes()).collect();
                Redirect::to(&format!("/signin?next={next}")).into_response()
            }
            _ => Problem(status).into_response(),
        };
        let caller = access::check(&web.shared, secret, CONSOLE).await.map_err(refuse)?;
        let (secret, origin) = (secret.unwrap_or_default().to_owned(), origin(web, uri, &parts.headers));
        Ok(Self {
            api: web.as_caller(&secret).map_err(refuse)?,
            secret,
            path: uri.path().to_owned(),
            caller,
            origin,
            query: Fields::of_query(uri),
        })
    }
}

/// A form that one of the console's own pages has sent.
pub struct Posted(pub Visitor, pub Fields);

impl FromRequest<Web> for Posted {
    type Rejection = Response;

    async fn from_request(request: Request, web: &Web) -> Result<Self, Response> {
        let (mut parts, body) = request.into_parts();
        let (me, is_foreign) =
            (Visitor::from_request_parts(&mut parts, web).await?, is_foreign(&parts.headers));
        let Form(fields) = Form::from_request(Request::from_parts(parts, body), web)
            .await
            .map_err(IntoResponse::into_response)?;
        let fields = Fields(fields);
        if is_foreign || hash(fields.get("form_key")) != hash(&me.form_key()) {
            return Err(forged().into_response());
        }
        Ok(Self(me, fields))
    }
}

fn is_foreign(headers: &HeaderMap) -> bool {
    headers.get("sec-fetch-site").is_some_and(|site| site != "same-origin")
}

fn forged() -> Problem {
    Problem(Status::permission_denied(
        "this form is not from your session; reload its page and send it again",
    ))
}

#[derive(Template)]
#[template(path = "signin.html")]
struct SignIn<'a> {
    next: &'a str,
    problem: &'a str,
}

fn try_again(next: &str, problem: &str) -> Page {
    Ok((StatusCode::UNAUTHORIZED, page(SignIn { next, problem })?).into_response())
}

/// The form, or with the code that `serve` has printed, a session at once.
pub async fn welcome(State(web): State<Web>, uri: Uri, headers: HeaderMap) -> Page {
    let query = Fields::of_query(&uri);
    let code = match query.get("code") {
        "" => return page(SignIn { next: query.get("next"), problem: "" }),
        code => hash(code),
    };
    let used =
        web.shared.invitation.lock().unwrap_or_else(PoisonError::into_inner).take_if(|own| *own == code);
    match used {
        Some(_) => admit(&web, &web.shared.settings.token, "/", origin(&web, &uri, &headers)).await,
        None => try_again("/", "This link has been used, or is from an earlier start. Sign in with a token."),
    }
}

pub async fn sign_in(
    State(web): State<Web>,
    uri: Uri,
    headers: HeaderMap,
    Form(fields): Form<Vec<(String, String)>>,
) -> Page {
    if is_foreign(&headers) {
        return Err(forged());
    }
    let fields = Fields(fields);
    let (token, next) = (fields.get("token").trim(), fields.get("next"));
    match access::check(&web.shared, Some(token), CONSOLE).await {
        Ok(_) => admit(&web, token, next, origin(&web, &uri, &headers)).await,
        Err(status) => try_again(next, status.message()),
    }
}

async fn admit(web: &Web, token: &str, next: &str, origin: String) -> Page {
    let secret = web.shared.tokens.open_session(&web.shared, token).await?;
    let secure = if origin.starts_with("https:") { "; Secure" } else { "" };
    let cookie = format!(
        "{COOKIE}={secret}; Path=/; Max-Age={}; HttpOnly; SameSite=Lax{secure}",
        SESSION_LIFE.as_secs()
    );
    let is_ours = next.starts_with('/')
        && !next.starts_with("//")
        && next.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'\\');
    Ok(([(header::SET_COOKIE, cookie)], Redirect::to(if is_ours { next } else { "/" })).into_response())
}

pub async fn sign_out(State(web): State<Web>, Posted(me, _): Posted) -> Page {
    web.shared.tokens.end_session(&web.shared, &me.secret).await?;
    Ok(([(header::SET_COOKIE, format!("{COOKIE}=; Path=/; Max-Age=0"))], Redirect::to("/signin"))
        .into_response())
}
