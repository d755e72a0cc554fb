//! RabbitMQ: a durable quorum queue per pool, publisher confirms, and manual acks. Any failure
//! discards the connection, and the next call makes a new one.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::try_join_all;
use futures::{FutureExt, StreamExt};
use lapin::options::{BasicAckOptions, BasicPublishOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::uri::AMQPUri;
use lapin::{BasicProperties, Channel, Confirmation, Connection, ConnectionProperties};
use tokio::sync::Mutex;

use super::{Consumer, Queue, QueueError, TaskRef};
use crate::location::redact;

/// How long the broker may take to answer before the connection counts as lost.
const PATIENCE: Duration = Duration::from_secs(10);
const SILENT: &str = "it does not answer";
const HEARTBEAT_SECONDS: u16 = 10;
const PERSISTENT: u8 = 2;

type Fault = Box<dyn std::error::Error + Send + Sync>;

pub struct RabbitQueue {
    /// The nodes of one cluster, and their names without credentials.
    nodes: Vec<(AMQPUri, String)>,
    state: Mutex<State>,
    /// For each pool, how many publishings in a row have had no answer.
    silences: Mutex<HashMap<String, u32>>,
}

#[derive(Default)]
struct State {
    link: Option<Arc<Link>>,
    node: usize,
}

struct Link {
    connection: Connection,
    publisher: Channel,
    declared: Mutex<HashSet<String>>,
}

impl RabbitQueue {
    /// `urls` names one or more nodes, with commas between. Connects on first use.
    pub fn new(urls: &str) -> Result<Self, QueueError> {
        let node = |url: &str| {
            let name = redact(url.trim());
            let mut uri: AMQPUri =
                url.trim().parse().map_err(|_| QueueError(format!("{name} is not an amqp:// URL")))?;
            uri.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);
            if uri.vhost.is_empty() {
                uri.vhost = "/".to_owned();
            }
            Ok((uri, name))
        };
        Ok(Self {
            nodes: urls.split(',').map(node).collect::<Result<_, _>>()?,
            state: Mutex::default(),
            silences: Mutex::default(),
        })
    }

    async fn with_link<T, F>(&self, work: impl FnOnce(Arc<Link>) -> F) -> Result<T, QueueError>
    where
        F: Future<Output = Result<T, Fault>>,
    {
        let mut state = self.state.lock().await;
        let (uri, name) = &self.nodes[state.node % self.nodes.len()];
        let failed = |fault: Fault| QueueError(format!("cannot reach RabbitMQ at {name}: {fault}"));
        let link = match state.link.take().filter(|link| link.publisher.status().connected()) {
            Some(link) => link,
            None => Arc::new(
                patiently(Link::open(uri.clone())).await.inspect_err(|_| state.node += 1).map_err(failed)?,
            ),
        };
        state.link = Some(link.clone());
        drop(state);
        let result = patiently(work(link.clone())).await;
        if result.is_err() {
            let mut state = self.state.lock().await;
            if state.link.take_if(|current| Arc::ptr_eq(current, &link)).is_some() {
                state.node += 1;
            }
        }
        result.map_err(failed)
    }
}

async fn patiently<T>(work: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
    tokio::time::timeout(PATIENCE, work).await.map_err(|_| SILENT)?
}

fn queue_name(pool: &str) -> String {
    format!("tideload.{pool}")
}

impl Link {
    async fn open(uri: AMQPUri) -> Result<Self, Fault> {
        let properties = ConnectionProperties::default().with_connection_name("tideload".into());
        let connection = Connection::connect_uri(uri, properties).await?;
        let publisher = connection.create_channel().await?;
        publisher.confirm_select(Default::default()).await?;
        Ok(Self { connection, publisher, declared: Mutex::default() })
    }

    /// Makes the pool's queue if it is missing, and gives its depth.
    async fn declare(&self, pool: &str) -> Result<u64, Fault> {
        let mut declared = self.declared.lock().await;
        let mut arguments = FieldTable::default();
        arguments.insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
        let queue = self
            .publisher
            .queue_declare(queue_name(pool).into(), QueueDeclareOptions::durable(), arguments)
            .await?;
        declared.insert(pool.to_owned());
        Ok(queue.message_count().into())
    }
}

