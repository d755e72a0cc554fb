//! Steps in order, and what stops or repeats them.

use crate::support::{Cluster, Db, Folder, Store, on_both_stores, until};

on_both_stores!(
    retry_repeats_only_what_did_not_succeed,
    only_passing_faults_are_retried,
    cancel_and_timeout_stop_the_statement_in_the_database,
    sigterm_finishes_what_it_can_and_hands_back_the_rest,
);

#[test]
fn steps_follow_their_order_and_see_earlier_results() {
    for db in [Db::postgres(), Db::sqlite()] {
        db.run(
            "create table t (n int); insert into t values (1), (2); create table said (step text, what text)",
        );
        let jobs = r#"
connections: { db: "${DB}" }
imports:
  copy: { from: { connection: db, table: t }, to: { connection: db, table: "copy_{{params.region}}", mode: replace } }
jobs:
  flow:
    params: { region: eu }
    steps:
      last: { after: [sum, copy], connection: db, sql: "insert into said values ('last', '{{steps.sum.row.total}} {{steps.copy.written}} {{run.job}}')" }
      copy: { use: copy }
      sum: { after: copy, connection: db, sql: "select sum(n) as total from copy_us" }
      broken: { after: last, connection: db, sql: "select * from nowhere" }
      never: { after: broken, connection: db, sql: "insert into said values ('never', '')" }
      nor: { after: never, sleep: 0s }
      mend: { after_failure: [sum, broken], connection: db, sql: "insert into said values ('mend', {{steps.broken.state}})" }
      needless: { after_failure: sum, connection: db, sql: "insert into said values ('needless', '')" }
"#;
        let words = [
            "error: broken: ",
            "never: skipped: `broken` did not succeed",
            "nor: skipped",
            "needless: skipped: nothing that it handles has failed",
            "run 1 of flow: failed",
        ];
        Folder::new().with("DB", &db.url).run(jobs, "--param region=us").fails(&words);
        assert_eq!(db.rows("select * from said"), ["last|3 2 flow", "mend|failed"]);
    }
}

#[test]
fn a_statement_leaves_no_settings_behind_and_may_run_outside_a_transaction() {
    let db = Db::postgres();
    db.run("create table t (n int)");
    let jobs = |transaction| {
        format!(
            "connections: {{ db: '${{DB}}' }}
jobs: {{ j: {{ steps: {{
  set: {{ connection: db, sql: set search_path = nowhere }},
  pause: {{ after: set, sleep: 50ms }},
  vacuum: {{ after: pause, connection: db, sql: vacuum t, transaction: {transaction} }} }} }} }}"
        )
    };
    let folder = Folder::new().with("DB", &db.url);
    folder.run(&jobs(true), "").fails(&["transaction: false"]);
    folder.run(&jobs(false), "").says(&["vacuum: done"]);
}

