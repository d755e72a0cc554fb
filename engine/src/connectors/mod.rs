//! The registry: from a connection's URL to the connector that serves it.

mod bucket;
mod dataset;
pub mod files;
pub mod folder;
mod http;
mod mysql;
mod odbc;
mod postgres;
mod shelf;
mod sqlite;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use tideload_common::definition::{self, Connection, Step};
use tideload_common::location::{self, Location};
use tideload_common::task::TaskSpec;
use tideload_common::template::{self, BoundSql};

use self::files::{Listing, Survey};
use self::shelf::Shelf;
use crate::attempt::Attempt;
use crate::database::{Database, Dialect, Records, Rehearsal, Session, SpentMarks};
use crate::destination::Destination;
use crate::error::{Error, Result};
use crate::only_new::NewFiles;
use crate::source::{Selection, Shape, Source};

/// A connection with its placeholders read.
pub struct Endpoint<'a> {
    pub name: &'a str,
    pub connection: &'a Connection,
    pub location: Location,
}

impl<'a> Endpoint<'a> {
    pub fn of(spec: &'a TaskSpec, name: &'a str) -> Result<Self> {
        Self::new(
            name,
            spec.connections.get(name).ok_or_else(|| Error::internal(format!("no connection `{name}`")))?,
        )
    }

    pub fn new(name: &'a str, connection: &'a Connection) -> Result<Self> {
        let location = location::expand(&connection.url, connection.base())
            .and_then(|url| Location::parse(&url, connection.base()))
            .map_err(|problem| Error::definition(format!("connection `{name}`: {problem}")))?;
        let location = match location {
            Location::Access(file) => Location::Odbc(odbc::access_settings(&file)?),
            other => other,
        };
        Ok(Self { name, connection, location })
    }

    pub fn shelf(&self) -> Result<Shelf> {
        match &self.location {
            Location::Folder(folder) => Ok(Shelf::Folder(folder.clone())),
            Location::Bucket(url) => bucket::Bucket::open(url, self.connection).map(Shelf::Bucket),
            _ => Err(self.is_not("a folder or a bucket")),
        }
    }

    /// What `from` asks of an API, if this is one.
    pub fn request(&self, from: &definition::Source, context: &serde_json::Value) -> Result<Option<Shape>> {
        if let Location::Http(url) = &self.location {
            http::shape(url, from, context).map(Some)
        } else {
            Ok(None)
        }
    }

    /// The main table of the dataset that `from` names, and then each child table with its array's name.
    pub fn dataset(
        &self,
        from: &definition::Source,
        context: &serde_json::Value,
    ) -> Result<Vec<(String, Box<dyn Source>)>> {
        let name = template::render(from.dataset.as_deref().unwrap_or_default(), context)
            .map_err(Error::definition)?;
        tokio::task::block_in_place(|| dataset::tables(&dataset::Home::new(self.shelf()?, &name)?))
    }

    pub fn selection(
        &self,
        from: &definition::Source,
        context: &serde_json::Value,
    ) -> Result<Option<Selection>> {
        Selection::of(from, self.connection, context).map_err(Error::definition)
    }

    /// The files of each of up to `count` parts, and what their first rows say of all.
    pub fn divide_files(
        &self,
        from: &definition::Source,
        context: &serde_json::Value,
        new_files: Option<&mut NewFiles>,
        count: usize,
        attempt: &Arc<Attempt>,
    ) -> Result<Option<(Vec<Vec<Listing>>, Survey)>> {
        let pattern = pattern(from, context)?.unwrap_or_default();
        tokio::task::block_in_place(|| {
            files::divide(&self.shelf()?, pattern, from, new_files, count, attempt)
        })
    }

    fn is_not(&self, what: &str) -> Error {
        Error::definition(format!("the connection `{}` is not {what}", self.name))
    }
}

fn pattern(from: &definition::Source, context: &serde_json::Value) -> Result<Option<String>> {
    from.files.as_ref().map(|files| template::render(files, context)).transpose().map_err(Error::definition)
}

