//! A user's statement. Its values are bound as the types that the server infers for their places;
//! where a function is overloaded, as `date_trunc` is, a value that is a date says so.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::{Mutex, PoisonError};

use futures::TryStreamExt;
use futures::future::{maybe_done, poll_immediate};
use tideload_common::template::BoundSql;
use tokio_postgres::types::Type;
use tokio_postgres::{RowStream, Statement};

use super::binary;
use super::link::{Link, Text};
use crate::database::{Returned, ways_to_declare};
use crate::error::{Error, ErrorKind, Result};
use crate::value::time;

const MOST_KEPT: usize = 64;

type Hints = Vec<Option<Type>>;

/// The statements that a session has prepared, by their text and their values' hints.
#[derive(Default)]
pub struct Statements(Mutex<HashMap<(String, Hints), Statement>>);

impl Statements {
    /// `repeats` says that it is worth preparing, and `in_transaction` that a failed try must be undone.
    pub async fn run(
        &self,
        link: &Link,
        statement: &BoundSql,
        repeats: bool,
        in_transaction: bool,
    ) -> Result<Returned> {
        let sql = statement.with(|n| format!("${n}"));
        let rows = if repeats || statement.values.iter().any(|value| hint(value.as_deref()).is_some()) {
            let prepared = self.prepared(link, statement, in_transaction).await?;
            link.call(link.client().query_raw(&prepared, params(statement))).await?
        } else {
            let untyped: Vec<_> = params(statement).into_iter().map(|param| (param, Type::UNKNOWN)).collect();
            link.call(link.client().query_typed_raw(&sql, untyped)).await?
        };
        link.call(gather(rows, &sql)).await
    }

    /// In a transaction. All are on their way before the first is answered.
    pub async fn run_all(&self, link: &Link, statements: &[BoundSql]) -> Result<(), (usize, Error)> {
        let mut prepared = Vec::new();
        for (index, statement) in statements.iter().enumerate() {
            prepared.push(self.prepared(link, statement, true).await.map_err(|error| (index, error))?);
        }
        let mut sent = Vec::new();
        for (prepared, statement) in prepared.iter().zip(statements) {
            // A statement is sent when it is first polled, so this keeps their order.
            let mut running =
                Box::pin(maybe_done(link.call(link.client().execute_raw(prepared, params(statement)))));
            poll_immediate(&mut running).await;
            sent.push(running);
        }
        let mut ended = Ok(());
        for (index, mut running) in sent.into_iter().enumerate() {
            running.as_mut().await;
            ended = ended
                .and(running.as_mut().take_output().transpose().map(drop).map_err(|error| (index, error)));
        }
        ended
    }

    async fn prepared(&self, link: &Link, statement: &BoundSql, in_transaction: bool) -> Result<Statement> {
        let hints: Hints = statement.values.iter().map(|value| hint(value.as_deref())).collect();
        let key = (statement.with(|n| format!("${n}")), hints);
        if let Some(prepared) = self.0.lock().unwrap_or_else(PoisonError::into_inner).get(&key) {
            return Ok(prepared.clone());
        }
        let prepared = prepare(link, &key.0, &key.1, in_transaction).await?;
        if prepared.params().len() != statement.values.len() {
            return Err(Error::definition("SQL takes its values as {{params.NAME}}, not as $1"));
        }
        let mut kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if kept.len() == MOST_KEPT {
            kept.clear();
        }
        Ok(kept.entry(key).or_insert(prepared).clone())
    }
}

fn params(statement: &BoundSql) -> Vec<Text<'_>> {
    statement.values.iter().map(|value| Text(value.as_deref())).collect()
}

/// The type that a value would have if its place cannot tell. NULL might be a date too.
fn hint(value: Option<&str>) -> Option<Type> {
    let Some(text) = value else { return Some(Type::DATE) };
    time::parse_moment(text).map(|moment| match moment.offset {
        Some(_) => Type::TIMESTAMPTZ,
        None if moment.has_time => Type::TIMESTAMP,
        None => Type::DATE,
    })
}

async fn prepare(link: &Link, sql: &str, hints: &[Option<Type>], in_transaction: bool) -> Result<Statement> {
    let hinted: Vec<usize> = (0..hints.len()).filter(|&n| hints[n].is_some()).collect();
    let types = |declared: Vec<usize>| {
        (0..hints.len())
            .map(|n| hints[n].clone().filter(|_| declared.contains(&n)).unwrap_or(Type::UNKNOWN))
            .collect()
    };
    let choices: Vec<Vec<Type>> = ways_to_declare(&hinted).into_iter().map(types).collect();
    let undoes = in_transaction && choices.len() > 1;
    if undoes {
        link.script("savepoint tideload_types").await?;
    }
    let mut first_error = None;
    for types in choices {
        match link.call(link.client().prepare_typed(sql, &types)).await {
            Ok(prepared) if undoes => {
                return link.script("release savepoint tideload_types").await.map(|()| prepared);
            }
            Err(error) if error.kind != ErrorKind::Unavailable => first_error = first_error.or(Some(error)),
            other => return other,
        }
        if undoes {
            link.script("rollback to savepoint tideload_types").await?;
        }
    }
    Err(first_error.unwrap_or_else(|| Error::internal("no way to prepare a statement was tried")))
}

async fn gather(rows: RowStream, sql: &str) -> Result<Returned, tokio_postgres::Error> {
    let mut rows = pin!(rows);
    let first = rows.try_next().await?;
    while first.is_some() && rows.try_next().await?.is_some() {}
    let first_row = first.map(|row| {
        let field = |(index, column): (usize, &tokio_postgres::Column)| {
            Some((column.name().to_owned(), binary::read(&row, index, |value| value.to_json())?))
        };
        row.columns().iter().enumerate().filter_map(field).collect()
    });
    // The count of a query is of the rows that it returned.
    let word = sql.trim_start().get(..4).unwrap_or_default().to_lowercase();
    let is_query = ["sele", "with", "valu", "tabl", "show"].contains(&word.as_str());
    Ok(Returned {
        changed: rows.rows_affected().filter(|_| !is_query || first_row.is_none()).unwrap_or(0),
        first_row,
    })
}
