//! Tokens, roles and their limits; the audit trail; TLS.

use std::process::Command;

use prost::Message;
use tonic::Code;

use crate::support::{Broker, Cluster, Store, on_both_stores, until};

on_both_stores!(a_token_is_kept_hashed_expires_and_is_revoked);

const ROLES: [&str; 5] = ["viewer", "operator", "worker", "invoker", "admin"];

/// Who may, beside an admin. A method that is not here fails the test.
const ALLOWED: [(&str, &str); 6] = [
    ("viewer operator invoker", "GetRun WatchRun GetLog WatchLogs /v1/runs/1"),
    ("operator invoker", "SubmitRun /v1/jobs/j/invoke /v1/imports/i/invoke"),
    (
        "viewer operator",
        "ListJobs GetJob ListRuns ListWatermarks SeeToRejects ListConnections ListImports ListWorkers ListLocks GetOverview /metrics",
    ),
    (
        "operator",
        "Apply PauseJob ResumeJob DeleteJob Backfill CancelRun RetryRun SetWatermark TestConnection Discover Preview",
    ),
    ("worker", "Dispatch"),
    ("", "CreateToken ListTokens RevokeToken ListAudit"),
];

fn allows(role: &str, name: &str) -> bool {
    let listed = ALLOWED.iter().find(|(_, names)| names.split(' ').any(|own| own == name));
    listed.unwrap_or_else(|| panic!("say who may call {name}")).0.split(' ').any(|own| own == role)
        || role == "admin"
}

#[test]
fn every_method_is_open_to_its_roles_alone() {
    let cluster = Cluster::start(Store::Sqlite);
    cluster.apply("jobs: { j: { steps: { s: { sleep: 0s } } } }");
    let token = |role| {
        cluster.token(&format!(
            "{role} --role {role} {}",
            if role == "invoker" { "--job j --import i" } else { "" }
        ))
    };
    let callers: Vec<_> =
        ROLES.map(|role| (role, token(role))).into_iter().chain([("nobody", "guess".to_owned())]).collect();
    let files = prost_types::FileDescriptorSet::decode(tideload_proto::DESCRIPTORS).unwrap().file;
    let services = files.iter().flat_map(|file| &file.service);
    let methods: Vec<_> = services
        .flat_map(|service| service.method.iter().map(|method| (service.name(), method.name())))
        .collect();
    assert!(methods.len() > 30);
    let client = reqwest::blocking::Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .http2_prior_knowledge()
        .build()
        .unwrap();
    for (role, secret) in &callers {
        let (code, status) =
            if *role == "nobody" { (Code::Unauthenticated, 401) } else { (Code::PermissionDenied, 403) };
        for (service, method) in &methods {
            // With no message, a call that is let through fails to be read.
            let url = format!("{}/tideload.v1.{service}/{method}", cluster.setting("TIDELOAD_SERVER"));
            let reply = client
                .post(url)
                .bearer_auth(secret)
                .header("content-type", "application/grpc")
                .send()
                .unwrap();
            let is_allowed = allows(role, if *service == "Dispatch" { service } else { method });
            assert_eq!(
                Code::from_bytes(reply.headers()["grpc-status"].as_bytes()),
                if is_allowed { Code::Internal } else { code },
                "{role} {method}"
            );
        }
        for path in ["/v1/jobs/j/invoke", "/v1/imports/i/invoke", "/v1/runs/1", "/metrics"] {
            let reply = cluster
                .http(if path.ends_with("invoke") { "POST" } else { "GET" }, path)
                .bearer_auth(secret)
                .send()
                .unwrap();
            assert_eq!(reply.status() != status, allows(role, path), "{role} {path}");
        }
    }
}

fn a_token_is_kept_hashed_expires_and_is_revoked(store: Store) {
    let cluster = Cluster::start(store);
    cluster.apply("jobs: { j: { steps: { s: { sleep: 0s } } } }");
    let (brief, lasting) =
        (cluster.token("brief --role viewer --expires 1s"), cluster.token("ann --role operator"));
    let _worker = cluster.worker_with(&[("TIDELOAD_TOKEN", &cluster.token("w --role worker"))]);
    cluster.call(&format!("submit j --wait --token {lasting}")).ok();
    cluster.call(&format!("jobs pause j --token {lasting}")).ok();
    until("it has expired", || {
        cluster.call(&format!("jobs list --token {brief}")).stderr.contains("has expired")
    });
    cluster.call("tokens revoke ann").ok();
    cluster.call(&format!("jobs list --token {lasting}")).fails(&["has been revoked"]);
    let trail = cluster.call("audit").says(&["paused", "revoked", "first admin"]);
    assert!(trail.lines().any(|line| line.contains("ann ") && line.contains("paused")), "{trail}");
    let kept = cluster.call("tokens list --json").says(&["ann"]) + &cluster.stored();
    assert!(kept.contains("brief") && !kept.contains(&lasting) && !kept.contains("test-token"));
}