/// Which of the rows that `from` selects.
pub enum Choice<'a> {
    All,
    /// The files that have not been loaded.
    New(&'a mut NewFiles),
    /// Those that meet a condition on the key.
    Keys(&'a BoundSql),
    Files(&'a [Listing], &'a Survey),
}

/// What tells one set of our own tables from another: the URL, the work schema and the folder.
type Home = (String, Option<String>, Option<PathBuf>);

#[derive(Default)]
pub struct Connectors {
    postgres: postgres::Pool,
    spent_marks: Mutex<HashMap<Home, SpentMarks>>,
}

impl Connectors {
    pub async fn source(
        &self,
        spec: &TaskSpec,
        from: &definition::Source,
        choice: Choice<'_>,
        attempt: &Arc<Attempt>,
    ) -> Result<Box<dyn Source>> {
        if from.input {
            return files::of_input(spec.input.as_deref(), from, attempt).await;
        }
        let (at, attempt) = (Endpoint::of(spec, &from.connection)?, attempt.clone());
        let mut selection = at.selection(from, &spec.context)?;
        if let Choice::Keys(range) = choice {
            selection = selection.map(|selection| selection.within(range));
        }
        let files = pattern(from, &spec.context)?;
        Ok(match (&at.location, selection, files) {
            _ if from.dataset.is_some() => at.dataset(from, &spec.context)?.swap_remove(0).1,
            (Location::Http(url), ..) => http::open(url, &at, spec, from, &attempt).await?,
            (Location::Postgres(url), Some(selection), None) => {
                Box::new(postgres::Reader::open(&self.postgres, url, selection, attempt).await?)
            }
            (Location::MySql(url), Some(selection), None) => {
                Box::new(mysql::Reader::open(url, selection, attempt).await?)
            }
            (Location::Sqlite(path), Some(selection), None) => {
                Box::new(sqlite::Reader::open(path, selection, attempt).await?)
            }
            (Location::Odbc(settings), Some(selection), None) => {
                Box::new(odbc::Reader::open(settings, selection, attempt).await?)
            }
            (.., Some(pattern)) => match choice {
                Choice::Files(listed, survey) => tokio::task::block_in_place(|| {
                    files::read_share(&at.shelf()?, pattern, from, (listed, survey), &attempt)
                })?,
                Choice::New(new_files) => {
                    files::matching(&at.shelf()?, pattern, from, Some(new_files), &attempt).await?
                }
                _ => files::matching(&at.shelf()?, pattern, from, None, &attempt).await?,
            },
            (.., None) => return Err(at.is_not("a database")),
        })
    }

    pub async fn destination(
        &self,
        spec: &TaskSpec,
        step: &Step,
        attempt: &Arc<Attempt>,
    ) -> Result<Box<dyn Destination>> {
        let to = step.to.as_ref().ok_or_else(|| Error::internal("an import has no `to`"))?;
        let at = Endpoint::of(spec, &to.connection)?;
        Ok(match (&at.location, &to.file, &to.sql) {
            _ if to.dataset.is_some() => {
                Box::new(dataset::Dataset::open(at.shelf()?, step, &spec.context, attempt.clone())?)
            }
            (_, Some(_), _) => Box::new(folder::Folder::open(
                at.shelf()?,
                step,
                &spec.progress().cloned().unwrap_or_default(),
                attempt.clone(),
            )?),
            (_, None, Some(_)) => {
                Box::new(Records::new(self.database(&at, attempt).await?, to.clone(), spec.context.clone())?)
            }
            (_, None, None) => Box::new(self.database(&at, attempt).await?),
        })
    }

    pub async fn database(&self, at: &Endpoint<'_>, attempt: &Arc<Attempt>) -> Result<Database> {
        Ok(Database::new(
            self.session(at, true, attempt).await?,
            attempt.clone(),
            self.spent_marks(at.connection),
        ))
    }

    pub async fn session(
        &self,
        at: &Endpoint<'_>,
        writable: bool,
        attempt: &Arc<Attempt>,
    ) -> Result<Box<dyn Session>> {
        let (work_schema, attempt) = (at.connection.work_schema.as_deref(), attempt.clone());
        Ok(match &at.location {
            Location::Postgres(url) => Box::new(
                postgres::PostgresSession::open(self.postgres.server(url)?, work_schema, attempt).await?,
            ),
            Location::MySql(url) => Box::new(mysql::MySqlSession::open(url, work_schema, attempt, 0).await?),
            Location::Sqlite(path) => Box::new(sqlite::SqliteSession::open(path, writable).await?),
            Location::Odbc(settings) => {
                Box::new(odbc::OdbcSession::open(settings, work_schema, writable, attempt, 0).await?)
            }
            _ => return Err(at.is_not("a database")),
        })
    }

    /// With `is_offline`, or for a file that is not there yet, it only knows the database's SQL.
    pub async fn rehearsal(
        &self,
        spec: &TaskSpec,
        name: &str,
        is_offline: bool,
        attempt: &Arc<Attempt>,
    ) -> Result<Rehearsal> {
        if is_offline {
            let url = spec.connections.get(name).map_or("", |connection| &connection.url);
            let dialect: &dyn Dialect = match Endpoint::of(spec, name)
                .map(|at| at.location)
                .ok()
                .or_else(|| Location::foresee(url)?.ok())
            {
                Some(Location::Sqlite(_)) => &sqlite::Sqlite,
                Some(Location::MySql(_)) => &mysql::MARIADB,
                Some(Location::Odbc(_)) => odbc::STANDARD.dialect(),
                _ => &postgres::Postgres { is_greenplum: false },
            };
            return Ok(Rehearsal::offline(dialect));
        }
        match Endpoint::of(spec, name)? {
            Endpoint { location: Location::Sqlite(path), .. } if !path.exists() => {
                Ok(Rehearsal::offline(&sqlite::Sqlite))
            }
            at => self.session(&at, true, attempt).await.map(Rehearsal::live),
        }
    }

    pub fn spent_marks(&self, connection: &Connection) -> SpentMarks {
        let home = (connection.url.clone(), connection.work_schema.clone(), connection.relative_to.clone());
        self.spent_marks.lock().unwrap_or_else(PoisonError::into_inner).entry(home).or_default().clone()
    }
}
