//! A table or a query as a source, read by one statement in the binary protocol.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use async_trait::async_trait;
use futures::{StreamExt, stream};
use mysql_async::prelude::Queryable;
use mysql_async::{Params, Row, Value as Raw};
use tideload_common::position::Position;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use super::catalog;
use super::link::{self, Link, translate};
use crate::attempt::Attempt;
use crate::batch::{BATCH_BYTES, Batch, BatchBuilder, check_row_size, place};
use crate::column::{Column, Kind};
use crate::database::{quote, respell, texts};
use crate::error::{Error, Result};
use crate::incremental::position;
use crate::large_rows::LARGE_ROW_BYTES;
use crate::outcome::count_of;
use crate::source::{ANYONE, Part, Read, Relation, Selection, Shape, Source, Transactions};
use crate::value::time::{self, DAY, SECOND};
use crate::value::{Value, describe_key};

/// Begins our reads, which other loads need not wait for.
const READING: &str = "/* tideload reads */";

pub struct Reader {
    link: Arc<Link>,
    attempt: Arc<Attempt>,
    shape: Shape,
    /// `from ... where ...`
    rows: String,
    params: Params,
    estimated_rows: u64,
    /// Whether we can see the transactions that write these rows.
    sees_writers: bool,
    zero_dates: Arc<AtomicU64>,
}

fn name(column: &Column) -> String {
    respell(&quote(&column.name), '`', &[]).0
}

fn base(column: &Column) -> &str {
    column.native.as_ref().map_or("", |native| &native.base)
}

/// `value`, of `column`'s type, as `decode` wants it.
pub fn selected(column: &Column, value: &str) -> String {
    match base(column) {
        // As a date it would pass through the session's zone, in which one hour a year is two.
        "timestamp" => format!("cast(unix_timestamp({value}) * {SECOND} as signed)"),
        "bit" => format!("cast({value} as unsigned)"),
        _ if column.kind == Kind::Other => format!("cast({value} as char)"),
        _ => value.to_owned(),
    }
}

/// `None` for a zero date. `digits` holds what has to be spelt out.
fn decode<'a>(raw: &'a Raw, kind: Kind, digits: &'a mut String) -> Result<Option<Value<'a>>> {
    Ok(Some(match (raw, kind) {
        (Raw::NULL, _) => Value::Null,
        (Raw::Date(0, 0, 0, ..), _) | (Raw::Int(0), Kind::Instant(_)) => return Ok(None),
        (&Raw::Int(micros), Kind::Instant(_)) => Value::Instant(micros),
        (&Raw::Int(number), _) => Value::Integer(number),
        (&Raw::Float(number), _) => Value::Real(number),
        (&Raw::Double(number), _) => Value::Double(number),
        (Raw::Bytes(bytes), Kind::Bytes) => Value::Bytes(bytes),
        (Raw::Bytes(bytes), _) => Value::Text(
            simdutf8::basic::from_utf8(bytes).map_err(|_| Error::bad_row("this text is not UTF-8"))?,
        ),
        (&Raw::Date(year, month, day, hour, minute, second, micros), _) => {
            let days = time::days(year.into(), month.into(), day.into())
                .ok_or_else(|| Error::bad_row(format!("{year:04}-{month:02}-{day:02} is not a date")))?;
            let micros = time::midnight(days)
                + ((i64::from(hour) * 60 + i64::from(minute)) * 60 + i64::from(second)) * SECOND
                + i64::from(micros);
            match kind {
                Kind::Date => Value::Date(days),
                Kind::Instant(_) => Value::Instant(micros),
                _ => Value::Timestamp(micros),
            }
        }
        (Raw::UInt(_) | Raw::Time(..), _) => {
            *digits = link::text(raw).unwrap_or_default();
            Value::Text(digits)
        }
    }))
}

