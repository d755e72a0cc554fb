//! A table or a query as a source. A large table is read in ranges of pages, over several
//! connections that share one snapshot.

use std::sync::Arc;

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::OptionFuture;
use tideload_common::position::Position;

use super::catalog;
use super::dialect::{is_uuid, wire_type};
use super::link::{Link, Pool, READING, Text};
use super::scan::Scan;
use crate::attempt::Attempt;
use crate::batch::Encoding;
use crate::column::{Column, Kind, Native};
use crate::database::quote;
use crate::error::{Error, Result};
use crate::incremental::position;
use crate::source::{ANYONE, Part, Read, Relation, Selection, Shape, Source, Transactions};
use crate::value::Value;
use crate::value::time::DAY;

/// A range is worth a connection of its own from this many pages: 4 MB, as servers are built.
const PAGES_PER_PART: u64 = 512;

const SAMPLED_PAGES: u64 = 2000;
const BEGIN: &str = "begin isolation level repeatable read read only";

pub struct Reader {
    link: Arc<Link>,
    attempt: Arc<Attempt>,
    shape: Shape,
    /// COPY takes no parameters, so these two read theirs from settings of the transaction.
    from: String,
    filter: String,
    values: Vec<Option<String>>,
    is_filtered: bool,
    pages: u64,
    estimated_rows: u64,
    /// Whether the writers of these rows are this server's own transactions.
    is_primary: bool,
    sets_zone: bool,
}

impl Reader {
    pub async fn open(pool: &Pool, url: &str, selection: Selection, attempt: Arc<Attempt>) -> Result<Self> {
        let link = pool.server(url)?.link(READING, &attempt).await?;
        if attempt.number > 1 {
            link.end_attempts(READING, &attempt, attempt.number).await?;
        }
        let mut shape = Shape {
            encoding: Some(Encoding::Postgres),
            most_sought: 20_000,
            ..Shape::at(link.server.name())
        };
        let (mut pages, mut estimated_rows, mut is_copy) = (0, 0, false);
        let name = if let Relation::Table(name) = &selection.relation { Some(name) } else { None };
        let ([in_recovery, zone], table) = futures::try_join!(
            link.query_row("select pg_is_in_recovery(), current_setting('TimeZone')", &[]),
            OptionFuture::from(name.map(|name| catalog::table(&link, name))).map(Option::transpose),
        )?;
        if let Some(table) = table {
            if !table.target.exists {
                return Err(table.target.is_missing(&shape.origin, catalog::tables(&link).await?));
            }
            (pages, estimated_rows, is_copy) = (
                table.pages,
                if selection.filter.is_none() { table.estimated_rows } else { 0 },
                table.is_copy,
            );
            shape = shape.with_table(table.target);
        }
        shape.selection = selection.identity(&shape.relation);
        shape.parts = (pages / PAGES_PER_PART) as usize;

        let values = selection.values();
        let mut types = Vec::new();
        if shape.columns.is_empty() || selection.filter.is_some() {
            let (from, filter) = selection.sql(&shape.relation, |n| format!("${n}"));
            let statement =
                link.call(link.client().prepare(&format!("select * from {from} where {filter}"))).await?;
            types = catalog::type_names(&link, statement.params().iter().map(|of| (of, -1))).await?;
            if shape.columns.is_empty() {
                shape.columns = catalog::columns(&link, &statement).await?;
            }
        }
        if types.len() != values.len() {
            return Err(Error::definition("a query takes its values as {{params.NAME}}, not as $1"));
        }
        let (from, filter) = selection.sql(&shape.relation, |n| match values[n - 1] {
            Some(_) => format!("(current_setting('tideload.value_{n}')::{})", types[n - 1].1),
            None => format!("(null::{})", types[n - 1].1),
        });

        // The text of a range or an array of instants follows the session's zone. That is ours to
        // set unless SQL of the user's may depend on it, and otherwise part of what is selected.
        let shows_zone = |native: &Native| {
            !native.built_in || native.base.starts_with("tstz") || native.base.contains("with time zone")
        };
        let has_zoned_text = shape
            .columns
            .iter()
            .any(|column| column.kind == Kind::Other && column.native.as_ref().is_some_and(shows_zone));
        let sets_zone = has_zoned_text && selection.is_plain;
        if has_zoned_text && !sets_zone {
            shape.selection.push_str(&zone);
        }
        Ok(Self {
            link: Arc::new(link),
            attempt,
            shape,
            from,
            filter,
            values,
            is_filtered: selection.filter.is_some(),
            pages,
            estimated_rows,
            sets_zone,
            is_primary: in_recovery == "false" && !is_copy,
        })
    }

