//! One connection. If it is dropped in the middle of a statement, the server is told to stop that.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use mysql_async::prelude::Queryable;
use mysql_async::{Conn, DriverError, IoError, Opts, OptsBuilder, Params, Row, SslOpts, Value as Raw};
use tideload_common::location;
use tideload_common::template::Form;
use tokio::sync::Mutex;
use url::Url;

use crate::database::{FOREIGN_KEY, INDEX_EXISTS, MISSING_TABLE, NO_PRIVILEGE, Texts, respell};
use crate::error::{Error, ErrorKind, Result, root_cause};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

/// A slow destination may keep a source's rows waiting for long.
pub const SETUP: &str = "set autocommit = 1, sql_quote_show_create = 1, net_write_timeout = 86400, wait_timeout = 86400, sql_select_limit = 18446744073709551615";

pub struct Link {
    conn: Mutex<Conn>,
    options: Opts,
    id: u32,
    is_busy: AtomicBool,
    pub url: String,
    /// The server, without credentials.
    pub name: String,
    pub database: String,
    pub is_mariadb: bool,
}

/// The options, and whether to go on without TLS if the server has none.
fn options(url: &str) -> Result<(Opts, bool), String> {
    let mut url = Url::parse(url).map_err(|error| error.to_string())?;
    let (mut mode, mut ca, mut others) = (None, None, Vec::new());
    for (key, value) in url.query_pairs().into_owned() {
        match key.to_lowercase().replace(['-', '_'], "").as_str() {
            "sslmode" => mode = Some(value.to_lowercase().replace('-', "_")),
            "sslca" => ca = Some(PathBuf::from(value)),
            _ => others.push((key, value)),
        }
    }
    url.query_pairs_mut().clear().extend_pairs(others);
    let mode = mode.as_deref().unwrap_or(if ca.is_some() { "verify_ca" } else { "preferred" });
    let tls = SslOpts::default()
        .with_disable_built_in_roots(ca.is_some())
        .with_root_certs(ca.into_iter().map(Into::into).collect());
    let tls = match mode {
        "disabled" => None,
        "preferred" | "required" => {
            Some(tls.with_danger_accept_invalid_certs(true).with_danger_skip_domain_validation(true))
        }
        "verify_ca" => Some(tls.with_danger_skip_domain_validation(true)),
        "verify_identity" => Some(tls),
        _ => {
            return Err(
                "ssl-mode is one of disabled, preferred, required, verify_ca and verify_identity".to_owned()
            );
        }
    };
    let given = Opts::from_url(url.as_str()).map_err(|error| root_cause(&error))?;
    if given.db_name().is_none() || given.ssl_opts().is_some() {
        return Err("write mysql://USER:PASSWORD@HOST/DATABASE, with ?ssl-mode=MODE for TLS".to_owned());
    }
    let options = OptsBuilder::from_opts(given)
        .ssl_opts(tls)
        .prefer_socket(false)
        .client_found_rows(true)
        .tcp_keepalive(Some(Duration::from_secs(30)));
    Ok((options.into(), mode == "preferred"))
}

/// mysql_async checks the server's name even when told not to. For `verify_ca`, a certificate that
/// has passed every other check is asked for again by the first name that it has.
fn as_certificate_names_it(options: &Opts, error: &mysql_async::Error) -> Option<Opts> {
    let (tls, said) = (options.ssl_opts().filter(|tls| tls.skip_domain_validation())?, root_cause(error));
    let name =
        said.split_once("only valid for ")?.1.split(['(', ')']).nth(1)?.trim_matches('"').replace('*', "any");
    Some(
        OptsBuilder::from_opts(options.clone())
            .ssl_opts(tls.clone().with_danger_tls_hostname_override(Some(name)))
            .into(),
    )
}

impl Link {
    pub async fn open(url: &str) -> Result<Self> {
        let name = location::redact(url);
        let (mut options, may_be_plain) =
            options(url).map_err(|problem| Error::definition(format!("{name}: {problem}")))?;
        let connect = async {
            let mut conn = match Conn::new(options.clone()).await {
                Err(mysql_async::Error::Driver(DriverError::NoClientSslFlagFromServer)) if may_be_plain => {
                    options = OptsBuilder::from_opts(options.clone()).ssl_opts(None).into();
                    Conn::new(options.clone()).await?
                }
                Err(error) if let Some(named) = as_certificate_names_it(&options, &error) => {
                    options = named;
                    Conn::new(options.clone()).await?
                }
                other => other?,
            };
            conn.query_drop(format!("{SETUP}, names utf8mb4")).await?;
            let version: Option<String> = conn.query_first("select version()").await?;
            Ok((conn, version.is_some_and(|version| version.contains("MariaDB"))))
        };
        let connected = tokio::time::timeout(CONNECT_TIMEOUT, connect)
            .await
            .map_err(|_| Error::unavailable(format!("cannot reach {name}: no answer")))?;
        let (conn, is_mariadb) = connected.map_err(|error| translate(&error, &name))?;
        let database = options.db_name().unwrap_or_default().to_owned();
        Ok(Self {
            id: conn.id(),
            conn: Mutex::new(conn),
            options,
            is_busy: false.into(),
            url: url.to_owned(),
            name,
            database,
            is_mariadb,
        })
    }

