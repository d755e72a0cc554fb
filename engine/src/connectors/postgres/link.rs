//! A connection in the name of one attempt, and the pool that keeps it between tasks. Only a
//! connection with nothing under way goes back; dropping any other cancels its statement.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::Poll;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use futures::TryStreamExt;
use futures::future::poll_fn;
use futures::task::AtomicWaker;
use tokio::task::{AbortHandle, JoinHandle};
use tokio::time::timeout;
use tokio_postgres::types::{Format, IsNull, ToSql, Type, to_sql_checked};
use tokio_postgres::{AsyncMessage, Client, Row, SimpleQueryMessage, Statement};

use super::binary;
use super::connect::{CONNECT_TIMEOUT, Settings};
use super::error::translate;
use crate::attempt::Attempt;
use crate::error::{Error, Result};

const IDLE_TIME: Duration = Duration::from_secs(30);

/// `application_name` starts with one of these and ends with the attempt's tag. That is how a later attempt
/// finds an earlier one's connections, and how staging is known to have a living owner.
pub const WRITING: &str = "tideload ";
pub const READING: &str = "tideload read ";

/// Settings under which every type's text form is exact. The time zone is left as the server has
/// it, since users' SQL and the target's defaults depend on it.
pub const SETTINGS: &str = "set datestyle = iso; set intervalstyle = postgres; set extra_float_digits = 3; set standard_conforming_strings = on";
const RESET: &str = "reset session authorization; reset all; close all; unlisten *; discard temp; select pg_advisory_unlock_all()";

/// The tags of the task's attempts below `fence`, each after `prefix`, with commas between.
pub fn tags_below(fence: u32, prefix: &str, attempt: &Attempt) -> String {
    (1..fence).map(|number| format!("{prefix}{}", attempt.tag_of(number))).collect::<Vec<_>>().join(",")
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Default)]
pub struct Pool {
    servers: Mutex<HashMap<String, Arc<Server>>>,
}

impl Pool {
    pub fn server(&self, url: &str) -> Result<Arc<Server>> {
        if let Some(server) = lock(&self.servers).get(url) {
            return Ok(server.clone());
        }
        let server = Arc::new(Server {
            settings: Settings::parse(url)?,
            idle: Mutex::default(),
            opening: Mutex::default(),
            is_reaping: false.into(),
            described: Default::default(),
        });
        Ok(lock(&self.servers).entry(url.to_owned()).or_insert(server).clone())
    }
}

pub struct Server {
    settings: Settings,
    idle: Mutex<Vec<(Connection, Instant)>>,
    /// Those that are being opened for a load that will soon ask for them.
    opening: Mutex<Vec<JoinHandle<()>>>,
    is_reaping: AtomicBool,
    pub described: super::catalog::Described,
}

struct Connection {
    client: Client,
    driver: AbortHandle,
    /// Whose log the server's notices go to.
    listener: Arc<Mutex<Weak<Attempt>>>,
    home: Home,
    /// Those of `query_often`, by their text.
    prepared: Mutex<HashMap<String, Statement>>,
    was_lent: bool,
    brake: Arc<Brake>,
}

/// While it is on, the connection reads nothing.
#[derive(Default)]
struct Brake(AtomicBool, AtomicWaker);

/// Where a connection finds itself before any statement has changed its settings.
#[derive(Clone, Debug, Default)]
pub struct Home {
    pub schema: Option<String>,
    pub user: String,
    pub is_greenplum: bool,
}

impl Server {
    pub fn name(&self) -> &str {
        &self.settings.server
    }

    /// A connection whose `application_name` is `role` and the attempt's tag.
    pub async fn link(self: &Arc<Self>, role: &str, attempt: &Attempt) -> Result<Link> {
        let name = format!("set application_name = '{role}{}'", attempt.tag());
        let link = |connection, is_reused| Link {
            is_reused,
            server: self.clone(),
            connection: Some(connection),
            holds: 0.into(),
            is_altered: false.into(),
        };
        let opening = if lock(&self.idle).is_empty() { lock(&self.opening).pop() } else { None };
        if let Some(opening) = opening {
            // It ends as soon as its connection is among the idle ones.
            let _ = opening.await;
        }
        let idle = lock(&self.idle).pop();
        if let Some((connection, _)) = idle {
            let is_ours = !connection.was_lent;
            let link = link(connection, is_ours);
            if let Ok(Ok(())) = timeout(CONNECT_TIMEOUT, link.script(&name)).await {
                return Ok(link);
            }
            // What ended this one has most likely ended the others.
            lock(&self.idle).clear();
        }
        let patience = self.settings.config.get_connect_timeout().copied().unwrap_or(CONNECT_TIMEOUT);
        match timeout(patience, self.connect(&name)).await {
            Ok(connection) => connection
                .map(|connection| link(connection, false))
                .map_err(|error| translate(&error, self.name())),
            Err(_) => Err(Error::unavailable(format!(
                "cannot reach {}: no answer in {}s",
                self.name(),
                patience.as_secs()
            ))),
        }
    }

