//! Moves a source's parts into staging, each in a task of its own. A lane reads one batch while it
//! writes another, so a slow destination slows the source and memory stays flat.

use std::sync::Arc;

use arrow_array::new_null_array;
use arrow_array::types::Int64Type;
use futures::future::try_join;
use futures::{FutureExt, StreamExt};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::batch::{Batch, ColumnReader, Rows};
use crate::checks::Checks;
use crate::column::Column;
use crate::destination::Writer;
use crate::error::{Error, ErrorKind, Result};
use crate::incremental::{Seen, Window};
use crate::large_rows::LargeRows;
use crate::outcome::Counts;
use crate::plan::Plan;
use crate::rejects::{Findings, hash_of};
use crate::source::{Part, gathered};
use crate::value::describe_key;

#[derive(Clone)]
pub struct Lane {
    window: Option<Window>,
    checks: Checks,
    /// Where bad rows are rejected.
    findings: Option<Arc<Findings>>,
    /// What is added to the places that are staged, if they are.
    places: Option<i64>,
    columns: Vec<Column>,
    /// To name a bad row by.
    source_key: Vec<usize>,
    key: Vec<usize>,
    newer_by: Option<usize>,
    large_rows: Arc<LargeRows>,
    stop: CancellationToken,
}

impl Lane {
    pub fn new(
        plan: &Plan,
        window: Option<Window>,
        checks: Checks,
        findings: Option<Arc<Findings>>,
        large_rows: Arc<LargeRows>,
    ) -> Self {
        let Plan { columns, source_key, key, .. } = plan.clone();
        Self {
            window,
            checks,
            findings,
            places: plan.places(),
            columns,
            source_key,
            key,
            newer_by: plan.newer_by(),
            large_rows,
            stop: CancellationToken::new(),
        }
    }

    /// Gives the rows read and filtered, and what the window saw.
    pub async fn run_all(self, parts: Vec<Part>, writers: Vec<Box<dyn Writer>>) -> Result<(Counts, Seen)> {
        let mut lanes = JoinSet::new();
        let parts = parts.into_iter().chain(std::iter::repeat_with(|| futures::stream::empty().boxed()));
        for (writer, part) in writers.into_iter().zip(parts) {
            lanes.spawn(self.clone().run(part, writer));
        }
        let (mut counts, mut seen, mut bad) = (Counts::default(), Seen::default(), None::<Error>);
        while let Some(ended) = lanes.join_next().await {
            match ended? {
                Ok((own, lane_seen)) => {
                    (counts.read, counts.filtered) = (counts.read + own.read, counts.filtered + own.filtered);
                    seen.merge(lane_seen);
                }
                // The other lanes end with the batches that they hold, which may have an earlier bad row.
                Err(error) if error.place.is_some() => {
                    self.stop.cancel();
                    bad = bad.into_iter().chain([error]).min_by_key(|error| error.place);
                }
                Err(error) => return Err(error),
            }
        }
        bad.map_or(Ok((counts, seen)), Err)
    }

    async fn run(self, part: Part, mut writer: Box<dyn Writer>) -> Result<(Counts, Seen)> {
        let (mut counts, mut seen) = (Counts::default(), Seen::default());
        let (mut part, mut ahead) = (gathered(part, writer.wanted_rows()), None);
        while ahead.is_some() || !self.stop.is_cancelled() {
            let alone = self.large_rows.alone().await;
            let next = if let Some(next) = ahead.take() { next } else { part.next().await };
            let Some(batch) = next.transpose()? else {
                drop(alone);
                let (sent, received) = (counts.kept(), writer.finish().await?);
                if received != sent {
                    return Err(Error::internal(format!(
                        "{sent} rows were sent to staging, and {received} arrived"
                    )));
                }
                break;
            };
            let passing = self.pass(batch, &mut *writer, &mut counts, &mut seen);
            if self.large_rows.are_met() || self.stop.is_cancelled() {
                passing.await?;
            } else {
                ahead = Some(try_join(part.next().map(Ok), passing).await?.0);
            }
        }
        Ok((counts, seen))
    }