    /// Lends the connection. The work counts as running until `Lent::end`.
    pub async fn lend(&self) -> Lent<'_> {
        let conn = self.conn.lock().await;
        self.is_busy.store(true, SeqCst);
        Lent { conn, link: self }
    }

    /// Runs SQL of ours, and gives its rows and the number that it matched.
    pub async fn call(&self, sql: &str, params: &[&str]) -> Result<(Texts, u64)> {
        let (sql, values) = respell(sql, '`', params);
        let mut lent = self.lend().await;
        let rows: Result<Vec<Row>, _> = if values.is_empty() {
            lent.conn.query(sql).await
        } else {
            lent.conn.exec(sql, bound(values.iter().map(|value| (value.as_deref(), Form::Plain)))).await
        };
        let matched = lent.conn.affected_rows();
        Ok((
            lent.end(rows)?.into_iter().map(|row| row.unwrap().iter().map(text).collect()).collect(),
            matched,
        ))
    }

    pub async fn query(&self, sql: &str, params: &[&str]) -> Result<Texts> {
        Ok(self.call(sql, params).await?.0)
    }

    /// The first value that a query gives.
    pub async fn value(&self, sql: &str, params: &[&str]) -> Result<Option<String>> {
        Ok(self.query(sql, params).await?.into_iter().flatten().next().flatten())
    }

    pub async fn run(&self, sql: &str) -> Result<()> {
        self.call(sql, &[]).await.map(drop)
    }
}

pub struct Lent<'a> {
    pub conn: tokio::sync::MutexGuard<'a, Conn>,
    link: &'a Link,
}

impl Lent<'_> {
    pub fn end<T>(self, result: Result<T, mysql_async::Error>) -> Result<T> {
        self.link.is_busy.store(false, SeqCst);
        result.map_err(|error| translate(&error, &self.link.name))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let (options, id) = (self.options.clone(), self.id);
        if let (true, Ok(runtime)) = (*self.is_busy.get_mut(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(async move { Conn::new(options).await?.query_drop(format!("kill {id}")).await });
        }
    }
}

pub fn bound<'a>(values: impl Iterator<Item = (Option<&'a str>, Form)>) -> Params {
    let raw = |(value, form): (Option<&str>, Form)| match (value, form) {
        (Some(text), Form::Boolean) => Raw::Int((text == "true").into()),
        (Some(text), Form::Bytes) => crate::value::parse_bytes(text).into(),
        (Some(text), Form::Instant) => text.trim_end_matches("+00:00").into(),
        _ => value.into(),
    };
    values.map(raw).collect::<Vec<_>>().into()
}

pub fn text(value: &Raw) -> Option<String> {
    match value {
        Raw::NULL => None,
        Raw::Bytes(bytes) => Some(String::from_utf8_lossy(bytes).into_owned()),
        other => Some(other.as_sql(true).trim_matches('\'').to_owned()),
    }
}

pub fn translate(error: &mysql_async::Error, server: &str) -> Error {
    let reply = match error {
        mysql_async::Error::Server(reply) => reply,
        mysql_async::Error::Io(IoError::Io(_))
        | mysql_async::Error::Driver(DriverError::ConnectionClosed)
            if !root_cause(error).contains("certificate") =>
        {
            return Error::unavailable(format!("cannot reach {server}: {}", root_cause(error)));
        }
        _ if root_cause(error).contains("not valid for any names") => {
            return Error::new(
                ErrorKind::Refused,
                format!("{server}: its certificate has no subjectAltName, and so cannot be verified"),
            )
            .help("give the server one that has; ssl-mode=required encrypts without verifying");
        }
        _ => return Error::new(ErrorKind::Refused, format!("{server}: {}", root_cause(error))),
    };
    let (kind, code) = classify(reply.code, &reply.state);
    let mut translated = Error::new(
        kind,
        if kind == ErrorKind::BadRow {
            reply.message.clone()
        } else {
            format!("{server}: {}", reply.message)
        },
    );
    translated.code = Some(code);
    match reply.code {
        1399 => Error::new(kind, format!("{server}: this statement commits by itself"))
            .help("give this step `transaction: false`"),
        1153 => translated.help("raise the server's max_allowed_packet above the size of the largest row"),
        _ => translated,
    }
}

/// An error's kind, and the standard's code for it.
pub fn classify(number: u16, state: &str) -> (ErrorKind, String) {
    let kind = match (number, state.get(..2).unwrap_or_default()) {
        // Too large a packet ends the connection, and would again.
        (1153, _) => ErrorKind::Refused,
        (
            1021 | 1040 | 1053 | 1114 | 1203 | 1205 | 1213 | 1317 | 1614 | 1927 | 2002 | 2003 | 2006 | 2013
            | 4031,
            _,
        )
        | (_, "08" | "40") => ErrorKind::Unavailable,
        (1265 | 1364 | 1366 | 1644 | 3819, _) | (_, "22" | "23") => ErrorKind::BadRow,
        _ => ErrorKind::Refused,
    };
    let code = match number {
        1061 => INDEX_EXISTS.to_owned(),
        1146 => MISSING_TABLE.to_owned(),
        1044 | 1142 | 1143 | 1227 => NO_PRIVILEGE.to_owned(),
        1451 | 1452 => FOREIGN_KEY.to_owned(),
        other => other.to_string(),
    };
    (kind, code)
}