#[async_trait]
impl Queue for RabbitQueue {
    async fn publish(&self, pool: &str, tasks: &[TaskRef]) -> Result<(), QueueError> {
        // A broker that crashes just after making a queue can bring it back with no member, and it then
        // never answers. The store knows all that it held, so it is made anew.
        let silences = self.silences.lock().await.remove(pool).unwrap_or(0);
        let is_stuck = silences >= 2;
        let published = self
            .with_link(|link| async move {
                if is_stuck {
                    link.publisher.queue_delete(queue_name(pool).into(), Default::default()).await?;
                }
                if is_stuck || !link.declared.lock().await.contains(pool) {
                    link.declare(pool).await?;
                }
                let options = BasicPublishOptions { mandatory: true, ..Default::default() };
                let properties = BasicProperties::default().with_delivery_mode(PERSISTENT);
                let send = async |task: &TaskRef| {
                    let (body, queue) = (task.to_string(), queue_name(pool).into());
                    link.publisher
                        .basic_publish("".into(), queue, options, body.as_bytes(), properties.clone())
                        .await?
                        .await
                };
                let confirmations = try_join_all(tasks.iter().map(send)).await?;
                let taken =
                    confirmations.iter().all(|confirmation| matches!(confirmation, Confirmation::Ack(None)));
                if taken { Ok(()) } else { Err("it did not take a message".into()) }
            })
            .await;
        if published.as_ref().is_err_and(|error| error.0.ends_with(SILENT)) && !is_stuck {
            self.silences.lock().await.insert(pool.to_owned(), silences + 1);
        }
        published
    }

    async fn depth(&self, pool: &str) -> Result<u64, QueueError> {
        self.with_link(|link| async move { link.declare(pool).await }).await
    }

    async fn consume(&self, pool: &str, prefetch: u16) -> Result<Box<dyn Consumer>, QueueError> {
        self.with_link(|link| async move {
            link.declare(pool).await?;
            let channel = link.connection.create_channel().await?;
            channel.basic_qos(prefetch, Default::default()).await?;
            let deliveries = channel
                .basic_consume(queue_name(pool).into(), "".into(), Default::default(), Default::default())
                .await?;
            Ok(Box::new(RabbitConsumer { link, channel, deliveries, last: None }) as Box<dyn Consumer>)
        })
        .await
    }

    async fn check(&self) -> Result<(), QueueError> {
        self.with_link(|_| async { Ok(()) }).await
    }
}

struct RabbitConsumer {
    link: Arc<Link>,
    channel: Channel,
    deliveries: lapin::Consumer,
    last: Option<u64>,
}

fn lost(reason: impl std::fmt::Display) -> QueueError {
    QueueError(format!("lost the connection to RabbitMQ: {reason}"))
}

#[async_trait]
impl Consumer for RabbitConsumer {
    async fn next(&mut self, most: &(dyn Fn() -> usize + Sync)) -> Result<Vec<TaskRef>, QueueError> {
        let mut tasks = Vec::new();
        let mut next = Some(self.deliveries.next().await);
        while let Some(delivery) = next {
            let delivery = delivery.ok_or_else(|| lost("the consumer was cancelled"))?.map_err(lost)?;
            self.last = Some(delivery.delivery_tag);
            // What is not ours is acknowledged with the rest, so that it cannot block the queue.
            tasks.extend(str::from_utf8(&delivery.data).ok().and_then(|text| text.parse::<TaskRef>().ok()));
            next = if tasks.len() < most() { self.deliveries.next().now_or_never() } else { None };
        }
        Ok(tasks)
    }

    async fn ack(&mut self) -> Result<(), QueueError> {
        let Some(tag) = self.last.take() else { return Ok(()) };
        let ack = async { Ok(self.channel.basic_ack(tag, BasicAckOptions { multiple: true }).await?) };
        patiently(ack).await.map_err(lost)
    }
}

impl Drop for RabbitConsumer {
    fn drop(&mut self) {
        let (link, channel) = (self.link.clone(), self.channel.clone());
        tokio::spawn(async move {
            // If this fails the connection is gone, and the broker has taken the messages back.
            let _ = tokio::time::timeout(PATIENCE, channel.close(200, "".into())).await;
            drop(link);
        });
    }
}