    async fn pass(
        &self,
        batch: Batch,
        writer: &mut dyn Writer,
        counts: &mut Counts,
        seen: &mut Seen,
    ) -> Result<()> {
        let Batch::Arrow(read) = batch else {
            counts.read += batch.len() as u64;
            return writer.write(batch).await;
        };
        let named = |error| self.name_row(error, &read);
        let rows = self.prepare(read.clone(), seen).map_err(named)?;
        counts.read += rows.places.len() as u64 + rows.filtered;
        counts.filtered += rows.filtered;
        self.write(writer, rows).await.map_err(named)
    }

    fn prepare(&self, mut rows: Rows, seen: &mut Seen) -> Result<Rows> {
        if let Some(window) = &self.window {
            rows = window.pass(rows, seen)?;
        }
        match &self.findings {
            None => rows = rows.sound()?,
            Some(findings) => {
                let mut places = rows.places.values().to_vec();
                for bad in std::mem::take(&mut rows.bad) {
                    findings.note(places[bad.row], &bad.error)?;
                    places[bad.row] = -places[bad.row].abs();
                }
                rows.places = places.into();
                self.meet_keys(findings, &rows);
            }
        }
        self.checks.pass(&rows).map(|()| rows)
    }

    fn meet_keys(&self, findings: &Findings, rows: &Rows) {
        let key: Vec<_> = self
            .key
            .iter()
            .map(|&index| ColumnReader::new(&rows.columns[index], self.columns[index].kind))
            .collect();
        let latest =
            self.newer_by.map(|index| ColumnReader::new(&rows.columns[index], self.columns[index].kind));
        for row in
            (0..rows.places.len()).filter(|&row| !findings.open_keys.is_empty() && rows.places.value(row) > 0)
        {
            let texts: Vec<_> = key.iter().map(|reader| reader.get(row).to_text()).collect();
            findings.meet(
                &hash_of(texts.iter().map(Option::as_deref)),
                latest.as_ref().map(|latest| latest.get(row)),
            );
        }
    }

    /// A row that the writer refuses is sent again as a bad one, without the value, or else without any.
    async fn write(&self, writer: &mut dyn Writer, rows: Rows) -> Result<()> {
        let mut pending = vec![rows];
        while let Some(rows) = pending.pop() {
            let mut staged = rows.clone();
            staged.columns.extend(
                self.places
                    .map(|first| Arc::new(rows.places.unary::<_, Int64Type>(|place| place + first)) as _),
            );
            let Err(error) = writer.write(Batch::Arrow(staged)).await else { continue };
            let row = rows
                .places
                .values()
                .iter()
                .position(|&place| Some(place) == error.place && error.kind == ErrorKind::BadRow);
            let Some((findings, row)) = self.findings.as_ref().zip(row) else { return Err(error) };
            let (mut bad, is_named) =
                (rows.slice(row, 1), |column: &Column| error.column.as_ref() == Some(&column.name));
            let has_name = self.columns.iter().any(is_named);
            let emptied: Vec<usize> = (0..self.columns.len())
                .filter(|&index| {
                    (!has_name || is_named(&self.columns[index])) && bad.columns[index].is_valid(0)
                })
                .collect();
            if emptied.is_empty() {
                return Err(error);
            }
            findings.note(rows.places.value(row), &error)?;
            emptied
                .into_iter()
                .for_each(|index| bad.columns[index] = new_null_array(bad.columns[index].data_type(), 1));
            bad.places = vec![-rows.places.value(row).abs()].into();
            pending.extend(
                [rows.slice(row + 1, rows.places.len() - row - 1), bad, rows.slice(0, row)]
                    .into_iter()
                    .filter(|rows| !rows.places.is_empty()),
            );
        }
        Ok(())
    }

    fn name_row(&self, mut error: Error, rows: &Rows) -> Error {
        error.place = error.place.map(i64::abs);
        let Some(row) = rows.places.values().iter().position(|&place| Some(place) == error.place) else {
            return error;
        };
        let value = |&index: &usize| {
            (
                self.columns[index].name.as_str(),
                ColumnReader::new(&rows.columns[index], self.columns[index].kind).get(row),
            )
        };
        error.with_key(describe_key(self.source_key.iter().map(value)))
    }
}
