//! The queue from schedulers to workers, one per pool. A message only points at a task, and the
//! store decides who may run it, so a message may be repeated or lost without harm.

mod memory;
mod rabbit;

use std::fmt;
use std::str::FromStr;

use async_trait::async_trait;
pub use memory::MemoryQueue;
pub use rabbit::RabbitQueue;

/// A task, by its run and its number within the run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TaskRef {
    pub run: i64,
    pub number: u32,
}

impl fmt::Display for TaskRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.run, self.number)
    }
}

impl FromStr for TaskRef {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (run, number) = text.split_once('/').ok_or(())?;
        Ok(Self { run: run.parse().map_err(drop)?, number: number.parse().map_err(drop)? })
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct QueueError(pub String);

#[async_trait]
pub trait Queue: Send + Sync {
    /// Returns once the queue has taken charge of every message.
    async fn publish(&self, pool: &str, tasks: &[TaskRef]) -> Result<(), QueueError>;

    /// How many messages wait, not counting those that a consumer holds.
    async fn depth(&self, pool: &str) -> Result<u64, QueueError>;

    /// A consumer that holds at most `prefetch` messages at a time.
    async fn consume(&self, pool: &str, prefetch: u16) -> Result<Box<dyn Consumer>, QueueError>;

    /// Whether any worker takes any pool's tasks.
    fn merges_pools(&self) -> bool {
        false
    }

    /// Whether the queue can be reached.
    async fn check(&self) -> Result<(), QueueError>;
}

/// Dropping a consumer hands back the messages that it has not acknowledged.
#[async_trait]
pub trait Consumer: Send {
    /// Waits for a message, and gives it with those that are ready behind it, up to `most()`.
    /// Safe to cancel.
    async fn next(&mut self, most: &(dyn Fn() -> usize + Sync)) -> Result<Vec<TaskRef>, QueueError>;

    /// Acknowledges every message that `next` has given.
    async fn ack(&mut self) -> Result<(), QueueError>;
}
