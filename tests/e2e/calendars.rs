//! A cron time fires once, as crontab means it.

use chrono::{DateTime, Utc};
use serde_json::Value;

use crate::support::{Broker, Cluster, Folder, Store, on_both_stores, until};

on_both_stores!(
    two_schedulers_fire_each_time_once_for_each_job,
    pausing_or_editing_replays_nothing,
    catch_up_decides_after_three_hours_down,
    overlap_queues_skips_or_cancels,
    backfilled_runs_see_their_own_date_oldest_first,
);

#[test]
fn schedule_prints_the_next_times() {
    let times = |cron: &str, flags: &str| {
        Folder::new().tideload(&[vec!["schedule", cron], flags.split(' ').collect()].concat())
    };
    let berlin = "--timezone Europe/Berlin --count 2 --after";
    assert_eq!(
        times("30 2 * * *", &format!("{berlin} 2027-03-28")).ok(),
        "2027-03-28T03:00:00+02:00\n2027-03-29T02:30:00+02:00\n"
    );
    assert_eq!(
        times("30 2 * * *", &format!("{berlin} 2027-10-30T12:00:00Z")).ok(),
        "2027-10-31T02:30:00+02:00\n2027-11-01T02:30:00+01:00\n"
    );
    assert_eq!(times("15 6 * * 7", "--count 1 --after 2027-01-01").ok(), "2027-01-03T06:15:00Z\n");
    times("0 0 30 2 *", "--count 1").refuses(&["never fires"]);
}

fn scheduled(run: &Value) -> DateTime<Utc> {
    run["scheduledAt"].as_str().unwrap().parse().unwrap()
}

/// Leaves the store as it would be if no scheduler had run since `hours` ago, and starts one.
fn come_back_after(cluster: &mut Cluster, hours: i64) {
    cluster.schedulers[0] = None;
    let back = hours * 3_600_000_000;
    let sql = format!(
        "update jobs set body = replace(body, cast(due_at as text), cast(due_at - {back} as text)), due_at = due_at - {back} where due_at is not null"
    );
    cluster.tamper(&sql);
    cluster.start_schedulers();
}

fn two_schedulers_fire_each_time_once_for_each_job(store: Store) {
    let mut cluster = Cluster::stopped(store, &Broker::shared_url(), 2);
    cluster.start_schedulers();
    let job = "{ schedule: { cron: '* * * * * *', catch_up: all }, concurrency_id: '', steps: { s: { sleep: 0s } } }";
    cluster.apply(&format!("jobs: {{ a: {job}, b: {job} }}"));
    until("each has fired five times", || cluster.runs("").len() >= 10);
    for job in ["a", "b"] {
        let times: Vec<_> = cluster.runs(&format!("--job {job}")).iter().map(scheduled).collect();
        assert!(
            times.len() >= 4 && times.windows(2).all(|pair| (pair[1] - pair[0]).num_milliseconds() == 1000),
            "{times:?}"
        );
    }
}

fn pausing_or_editing_replays_nothing(store: Store) {
    let cluster = Cluster::start(store);
    let job = |name, cron| {
        format!(
            "{name}: {{ schedule: {{ cron: '{cron}', catch_up: all }}, concurrency_id: '', steps: {{ s: {{ sleep: 0s }} }} }}"
        )
    };
    let jobs = |edited| {
        format!(
            "jobs: {{ {}, {}, {} }}",
            job("paused", "* * * * * *"),
            job("edited", edited),
            job("clock", "* * * * * *")
        )
    };
    cluster.apply(&jobs("0 0 29 2 *"));
    cluster.call("jobs pause paused").ok();
    let (before, ticks) = (cluster.runs("--job paused").len(), cluster.runs("--job clock").len());
    until("three times have passed", || cluster.runs("--job clock").len() >= ticks + 3);
    let resumed = Utc::now();
    cluster.apply(&jobs("* * * * * *"));
    cluster.call("jobs list").says(&["UTC  paused"]);
    cluster.call("jobs resume paused").ok();
    until("both fire", || {
        cluster.runs("--job paused").len() > before && !cluster.runs("--job edited").is_empty()
    });
    assert!(
        scheduled(&cluster.runs("--job paused")[before]) > resumed
            && scheduled(&cluster.runs("--job edited")[0]) > resumed
    );
}

