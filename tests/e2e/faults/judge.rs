//! Holds the runs' states against the rows in the destination. It knows the product only through
//! its commands.

use std::collections::BTreeMap;

use super::workload::LOAD_ROWS;
use crate::support::{Cluster, eventually, until};

/// Lets the work end, and gives every breach of a guarantee.
pub fn judge(cluster: &Cluster, accepted: &[i64]) -> Vec<String> {
    let call = |words: &str| {
        eventually("a scheduler answers", || Some(cluster.call(words)).filter(|ran| ran.status == Some(0)))
    };
    for job in ["follow", "tick"] {
        call(&format!("jobs pause {job}")).ok();
    }
    let unfinished = || {
        ["running", "waiting"]
            .iter()
            .map(|state| call(&format!("runs list --state {state} --limit 1000")).ok().lines().count() - 1)
            .sum::<usize>()
    };
    let mut left = unfinished();
    while left > 0 {
        until(&format!("one of the {left} unfinished runs ends"), || {
            std::mem::replace(&mut left, unfinished()) > left || left == 0
        });
    }
    call("submit follow --wait").ok();

    let (mut runs, mut page) = (BTreeMap::<i64, serde_json::Value>::new(), Some(String::new()));
    while let Some(token) = page {
        let reply = call(&format!("runs list --json --limit 1000 --page-token={token}")).json();
        runs.extend(
            reply["runs"]
                .as_array()
                .unwrap()
                .iter()
                .map(|run| (run["id"].as_str().unwrap().parse().unwrap(), run.clone())),
        );
        page = reply["nextPageToken"].as_str().map(str::to_owned);
    }
    let mut states = BTreeMap::<String, usize>::new();
    runs.values().for_each(|run| *states.entry(Cluster::state(run)).or_default() += 1);
    println!("{} runs were accepted from the client; all runs: {states:?}", accepted.len());

    let record = |(id, run): (&i64, &serde_json::Value)| {
        format!(
            "({id}, '{}', '{}', '{}')",
            run["job"].as_str().unwrap(),
            Cluster::state(run),
            run["scheduledAt"].as_str().unwrap()
        )
    };
    cluster.db.run(&format!(
        "create table runs (run int primary key, job text, state text, scheduled timestamptz); insert into runs values {};
         create table accepted as select unnest(array{accepted:?}) as run",
        runs.iter().map(record).collect::<Vec<_>>().join(", ")
    ));
    let mut findings: Vec<String> = breaches()
        .iter()
        .flat_map(|(name, sql)| {
            cluster.db.rows(sql).into_iter().take(5).map(move |row| format!("{name}: {row}"))
        })
        .collect();
    findings.extend(call("locks").ok().lines().skip(1).map(|lock| format!("a lock never leaks: {lock}")));
    findings.extend(
        cluster
            .db
            .tables()
            .into_iter()
            .filter(|table| table.starts_with("_tideload_stage") || table.starts_with("_tideload_parts"))
            .map(|table| format!("nothing is left behind: {table}")),
    );
    if states.get("succeeded").is_none_or(|&succeeded| succeeded < accepted.len() / 2) {
        findings.push(format!("work still flows: {states:?}"));
    }
    findings
}

/// Queries that give a row for each breach.
fn breaches() -> Vec<(&'static str, String)> {
    let steps = "select run, count(*) filter (where enters) as entered, count(*) filter (where not enters) as left_again from passages group by run";
    let stays = "select lock, run, min(at) as came, max(at) as went from passages group by lock, run";
    let queries = [
        ("exactly once", format!("select run, count(*) from loaded group by run having count(*) <> {LOAD_ROWS} or count(distinct n) <> {LOAD_ROWS}")),
        ("exactly once", "select run, enters from passages group by run, enters having count(*) > 1".to_owned()),
        ("exactly once", "(table events except all table followed) union all (table followed except all table events)".to_owned()),
        (
            "the status says whether it committed",
            "select run, state from runs where job in ('load', 'split') and state <> 'unknown' and (state = 'succeeded') <> (run in (select run from loaded))".to_owned(),
        ),
        (
            "the status says whether it committed",
            format!(
                "select run, state from runs left join ({steps}) s using (run)
                 where job in ('single', 'double') and state <> 'unknown' and (state = 'succeeded') <> (coalesce(left_again, 0) > 0)"
            ),
        ),
        ("an accepted run is never lost", "select run from accepted except select run from runs where state not in ('waiting', 'running')".to_owned()),
        ("a key gives one run", "select count(*) from runs where job in ('load', 'split', 'single', 'double') having count(*) > (select count(*) + 1 from accepted)".to_owned()),
        ("a cron time fires once", "select at from ticks group by at having count(*) > 1".to_owned()),
        ("a cron time fires once", "select job, scheduled from runs where job in ('tick', 'follow') group by 1, 2 having count(*) > 1".to_owned()),
        (
            "a cron time fires once",
            "select generate_series(min(at), max(at), '1s') from ticks
             except select at from ticks except select scheduled from runs where job = 'tick' and state in ('failed', 'unknown')"
                .to_owned(),
        ),
        (
            "a lock keeps its limit",
            format!(
                "with stays as ({stays}) select a.lock, a.run from stays a join stays b on a.lock = b.lock and b.came <= a.came and a.came <= b.went
                 group by a.lock, a.run having count(*) > case when a.lock like 'double%' then 2 else 1 end"
            ),
        ),
        (
            "a lock serves in order",
            format!("select lock, run from (select *, lag(run) over (partition by lock order by came) as before from ({stays}) s) s where lock like 'single%' and before > run"),
        ),
    ];
    queries.into()
}
