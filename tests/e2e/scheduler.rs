//! Jobs, runs and watermarks through the client commands.

use crate::support::{Broker, Cluster, Store, Webhook, on_both_stores, until};

on_both_stores!(
    schedulers_that_start_at_once_migrate_once_and_refuse_a_later_format,
    a_run_keeps_the_definition_that_it_started_with,
    apply_stores_all_or_nothing_and_shows_the_difference,
    a_key_gives_one_run,
    watermarks_are_set_and_reset_unless_that_would_double_rows,
    lists_are_paged_and_old_runs_are_removed,
    logs_are_streamed,
    webhooks_hear_of_failure_and_recovery_without_holding_up_the_run,
);

fn schedulers_that_start_at_once_migrate_once_and_refuse_a_later_format(store: Store) {
    let mut cluster = Cluster::stopped(store, &Broker::shared_url(), 4);
    cluster.start_schedulers();
    cluster.apply("jobs: { nap: { steps: { s: { sleep: 0s } } } }");
    for port in &cluster.ports {
        cluster.call(&format!("jobs list --server 127.0.0.1:{port}")).says(&["nap"]);
    }
    cluster.tamper("insert into format values (99)");
    cluster.call("scheduler --listen 127.0.0.1:0").fails(&["has format 99", "upgrade Tideload"]);
}

fn a_run_keeps_the_definition_that_it_started_with(store: Store) {
    let cluster = Cluster::start(store);
    cluster.db.run("create table t (v text)");
    let job = |value| {
        format!(
            "jobs: {{ j: {{ steps: {{ s: {{ connection: db, sql: \"insert into t values ('{value}')\" }} }} }} }}"
        )
    };
    assert!(cluster.apply(&job("old")).contains("job j: created (version 1)"));
    assert!(cluster.apply(&job("old")).contains("job j: unchanged (version 1)"));
    cluster.submit("j");
    assert!(cluster.apply(&job("new")).contains("job j: updated (version 2)"));
    let second = cluster.submit("j");
    cluster.call("jobs show j --version 1").says(&["'old'", "${DB}"]);
    cluster.write("shown.yaml", cluster.call("jobs show j").says(&["'new'"]));
    cluster.call("apply shown.yaml").says(&["job j: unchanged"]);
    cluster.call("jobs delete j").ok();
    cluster.call("submit j").fails(&["there is no job `j`"]);
    let _worker = cluster.worker();
    cluster.ends(second, "succeeded");
    assert_eq!(cluster.db.line("select v from t"), "old new");
    assert!(cluster.apply(&job("new")).contains("job j: created (version 3)"));
}

fn apply_stores_all_or_nothing_and_shows_the_difference(store: Store) {
    let cluster = Cluster::start(store);
    let job = |name, pause| {
        format!(
            "  {name}: {{ steps: {{ s: {{ sleep: {pause} }}, t: {{ connection: db, sql: select 1 }} }} }}\n"
        )
    };
    let file = |connection: &str, jobs: &[String]| {
        cluster.write("next.yaml", format!("connections: {{ db: {connection} }}\njobs:\n{}", jobs.concat()))
    };
    let names = || {
        cluster
            .call("jobs list")
            .ok()
            .lines()
            .skip(1)
            .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
            .collect::<Vec<_>>()
    };
    cluster.apply(&format!("jobs:\n{}{}", job("a", "1s"), job("b", "1s")));

    file("'${DB}'", &[job("c", "1s"), job("d", "soon")])
        .tideload(&["apply", "next.yaml"])
        .refuses(&["line 4"]);
    file("'postgres://me:hunter2@host/db'", &[job("c", "1s")])
        .tideload(&["apply", "next.yaml"])
        .refuses(&["holds a password", "${NAME}"]);
    file("{ url: '${DB}', read_only: true }", &["  c: { steps: { s: { sleep: 1s } } }".to_owned()])
        .tideload(&["apply", "next.yaml"])
        .refuses(&["would break the stored job `a`"]);
    file("'${DB}'", &[job("a", "2s"), job("c", "1s")]);
    cluster.call("apply next.yaml --dry-run --prune").says(&[
        "job a: would be updated",
        "-        sleep: 1s",
        "+        sleep: 2s",
        "job c: would be created",
        "job b: would be deleted",
    ]);
    assert_eq!(names(), ["a 1", "b 1"]);

    file("'${OTHER}'", &[job("c", "1s")])
        .tideload(&["apply", "next.yaml"])
        .says(&["connection db: updated", "job b: updated (version 2)"]);
    assert_eq!(names(), ["a 2", "b 2", "c 1"]);
    cluster.call("apply next.yaml --prune").says(&["job a: deleted", "job c: unchanged"]);
    assert_eq!(names(), ["c 1"]);
}