    /// Sees to it that `count` connections are idle soon, so that a load's lanes need not wait for theirs.
    pub fn connect_ahead(self: &Arc<Self>, count: usize) {
        let mut opening = lock(&self.opening);
        opening.retain(|opening| !opening.is_finished());
        for _ in opening.len() + lock(&self.idle).len()..count {
            let server = self.clone();
            opening.push(tokio::spawn(async move {
                if let Ok(Ok(connection)) =
                    timeout(CONNECT_TIMEOUT, server.connect("set application_name = tideload")).await
                {
                    server.keep(connection);
                }
            }));
        }
    }

    async fn connect(&self, name: &str) -> Result<Connection, tokio_postgres::Error> {
        let (client, mut connection) = self.settings.config.connect(self.settings.tls.clone()).await?;
        let (listener, brake) = (Arc::new(Mutex::new(Weak::<Attempt>::new())), Arc::<Brake>::default());
        let driver = tokio::spawn({
            let (listener, brake) = (listener.clone(), brake.clone());
            let mut next = move |context: &mut std::task::Context| {
                brake.1.register(context.waker());
                if brake.0.load(SeqCst) { Poll::Pending } else { connection.poll_message(context) }
            };
            async move {
                while let Some(Ok(message)) = poll_fn(&mut next).await {
                    if let (AsyncMessage::Notice(notice), Some(attempt)) =
                        (message, lock(&listener).upgrade())
                    {
                        attempt.say(format!("{}: {}", notice.severity().to_lowercase(), notice.message()));
                    }
                }
            }
        });
        let mut home = Home::default();
        for message in client
            .simple_query(&format!(
                "{name}; {SETTINGS}; select current_schema(), current_user, version() like '%Greenplum%'"
            ))
            .await?
        {
            if let SimpleQueryMessage::Row(row) = message {
                home = Home {
                    schema: row.get(0).map(str::to_owned),
                    user: row.get(1).unwrap_or_default().to_owned(),
                    is_greenplum: row.get(2) == Some("t"),
                };
            }
        }
        Ok(Connection {
            client,
            driver: driver.abort_handle(),
            listener,
            home,
            prepared: Mutex::default(),
            was_lent: false,
            brake,
        })
    }

    fn keep(self: Arc<Self>, connection: Connection) {
        lock(&self.idle).push((connection, Instant::now()));
        if !self.is_reaping.swap(true, SeqCst) {
            tokio::spawn(async move {
                loop {
                    tokio::time::sleep(IDLE_TIME / 3).await;
                    let mut idle = lock(&self.idle);
                    idle.retain(|(_, since)| since.elapsed() < IDLE_TIME);
                    if idle.is_empty() {
                        return self.is_reaping.store(false, SeqCst);
                    }
                }
            });
        }
    }
}

pub struct Link {
    pub server: Arc<Server>,
    /// Present until the drop.
    connection: Option<Connection>,
    holds: AtomicUsize,
    is_altered: AtomicBool,
    /// It has come from the pool, and has run nothing but our own SQL, which leaves prepared statements alone.
    is_reused: bool,
}

impl Link {
    fn connection(&self) -> &Connection {
        self.connection.as_ref().expect("a link has its connection until it is dropped")
    }

    pub fn client(&self) -> &Client {
        &self.connection().client
    }

    pub fn home(&self) -> &Home {
        &self.connection().home
    }

    /// Marks something as under way until `release`: a statement, a transaction, a staging table.
    pub fn hold(&self) {
        self.holds.fetch_add(1, SeqCst);
    }

    pub fn release(&self) {
        self.holds.fetch_sub(1, SeqCst);
    }

    /// Stops the connection from reading ahead, or lets it go on.
    pub fn brake(&self, is_on: bool) {
        self.connection().brake.0.store(is_on, SeqCst);
        self.connection().brake.1.wake();
    }

    /// From now on the connection runs a user's SQL: its notices are logged, and it is reset before it is used again.
    /// Says whether it did so before.
    pub fn lend_to_user(&self, attempt: &Arc<Attempt>) -> bool {
        *lock(&self.connection().listener) = Arc::downgrade(attempt);
        self.is_altered.swap(true, SeqCst)
    }

    pub async fn call<T>(
        &self,
        request: impl Future<Output = Result<T, tokio_postgres::Error>>,
    ) -> Result<T> {
        self.hold();
        let result = request.await.map_err(|error| translate(&error, self.server.name()));
        self.release();
        result
    }

