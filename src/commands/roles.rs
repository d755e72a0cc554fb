//! The commands that run until they are told to stop: `serve`, `scheduler` and `worker`.

use std::io::Write;
use std::net::SocketAddr;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::routing::get;
use tideload_common::definition::{DEFAULT_POOL, Passwords};
use tideload_common::queue::{MemoryQueue, Queue, RabbitQueue};
use tideload_common::{location, telemetry};
use tideload_proto::Client;
use tideload_scheduler::{Scheduler, Store, Tls};
use tideload_worker::Shutdown;
use tokio::net::TcpListener;

use super::{file, jobs};
use crate::cli::{Access, Broker, Remote, Scheduling, Working};
use crate::failure::{Failure, Result};
use crate::signals::Signals;

pub async fn serve(
    path: Option<&Path>,
    access: &Access,
    scheduling: &Scheduling,
    working: &Working,
) -> Result {
    let file = path.map(|path| file::parse(path, Passwords::Refused)).transpose()?;
    let listener = listen(scheduling).await?;
    let token = prepare_data_dir(access).map_err(|error| {
        Failure::failed(format!("cannot write to {}: {error}", access.data_dir.display()))
    })?;
    location::protect(
        [access.data_dir.clone()].into_iter().chain(scheduling.tls_key.clone()),
        Some(token.clone()),
    );
    let (queue, url) = (Arc::new(MemoryQueue::default()), listener.2.replace("0.0.0.0", "127.0.0.1"));
    check_strength(&token, scheduling)?;
    let mut scheduler = start(
        scheduling,
        token,
        Store::in_file(&access.data_dir.join("scheduler.db")),
        queue.clone(),
        listener,
    );
    scheduler.opened().await?;
    if let Some(file) = file {
        scheduler
            .define(file)
            .await?
            .iter()
            .for_each(|change| tracing::info!("{}", jobs::describe(change, false)));
    }
    // Not in the log, which may be sent elsewhere.
    crate::output::print(format!(
        "Open the console with this link, which works once: {url}{}",
        scheduler.invite()
    ));
    let client = scheduler.client().map_err(Failure::wrong_call)?;
    tokio::select! {
        worked = work(client, queue, DEFAULT_POOL.to_owned(), working) => worked?,
        ended = scheduler.ended() => return Ok(ended?),
    }
    Ok(scheduler.stop().await?)
}

pub async fn scheduler(
    database_url: &str,
    broker: &Broker,
    token: String,
    scheduling: &Scheduling,
) -> Result {
    check_strength(&token, scheduling)?;
    let (store, queue) = (Store::at(database_url).map_err(Failure::wrong_call)?, rabbit(broker)?);
    let mut signals = Signals::catch()?;
    let mut scheduler = start(scheduling, token, store, queue, listen(scheduling).await?);
    tokio::select! {
        () = signals.next() => Ok(scheduler.stop().await?),
        ended = scheduler.ended() => Ok(ended?),
    }
}

pub async fn worker(
    remote: &Remote,
    broker: &Broker,
    pool: String,
    metrics: Option<SocketAddr>,
    working: &Working,
) -> Result {
    let (client, queue) = (remote.client()?, rabbit(broker)?);
    location::protect([remote.access.data_dir.clone()], remote.access.find_token());
    if let Some(address) = metrics {
        let routes = axum::Router::new().route("/healthz", get("ok\n")).route(
            "/metrics",
            get(async || ([("content-type", telemetry::METRICS_TYPE)], telemetry::metrics())),
        );
        tokio::spawn(axum::serve(bind(address).await?, routes).into_future());
    }
    work(client, queue, pool, working).await
}

fn check_strength(token: &str, scheduling: &Scheduling) -> Result {
    match token.len() {
        0 => Err(Failure::wrong_call("TIDELOAD_TOKEN is empty")),
        ..16 if !scheduling.listen.ip().is_loopback() => Err(Failure::wrong_call(
            "beyond loopback, TIDELOAD_TOKEN needs 16 characters or more\n  help: `openssl rand -hex 32` makes one",
        )),
        _ => Ok(()),
    }
}

fn rabbit(broker: &Broker) -> Result<Arc<dyn Queue>> {
    Ok(Arc::new(RabbitQueue::new(&broker.amqp_url).map_err(Failure::wrong_call)?))
}

async fn bind(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address)
        .await
        .map_err(|error| Failure::failed(format!("cannot listen on {address}: {error}")))
}

/// The port, its TLS, and its URL.
type Port = (TcpListener, Option<Tls>, String);

async fn listen(scheduling: &Scheduling) -> Result<Port> {
    let (address, files) = (scheduling.listen, scheduling.tls_cert.as_ref().zip(scheduling.tls_key.as_ref()));
    let tls = files
        .map(|(certificate, key)| Tls::read(certificate, key))
        .transpose()
        .map_err(Failure::wrong_call)?;
    if !address.ip().is_loopback() && tls.is_none() && !scheduling.plaintext {
        return Err(Failure::wrong_call(format!(
            "on {address} the token would cross the network unencrypted\n  help: set TIDELOAD_TLS_CERT and TIDELOAD_TLS_KEY, or TIDELOAD_PLAINTEXT=true if the network is private or encrypts by itself"
        )));
    }
    let listener = bind(address).await?;
    let url = format!(
        "{}://{}",
        if tls.is_some() { "https" } else { "http" },
        listener.local_addr().unwrap_or(address)
    );
    tracing::info!("listening on {url}");
    Ok((listener, tls, url))
}

fn start(
    scheduling: &Scheduling,
    token: String,
    store: Store,
    queue: Arc<dyn Queue>,
    (listener, tls, _): Port,
) -> Scheduler {
    let &Scheduling { lease, retention, max_backlog, .. } = scheduling;
    let settings =
        tideload_scheduler::Settings { token, tls, max_backlog, lease, retention, is_transient: false };
    Scheduler::start(settings, store, queue, Some(listener))
}

/// Makes the folder, for its owner alone, and gives the token, which is made too if there is none.
fn prepare_data_dir(access: &Access) -> std::io::Result<String> {
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&access.data_dir)?;
    if let Some(token) = access.find_token() {
        return Ok(token);
    }
    let token = uuid::Uuid::new_v4().simple().to_string();
    writeln!(
        std::fs::File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(access.token_file())?,
        "{token}"
    )?;
    tracing::info!("wrote a token to {}", access.token_file().display());
    Ok(token)
}

/// A first signal drains the worker. After the time for that, or a second signal, it hands back its tasks.
async fn work(client: Client, queue: Arc<dyn Queue>, pool: String, working: &Working) -> Result {
    let (mut signals, shutdown, drain) = (Signals::catch()?, Shutdown::default(), working.drain);
    let settings = tideload_worker::Settings { slots: working.slots, pool, pulse: Duration::from_secs(1) };
    let worker = tokio::spawn(tideload_worker::run(settings, client, queue, shutdown.clone()));
    tokio::spawn(async move {
        signals.next().await;
        tracing::info!("draining for up to {}", humantime::format_duration(drain));
        shutdown.drain.cancel();
        let _ = tokio::time::timeout(drain, signals.next()).await;
        shutdown.hand_back.cancel();
    });
    Ok(worker.await.map_err(Failure::failed)??)
}
