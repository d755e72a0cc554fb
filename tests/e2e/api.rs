//! The gRPC API as other programs meet it.

use std::process::Command;

use futures::StreamExt;
use tideload_proto::dispatch_client::DispatchClient;
use tideload_proto::scheduler_client::SchedulerClient;
use tideload_proto::{ApplyRequest, ClaimRequest, Client, ListJobsRequest, SubmitRunRequest};
use tonic::Code;
use tonic_health::pb::health_client::HealthClient;
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus};

use crate::support::{Cluster, Ran, Store};

macro_rules! services {
    ($version:ident, $channel:expr) => {{
        use tonic_reflection::pb::$version::{
            ServerReflectionRequest, server_reflection_client, server_reflection_request::MessageRequest,
        };
        let request = ServerReflectionRequest {
            host: String::new(),
            message_request: Some(MessageRequest::ListServices(String::new())),
        };
        let mut client = server_reflection_client::ServerReflectionClient::new($channel);
        format!(
            "{:?}",
            client
                .server_reflection_info(futures::stream::iter([request]))
                .await
                .unwrap()
                .into_inner()
                .next()
                .await
        )
    }};
}

#[test]
fn only_health_and_reflection_answer_without_the_token() {
    let cluster = Cluster::start(Store::Sqlite);
    cluster.call("jobs list --token wrong").fails(&["does not know this token"]);
    cluster.call("worker --token wrong").fails(&["does not know this token"]);
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let channel = tonic::transport::Endpoint::new(cluster.setting("TIDELOAD_SERVER").to_owned())
            .unwrap()
            .connect()
            .await
            .unwrap();
        assert_eq!(
            SchedulerClient::new(channel.clone())
                .list_jobs(ListJobsRequest::default())
                .await
                .unwrap_err()
                .code(),
            Code::Unauthenticated
        );
        assert_eq!(
            DispatchClient::new(channel.clone()).claim(ClaimRequest::default()).await.unwrap_err().code(),
            Code::Unauthenticated
        );
        let mut health = HealthClient::new(channel.clone())
            .watch(HealthCheckRequest::default())
            .await
            .unwrap()
            .into_inner();
        while health.next().await.unwrap().unwrap().status() != ServingStatus::Serving {}
        for listed in [services!(v1, channel.clone()), services!(v1alpha, channel.clone())] {
            assert!(
                listed.contains("tideload.v1.Scheduler") && listed.contains("grpc.health.v1.Health"),
                "{listed}"
            );
        }
    });
}

#[test]
fn the_scheduler_checks_requests_itself_and_a_bad_one_spoils_no_other() {
    let cluster = Cluster::start(Store::Postgres);
    cluster.apply("jobs: { j: { concurrency_id: '{{params.id}}', steps: { s: { sleep: 0s } } } }");
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let client = &Client::new(
            cluster.setting("TIDELOAD_SERVER"),
            cluster.setting("TIDELOAD_TOKEN"),
            &Default::default(),
        )
        .unwrap();
        let request = &ApplyRequest {
            text: "jobs: { a: { steps: { s: { sleep: 1s } } }, b: {} }".to_owned(),
            ..ApplyRequest::default()
        };
        let refusal = client
            .scheduler(|mut client| async move { client.apply(request.clone()).await })
            .await
            .unwrap_err();
        assert!(
            refusal.code() == Code::InvalidArgument && refusal.message().contains("line 1, column 45"),
            "{refusal}"
        );

        let long = "x".repeat(100_000);
        let cases = [
            ("j", "fine", ""),
            ("a", "fine", ""),
            ("j\0", "fine", "k"),
            ("j", "\0", ""),
            ("j", "", ""),
            ("j", &long, ""),
            ("j", "fine", &long),
            ("j", "fine", "k"),
        ];
        let submissions = cases.map(async |(job, id, key)| {
            let request = &SubmitRunRequest {
                job: job.to_owned(),
                params: [("id".to_owned(), id.to_owned())].into(),
                idempotency_key: key.to_owned(),
                full_refresh: false,
                input: None,
            };
            client
                .scheduler(|mut client| async move { client.submit_run(request.clone()).await })
                .await
                .map_or_else(|status| status.code(), |_| Code::Ok)
        });
        let invalid = Code::InvalidArgument;
        assert_eq!(
            futures::future::join_all(submissions).await,
            [Code::Ok, Code::NotFound, Code::NotFound, invalid, invalid, invalid, invalid, Code::Ok]
        );
    });
}

#[test]
fn the_python_example_submits_a_run_and_follows_it() {
    let cluster = Cluster::start(Store::Sqlite);
    cluster.db.run("create table t (word text)");
    cluster.apply(
        "jobs: { j: { steps: { s: { connection: db, sql: 'insert into t values ({{params.word}})' } } } }",
    );
    let _worker = cluster.worker();
    let python = |args: &[&str]| -> Ran {
        let mut python = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/target/python/bin/python"));
        python
            .args(args)
            .current_dir(env!("CARGO_MANIFEST_DIR"))
            .envs(cluster.environment.clone())
            .env("PYTHONPATH", cluster.path(""));
        python.output().expect("scripts/install-tools makes target/python").into()
    };
    let [messages, services] =
        ["python", "grpc_python"].map(|kind| format!("--{kind}_out={}", cluster.path("").display()));
    python(&[
        "-m",
        "grpc_tools.protoc",
        "-Iproto",
        &messages,
        &services,
        "proto/tideload/v1/access.proto",
        "proto/tideload/v1/overview.proto",
        "proto/tideload/v1/run.proto",
        "proto/tideload/v1/scheduler.proto",
    ])
    .ok();
    python(&["examples/python/submit.py", "j", "word=hello"])
        .says(&["run 1: RUN_STATE_SUCCEEDED", "s: 1 written"]);
    assert_eq!(cluster.db.line("select word from t"), "hello");
}
