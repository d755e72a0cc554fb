//! Sleeps until the next thing is due, and then asks for a tick. It is woken by this scheduler's
//! own turns, and looks once a beat for what other schedulers have left.

use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use tideload_common::backoff::Reconnect;
use tokio::sync::Notify;
use tonic::Status;

use crate::Shared;
use crate::time::Time;
use crate::turn::Tick;

#[derive(Default)]
pub struct Clock {
    wakes_at: AtomicI64,
    alarm: Notify,
}

impl Clock {
    /// Makes sure that the clock looks again by `due`.
    pub fn expect(&self, due: Option<Time>) {
        if due.is_some_and(|due| due.0 < self.wakes_at.fetch_min(due.0, SeqCst)) {
            self.alarm.notify_one();
        }
    }
}

pub async fn run(shared: &Shared) {
    let (lease, beat) = (shared.settings.lease, shared.settings.beat());
    let (mut last_look, mut awake_since) = (Instant::now(), Instant::now());
    let mut reconnect = Reconnect::default();
    loop {
        let look = async {
            shared.clock.wakes_at.store(i64::MAX, SeqCst);
            let (now, due) = next_due(shared).await?;
            // We were frozen or cut off, and the workers may have had nobody else.
            if std::mem::replace(&mut last_look, Instant::now()).elapsed() > beat + lease / 3 {
                awake_since = Instant::now();
            }
            let wake = due.unwrap_or(now + beat).min(now + beat);
            shared.clock.wakes_at.fetch_min(wake.0, SeqCst);
            if wake <= now {
                shared.sequencer.call(Tick { grace: lease.saturating_sub(awake_since.elapsed()) }).await?;
            }
            Ok::<Duration, Status>(now.until(wake))
        };
        match look.await {
            Ok(Duration::ZERO) => {}
            Ok(pause) => {
                reconnect = Reconnect::default();
                let _ = tokio::time::timeout(pause, shared.clock.alarm.notified()).await;
            }
            Err(status) => reconnect.wait(status.message()).await,
        }
    }
}

async fn next_due(shared: &Shared) -> Result<(Time, Option<Time>), Status> {
    let first = |table| format!("(select min(due_at) from {table} where due_at is not null)");
    let sql = format!("select now(), {}, {}, {}", first("runs"), first("tasks"), first("jobs"));
    let row = &shared.store.connect().await?.query(&sql, []).await?[0];
    let due =
        [row.optional(1)?, row.optional(2)?, row.optional(3)?.filter(|_| !shared.settings.is_transient)];
    Ok((Time(row.int(0)?), due.into_iter().flatten().min().map(Time)))
}
