//! Rows into staging over one connection: by binary COPY, or for `batch` by inserts.

use std::pin::Pin;
use std::sync::Arc;

use arrow_array::builder::BinaryBuilder;
use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, Int64Array, StringArray};
use async_trait::async_trait;
use bytes::{Bytes, BytesMut};
use futures::SinkExt;
use tideload_common::definition::Method;
use tokio_postgres::CopyInSink;
use tokio_postgres::types::{IsNull, ToSql, Type, to_sql_checked};
use uuid::Uuid;

use super::binary::{self, HEADER, TRAILER};
use super::dialect::is_uuid;
use super::link::Link;
use crate::batch::{BATCH_BYTES, Batch, ColumnReader, Rows};
use crate::column::{Column, Kind};
use crate::database::{Staging, quoted_list};
use crate::destination::Writer;
use crate::error::{Error, Result};
use crate::plan::Plan;
use crate::value::Value;

const MAX_PARAMS: usize = 32_767;

pub async fn open(link: Arc<Link>, staging: &Staging, plan: &Plan) -> Result<Box<dyn Writer>> {
    let (table, columns) = (&staging.sql, plan.staged());
    if plan.to.method() == Method::Batch {
        let rows_at_once = plan.to.batch_size().min(MAX_PARAMS / columns.len());
        return Ok(Box::new(InsertWriter { link, table: table.to_owned(), columns, rows_at_once, rows: 0 }));
    }
    link.hold();
    let (names, freeze) =
        (quoted_list(columns.iter().map(|column| &column.name)), plan.is_direct && staging.becomes_target);
    let copy =
        format!("copy {table} ({names}) from stdin (format binary{})", if freeze { ", freeze" } else { "" });
    let sink = link.call(link.client().copy_in(&copy)).await?;
    let mut writer = CopyWriter { sink: Box::pin(sink), link, columns, capacity: 0 };
    writer.send(Bytes::from_static(HEADER)).await?;
    Ok(Box::new(writer))
}

struct CopyWriter {
    sink: Pin<Box<CopyInSink<Bytes>>>,
    link: Arc<Link>,
    columns: Vec<Column>,
    /// The size of the last batch, as a guess for the next.
    capacity: usize,
}

impl CopyWriter {
    /// In pieces, since the connection copies each to a buffer that never shrinks.
    async fn send(&mut self, mut data: Bytes) -> Result<()> {
        while !data.is_empty() {
            self.link.call(self.sink.feed(data.split_to(data.len().min(4 * BATCH_BYTES)))).await?;
        }
        Ok(())
    }

    fn encode(&mut self, mut rows: Rows) -> Result<Bytes> {
        let readers = readers(&mut rows.columns, &rows.places, &self.columns)?;
        let mut out = Vec::with_capacity(self.capacity + self.capacity / 8);
        for row in 0..rows.places.len() {
            out.extend_from_slice(&(readers.len() as u16).to_be_bytes());
            for (reader, kind) in &readers {
                binary::encode(reader.get(row), *kind, &mut out);
            }
        }
        self.capacity = out.len().min(8 * BATCH_BYTES);
        Ok(out.into())
    }
}

/// Each column with the kind in which it is sent. Refuses text that the server would.
fn readers<'a>(
    arrays: &'a mut [ArrayRef],
    places: &Int64Array,
    columns: &[Column],
) -> Result<Vec<(ColumnReader<'a>, Kind)>> {
    let reader = |(array, column): (&'a mut ArrayRef, &Column)| {
        let mut kind = column.kind;
        if let Some(texts) = array.as_string_opt::<i32>() {
            let refusal = |row, what| {
                let message = format!("{} {what}", Value::Text(texts.value(row)).shown());
                Error::bad_row(message).at(places.value(row)).in_column(&column.name)
            };
            if is_uuid(column) {
                (*array, kind) = (uuids(texts).map_err(|row| refusal(row, "is not a UUID"))?, Kind::Bytes);
            } else if memchr::memchr(0, texts.value_data()).is_some()
                && let Some(row) = (0..texts.len()).find(|&row| texts.value(row).contains('\0'))
            {
                return Err(refusal(row, "has a NUL character, which PostgreSQL's text cannot hold"));
            }
        }
        Ok((ColumnReader::new(array, kind), kind))
    };
    arrays.iter_mut().zip(columns).map(reader).collect()
}

