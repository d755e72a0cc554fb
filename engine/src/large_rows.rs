//! Keeps a worker's memory bounded whatever its slots hold. A lane has a small batch or two, so only a
//! large row counts. The tasks that meet one take turns, and such a task moves one batch at a time.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tokio::sync::{Mutex, MutexGuard, Semaphore, SemaphorePermit};

pub const LARGE_ROW_BYTES: usize = 4 << 20;

static TURN: Semaphore = Semaphore::const_new(1);

/// One attempt's.
#[derive(Debug, Default)]
pub struct LargeRows {
    are_met: AtomicBool,
    /// It is kept to the end of the reading, since buffers that have grown do not shrink.
    turn: Mutex<Option<SemaphorePermit<'static>>>,
    lane: Mutex<()>,
}

impl LargeRows {
    pub fn are_met(&self) -> bool {
        self.are_met.load(Relaxed)
    }

    /// Waits for the task's turn, before a large row is read further or copied.
    pub async fn await_turn(&self) {
        self.are_met.store(true, Relaxed);
        let mut turn = self.turn.lock().await;
        if turn.is_none() {
            *turn = TURN.acquire().await.ok();
        }
    }

    /// The same on a thread that may block, if a row of `bytes` is large.
    #[inline]
    pub fn admit(&self, bytes: usize) {
        if bytes > LARGE_ROW_BYTES {
            futures::executor::block_on(self.await_turn());
        }
    }

    /// While a lane holds this, the task's others take no batch.
    pub async fn alone(&self) -> Option<MutexGuard<'_, ()>> {
        if self.are_met() { Some(self.lane.lock().await) } else { None }
    }

    /// Must come before the commit, which may wait for a task that waits for the turn.
    pub fn end_turn(&self) {
        self.turn.try_lock().map(|mut turn| turn.take()).ok();
    }
}
