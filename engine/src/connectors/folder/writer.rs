//! Encodes each batch on a thread of its own while the source reads the next.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use super::ledger::Sieve;
use crate::batch::{Batch, Rows};
use crate::connectors::shelf::failed;
use crate::destination::Writer;
use crate::error::{Error, Result};

/// A file's format. Of a batch it takes the leading columns, as many as it was made for.
pub trait Encoder: Send {
    /// The outer error is the disk's, and the inner a row's.
    fn encode(&mut self, rows: &Rows) -> io::Result<Result<()>>;

    fn finish(self: Box<Self>) -> io::Result<File>;
}

/// What the commit needs to know of the writing.
#[derive(Clone, Default)]
pub struct Written(Arc<Mutex<Tally>>);

#[derive(Default)]
pub struct Tally {
    pub rows: u64,
    pub sieve: Option<Sieve>,
}

impl Written {
    pub fn lock(&self) -> MutexGuard<'_, Tally> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One of the ways into a file. The last to finish ends the file, and answers for it.
pub struct FileWriter {
    batches: mpsc::Sender<Rows>,
    thread: Arc<Shared<BoxFuture<'static, Result<()>>>>,
    sent: u64,
}

impl FileWriter {
    pub fn open(
        encoder: Box<dyn Encoder>,
        written: Written,
        name: &str,
        ways: usize,
    ) -> Vec<Box<dyn Writer>> {
        let ((batches, receiver), name) = (mpsc::channel(2), PathBuf::from(name));
        let thread = spawn_blocking(move || encode_all(receiver, encoder, &written, &name));
        let thread = Arc::new(async { thread.await? }.boxed().shared());
        (0..ways)
            .map(|_| Box::new(Self { batches: batches.clone(), thread: thread.clone(), sent: 0 }) as _)
            .collect()
    }
}

fn encode_all(
    mut batches: mpsc::Receiver<Rows>,
    mut encoder: Box<dyn Encoder>,
    written: &Written,
    name: &Path,
) -> Result<()> {
    let mut tally = written.lock();
    while let Some(mut rows) = batches.blocking_recv() {
        if let Some(sieve) = &mut tally.sieve {
            let is_new = sieve.pass(&rows).map_err(failed(name))?;
            rows = rows.filter(&is_new)?;
        }
        encoder.encode(&rows).map_err(failed(name))??;
        tally.rows += rows.places.len() as u64;
    }
    encoder.finish().and_then(|file| file.sync_all()).map_err(failed(name))
}

#[async_trait]
impl Writer for FileWriter {
    async fn write(&mut self, batch: Batch) -> Result<()> {
        self.sent += batch.len() as u64;
        match self.batches.send(batch.into_rows()?).await {
            Ok(()) => Ok(()),
            Err(_) => (*self.thread).clone().await.and(Err(Error::internal("a file's encoder ended early"))),
        }
    }

    async fn finish(self: Box<Self>) -> Result<u64> {
        drop(self.batches);
        if let Some(thread) = Arc::into_inner(self.thread) {
            thread.await?;
        }
        Ok(self.sent)
    }
}
