//! Moves a source's parts into staging, each in a task of its own. A lane holds one batch at a
//! time, so a slow destination slows the source and memory stays flat.

use futures::StreamExt;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::batch::{Batch, ColumnReader, Rows};
use crate::column::Column;
use crate::destination::Writer;
use crate::error::{Error, Result};
use crate::incremental::{Seen, Window};
use crate::plan::Plan;
use crate::source::Part;
use crate::value::describe_key;

#[derive(Clone)]
struct Lane {
    window: Option<Window>,
    stages_places: bool,
    /// The source's key columns, to name a bad row by.
    key: Vec<(usize, Column)>,
    stop: CancellationToken,
}

/// Gives the number of rows staged, and what the window saw.
pub async fn run(
    parts: Vec<Part>,
    writers: Vec<Box<dyn Writer>>,
    plan: &Plan,
    window: Option<Window>,
) -> Result<(u64, Seen)> {
    let key = plan.source_key.iter().map(|&column| (column, plan.columns[column].clone())).collect();
    let lane = Lane { window, stages_places: plan.stages_places(), key, stop: CancellationToken::new() };
    let mut lanes = JoinSet::new();
    let parts = parts.into_iter().chain(std::iter::repeat_with(|| futures::stream::empty().boxed()));
    for (writer, part) in writers.into_iter().zip(parts) {
        lanes.spawn(lane.clone().run(part, writer));
    }
    let (mut rows, mut seen, mut bad) = (0, Seen::default(), None::<Error>);
    while let Some(ended) = lanes.join_next().await {
        match ended? {
            Ok((lane_rows, lane_seen)) => {
                rows += lane_rows;
                seen.merge(lane_seen);
            }
            // The other lanes end with the batch that they hold, which may have an earlier bad row.
            Err(error) if error.place.is_some() => {
                lane.stop.cancel();
                bad = bad.into_iter().chain([error]).min_by_key(|error| error.place);
            }
            Err(error) => return Err(error),
        }
    }
    bad.map_or(Ok((rows, seen)), Err)
}

impl Lane {
    async fn run(self, mut part: Part, mut writer: Box<dyn Writer>) -> Result<(u64, Seen)> {
        let (mut sent, mut seen) = (0, Seen::default());
        while let Some(batch) = part.next().await.transpose()? {
            let (batch, read) = match batch {
                Batch::Arrow(read) => (
                    self.prepare(read.clone(), &mut seen).map_err(|error| self.name_row(error, &read))?,
                    Some(read),
                ),
                encoded => (encoded, None),
            };
            sent += batch.len() as u64;
            if let Err(error) = writer.write(batch).await {
                return Err(read.iter().fold(error, |error, read| self.name_row(error, read)));
            }
            if self.stop.is_cancelled() {
                return Ok((sent, seen));
            }
        }
        match writer.finish().await? {
            received if received == sent => Ok((sent, seen)),
            received => {
                Err(Error::internal(format!("{sent} rows were sent to staging, and {received} arrived")))
            }
        }
    }

    fn prepare(&self, mut rows: Rows, seen: &mut Seen) -> Result<Batch> {
        if let Some(window) = &self.window {
            rows = window.pass(rows, seen)?;
        }
        Ok(Batch::Arrow(if self.stages_places { rows.with_places() } else { rows }))
    }

    fn name_row(&self, error: Error, rows: &Rows) -> Error {
        let Some(row) = rows.places.values().iter().position(|&place| Some(place) == error.place) else {
            return error;
        };
        let values = self.key.iter().map(|(index, column)| {
            (column.name.as_str(), ColumnReader::new(&rows.columns[*index], column.kind).get(row))
        });
        error.with_key(describe_key(values))
    }
}