/// The condition `column operator position`, where the server can judge it. For a `timestamp` it is exact
/// only if `is_exact`; otherwise it has a day to spare, and can use an index.
fn compare(column: &Column, operator: &str, position: Position, is_exact: bool) -> Option<String> {
    const YEAR_1: i64 = -62_135_596_800 * SECOND;
    let time = |micros: i64| {
        Some(format!("{} {operator} timestamp '{}'", name(column), Value::Timestamp(micros.max(YEAR_1))))
    };
    match position {
        Position::Number(number) if column.kind.is_number() => {
            Some(format!("{} {operator} {number}", name(column)))
        }
        Position::Time(micros) if base(column) == "timestamp" && is_exact => {
            Some(format!("{} {operator} {micros}", selected(column, &name(column))))
        }
        Position::Time(micros) if base(column) == "timestamp" => time(micros.saturating_sub(DAY)),
        Position::Time(micros) if column.kind.has_date() => time(micros),
        _ => None,
    }
}

pub fn zero_dates_note(count: u64) -> Option<String> {
    (count > 0).then(|| format!("{} (0000-00-00) became NULL", count_of(count, "zero date")))
}

/// A condition that keeps at least the window.
pub fn in_window(column: &Column, bound: Position) -> Option<String> {
    let (name, from_bound) = (name(column), compare(column, ">=", bound, false)?);
    let is_zero =
        if column.kind.has_date() { format!(" or {name} < date '0001-01-01'") } else { String::new() };
    Some(format!("{from_bound} or {name} is null{is_zero}"))
}

/// MariaDB ignores the `order by` of a query in `from`, unless it has a limit.
fn keep_order(from: String) -> String {
    let mut depth = 0;
    let outermost = from.chars().map(|c| {
        depth += i32::from(c == '(') - i32::from(c == ')');
        if depth == 1 { c.to_ascii_lowercase() } else { ' ' }
    });
    let outermost: String = outermost.collect();
    let last =
        outermost.split_whitespace().rfind(|word| ["order", "limit", "fetch", "offset"].contains(word));
    match from.strip_suffix(") source") {
        Some(query) if last == Some("order") => format!("{query}limit {}) source", u64::MAX),
        _ => from,
    }
}

impl Reader {
    pub async fn open(url: &str, selection: Selection, attempt: Arc<Attempt>) -> Result<Self> {
        let link = Arc::new(Link::open(url).await?);
        link.run("set session transaction isolation level repeatable read, read only").await?;
        let (mut shape, mut estimated_rows) = (Shape { most_sought: 20_000, ..Shape::at(&link.name) }, 0);
        if let Relation::Table(name) = &selection.relation {
            let table = catalog::table(&link, name).await?;
            if !table.target.exists {
                return Err(table.target.is_missing(&shape.origin, catalog::tables(&link).await?));
            }
            estimated_rows = if selection.filter.is_none() { table.estimated_rows } else { 0 };
            shape = shape.with_table(table.target);
        }
        shape.selection = selection.identity(&shape.relation);
        let (from, filter) = selection.sql(&respell(&shape.relation, '`', &[]).0, |_| "?".to_owned());
        let rows = format!("from {} where {filter}", keep_order(from));
        if shape.columns.is_empty() {
            let mut lent = link.lend().await;
            let prepared = lent.conn.prep(format!("select * {rows}")).await;
            shape.columns = lent.end(prepared)?.columns().iter().map(catalog::described).collect();
        }
        // That table takes the same privilege as the list of transactions. A replica's are not the writers'.
        let may_look = link
            .value("select count(*) > 0 and not @@read_only and not exists (select 1 from information_schema.processlist where user = 'system user' and command <> 'Daemon') from information_schema.innodb_cmp", &[])
            .await;
        let (params, sees_writers) = (
            link::bound(selection.parts().flat_map(|sql| sql.bound())),
            may_look.is_ok_and(|may| may.as_deref() == Some("1")),
        );
        Ok(Self {
            link,
            attempt,
            shape,
            rows,
            params,
            estimated_rows,
            sees_writers,
            zero_dates: Arc::default(),
        })
    }
}