#[test]
fn a_limited_token_reaches_only_its_jobs_and_connections() {
    let cluster = Cluster::start(Store::Sqlite);
    let job = |name: &str, connection: &str| {
        format!("{name}: {{ steps: {{ s: {{ connection: {connection}, sql: select 1 }} }} }}")
    };
    cluster.apply(&format!(
        "connections: {{ sales: '${{DB}}', pay: '${{DB}}' }}\njobs: {{ {}, {} }}",
        job("orders", "sales"),
        job("wages", "pay")
    ));
    let (run, limited) = (cluster.submit("wages"), cluster.token("sam --role operator --connection sales"));
    let call = |words: &str| cluster.call(&format!("{words} --token {limited}"));
    assert!(
        !(call("jobs list").says(&["orders"]) + &call("runs list").ok() + &call("locks").ok())
            .contains("wages")
    );
    for words in [
        "submit wages",
        "jobs show wages",
        "jobs pause wages",
        "jobs delete wages",
        "connections test pay",
        &format!("runs show {run}"),
        &format!("runs cancel {run}"),
        &format!("runs logs {run}"),
    ] {
        call(words).fails(&["may not"]);
    }
    for refused in [
        job("mine", "pay"),
        job("wages", "sales"),
        format!("{} }}\nconnections: {{ sales: other.db", job("mine", "sales")),
    ] {
        cluster.write("own.yaml", format!("jobs: {{ {refused} }}"));
        call("apply own.yaml").fails(&["may not"]);
    }
    cluster.write("own.yaml", format!("jobs: {{ {} }}", job("mine", "sales")));
    call("apply own.yaml").says(&["mine"]);

    let invoker = cluster.token("app --role invoker --job orders");
    cluster
        .call(&format!(
            "runs show {} --token {invoker}",
            cluster.submit(&format!("orders --token {invoker}"))
        ))
        .ok();
    for words in ["submit wages", "submit orders --full-refresh", &format!("runs show {run}")] {
        cluster.call(&format!("{words} --token {invoker}")).fails(&["may not"]);
    }
    cluster.write(
        "own.yaml",
        format!("jobs: {{ {} }}", job("mine", "pay").replacen("{ ", "{ connections: [sales], ", 1)),
    );
    cluster.call("apply own.yaml").refuses(&["pay"]);
    cluster.apply(&format!("jobs: {{ {} }}", job("mine", "pay").replacen("{ ", "{ connections: [pay], ", 1)));
    cluster
        .call(&format!("jobs delete mine --token {}", cluster.token("all --role operator")))
        .fails(&["may not"]);
    assert_eq!(cluster.http("GET", "/metrics").bearer_auth(&limited).send().unwrap().status(), 403);
}

#[test]
fn tls_carries_clients_and_workers_and_plain_text_stays_on_loopback() {
    let mut cluster = Cluster::stopped(Store::Sqlite, &Broker::shared_url(), 1);
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem -subj /CN=test \
        -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    assert!(
        Command::new("openssl")
            .args(request.split_whitespace())
            .current_dir(cluster.path(""))
            .output()
            .unwrap()
            .status
            .success()
    );
    cluster.call("scheduler --listen 0.0.0.0:0 --plaintext").refuses(&["16 characters"]);
    cluster
        .call("scheduler --listen 0.0.0.0:0 --token sixteen-characters")
        .refuses(&["unencrypted", "TIDELOAD_TLS_CERT"]);
    cluster
        .call("jobs list --server http://scheduler.invalid")
        .refuses(&["unencrypted", "TIDELOAD_PLAINTEXT"]);
    let plain = cluster.setting("TIDELOAD_SERVER").to_owned();
    for (name, value) in [
        ("TIDELOAD_TLS_CERT", "cert.pem"),
        ("TIDELOAD_TLS_KEY", "key.pem"),
        ("TIDELOAD_SERVER", &plain.replace("http", "https")),
    ] {
        cluster.set(name, value);
    }
    cluster.spawn_schedulers();
    until("it answers", || cluster.call("jobs list --tls-ca cert.pem").status == Some(0));
    assert_ne!(cluster.call("jobs list").status, Some(0));
    cluster.call(&format!("jobs list --server {plain}")).fails(&["cannot reach"]);
    cluster.set("TIDELOAD_TLS_CA", "cert.pem");
    cluster.apply("jobs: { j: { steps: { s: { sleep: 0s } } } }");
    let _worker = cluster.worker();
    cluster.call("submit j --wait").ok();
}