    pub async fn script(&self, sql: &str) -> Result<()> {
        self.call(self.client().batch_execute(sql)).await
    }

    pub async fn execute(&self, sql: &str, params: &[&str]) -> Result<u64> {
        let params: Vec<_> = params.iter().map(|&text| Text(Some(text))).collect();
        self.call(self.client().execute_typed(sql, &untyped(&params))).await
    }

    /// Gives every value in its text form.
    pub async fn query(&self, sql: &str, params: &[&str]) -> Result<Vec<Vec<Option<String>>>> {
        let params: Vec<_> = params.iter().map(|&text| Text(Some(text))).collect();
        texts(&self.call(self.client().query_typed(sql, &untyped(&params))).await?)
    }

    /// The same, for a query of the catalog that costs more to plan than to run. A connection that is
    /// asked it again prepares it. Write each parameter as `(select $1)`, or the server plans for its value each time.
    pub async fn query_often(&self, sql: &str, params: &[&str]) -> Result<Vec<Vec<Option<String>>>> {
        if !self.is_reused || self.is_altered.load(SeqCst) {
            return self.query(sql, params).await;
        }
        let (kept, params) =
            (&self.connection().prepared, Vec::from_iter(params.iter().map(|&text| Text(Some(text)))));
        let known = lock(kept).get(sql).cloned();
        let statement =
            if let Some(known) = known { known } else { self.call(self.client().prepare(sql)).await? };
        lock(kept).insert(sql.to_owned(), statement.clone());
        texts(
            &self
                .call(async {
                    self.client().query_raw(&statement, params).await?.try_collect::<Vec<_>>().await
                })
                .await?,
        )
    }

    /// The first row, with NULL as empty text.
    pub async fn query_row<const N: usize>(&self, sql: &str, params: &[&str]) -> Result<[String; N]> {
        let mut values = self.query(sql, params).await?.into_iter().flatten();
        Ok(std::array::from_fn(|_| values.next().flatten().unwrap_or_default()))
    }

    /// Ends the connections that the task's attempts below `fence` hold in `role`.
    pub async fn end_attempts(&self, role: &str, attempt: &Attempt, fence: u32) -> Result<()> {
        let sql = "select pg_terminate_backend(pid) from pg_stat_activity
                   where application_name = any(string_to_array($1, ',')) and pid <> pg_backend_pid() and pg_has_role(usesysid, 'usage')";
        self.execute(sql, &[&tags_below(fence, role, attempt)]).await.map(drop)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let (Some(connection), Ok(runtime)) = (self.connection.take(), tokio::runtime::Handle::try_current())
        else {
            return;
        };
        *lock(&connection.listener) = Weak::new();
        let server = self.server.clone();
        if connection.client.is_closed() {
        } else if self.holds.load(SeqCst) > 0 {
            connection.driver.abort();
            runtime.spawn(async move {
                let cancel = connection.client.cancel_token();
                timeout(CONNECT_TIMEOUT, cancel.cancel_query(server.settings.tls.clone())).await
            });
        } else if self.is_altered.load(SeqCst) {
            runtime.spawn(async move {
                let reset = format!("{RESET}; {SETTINGS}");
                if let Ok(Ok(())) = timeout(CONNECT_TIMEOUT, connection.client.batch_execute(&reset)).await {
                    server.keep(Connection { was_lent: true, ..connection });
                }
            });
        } else {
            server.keep(connection);
        }
    }
}

/// A parameter sent as text, which the server reads as the type of its place.
#[derive(Debug)]
pub struct Text<'a>(pub Option<&'a str>);

impl ToSql for Text<'_> {
    fn to_sql(
        &self,
        _: &Type,
        out: &mut BytesMut,
    ) -> Result<IsNull, Box<dyn std::error::Error + Sync + Send>> {
        out.extend_from_slice(self.0.unwrap_or_default().as_bytes());
        Ok(if self.0.is_some() { IsNull::No } else { IsNull::Yes })
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    fn encode_format(&self, _: &Type) -> Format {
        Format::Text
    }

    to_sql_checked!();
}

fn texts(rows: &[Row]) -> Result<Vec<Vec<Option<String>>>> {
    let text = |row, column| {
        binary::read(row, column, |value| value.to_text())
            .ok_or_else(|| Error::internal("a column has no text form"))
    };
    rows.iter().map(|row| (0..row.len()).map(|column| text(row, column)).collect()).collect()
}

fn untyped<'a>(params: &'a [Text<'a>]) -> Vec<(&'a (dyn ToSql + Sync), Type)> {
    params.iter().map(|param| (param as _, Type::UNKNOWN)).collect()
}