fn a_key_gives_one_run(store: Store) {
    let cluster = Cluster::start(store);
    cluster.apply(
        "jobs: { a: { params: { p: x }, steps: { s: { sleep: 0s } } }, b: { steps: { s: { sleep: 0s } } } }",
    );
    let submissions: Vec<_> = (0..8)
        .map(|_| {
            cluster
                .command(&["submit", "a", "--idempotency-key", "k"])
                .stdout(std::process::Stdio::piped())
                .spawn()
                .unwrap()
        })
        .collect();
    for submission in submissions {
        assert_eq!(submission.wait_with_output().unwrap().stdout, b"1\n");
    }
    cluster.call("submit a --idempotency-key k --param p=y").fails(&["run 1 has this idempotency key"]);
    cluster.call("submit a --param q=y").refuses(&["no parameter `q`"]);
    assert_eq!(cluster.submit("b --idempotency-key k"), 2);
}

fn watermarks_are_set_and_reset_unless_that_would_double_rows(store: Store) {
    let cluster = Cluster::start(store);
    cluster.db.run("create table t (id int primary key); insert into t values (1), (2), (3)");
    let job = |name, mode| {
        format!(
            "{name}: {{ steps: {{ s: {{ from: {{ connection: db, table: t, incremental: id }}, to: {{ connection: db, table: {name}, mode: {mode} }} }} }} }}"
        )
    };
    cluster.apply(&format!("jobs: {{ {}, {} }}", job("keyed", "upsert"), job("added", "append")));
    let _worker = cluster.worker();
    let run = |job: &str, words: &str| drop(cluster.call(&format!("submit {job} --wait")).says(&[words]));

    run("keyed", "3 read: 3 written");
    cluster.call("watermarks set keyed 2").ok();
    cluster.call("watermarks list keyed").says(&["set to 2"]);
    run("keyed", "2 read: 0 written");
    run("keyed", "1 read: 0 written");
    cluster.call("watermarks reset keyed s").ok();
    run("keyed", "3 read: 0 written");
    assert!(cluster.call("watermarks list keyed --json").json()["watermarks"][0]["pending"].is_null());
    cluster.call("watermarks set keyed s 2026-01-01").refuses(&["another type"]);

    run("added", "3 read: 3 written");
    cluster.call("watermarks set added s 1").fails(&["--full-refresh"]);
    cluster.call("watermarks reset added").fails(&["--full-refresh"]);
    // The destination refuses it too, where the scheduler's copy is behind.
    cluster.tamper("delete from watermarks");
    cluster.call("watermarks set added s 1").ok();
    cluster.call("submit added --wait").fails(&["moving the watermark back", "--full-refresh"]);
    run("added", "1 read: 0 written");
    cluster.db.run("insert into t values (4), (5), (6)");
    cluster.call("watermarks set added 6").ok();
    run("added", "1 read: 1 written");
    assert_eq!(cluster.db.line("select id from added order by id"), "1 2 3 6");
    run("added --full-refresh", "6 read: 6 written; 4 removed");
    run("added", "1 read: 0 written");
}

