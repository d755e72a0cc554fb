//! Keeps the store small: removes old runs with their logs, and workers that are long gone.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::Notify;
use tonic::Status;

use crate::Shared;
use crate::run::RunId;
use crate::sequencer::{Command, Fault};
use crate::store::Result;
use crate::time::Time;
use crate::turn::Turn;

const SEATS_BETWEEN_TIDYING: usize = 5000;
const RUNS_AT_ONCE: usize = 1000;
const TRAIL_KEPT: Duration = Duration::from_secs(400 * 86_400);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Chores {
    seats_left: AtomicUsize,
    is_untidy: Notify,
}

impl Chores {
    pub fn count_seats(&self, left: usize) {
        if self.seats_left.fetch_add(left, Relaxed) + left >= SEATS_BETWEEN_TIDYING {
            self.seats_left.store(0, Relaxed);
            self.is_untidy.notify_one();
        }
    }
}

pub async fn tidy(shared: &Shared) {
    loop {
        shared.chores.is_untidy.notified().await;
        if let Err(error) = async { shared.store.connect().await?.tidy_seats().await }.await {
            tracing::debug!("cannot vacuum: {error}");
        }
    }
}

pub async fn expire(shared: &Shared) {
    loop {
        tokio::time::sleep((shared.settings.retention / 4).min(LONGEST_PAUSE)).await;
        if let Err(status) = remove_old(shared).await {
            tracing::warn!("cannot remove old runs: {}", status.message());
        }
    }
}

async fn remove_old(shared: &Shared) -> Result<(), Status> {
    let kept = shared.settings.retention.as_micros() as i64;
    shared.store.connect().await?.query("delete from workers where seen_at < now() - 3600000000", []).await?;
    shared.store.connect().await?.query("delete from sessions where expires_at < now()", []).await?;
    let oldest = Time::from(chrono::Utc::now()) - shared.settings.retention.max(TRAIL_KEPT);
    shared
        .store
        .connect()
        .await?
        .query("delete from audit where name < $1", [format!("{:020}", oldest.0.max(0)).into()])
        .await?;
    let mut after = 0;
    loop {
        // Runs are in the order of their creation, so this stops at the first page that is too young.
        let sql =
            format!("select id, idle_since, now() from runs where id > $1 order by id limit {RUNS_AT_ONCE}");
        let page = shared.store.connect().await?.query(&sql, [after.into()]).await?;
        let (mut old, mut young) = (Vec::new(), 0);
        for row in &page {
            after = row.int(0)?;
            match row.optional(1)? {
                Some(finished) if finished < row.int(2)? - kept => old.push(after),
                finished => young += usize::from(finished.is_some()),
            }
        }
        if !old.is_empty() {
            shared.sequencer.call(Remove(old)).await?;
        }
        if page.len() < RUNS_AT_ONCE || young == RUNS_AT_ONCE {
            return Ok(());
        }
    }
}

struct Remove(Vec<RunId>);

#[async_trait]
impl Command for Remove {
    type Reply = ();

    const IS_SOLITARY: bool = true;

    async fn apply(self, turn: &mut Turn<'_>) -> Result<(), Fault> {
        // A run may have been retried meanwhile. The last one stays, since the next id follows from it.
        let sql = "delete from runs where id in list($1) and idle_since is not null and id < (select max(id) from runs) returning id";
        let removed = turn
            .db()
            .query(sql, [self.0.into()])
            .await?
            .iter()
            .map(|row| row.int(0))
            .collect::<Result<Vec<_>>>()?;
        turn.db().query("delete from inputs where run in list($1)", [removed.clone().into()]).await?;
        turn.db().query("delete from tasks where run in list($1)", [removed.into()]).await?;
        Ok(())
    }
}