fn size(raw: &Raw) -> usize {
    if let Raw::Bytes(text) = raw { 4 + text.len() } else { 8 }
}

struct Scan {
    read: Read,
    /// The source's own kind of each column.
    kinds: Vec<Kind>,
    key: Vec<usize>,
    zero_dates: Arc<AtomicU64>,
}

impl Scan {
    /// Gives about how many bytes the row has.
    fn append(&self, batch: &mut BatchBuilder, row: &[Raw]) -> Result<usize> {
        let (mut bytes, mut digits) = (0, String::new());
        for (index, (raw, &kind)) in row.iter().zip(&self.kinds).enumerate() {
            bytes += size(raw);
            check_row_size(bytes)?;
            let value = decode(raw, kind, &mut digits).map(|value| {
                value.unwrap_or_else(|| {
                    self.zero_dates.fetch_add(1, Relaxed);
                    Value::Null
                })
            });
            batch.append(index, value)?;
        }
        Ok(bytes)
    }

    fn key_of(&self, row: &[Raw]) -> Option<String> {
        let mut digits = vec![String::new(); self.key.len()];
        let parts = self.key.iter().zip(&mut digits);
        describe_key(parts.map(|(&index, digits)| {
            (
                self.read.columns[index].name.as_str(),
                decode(&row[index], self.kinds[index], digits).ok().flatten().unwrap_or(Value::Null),
            )
        }))
    }

    async fn run(
        self,
        link: Arc<Link>,
        sql: String,
        params: Params,
        attempt: Arc<Attempt>,
        batches: mpsc::Sender<Result<Batch>>,
    ) -> Result<()> {
        let failed = |error| translate(&error, &link.name);
        let (mut lent, mut number) = (link.lend().await, 0);
        let mut rows = lent.conn.exec_iter(sql, params).await.map_err(failed)?;
        loop {
            let (mut batch, mut bytes) = (BatchBuilder::new(&self.read.columns), 0);
            while bytes < BATCH_BYTES
                && let Some(row) = rows.next().await.map_err(failed)?.map(Row::unwrap)
            {
                number += 1;
                if row.iter().map(size).sum::<usize>() > LARGE_ROW_BYTES {
                    attempt.large_rows.await_turn().await;
                }
                batch.start_row(place(0, number));
                bytes += self
                    .append(&mut batch, &row)
                    .map_err(|error| error.at(place(0, number)).with_key(self.key_of(&row)))?;
            }
            attempt.advance(batch.len(), batch.len());
            if batches.send(Ok(Batch::Arrow(batch.finish()))).await.is_err() {
                return Ok(());
            }
            if bytes < BATCH_BYTES {
                return lent.end(Ok(()));
            }
        }
    }
}

#[async_trait]
impl Source for Reader {
    fn shape(&self) -> &Shape {
        &self.shape
    }

    async fn read(&mut self, read: Read) -> Result<Vec<Part>> {
        let sources: Vec<&Column> = read.indexes.iter().map(|&index| &self.shape.columns[index]).collect();
        let list: Vec<String> = sources.iter().map(|column| selected(column, &name(column))).collect();
        let mut sql = format!("{READING} select {} {}", list.join(", "), self.rows);
        if let Some(window) = read.since.and_then(|(column, bound)| self.window(column, bound)) {
            sql = format!("{sql} and ({window})");
        }
        let columns = &self.shape.columns;
        let (among, values) = read.conditions_among(
            |index| {
                (columns[index].kind.is_found_by_text() || columns[index].kind == Kind::Date)
                    .then(|| name(&columns[index]))
            },
            |_| "?".to_owned(),
        );
        let typed = |(index, text): (usize, &str)| {
            text.parse()
                .ok()
                .filter(|_| columns[index].kind.is_number())
                .map_or_else(|| text.into(), Raw::Int)
        };
        let own = if let Params::Positional(own) = &self.params { &own[..] } else { &[] };
        let params = own.iter().cloned().chain(values.into_iter().map(typed)).collect::<Vec<_>>().into();
        among.iter().for_each(|condition| sql = format!("{sql} and {condition}"));
        let key = self.shape.key_in(&read);
        self.attempt.start_reading(if read.since.is_none() { self.estimated_rows } else { 0 });
        let scan = Scan {
            kinds: sources.iter().map(|column| column.kind).collect(),
            key,
            read,
            zero_dates: self.zero_dates.clone(),
        };
        let (sender, mut batches) = mpsc::channel(1);
        let scan = AbortOnDropHandle::new(tokio::spawn(scan.run(
            self.link.clone(),
            sql,
            params,
            self.attempt.clone(),
            sender,
        )));
        let failure =
            stream::once(async { scan.await? }).filter_map(|ended| std::future::ready(ended.err().map(Err)));
        Ok(vec![stream::poll_fn(move |context| batches.poll_recv(context)).chain(failure).boxed()])
    }