fn catch_up_decides_after_three_hours_down(store: Store) {
    let mut cluster = Cluster::start(store);
    // Hourly, and half an hour from now, so that no time comes by itself during the test.
    let minute = (Utc::now().timestamp() / 60 + 30) % 60;
    let job = |rule| {
        format!(
            "{rule}: {{ schedule: {{ cron: '{minute} * * * *', catch_up: {rule}, overlap: skip }}, steps: {{ s: {{ sleep: 0s }} }} }}"
        )
    };
    cluster.apply(&format!("jobs: {{ {}, {}, {} }}", job("latest"), job("all"), job("none")));
    let next_times = |cluster: &Cluster| {
        let jobs = cluster.call("jobs list --json").json();
        [0, 1, 2].map(|job| jobs["jobs"][job]["nextRunAt"].as_str().unwrap().to_owned())
    };
    let next = next_times(&cluster);
    let _worker = cluster.worker();
    come_back_after(&mut cluster, 3);
    until("all have run", || cluster.runs("--state succeeded").len() == 4);
    let history = |job| {
        let hours_ago =
            |run: &Value| format!("{} {}", (Utc::now() - scheduled(run)).num_hours(), Cluster::state(run));
        cluster.runs(&format!("--job {job}")).iter().map(hours_ago).collect::<Vec<_>>()
    };
    assert_eq!(history("latest"), ["2 skipped", "0 succeeded"]);
    assert_eq!(history("all"), ["2 succeeded", "1 succeeded", "0 succeeded"]);
    assert_eq!(history("none"), ["2 skipped"]);
    cluster.call("runs list --job none").says(&["no scheduler was running from"]);
    assert_eq!(next_times(&cluster), next);
}

fn overlap_queues_skips_or_cancels(store: Store) {
    let cluster = Cluster::start(store);
    let job = |rule| {
        format!(
            "{rule}: {{ schedule: {{ cron: '* * * * * *', overlap: {rule} }}, steps: {{ s: {{ sleep: 1h }} }} }}"
        )
    };
    let _worker = cluster.worker();
    cluster.apply(&format!("jobs: {{ {}, {}, {} }}", job("queue"), job("skip"), job("cancel")));
    let states =
        |job| cluster.runs(&format!("--job {job}")).iter().take(4).map(Cluster::state).collect::<Vec<_>>();
    until("four have been cancelled", || states("cancel") == ["cancelled"; 4]);
    assert_eq!(states("queue"), ["running", "waiting", "skipped", "skipped"]);
    assert_eq!(states("skip"), ["running", "skipped", "skipped", "skipped"]);
}

fn backfilled_runs_see_their_own_date_oldest_first(store: Store) {
    let cluster = Cluster::start(store);
    cluster.db.run("create table t (day date, at timestamptz, n serial)");
    cluster.apply(
        "jobs: { j: { schedule: { cron: '30 0 * * 1-5', timezone: Asia/Tokyo, overlap: skip, catch_up: none },
           steps: { s: { connection: db, sql: 'insert into t values ({{query_date}}, {{run.scheduled_at}})' } } } }",
    );
    cluster.call("jobs pause j").ok();
    cluster.call("backfill j --from 2026-01-03 --to 2026-01-04").refuses(&["no time"]);
    cluster.call("backfill j --from 1900-01-01 --to 2026-01-04").refuses(&["at most 10000"]);
    assert_eq!(cluster.call("backfill j --from 2026-01-02 --to 2026-01-06").ok(), "1\n2\n3\n");
    let _workers = [cluster.worker(), cluster.worker()];
    cluster.ends(3, "succeeded");
    assert_eq!(
        cluster.db.line("select day, to_char(at at time zone 'UTC', 'DD HH24:MI') from t order by n"),
        "2026-01-02|01 15:30 2026-01-05|04 15:30 2026-01-06|05 15:30"
    );
}
