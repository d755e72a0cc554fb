//! Follows a run. This scheduler's own changes arrive at once; another's within half a second.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};
use tideload_proto::{self as proto, LogLine, UnseenLines};
use tokio::sync::watch;
use tonic::Status;

use super::{log, no_run, view};
use crate::Shared;
use crate::run::{Run, RunId};

const POLL: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Watchers(Mutex<HashMap<RunId, watch::Sender<()>>>);

impl Watchers {
    fn runs(&self) -> MutexGuard<'_, HashMap<RunId, watch::Sender<()>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn subscribe(&self, id: RunId) -> watch::Receiver<()> {
        let mut runs = self.runs();
        if runs.len() == runs.capacity() {
            runs.retain(|_, watchers| !watchers.is_closed());
        }
        runs.entry(id).or_default().subscribe()
    }

    pub fn wake(&self, changed: &[RunId]) {
        let runs = self.runs();
        changed.iter().filter_map(|id| runs.get(id)).for_each(|watchers| watchers.send_replace(()));
    }
}

pub async fn read(shared: &Shared, id: RunId) -> Result<Run, Status> {
    shared.store.connect().await?.runs(vec![id]).await?.remove(&id).ok_or_else(|| no_run(id))
}

/// The run now, and again whenever it may have changed, until it has ended.
async fn states(shared: Arc<Shared>, id: RunId) -> Result<impl Stream<Item = Result<Run, Status>>, Status> {
    let changes = shared.watchers.subscribe(id);
    let first = read(&shared, id).await?;
    let later =
        stream::try_unfold((shared, changes, first.state), move |(shared, mut changes, state)| async move {
            if state.has_ended() {
                return Ok(None);
            }
            let _ = tokio::time::timeout(POLL, changes.changed()).await;
            if shared.stopping.is_cancelled() {
                return Err(Status::unavailable("the scheduler is stopping"));
            }
            let run = read(&shared, id).await?;
            let state = run.state;
            Ok(Some((run, (shared, changes, state))))
        });
    Ok(stream::iter([Ok(first)]).chain(later))
}

pub async fn views(
    shared: Arc<Shared>,
    id: RunId,
) -> Result<BoxStream<'static, Result<proto::Run, Status>>, Status> {
    let views = states(shared.clone(), id).await?.and_then(move |run| {
        let shared = shared.clone();
        async move { view::explained(&shared, &run).await }
    });
    let mut last = None;
    Ok(views
        .try_filter(move |view| std::future::ready(last.replace(view.clone()).as_ref() != Some(view)))
        .boxed())
}

pub async fn logs(
    shared: Arc<Shared>,
    id: RunId,
) -> Result<BoxStream<'static, Result<LogLine, Status>>, Status> {
    let mut sent = UnseenLines::default();
    let new_lines = move |run: Run| {
        sent.start_over();
        stream::iter(
            log::lines(&run).into_iter().filter(|line| sent.is_new(line)).map(Ok).collect::<Vec<_>>(),
        )
    };
    Ok(states(shared, id).await?.map_ok(new_lines).try_flatten().boxed())
}