fn retry_repeats_only_what_did_not_succeed(store: Store) {
    let cluster = Cluster::start(store);
    cluster.db.run("create table t (step text)");
    cluster.apply(
        "jobs: { j: { steps: {
  a: { connection: db, sql: \"insert into t values ('a') returning 'from a' as word\" },
  b: { after: a, connection: db, sql: 'insert into later values ({{steps.a.row.word}})' },
  c: { after: b, connection: db, sql: \"insert into t values ('c')\" } } } }",
    );
    let _worker = cluster.worker();
    cluster.call("submit j --wait").fails(&["\"later\" does not exist"]);
    cluster.db.run("create table later (word text)");
    cluster.call("runs retry 1 --wait").says(&["run 1 of j: succeeded"]);
    cluster.call("runs retry 1").fails(&["nothing to repeat"]);
    assert_eq!(cluster.db.line("select step from t union all select word from later"), "a c from a");
}

fn only_passing_faults_are_retried(store: Store) {
    let cluster = Cluster::start(store);
    cluster.db.run(
        "create sequence tries; create function flaky(code text, times int) returns void language plpgsql as $$
         begin if nextval('tries') <= times then raise exception using errcode = code; end if; end $$",
    );
    cluster.apply("jobs: { j: { retries: 2, steps: { s: { connection: db, sql: 'select flaky({{params.code}}, {{params.times}})' } } } }");
    let _worker = cluster.worker();
    for (code, times, state, tries) in
        [("40001", 2, "succeeded", 3), ("40P01", 9, "failed", 3), ("23505", 9, "failed", 1)]
    {
        cluster.db.run("alter sequence tries restart");
        let run =
            cluster.ends(cluster.submit(&format!("j --param code={code} --param times={times}")), state);
        let attempts = run["tasks"][0]["attempts"].as_array().unwrap();
        assert_eq!(attempts.len(), tries);
        let time = |attempt: &serde_json::Value, end: &str| {
            chrono::DateTime::parse_from_rfc3339(attempt[end].as_str().unwrap()).unwrap()
        };
        for (pair, seconds) in attempts.windows(2).zip([1, 2]) {
            assert!((time(&pair[1], "startedAt") - time(&pair[0], "finishedAt")).num_seconds() >= seconds);
        }
    }
}

fn cancel_and_timeout_stop_the_statement_in_the_database(store: Store) {
    let cluster = Cluster::start(store);
    cluster.hold(1);
    cluster.db.run("create table t (n int)");
    cluster.apply(
        "jobs:
  write: { steps: { s: { connection: db, sql: 'insert into t select 1 from hold(1)' }, next: { after: s, sleep: 0s } } }
  read: { timeout: 3s, steps: { s: { from: { connection: db, query: 'select 1 as n from hold(1)' }, to: { connection: db, table: t, mode: append } } } }",
    );
    let _worker = cluster.worker();
    let [running, waiting] = ["write"; 2].map(|job| cluster.submit(job));
    cluster.await_held(1);
    cluster.call(&format!("runs cancel {waiting}")).says(&["cancelled"]);
    cluster.call(&format!("runs cancel {running} --wait")).says(&[
        "s: cancelled",
        "next: cancelled",
        "run 1 of write: cancelled",
    ]);
    cluster.await_held(0);
    cluster.call("submit read --wait").fails(&["timed out after 3s"]);
    cluster.await_held(0);
    cluster.release(1);
    cluster.call(&format!("runs retry {running} --wait")).ok();
    cluster.call(&format!("runs cancel {running}")).fails(&["already ended"]);
    assert_eq!(cluster.db.line("select n from t"), "1");
}

fn sigterm_finishes_what_it_can_and_hands_back_the_rest(store: Store) {
    let mut cluster = Cluster::stopped(store, &crate::support::Broker::shared_url(), 1);
    // No lease runs out in this test, so only the handing back can explain a second attempt.
    cluster.set("TIDELOAD_LEASE", "1h");
    cluster.start_schedulers();
    cluster.hold(1);
    cluster.hold(2);
    cluster.db.run("create table t (n int)");
    cluster.apply("jobs: { j: { concurrency_id: '', retries: 0, steps: { s: { connection: db, sql: 'insert into t select {{params.n}} from hold({{params.n}})' } } } }");
    let mut first = cluster.worker_with(&[("TIDELOAD_DRAIN", "1h")]);
    let [short, long] = [1, 2].map(|n| cluster.submit(&format!("j --param n={n}")));
    cluster.await_held(2);
    first.signal("TERM");
    until("it drains", || cluster.call("workers").ok().contains("draining"));
    let later = cluster.submit("j --param n=3");
    cluster.release(1);
    cluster.ends(short, "succeeded");
    first.signal("TERM");
    assert!(first.await_exit().success());
    assert!(
        cluster.call("workers --json").json()["workers"].is_null()
            && cluster.show(later)["tasks"][0]["attempts"].is_null()
    );
    cluster.release(2);
    let _second = cluster.worker();
    assert_eq!(
        cluster.ends(long, "succeeded")["tasks"][0]["attempts"][0]["result"],
        "its worker was shutting down"
    );
    cluster.ends(later, "succeeded");
    assert_eq!(cluster.db.line("select n from t order by n"), "1 2 3");
}

#[test]
fn a_handler_sees_a_failure_further_up() {
    let db = Db::sqlite();
    let jobs = "connections: { db: '${DB}' }
jobs:
  j:
    steps:
      first: { connection: db, sql: select * from nowhere }
      last: { after: first, sleep: 0s }
      alert: { after_failure: last, connection: db, sql: create table alerted (n int) }";
    Folder::new().with("DB", &db.url).run(jobs, "").fails(&["alert: done"]);
    assert!(db.has("alerted"));
}

#[test]
fn all_of_a_jobs_runs_are_cancelled_at_once() {
    let cluster = Cluster::start(Store::Sqlite);
    cluster.apply("jobs: { a: { steps: { s: { sleep: 0s } } }, b: { steps: { s: { sleep: 0s } } } }");
    cluster.call("backfill a --from 2020-01-01 --to 2022-09-26").ok();
    let other = cluster.submit("b");
    cluster.call("runs cancel --job a").ok();
    assert_eq!(cluster.runs("--job a --state cancelled").len(), 1000);
    let _worker = cluster.worker();
    cluster.ends(other, "succeeded");
}

#[test]
fn a_pool_with_no_worker_does_not_keep_a_limited_connection_from_others() {
    let cluster = Cluster::start(Store::Postgres);
    let step = "steps: { s: { connection: db, sql: select 1 } }";
    cluster.apply(&format!("connections: {{ db: {{ url: '${{DB}}', max_concurrency: 1 }} }}\njobs: {{ a: {{ pool: nobody, {step} }}, b: {{ {step} }} }}"));
    let (_worker, waiting) = (cluster.worker(), cluster.submit("a"));
    cluster.ends(cluster.submit("b"), "succeeded");
    let _late = cluster.worker_with(&[("TIDELOAD_POOL", "nobody")]);
    cluster.ends(waiting, "succeeded");
}

#[test]
fn what_would_hide_or_double_rows_is_refused_beforehand() {
    let cluster = Cluster::start(Store::Sqlite);
    let job = |filter: &str| {
        format!(
            "jobs: {{ j: {{ steps: {{ s: {{ from: {{ connection: db, table: t, incremental: at, where: '{filter}' }}, to: {{ connection: db, table: u, mode: append }} }} }} }} }}"
        )
    };
    cluster.apply(&job("true"));
    let refused = cluster.call("watermarks set j 2999-01-01");
    assert!(refused.status != Some(0) && refused.stderr.contains("future"), "{refused:?}");
    cluster.write("bad.yaml", format!("connections: {{ db: x.db }}\n{}", job("day = {{query_date}}")));
    cluster.call("check bad.yaml").refuses(&["each run selects other rows"]);
}
