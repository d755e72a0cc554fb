//! Binary COPY into staging, over one connection.

use std::pin::Pin;
use std::sync::Arc;

use arrow_array::Array;
use arrow_array::cast::AsArray;
use async_trait::async_trait;
use bytes::Bytes;
use futures::SinkExt;
use tokio_postgres::CopyInSink;

use super::binary::{self, HEADER, TRAILER};
use super::link::Link;
use crate::batch::{Batch, ColumnReader, Rows};
use crate::column::Column;
use crate::destination::Writer;
use crate::error::{Error, Result};
use crate::value::Value;

pub struct CopyWriter {
    sink: Pin<Box<CopyInSink<Bytes>>>,
    link: Arc<Link>,
    columns: Vec<Column>,
    /// The size of the last batch, as a guess for the next.
    capacity: usize,
}

impl CopyWriter {
    pub async fn open(link: Arc<Link>, table: &str, columns: Vec<Column>) -> Result<Self> {
        link.hold();
        let sink =
            link.call(link.client().copy_in(&format!("copy {table} from stdin (format binary)"))).await?;
        let mut writer = Self { sink: Box::pin(sink), link, columns, capacity: 0 };
        writer.send(Bytes::from_static(HEADER)).await?;
        Ok(writer)
    }

    async fn send(&mut self, data: Bytes) -> Result<()> {
        self.link.call(self.sink.feed(data)).await
    }

    fn encode(&mut self, rows: &Rows) -> Result<Bytes> {
        self.refuse_nul(rows)?;
        let columns = rows.columns.iter().zip(&self.columns);
        let readers: Vec<_> =
            columns.map(|(array, column)| (ColumnReader::new(array, column.kind), column.kind)).collect();
        let mut out = Vec::with_capacity(self.capacity + self.capacity / 8);
        for row in 0..rows.places.len() {
            out.extend_from_slice(&(readers.len() as u16).to_be_bytes());
            for (reader, kind) in &readers {
                binary::encode(reader.get(row), *kind, &mut out);
            }
        }
        self.capacity = out.len();
        Ok(out.into())
    }

    fn refuse_nul(&self, rows: &Rows) -> Result<()> {
        for (array, column) in rows.columns.iter().zip(&self.columns) {
            let Some(texts) =
                array.as_string_opt::<i32>().filter(|texts| memchr::memchr(0, texts.value_data()).is_some())
            else {
                continue;
            };
            if let Some(row) = (0..texts.len()).find(|&row| texts.value(row).contains('\0')) {
                let message = format!(
                    "{} has a NUL character, which PostgreSQL's text cannot hold",
                    Value::Text(texts.value(row)).shown()
                );
                return Err(Error::bad_row(message).at(rows.places.value(row)).in_column(&column.name));
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Writer for CopyWriter {
    async fn write(&mut self, batch: Batch) -> Result<()> {
        let data = match batch {
            Batch::Arrow(rows) => self.encode(&rows)?,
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