    fn window(&self, column: usize, bound: Position) -> Option<String> {
        in_window(&self.shape.columns[column], bound)
    }

    fn notes(&self) -> Vec<String> {
        Vec::from_iter(zero_dates_note(self.zero_dates.load(Relaxed)))
    }

    async fn clock(&self) -> Result<i64> {
        let now = self.link.value("select utc_timestamp(6)", &[]).await?;
        now.and_then(|now| time::parse_moment(&now))
            .map(time::Moment::utc)
            .ok_or_else(|| Error::internal("the server's clock cannot be read"))
    }

    fn transactions(&self, column: usize) -> Option<&dyn Transactions> {
        let kind = self.shape.columns[column].kind;
        (self.sees_writers && (kind.is_number() || kind.has_date())).then_some(self)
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
        let limits = [
            since.and_then(|since| compare(column, ">=", since, false)),
            compare(column, "<=", ceiling, true),
        ];
        let limits: String = limits.into_iter().flatten().map(|limit| format!(" and {limit}")).collect();
        let sql = format!("{READING} select max({}) {}{limits}", selected(column, &name(column)), self.rows);
        let mut lent = self.link.lend().await;
        let highest: Result<Option<Raw>, _> = lent.conn.exec_first(sql, self.params.clone()).await;
        Ok(decode(&lent.end(highest)?.unwrap_or(Raw::NULL), column.kind, &mut String::new())?
            .and_then(position)
            .filter(|highest| Some(*highest) >= since))
    }

    /// By their connections: first those in a statement, which has its time before it has a transaction.
    async fn open(&self) -> Result<Vec<String>> {
        let sql = format!(
            "select id from information_schema.processlist where id <> connection_id() and coalesce(info, '') not like '{READING}%'
             and command not in ('Sleep', 'Daemon', 'Binlog Dump', 'Binlog Dump GTID') and user <> 'system user'"
        );
        let mut open: Vec<String> =
            self.link.query(&sql, &[]).await?.into_iter().flatten().flatten().collect();
        // The list of transactions is a cache. It is current only if it shows this very query.
        let nonce = Uuid::new_v4().simple();
        let sql = format!(
            "{READING} select '{nonce}', trx_mysql_thread_id, trx_mysql_thread_id = connection_id() from information_schema.innodb_trx
             where if(trx_mysql_thread_id = connection_id(), trx_query like '%{nonce}%', trx_rows_modified + trx_lock_structs > 0)"
        );
        self.link.run("start transaction with consistent snapshot").await?;
        let rows = self.link.query(&sql, &[]).await?;
        self.link.run("commit").await?;
        let (ours, others): (Vec<_>, Vec<_>) =
            rows.iter().map(|row| texts::<3>(row)).partition(|[_, _, is_ours]| *is_ours == "1");
        // A prepared transaction may have no connection.
        open.extend(
            others
                .iter()
                .map(|&[_, id, _]| if id == "0" { ANYONE } else { id })
                .chain(ours.is_empty().then_some(ANYONE))
                .map(str::to_owned),
        );
        Ok(open)
    }
}