/// Their bytes, or the row that has none. The server takes a hyphen after any four digits.
fn uuids(texts: &StringArray) -> Result<ArrayRef, usize> {
    let mut bytes = BinaryBuilder::with_capacity(texts.len(), 16 * texts.len());
    for (row, text) in texts.iter().enumerate() {
        let parse = |text: &str| {
            Uuid::try_parse(text)
                .or_else(|_| Uuid::try_parse(&text.replace(['-', '{', '}'], "")))
                .map_err(|_| row)
        };
        bytes.append_option(text.map(parse).transpose()?);
    }
    Ok(Arc::new(bytes.finish()))
}

#[async_trait]
impl Writer for CopyWriter {
    async fn write(&mut self, batch: Batch) -> Result<()> {
        let data = match batch {
            Batch::Arrow(rows) => self.encode(rows)?,
            Batch::Postgres { data, .. } => data,
        };
        self.send(data).await
    }

    async fn finish(mut self: Box<Self>) -> Result<u64> {
        self.send(Bytes::from_static(TRAILER)).await?;
        let rows = self.link.call(self.sink.as_mut().finish()).await?;
        self.link.release();
        Ok(rows)
    }
}

struct InsertWriter {
    link: Arc<Link>,
    table: String,
    columns: Vec<Column>,
    rows_at_once: usize,
    rows: u64,
}

#[async_trait]
impl Writer for InsertWriter {
    async fn write(&mut self, batch: Batch) -> Result<()> {
        let (mut rows, width) = (batch.into_rows()?, self.columns.len());
        let readers = readers(&mut rows.columns, &rows.places, &self.columns)?;
        let params: Vec<Param> = (0..rows.places.len())
            .flat_map(|row| readers.iter().map(move |(reader, kind)| Param(reader.get(row), *kind)))
            .collect();
        let insert = async |params: &[Param<'_>]| {
            let row = |row: usize| {
                format!(
                    "({})",
                    (1..=width)
                        .map(|column| format!("${}", row * width + column))
                        .collect::<Vec<_>>()
                        .join(", ")
                )
            };
            let sql = format!(
                "insert into {} values {}",
                self.table,
                (0..params.len() / width).map(row).collect::<Vec<_>>().join(", ")
            );
            let typed: Vec<(&(dyn ToSql + Sync), Type)> =
                params.iter().map(|param| (param as _, Type::UNKNOWN)).collect();
            self.link.call(self.link.client().execute_typed(&sql, &typed)).await
        };
        // All of a batch's statements are on their way before the first is answered.
        let inserts: Vec<_> = params.chunks(self.rows_at_once * width).map(insert).collect();
        let inserted: u64 = futures::future::try_join_all(inserts).await?.into_iter().sum();
        self.rows += inserted;
        Ok(())
    }

    async fn finish(self: Box<Self>) -> Result<u64> {
        Ok(self.rows)
    }
}

/// A value in the binary form of its staged column's type.
#[derive(Debug)]
struct Param<'a>(Value<'a>, Kind);

impl ToSql for Param<'_> {
    fn to_sql(
        &self,
        _: &Type,
        out: &mut BytesMut,
    ) -> Result<IsNull, Box<dyn std::error::Error + Sync + Send>> {
        let mut field = Vec::new();
        binary::encode(self.0, self.1, &mut field);
        out.extend_from_slice(&field[4..]);
        Ok(if self.0 == Value::Null { IsNull::Yes } else { IsNull::No })
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}