    /// Starts a transaction with `begin`, and binds the selection's values in it.
    async fn begin(&self, link: &Link, begin: &str) -> Result<()> {
        link.hold();
        link.script(&format!("{begin}{}", if self.sets_zone { "; set local timezone = 'UTC'" } else { "" }))
            .await?;
        for (n, value) in (1..).zip(&self.values) {
            let sql = format!("select set_config('tideload.value_{n}', $1, true)");
            link.call(
                link.client()
                    .execute_typed(&sql, &[(&Text(value.as_deref()), tokio_postgres::types::Type::TEXT)]),
            )
            .await?;
        }
        Ok(())
    }

    /// Binds `values` in the transaction, and gives the further condition that `column` is one of them.
    async fn among(&self, nth: usize, column: &Column, values: &[String]) -> Result<String> {
        let valid = values
            .iter()
            .filter(|text| !text.contains('\0') && (!is_uuid(column) || uuid::Uuid::try_parse(text).is_ok()));
        let (name, list) = (quote(&column.name), serde_json::Value::from_iter(valid.cloned()).to_string());
        self.link
            .query(&format!("select length(set_config('tideload.among_{nth}', $1, true))"), &[&list])
            .await?;
        let (name, base) = match column.native.as_ref().map_or("", |native| &native.base) {
            "bpchar" | "character" => (name, "bpchar".to_owned()),
            "uuid" => (name, "uuid".to_owned()),
            _ if column.kind == Kind::Other => (format!("{name}::text"), "text".to_owned()),
            _ => (name, wire_type(column, Encoding::Arrow)),
        };
        Ok(format!(
            " and {name} = any(array(select jsonb_array_elements_text(current_setting('tideload.among_{nth}')::jsonb)::{base}))"
        ))
    }

    /// The rows at which each of `count` ranges but the first starts. A sample says where a filter's rows lie.
    async fn edges(&self, count: u64) -> Result<Vec<String>> {
        let mut edges = Vec::new();
        if count > 1 && self.is_filtered {
            let (from, filter, percent) =
                (&self.from, &self.filter, (100 * SAMPLED_PAGES) as f64 / self.pages as f64);
            let sql = format!("select unnest(percentile_disc(array(select n / {count}.0 from generate_series(1, {count} - 1) n)::float8[]) within group (order by ctid))::text
                 from {from} tablesample system (least({percent}, 100)) where {filter}");
            edges.extend(self.link.query(&sql, &[]).await?.into_iter().flatten().flatten());
        }
        let even = (1..count).map(|part| format!("({},0)", self.pages * part / count));
        Ok(if edges.len() as u64 + 1 == count { edges } else { even.collect() })
    }

    /// Another connection that sees what the first one sees.
    async fn join(&self, snapshot: &str) -> Result<Arc<Link>> {
        let link = self.link.server.link(READING, &self.attempt).await?;
        // Waiting here behind DDL that waits for our first connection would never end.
        self.begin(&link, &format!("{BEGIN}; set transaction snapshot '{snapshot}'; set local lock_timeout = '1s'; select from {} limit 0", self.from)).await?;
        Ok(Arc::new(link))
    }
}

/// `column >= position` or `<=`, where the server can tell.
pub fn compare(column: &Column, operator: &str, position: Position) -> Option<String> {
    const YEAR_ONE: i64 = -719_162 * DAY;
    let literal = match (column.kind, position) {
        (kind, Position::Number(number)) if kind.is_number() && number != i64::MIN => number.to_string(),
        (Kind::Instant(_), Position::Time(time @ YEAR_ONE..)) => {
            format!("'{}'::timestamptz", Value::Instant(time))
        }
        (Kind::Date | Kind::Timestamp(_), Position::Time(time @ YEAR_ONE..)) => {
            format!("'{}'::timestamp", Value::Timestamp(time))
        }
        _ => return None,
    };
    Some(format!("{} {operator} {literal}", quote(&column.name)))
}

#[async_trait]
impl Source for Reader {
    fn shape(&self) -> &Shape {
        &self.shape
    }

