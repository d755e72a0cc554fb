//! The invoke URL.

use serde_json::{Value, json};

use crate::support::{Cluster, Store, eventually};

const JOBS: &str = "imports:
  items: { from: { connection: db, table: unused }, on_bad_row: reject, max_rejects: 5, types: { p: text }, to: { connection: db, table: t, mode: append } }
jobs:
  strict: { params: { p: '' }, steps: { s: { from: input, to: { connection: db, sql: 'insert into t values ({{record.n}}, {{params.p}})' } } } }";

fn invoke(cluster: &Cluster, path: &str, key: &str, body: impl Into<Vec<u8>>) -> (u16, Value) {
    let request =
        cluster.http("POST", &format!("/v1/{path}")).bearer_auth("test-token").header("idempotency-key", key);
    let reply = request.body(body.into()).send().unwrap();
    (reply.status().as_u16(), serde_json::from_str(&reply.text().unwrap()).unwrap())
}

#[test]
fn records_load_once_and_the_reply_accounts_for_each() {
    let cluster = Cluster::start(Store::Postgres);
    cluster.db.run("create table t (n int, p text)");
    cluster.apply(JOBS);
    let (status, accepted) = invoke(&cluster, "jobs/strict/invoke?p=a%26b", "k", r#"[{"n": 1}]"#);
    assert_eq!(status, 202);
    assert_eq!(invoke(&cluster, "jobs/strict/invoke?p=a%26b", "k", r#"[{"n": 2}]"#).0, 409);
    let _worker = cluster.worker();
    let ask = || {
        cluster
            .http("GET", accepted["url"].as_str().unwrap())
            .bearer_auth("test-token")
            .send()
            .unwrap()
            .text()
            .unwrap()
    };
    eventually("it has succeeded", || ask().find("succeeded"));
    let (status, again) = invoke(&cluster, "jobs/strict/invoke?wait=true&p=a%26b", "k", r#"[{"n": 1}]"#);
    assert_eq!((status, &again["run"], &again["counts"]["written"]), (200, &accepted["run"], &json!(1)));

    let (status, failed) = invoke(&cluster, "jobs/strict/invoke?wait=true", "", r#"[{"n": 2}, {"n": "x"}]"#);
    assert_eq!((status, &failed["state"]), (422, &json!("failed")), "{failed}");
    let (status, mixed) =
        invoke(&cluster, "imports/items/invoke?wait=true", "", r#"[{"n": 3, "p": "c"}, {"n": "x"}]"#);
    assert_eq!(
        (status, &mixed["counts"]["rejected"], &mixed["rejects"][0]["column"]),
        (200, &json!(1), &json!("n"))
    );
    assert_eq!(invoke(&cluster, "imports/items/invoke?wait=true", "", "[]").0, 200);
    assert_eq!(invoke(&cluster, "imports/items/invoke?wait=true", "", r#"{"n": 4}"#).0, 200);
    assert_eq!(cluster.db.rows("select n, coalesce(p, '-') from t order by n"), ["1|a&b", "3|c", "4|-"]);
}

#[test]
fn what_cannot_be_taken_is_refused_and_makes_no_run() {
    let mut cluster = Cluster::stopped(Store::Sqlite, &crate::support::Broker::shared_url(), 1);
    cluster.set("TIDELOAD_MAX_BACKLOG", "2");
    cluster.start_schedulers();
    cluster.apply(JOBS);
    let (status, refusal) = invoke(&cluster, "jobs/strict/invoke", "", "[{\"n\": 1},\n {\"n\" 2}]");
    assert_eq!((status, &refusal["error"]["line"], &refusal["error"]["column"]), (400, &json!(2), &json!(7)));
    for (path, body, status) in [
        ("jobs/strict/invoke", "n\n1".to_owned(), 400),
        ("jobs/strict/invoke", String::new(), 400),
        ("jobs/strict/invoke?q=1", "[]".to_owned(), 400),
        ("jobs/strict/invoke?p=1&p=2", "[]".to_owned(), 400),
        ("jobs/other/invoke", "[]".to_owned(), 404),
        ("imports/other/invoke", "[]".to_owned(), 404),
        ("jobs/strict/invoke", " ".repeat((16 << 20) + 1), 413),
    ] {
        assert_eq!(invoke(&cluster, path, "", body).0, status, "{path}");
    }
    assert!(cluster.runs("").is_empty());
    assert_eq!(
        ["a", "b", "c", "a"].map(|key| invoke(&cluster, "jobs/strict/invoke", key, "[]").0),
        [202, 202, 429, 202]
    );
    cluster.call("runs cancel 1").ok();
    assert_eq!(invoke(&cluster, "jobs/strict/invoke", "c", "[]").0, 202);
    let described: Value =
        serde_json::from_str(&cluster.http("GET", "/openapi.json").send().unwrap().text().unwrap()).unwrap();
    assert!(described["paths"]["/v1/jobs/{job}/invoke"]["post"].is_object());
}
