//! A concurrency ID never exceeds its limit, serves in order and never leaks; nor do the other gates.

use crate::support::{Cluster, Store, on_both_stores, until};

on_both_stores!(
    an_id_is_shared_across_jobs_and_serves_in_order,
    a_limit_is_reached_and_not_exceeded,
    limited_connections_in_either_order_do_not_deadlock,
    a_backlog_does_not_starve_another_job,
    pools_and_inactive_connections_keep_tasks_away,
);

/// Makes `visit(run)`, which records when it was in progress, and `crowd`, the most at once.
fn record_visits(cluster: &Cluster) {
    cluster.db.run(
        "create table visits (run int, came timestamptz, went timestamptz);
         create function visit(run int) returns void language plpgsql as $$ declare came timestamptz = clock_timestamp();
           begin perform hold(1), pg_sleep(0.02); insert into visits values (run, came, clock_timestamp()); end $$;
         create view crowd as select max((select count(*) from visits b where b.came <= a.came and a.came < b.went)) from visits a",
    );
}

fn an_id_is_shared_across_jobs_and_serves_in_order(store: Store) {
    let cluster = Cluster::start(store);
    cluster.hold(1);
    record_visits(&cluster);
    let job = "{ concurrency_id: 'erp-{{params.region}}', params: { region: eu }, steps: { s: { connection: db, sql: 'select visit({{run.id}})' } } }";
    cluster.apply(&format!("jobs: {{ a: {job}, b: {job}, fails: {{ concurrency_id: erp-eu, steps: {{ s: {{ connection: db, sql: select 1/0 }} }} }} }}"));
    let _workers = [cluster.worker(), cluster.worker()];
    let runs = ["a", "b", "fails", "a", "b", "a", "b --param region=us"].map(|job| cluster.submit(job));
    cluster.await_held(2);
    cluster
        .call("runs show 4")
        .says(&["waiting for the concurrency ID `erp-eu`, held by run 1, with 2 more ahead"]);
    let locks = cluster.call("locks --json").json();
    let expected = serde_json::json!({ "kind": "concurrency ID", "name": "erp-eu", "limit": 1, "holders": ["1"], "waiters": ["2", "3", "4", "5", "6"], "waiting": "5" });
    assert_eq!((&locks["locks"][0], &locks["locks"][1]["name"]), (&expected, &"erp-us".into()));
    cluster.call("runs cancel 5").ok();
    cluster.release(1);
    for run in [runs[5], runs[6]] {
        cluster.ends(run, "succeeded");
    }
    cluster.db.run("delete from visits where run = 7");
    assert_eq!(cluster.db.line("select run from visits order by came"), "1 2 4 6");
    assert_eq!(cluster.db.line("table crowd"), "1");
    assert!(cluster.call("locks --json").json()["locks"].is_null());
}

fn a_limit_is_reached_and_not_exceeded(store: Store) {
    let cluster = Cluster::start(store);
    cluster.hold(1);
    record_visits(&cluster);
    cluster.apply("jobs: { j: { concurrency_limit: 6, steps: { s: { connection: db, sql: 'select visit({{run.id}})' } } } }");
    cluster.call("backfill j --from 2026-01-01 --to 2026-02-09").ok();
    let _workers = [cluster.worker(), cluster.worker()];
    cluster.await_held(6);
    assert_eq!(
        cluster.runs("--state running").iter().map(|run| run["id"].as_str().unwrap()).collect::<Vec<_>>(),
        ["1", "2", "3", "4", "5", "6"]
    );
    cluster.release(1);
    until("all have run", || cluster.runs("--state succeeded").len() == 40);
    assert_eq!(cluster.db.line("table crowd"), "6");
}

fn limited_connections_in_either_order_do_not_deadlock(store: Store) {
    let cluster = Cluster::start(store);
    cluster.hold(1);
    record_visits(&cluster);
    cluster.db.run("create table t (n int)");
    let copy = |from, to| {
        format!(
            "{{ concurrency_limit: 5, concurrency_id: both, steps: {{ s: {{ from: {{ connection: {from}, query: select 1 as n }}, to: {{ connection: {to}, table: t, mode: append }} }} }} }}"
        )
    };
    cluster.apply(&format!(
        "connections: {{ a: {{ url: '${{DB}}', max_concurrency: 2 }}, b: {{ url: '${{DB}}', max_concurrency: 1 }} }}
jobs: {{ there: {}, back: {}, visit: {{ concurrency_id: '', steps: {{ s: {{ connection: a, sql: 'select visit({{{{run.id}}}})' }} }} }} }}",
        copy("a", "b"),
        copy("b", "a")
    ));
    let _workers = [cluster.worker(), cluster.worker()];
    for job in ["visit", "there", "back"] {
        cluster.call(&format!("backfill {job} --from 2026-01-01 --to 2026-01-12")).ok();
    }
    cluster.await_held(2);
    cluster.call("runs show 3").says(&["waiting for the connection `a`, held by run 1, run 2"]);
    cluster.call("locks").says(&["connection", "both"]);
    cluster.release(1);
    until("all have run", || cluster.runs("--state succeeded").len() == 36);
    assert_eq!(cluster.db.line("select count(*), (table crowd) from t"), "24|2");
}

fn a_backlog_does_not_starve_another_job(store: Store) {
    let cluster = Cluster::start(store);
    cluster.db.run("create table done (job text, n serial)");
    let job = "{ concurrency_id: '', steps: { s: { connection: db, sql: 'insert into done select {{run.job}} from pg_sleep(0.1)' } } }";
    cluster.apply(&format!("jobs: {{ flood: {job}, small: {job} }}"));
    cluster.call("backfill flood --from 2020-01-01 --to 2022-12-31").ok();
    let small = cluster.submit("small");
    let _worker = cluster.worker_with(&[("TIDELOAD_SLOTS", "1")]);
    cluster.ends(small, "succeeded");
    assert_eq!(cluster.db.line("select n < 10 from done where job = 'small'"), "t");
}

fn pools_and_inactive_connections_keep_tasks_away(store: Store) {
    let cluster = Cluster::start(store);
    cluster.db.run("create table t (n int)");
    let jobs = |active| {
        format!(
            "connections: {{ db: {{ url: '${{DB}}', active: {active} }} }}\njobs: {{ j: {{ pool: heavy, steps: {{ s: {{ connection: db, sql: insert into t values (1) }} }} }} }}"
        )
    };
    cluster.apply(&jobs(true));
    let (run, _default) = (cluster.submit("j"), cluster.worker());
    until("it says why", || {
        cluster.call("runs show 1").ok().contains("for a worker of the pool `heavy`; none is running")
    });
    cluster.apply(&jobs(false));
    let _heavy = cluster.worker_with(&[("TIDELOAD_POOL", "heavy")]);
    cluster.call(&format!("runs watch {run}")).fails(&["the connection `db` is not active"]);
    cluster.apply(&jobs(true));
    cluster.call(&format!("runs retry {run} --wait")).ok();
    assert_eq!(cluster.db.line("select n from t"), "1");
}
