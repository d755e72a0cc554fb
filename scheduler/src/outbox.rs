//! Gets a message into the queue for each task that waits for a worker, and keeps it there.
//!
//! A task enters the outbox in the transaction that admits it, and is published after the commit.
//! Most are claimed within moments, and nothing more is written. One that is still there after a
//! beat is marked as queued if the queue has confirmed it, and is otherwise published again.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use tideload_common::backoff::Reconnect;
use tideload_common::queue::TaskRef;
use tokio::sync::Notify;

use crate::Shared;
use crate::turn::Republish;

#[derive(Default)]
pub struct Outbox {
    state: Mutex<State>,
    has_mail: Notify,
}

#[derive(Default)]
struct State {
    /// By pool, in order.
    unsent: BTreeMap<String, Vec<TaskRef>>,
    confirmed: HashMap<TaskRef, Instant>,
}

impl Outbox {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn send(&self, tasks: Vec<(String, TaskRef)>) {
        for (pool, task) in tasks {
            let mut state = self.state();
            state.confirmed.remove(&task);
            state.unsent.entry(pool).or_default().push(task);
            self.has_mail.notify_one();
        }
    }

    pub fn is_confirmed(&self, task: TaskRef) -> bool {
        self.state().confirmed.contains_key(&task)
    }
}

pub async fn publish(shared: &Shared) {
    let (outbox, mut reconnect, mut pruned) = (&shared.outbox, Reconnect::default(), Instant::now());
    loop {
        outbox.has_mail.notified().await;
        let unsent = std::mem::take(&mut outbox.state().unsent);
        for (pool, mut tasks) in unsent {
            // While the queue was away, a task may have come round more than once.
            tasks.sort_unstable();
            tasks.dedup();
            match shared.queue.publish(&pool, &tasks).await {
                Ok(()) => {
                    reconnect = Reconnect::default();
                    let now = Instant::now();
                    outbox.state().confirmed.extend(tasks.into_iter().map(|task| (task, now)));
                }
                Err(error) => reconnect.wait(error).await,
            }
        }
        let memory = 5 * shared.settings.beat();
        if pruned.elapsed() > memory {
            outbox.state().confirmed.retain(|_, confirmed| confirmed.elapsed() < memory);
            pruned = Instant::now();
        }
    }
}

/// Finds messages that the queue has lost, as the difference between its depth and the tasks that
/// wait for it. A queue that is merely long shows none. What a queue loses is what it had first.
pub async fn replace_lost(shared: &Shared) {
    loop {
        if let Err(problem) = look_for_lost(shared).await {
            tracing::debug!("cannot compare the queue with the store: {problem}");
        }
        tokio::time::sleep(shared.settings.lease / 2).await;
    }
}

async fn look_for_lost(shared: &Shared) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    const MOST_AT_ONCE: i64 = 5000;
    let pools = shared
        .store
        .connect()
        .await?
        .query("select pool, count(*) from tasks where pool is not null group by pool", [])
        .await?;
    for row in pools {
        let missing = row.int(1)? - shared.queue.depth(row.text(0)?).await? as i64;
        if missing > 0 {
            let sql = "select run, number from tasks where pool = $1 and since < now() - $3 order by since limit $2";
            let rows = shared
                .store
                .connect()
                .await?
                .query(
                    sql,
                    [
                        row.text(0)?.into(),
                        missing.min(MOST_AT_ONCE).into(),
                        (shared.settings.beat().as_micros() as i64).into(),
                    ],
                )
                .await?;
            let lost = rows
                .iter()
                .map(|row| Ok(TaskRef { run: row.int(0)?, number: row.int(1)? as u32 }))
                .collect::<crate::store::Result<Vec<_>>>()?;
            if !lost.is_empty() {
                shared.sequencer.call(Republish(lost)).await?;
            }
        }
    }
    Ok(())
}
