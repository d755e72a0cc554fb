//! Keeps jobs, decides when their tasks run, and records what happened. Never touches user data.
//!
//! A request arrives at `api`, waits in the `sequencer`, and is carried out in a `turn`, which
//! changes `run`s in memory and writes them to the `store`. The `outbox` then tells the workers.

mod access;
mod api;
mod chores;
mod clock;
mod definitions;
mod firing;
mod job;
mod metrics;
mod notification;
mod outbox;
mod run;
mod sequencer;
mod server;
mod store;
mod summary;
mod time;
mod tls;
mod turn;
mod watermark;
mod web;

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

pub use store::{Store, StoreError};
use tideload_common::definition::JobFile;
use tideload_common::queue::Queue;
use tideload_proto::{Change, Client, ClientError};
pub use tls::Tls;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tonic::Status;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("cannot serve: {0}")]
    Transport(#[from] tonic::transport::Error),
    #[error("cannot serve reflection: {0}")]
    Reflection(#[from] tonic_reflection::server::Error),
    #[error("the scheduler has crashed: {0}")]
    Crashed(#[from] tokio::task::JoinError),
}

#[derive(Clone)]
pub struct Settings {
    /// The first admin's. It is not stored.
    pub token: String,
    pub tls: Option<Tls>,
    /// How many of one job's runs may be unfinished.
    pub max_backlog: u32,
    /// How long a silent worker keeps its tasks. A cron time this late still counts as on time.
    pub lease: Duration,
    /// How long a run is kept after it has ended.
    pub retention: Duration,
    /// Jobs are run once, and then the process ends. No cron time fires.
    pub is_transient: bool,
}

impl Settings {
    /// How often to look for what this scheduler has not been told of.
    fn beat(&self) -> Duration {
        (self.lease / 3).min(Duration::from_secs(1))
    }
}

struct Shared {
    settings: Settings,
    store: Store,
    queue: Arc<dyn Queue>,
    sequencer: sequencer::Sequencer,
    definitions: definitions::Definitions,
    shares: turn::Shares,
    outbox: outbox::Outbox,
    clock: clock::Clock,
    chores: chores::Chores,
    watchers: api::Watchers,
    tokens: access::tokens::Tokens,
    /// The hash of the code that signs in once.
    invitation: Mutex<Option<String>>,
    metrics: metrics::Metrics,
    stopping: CancellationToken,
}

pub struct Scheduler {
    shared: Arc<Shared>,
    is_open: watch::Receiver<bool>,
    work: JoinHandle<Result<(), Error>>,
}

impl Scheduler {
    /// Starts at once. Until the store has been reached and migrated, calls fail as unavailable.
    pub fn start(
        settings: Settings,
        store: Store,
        queue: Arc<dyn Queue>,
        listener: Option<TcpListener>,
    ) -> Self {
        let (sequencer, calls) = sequencer::channel();
        let (definitions, shares, outbox, clock, chores, watchers, stopping) = Default::default();
        let shared = Arc::new(Shared {
            tokens: access::tokens::Tokens::new(&settings.token),
            invitation: Mutex::default(),
            metrics: Default::default(),
            settings,
            store,
            queue,
            sequencer,
            definitions,
            shares,
            outbox,
            clock,
            chores,
            watchers,
            stopping,
        });
        let (opened, is_open) = watch::channel(false);
        let own = shared.clone();
        let work = tokio::spawn(async move {
            let duties = async {
                own.store.migrate().await?;
                opened.send_replace(true);
                tokio::join!(
                    clock::run(&own),
                    outbox::publish(&own),
                    outbox::replace_lost(&own),
                    chores::tidy(&own),
                    chores::expire(&own),
                    metrics::keep_fresh(&own)
                );
                Ok(())
            };
            let serve = async {
                match listener {
                    Some(listener) => server::listen(own.clone(), listener).await,
                    None => {
                        own.stopping.cancelled().await;
                        Ok(())
                    }
                }
            };
            tokio::select! {
                ended = duties => ended,
                ended = serve => ended,
                ended = sequencer::run(&own, calls) => Ok(ended?),
            }
        });
        Self { shared, is_open, work }
    }

    /// Waits until the store has been reached and migrated.
    pub async fn opened(&mut self) -> Result<(), Error> {
        if self.is_open.wait_for(|is_open| *is_open).await.is_ok() { Ok(()) } else { self.ended().await }
    }

    /// Waits for the end, which comes by `stop` or by a fault that waiting cannot mend. Safe to cancel.
    pub async fn ended(&mut self) -> Result<(), Error> {
        (&mut self.work).await?
    }

    /// Answers the calls under way, and ends.
    pub async fn stop(mut self) -> Result<(), Error> {
        self.shared.stopping.cancel();
        self.ended().await
    }

    /// A client for use within this process.
    pub fn client(&self) -> Result<Client, ClientError> {
        Client::over(
            vec![("this process".to_owned(), server::in_process(&self.shared))],
            &self.shared.settings.token,
        )
    }

    /// The path of a link that signs in to the console as the first admin, once.
    pub fn invite(&self) -> String {
        let code = access::tokens::new_secret().split_off(3);
        *self.shared.invitation.lock().unwrap_or_else(PoisonError::into_inner) =
            Some(access::tokens::hash(&code));
        format!("/signin?code={code}")
    }

    /// Stores a definition that this process has validated itself.
    pub async fn define(&self, file: JobFile) -> Result<Vec<Change>, Status> {
        Ok(self.shared.sequencer.call(turn::Apply { file, prune: false, dry_run: false }).await?.0)
    }
}
