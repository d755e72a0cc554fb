//! An accepted run is never lost, whichever server goes away, and nobody has to help.

use crate::support::{Broker, Cluster, Db, Postgres, Process, Store, until};

const RECORD: &str = "jobs: { j: { concurrency_id: '', steps: { s: { connection: db, sql: 'insert into t select {{run.id}} from hold(1)' } } } }";

fn recording(cluster: &Cluster) {
    cluster.hold(1);
    cluster.db.run("create table t (run int)");
    cluster.apply(RECORD);
}

#[test]
fn every_role_waits_for_its_servers_and_reconnects() {
    let (mut postgres, mut broker) = (Postgres::stopped(), Broker::stopped());
    let mut cluster = Cluster::stopped(Store::Postgres, &broker.url(), 1);
    cluster.set("TIDELOAD_DATABASE_URL", &postgres.url("postgres"));
    let worker = cluster.worker();
    worker.await_log("cannot reach a scheduler");
    cluster.spawn_schedulers();
    let port = cluster.ports[0];
    let probe = |path, words| until(words, || Cluster::get(port, path).contains(words));
    probe("/healthz", "200 OK");
    probe("/readyz", "the database cannot be reached");
    postgres.start();
    probe("/readyz", "the queue cannot be reached");
    recording(&cluster);
    cluster.release(1);
    let run = cluster.submit("j");
    broker.start();
    cluster.ends(run, "succeeded");
    probe("/readyz", "200 OK");

    postgres.crash();
    cluster.call("submit j").fails(&["cannot use its database"]);
    postgres.start();
    probe("/readyz", "200 OK");
    cluster.call("submit j --wait").ok();
    assert!(!worker.log().contains("guest:guest"));
}

#[test]
fn the_broker_may_time_consumers_out_restart_and_lose_its_data() {
    let mut broker = Broker::stopped().started();
    broker.control(&["eval", "application:set_env(rabbit, consumer_timeout, 1000), application:set_env(rabbit, channel_tick_interval, 500)."]);
    let mut cluster = Cluster::stopped(Store::Postgres, &broker.url(), 1);
    cluster.start_schedulers();
    recording(&cluster);
    let _worker = cluster.worker_with(&[("TIDELOAD_SLOTS", "1")]);
    let runs = ["j"; 3].map(|job| cluster.submit(job));
    cluster.await_held(1);
    let queues =
        |broker: &Broker| broker.control(&["list_queues", "-s", "name", "type", "durable", "messages"]);
    until("the two others wait in the queue", || queues(&broker) == "tideload.default\tquorum\ttrue\t2\n");
    until("the task has outlasted two leases", || {
        cluster.db.line("select max(now() - query_start) > '7s' from pg_stat_activity where wait_event = 'advisory' and datname = current_database()") == "t"
    });
    assert_eq!(
        queues(&broker),
        "tideload.default\tquorum\ttrue\t2\n",
        "a queue that is merely long gets no more"
    );

    broker.lose_data();
    broker.start();
    cluster.release(1);
    for run in runs {
        assert_eq!(cluster.ends(run, "succeeded")["tasks"][0]["attempts"].as_array().unwrap().len(), 1);
    }
    broker.lose_memberships();
    broker.start();
    cluster.ends(cluster.submit("j"), "succeeded");
    assert_eq!(cluster.db.line("select run from t order by run"), "1 2 3 4");
}

#[test]
fn workers_and_clients_move_on_from_a_scheduler_that_is_killed_or_frozen() {
    let mut cluster = Cluster::stopped(Store::Postgres, &Broker::shared_url(), 3);
    cluster.set("TIDELOAD_LEASE", "10s");
    cluster.start_schedulers();
    recording(&cluster);
    let _worker = cluster.worker();
    let mut waiting = Process::start(&cluster, &["submit", "j", "--wait"], &[]);
    cluster.await_held(1);
    cluster.schedulers[0] = None;
    cluster.submit("j");
    cluster.await_held(2);
    cluster.schedulers[1].as_ref().unwrap().signal("STOP");
    cluster.submit("j");
    cluster.release(1);
    assert!(waiting.await_exit().success());
    cluster.schedulers[1].as_ref().unwrap().signal("CONT");
    for run in 1..=3 {
        assert_eq!(cluster.ends(run, "succeeded")["tasks"][0]["attempts"].as_array().unwrap().len(), 1);
    }
    assert_eq!(
        (cluster.runs("").len(), cluster.db.line("select run from t order by run").as_str()),
        (3, "1 2 3")
    );
}

#[test]
fn a_scheduler_that_freezes_inside_its_turn_does_not_hold_up_the_others() {
    let mut cluster = Cluster::stopped(Store::Postgres, &Broker::shared_url(), 1);
    cluster.start_schedulers();
    let frozen =
        Process::start(&cluster, &["scheduler", "--listen", "127.0.0.1:0"], &[("FREEZE_AT", "turn")]);
    cluster.apply("jobs: { j: { schedule: '* * * * * *', steps: { s: { sleep: 0s } } } }");
    cluster.schedulers[0] = None;
    frozen.await_freeze();
    cluster.start_schedulers();
    let _worker = cluster.worker();
    cluster.call("submit j --wait").ok();
}

#[test]
fn a_long_task_outlives_an_outage_of_every_scheduler() {
    let mut cluster = Cluster::start(Store::Postgres);
    recording(&cluster);
    let (run, _worker) = (cluster.submit("j"), cluster.worker());
    cluster.await_held(1);
    cluster.schedulers[0] = None;
    let store = Db::at(cluster.setting("TIDELOAD_DATABASE_URL"));
    until("the lease is over", || {
        store.line("select due_at < extract(epoch from now()) * 1e6 from tideload_scheduler.tasks") == "t"
    });
    cluster.start_schedulers();
    cluster.release(1);
    assert_eq!(cluster.ends(run, "succeeded")["tasks"][0]["attempts"].as_array().unwrap().len(), 1);
}

#[test]
fn a_cluster_of_three_brokers_loses_its_leader_under_load_and_no_run() {
    let first = Broker::stopped().started();
    let mut nodes = [first.peer(), first.peer(), first];
    nodes.reverse();
    let mut cluster = Cluster::stopped(Store::Postgres, &nodes.each_ref().map(Broker::url).join(","), 1);
    cluster.start_schedulers();
    recording(&cluster);
    cluster.release(1);
    let _workers = [cluster.worker(), cluster.worker()];
    cluster.call("submit j --wait").ok();
    let queue = nodes[0].control(&["list_queues", "-s", "leader", "members"]);
    let (leader, members) = queue.split_once('\t').unwrap();
    assert_eq!(members.matches('@').count(), 3, "{queue}");
    cluster.call("backfill j --from 2020-01-01 --to 2022-09-25").ok();
    until("the load is under way", || cluster.db.line("select count(*) > 50 from t") == "t");
    nodes.iter_mut().find(|node| leader.starts_with(&format!("{}@", node.name))).unwrap().crash();
    assert_eq!(cluster.db.line("select count(*) < 1000 from t"), "t");
    until("all have run", || cluster.runs("--state running").is_empty());
    assert_eq!(cluster.db.line("select count(*), count(distinct run) from t"), "1000|1000");
}
