//! The queue between a scheduler and the one worker in its process, which serves every pool.

use async_channel::{Receiver, Sender};
use async_trait::async_trait;

use super::{Consumer, Queue, QueueError, TaskRef};

#[derive(Clone)]
pub struct MemoryQueue {
    sender: Sender<TaskRef>,
    receiver: Receiver<TaskRef>,
}

impl Default for MemoryQueue {
    fn default() -> Self {
        let (sender, receiver) = async_channel::unbounded();
        Self { sender, receiver }
    }
}

impl MemoryQueue {
    fn push(&self, tasks: &[TaskRef]) {
        for &task in tasks {
            // The channel is unbounded, and `self` keeps it open.
            let _ = self.sender.try_send(task);
        }
    }
}

#[async_trait]
impl Queue for MemoryQueue {
    async fn publish(&self, _pool: &str, tasks: &[TaskRef]) -> Result<(), QueueError> {
        self.push(tasks);
        Ok(())
    }

    async fn depth(&self, _pool: &str) -> Result<u64, QueueError> {
        Ok(self.receiver.len() as u64)
    }

    async fn consume(&self, _pool: &str, _prefetch: u16) -> Result<Box<dyn Consumer>, QueueError> {
        Ok(Box::new(MemoryConsumer { queue: self.clone(), held: Vec::new() }))
    }

    fn merges_pools(&self) -> bool {
        true
    }

    async fn check(&self) -> Result<(), QueueError> {
        Ok(())
    }
}

struct MemoryConsumer {
    queue: MemoryQueue,
    held: Vec<TaskRef>,
}

#[async_trait]
impl Consumer for MemoryConsumer {
    async fn next(&mut self, most: &(dyn Fn() -> usize + Sync)) -> Result<Vec<TaskRef>, QueueError> {
        let receiver = &self.queue.receiver;
        let first = receiver.recv().await.map_err(|error| QueueError(error.to_string()))?;
        let ready = std::iter::from_fn(|| receiver.try_recv().ok());
        let tasks: Vec<_> = std::iter::once(first).chain(ready).take(most()).collect();
        self.held.extend(&tasks);
        Ok(tasks)
    }

    async fn ack(&mut self) -> Result<(), QueueError> {
        self.held.clear();
        Ok(())
    }
}

impl Drop for MemoryConsumer {
    fn drop(&mut self) {
        self.queue.push(&self.held);
    }
}