fn lists_are_paged_and_old_runs_are_removed(store: Store) {
    let mut cluster = Cluster::start(store);
    let jobs: String =
        (0..1100).map(|n| format!("  j{n}: {{ steps: {{ s: {{ sleep: 0s }} }} }}\n")).collect();
    cluster.apply(&format!("jobs:\n{jobs}  stuck: {{ pool: nobody, steps: {{ s: {{ sleep: 0s }} }} }}"));
    assert_eq!(cluster.call("jobs list").ok().lines().count(), 1102);
    cluster.submit("stuck");
    cluster.call("backfill j0 --from 2026-01-01 --to 2026-01-25").ok();
    let _worker = cluster.worker();
    cluster.ends(26, "succeeded");
    let first = cluster.call("runs list --job j0 --json").json();
    let second = cluster
        .call(&format!("runs list --job j0 --json --page-token {}", first["nextPageToken"].as_str().unwrap()))
        .json();
    let ids = [&first, &second].map(|page| {
        page["runs"]
            .as_array()
            .unwrap()
            .iter()
            .map(|run| run["id"].as_str().unwrap().parse().unwrap())
            .collect::<Vec<i64>>()
    });
    assert_eq!(ids.concat(), (2..=26).rev().collect::<Vec<_>>());
    assert!(second["nextPageToken"].is_null());

    cluster.set("TIDELOAD_RETENTION", "1s");
    cluster.schedulers[0] = None;
    cluster.start_schedulers();
    until("only the unfinished run and the last are left", || cluster.runs("").len() == 2);
    cluster.call("runs logs 2").fails(&["no run 2"]);
    assert_eq!(cluster.submit("j0"), 27);
}

fn logs_are_streamed(store: Store) {
    let cluster = Cluster::start(store);
    cluster.hold(1);
    cluster.apply("jobs: { j: { steps: { s: { connection: db, sql: \"do $$ begin raise notice 'half way'; perform hold(1); end $$\" } } } }");
    let (run, _worker) = (cluster.submit("j").to_string(), cluster.worker());
    let mut logs = crate::support::Process::start(&cluster, &["runs", "logs", &run], &[]);
    logs.await_log("s: notice: half way");
    cluster.call("workers").says(&["default", "1 of 8"]);
    cluster.release(1);
    assert!(logs.await_exit().success());
    let (log, expected) = (
        logs.log(),
        [
            "run 1 of j, version 1",
            "s: attempt 1 on ",
            "s: notice: half way",
            "s: attempt 1: done",
            "succeeded",
        ],
    );
    assert!(
        log.lines().count() == expected.len()
            && log.lines().zip(expected).all(|(line, words)| line.contains(words)),
        "{log}"
    );
}

fn webhooks_hear_of_failure_and_recovery_without_holding_up_the_run(store: Store) {
    let (cluster, hook) = (Cluster::start(store), Webhook::start(&[503, 429]));
    cluster.apply(
        "connections: { db: '${DB}', alerts: '${HOOK}' }
jobs: { j: { notify: [{ when: [failed, recovered], connection: alerts }], steps: { s: { connection: db, sql: 'select {{params.n}}::int' } } } }",
    );
    let worker = cluster.worker_with(&[("HOOK", &hook.url)]);
    cluster.call("submit j --wait --param n=1").ok();
    let failed = cluster.ends(cluster.submit("j --param n=<!channel>"), "failed");
    assert!(failed["tasks"][1]["outcome"].is_null());
    let bodies = [hook.next(), hook.next(), hook.next()];
    assert!(bodies.iter().all(|body| body == &bodies[0] && body["event"] == "failed" && body["run"] == 2));
    let text = bodies[0]["text"].as_str().unwrap();
    assert!(text.starts_with("Tideload: run 2 of j: failed") && text.contains("&lt;!channel&gt;"), "{text}");
    cluster.call("submit j --wait --param n=1").ok();
    assert_eq!(hook.next()["event"], "recovered");
    let shown = cluster.call("runs show 2").says(&["503"]);
    assert!(!(shown + &worker.log()).contains("secret-path"));
}
