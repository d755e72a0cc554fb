//! Claims the tasks that messages point at, as far as there are free slots, and only then
//! acknowledges the messages. The broker is never left waiting for a task to end.

use std::sync::Arc;
use std::time::Duration;

use tideload_common::backoff::Reconnect;
use tideload_common::queue::{Consumer, Queue, QueueError, TaskRef};
use tideload_proto::{self as proto, ClaimRequest};
use tonic::Status;

use crate::{Worker, execute, persist};

/// How long a worker that cannot take a task keeps the messages that it has been sent. After that
/// they go back, for a worker that can.
const FULL_FOR: Duration = Duration::from_millis(100);
const UNANSWERED_FOR: Duration = Duration::from_secs(5);

type Subscription = Option<Box<dyn Consumer>>;

/// Returns when the worker starts to drain.
pub async fn run(worker: &Arc<Worker>, queue: &dyn Queue) -> Result<(), Status> {
    let (mut consumer, mut reconnect) = (None, Reconnect::default());
    for sequence in 1.. {
        let Some(received) =
            worker.shutdown.drain.run_until_cancelled(receive(worker, queue, &mut consumer)).await
        else {
            break;
        };
        let acknowledged = match received {
            Ok(tasks) => {
                let tasks =
                    tasks.iter().map(|task| proto::TaskRef { run: task.run, number: task.number }).collect();
                let request = &ClaimRequest { worker: worker.id.clone(), sequence, tasks };
                let claim = persist(|| {
                    worker.client.dispatch(|mut client| async move { client.claim(request.clone()).await })
                });
                for assignment in holding(&mut consumer, UNANSWERED_FOR, claim).await?.assignments {
                    execute::start(worker, assignment);
                }
                fail::fail_point!("claimed");
                match &mut consumer {
                    Some(consumer) => consumer.ack().await,
                    None => Ok(()),
                }
            }
            Err(error) => Err(error),
        };
        match acknowledged {
            Ok(()) => reconnect = Reconnect::default(),
            Err(error) => {
                consumer = None;
                reconnect.wait(error).await;
            }
        }
    }
    Ok(())
}

/// Waits for a free slot, and then for up to as many messages as there are free slots.
async fn receive(
    worker: &Worker,
    queue: &dyn Queue,
    consumer: &mut Subscription,
) -> Result<Vec<TaskRef>, QueueError> {
    // Only this loop takes slots, so one that is free now stays free.
    drop(holding(consumer, FULL_FOR, worker.slots.acquire()).await);
    let consumer = match consumer {
        Some(consumer) => consumer,
        // Twice the slots, so that the next messages arrive while these are claimed.
        None => consumer.insert(queue.consume(&worker.settings.pool, 2 * worker.settings.slots).await?),
    };
    consumer.next(&|| worker.slots.available_permits()).await
}

/// Waits for `event`, and gives up the subscription if that takes longer than `patience`.
async fn holding<T>(consumer: &mut Subscription, patience: Duration, event: impl Future<Output = T>) -> T {
    let mut event = std::pin::pin!(event);
    match tokio::time::timeout(patience, &mut event).await {
        Ok(value) => value,
        Err(_) => {
            *consumer = None;
            event.await
        }
    }
}
