//! One binary COPY out, as batches. The server sends each row as a message of its own.

use std::pin::Pin;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use futures::{StreamExt, TryStreamExt, stream};
use tokio_postgres::CopyOutStream;

use super::binary::{self, HEADER, TRAILER};
use super::error::translate;
use super::link::Link;
use crate::attempt::Attempt;
use crate::batch::{BATCH_BYTES, Batch, BatchBuilder, Encoding, check_row_size, place};
use crate::column::Kind;
use crate::error::{Error, Result};
use crate::large_rows::LARGE_ROW_BYTES;
use crate::source::{Part, Read};
use crate::value::{Value, describe_key};

pub struct Scan {
    /// In a transaction, which the scan ends.
    pub link: Arc<Link>,
    pub attempt: Arc<Attempt>,
    pub read: Read,
    /// The kinds in which the columns arrive.
    pub kinds: Vec<Kind>,
    /// The source's key, as indexes into the columns read.
    pub key: Vec<usize>,
    pub part: usize,
}

struct Copying {
    scan: Scan,
    messages: Pin<Box<CopyOutStream>>,
    rows: u64,
    has_ended: bool,
    /// A large row has come, so the connection reads only while a row is awaited.
    is_braked: bool,
}

impl Drop for Copying {
    fn drop(&mut self) {
        self.scan.link.brake(false);
    }
}

impl Scan {
    pub fn start(self, copy: String) -> Part {
        let started = async move {
            let messages = Box::pin(self.link.call(self.link.client().copy_out(&copy)).await?);
            let copying = Copying { scan: self, messages, rows: 0, has_ended: false, is_braked: false };
            Ok::<_, Error>(stream::try_unfold(copying, async |mut copying| {
                Ok(copying.next_batch().await?.map(|batch| (batch, copying)))
            }))
        };
        stream::once(started).try_flatten().boxed()
    }

    fn key_of(&self, row: &[u8]) -> Option<String> {
        let mut scratch = vec![String::new(); self.key.len()];
        let values = self.key.iter().zip(&mut scratch).map(|(&column, scratch)| {
            let value =
                binary::decode(binary::fields(row).nth(column).flatten(), self.kinds[column], scratch);
            (self.read.columns[column].name.as_str(), value.unwrap_or(Value::Null))
        });
        describe_key(values)
    }
}

impl Copying {
    async fn next_batch(&mut self) -> Result<Option<Batch>> {
        if self.has_ended {
            self.scan.link.script("commit").await?;
            self.scan.link.release();
            return Ok(None);
        }
        let batch = match self.scan.read.encoding {
            Encoding::Postgres => self.pass_through().await?,
            Encoding::Arrow => self.decode().await?,
        };
        self.scan.attempt.advance(batch.len(), batch.len());
        Ok(Some(batch))
    }

    async fn pass_through(&mut self) -> Result<Batch> {
        let (mut data, before) = (Vec::with_capacity(BATCH_BYTES + BATCH_BYTES / 8), self.rows);
        let fields = (self.scan.kinds.len() as u16 + 1).to_be_bytes();
        while data.len() < BATCH_BYTES
            && let Some(row) = self.next_row().await?
        {
            if let Some(first) = self.scan.read.places {
                data.extend_from_slice(&fields);
                data.extend_from_slice(&row[2..]);
                binary::encode(
                    Value::Integer(first + place(self.scan.part, self.rows)),
                    Kind::INTEGER,
                    &mut data,
                );
            } else {
                data.extend_from_slice(&row);
            }
        }
        Ok(Batch::Postgres { data: data.into(), rows: (self.rows - before) as usize })
    }

    async fn decode(&mut self) -> Result<Batch> {
        let columns = self.scan.read.columns.clone();
        let (mut batch, mut bytes, mut scratch) = (BatchBuilder::new(&columns), 0, String::new());
        while bytes < BATCH_BYTES
            && let Some(row) = self.next_row().await?
        {
            bytes += row.len();
            batch.start_row(place(self.scan.part, self.rows));
            for (column, (field, kind)) in binary::fields(&row).zip(&self.scan.kinds).enumerate() {
                batch
                    .append(column, binary::decode(field, *kind, &mut scratch))
                    .map_err(|error| error.with_key(self.scan.key_of(&row)))?;
            }
        }
        Ok(Batch::Arrow(batch.finish()))
    }

    async fn next_row(&mut self) -> Result<Option<Bytes>> {
        let server = || self.scan.link.server.name();
        if self.is_braked {
            self.scan.link.brake(false);
        }
        let message = self.messages.try_next().await.map_err(|error| translate(&error, server()))?;
        let mut row =
            message.ok_or_else(|| Error::unavailable(format!("{} ended a COPY early", server())))?;
        if self.rows == 0 && row.starts_with(HEADER) {
            row.advance(HEADER.len());
        }
        if row.starts_with(TRAILER) {
            self.has_ended = true;
            return Ok(None);
        }
        self.rows += 1;
        check_row_size(row.len()).map_err(|error| error.at(place(self.scan.part, self.rows)))?;
        if row.len() > LARGE_ROW_BYTES {
            self.scan.link.brake(true);
            // Its buffer has grown, so it is not to be kept.
            if !std::mem::replace(&mut self.is_braked, true) {
                self.scan.link.hold();
            }
            self.scan.attempt.large_rows.await_turn().await;
        }
        Ok(Some(row))
    }
}
