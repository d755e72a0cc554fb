//! The one port. gRPC, `/metrics` and the invoke URL need a token, and the console a session; health and
//! reflection are open.

use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use axum::routing::get;
use axum::{Router, middleware};
use futures::StreamExt;
use hyper_util::rt::TokioIo;

use tideload_proto::dispatch_server::DispatchServer;
use tideload_proto::scheduler_server::{self, SchedulerServer};
use tideload_proto::{DESCRIPTORS, MAX_MESSAGE_BYTES};
use tokio::net::TcpListener;
use tonic::service::Routes;

use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint, Server};

use tonic_health::ServingStatus;

use crate::api::Api;
use crate::web::Web;
use crate::{Error, Shared, access};

const MAX_REQUEST_BYTES: usize = 2 * tideload_proto::MAX_INPUT_BYTES;

const PROBE_PATIENCE: Duration = Duration::from_secs(3);

/// All that needs a token, behind the one check.
fn guarded(shared: &Arc<Shared>, more: Router) -> Router {
    let api = Api(shared.clone());
    Routes::new(SchedulerServer::new(api.clone()).max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(DispatchServer::new(api).max_decoding_message_size(MAX_MESSAGE_BYTES))
        .into_axum_router()
        .merge(more)
        .route_layer(middleware::from_fn_with_state(shared.clone(), access::guard))
}

/// Whether runs can be accepted and handed to workers, or else why not.
async fn readiness(shared: &Shared) -> Result<(), &'static str> {
    let store = tokio::time::timeout(PROBE_PATIENCE, async {
        shared.store.connect().await?.script("select 1").await
    });
    match tokio::join!(store, tokio::time::timeout(PROBE_PATIENCE, shared.queue.check())) {
        _ if shared.stopping.is_cancelled() => Err("stopping\n"),
        (Ok(Ok(())), Ok(Ok(()))) => Ok(()),
        (Ok(Ok(())), _) => Err("the queue cannot be reached\n"),
        _ => Err("the database cannot be reached\n"),
    }
}

/// Serves until the scheduler stops.
pub async fn listen(shared: Arc<Shared>, listener: TcpListener) -> Result<(), Error> {
    let (reporter, health) = tonic_health::server::health_reporter();
    let report_health = async || {
        let status =
            if readiness(&shared).await.is_ok() { ServingStatus::Serving } else { ServingStatus::NotServing };
        for service in ["", scheduler_server::SERVICE_NAME] {
            reporter.set_service_status(service, status).await;
        }
    };
    let reflection = || {
        let builder =
            tonic_reflection::server::Builder::configure().register_encoded_file_descriptor_set(DESCRIPTORS);
        builder.register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let web = Web::new(shared.clone());
    let grpc = Routes::from(guarded(&shared, web.api()))
        .add_service(health)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);
    let probed = shared.clone();
    let ready = async move || {
        readiness(&probed).await.map(|()| "ready\n").map_err(|why| (StatusCode::SERVICE_UNAVAILABLE, why))
    };
    let router = grpc
        .into_axum_router()
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(ready))
        .merge(web.console())
        .fallback(crate::web::not_found);
    let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
    let server = Server::builder()
        .accept_http1(true)
        .http2_keepalive_interval(Some(Duration::from_secs(30)))
        .add_routes(router.into());
    let keep_reporting = async {
        while shared
            .stopping
            .run_until_cancelled(async {
                tokio::join!(report_health(), tokio::time::sleep(shared.settings.beat()))
            })
            .await
            .is_some()
        {}
        // Clients that do not hang up are not waited for.
        tokio::time::sleep(PROBE_PATIENCE).await;
    };
    let served = async {
        match shared.settings.tls.clone() {
            Some(tls) => {
                server.serve_with_incoming_shutdown(tls.accept(incoming), shared.stopping.cancelled()).await
            }
            None => server.serve_with_incoming_shutdown(incoming, shared.stopping.cancelled()).await,
        }
    };
    tokio::select! {
    served = served => Ok(served?),
            () = keep_reporting => Ok(()),
        }
}

/// A channel to the same services that needs no port.
pub fn in_process(shared: &Arc<Shared>) -> Channel {
    let routes = Routes::from(guarded(shared, Router::new()));
    let connect = move |_| {
        let (client, server) = tokio::io::duplex(64 << 10);
        // A server whose listener ends goes on serving the connections that it has.
        let incoming = futures::stream::iter([Ok::<_, std::io::Error>(server)]).fuse();
        tokio::spawn(Server::builder().add_routes(routes.clone()).serve_with_incoming(incoming));
        std::future::ready(Ok::<_, std::io::Error>(TokioIo::new(client)))
    };
    Endpoint::from_static("http://in-process").connect_with_connector_lazy(tower::service_fn(connect))
}
