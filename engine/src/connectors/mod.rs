//! The registry: from a connection's URL to the connector that serves it.

mod csv;
mod postgres;
mod sqlite;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use serde_json::Value;
use tideload_common::definition::{self, Connection};
use tideload_common::location::{self, Location};
use tideload_common::task::TaskSpec;
use tideload_common::template;

use crate::attempt::Attempt;
use crate::database::{Database, Session, SpentMarks};
use crate::error::{Error, Result};
use crate::source::{Relation, Selection, Source};

/// A connection with its placeholders read.
pub struct Endpoint<'a> {
    pub name: &'a str,
    pub connection: &'a Connection,
    pub location: Location,
}

impl<'a> Endpoint<'a> {
    pub fn of(spec: &'a TaskSpec, name: &'a str) -> Result<Self> {
        let connection =
            spec.connections.get(name).ok_or_else(|| Error::internal(format!("no connection `{name}`")))?;
        let location = location::expand(&connection.url, connection.base())
            .and_then(|url| Location::parse(&url, connection.base()))
            .map_err(|problem| Error::definition(format!("connection `{name}`: {problem}")))?;
        Ok(Self { name, connection, location })
    }

    fn is_not(&self, what: &str) -> Error {
        Error::definition(format!("the connection `{}` is not {what}", self.name))
    }
}

#[derive(Default)]
pub struct Connectors {
    postgres: postgres::Pool,
    spent_marks: Mutex<HashMap<(String, Option<String>, Option<PathBuf>), SpentMarks>>,
}

impl Connectors {
    pub async fn source(
        &self,
        at: &Endpoint<'_>,
        from: &definition::Source,
        context: &Value,
        attempt: &Arc<Attempt>,
    ) -> Result<Box<dyn Source>> {
        let text = |template: &Option<String>| {
            template
                .as_ref()
                .map(|text| template::render(text, context))
                .transpose()
                .map_err(Error::definition)
        };
        let sql = |template: &Option<String>| {
            template
                .as_ref()
                .map(|sql| template::render_sql(sql, context))
                .transpose()
                .map_err(Error::definition)
        };
        let relation = text(&from.table)?.map(Relation::Table).or(sql(&from.query)?.map(Relation::Query));
        let filter = sql(&from.filter)?;
        let (selection, attempt) = (relation.map(|relation| Selection { relation, filter }), attempt.clone());
        Ok(match (&at.location, selection, text(&from.files)?) {
            (Location::Postgres(url), Some(selection), _) => {
                Box::new(postgres::Reader::open(&self.postgres, url, selection, attempt).await?)
            }
            (Location::Sqlite(path), Some(selection), _) => {
                Box::new(sqlite::Reader::open(path, selection, attempt).await?)
            }
            (Location::Folder(folder), _, Some(pattern)) => {
                Box::new(csv::Reader::open(folder, pattern, from, attempt).await?)
            }
            (_, Some(_), _) => return Err(at.is_not("a database")),
            (_, None, _) => return Err(at.is_not("a folder")),
        })
    }

    pub async fn database(&self, at: &Endpoint<'_>, attempt: &Arc<Attempt>) -> Result<Database> {
        let work_schema = at.connection.work_schema.as_deref();
        let session: Box<dyn Session> = match &at.location {
            Location::Postgres(url) => Box::new(
                postgres::PostgresSession::open(&self.postgres, url, work_schema, attempt.clone()).await?,
            ),
            Location::Sqlite(path) => Box::new(sqlite::SqliteSession::open(path).await?),
            Location::Folder(_) | Location::Http(_) => return Err(at.is_not("a database")),
        };
        Ok(Database::new(session, attempt.clone(), self.spent_marks(at.connection)))
    }

    pub fn spent_marks(&self, connection: &Connection) -> SpentMarks {
        let key = (connection.url.clone(), connection.work_schema.clone(), connection.relative_to.clone());
        self.spent_marks.lock().unwrap_or_else(PoisonError::into_inner).entry(key).or_default().clone()
    }
}