    async fn read(&mut self, read: Read) -> Result<Vec<Part>> {
        self.attempt.start_reading(if read.since.is_none() { self.estimated_rows } else { 0 });
        self.begin(&self.link, BEGIN).await?;
        let mut links = vec![self.link.clone()];
        if read.parts > 1 {
            let [snapshot, _] = self
                .link
                .query_row(
                    &format!("select pg_export_snapshot(), exists (select from {} limit 0)", self.from),
                    &[],
                )
                .await?;
            links.extend(
                futures::future::join_all((1..read.parts).map(|_| self.join(&snapshot)))
                    .await
                    .into_iter()
                    .flatten(),
            );
        }

        let sources: Vec<&Column> = read.indexes.iter().map(|&index| &self.shape.columns[index]).collect();
        let select = sources.iter().map(|column| match wire_type(column, read.encoding) {
            // The cast of char(n) to text would drop its padding.
            _ if matches!(column.kind, Kind::Text(_)) => quote(&column.name),
            _ if is_uuid(column) && read.encoding == Encoding::Arrow => {
                format!("{}::text", quote(&column.name))
            }
            wire if column.kind == Kind::Other && wire == "text" => {
                format!("case when format('%L', {0}) <> 'NULL' then concat({0}) end", quote(&column.name))
            }
            wire if column.native.as_ref().is_some_and(|native| native.base == wire) => quote(&column.name),
            wire => format!("{}::{wire}", quote(&column.name)),
        });
        let mut sql = format!(
            "select {} from {} where {}",
            select.collect::<Vec<_>>().join(", "),
            self.from,
            self.filter
        );
        if let Some(window) = read.since.and_then(|(column, bound)| self.window(column, bound)) {
            sql = format!("{sql} and ({window})");
        }

        for (nth, (index, values)) in read.among.iter().enumerate() {
            sql.push_str(&self.among(nth, &self.shape.columns[*index], values).await?);
        }

        let key: Vec<usize> = self.shape.key_in(&read);
        let (edges, kinds): (_, Vec<Kind>) =
            (self.edges(links.len() as u64).await?, sources.iter().map(|column| column.kind).collect());
        let mut parts = Vec::new();
        for (part, link) in (0..).zip(links) {
            let edge = |part: usize, operator: &str| {
                let edge = part.checked_sub(1).and_then(|nth| edges.get(nth));
                edge.map(|edge| format!(" and ctid {operator} '{edge}'")).unwrap_or_default()
            };
            let copy =
                format!("copy ({sql}{}{}) to stdout (format binary)", edge(part, ">="), edge(part + 1, "<"));
            parts.push(
                Scan {
                    link,
                    attempt: self.attempt.clone(),
                    read: read.clone(),
                    kinds: kinds.clone(),
                    key: key.clone(),
                    part,
                }
                .start(copy),
            );
        }
        Ok(parts)
    }

    fn window(&self, column: usize, bound: Position) -> Option<String> {
        let column = &self.shape.columns[column];
        Some(format!("{} or {} is null", compare(column, ">=", bound)?, quote(&column.name)))
    }

    fn expect_read(&self, parts: usize) {
        self.link.server.connect_ahead(parts - 1);
    }

    async fn clock(&self) -> Result<i64> {
        let [now] = self.link.query_row("select now()", &[]).await?;
        position(Value::Text(&now))
            .map(Position::value)
            .ok_or_else(|| Error::internal("the server's clock cannot be read"))
    }

    fn transactions(&self, column: usize) -> Option<&dyn Transactions> {
        let kind = self.shape.columns[column].kind;
        (self.is_primary && (kind.is_number() || kind.has_date())).then_some(self)
    }
}

#[async_trait]
impl Transactions for Reader {
    async fn highest(
        &self,
        column: usize,
        since: Option<Position>,
        ceiling: Position,
    ) -> Result<Option<Position>> {
        let column = &self.shape.columns[column];
        let limits = [since.and_then(|since| compare(column, ">=", since)), compare(column, "<=", ceiling)];
        let limits: String = limits.into_iter().flatten().map(|limit| format!(" and {limit}")).collect();
        self.begin(&self.link, BEGIN).await?;
        let [highest] = self
            .link
            .query_row(
                &format!(
                    "select max({}) from {} where {}{limits}",
                    quote(&column.name),
                    self.from,
                    self.filter
                ),
                &[],
            )
            .await?;
        self.link.script("commit").await?;
        self.link.release();
        Ok(position(Value::Text(&highest)))
    }

    async fn open(&self) -> Result<Vec<String>> {
        // Every transaction locks its own virtual id from its start, also before it has written.
        // Autovacuum has no user. A prepared transaction has given its id up, so while there is
        // one we cannot tell who it was.
        let sql = format!(
            "select l.virtualxid from pg_locks l join pg_stat_activity a on a.pid = l.pid
             where l.locktype = 'virtualxid' and l.mode = 'ExclusiveLock' and l.granted
               and a.datname = current_database() and a.usesysid is not null and a.application_name not like '{READING}%'"
        );
        let mut open: Vec<String> =
            self.link.query(&sql, &[]).await?.into_iter().flatten().flatten().collect();
        let prepared = self
            .link
            .query("select 1 from pg_prepared_xacts where database = current_database() limit 1", &[])
            .await?;
        open.extend(prepared.first().map(|_| ANYONE.to_owned()));
        Ok(open)
    }
}
