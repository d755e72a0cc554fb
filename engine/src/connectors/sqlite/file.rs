//! An open database file. Its calls block, so they run on a thread of their own, and dropping
//! the file interrupts the one under way.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use rusqlite::config::DbConfig;
use rusqlite::hooks::{AuthAction, AuthContext, Authorization};
use rusqlite::types::{Value as Param, ValueRef};
use rusqlite::{Connection, ErrorCode, InterruptHandle, OpenFlags, Statement, ToSql};

use tideload_common::template::{BoundSql, Form};

use crate::database::{FOREIGN_KEY, MISSING_TABLE};
use crate::error::{Error, ErrorKind, Result};
use crate::value::{Value, number};

const LOCK_PATIENCE: Duration = Duration::from_secs(30);

pub struct File {
    /// The path that it is known by, with links resolved.
    pub name: String,
    connection: Arc<Mutex<Connection>>,
    interrupt: InterruptHandle,
}

/// Refuses `attach` and `vacuum into`. A plain `vacuum` attaches a file with no name.
fn keep_to_this_file(asked: AuthContext<'_>) -> Authorization {
    match asked.action {
        AuthAction::Attach { filename: "" } => Authorization::Allow,
        AuthAction::Attach { .. } | AuthAction::Unknown { code: rusqlite::ffi::SQLITE_ATTACH, .. } => {
            Authorization::Deny
        }
        _ => Authorization::Allow,
    }
}

impl File {
    pub async fn open(path: &Path, writable: bool) -> Result<Arc<Self>> {
        let path = path.to_owned();
        tokio::task::spawn_blocking(move || {
            let unusable = |error| Error::definition(format!("cannot open {}: {error}", path.display()));
            let mut flags = OpenFlags::SQLITE_OPEN_NO_MUTEX;
            if writable {
                std::fs::create_dir_all(path.parent().unwrap_or(Path::new(""))).map_err(unusable)?;
                flags |= OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_CREATE;
            } else {
                path.metadata().map_err(unusable)?;
                flags |= OpenFlags::SQLITE_OPEN_READ_ONLY;
            }
            let opened = Connection::open_with_flags(&path, flags).and_then(|mut connection| {
                connection.busy_timeout(LOCK_PATIENCE)?;
                // Otherwise a mistyped name in double quotes is taken for text.
                connection.set_db_config(DbConfig::SQLITE_DBCONFIG_DQS_DML, false)?;
                connection.authorizer(Some(keep_to_this_file))?;
                Ok(connection)
            });
            let name = path.canonicalize().map_err(unusable)?.display().to_string();
            let connection = opened.map_err(|error| in_file(error.into(), &name))?;
            Ok(Arc::new(Self {
                name,
                interrupt: connection.get_interrupt_handle(),
                connection: Arc::new(connection.into()),
            }))
        })
        .await?
    }

    /// Starts `work` at once.
    pub fn call<T, W>(&self, work: W) -> impl Future<Output = Result<T>> + use<T, W>
    where
        T: Send + 'static,
        W: FnOnce(&Connection) -> Result<T> + Send + 'static,
    {
        let (connection, name) = (self.connection.clone(), self.name.clone());
        let call = tokio::task::spawn_blocking(move || {
            work(&connection.lock().unwrap_or_else(PoisonError::into_inner))
                .map_err(|error| in_file(error, &name))
        });
        async { call.await? }
    }
}

impl Drop for File {
    fn drop(&mut self) {
        self.interrupt.interrupt();
    }
}

/// Names the file in an error that SQLite raised about it.
fn in_file(mut error: Error, name: &str) -> Error {
    if error.code.is_some() && error.kind != ErrorKind::BadRow {
        error.message = format!("{name}: {}", error.message);
    }
    error
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        let (code, message) = match &error {
            rusqlite::Error::SqlInputError { error, msg, .. } => (Some(error.code), msg.clone()),
            other => (other.sqlite_error_code(), other.to_string()),
        };
        let mut translated = match code {
            Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked) => {
                Self::unavailable("another process holds a lock on this file")
                    .help("SQLite cannot say which; `fuser` on the file lists those that have it open")
            }
            Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure | ErrorCode::OutOfMemory) => {
                Self::unavailable(&message)
            }
            Some(ErrorCode::ConstraintViolation | ErrorCode::TypeMismatch | ErrorCode::TooBig) => {
                Self::bad_row(&message)
            }
            _ if message.starts_with("Multiple statements") => Self::definition(&message)
                .help("a `sql` step takes one statement; order several with `after`"),
            _ if message.contains("within a transaction") => {
                Self::definition(&message).help("give this step `transaction: false`")
            }
            _ => Self::new(ErrorKind::Refused, &message),
        };
        let standard = [("no such table", MISSING_TABLE), ("FOREIGN KEY", FOREIGN_KEY)]
            .into_iter()
            .find(|(start, _)| message.starts_with(start));
        translated.code = Some(standard.map_or("HY000", |(_, code)| code).to_owned());
        translated
    }
}

pub fn value(raw: ValueRef<'_>) -> Result<Value<'_>> {
    Ok(match raw {
        ValueRef::Null => Value::Null,
        ValueRef::Integer(value) => Value::Integer(value),
        ValueRef::Real(value) => Value::Double(value),
        ValueRef::Blob(bytes) => Value::Bytes(bytes),
        ValueRef::Text(bytes) => Value::Text(
            str::from_utf8(bytes)
                .map_err(|_| Error::bad_row(format!("{} is not UTF-8 text", Value::Bytes(bytes).shown())))?,
        ),
    })
}

/// A user's value. SQLite infers no types and sorts all text above all numbers, so one that is
/// written as a number is bound as one, unless the user put quotes around it.
pub fn param(text: &str, form: Form) -> Param {
    let float = || text.parse().ok().filter(|float: &f64| float.is_finite() && format!("{float:?}") == text);
    let typed = match form {
        Form::Plain => {
            number::canonical_integer(text).map(Param::Integer).or_else(|| float().map(Param::Real))
        }
        Form::Boolean => Some(Param::Integer((text == "true").into())),
        Form::Bytes => crate::value::parse_bytes(text).map(Param::Blob),
        Form::Quoted | Form::Instant => None,
    };
    typed.unwrap_or_else(|| Param::Text(text.to_owned()))
}

pub fn params(statement: &BoundSql) -> Vec<Param> {
    statement.bound().map(|(value, form)| value.map_or(Param::Null, |text| param(text, form))).collect()
}

/// Prepares `sql`, and binds `$1`, `$2` and so on by their numbers, which SQLite takes for names.
pub fn prepare<'a>(connection: &'a Connection, sql: &str, values: &[impl ToSql]) -> Result<Statement<'a>> {
    let mut statement = connection.prepare(sql)?;
    if statement.parameter_count() != values.len() {
        return Err(Error::definition("SQL takes its values as {{params.NAME}}, not as ? or $1"));
    }
    for (n, value) in (1..).zip(values) {
        statement.raw_bind_parameter(format!("${n}").as_str(), value)?;
    }
    Ok(statement)
}

/// Gives every value in its text form.
pub fn query(
    connection: &Connection,
    sql: &str,
    values: &[Option<String>],
) -> Result<Vec<Vec<Option<String>>>> {
    let mut statement = prepare(connection, sql, values)?;
    let width = statement.column_count();
    let (mut rows, mut texts) = (statement.raw_query(), Vec::new());
    while let Some(row) = rows.next()? {
        texts.push(
            (0..width).map(|column| Ok(value(row.get_ref(column)?)?.to_text())).collect::<Result<_>>()?,
        );
    }
    Ok(texts)
}
